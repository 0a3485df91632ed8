"""The statistics that reductions compute, in stages so that partial results can be merged.

The input is a 2-D array of (frames, channels), and splits that divide the frames into *segments*.
Each channel is reduced separately. For the mean of one channel:

    start    frames [1, 2, 6], splits [0, 2, 3]   ->  state: sums [3, 6], counts [2, 1]
    merge    that state, splits [0, 2]            ->  state: sums [9], counts [3]
    finish   that state                           ->  [3.0]

A *state* is a tuple of arrays, each with one entry per segment. In `merge`, these entries are
called *members*, and the splits divide them into the groups to be merged.
"""

from __future__ import annotations

import abc
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from distrag.arrays.core.validation import checked_scalar
from distrag.arrays.steps import State
from distrag.arrays.steps.checks import require_real
from distrag.device import Array, namespace
from distrag.kernels import broadcast, segments
from distrag.kernels.gather import lengths_to_splits, splits_to_ids

# Between 2**-400 and 2**400, the squares of values and of their rounding errors fit in float64.
_SAFE_EXPONENT = 400
# Below the exponent of any float64, so that a segment of zeros never sets its group's scale.
_EXPONENT_OF_ZERO = -2000
# The ufunc that combines a statistic's result with its initial value.
_UFUNC_NAMES = {"sum": "add", "logsumexp": "logaddexp", "max": "maximum", "min": "minimum"}
_UFUNC_NAMES |= {"any": "maximum", "all": "minimum"}


@dataclass(frozen=True)
class Statistic(abc.ABC):
    """A statistic with its options. `name` is NumPy's, and tells apart those that share a class."""

    name: str
    dtype: np.dtype[Any]
    """The dtype of the result."""
    initial: Any = None
    ddof: float = 0

    def of(self, frames: Array, splits: Array) -> Array:
        """Return the statistic of each segment and channel."""
        return self.finish(self.start(frames, splits))

    @abc.abstractmethod
    def start(self, frames: Array, splits: Array) -> State:
        """Return the state of each segment."""

    def merge(self, members: State, splits: Array) -> State:
        """Return the state of each group of members. By default, reduce them like values."""
        return self.start(members[0], splits)

    def finish(self, state: State) -> Array:
        """Return the result for each entry of a state.

        By default that is the state's only array, combined with the initial value if there is one.
        """
        (results,) = state
        if self.initial is not None:
            combine = getattr(namespace(results), _UFUNC_NAMES[self.name])
            with np.errstate(invalid="ignore"):
                results = combine(results, self.initial)
        return results.astype(self.dtype, copy=False)


class Additive(Statistic):
    """A statistic whose states are merged by adding them."""

    def merge(self, members: State, splits: Array) -> State:
        """Add up each array of the states."""
        return tuple(segments.total(member, splits) for member in members)


class Sum(Additive):
    """The sum, accumulated in 64 bits."""

    def of(self, frames: Array, splits: Array) -> Array:
        """Return the sums. Let the kernel round to 32 bits if `finish` would do nothing else."""
        if self.initial is None and frames.dtype == self.dtype and self.dtype.char in "fF":
            return segments.total(frames, splits, self.dtype)
        return super().of(frames, splits)

    def start(self, frames: Array, splits: Array) -> State:
        """Return the sums."""
        wide = segments.accumulator_for(self.dtype)
        if wide.kind == "c" and frames.dtype.kind != "c":
            frames = frames.astype(wide)
        return (segments.total(frames, splits, wide),)


class Mean(Additive):
    """The sum divided by the count."""

    def start(self, frames: Array, splits: Array) -> State:
        """Return the sums and the counts."""
        return *Sum("sum", self.dtype).start(frames, splits), counts_of(splits)

    def finish(self, state: State) -> Array:
        """Divide the sums by the counts. An empty segment gives NaN."""
        with np.errstate(invalid="ignore"):
            return (state[0] / state[1]).astype(self.dtype, copy=False)


