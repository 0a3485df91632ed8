"""Reductions, by axis and by group."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, TypeAlias

from numpy.typing import DTypeLike

from distrag.arrays.core.validation import real_number
from distrag.arrays.methods.backend import Backend
from distrag.arrays.steps import Attr, Effect
from distrag.arrays.steps.checks import require_real
from distrag.arrays.steps.reductions import Groups, Reduction
from distrag.arrays.steps.statistics import statistic

Axes: TypeAlias = int | tuple[int, ...] | None


class Statistics(Backend):
    """NumPy's reductions, which all kinds of rows have."""

    __slots__ = ()

    def sum(
        self,
        axis: Axes = None,
        *,
        dtype: DTypeLike | None = None,
        keepdims: bool = False,
        initial: Any = None,
        out: None = None,
    ) -> Any:
        """Return the sum, which is kept in 64 bits until the end. That of nothing is 0.

        Parameters
        ----------
        axis
            One axis, a tuple of them, or None for all. A ragged axis is reduced with the ragged
            axes inside it. In a sparse matrix the zeros that are not stored count.
        dtype
            The result's type.
        keepdims
            Whether the reduced axes stay, with the size 1.
        initial
            A value that takes part in every result.
        out
            Must be None; ``np.sum(x)`` passes it.

        Examples
        --------
        >>> from distrag import Ragged
        >>> Ragged.from_nested([[1, 2], [], [3]]).sum(axis=1)
        array([3, 0, 3])
        """
        return self._reduce("sum", axis, keepdims, out, dtype=dtype, initial=initial)

    def mean(
        self,
        axis: Axes = None,
        *,
        dtype: DTypeLike | None = None,
        keepdims: bool = False,
        out: None = None,
    ) -> Any:
        """Return the mean. That of nothing is NaN. See `sum` for the options."""
        return self._reduce("mean", axis, keepdims, out, dtype=dtype)

    def var(
        self,
        axis: Axes = None,
        *,
        dtype: DTypeLike | None = None,
        ddof: float = 0,
        keepdims: bool = False,
        out: None = None,
    ) -> Any:
        """Return the variance. It is NaN for `ddof` values or fewer. See `sum` for the options."""
        return self._reduce("var", axis, keepdims, out, dtype=dtype, ddof=real_number(ddof, "ddof"))

    def std(
        self,
        axis: Axes = None,
        *,
        dtype: DTypeLike | None = None,
        ddof: float = 0,
        keepdims: bool = False,
        out: None = None,
    ) -> Any:
        """Return the standard deviation. It is NaN for `ddof` values or fewer.

        See `sum` for the options.
        """
        return self._reduce("std", axis, keepdims, out, dtype=dtype, ddof=real_number(ddof, "ddof"))

    def min(
        self, axis: Axes = None, *, keepdims: bool = False, initial: Any = None, out: None = None
    ) -> Any:
        """Return the minimum. That of nothing is infinity, or the type's highest value.

        See `sum` for the options.
        """
        return self._reduce("min", axis, keepdims, out, initial=initial)

    def max(
        self, axis: Axes = None, *, keepdims: bool = False, initial: Any = None, out: None = None
    ) -> Any:
        """Return the maximum. That of nothing is minus infinity, or the type's lowest value.

        See `sum` for the options.
        """
        return self._reduce("max", axis, keepdims, out, initial=initial)

    def any(
        self, axis: Axes = None, *, keepdims: bool = False, initial: Any = None, out: None = None
    ) -> Any:
        """Tell whether any value is not zero. See `sum` for the options."""
        return self._reduce("any", axis, keepdims, out, initial=initial)

    def all(
        self, axis: Axes = None, *, keepdims: bool = False, initial: Any = None, out: None = None
    ) -> Any:
        """Tell whether no value is zero. See `sum` for the options."""
        return self._reduce("all", axis, keepdims, out, initial=initial)

    @abstractmethod
    def _reduction(self, name: str, axis: Axes, keepdims: bool, **options: Any) -> Reduction: ...

    def _reduce(self, name: str, axis: Axes, keepdims: bool, out: None, **options: Any) -> Any:
        if out is not None:
            raise TypeError(f"Expected out=None, since {name} makes a new array.")
        reduction = self._reduction(name, axis, keepdims, **options)
        if 0 in reduction.axes:
            return self._finish(self._fold(reduction), reduction.finish)
        return self._apply(Effect.SUMMARY, reduction)


class Reductions(Statistics):
    """Those of ragged and dense rows."""

    __slots__ = ()

    def argmin(
        self, axis: Axes = None, *, keepdims: bool = False, initial: Any = None, out: None = None
    ) -> Any:
        """Return the first position of the minimum; -1 if there is none, or `initial` is less.

        See `sum` for the options.
        """
        return self._reduce("argmin", axis, keepdims, out, initial=initial)

    def argmax(
        self, axis: Axes = None, *, keepdims: bool = False, initial: Any = None, out: None = None
    ) -> Any:
        """Return the first position of the maximum; -1 if there is none, or `initial` is more.

        See `sum` for the options.
        """
        return self._reduce("argmax", axis, keepdims, out, initial=initial)

    def logsumexp(self, axis: Axes = None, *, keepdims: bool = False, initial: Any = None) -> Any:
        """Return the logarithm of the sum of exponentials. That of nothing is minus infinity.

        See `sum` for the options.
        """
        return self._reduce("logsumexp", axis, keepdims, None, initial=initial)

    def groupby(self, name: str) -> GroupBy:
        """Return the statistics of the rows that share a value of ``row_attrs[name]``.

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


class GroupBy:
    """Statistics of each channel over all values of each group, all from one pass.

    Each has one row for each of `keys`. A collection gives Dask arrays.
    """

    def __init__(self, source: Backend, name: str) -> None:
        schema = source._schema
        require_real(schema, "groupby")
        self._source, self._groups = source, Groups(schema.dtype, schema.dense_shape)
        self._state = source._fold(self._groups, Attr(source._require_attr(name)))

    @property
    def keys(self) -> Any:
        """The attribute's distinct values, sorted. They are on the host."""
        return self._result("keys")

    def size(self) -> Any:
        """Return the number of rows."""
        return self._result("size")

    def count(self) -> Any:
        """Return the number of values in each channel: for speech, frames."""
        return self._result("count")

    def sum(self, *, dtype: DTypeLike | None = None) -> Any:
        """Return the sums."""
        return self._result("sum", dtype)

    def mean(self, *, dtype: DTypeLike | None = None) -> Any:
        """Return the means."""
        return self._result("mean", dtype)

    def var(self, *, dtype: DTypeLike | None = None, ddof: float = 0) -> Any:
        """Return the variances."""
        return self._result("var", dtype, real_number(ddof, "ddof"))

    def std(self, *, dtype: DTypeLike | None = None, ddof: float = 0) -> Any:
        """Return the standard deviations."""
        return self._result("std", dtype, real_number(ddof, "ddof"))

    def _result(self, *options: Any) -> Any:
        return self._source._finish(self._state, self._groups.finish, *options)
