"""Reductions of ragged and dense rows, along axes and by group."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, Generic

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from distrag.arrays.core.validation import real_number
from distrag.arrays.methods.backend import Backend, DenseT, TotalT
from distrag.arrays.methods.reduction_types import Axes, typed_by_axis
from distrag.arrays.steps import Attr, Effect
from distrag.arrays.steps.checks import require_real
from distrag.arrays.steps.missing import statistic_of
from distrag.arrays.steps.quantiles import Quantiles, RadixPass
from distrag.arrays.steps.reductions import Groups, GroupStatistic, Reduction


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
        skipna: bool = False,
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
        skipna
            Whether NaN is left out, in each channel separately. As in pandas, the minimum and the
            maximum of no values are then NaN. A sparse matrix does not take it.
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
        return self._reduce("sum", axis, keepdims, out, skipna=skipna, dtype=dtype, initial=initial)

    @typed_by_axis
    def mean(
        self,
        axis: Axes = None,
        *,
        dtype: DTypeLike | None = None,
        keepdims: bool = False,
        skipna: bool = False,
        out: None = None,
    ) -> Any:
        """Return the mean, or NaN where there are no values. See `sum` for the options."""
        return self._reduce("mean", axis, keepdims, out, skipna=skipna, dtype=dtype)

    @typed_by_axis
    def var(
        self,
        axis: Axes = None,
        *,
        dtype: DTypeLike | None = None,
        ddof: float = 0,
        keepdims: bool = False,
        skipna: bool = False,
        out: None = None,
    ) -> Any:
        """Return the variance: the sum of squared deviations, divided by ``count - ddof``.

        It is NaN where there are `ddof` values or fewer. See `sum` for the other options.
        """
        return self._reduce(
            "var", axis, keepdims, out, skipna=skipna, dtype=dtype, ddof=real_number(ddof, "ddof")
        )

    @typed_by_axis
    def std(
        self,
        axis: Axes = None,
        *,
        dtype: DTypeLike | None = None,
        ddof: float = 0,
        keepdims: bool = False,
        skipna: bool = False,
        out: None = None,
    ) -> Any:
        """Return the standard deviation, which is the square root of `var`."""
        return self._reduce(
            "std", axis, keepdims, out, skipna=skipna, dtype=dtype, ddof=real_number(ddof, "ddof")
        )

    @typed_by_axis
    def min(
        self,
        axis: Axes = None,
        *,
        keepdims: bool = False,
        skipna: bool = False,
        initial: Any = None,
        out: None = None,
    ) -> Any:
        """Return the minimum. Where there are no values, it is infinity, or the largest integer.

        See `sum` for the options.
        """
        return self._reduce("min", axis, keepdims, out, skipna=skipna, initial=initial)

    @typed_by_axis
    def max(
        self,
        axis: Axes = None,
        *,
        keepdims: bool = False,
        skipna: bool = False,
        initial: Any = None,
        out: None = None,
    ) -> Any:
        """Return the maximum. Where there are no values, it is -infinity, or the lowest integer.

        See `sum` for the options.
        """
        return self._reduce("max", axis, keepdims, out, skipna=skipna, initial=initial)

    @typed_by_axis
    def any(
        self,
        axis: Axes = None,
        *,
        keepdims: bool = False,
        skipna: bool = False,
        initial: Any = None,
        out: None = None,
    ) -> Any:
        """Tell whether any value is nonzero. See `sum` for the options."""
        return self._reduce("any", axis, keepdims, out, skipna=skipna, initial=initial)

    @typed_by_axis
    def all(
        self,
        axis: Axes = None,
        *,
        keepdims: bool = False,
        skipna: bool = False,
        initial: Any = None,
        out: None = None,
    ) -> Any:
        """Tell whether all values are nonzero. See `sum` for the options."""
        return self._reduce("all", axis, keepdims, out, skipna=skipna, initial=initial)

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
        self,
        axis: Axes = None,
        *,
        keepdims: bool = False,
        skipna: bool = False,
        initial: Any = None,
        out: None = None,
    ) -> Any:
        """Return the position of the first minimum.

        It is -1 where there are no values, or where `initial` is less than all of them. See
        `sum` for the options.
        """
        return self._reduce("argmin", axis, keepdims, out, skipna=skipna, initial=initial)

    @typed_by_axis
    def argmax(
        self,
        axis: Axes = None,
        *,
        keepdims: bool = False,
        skipna: bool = False,
        initial: Any = None,
        out: None = None,
    ) -> Any:
        """Return the position of the first maximum.

        It is -1 where there are no values, or where `initial` is greater than all of them. See
        `sum` for the options.
        """
        return self._reduce("argmax", axis, keepdims, out, skipna=skipna, initial=initial)

    @typed_by_axis
    def logsumexp(
        self,
        axis: Axes = None,
        *,
        keepdims: bool = False,
        skipna: bool = False,
        initial: Any = None,
    ) -> Any:
        """Return ``log(sum(exp(x)))``, without overflow. It is -infinity where there are no values.

        See `sum` for the options.
        """
        return self._reduce("logsumexp", axis, keepdims, None, skipna=skipna, initial=initial)

    @typed_by_axis
    def median(self, axis: Axes = None, *, keepdims: bool = False, skipna: bool = False) -> Any:
        """Return the median, or NaN where there are no values. See `quantile`."""
        return self.quantile(0.5, axis, keepdims=keepdims, skipna=skipna)

    def quantile(
        self, q: ArrayLike, axis: Axes = None, *, keepdims: bool = False, skipna: bool = False
    ) -> Any:
        """Return exact quantiles, which lie on a line between the two nearest values.

        `q` is a number from 0 to 1, or a list of them. A list adds a dense axis to the result,
        before any others. Over axis 0, a collection is read three or four times, or twice as often
        for values that float32 may not hold. See `sum` for the other options.

        Examples
        --------
        >>> from distrag import Ragged
        >>> Ragged.from_nested([[4, 0, 2], [7]]).quantile([0.5, 0.75], axis=1).tolist()
        [[2.0, 3.0], [7.0, 7.0]]
        """
        require_real(self._schema, "quantile")
        levels = np.asarray(q)
        if (
            levels.dtype.kind not in "iuf"
            or levels.ndim > 1
            or not levels.size
            or not ((levels >= 0) & (levels <= 1)).all()
        ):
            raise ValueError(f"Expected q from 0 to 1, or a list of such, got {q!r:.200}.")
        like = self._reduction("mean", axis, keepdims)
        shape, dtype = (*levels.shape, *like.shape), like.statistic.dtype
        wanted = Quantiles(tuple(map(float, levels.flat)), like.axes, shape, dtype, bool(skipna))
        if 0 not in wanted.axes:
            return self._apply(Effect.SUMMARY, wanted)
        selection = RadixPass(wanted, np.result_type(self.dtype, np.float32))
        state = self._fold(selection, None)
        while following := selection.following:
            selection, state = following, self._fold(following, state)
        return self._finish(state, selection.finish)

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
        return Reduction.of(statistic_of(name, self.dtype, **options), self.shape, axis, keepdims)


class GroupStatistics(Generic[TotalT]):
    """The statistics that groups of ragged, dense and sparse rows all have."""

    def sum(self, *, dtype: DTypeLike | None = None, skipna: bool = False) -> TotalT:
        """Return each group's sums. With `skipna`, here and below, NaN is left out."""
        return self._result("sum", dtype=dtype, skipna=skipna)

    def mean(self, *, dtype: DTypeLike | None = None, skipna: bool = False) -> TotalT:
        """Return each group's means."""
        return self._result("mean", dtype=dtype, skipna=skipna)

    def var(
        self, *, dtype: DTypeLike | None = None, ddof: float = 0, skipna: bool = False
    ) -> TotalT:
        """Return each group's variances, with the divisor ``count - ddof``."""
        return self._result("var", dtype=dtype, ddof=real_number(ddof, "ddof"), skipna=skipna)

    def std(
        self, *, dtype: DTypeLike | None = None, ddof: float = 0, skipna: bool = False
    ) -> TotalT:
        """Return each group's standard deviations, which are the square roots of `var`."""
        return self._result("std", dtype=dtype, ddof=real_number(ddof, "ddof"), skipna=skipna)

    def min(self, *, skipna: bool = False) -> TotalT:
        """Return each group's minima."""
        return self._result("min", skipna=skipna)

    def max(self, *, skipna: bool = False) -> TotalT:
        """Return each group's maxima."""
        return self._result("max", skipna=skipna)

    @abstractmethod
    def _result(self, name: str, **options: Any) -> TotalT: ...


