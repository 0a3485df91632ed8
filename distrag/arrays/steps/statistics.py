"""What reductions compute. Each has a state for some values, and states can be merged.

A state is a tuple of arrays with one entry for each line. `merge` takes the states of members, and
the splits that group them.
"""

from __future__ import annotations

import abc
import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from distrag.arrays.core.validation import checked_scalar
from distrag.arrays.steps import State
from distrag.device import Array, namespace
from distrag.kernels import broadcast, segments
from distrag.kernels.gather import lengths_to_splits, splits_to_ids

_SAFE_EXPONENT = 400  # squares of such sizes, and of their rounding errors, fit in float64
_EXPONENT_OF_ZERO = -2000  # below that of any float64, so that zeros never set a group's scale


@dataclass(frozen=True)
class Statistic(abc.ABC):
    """The options that any statistic may have. `dtype` is the result's."""

    name: str
    dtype: np.dtype[Any]
    initial: Any = None
    ddof: float = 0

    takes_complex: ClassVar[bool] = False

    def of(self, frames: Array, splits: Array) -> Array:
        """Return the statistic of each line and channel."""
        return self.finish(self.start(frames, splits))

    @abc.abstractmethod
    def start(self, frames: Array, splits: Array) -> State:
        """Return the state of each line."""

    def merge(self, members: State, splits: Array) -> State:
        """Return the state of each group of members."""
        return self.start(members[0], splits)

    @abc.abstractmethod
    def finish(self, state: State) -> Array:
        """Turn states into results."""


class Sum(Statistic):
    """The sum, kept in 64 bits."""

    takes_complex = True

    def of(self, frames: Array, splits: Array) -> Array:
        """Round in the kernel where that is all that `finish` would do."""
        if self.initial is None and frames.dtype == self.dtype and self.dtype.char in "fF":
            return segments.total(frames, splits, self.dtype)
        return super().of(frames, splits)

    def start(self, frames: Array, splits: Array) -> State:
        """Return the sums."""
        wide = segments.accumulator_for(self.dtype)
        if frames.dtype.kind != wide.kind == "c":
            frames = frames.astype(wide)
        return (segments.total(frames, splits, wide),)

    def finish(self, state: State) -> Array:
        """Add the initial value, and round."""
        sums = state[0] if self.initial is None else state[0] + self.initial
        return sums.astype(self.dtype, copy=False)


class Mean(Sum):
    """The sum over the count."""

    def of(self, frames: Array, splits: Array) -> Array:
        """Return the means."""
        return Statistic.of(self, frames, splits)

    def start(self, frames: Array, splits: Array) -> State:
        """Return the sums and the counts."""
        return *super().start(frames, splits), counts_of(splits)

    def merge(self, members: State, splits: Array) -> State:
        """Add up both."""
        return tuple(segments.total(member, splits) for member in members)

    def finish(self, state: State) -> Array:
        """Divide."""
        with np.errstate(invalid="ignore"):
            return (state[0] / state[1]).astype(self.dtype, copy=False)


class Spread(Statistic):
    """The variance or the standard deviation.

    Its state ends in the counts, the means and the sums of squared deviations. Where float64 cannot
    hold those of the values themselves, a subclass puts each line's *reference* first, and they are
    those of the values `relative` to it.
    """

    def start(self, frames: Array, splits: Array) -> State:
        """Return the counts, the means and the sums of squared deviations."""
        return counts_of(splits), *segments.moments(frames, splits)

    def relative(self, frames: Array, splits: Array, state: State) -> Array:
        """Return the values whose means and deviations a state has, as floats."""
        return frames.astype(np.result_type(frames.dtype, np.float32), copy=False)

    def means(self, state: State) -> Array:
        """Return the means of the values themselves."""
        return state[-2]

    def merge(self, members: State, splits: Array) -> State:
        """Merge about one member's mean, so that an offset costs no precision."""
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
        """Divide by the degrees of freedom; with none, the result is NaN."""
        counts, _, spreads = state
        xp = namespace(spreads)
        variances = spreads / xp.where(
            (counts > self.ddof) & (counts > 0), counts - self.ddof, np.nan
        )
        return (xp.sqrt(variances) if self.name == "std" else variances).astype(self.dtype)


