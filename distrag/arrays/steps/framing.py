"""Steps that cut rows along time: spans, sliding windows and frame splicing."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from distrag.arrays.core.chunk import Chunk, assemble
from distrag.arrays.core.validation import first_true, row_positions
from distrag.device import Array, namespace, to_device
from distrag.kernels.gather import Runs, lengths_to_splits, list_starts, splits_to_ids


@dataclass(frozen=True)
class Windows:
    """Where the windows lie along axis 1. The arguments are those of `windows`."""

    size: int
    step: int
    partial: bool = False

    def counts(self, lengths: Array) -> Array:
        """Return the number of windows in rows of the given lengths."""
        xp, size, step = namespace(lengths), self.size, self.step
        counts = xp.maximum((lengths - size) // step + 1, 0)
        if self.partial:  # add a window if items remain, and the next window would start among them
            covered = xp.where(counts > 0, (counts - 1) * step + size, 0)
            counts += lengths > xp.maximum(covered, counts * step)
        return counts

    def stretches(self, chunk: Chunk, count: int) -> Iterator[Chunk]:
        """Cut a chunk on the host into `count` views that share its windows evenly, in order.

        A cut may fall inside a row. The views on both sides then overlap as the windows do.
        """
        splits, *below = chunk.ragged_shape.layers
        before, items = (
            lengths_to_splits(self.counts(np.diff(splits))),
            assemble(chunk.values, below, {}),
        )
        for piece in range(count):
            first, stop = (int(before[-1]) * cut // count for cut in (piece, piece + 1))
            if first == stop:
                yield chunk._rows(range(0))
                continue
            rows = np.searchsorted(before, ends := [first, stop - 1], "right") - 1
            start, last = (splits[rows] + (ends - before[rows]) * self.step).tolist()
            top, bottom = rows[0], rows[1] + 1
            end = min(last + self.size, int(splits[bottom]))
            kept, outer = items._rows(range(start, end)), splits[top : bottom + 1].clip(start, end)
            attrs = {name: attr[top:bottom] for name, attr in chunk._row_attrs.items()}
            yield assemble(kept.values, [outer - start, *kept.ragged_shape.layers], attrs)


def spans(source: Chunk, index: Chunk, given: Chunk) -> Chunk:
    """Return ``source[row, start:stop]`` for each span, as a row with that row's attributes.

    `index` has each span's row in `source`, which may hold only some rows of a collection. `given`
    has each (row, start, stop) as the user gave it. Raise an IndexError if a span does not lie
    within its row.
    """
    rows = to_device(row_positions(index.values, len(source)), source.device)
    _, starts, stops = to_device(given.values, source.device).T
    lengths = source.ragged_shape.lengths(1).take(rows)
    if (at := first_true((starts < 0) | (stops < starts) | (stops > lengths))) is not None:
        raise IndexError(
            f"Expected 0 <= start <= stop <= {int(lengths[at])}, the row's length, in the span "
            f"(row, start, stop) = {tuple(given.values[at].tolist())}."
        )
    return _cut(source, rows, starts, stops - starts)


def windows(chunk: Chunk, *, size: int, step: int, partial: bool) -> Chunk:
    """Return a row for each window of `size` items along axis 1. Windows start `step` apart.

    With `partial`, a row's remaining items form a last, shorter window.
    """
    xp, lengths = namespace(chunk.values), chunk.ragged_shape.lengths(1)
    splits = lengths_to_splits(Windows(size, step, partial).counts(lengths))
    total = int(splits[-1])
    rows = splits_to_ids(splits, total)
    starts = (xp.arange(total) - list_starts(splits, total)) * step
    return _cut(chunk, rows, starts, xp.minimum(lengths.take(rows) - starts, size))


def splice(chunk: Chunk, *, left: int, right: int, step: int) -> Chunk:
    """Replace every `step`-th frame by the frames from `left` before it to `right` after it.

    Their channels are concatenated. Beyond either end of a list, its first or last frame is
    repeated.
    """
    xp, (*outer, splits) = namespace(chunk.values), chunk.ragged_shape.layers
    counts = -((splits[:-1] - splits[1:]) // step)  # lengths / step, rounded up
    centres = Runs.of(splits[:-1], counts, step)
    lists = splits_to_ids(centres.splits, centres.size)[:, None]
    frames = centres.positions()[:, None] + xp.arange(-left, right + 1)
    frames = xp.minimum(xp.maximum(frames, splits.take(lists)), splits.take(lists + 1) - 1)
    channels = (left + right + 1) * math.prod(chunk.values.shape[1:])
    values = Runs.single(frames.ravel()).gather(chunk.values).reshape(centres.size, channels)
    return chunk._like(values, [*outer, centres.splits])


def _cut(chunk: Chunk, rows: Array, starts: Array, counts: Array) -> Chunk:
    """Return new rows, where row i is ``chunk[rows[i], starts[i] : starts[i] + counts[i]]``."""
    runs = Runs.of(chunk.ragged_shape.row_splits(1).take(rows) + starts, counts)
    values, below = chunk._items(1, runs)
    return assemble(values, [runs.splits, *below], chunk._attrs_of(rows))
