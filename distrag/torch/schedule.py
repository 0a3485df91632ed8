"""Assign rows to the batches of an epoch, given only their lengths and a seed."""

from __future__ import annotations

import heapq
import itertools
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distrag.kernels.gather import lengths_to_splits

_LENGTH_JITTER = 0.05  # so that a row is batched with other rows in each epoch


class Draw(NamedTuple):
    """A planned batch: the number of the buffer that it is read with, and its row indices."""

    buffer: int
    rows: NDArray[np.int64]


@dataclass(frozen=True)
class Schedule:
    """Everything that determines the batches of each epoch.

    A *block* is a run of consecutive rows, which keeps reads long. The blocks are shuffled and
    gathered into *buffers* of about `buffer_frames`, each of which is read at once. A buffer's
    rows are then sorted by length and cut into batches.
    """

    lengths: NDArray[np.int64]
    """Each row's number of frames, with an empty row counted as one."""
    frames: int
    """The largest number of frames in a batch, padding included. Longer rows are left out."""
    max_rows: int
    """The largest number of rows in a batch."""
    blocks: NDArray[np.int64]
    """The rows at which one block ends and the next begins."""
    buffer_frames: int
    shuffle: bool
    seed: int

    def draws(self, epoch: int, rank: int, world_size: int) -> list[Draw]:
        """Return one rank's batches. All ranks have equally many, and together every row."""
        rng, draws = np.random.default_rng([self.seed, epoch]), list[Draw]()
        blocks = np.split(np.arange(len(self.lengths)), self.blocks)
        order = np.concatenate([blocks[at] for at in self._order(len(blocks), rng)])
        order = order[self.lengths[order] <= self.frames]
        buffers = np.split(order, even_cuts(self.lengths[order], self.buffer_frames))
        for buffer, rows in enumerate(buffers):
            batches = self._bucketed(rows, rng)
            draws += [Draw(buffer, batches[at]) for at in self._order(len(batches), rng)]
        share = -(-len(draws) // world_size)
        return _filled(draws, share * world_size)[rank * share : (rank + 1) * share]

    def in_turns(self, draws: list[Draw], shares: int, repeat: int) -> list[Draw]:
        """Cut a rank's batches into a run for each worker, and return them as a loader would.

        Each `repeat` of the same epoch reorders the batches within each run.
        """
        ordered, start = draws.copy(), 0
        for share in range(shares):
            run = draws[start : (start := start + len(draws[share::shares]))]
            if repeat and self.shuffle:
                rng = np.random.default_rng([self.seed, repeat, share])
                buffers = _by_buffer(run)
                buffers = [buffers[at] for at in rng.permutation(len(buffers))]
                run = [buffer[at] for buffer in buffers for at in rng.permutation(len(buffer))]
            ordered[share::shares] = run
        return ordered

    def reads(self, draws: list[Draw]) -> list[list[NDArray[np.int64]]]:
        """Return the rows of each batch, in groups that are read at once: usually, buffers.

        A pass that resumes with another number of workers alternates between buffers. Neighbouring
        batches are then gathered up to a buffer's size.
        """
        groups, room = list[list[NDArray[np.int64]]](), 0
        for run in _by_buffer(draws):
            batches = [draw.rows for draw in run]
            if (frames := self.lengths[np.concatenate(batches)].sum()) > room:
                groups.append([])
                room = self.buffer_frames
            groups[-1] += batches
            room -= frames
        return groups

    def _order(self, count: int, rng: np.random.Generator) -> NDArray[np.int64]:
        return rng.permutation(count) if self.shuffle else np.arange(count)

    def _bucketed(self, rows: NDArray[Any], rng: np.random.Generator) -> list[NDArray[np.int64]]:
        """Sort rows from about the longest to the shortest, and cut them into full batches."""
        jitter = rng.uniform(1, 1 + _LENGTH_JITTER if self.shuffle else 1, len(rows))
        rows = rows[np.argsort(-self.lengths[rows] * jitter, kind="stable")]
        longest_from_here, cuts = np.maximum.accumulate(self.lengths[rows][::-1])[::-1], [0]
        while cuts[-1] < len(rows):
            cuts.append(
                cuts[-1] + min(self.frames // int(longest_from_here[cuts[-1]]), self.max_rows)
            )
        return [rows[start:stop] for start, stop in itertools.pairwise(cuts)]


def even_cuts(lengths: NDArray[np.int64], frames: int) -> NDArray[np.int64]:
    """Return the row indices that cut rows into about equal runs, of `frames` frames or fewer."""
    splits = lengths_to_splits(lengths)
    marks = np.linspace(0, splits[-1], min(-(-splits[-1] // frames), len(lengths)) + 1)[1:-1]
    return np.unique(np.searchsorted(splits, marks))


def _by_buffer(draws: list[Draw]) -> list[list[Draw]]:
    return [list(run) for _, run in itertools.groupby(draws, attrgetter("buffer"))]


def _filled(draws: list[Draw], count: int) -> list[Draw]:
    """Halve the largest batches until there are `count`. If all have one row, repeat some."""
    while len(draws) < count:
        sizes = [len(draw.rows) for draw in draws]
        largest = heapq.nlargest(count - len(draws), range(len(draws)), sizes.__getitem__)
        if sizes[largest[0]] == 1:
            return list(itertools.islice(itertools.cycle(draws), count))
        for at in sorted(largest, reverse=True):
            buffer, rows = draws[at]
            draws[at : at + 1] = [Draw(buffer, cut) for cut in np.array_split(rows, 2) if len(cut)]
    return draws