class LongIntegerSpread(Spread):
    """That of 64-bit integers, which float64 would round. The reference is a line's minimum."""

    def start(self, frames: Array, splits: Array) -> State:
        """Return the minima, and the state of the distances from them."""
        minima = segments.extreme(frames, splits, largest=False)
        return minima, *super().start(self.relative(frames, splits, (minima,)), splits)

    def relative(self, frames: Array, splits: Array, state: State) -> Array:
        """Subtract the minima."""
        return _as_distances(_per_line(np.subtract, frames, state[0], splits))

    def means(self, state: State) -> Array:
        """Add the minima."""
        return state[0] + state[-2]

    def merge(self, members: State, splits: Array) -> State:
        """Refer all members to their group's minimum."""
        minima, counts, means, spreads = members
        least = segments.extreme(minima, splits, largest=False)
        shifts = _as_distances(_per_line(np.subtract, minima, least, splits))
        return least, *super().merge((counts, means + shifts, spreads), splits)

    def finish(self, state: State) -> Array:
        """Ignore the minima."""
        return super().finish(state[1:])


class DoubleSpread(Spread):
    """That of float64 values, whose squares may not fit. The reference is a power of two."""

    def start(self, frames: Array, splits: Array) -> State:
        """Return the exponents, which are 0 for lines of ordinary size, and the scaled state."""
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
        """Divide by the powers of two, which is exact."""
        is_scaled = (state[0] != 0) & (state[0] != _EXPONENT_OF_ZERO)
        return _per_line(np.ldexp, frames, -state[0], splits) if is_scaled.any() else frames

    def means(self, state: State) -> Array:
        """Multiply by the powers of two."""
        return namespace(state[0]).ldexp(state[-2], state[0])

    def merge(self, members: State, splits: Array) -> State:
        """Refer all members to their group's largest power of two."""
        exponents, counts, means, spreads = members
        xp, largest = namespace(means), segments.extreme(exponents, splits, largest=True)
        shifts = _per_line(np.subtract, exponents, largest, splits)
        scaled = counts, xp.ldexp(means, shifts), xp.ldexp(spreads, 2 * shifts)
        return largest, *super().merge(scaled, splits)

    def finish(self, state: State) -> Array:
        """Scale the result back."""
        results = Spread(self.name, np.dtype(np.float64), ddof=self.ddof).finish(state[1:])
        exponents = state[0] if self.name == "std" else 2 * state[0]
        with np.errstate(over="ignore"):
            return namespace(results).ldexp(results, exponents).astype(self.dtype, copy=False)


class Extreme(Statistic):
    """The maximum or the minimum. Those of truth values are `any` and `all`."""

    @property
    def seeks_largest(self) -> bool:
        """Whether it is a maximum."""
        return self.name in ("max", "any")

    def start(self, frames: Array, splits: Array) -> State:
        """Return the extremes."""
        frames = frames.astype(self.dtype, copy=False)
        return (segments.extreme(frames, splits, largest=self.seeks_largest),)

    def finish(self, state: State) -> Array:
        """Let the initial value take part."""
        if self.initial is None:
            return state[0]
        xp = namespace(state[0])
        return (xp.maximum if self.seeks_largest else xp.minimum)(state[0], self.initial)


