"""Reductions along axes: within each row, over all rows, and over groups of rows.

This module arranges the values and the results. The arithmetic is in `statistics`.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.core.attrs import text
from distrag.arrays.core.chunk import Chunk
from distrag.arrays.core.validation import checked_axis
from distrag.arrays.steps import State
from distrag.arrays.steps.missing import state_of
from distrag.arrays.steps.segment_view import SegmentView
from distrag.arrays.steps.statistics import Statistic, spread_of, statistic
from distrag.device import Array, device_of, namespace, to_device
from distrag.kernels import segments
from distrag.kernels.gather import lengths_to_splits


@dataclass(frozen=True)
class Reduction:
    """A statistic over some axes, such as the mean over axis 1.

    If the axes include 0, use it as a `Fold`: `start`, `merge`, then `finish`. Otherwise call it,
    as the function of a step.
    """

    statistic: Statistic
    axes: tuple[int, ...]
    shape: tuple[int, ...]
    """The sizes of the dense axes of the result."""

    @classmethod
    def of(
        cls, statistic: Statistic, shape: tuple[int | None, ...], axis: Any, keepdims: bool
    ) -> Reduction:
        """Check a user's `axis` against `shape`, which has None for each ragged axis."""
        if axis is None:
            axis = range(len(shape))
        elif isinstance(axis, str) or not np.iterable(axis):
            axis = [axis]
        axes = tuple(sorted([checked_axis(each, len(shape)) for each in axis]))
        return cls(statistic, axes, _dense_axes_left(shape[1:], axes, bool(keepdims)))

    @property
    def __name__(self) -> str:
        return self.statistic.name

    def __call__(self, chunk: Chunk) -> Chunk:
        """Reduce within each row."""
        view = SegmentView(chunk, self.axes)
        results = self.statistic.of(view.frames, view.splits)
        return chunk._like(results.reshape(len(results), *self.shape), view.layers_above)

    def start(self, chunk: Chunk) -> State:
        """Reduce all rows of one chunk to a state."""
        view = SegmentView(chunk, self.axes)
        return self.statistic.start(view.frames, view.splits)

    def merge(self, *states: State) -> State:
        """Merge the states of consecutive chunks. They must be on the host."""
        return self.statistic.merge(stacked(states), np.array([0, len(states)]))

    def finish(self, state: State) -> Array:
        """Return the result for the state of all rows: an array, or a scalar if no axis remains."""
        return self.statistic.finish(state).reshape(self.shape)[()]


@dataclass(frozen=True)
class Groups:
    """The `Fold` behind ``groupby``: statistics of each channel, over the rows that share a key.

    The state serves all statistics at once, and each of its arrays has one entry per group. They
    are the sorted keys, the numbers of rows, the sums, and then the arrays of a `Spread` state.
    """

    dtype: np.dtype[Any]
    channels: tuple[int, ...]
    skipna: bool = False

    __name__ = "groupby"

    def start(self, chunk: Chunk, keys: NDArray[Any]) -> State:
        """Return the state of the groups in one chunk. `keys` has the key of each row."""
        rows = namespace(chunk.values).ones((len(chunk), 1), np.int64)
        return self._grouped(
            keys, rows, *state_of(self._sums, *_rows_of(chunk), skipna=self.skipna)
        )

    def merge(self, *states: State) -> State:
        """Merge the states of several chunks, on the host. Their groups may differ."""
        return self._grouped(*stacked(states))

    def finish(self, state: State, name: str, dtype: Any = None, ddof: float = 0) -> Array:
        """Return "keys", or the "size", "count", "sum", "mean", "var" or "std" of each group."""
        keys, rows, sums, moments, counts = *state[:3], state[3:], state[-3]
        if name == "count" and self.skipna:  # which may differ between channels
            return (counts + namespace(sums).zeros(sums.shape, np.int64)).reshape(
                len(keys), *self.channels
            )
        if name in ("keys", "size", "count"):
            return {"keys": keys, "size": rows[:, 0], "count": counts[:, 0]}[name]
        if name == "mean" and self.dtype.kind != "f":
            # A sum of integers may have wrapped around, but the variance's means have not.
            sums = spread_of(self.dtype).means(moments) * counts
        parts = {"sum": (sums,), "mean": (sums, counts)}.get(name, moments)
        results = statistic(name, self.dtype, dtype=dtype, ddof=ddof).finish(parts)
        return results.reshape(len(keys), *self.channels)

    def _sums(self, frames: Array, splits: Array) -> State:
        return segments.total(frames, splits), *spread_of(self.dtype).start(frames, splits)

    def _grouped(self, keys: NDArray[Any], *members: Array) -> State:
        """Merge the entries of a state that have equal keys."""
        distinct, (rows, sums, *moments), splits = grouped(keys, *members)
        merged = spread_of(self.dtype).merge(tuple(moments), splits)
        return distinct, segments.total(rows, splits), segments.total(sums, splits), *merged


