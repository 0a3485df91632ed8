"""Reducing axes: within each row, over all rows, and over the rows that share an attribute."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.core.chunk import Chunk
from distrag.arrays.core.validation import checked_axis
from distrag.arrays.steps import State
from distrag.arrays.steps.segment_view import Lines
from distrag.arrays.steps.statistics import Position, Statistic, spread_of, statistic
from distrag.device import Array, device_of, namespace, to_device
from distrag.kernels import segments
from distrag.kernels.gather import lengths_to_splits


@dataclass(frozen=True)
class Reduction:
    """A statistic over some axes. It is a step's function, or a `Fold` if axis 0 is among them."""

    statistic: Statistic
    axes: tuple[int, ...]
    shape: tuple[int, ...]
    """The dense axes of the result."""

    @classmethod
    def of(
        cls, statistic: Statistic, shape: tuple[int | None, ...], axis: Any, keepdims: bool
    ) -> Reduction:
        """Check the axes, given a shape with None for each ragged one."""
        given = (
            range(len(shape))
            if axis is None
            else [axis]
            if isinstance(axis, str) or not np.iterable(axis)
            else axis
        )
        axes = tuple(sorted([checked_axis(axis, len(shape)) for axis in given]))
        return cls(statistic, axes, _dense_axes_left(shape[1:], axes, bool(keepdims)))

    @property
    def __name__(self) -> str:
        return self.statistic.name

    def __call__(self, chunk: Chunk) -> Chunk:
        """Reduce within each row."""
        lines = Lines(chunk, self.axes)
        results = self.statistic.of(lines.frames, lines.splits)
        return chunk._like(results.reshape(len(results), *self.shape), lines.layers_above)

    def start(self, chunk: Chunk) -> State:
        """Return the state of all rows."""
        lines = Lines(chunk, self.axes)
        return self.statistic.start(lines.frames, lines.splits)

    def merge(self, *states: State) -> State:
        """Merge states on the host."""
        if isinstance(self.statistic, Position):
            states = tuple(sorted(states, key=lambda state: not state[-1].any()))
        return self.statistic.merge(stacked(states), np.array([0, len(states)]))

    def finish(self, state: State) -> Array:
        """Return the result over all rows."""
        return self.statistic.finish(state).reshape(self.shape)[()]


@dataclass(frozen=True)
class Groups:
    """The `Fold` of each channel's values in the rows that share a key.

    Its state is the sorted keys, then each group's rows, sums, and state of the variance.
    """

    dtype: np.dtype[Any]
    channels: tuple[int, ...]

    @property
    def __name__(self) -> str:
        return "groupby"

    def start(self, chunk: Chunk, keys: NDArray[Any]) -> State:
        """Reduce each row, and merge the rows of each group."""
        frames = chunk.values.reshape(len(chunk.values), math.prod(self.channels))
        splits, rows = chunk._value_splits(), namespace(frames).ones((len(chunk), 1), np.int64)
        moments = spread_of(self.dtype).start(frames, splits)
        return self._grouped(keys, rows, segments.total(frames, splits), *moments)

    def merge(self, *states: State) -> State:
        """Merge states on the host."""
        return self._grouped(*stacked(states))

    def finish(self, state: State, name: str, dtype: Any = None, ddof: float = 0) -> Array:
        """Return the keys, or one statistic of each group."""
        keys, rows, sums, moments, counts = *state[:3], state[3:], state[-3]
        if name in ("keys", "size", "count"):
            return {"keys": keys, "size": rows[:, 0], "count": counts[:, 0]}[name]
        if name == "mean" and self.dtype.kind != "f":
            # A sum of integers may have wrapped around.
            sums = spread_of(self.dtype).means(moments) * counts
        parts = {"sum": (sums,), "mean": (sums, counts)}.get(name, moments)
        results = statistic(name, self.dtype, dtype=dtype, ddof=ddof).finish(parts)
        return results.reshape(len(keys), *self.channels)

    def _grouped(self, keys: NDArray[Any], *members: Array) -> State:
        distinct, (rows, sums, *moments), splits = grouped(keys, *members)
        merged = spread_of(self.dtype).merge(tuple(moments), splits)
        return distinct, segments.total(rows, splits), segments.total(sums, splits), *merged


@functools.lru_cache
def _dense_axes_left(
    row_shape: tuple[int | None, ...], axes: tuple[int, ...], keepdims: bool
) -> tuple[int, ...]:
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
    """Put states on the host one after another."""
    return tuple(np.concatenate(parts) for parts in zip(*states, strict=True))


def grouped(keys: NDArray[Any], *members: Array) -> tuple[NDArray[Any], State, Array]:
    """Return the distinct keys, the members in their order, and the splits between them."""
    distinct, sizes = np.unique(keys, return_counts=True)
    order, splits = (
        to_device(array, device_of(members[0]))
        for array in (np.argsort(keys, kind="stable"), lengths_to_splits(sizes))
    )
    return distinct, tuple(member[order] for member in members), splits
