"""Steps that depend on the order of values: sorting, running sums, runs and beam pruning.

Sorting and running sums treat each list along their axis, and each channel, separately.
"""

from __future__ import annotations

import numpy as np

from distrag.arrays.core.chunk import Chunk
from distrag.arrays.steps.checks import require_real
from distrag.arrays.steps.segment_view import SegmentView
from distrag.device import Array, namespace
from distrag.kernels import segments
from distrag.kernels.gather import list_starts, splits_to_ids


def sort(chunk: Chunk, *, axis: int, descending: bool) -> Chunk:
    """Sort the values along `axis`. Ties keep their order, and NaN comes last."""
    require_real(chunk, "sorting")
    view = SegmentView(chunk, [axis])
    return chunk._like(
        view.restored(segments.sort(view.frames, view.splits, descending=descending))
    )


def argsort(chunk: Chunk, *, axis: int, descending: bool) -> Chunk:
    """Return the positions, counted within each list, that sort the values along `axis`."""
    require_real(chunk, "sorting")
    view = SegmentView(chunk, [axis])
    order = segments.argsort(view.frames, view.splits, descending=descending)
    return chunk._like(view.restored(order - list_starts(view.splits, len(order))[:, None]))


def topk(chunk: Chunk, *, k: int, largest: bool, gives_positions: bool) -> Chunk:
    """Return the start of `sort`, or of `argsort`, along the innermost ragged axis."""
    require_real(chunk, "sorting")
    view, xp = SegmentView(chunk, [chunk.ragged_axes]), namespace(chunk.values)
    order, splits = segments.argtopk(view.frames, view.splits, k, descending=largest)
    if gives_positions:
        top = order - view.splits.take(splits_to_ids(splits, len(order)))[:, None]
    else:
        top = xp.take_along_axis(view.frames, order, 0) if order.size else order.astype(chunk.dtype)
    return chunk._like(top.reshape(len(top), *chunk.values.shape[1:]), [*view.layers_above, splits])


def cumsum(chunk: Chunk, *, axis: int) -> Chunk:
    """Return the running sums along `axis`."""
    view = SegmentView(chunk, [axis])
    return chunk._like(view.restored(segments.cumsum(view.frames, view.splits)))


def run_values(chunk: Chunk) -> Chunk:
    """Keep the first frame of each run of equal frames in a list."""
    starts, layers = run_starts(chunk)
    return chunk._like(chunk.values[starts[:-1]], layers)


def run_counts(chunk: Chunk) -> Chunk:
    """Replace each run of equal frames in a list by its length."""
    starts, layers = run_starts(chunk)
    return chunk._like(starts[1:] - starts[:-1], layers)


def run_starts(chunk: Chunk) -> tuple[Array, list[Array]]:
    """Return where each run starts and where the last one ends, and the row splits of the runs."""
    xp, values, (*outer, splits) = namespace(chunk.values), chunk.values, chunk.ragged_shape.layers
    is_start = xp.empty(len(values) + 1, bool)
    differs = values[1:] != values[:-1]
    is_start[1:-1] = differs.any(axis=tuple(range(1, values.ndim))) if values.ndim > 1 else differs
    is_start[splits] = True
    starts = xp.flatnonzero(is_start)
    return starts, [*outer, xp.searchsorted(starts, splits)]


def scores(chunk: Chunk, *, axis: int) -> Chunk:
    """Replace each item on `axis` by its largest value, as float64, or by NaN if it is empty."""
    require_real(chunk, "pruning")
    view = SegmentView(chunk, range(axis + 1, chunk.ndim))
    bests = segments.extreme(view.frames, view.splits, largest=True)[:, 0].astype(np.float64)
    has_values = view.splits[1:] > view.splits[:-1]
    return chunk._like(namespace(bests).where(has_values, bests, np.nan), view.layers_above)


def prune_mask(chunk: Chunk, *, axis: int, beam: float, max_items: int | None) -> Chunk:
    """Return a mask of the items on `axis` that score within `beam` of the best in their list.

    At most the `max_items` best items of each list are marked. An item with a NaN score never is.
    See `scores`.
    """
    scored = scores(chunk, axis=axis)
    view, xp = SegmentView(scored, [axis]), namespace(chunk.values)
    frames, splits = view.frames, view.splits
    keep = ~xp.isnan(frames)
    if beam < np.inf:
        bests = segments.extreme(xp.where(keep, frames, -np.inf), splits, largest=True)
        keep &= frames >= (bests - beam)[splits_to_ids(splits, len(frames))]
    if max_items is not None:
        keep &= is_in_top(frames[:, 0], splits, max_items, largest=True)[:, None]
    return scored._like(keep[:, 0])


def is_in_top(values: Array, splits: Array, k: int, *, largest: bool) -> Array:
    """Mark the `k` largest or smallest values of each list. Ties go to the first; NaN is last."""
    is_top = namespace(values).zeros(len(values), bool)
    is_top[segments.argtopk(values[:, None], splits, k, descending=largest)[0][:, 0]] = True
    return is_top