class GroupBy(GroupStatistics[TotalT]):
    """Rows grouped by an attribute, as `Ragged.groupby` returns them.

    A statistic covers all values in all rows of a group, separately for each channel, and has one
    row for each of `keys`. For a collection, each is a Dask array. Those that are computed together
    share one pass over the data.
    """

    def __init__(self, source: Backend, name: str) -> None:
        require_real(source._schema, "groupby")
        self._source, self._keys = source, Attr(source._require_attr(name))
        self._states: dict[Groups, Any] = {}

    @property
    def keys(self) -> TotalT:
        """The attribute's distinct values, sorted. They are in host memory, never on a GPU."""
        return self._result("keys")

    def size(self) -> TotalT:
        """Return the number of rows in each group."""
        return self._result("size")

    def count(self, *, skipna: bool = False) -> TotalT:
        """Return the number of values per channel in each group, such as a speaker's frames.

        With `skipna`, it counts those that are not NaN, in each channel separately.
        """
        return self._result("count", skipna=skipna)

    def _moments(self, skipna: bool) -> tuple[Groups, Any]:
        """Return the fold behind all statistics but the extremes, and its state."""
        groups = Groups(self._source.dtype, self._source._schema.dense_shape, bool(skipna))
        if groups not in self._states:
            self._states[groups] = self._source._fold(groups, self._keys)
        return groups, self._states[groups]

    def _result(self, name: str, **options: Any) -> TotalT:
        source = self._source
        if name in ("min", "max"):
            fold = GroupStatistic(
                statistic_of(name, source.dtype, **options), source._schema.dense_shape
            )
            return source._finish(source._fold(fold, self._keys), fold.finish)
        groups, state = self._moments(options.get("skipna", False))
        return source._finish(
            state, groups.finish, name, options.get("dtype"), options.get("ddof", 0)
        )
