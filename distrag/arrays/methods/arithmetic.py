"""Element-wise operators, ufuncs and ``@`` for ragged and dense rows."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, overload

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike

from distrag.arrays.core.attrs.channel_names import NO_CHANNEL_NAMES
from distrag.arrays.core.attrs.pandas_input import is_pandas, require_same_order
from distrag.arrays.core.chunk import Dense, checked_dtype
from distrag.arrays.core.schema import describe_shape
from distrag.arrays.methods.backend import Backend, DenseT, TotalT, is_sparse, run
from distrag.arrays.steps import Effect, Step, arithmetic, long_format
from distrag.device import is_array

_TIMES = datetime.date, datetime.timedelta, np.datetime64, np.timedelta64


class Arithmetic(Backend, NDArrayOperatorsMixin, Generic[DenseT, TotalT]):
    """Element-wise operations, with broadcasting. None of them works in place."""

    __slots__ = ()

    if TYPE_CHECKING:
        # NumPy's mixin implements the operators, and types them as Any. The result has this
        # object's type, unless the other operand is another kind of distrag array.
        @overload
        def __mul__(self, other: Self | DenseT) -> Self: ...
        @overload
        def __mul__(self, other: Backend) -> Any: ...
        @overload
        def __mul__(self, other: ArrayLike) -> Self: ...
        def __mul__(self, other: Any) -> Any: ...
        def __neg__(self) -> Self: ...

        __add__ = __radd__ = __sub__ = __rsub__ = __rmul__ = __truediv__ = __rtruediv__ = __mul__
        __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __pow__ = __rpow__ = __mul__
        __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __matmul__ = __mul__
        __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __lshift__ = __rshift__ = __mul__
        __pos__ = __abs__ = __invert__ = __neg__

    def astype(self, dtype: DTypeLike) -> Self:
        """Return a copy with the values converted to `dtype`, as NumPy converts them."""
        return self._apply(Effect.VALUES, arithmetic.astype, dtype=np.dtype(dtype))

    @overload
    def clip(self, min: float | TotalT | None = ..., max: float | TotalT | None = ...) -> Self: ...
    @overload
    def clip(self, min: Any = None, max: Any = None, *, out: None = None) -> Any: ...
    def clip(self, min: Any = None, max: Any = None, *, out: None = None) -> Any:  # noqa: A002
        """Limit the values to the range from `min` to `max`. Pass None for no limit on one side.

        The limits may be scalars or arrays, and are broadcast as in ``x + min``.
        """
        if out is not None:
            raise TypeError("Expected out=None, since clip makes a new array.")
        raised = self if min is None else self._call(np.maximum, (self, min))
        return raised if max is None else raised._call(np.minimum, (raised, max))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if options or method != "__call__" or (ufunc.signature and ufunc is not np.matmul):
            raise TypeError(
                f"Expected a plain call of an element-wise ufunc, got {ufunc.__name__}.{method} "
                f"with the options {list(options)}. Reductions are methods, such as sum."
            )
        return self._call(ufunc, inputs)

    def _call(self, ufunc: np.ufunc, inputs: Sequence[Any]) -> Any:
        """Return ``ufunc(*inputs)``. A sparse operand takes over, since it has other rules."""
        for operand in filter(is_sparse, inputs):
            return operand._call(ufunc, inputs)
        return _matmul(*_operands(inputs)) if ufunc is np.matmul else elementwise(ufunc, inputs)

    def __bool__(self) -> NoReturn:
        raise ValueError(
            "An array of rows is neither true nor false. Combine masks with &, | and ~, and test "
            "them with any() or all()."
        )

    def _decline(self, other: Any) -> Any:
        """Decline an in-place operator, so that Python evaluates ``x += y`` as ``x = x + y``."""
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = __ipow__ = _decline
    __imatmul__ = __iand__ = __ior__ = __ixor__ = __ilshift__ = __irshift__ = _decline


def elementwise(ufunc: Any, inputs: Sequence[Any]) -> Any:
    """Broadcast the inputs and call a ufunc, or a function with a ufunc's `nout` and `out`.

    The result has the row attributes of the *lead* operand: the first ragged one, or else the first
    `DenseCollection`.
    """
    operands = _operands(inputs)
    ndim = _broadcast_ndim(operands)
    # Ragged operands are preferred because a DenseCollection's counterpart in memory is a plain
    # array, which has no attributes. This way, lazy and in-memory results agree.
    containers = [at for at, operand in enumerate(operands) if isinstance(operand, Backend)]
    lead = next((at for at in containers if None in operands[at].shape[1:]), containers[0])
    for given in inputs:
        if is_pandas(given) and given.ndim == ndim:
            require_same_order(given, operands[lead].row_attrs)
    operands.insert(0, operands.pop(lead))
    operands = [_wrap_if_per_row(operand, ndim) for operand in operands]
    depths = [op.shape[1:].count(None) for op in operands if isinstance(op, Backend)]
    # An operand with more ragged axes than the lead gives the result other row splits.
    effect = Effect.VALUES if depths[0] == max(depths) else Effect.ROWWISE
    results = [
        run(Step(effect, arithmetic.Elementwise(ufunc, output, lead)), *operands)
        for output in range(ufunc.nout)
    ]
    return tuple(results) if ufunc.nout > 1 else results[0]


def _operands(inputs: Sequence[Any]) -> list[Any]:
    own = [operand for operand in inputs if isinstance(operand, Backend)]
    if any(isinstance(operand, _TIMES) for operand in inputs):
        raise long_format.not_ticks(own[0]._schema.metadata.entries)
    is_lazy = any(operand._is_lazy for operand in own)
    return [as_operand(operand, is_lazy) for operand in inputs]


def as_operand(value: Any, is_lazy: bool) -> Any:
    """Convert a user's operand to a `Ragged`, a collection, a Python scalar or an array.

    A Dask array stays lazy if the operation `is_lazy`, and is computed otherwise. Sparse matrices
    and masked arrays raise `TypeError`.
    """
    if is_sparse(value):
        raise TypeError(f"Expected ragged or dense operands, got {value!r}. Use its toarray().")
    if isinstance(value, Backend | int | float | complex):
        return value
    if is_lazy and hasattr(value, "__dask_graph__"):
        if not hasattr(value, "chunks") or np.isnan(value.size):
            raise TypeError(
                "Expected a lazy operand to be a collection or a Dask array of known shape, got "
                f"{value!r}. Compute it first."
            )
        return value
    if np.ma.is_masked(value):
        raise TypeError("Expected a plain array, got a masked one. Use its filled(np.nan).")
    array = value if is_array(value) and not isinstance(value, np.ndarray) else np.asarray(value)
    return array.astype(checked_dtype(array.dtype), copy=False)


def _broadcast_ndim(operands: list[Any]) -> int:
    """Return the result's number of axes. Raise `ValueError` if the shapes do not broadcast."""
    shapes = [operand.shape for operand in operands if isinstance(operand, Backend)]
    ndim = max(map(len, shapes))
    given = [getattr(operand, "shape", None) for operand in operands]
    arithmetic.require_broadcast([shape for shape in given if shape is not None], ndim)
    for shape in shapes:
        # A shape that ends in a dense axis is aligned on the right, which would move its axis 0.
        if len(shape) < ndim and (len(shape) == 1 or shape[-1] is not None):
            raise ValueError(
                f"Operands of the shapes {' and '.join(map(describe_shape, shapes))} do not "
                "broadcast, since their rows would be on different axes. Add the missing axes "
                "with None, or keep them with keepdims=True."
            )
    return ndim


