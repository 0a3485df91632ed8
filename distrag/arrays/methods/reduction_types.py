"""Tell type checkers how the type of a reduction's result depends on its axis.

The rule is the same for every reduction, so it is stated once, and `typed_by_axis` attaches it to
each method. Nothing here has an effect at run time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypedDict, TypeVar, Unpack, overload

from numpy.typing import DTypeLike, NDArray

from distrag.arrays.core.chunk import Chunk

if TYPE_CHECKING:
    from distrag.arrays.methods.reductions import Statistics
    from distrag.arrays.methods.sparse.reductions import SparseReductions as Sparse

Axes = int | tuple[int, ...] | None
_OuterAxes = tuple[Literal[0], Literal[1], *tuple[int, ...]] | None

D = TypeVar("D")  # DenseCollection, which this layer cannot import
T = TypeVar("T")  # a Dask array, likewise
_Axis0_co = TypeVar("_Axis0_co", covariant=True)
_Axis1_co = TypeVar("_Axis1_co", covariant=True)
_Both_co = TypeVar("_Both_co", covariant=True)


class _Options(TypedDict, total=False):
    dtype: DTypeLike | None
    ddof: float
    keepdims: bool
    skipna: bool
    initial: Any
    out: None


class _Reducer(Protocol[_Axis0_co, _Axis1_co, _Both_co]):
    """A bound method such as ``x.sum``, with its result types along axis 0, axis 1 and both."""

    @overload
    def __call__(self, axis: Literal[0], **options: Unpack[_Options]) -> _Axis0_co: ...
    @overload
    def __call__(self, axis: Literal[1], **options: Unpack[_Options]) -> _Axis1_co: ...
    @overload
    def __call__(self, axis: _OuterAxes = None, **options: Unpack[_Options]) -> _Both_co: ...
    @overload
    def __call__(self, axis: Axes, **options: Unpack[_Options]) -> Any: ...


class _Method(Protocol):
    """A descriptor that picks the result types from the object on which it is looked up."""

    @overload  # on the class
    def __get__(self, x: None, _: Any) -> Callable[..., Any]: ...
    @overload  # in memory, where reducing all axes gives a scalar
    def __get__(self, x: Chunk, _: Any) -> _Reducer[NDArray[Any], NDArray[Any], Any]: ...
    @overload  # on a lazy matrix, which may be a transpose, whose axes swap roles
    def __get__(self, x: Sparse[D, T], _: Any) -> _Reducer[D | T, D | T, T]: ...
    @overload  # on any other collection
    def __get__(self, x: Statistics[D, T], _: Any) -> _Reducer[T, D, T]: ...


def typed_by_axis(method: Any) -> _Method:
    """Return a reduction method unchanged, but typed as this module describes."""
    return method
