"""What depends on the order of values along a line: sorting, running sums and beam pruning."""

from __future__ import annotations

import numpy as np

from distrag.arrays.core.chunk import Chunk
from distrag.arrays.steps.checks import require_real
from distrag.arrays.steps.segment_view import Lines
from distrag.device import namespace
from distrag.kernels import segments
from distrag.kernels.gather import list_starts, splits_to_ids


def sort(chunk: Chunk, *, axis: int, descending: bool) -> Chunk:
    """Sort each line."""
    require_real(chunk, "sorting")
    lines = Lines(chunk, [axis])
    order = segments.argsort(lines.frames, lines.splits, descending=descending)
    if not order.size:
        return chunk._like(chunk.values.copy())
    return chunk._like(lines.restored(namespace(order).take_along_axis(lines.frames, order, 0)))


def argsort(chunk: Chunk, *, axis: int, descending: bool) -> Chunk:
    """Return the positions in each line that sort it."""
    require_real(chunk, "sorting")
    lines = Lines(chunk, [axis])
    order = segments.argsort(lines.frames, lines.splits, descending=descending)
    return chunk._like(lines.restored(order - list_starts(lines.splits, len(order))[:, None]))


def cumsum(chunk: Chunk, *, axis: int) -> Chunk:
    """Return the running sums along each line."""
    lines = Lines(chunk, [axis])
    return chunk._like(lines.restored(segments.cumsum(lines.frames, lines.splits)))


def scores(chunk: Chunk, *, axis: int) -> Chunk:
    """Return the largest value under each item on `axis`, in float64; NaN if it has none."""
    require_real(chunk, "pruning")
    lines = Lines(chunk, range(axis + 1, chunk.ndim))
    bests = segments.extreme(lines.frames, lines.splits, largest=True)[:, 0].astype(np.float64)
    has_values = lines.splits[1:] > lines.splits[:-1]
    return chunk._like(namespace(bests).where(has_values, bests, np.nan), lines.layers_above)


def prune_mask(chunk: Chunk, *, axis: int, beam: float, max_items: int | None) -> Chunk:
    """Mark the items on `axis` that score well among their siblings."""
    scored = scores(chunk, axis=axis)
    lines, xp = Lines(scored, [axis]), namespace(chunk.values)
    frames, splits = lines.frames, lines.splits
    keep = ~xp.isnan(frames)
    if beam < np.inf:
        bests = segments.extreme(xp.where(keep, frames, -np.inf), splits, largest=True)
        keep &= frames >= (bests - beam)[splits_to_ids(splits, len(frames))]
    if max_items is not None:
        ranks = xp.arange(len(frames)) - list_starts(splits, len(frames))
        keep[segments.argsort(frames, splits, descending=True)[ranks >= max_items, 0]] = False
    return scored._like(keep[:, 0])