def _wrap_if_per_row(operand: Any, ndim: int) -> Any:
    """Wrap an array that varies along axis 0 in a `Dense` chunk, so that it is split by rows.

    Any other operand is returned as it is, and every partition gets all of it.
    """
    shape: Any = () if isinstance(operand, Backend) else getattr(operand, "shape", ())
    if len(shape) < ndim or shape[0] == 1:
        return operand
    if not is_array(operand):
        raise TypeError(
            "Expected one value per row in memory or in a DenseCollection, got a Dask array of "
            f"the shape {shape}. Compute it first."
        )
    return Dense(operand)


def _matmul(left: Any, right: Any) -> Any:
    """Multiply the last axis of ragged or dense rows by a plain matrix or vector."""
    shapes: list[Any] = [getattr(operand, "shape", ()) for operand in (left, right)]
    has_channels = isinstance(left, Backend) and len(shapes[0]) > 1
    is_plain_matrix = not isinstance(right, Backend) and len(shapes[1]) in (1, 2)
    if not (has_channels and is_plain_matrix and shapes[0][-1] == shapes[1][0]):
        raise ValueError(
            "Expected rows with channels on the left of @, and a plain matrix with a row for each "
            f"channel on the right, got the shapes {' and '.join(map(describe_shape, shapes))}."
        )
    return left.with_metadata(**NO_CHANNEL_NAMES)._apply(Effect.VALUES, arithmetic.matmul, right)