@dataclass(frozen=True)
class GroupStatistic:
    """The `Fold` for one statistic of each channel, over the rows that share a key.

    The state is the sorted keys, followed by the statistic's state with one entry per key.
    """

    statistic: Statistic
    channels: tuple[int, ...]

    __name__ = "groupby"

    def start(self, chunk: Any, keys: NDArray[Any]) -> State:
        """Return the state of the groups in one chunk. `keys` has the key of each row."""
        return self._grouped(keys, *self.statistic.start(*_rows_of(chunk)))

    def merge(self, *states: State) -> State:
        """Merge the states of several chunks, on the host. Their groups may differ."""
        return self._grouped(*stacked(states))

    def finish(self, state: State) -> Array:
        """Return the statistic of each group."""
        return self.statistic.finish(state[1:]).reshape(len(state[0]), *self.channels)

    def _grouped(self, keys: NDArray[Any], *members: Array) -> State:
        distinct, in_order, splits = grouped(keys, *members)
        return distinct, *self.statistic.merge(in_order, splits)


def _rows_of(chunk: Chunk) -> tuple[Array, Array]:
    """Return the values as (frames, channels), and the splits that make each row a segment."""
    channels = math.prod(chunk.values.shape[1:])
    return chunk.values.reshape(len(chunk.values), channels), chunk._value_splits()


@functools.lru_cache
def _dense_axes_left(
    row_shape: tuple[int | None, ...], axes: tuple[int, ...], keepdims: bool
) -> tuple[int, ...]:
    """Return the sizes of the dense axes that remain after reducing `axes`.

    `row_shape` is the shape without axis 0. Raise a ValueError if an axis repeats, or if an axis is
    reduced without the ragged axes inside it.
    """
    if len(set(axes)) < len(axes):
        raise ValueError(f"Expected each axis once, got {axes}.")
    depth = row_shape.count(None)
    outermost = min([*axes, depth + 1])
    if not set(axes) >= set(inner := range(outermost, depth + 1)):
        raise ValueError(
            f"Expected the ragged axes inside axis {outermost} to be reduced with it, as in "
            f"axis={tuple(inner)}, got axis={axes}. To line rows up, use to_padded."
        )
    sizes = [1 if axis in axes else size or 0 for axis, size in enumerate((None, *row_shape))]
    return tuple(sizes[a] for a in range(outermost, len(sizes)) if keepdims or a not in axes)


def stacked(states: tuple[State, ...]) -> State:
    """Concatenate states on the host, array by array."""
    return tuple(text.concatenate(parts) for parts in zip(*states, strict=True))


def grouped(keys: NDArray[Any], *members: Array) -> tuple[NDArray[Any], State, Array]:
    """Sort the entries of some arrays by key, so that each group is one segment.

    Return the distinct keys, the sorted arrays, and the splits between groups. The keys ``[b, a,
    b]`` and the array ``[1, 2, 3]`` give ``[a, b]``, ``([2, 1, 3],)`` and ``[0, 1, 3]``.
    """
    distinct, sizes = np.unique(keys, return_counts=True)
    device = device_of(members[0])
    order = to_device(np.argsort(keys, kind="stable"), device)
    return distinct, tuple(m[order] for m in members), to_device(lengths_to_splits(sizes), device)