class Spread(Statistic):
    """The variance or the standard deviation.

    The state is (counts, means, spreads), where a *spread* is the sum of squared deviations from
    the mean. All arithmetic is in float64, which is not enough for 64-bit values. The subclasses
    for those therefore put a *reference* for each segment first in the state. The means and spreads
    are then those of the values `relative` to it.
    """

    def start(self, frames: Array, splits: Array) -> State:
        """Return the counts, the means and the sums of squared deviations."""
        return counts_of(splits), *segments.moments(frames, splits)

    def relative(self, frames: Array, splits: Array, state: State) -> Array:
        """Return the values as floats, relative to their segment's reference if there is one."""
        return frames.astype(np.result_type(frames.dtype, np.float32), copy=False)

    def means(self, state: State) -> Array:
        """Return the means of the original values, with any reference undone."""
        return state[-2]

    def merge(self, members: State, splits: Array) -> State:
        """Merge relative to a group's largest mean, so that a large offset costs no precision."""
        counts, means, spreads = members
        xp, groups = namespace(means), splits_to_ids(splits, len(means))
        totals = segments.total(counts, splits)
        origins = segments.extreme(xp.where(counts > 0, means, -np.inf), splits, largest=True)
        origins = xp.where(totals > 0, origins, 0)
        with np.errstate(invalid="ignore", over="ignore"):
            offsets = xp.where(counts > 0, means - origins[groups], 0)
            shifts = segments.total(counts * offsets, splits) / xp.maximum(totals, 1)
            spreads = spreads + counts * (offsets - shifts[groups]) ** 2
            return totals, origins + shifts, segments.total(spreads, splits)

    def finish(self, state: State) -> Array:
        """Divide the spreads by ``count - ddof``. Give NaN if that or the count is not positive."""
        counts, _, spreads = state[-3:]
        xp, has_enough = namespace(spreads), (counts > self.ddof) & (counts > 0)
        variances = spreads / xp.where(has_enough, counts - self.ddof, np.nan)
        return (xp.sqrt(variances) if self.name == "std" else variances).astype(self.dtype)


class Int64Spread(Spread):
    """The spread of int64 or uint64 values, which float64 would round.

    A segment's reference is its minimum, which is subtracted exactly before the conversion to
    floats.
    """

    def start(self, frames: Array, splits: Array) -> State:
        """Return the minima, and the state of the distances from them."""
        minima = segments.extreme(frames, splits, largest=False)
        return minima, *super().start(self.relative(frames, splits, (minima,)), splits)

    def relative(self, frames: Array, splits: Array, state: State) -> Array:
        """Subtract each segment's minimum, and convert to float64."""
        return _as_distances(per_segment(np.subtract, frames, state[0], splits))

    def means(self, state: State) -> Array:
        """Add the minima back to the relative means."""
        return state[0] + state[-2]

    def merge(self, members: State, splits: Array) -> State:
        """Shift the members' means to their group's minimum, and merge."""
        minima, counts, means, spreads = members
        least = segments.extreme(minima, splits, largest=False)
        shifts = _as_distances(per_segment(np.subtract, minima, least, splits))
        return least, *super().merge((counts, means + shifts, spreads), splits)


class Float64Spread(Spread):
    """The spread of float64 values, whose squares may overflow or underflow.

    A segment's reference is an exponent e, and its values are divided by ``2**e``. For values of
    ordinary size, e is 0 and nothing is scaled.
    """

    def start(self, frames: Array, splits: Array) -> State:
        """Return the exponents, and the state of the scaled values."""
        xp, (counts, means, spreads) = namespace(frames), super().start(frames, splits)
        sizes = xp.maximum(abs(means), xp.sqrt(spreads))
        is_safe = (sizes > 2.0**-_SAFE_EXPONENT) & (sizes < 2.0**_SAFE_EXPONENT)
        exponents = xp.where(is_safe, 0, _EXPONENT_OF_ZERO).astype(np.int32)
        if (is_safe | (counts == 0)).all():
            return exponents, counts, means, spreads
        peaks = segments.extreme(abs(frames), splits, largest=True)
        exponents = xp.where(is_safe | (peaks <= 0), exponents, xp.frexp(peaks)[1])
        return exponents, *super().start(self.relative(frames, splits, (exponents,)), splits)

    def relative(self, frames: Array, splits: Array, state: State) -> Array:
        """Divide by each segment's power of two, which is exact."""
        is_scaled = (state[0] != 0) & (state[0] != _EXPONENT_OF_ZERO)
        return per_segment(np.ldexp, frames, -state[0], splits) if is_scaled.any() else frames

    def means(self, state: State) -> Array:
        """Multiply the scaled means by the powers of two."""
        return namespace(state[0]).ldexp(state[-2], state[0])

    def merge(self, members: State, splits: Array) -> State:
        """Rescale the members to their group's largest exponent, and merge."""
        exponents, counts, means, spreads = members
        xp, largest = namespace(means), segments.extreme(exponents, splits, largest=True)
        shifts = per_segment(np.subtract, exponents, largest, splits)
        scaled = counts, xp.ldexp(means, shifts), xp.ldexp(spreads, 2 * shifts)
        return largest, *super().merge(scaled, splits)

    def finish(self, state: State) -> Array:
        """Finish in float64, and undo the scaling."""
        results = Spread(self.name, np.dtype(np.float64), ddof=self.ddof).finish(state)
        exponents = state[0] if self.name == "std" else 2 * state[0]
        with np.errstate(over="ignore"):
            return namespace(results).ldexp(results, exponents).astype(self.dtype, copy=False)


