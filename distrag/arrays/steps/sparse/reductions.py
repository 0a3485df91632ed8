"""Reductions of a sparse matrix, by row, by column, over all cells, and by group.

The zeros that are not stored count: the mean of the row ``[0, 6, 0]`` is 2, although it stores one
value. The statistics and their states are those of `distrag.arrays.steps.statistics`. They are
computed from the stored values, and then corrected for the zeros.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.core.chunk import Chunk
from distrag.arrays.core.csr_chunk import SparseChunk
from distrag.arrays.steps import State
from distrag.arrays.steps.checks import on_device_of, require_room
from distrag.arrays.steps.reductions import GroupStatistic, Reduction
from distrag.arrays.steps.statistics import Additive, Extreme, Mean, Spread, Statistic, counts_of
from distrag.device import Array, namespace
from distrag.kernels import csr, segments

_AFFECTED_BY_ZEROS = (Mean, Spread, Extreme)
_BLOCKS = 64  # a reduction of all entries is cut into this many segments, for CPU cores to share


class Norm(Additive):
    """The Euclidean norm: the square root of the sum of squares."""

    def start(self, frames: Array, splits: Array) -> State:
        """Return the sums of squares."""
        return (segments.total_of_squares(frames, splits),)

    def finish(self, state: State) -> Array:
        """Return the square roots."""
        return namespace(state[0]).sqrt(state[0]).astype(self.dtype, copy=False)


class Count(Additive):
    """The number of stored values (``"getnnz"``), or of nonzero values (``"count_nonzero"``)."""

    def start(self, frames: Array, splits: Array) -> State:
        """Return the counts."""
        if self.name == "getnnz":
            return (counts_of(splits),)
        return (segments.total(frames != 0, splits),)


class SparseReduction(Reduction):
    """A `Reduction` of a sparse matrix: of each row, of each column, or of all cells."""

    def __call__(self, chunk: Any) -> Any:
        """Reduce each row."""
        statistic, frames, splits = self.statistic, chunk.values[:, None], chunk._matrix.splits
        if isinstance(statistic, _AFFECTED_BY_ZEROS):
            state = statistic.start(frames, splits)
            results = statistic.finish(_with_zeros(statistic, state, splits, chunk.shape[1]))
        else:
            results = statistic.of(frames, splits)
        return chunk._like(results.reshape(len(chunk), *self.shape), [])

    def start(self, chunk: Any) -> State:
        """Reduce one chunk to a state: of each column, or of all its cells."""
        statistic, xp, nnz = self.statistic, namespace(chunk.values), len(chunk.values)
        if 1 not in self.axes:
            return _column_states(statistic, chunk, None, xp.full((1, 1), len(chunk), np.float64))
        blocks = xp.arange(_BLOCKS + 1) * nnz // _BLOCKS
        state = statistic.start(chunk.values[:, None], blocks)
        state = statistic.merge(state, xp.asarray([0, _BLOCKS]))
        if not isinstance(statistic, _AFFECTED_BY_ZEROS):
            return state
        return _with_zeros(statistic, state, xp.asarray([0, nnz]), math.prod(chunk.shape))


class SparseGroups(GroupStatistic):
    """The `Fold` behind a sparse ``groupby``: a statistic of each column in each group of rows."""

    def start(self, chunk: SparseChunk, keys: NDArray[Any]) -> State:
        """Return the state of the groups in one chunk. `keys` has the key of each row."""
        distinct, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        rows = on_device_of(chunk, groups), on_device_of(chunk, sizes[:, None].astype(np.float64))
        return distinct, *_column_states(self.statistic, chunk, *rows)


def without_entries(chunk: Chunk) -> Chunk:
    """Return empty ragged rows with the same attributes, for finding groups and their sizes."""
    xp = namespace(chunk.values)
    return chunk._like(xp.empty(0), [xp.zeros(len(chunk) + 1, np.int64)])


def _with_zeros(statistic: Statistic, state: State, splits: Array, size: int) -> State:
    """Correct the state of segments of stored values for the zeros that fill each to `size`."""
    counts = counts_of(splits)
    # The sizes are floats, since the number of cells may not fit in int64.
    sizes = namespace(counts).full(counts.shape, float(size))
    if isinstance(statistic, Mean):
        return state[0], sizes
    if isinstance(statistic, Extreme):
        return (_extreme_with_zeros(statistic, state[0], counts < sizes),)
    _, means, spreads = state
    with np.errstate(invalid="ignore", over="ignore"):
        fractions = counts / float(max(size, 1))
        return sizes, means * fractions, spreads + means**2 * fractions * (sizes - counts)


def _column_states(
    statistic: Statistic, chunk: SparseChunk, groups: Array | None, sizes: Array
) -> State:
    """Return the state of each column in each group of rows, counting the zeros.

    `groups` has each row's group number, or is None for one group. `sizes` has the number of rows
    in each group, as floats in the shape (groups, 1).
    """
    matrix, xp = chunk._matrix, namespace(sizes)
    require_room((len(sizes), matrix.columns), sizes.dtype, chunk.device)

    def reduce(operation: str, values: Array = matrix.values, origins: Array = None) -> Array:
        return csr.by_column(operation, matrix._replace(values=values), groups, len(sizes), origins)

    if isinstance(statistic, Count):
        counts_all = statistic.name == "getnnz"
        return (reduce("Count") if counts_all else reduce("Sum", matrix.values != 0),)
    if isinstance(statistic, Norm):
        return (reduce("Deviations", origins=xp.zeros((len(sizes), matrix.columns))),)
    if isinstance(statistic, Extreme):
        values = matrix.values.astype(statistic.dtype, copy=False)
        bests = reduce("Max" if statistic.seeks_largest else "Min", values).astype(values.dtype)
        return (_extreme_with_zeros(statistic, bests, reduce("Count") < sizes),)
    wide = segments.accumulator_for(statistic.dtype)
    # The kernel adds 64-bit integers in their own type, so convert them if the result has another.
    may_wrap = matrix.values.itemsize == wide.itemsize
    sums = reduce("Sum", matrix.values.astype(wide, copy=False) if may_wrap else matrix.values)
    if not isinstance(statistic, Spread):
        sums = sums.astype(wide, copy=False)
        return (sums, sizes) if isinstance(statistic, Mean) else (sums,)
    with np.errstate(invalid="ignore", over="ignore"):
        means = sums / xp.maximum(sizes, 1)
        zeros = sizes - reduce("Count")
        return sizes, means, reduce("Deviations", origins=means) + zeros * means**2


def _extreme_with_zeros(statistic: Extreme, bests: Array, has_zeros: Array) -> Array:
    """Return the extremes `bests`, with 0 included as a candidate where `has_zeros`."""
    xp = namespace(bests)
    better = xp.maximum if statistic.seeks_largest else xp.minimum
    return xp.where(has_zeros, better(bests, bests.dtype.type(0)), bests)
