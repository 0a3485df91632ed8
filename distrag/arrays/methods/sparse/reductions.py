"""Reductions of a sparse matrix, along axes and by group. Zeros that are not stored take part."""

from __future__ import annotations

from typing import Any

import numpy as np

from distrag.arrays.methods.backend import DenseT, TotalT
from distrag.arrays.methods.reduction_types import Axes, typed_by_axis
from distrag.arrays.methods.reductions import GroupBy, GroupStatistics, Statistics
from distrag.arrays.methods.sparse.backend import SparseBackend
from distrag.arrays.steps import Attr, Effect, axes
from distrag.arrays.steps.sparse import reductions
from distrag.arrays.steps.statistics import Spread, Statistic, statistic


class SparseReductions(SparseBackend[DenseT], Statistics[DenseT, TotalT]):
    """The reductions of a sparse matrix. All their results are dense."""

    __slots__ = ()

    @typed_by_axis
    def norm(self, axis: Axes = None, *, keepdims: bool = False) -> Any:
        """Return the Frobenius norm, or the Euclidean norm of each row or column."""
        return self._reduce("norm", axis, keepdims, None)

    @typed_by_axis
    def getnnz(self, axis: Axes = None, *, keepdims: bool = False) -> Any:
        """Return the number of stored values, including explicitly stored zeros."""
        return self._reduce("getnnz", axis, keepdims, None)

    @typed_by_axis
    def count_nonzero(self, axis: Axes = None, *, keepdims: bool = False) -> Any:
        """Return the number of values that are not zero."""
        return self._reduce("count_nonzero", axis, keepdims, None)

    def groupby(self, name: str) -> SparseGroupBy[TotalT]:
        """Group the rows by their value of ``row_attrs[name]``, for statistics of each column.

        Examples
        --------
        >>> from distrag import CSR
        >>> m = CSR.from_dense([[1, 0], [0, 9], [3, 4]]).with_row_attrs(cell=["b", "a", "b"])
        >>> m.groupby("cell").keys.tolist(), m.groupby("cell").mean().tolist()
        (['a', 'b'], [[0.0, 9.0], [2.0, 2.0]])
        """
        return SparseGroupBy(self, name)

    def _reduction(
        self, name: str, axis: Axes, keepdims: bool, **options: Any
    ) -> reductions.SparseReduction:
        measure = _statistic(name, self.dtype, **options)
        reduction: Any = reductions.SparseReduction.of(measure, self.shape, axis, keepdims)
        if not reduction.axes:
            raise ValueError("Expected one or both axes of a sparse matrix to reduce, got none.")
        return reduction

    def _reduce(self, name: str, axis: Axes, keepdims: bool, out: None, **options: Any) -> Any:
        if name == "getnnz" and self._reduction(name, axis, keepdims).axes == (1,):
            # The row splits give this count, so a store's values need not be read.
            lengths = self._apply(Effect.MEASURE, axes.lengths, axis=1)
            return lengths[:, None] if keepdims else lengths
        return super()._reduce(name, axis, keepdims, out, **options)


class SparseGroupBy(GroupStatistics[TotalT]):
    """A sparse matrix's rows grouped by an attribute, as `CSR.groupby` returns them.

    A statistic is a dense array with one row for each of `keys`, and the matrix's columns. For a
    collection, each is a Dask array. Pass several to one ``dask.compute`` to read the matrix once.
    """

    def __init__(self, source: SparseBackend[Any], name: str) -> None:
        self._source, self._name = source, source._require_attr(name)

    @property
    def keys(self) -> TotalT:
        """The attribute's distinct values, sorted. They are in host memory, never on a GPU."""
        return self._without_values().keys

    def size(self) -> TotalT:
        """Return the number of rows in each group."""
        return self._without_values().size()

    def getnnz(self) -> TotalT:
        """Return the number of stored values in each group and column."""
        return self._result("getnnz")

    def count_nonzero(self) -> TotalT:
        """Return the number of nonzero values in each group and column."""
        return self._result("count_nonzero")

    def _without_values(self) -> GroupBy[TotalT]:
        """Group empty rows with the same attributes, which spares reading the values."""
        return GroupBy(self._source._apply(Effect.MEASURE, reductions.without_entries), self._name)

    def _result(self, name: str, **options: Any) -> TotalT:
        measure = _statistic(name, self._source.dtype, **options)
        groups = reductions.SparseGroups(measure, (self._source._width,))
        return self._source._finish(self._source._fold(groups, Attr(self._name)), groups.finish)


def _statistic(name: str, source: np.dtype[Any], skipna: bool = False, **options: Any) -> Statistic:
    """Return the statistic called `name`, for values of the type `source`."""
    if skipna:
        raise TypeError("Expected no skipna for a sparse matrix. Use np.nan_to_num, or toarray().")
    if name == "norm":
        return reductions.Norm(name, source if source.kind == "f" else np.dtype(np.float64))
    if name in ("getnnz", "count_nonzero"):
        return reductions.Count(name, np.dtype(np.int64))
    found = statistic(name, source, **options)
    # Subclasses of Spread shift or rescale the values first, which the sparse kernels cannot do.
    return Spread(name, found.dtype, ddof=found.ddof) if isinstance(found, Spread) else found
