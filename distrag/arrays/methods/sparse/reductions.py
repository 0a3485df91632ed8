"""A sparse matrix's reductions, by axis and by group. The zeros that it does not store count."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from distrag.arrays.core.validation import real_number
from distrag.arrays.methods.reductions import Axes, GroupBy, Statistics
from distrag.arrays.methods.sparse.backend import SparseBackend
from distrag.arrays.steps import Attr, Effect, axes
from distrag.arrays.steps.sparse import reductions
from distrag.arrays.steps.statistics import Spread, Statistic, statistic


class SparseReductions(SparseBackend, Statistics):
    """All results are dense."""

    __slots__ = ()

    def norm(self, axis: Axes = None, *, keepdims: bool = False) -> Any:
        """Return the Frobenius norm, or the Euclidean norm of each row or column."""
        return self._reduce("norm", axis, keepdims, None)

    def getnnz(self, axis: Axes = None, *, keepdims: bool = False) -> Any:
        """Return the number of stored values, of which some may be zero."""
        return self._reduce("getnnz", axis, keepdims, None)

    def count_nonzero(self, axis: Axes = None, *, keepdims: bool = False) -> Any:
        """Return the number of values that are not zero."""
        return self._reduce("count_nonzero", axis, keepdims, None)

    def groupby(self, name: str) -> SparseGroupBy:
        """Return the statistics of each column in the rows that share ``row_attrs[name]``.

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
        return reduction  # type: ignore[no-any-return]

    def _reduce(self, name: str, axis: Axes, keepdims: bool, out: None, **options: Any) -> Any:
        if name == "getnnz" and self._reduction(name, axis, keepdims).axes == (1,):
            lengths = self._apply(Effect.MEASURE, axes.lengths, axis=1)
            return lengths[:, None] if keepdims else lengths
        return super()._reduce(name, axis, keepdims, out, **options)


class SparseGroupBy:
    """Statistics of each column in each group of rows.

    Each has one row for each of `keys`. A collection gives Dask arrays, which share their reads in
    one ``dask.compute``.
    """

    def __init__(self, source: SparseBackend, name: str) -> None:
        self._source, self._name = source, source._require_attr(name)

    @property
    def keys(self) -> Any:
        """The attribute's distinct values, sorted. They are on the host."""
        return self._of_rows().keys

    def size(self) -> Any:
        """Return the number of rows."""
        return self._of_rows().size()

    def sum(self, *, dtype: DTypeLike | None = None) -> Any:
        """Return the sums."""
        return self._result("sum", dtype=dtype)

    def mean(self, *, dtype: DTypeLike | None = None) -> Any:
        """Return the means."""
        return self._result("mean", dtype=dtype)

    def var(self, *, dtype: DTypeLike | None = None, ddof: float = 0) -> Any:
        """Return the variances."""
        return self._result("var", dtype=dtype, ddof=real_number(ddof, "ddof"))

    def std(self, *, dtype: DTypeLike | None = None, ddof: float = 0) -> Any:
        """Return the standard deviations."""
        return self._result("std", dtype=dtype, ddof=real_number(ddof, "ddof"))

    def min(self) -> Any:
        """Return the minima."""
        return self._result("min")

    def max(self) -> Any:
        """Return the maxima."""
        return self._result("max")

    def getnnz(self) -> Any:
        """Return the numbers of stored values."""
        return self._result("getnnz")

    def count_nonzero(self) -> Any:
        """Return the numbers of values that are not zero."""
        return self._result("count_nonzero")

    def _of_rows(self) -> GroupBy:
        return GroupBy(self._source._apply(Effect.MEASURE, reductions.without_entries), self._name)

    def _result(self, name: str, **options: Any) -> Any:
        groups = reductions.SparseGroups(_statistic(name, self._source.dtype, **options))
        return self._source._finish(self._source._fold(groups, Attr(self._name)), groups.finish)


def _statistic(name: str, source: np.dtype[Any], **options: Any) -> Statistic:
    if name == "norm":
        return reductions.Norm(name, source if source.kind == "f" else np.dtype(np.float64))
    if name in ("getnnz", "count_nonzero"):
        return reductions.Count(name, np.dtype(np.int64))
    found = statistic(name, source, **options)
    # The kernels for columns take the values as they are, and not relative to a reference.
    return Spread(name, found.dtype, ddof=found.ddof) if isinstance(found, Spread) else found
