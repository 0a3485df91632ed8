"""CTC forced alignment: the best path through a row's frames, by the Viterbi algorithm in float64.

A row of L tokens has L + 1 *pairs* of states. Pair i is the blank before token i, which is state
2 i, and that token, which is state 2 i + 1. The last pair has only its blank. A *cell* is the score
of the best path to a state at some frame.

The kernels advance a *window* of pairs through some frames. A short row is one window, whose moves
are kept and traced back. A long row has too many moves for that, so its frames are cut into
*chunks*, and only the cells between chunks are kept. A path advances by at most one pair a frame,
which gives two savings:

- A window needs no cells but those within a chunk's length to its left. So windows that overlap by
  that much run side by side, and need not talk to each other.
- Once a path's state at the end of a chunk is known, one narrow window has all its moves in that
  chunk. So the way back costs little.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distrag.device import Array, namespace, to_host
from distrag.kernels import twin_for
from distrag.kernels.gather import lengths_to_splits, splits_to_ids

CHUNK_FRAMES = 1024
_MAX_MOVES_OF_A_SHORT_ROW = 1 << 26

_Numbers = NDArray[np.int64]

WINDOW: Any = np.dtype(
    [
        ("frame", np.int64),  # its first, in `log_probs`
        ("frames", np.int64),
        ("pair", np.int64),  # its first, in its row
        ("pairs", np.int64),
        ("token", np.int64),  # that of its first pair, in `tokens`
        ("tokens", np.int64),
        ("source", np.int64),  # where its first pair is in `cells`, before its frames
        ("target", np.int64),  # the same after them
        ("halo", np.int64),  # the pairs at its start that are not written to `target`
        ("moves", np.int64),  # where its moves start
    ]
)


class Lattice(NamedTuple):
    """What the kernels read of all rows."""

    log_probs: Array
    """(frames, classes), C-contiguous floats."""
    tokens: Array
    """int32."""
    blank: int


@dataclass(frozen=True)
class Layout:
    """How some rows are cut into chunks. All is on the host."""

    frame_splits: _Numbers
    token_splits: _Numbers
    chunk_frames: _Numbers

    @classmethod
    def of(cls, like: Array, frame_splits: _Numbers, token_splits: _Numbers) -> Layout:
        """Choose each row's chunks, for the device of `like`."""
        frames, pairs = np.diff(frame_splits), np.diff(token_splits) + 1
        with twin_for(like, __name__) as twin:
            is_short = (pairs <= twin.MAX_PAIRS) & (frames * pairs <= _MAX_MOVES_OF_A_SHORT_ROW)
        return cls(frame_splits, token_splits, np.where(is_short, frames.clip(1), CHUNK_FRAMES))

    def __getitem__(self, rows: slice) -> Layout:
        ends = slice(rows.start, rows.stop + 1)
        return Layout(self.frame_splits[ends], self.token_splits[ends], self.chunk_frames[rows])

    @functools.cached_property
    def frames(self) -> _Numbers:
        """Each row's number of frames."""
        return np.diff(self.frame_splits)

    @functools.cached_property
    def pairs(self) -> _Numbers:
        """Each row's number of pairs."""
        return np.asarray(np.diff(self.token_splits) + 1)

    @functools.cached_property
    def chunks(self) -> _Numbers:
        """Each row's number of chunks."""
        return np.asarray(np.maximum(-(-self.frames // self.chunk_frames), 1))

    @functools.cached_property
    def cell_splits(self) -> _Numbers:
        """Where each row's pairs of cells start. It has all its pairs before each chunk."""
        return np.asarray(lengths_to_splits(self.chunks * self.pairs))

    @property
    def row_bytes(self) -> _Numbers:
        """An upper bound on the memory that each row needs."""
        # A window of moves has two pairs more than its frames, and is padded by up to 16.
        moves = self.chunk_frames * (np.minimum(self.chunk_frames + 2, self.pairs) + 16)
        return np.asarray(16 * self.chunks * self.pairs + moves + 2 * WINDOW.itemsize)

    def windows(self, rows: _Numbers, chunks: Any, firsts: _Numbers, stops: _Numbers) -> Any:
        """Return windows from the pairs `firsts` to `stops`, which update their cells in place."""
        windows, starts = np.zeros(len(rows), WINDOW), chunks * self.chunk_frames[rows]
        windows["frame"] = self.frame_splits[rows] + starts
        windows["frames"] = np.minimum(self.frames[rows] - starts, self.chunk_frames[rows])
        windows["pair"], windows["pairs"] = firsts, stops - firsts
        windows["token"] = self.token_splits[rows] + firsts
        windows["tokens"] = np.minimum(stops, self.pairs[rows] - 1) - firsts
        windows["source"] = self.cell_splits[rows] + chunks * self.pairs[rows] + firsts
        windows["target"] = windows["source"]
        return windows


def best_paths(lattice: Lattice, layout: Layout, states: Array) -> Array:
    """Write each frame's state on its row's best path to `states`, and return the rows' scores.

    In a tie, traced back from its end, a path stays, or else takes one step, and it ends in the
    last token. A row with no path has the score minus infinity, and meaningless states.
    """
    xp = namespace(states)
    with twin_for(states, __name__) as twin:
        cells = xp.full((layout.cell_splits[-1], 2), -np.inf)
        cells[xp.asarray(layout.cell_splits[:-1]), 0] = 0
        for chunk in range(layout.chunks.max() - 1):
            twin.advance(lattice, _forward_windows(layout, chunk, twin.MAX_PAIRS), cells, None)

        rows, ends = np.arange(len(layout.chunks)), 2 * (layout.pairs - 1)
        for done in range(layout.chunks.max()):
            stops, chunks = ends // 2 + 1, layout.chunks[rows] - 1 - done
            firsts = np.maximum(stops - layout.chunk_frames[rows] - 2, 0)
            windows = layout.windows(rows, chunks, firsts, stops)
            sizes = lengths_to_splits(windows["frames"] * twin.move_bytes(windows["pairs"]))
            windows["moves"], moves = sizes[:-1], xp.empty(sizes[-1], np.uint8)
            twin.advance(lattice, windows, cells, moves)
            on_device = xp.asarray(ends)
            if not done:
                last_blanks = xp.asarray(2 * (layout.cell_splits[1:] - 1))
                blanks, tokens = (cells.ravel()[last_blanks - back] for back in (0, 1))
                ends_in_token = (tokens >= blanks) & (on_device > 0)
                scores, on_device = (
                    xp.where(ends_in_token, tokens, blanks),
                    on_device - ends_in_token,
                )
            twin.trace_back(windows, moves, on_device, states)
            rows, ends = rows[chunks > 0], to_host(on_device)[chunks > 0]
        return scores


def _forward_windows(layout: Layout, chunk: int, max_pairs: int) -> Any:
    """Return the windows that give the cells after a chunk, in each row that has another."""
    rows, reached = np.flatnonzero(layout.chunks > chunk + 1), (chunk + 1) * CHUNK_FRAMES
    # Other pairs are not yet reached, or are too far from the end for the frames that are left.
    lows = np.maximum(layout.pairs[rows] - 2 - (layout.frames[rows] - reached), 0)
    highs, width = np.minimum(layout.pairs[rows], reached + 1), max_pairs - CHUNK_FRAMES
    splits = lengths_to_splits(np.maximum(-((lows - highs) // width), 0))
    owners = splits_to_ids(splits, int(splits[-1]))
    kept = lows[owners] + (np.arange(len(owners)) - splits[owners]) * width
    firsts, stops = np.maximum(kept - CHUNK_FRAMES, 0), np.minimum(kept + width, highs[owners])
    windows = layout.windows(rows[owners], chunk, firsts, stops)
    windows["halo"] = kept - firsts
    windows["target"] += layout.pairs[rows[owners]]
    return windows