class Position(Statistic):
    """Where the maximum or the minimum first occurs. Members without values must come last."""

    def start(self, frames: Array, splits: Array) -> State:
        """Return the extremes, their positions, and the counts."""
        largest = self.name == "argmax"
        return *segments.extreme_at(frames, splits, largest=largest), counts_of(splits)

    def merge(self, members: State, splits: Array) -> State:
        """Offset each winner's position by the values before it. There is one group."""
        bests, positions, counts = members
        xp, starts = namespace(bests), lengths_to_splits(counts[:, 0])
        best, winners, _ = self.start(bests, splits)
        at = starts[winners] + xp.take_along_axis(positions, winners, axis=0)
        return best, at, starts[-1:, None]

    def finish(self, state: State) -> Array:
        """Return -1 where the initial value is better than all."""
        best, positions, _ = state
        if self.initial is None:
            return positions
        is_beaten = best < self.initial if self.name == "argmax" else best > self.initial
        return namespace(best).where(is_beaten, -1, positions)


class LogSumExp(Statistic):
    """The logarithm of the sum of exponentials."""

    def start(self, frames: Array, splits: Array) -> State:
        """Return it in float64."""
        return (segments.log_sum_exp(frames, splits),)

    def finish(self, state: State) -> Array:
        """Let the initial value take part, and round."""
        (logs,) = state
        if self.initial is not None:
            with np.errstate(invalid="ignore"):
                logs = namespace(logs).logaddexp(logs, self.initial)
        return logs.astype(self.dtype, copy=False)


def counts_of(splits: Array) -> Array:
    """Return each line's length, as a column."""
    return (splits[1:] - splits[:-1])[:, None]


def _per_line(ufunc: np.ufunc, frames: Array, operands: Array, splits: Array) -> Array:
    """Call a ufunc on each frame and its line's operand."""
    return broadcast.apply(ufunc, [frames, broadcast.PerRow(operands, splits)], len(frames))[0]


def _as_distances(differences: Array) -> Array:
    """Convert differences of 0 or more, which may have wrapped around in int64, to floats."""
    return differences.view(np.uint64).astype(np.float64)


def spread_of(source: np.dtype[Any]) -> Spread:
    """Return the variance of values of a type."""
    return _spread_class(source)("var", np.dtype(np.float64))


def _spread_class(source: np.dtype[Any]) -> type[Spread]:
    if source.itemsize < 8 or source.kind == "c":
        return Spread
    return DoubleSpread if source.kind == "f" else LongIntegerSpread


def statistic(
    name: str, source: np.dtype[Any], *, dtype: Any = None, initial: Any = None, ddof: float = 0
) -> Statistic:
    """Return a statistic of values of the type `source`, with its options checked."""
    kind, result = _kind_and_type(name, source)
    if dtype is not None:
        if not np.can_cast(source if name == "sum" else result, dtype, "same_kind"):
            raise TypeError(
                f"Expected a dtype that holds the {name}, such as {result}, got {dtype}."
            )
        result = np.dtype(dtype)
    if initial is not None:
        initial = checked_scalar(initial, source if kind is Position else result, "initial")
    return kind(name, result, initial, ddof)


@functools.cache
def _kind_and_type(name: str, source: np.dtype[Any]) -> tuple[type[Statistic], np.dtype[Any]]:
    inexact = source if source.kind in "fc" else np.dtype(np.float64)
    total = source if source.kind in "fc" else segments.accumulator_for(source)
    kinds: dict[str, tuple[type[Statistic], np.dtype[Any]]] = {
        "sum": (Sum, total),
        "mean": (Mean, inexact),
        "logsumexp": (LogSumExp, inexact),
        **dict.fromkeys(("var", "std"), (_spread_class(source), inexact)),
        **dict.fromkeys(("min", "max"), (Extreme, source)),
        **dict.fromkeys(("any", "all"), (Extreme, np.dtype(bool))),
        **dict.fromkeys(("argmin", "argmax"), (Position, np.dtype(np.int64))),
    }
    kind, result = kinds[name]
    if source.kind == "c" and not (kind.takes_complex or result.kind == "b"):
        raise TypeError(
            f"Expected real values for {name}, got {source}. Take their magnitudes first."
        )
    return kind, result
