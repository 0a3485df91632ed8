"""Shifting and scaling values by a statistic of their line or group, in float64."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.chunk import Chunk
from distrag.arrays.steps import State
from distrag.arrays.steps.lines import Lines
from distrag.arrays.steps.operands import beside, require_real
from distrag.arrays.steps.statistics import counts_of
from distrag.device import Array, namespace
from distrag.kernels import broadcast, segments

_LEAST_SAFE_SPREAD = 1e-250


def standardize(chunk: Chunk, *, scale: bool) -> Chunk:
    """Standardize each row and channel."""
    lines = _float_lines(chunk, range(1, chunk.ragged_axes + 1), "standardize")
    frames, splits = lines.frames, lines.splits
    means, spreads = segments.moments(frames, splits)
    is_safe = (spreads > _LEAST_SAFE_SPREAD) & (spreads < np.inf) if frames.itemsize == 8 else None
    if scale and is_safe is not None and not is_safe.all():
        frames = _near_one(frames, splits)
        means, spreads = segments.moments(frames, splits)
    factors = _factors(counts_of(splits), spreads, scale)
    return chunk._like(lines.restored(broadcast.rescale(frames, splits, means, factors)))


def standardize_groups(chunk: Chunk, keys: NDArray[Any], groups: State, *, scale: bool) -> Chunk:
    """Standardize each row by the state of its group, as `Groups` gives it."""
    lines = _float_lines(chunk, range(1, chunk.ragged_axes + 1), "standardize")
    members = beside(chunk, np.searchsorted(groups[0], keys))
    counts, means, spreads = (beside(chunk, part)[members] for part in groups[-3:])
    results = broadcast.rescale(lines.frames, lines.splits, means, _factors(counts, spreads, scale))
    return chunk._like(lines.restored(results))


def normalize(chunk: Chunk, *, axis: int, log: bool) -> Chunk:
    """Make each line, or its exponentials, sum to 1."""
    lines, xp = _float_lines(chunk, [axis], "normalize"), namespace(chunk.values)
    frames, splits = lines.frames, lines.splits
    if log:
        # The maximum goes first: beside -1e30, the logarithm of a count would be rounded away.
        peaks = segments.extreme(frames, splits, largest=True).astype(np.float64)
        frames = broadcast.rescale(frames, splits, peaks, ones := xp.ones_like(peaks))
        results = broadcast.rescale(frames, splits, segments.log_sum_exp(frames, splits), ones)
        return chunk._like(lines.restored(results))
    sums = segments.total(frames, splits)
    if (sums == 0).any():
        sums = xp.where(segments.extreme(frames != 0, splits, largest=True), sums, 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        if frames.itemsize == 8:  # one over a sum may not fit
            (results,) = broadcast.apply(
                np.divide, [frames, broadcast.PerRow(sums, splits)], len(frames)
            )
        else:
            results = broadcast.rescale(frames, splits, xp.zeros_like(sums), 1 / sums)
    return chunk._like(lines.restored(results))


def _float_lines(chunk: Chunk, axes: Any, operation: str) -> Lines:
    require_real(chunk, operation)
    floats = chunk.values.astype(np.result_type(chunk.dtype, np.float32), copy=False)
    return Lines(chunk._like(floats), axes)


def _factors(counts: Array, spreads: Array, scale: bool) -> Array:
    """Return one over each deviation: 0 for a constant, and NaN if it is not finite."""
    xp = namespace(spreads)
    with np.errstate(divide="ignore", invalid="ignore"):
        factors = xp.where(spreads == 0, 0, xp.sqrt(counts) / xp.sqrt(spreads)) if scale else 1.0
    return xp.where(xp.isfinite(spreads), factors, np.nan)


def _near_one(frames: Array, splits: Array) -> Array:
    """Scale each line by a power of two, which is exact, so that its squares fit in float64."""
    xp = namespace(frames)
    _, exponents = xp.frexp(segments.extreme(xp.abs(frames), splits, largest=True))
    (scaled,) = broadcast.apply(
        np.ldexp, [frames, broadcast.PerRow(-exponents, splits)], len(frames)
    )
    return scaled
