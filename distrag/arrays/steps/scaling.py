"""Shifting and scaling values by a statistic of their line or group, in float64."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.core.chunk import Chunk
from distrag.arrays.steps import State
from distrag.arrays.steps.checks import on_device_of, require_real
from distrag.arrays.steps.segment_view import Lines
from distrag.arrays.steps.statistics import DoubleSpread, spread_of
from distrag.device import Array, namespace
from distrag.kernels import broadcast, segments


def standardize(chunk: Chunk, *, scale: bool) -> Chunk:
    """Standardize each row and channel."""
    require_real(chunk, "standardize")
    lines = Lines(chunk, range(1, chunk.ragged_axes + 1))
    return _standardized(
        chunk, lines, spread_of(chunk.dtype).start(lines.frames, lines.splits), scale
    )


def standardize_groups(chunk: Chunk, keys: NDArray[Any], groups: State, *, scale: bool) -> Chunk:
    """Standardize each row by the state of its group, as `Groups` gives it."""
    distinct, _, _, *moments = groups
    members = on_device_of(chunk, np.searchsorted(distinct, keys))
    state = tuple(on_device_of(chunk, part)[members] for part in moments)
    return _standardized(chunk, Lines(chunk, range(1, chunk.ragged_axes + 1)), state, scale)


def _standardized(chunk: Chunk, lines: Lines, state: State, scale: bool) -> Chunk:
    spread, (counts, means, spreads) = spread_of(chunk.dtype), state[-3:]
    if isinstance(spread, DoubleSpread) and not scale:  # the result is in the values' own units
        frames, means = lines.frames, spread.means(state)
    else:
        frames = spread.relative(lines.frames, lines.splits, state)
    results = broadcast.rescale(frames, lines.splits, means, _factors(counts, spreads, scale))
    return chunk._like(lines.restored(results))


def normalize(chunk: Chunk, *, axis: int, log: bool) -> Chunk:
    """Make each line, or its exponentials, sum to 1."""
    require_real(chunk, "normalize")
    floats = chunk.values.astype(np.result_type(chunk.dtype, np.float32), copy=False)
    lines, xp = Lines(chunk._like(floats), [axis]), namespace(floats)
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


def _factors(counts: Array, spreads: Array, scale: bool) -> Array:
    """Return one over each deviation: 0 for a constant, and NaN if it is not finite."""
    xp = namespace(spreads)
    with np.errstate(divide="ignore", invalid="ignore"):
        factors = xp.where(spreads == 0, 0, xp.sqrt(counts) / xp.sqrt(spreads)) if scale else 1.0
    return xp.where(xp.isfinite(spreads), factors, np.nan)
