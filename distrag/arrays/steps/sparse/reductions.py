"""Reducing a sparse matrix. The states are those of statistics.py, with the zeros counted in."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.core.chunk import Chunk
from distrag.arrays.core.csr_chunk import SparseChunk
from distrag.arrays.steps import State
from distrag.arrays.steps.checks import on_device_of, require_room
from distrag.arrays.steps.reductions import Reduction, grouped, stacked
from distrag.arrays.steps.statistics import Extreme, Mean, Spread, Statistic, counts_of
from distrag.device import Array, namespace
from distrag.kernels import csr, segments

_COUNTS_ZEROS = (Mean, Spread, Extreme)
_BLOCKS = 64  # of all entries, for the CPU's cores to share


class _Additive(Statistic):
    def merge(self, members: State, splits: Array) -> State:
        return (segments.total(members[0], splits),)


class Norm(_Additive):
    """The root of the sum of squares."""

    def start(self, frames: Array, splits: Array) -> State:
        """Return the sums of squares."""
        return (segments.total_of_squares(frames, splits),)

    def finish(self, state: State) -> Array:
        """Take the root."""
        return namespace(state[0]).sqrt(state[0]).astype(self.dtype, copy=False)


class Count(_Additive):
    """The number of entries: ``"getnnz"`` counts all, and ``"count_nonzero"`` skips zeros."""

    def start(self, frames: Array, splits: Array) -> State:
        """Return the counts."""
        return (
            counts_of(splits) if self.name == "getnnz" else segments.total(frames != 0, splits),
        )

    def finish(self, state: State) -> Array:
        """Return them."""
        return state[0]


class SparseReduction(Reduction):
    """A statistic of each row, of each column or of all."""

    def __call__(self, chunk: Any) -> Any:
        """Reduce each row."""
        statistic, frames, splits = self.statistic, chunk.values[:, None], chunk._matrix.splits
        if isinstance(statistic, _COUNTS_ZEROS):
            state = statistic.start(frames, splits)
            results = statistic.finish(_with_zeros(statistic, state, splits, chunk.shape[1]))
        else:
            results = statistic.of(frames, splits)
        return chunk._like(results.reshape(len(chunk), *self.shape), [])

    def start(self, chunk: Any) -> State:
        """Return the state of all rows."""
        statistic, xp, nnz = self.statistic, namespace(chunk.values), len(chunk.values)
        if 1 not in self.axes:
            return _of_columns(statistic, chunk, None, xp.full((1, 1), len(chunk), np.float64))
        blocks = xp.arange(_BLOCKS + 1) * nnz // _BLOCKS
        state = statistic.start(chunk.values[:, None], blocks)
        state = statistic.merge(state, xp.asarray([0, _BLOCKS]))
        if not isinstance(statistic, _COUNTS_ZEROS):
            return state
        return _with_zeros(statistic, state, xp.asarray([0, nnz]), math.prod(chunk.shape))


@dataclass(frozen=True)
class SparseGroups:
    """The `Fold` of each column in the rows that share a key. Its state begins with the keys."""

    statistic: Statistic

    @property
    def __name__(self) -> str:
        return "groupby"

    def start(self, chunk: SparseChunk, keys: NDArray[Any]) -> State:
        """Return the state of the groups that occur here."""
        distinct, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        rows = on_device_of(chunk, groups), on_device_of(chunk, sizes[:, None].astype(np.float64))
        return distinct, *_of_columns(self.statistic, chunk, *rows)

    def merge(self, *states: State) -> State:
        """Merge states on the host."""
        distinct, members, splits = grouped(*stacked(states))
        return distinct, *self.statistic.merge(members, splits)

    def finish(self, state: State) -> Array:
        """Return one row for each group."""
        return self.statistic.finish(state[1:])


def without_entries(chunk: Chunk) -> Chunk:
    """Return empty ragged rows with the same attributes."""
    xp = namespace(chunk.values)
    return chunk._like(xp.empty(0), [xp.zeros(len(chunk) + 1, np.int64)])


def _with_zeros(statistic: Statistic, state: State, splits: Array, size: int) -> State:
    """Turn the state of lists of entries into that of lines of `size` cells."""
    # Floats, since the number of cells may be beyond int64.
    counts = counts_of(splits)
    sizes = namespace(counts).full(counts.shape, float(size))
    if isinstance(statistic, Mean):
        return state[0], sizes
    if isinstance(statistic, Extreme):
        return (_beside_zeros(statistic, state[0], counts < sizes),)
    _, means, spreads = state
    with np.errstate(invalid="ignore", over="ignore"):
        shares = counts / float(max(size, 1))
        return sizes, means * shares, spreads + means**2 * shares * (sizes - counts)


def _of_columns(
    statistic: Statistic, chunk: SparseChunk, groups: Array | None, sizes: Array
) -> State:
    """`sizes` is the number of rows in each group, as a column."""
    matrix, xp = chunk._matrix, namespace(sizes)
    require_room((len(sizes), matrix.columns), sizes.dtype, chunk.device)

    def reduce(operation: str, values: Array = matrix.values, origins: Array = None) -> Array:
        return csr.by_column(operation, matrix._replace(values=values), groups, len(sizes), origins)

    if isinstance(statistic, Count):
        is_plain = statistic.name == "getnnz"
        return (reduce("Count") if is_plain else reduce("Sum", matrix.values != 0),)
    if isinstance(statistic, Norm):
        return (reduce("Deviations", origins=xp.zeros((len(sizes), matrix.columns))),)
    if isinstance(statistic, Extreme):
        values = matrix.values.astype(statistic.dtype, copy=False)
        bests = reduce("Max" if statistic.seeks_largest else "Min", values).astype(values.dtype)
        return (_beside_zeros(statistic, bests, reduce("Count") < sizes),)
    wide = segments.accumulator_for(statistic.dtype)
    may_wrap = matrix.values.itemsize == wide.itemsize
    sums = reduce("Sum", matrix.values.astype(wide, copy=False) if may_wrap else matrix.values)
    if not isinstance(statistic, Spread):
        return (sums.astype(wide, copy=False), sizes)[: 1 + isinstance(statistic, Mean)]
    with np.errstate(invalid="ignore", over="ignore"):
        means = sums / xp.maximum(sizes, 1)
        zeros = sizes - reduce("Count")
        return sizes, means, reduce("Deviations", origins=means) + zeros * means**2


def _beside_zeros(statistic: Extreme, bests: Array, has_zeros: Array) -> Array:
    xp = namespace(bests)
    better = xp.maximum if statistic.seeks_largest else xp.minimum
    return xp.where(has_zeros, better(bests, bests.dtype.type(0)), bests)