class Extreme(Statistic):
    """The maximum or the minimum. ``any`` and ``all`` are the maximum and minimum of booleans."""

    @property
    def seeks_largest(self) -> bool:
        """Whether this is a maximum, and not a minimum."""
        return self.name in ("max", "any")

    def start(self, frames: Array, splits: Array) -> State:
        """Return the extremes."""
        frames = frames.astype(self.dtype, copy=False)
        return (segments.extreme(frames, splits, largest=self.seeks_largest),)


class Position(Statistic):
    """``argmax`` or ``argmin``: the first position of the extreme, or -1 in an empty segment."""

    def start(self, frames: Array, splits: Array) -> State:
        """Return the extremes, their positions, and the counts."""
        largest = self.name == "argmax"
        return *segments.extreme_at(frames, splits, largest=largest), counts_of(splits)

    def merge(self, members: State, splits: Array) -> State:
        """Pick the best member, and add the counts of the members before it to its position.

        All members must form one group.
        """
        bests, positions, counts = members
        xp, starts = namespace(bests), lengths_to_splits(counts[:, 0])
        best, winners, _ = self.start(bests, splits)
        # An empty member wins only if all others tie with it, so the first of those is taken.
        is_empty = xp.take_along_axis(positions, winners, axis=0) < 0
        winners = xp.where(is_empty, (positions >= 0).argmax(axis=0), winners)
        within = xp.take_along_axis(positions, winners, axis=0)
        return (
            best,
            xp.where(within < 0, -1, starts[winners] + within),
            counts.sum(0, keepdims=True),
        )

    def finish(self, state: State) -> Array:
        """Return the positions, with -1 where the initial value is more extreme than any value."""
        best, positions, _ = state
        if self.initial is None:
            return positions
        is_beaten = best < self.initial if self.name == "argmax" else best > self.initial
        return namespace(best).where(is_beaten, -1, positions)


class LogSumExp(Statistic):
    """The logarithm of the sum of exponentials."""

    def start(self, frames: Array, splits: Array) -> State:
        """Return the result for each segment, in float64."""
        return (segments.log_sum_exp(frames, splits),)


_SPREADS_OF_64_BITS = {"f": Float64Spread, "i": Int64Spread, "u": Int64Spread}


def counts_of(splits: Array) -> Array:
    """Return the length of each segment, in the shape (segments, 1)."""
    return (splits[1:] - splits[:-1])[:, None]


def per_segment(ufunc: np.ufunc, frames: Array, operands: Array, splits: Array) -> Array:
    """Return ``ufunc(frame, operands[i])`` for each frame, where i is its segment."""
    return broadcast.apply(ufunc, [frames, broadcast.PerRow(operands, splits)], len(frames))[0]


def _as_distances(differences: Array) -> Array:
    """Convert non-negative differences to float64. Those of 2**63 or more wrapped in int64."""
    return differences.view(np.uint64).astype(np.float64)


def spread_of(source: np.dtype[Any]) -> Spread:
    """Return the `Spread` that computes the float64 variance of values of the dtype `source`."""
    kind = _SPREADS_OF_64_BITS.get(source.kind, Spread) if source.itemsize == 8 else Spread
    return kind("var", np.dtype(np.float64))


def statistic(
    name: str, source: np.dtype[Any], *, dtype: Any = None, initial: Any = None, ddof: float = 0
) -> Statistic:
    """Return the statistic `name` for values of the dtype `source`.

    Raise a TypeError if it is not defined for complex values, or if `dtype` cannot hold the result,
    and a ValueError if `initial` does not fit.
    """
    kind, result = _kind_and_type(name, source)
    narrowest = source if name == "sum" else result
    if dtype is not None and not np.can_cast(narrowest, dtype, "same_kind"):
        raise TypeError(f"Expected a dtype that holds the {name}, such as {result}, got {dtype}.")
    result = result if dtype is None else np.dtype(dtype)
    if initial is not None:
        initial = checked_scalar(initial, source if kind is Position else result, "initial")
    return kind(name, result, initial, ddof)


@functools.cache
def _kind_and_type(name: str, source: np.dtype[Any]) -> tuple[type[Statistic], np.dtype[Any]]:
    """Return the class of a statistic, and the default dtype of its result."""
    inexact = source if source.kind in "fc" else np.dtype(np.float64)
    total = source if source.kind in "fc" else segments.accumulator_for(source)
    kinds: dict[str, tuple[type[Statistic], np.dtype[Any]]] = {
        "sum": (Sum, total),
        "mean": (Mean, inexact),
        "logsumexp": (LogSumExp, inexact),
        **dict.fromkeys(("var", "std"), (type(spread_of(source)), inexact)),
        **dict.fromkeys(("min", "max"), (Extreme, source)),
        **dict.fromkeys(("any", "all"), (Extreme, np.dtype(bool))),
        **dict.fromkeys(("argmin", "argmax"), (Position, np.dtype(np.int64))),
    }
    kind, result = kinds[name]
    if name not in ("sum", "mean", "any", "all"):
        require_real(source, name)
    return kind, result
