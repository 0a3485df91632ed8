"""Steps that standardize and normalize values. Their statistics are computed in float64."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.core.chunk import Chunk
from distrag.arrays.steps import State
from distrag.arrays.steps.checks import on_device_of, require_real
from distrag.arrays.steps.missing import state_of
from distrag.arrays.steps.segment_view import SegmentView
from distrag.arrays.steps.statistics import Float64Spread, per_segment, spread_of
from distrag.device import Array, namespace
from distrag.kernels import broadcast, segments


def standardize(chunk: Chunk, *, scale: bool, skipna: bool) -> Chunk:
    """Subtract the mean of each row and channel, and with `scale` divide by its deviation."""
    require_real(chunk, "standardize")
    view = SegmentView(chunk, range(1, chunk.ragged_axes + 1))
    fused = None if skipna else segments.standardized(view.frames, view.splits, scale=scale)
    if fused is not None:
        return chunk._like(fused.reshape(chunk.values.shape))
    state = state_of(spread_of(chunk.dtype).start, view.frames, view.splits, skipna=skipna)
    return _standardized(chunk, view, state, scale)


def standardize_groups(chunk: Chunk, keys: NDArray[Any], groups: State, *, scale: bool) -> Chunk:
    """Standardize each row by the mean and deviation of its group.

    `keys` has each row's key, and `groups` is the state of the fold `reductions.Groups` over all
    rows.
    """
    distinct, _, _, *moments = groups
    members = on_device_of(chunk, np.searchsorted(distinct, keys))
    state = tuple(on_device_of(chunk, part)[members] for part in moments)
    return _standardized(chunk, SegmentView(chunk, range(1, chunk.ragged_axes + 1)), state, scale)


def _standardized(chunk: Chunk, view: SegmentView, state: State, scale: bool) -> Chunk:
    """Standardize the segments of `view`, given a `Spread` state with one entry for each."""
    spread, (counts, means, spreads) = spread_of(chunk.dtype), state[-3:]
    # Scaling by a power of two cancels only if the values are then divided by their deviation.
    if isinstance(spread, Float64Spread) and not scale:
        frames, means = view.frames, spread.means(state)
    else:
        frames = spread.relative(view.frames, view.splits, state)
    results = broadcast.rescale(frames, view.splits, means, _factors(counts, spreads, scale))
    return chunk._like(view.restored(results))


def normalize(chunk: Chunk, *, axis: int, log: bool) -> Chunk:
    """Divide the values by their sum along `axis`, or with `log` subtract their logsumexp."""
    require_real(chunk, "normalize")
    floats = chunk.values.astype(np.result_type(chunk.dtype, np.float32), copy=False)
    view, xp = SegmentView(chunk._like(floats), [axis]), namespace(floats)
    frames, splits = view.frames, view.splits
    if log:
        # Subtract the maximum first. Added to -1e30, the logarithm of a count would be lost.
        peaks = segments.extreme(frames, splits, largest=True).astype(np.float64)
        frames = broadcast.rescale(frames, splits, peaks, ones := xp.ones_like(peaks))
        results = broadcast.rescale(frames, splits, segments.log_sum_exp(frames, splits), ones)
        return chunk._like(view.restored(results))
    sums = segments.total(frames, splits)
    if (sums == 0).any():  # divide a list of zeros by 1
        sums = xp.where(segments.extreme(frames != 0, splits, largest=True), sums, 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        if frames.itemsize == 8:  # the reciprocal of a float64 sum may overflow
            results = per_segment(np.divide, frames, sums, splits)
        else:
            results = broadcast.rescale(frames, splits, xp.zeros_like(sums), 1 / sums)
    return chunk._like(view.restored(results))


def _factors(counts: Array, spreads: Array, scale: bool) -> Array:
    """Return the factors that multiply the centred values: 1 / deviation, or 1 without `scale`.

    A deviation of 0 gives the factor 0 instead of infinity. One that is not finite always gives
    NaN.
    """
    xp = namespace(spreads)
    with np.errstate(divide="ignore", invalid="ignore"):
        factors = xp.where(spreads == 0, 0, xp.sqrt(counts) / xp.sqrt(spreads)) if scale else 1.0
    return xp.where(xp.isfinite(spreads), factors, np.nan)
