"""Reductions of ragged and dense rows, along axes and by group."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, Generic

from numpy.typing import DTypeLike

from distrag.arrays.core.validation import real_number
from distrag.arrays.methods.backend import Backend, DenseT, TotalT
from distrag.arrays.methods.reduction_types import Axes, typed_by_axis
from distrag.arrays.steps import Attr, Effect
from distrag.arrays.steps.checks import require_real
from distrag.arrays.steps.reductions import Groups, Reduction
from distrag.arrays.steps.statistics import statistic


class Statistics(Backend, Generic[DenseT, TotalT]):
    """The NumPy reductions that ragged, dense and sparse arrays all have."""

    __slots__ = ()

    @typed_by_axis
    def sum(
        self,
        axis: Axes = None,
        *,
        dtype: DTypeLike | None = None,
        keepdims: bool = False,
        initial: Any = None,
        out: None = None,
    ) -> Any:
        """Return the sum, accumulated in 64 bits. The sum of no values is 0.

        In memory, the result is an array or a scalar, or a `Ragged` if a ragged axis remains. For a
        collection it is a Dask array if axis 0 is reduced, and else a collection. The transpose
        ``m.T`` of a lazy matrix is reduced through ``m``, so there the two axes swap roles.

        Parameters
        ----------
        axis
            One axis, a tuple of them, or None for all. If an axis is reduced, all ragged axes after
            it must be listed too. In a sparse matrix, the zeros that are not stored take part.
        dtype
            The result's type.
        keepdims
            Whether the reduced axes stay, with the size 1.
        initial
            An extra value that is included in every result, as in NumPy.
        out
            Must be None; ``np.sum(x)`` passes it.

        Examples
        --------
        >>> from distrag import Ragged
        >>> Ragged.from_nested([[1, 2], [], [3]]).sum(axis=1)
        array([3, 0, 3])
        """
        return self._reduce("sum", axis, keepdims, out, dtype=dtype, initial=initial)

    @typed_by_axis
    def mean(
        self,
        axis: Axes = None,
        *,
        dtype: DTypeLike | None = None,
        keepdims: bool = False,
        out: None = None,
    ) -> Any:
        """Return the mean, or NaN where there are no values. See `sum` for the options."""
        return self._reduce("mean", axis, keepdims, out, dtype=dtype)

    @typed_by_axis
    def var(
        self,
        axis: Axes = None,
        *,
        dtype: DTypeLike | None = None,
        ddof: float = 0,
        keepdims: bool = False,
        out: None = None,
    ) -> Any:
        """Return the variance: the sum of squared deviations, divided by ``count - ddof``.

        It is NaN where there are `ddof` values or fewer. See `sum` for the other options.
        """
        return self._reduce("var", axis, keepdims, out, dtype=dtype, ddof=real_number(ddof, "ddof"))

    @typed_by_axis
    def std(
        self,
        axis: Axes = None,
        *,
        dtype: DTypeLike | None = None,
        ddof: float = 0,
        keepdims: bool = False,
        out: None = None,
    ) -> Any:
        """Return the standard deviation, which is the square root of `var`."""
        return self._reduce("std", axis, keepdims, out, dtype=dtype, ddof=real_number(ddof, "ddof"))

    @typed_by_axis
    def min(
        self, axis: Axes = None, *, keepdims: bool = False, initial: Any = None, out: None = None
    ) -> Any:
        """Return the minimum. Where there are no values, it is infinity, or the largest integer.

        See `sum` for the options.
        """
        return self._reduce("min", axis, keepdims, out, initial=initial)

    @typed_by_axis
    def max(
        self, axis: Axes = None, *, keepdims: bool = False, initial: Any = None, out: None = None
    ) -> Any:
        """Return the maximum. Where there are no values, it is -infinity, or the lowest integer.

        See `sum` for the options.
        """
        return self._reduce("max", axis, keepdims, out, initial=initial)

    @typed_by_axis
    def any(
        self, axis: Axes = None, *, keepdims: bool = False, initial: Any = None, out: None = None
    ) -> Any:
        """Tell whether any value is nonzero. See `sum` for the options."""
        return self._reduce("any", axis, keepdims, out, initial=initial)

    @typed_by_axis
    def all(
        self, axis: Axes = None, *, keepdims: bool = False, initial: Any = None, out: None = None
    ) -> Any:
        """Tell whether all values are nonzero. See `sum` for the options."""
        return self._reduce("all", axis, keepdims, out, initial=initial)

    @abstractmethod
    def _reduction(self, name: str, axis: Axes, keepdims: bool, **options: Any) -> Reduction:
        """Check the arguments, and return the object that computes the reduction `name`."""

    def _reduce(self, name: str, axis: Axes, keepdims: bool, out: None, **options: Any) -> Any:
        if out is not None:
            raise TypeError(f"Expected out=None, since {name} makes a new array.")
        reduction = self._reduction(name, axis, keepdims, **options)
        if 0 in reduction.axes:
            return self._finish(self._fold(reduction), reduction.finish)
        return self._apply(Effect.SUMMARY, reduction)


class Reductions(Statistics[DenseT, TotalT]):
    """The reductions that ragged and dense rows have, and sparse matrices lack."""

    __slots__ = ()

    @typed_by_axis
    def argmin(
        self, axis: Axes = None, *, keepdims: bool = False, initial: Any = None, out: None = None
    ) -> Any:
        """Return the position of the first minimum.

        It is -1 where there are no values, or where `initial` is less than all of them. See
        `sum` for the options.
        """
        return self._reduce("argmin", axis, keepdims, out, initial=initial)

    @typed_by_axis
    def argmax(
        self, axis: Axes = None, *, keepdims: bool = False, initial: Any = None, out: None = None
    ) -> Any:
        """Return the position of the first maximum.

        It is -1 where there are no values, or where `initial` is greater than all of them. See
        `sum` for the options.
        """
        return self._reduce("argmax", axis, keepdims, out, initial=initial)

    @typed_by_axis
    def logsumexp(self, axis: Axes = None, *, keepdims: bool = False, initial: Any = None) -> Any:
        """Return ``log(sum(exp(x)))``, without overflow. It is -infinity where there are no values.

        See `sum` for the options.
        """
        return self._reduce("logsumexp", axis, keepdims, None, initial=initial)

    def groupby(self, name: str) -> GroupBy[TotalT]:
        """Group the rows by their value of ``row_attrs[name]``, for statistics of each group.

        Examples
        --------
        >>> from distrag import Ragged
        >>> r = Ragged.from_nested([[1, 2], [9], [6]], row_attrs={"speaker": ["b", "a", "b"]})
        >>> groups = r.groupby("speaker")
        >>> groups.keys.tolist(), groups.mean().tolist()
        (['a', 'b'], [9.0, 3.0])
        """
        return GroupBy(self, name)

    def _reduction(self, name: str, axis: Axes, keepdims: bool, **options: Any) -> Reduction:
        return Reduction.of(statistic(name, self.dtype, **options), self.shape, axis, keepdims)


class GroupStatistics(Generic[TotalT]):
    """The statistics that groups of ragged, dense and sparse rows all have."""

    def sum(self, *, dtype: DTypeLike | None = None) -> TotalT:
        """Return each group's sums."""
        return self._result("sum", dtype)

    def mean(self, *, dtype: DTypeLike | None = None) -> TotalT:
        """Return each group's means."""
        return self._result("mean", dtype)

    def var(self, *, dtype: DTypeLike | None = None, ddof: float = 0) -> TotalT:
        """Return each group's variances, with the divisor ``count - ddof``."""
        return self._result("var", dtype, real_number(ddof, "ddof"))

    def std(self, *, dtype: DTypeLike | None = None, ddof: float = 0) -> TotalT:
        """Return each group's standard deviations, which are the square roots of `var`."""
        return self._result("std", dtype, real_number(ddof, "ddof"))

    @abstractmethod
    def _result(self, name: str, dtype: DTypeLike | None = None, ddof: float = 0) -> TotalT: ...


class GroupBy(GroupStatistics[TotalT]):
    """Rows grouped by an attribute, as `Ragged.groupby` returns them.

    A statistic covers all values in all rows of a group, separately for each channel, and has one
    row for each of `keys`. For a collection, each is a Dask array. All of them come from the same
    pass over the data, if they are computed together.
    """

    def __init__(self, source: Backend, name: str) -> None:
        schema = source._schema
        require_real(schema, "groupby")
        self._source, self._groups = source, Groups(schema.dtype, schema.dense_shape)
        self._state = source._fold(self._groups, Attr(source._require_attr(name)))

    @property
    def keys(self) -> TotalT:
        """The attribute's distinct values, sorted. They are in host memory, never on a GPU."""
        return self._result("keys")

    def size(self) -> TotalT:
        """Return the number of rows in each group."""
        return self._result("size")

    def count(self) -> TotalT:
        """Return the number of values per channel in each group, such as a speaker's frames."""
        return self._result("count")

    def _result(self, name: str, dtype: DTypeLike | None = None, ddof: float = 0) -> TotalT:
        return self._source._finish(self._state, self._groups.finish, name, dtype, ddof)
