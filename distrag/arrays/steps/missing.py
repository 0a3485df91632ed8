"""Statistics that skip NaN, and steps for series that have gaps.

To skip NaN, each channel of each segment becomes a segment of its own, without them. Any statistic
then runs on those as it is.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from distrag.arrays.core.chunk import Chunk
from distrag.arrays.steps import State
from distrag.arrays.steps.checks import on_device_of, require_real, require_same_lists
from distrag.arrays.steps.statistics import Position, Statistic, statistic
from distrag.device import Array, namespace
from distrag.kernels import segments
from distrag.kernels.gather import list_starts, splits_to_ids


class _Present:
    """The values that are not NaN, channel after channel, and the splits between their segments.

    `bounds` are the splits before the NaN were dropped.
    """

    def __init__(self, frames: Array, splits: Array) -> None:
        xp, (flat, self.bounds) = namespace(frames), segments.channel_by_channel(frames, splits)
        self.places = xp.flatnonzero(flat == flat)
        self.frames, self.splits = (
            flat[self.places, None],
            xp.searchsorted(self.places, self.bounds),
        )
        self._shape = frames.shape[1], len(splits) - 1

    def by_channel(self, state: State) -> State:
        """Rearrange the state of these segments into (segments, channels)."""
        xp = namespace(self.places)
        return tuple(xp.ascontiguousarray(part.reshape(self._shape).T) for part in state)


def state_of(start: Callable[[Array, Array], State], *segmented: Array, skipna: bool) -> State:
    """Return ``start(frames, splits)``, with `skipna` for only the values that are not NaN."""
    if not skipna or segmented[0].dtype.kind not in "fc":
        return start(*segmented)
    present = _Present(*segmented)
    return present.by_channel(start(present.frames, present.splits))


@dataclass(frozen=True, kw_only=True)
class SkipNaN(Statistic):
    """Another statistic, of the values that are not NaN. Its state ends with their counts."""

    inner: Statistic

    def start(self, frames: Array, splits: Array) -> State:
        """Return the inner state, and the counts."""
        present = _Present(frames, splits)
        state = self.inner.start(present.frames, present.splits)
        if isinstance(self.inner, Position):  # Positions count the NaN too.
            xp, (bests, ranks, _) = namespace(frames), state
            places = xp.append(present.places, 0)[present.splits[:-1] + ranks[:, 0]]
            positions = xp.where(ranks[:, 0] < 0, -1, places - present.bounds[:-1])
            state = bests, positions, xp.diff(present.bounds)
        return present.by_channel((*state, present.splits[1:] - present.splits[:-1]))

    def merge(self, members: State, splits: Array) -> State:
        """Merge the inner states, and add the counts."""
        return *self.inner.merge(members[:-1], splits), segments.total(members[-1], splits)

    def finish(self, state: State) -> Array:
        """Finish the inner state. As in pandas, the extreme of no values is NaN."""
        results = self.inner.finish(state[:-1])
        if self.name in ("min", "max") and self.inner.initial is None:
            return namespace(results).where(state[-1] > 0, results, self.dtype.type(np.nan))
        return results


def statistic_of(
    name: str, source: np.dtype[Any], skipna: bool = False, **options: Any
) -> Statistic:
    """Return a statistic as `statistic` does. With `skipna`, it leaves out any NaN."""
    inner = statistic(name, source, **options)
    return (
        SkipNaN(inner.name, inner.dtype, inner=inner) if skipna and source.kind in "fc" else inner
    )


def diff(chunk: Chunk, *, periods: int) -> Chunk:
    """Subtract from each frame the one `periods` before it in its list, or give NaN if none is."""
    xp, values, splits = namespace(chunk.values), chunk.values, chunk.ragged_shape.layers[-1]
    count, out = len(values), xp.empty(values.shape, _inexact(chunk.dtype))
    reach = min(abs(periods), count)
    own, others = slice(reach, count), slice(count - reach)
    own, others = (own, others) if periods > 0 else (others, own)
    with np.errstate(invalid="ignore", over="ignore"):
        out[own] = _difference(values[own], values[others])
    lists, has_partner = splits_to_ids(splits, count), xp.zeros(count, bool)
    has_partner[own] = lists[own] == lists[others]
    out[~has_partner] = np.nan
    return chunk._like(out)


def interpolate(chunk: Chunk, times: Chunk | None, *, limit: int | None, direction: str) -> Chunk:
    """Fill each NaN from the nearest values before and after it, in its list and channel."""
    require_real(chunk, "interpolate")
    if times is not None:
        require_same_lists(chunk, times, chunk.ragged_axes)
    if chunk.dtype.kind != "f":
        return chunk._like(chunk.values.copy())
    xp, shape, splits = namespace(chunk.values), chunk.values.shape, chunk.ragged_shape.layers[-1]
    frames = chunk.values.reshape(len(chunk.values), math.prod(shape[1:]))
    present, flat = _Present(frames, splits), frames.T.flatten()
    if not len(present.places):
        return chunk._like(chunk.values.copy())

    gaps = xp.flatnonzero(xp.isnan(flat))
    lists = xp.searchsorted(present.bounds, gaps, "right") - 1
    following = xp.searchsorted(present.places, gaps)
    has_before, has_after = following > present.splits[lists], following < present.splits[lists + 1]
    # Beyond the first or the last value of a list, both neighbours are that value.
    last = len(present.places) - 1
    before = present.places[xp.clip(following - has_before, 0, last)]
    after = present.places[xp.clip(following - ~has_after, 0, last)]
    reach = len(flat) if limit is None else limit
    is_filled = has_before & (gaps - before <= reach) & (direction != "backward")
    is_filled |= has_after & (after - gaps <= reach) & (direction != "forward")
    gaps, before, after = gaps[is_filled], before[is_filled], after[is_filled]

    ticks = [gaps, before, after]
    if times is not None:
        clock = _rising(on_device_of(chunk, times.values), splits)
        ticks = [clock[places % len(frames)] for places in ticks]
    elapsed, span = _difference(ticks[0], ticks[1]), _difference(ticks[2], ticks[1])
    flat[gaps] = between(flat[before], flat[after], elapsed / xp.where(span > 0, span, np.inf))
    return chunk._like(xp.ascontiguousarray(flat.reshape(frames.shape[::-1]).T).reshape(shape))


def between(low: Array, high: Array, fraction: Array) -> Array:
    """Interpolate linearly, in float64. Equal ends, or a fraction of 0, give `low` exactly."""
    xp, low, high = namespace(low), low.astype(np.float64), high.astype(np.float64)
    with np.errstate(invalid="ignore"):
        return xp.where(
            (fraction == 0) | (low == high), low, low * (1 - fraction) + high * fraction
        )


def _rising(times: Array, splits: Array) -> Array:
    """Return times, or raise ValueError if they fall within a list, or are NaN."""
    is_first = list_starts(splits, len(times)) == namespace(times).arange(len(times))
    if not ((times[1:] >= times[:-1]) | is_first[1:]).all():
        raise ValueError("Expected times that rise within each row, with no NaN.")
    return times


def _inexact(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.kind in "fc" else np.result_type(dtype, np.float32)


def _difference(a: Array, b: Array) -> Array:
    """Return ``a - b`` as floats. Integers are subtracted first, since times need all 64 bits."""
    if a.dtype.kind in "fc":
        return a - b
    xp, is_negative = namespace(a), a < b
    size = (xp.maximum(a, b).astype(np.uint64) - xp.minimum(a, b).astype(np.uint64)).astype(float)
    return xp.where(is_negative, -size, size)
