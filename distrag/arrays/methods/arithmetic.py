"""Operators and NumPy's ufuncs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from distrag.arrays.core.chunk import Dense, checked_dtype
from distrag.arrays.core.pandas_input import is_pandas, require_same_order
from distrag.arrays.core.schema import describe_shape
from distrag.arrays.methods.backend import Backend, run
from distrag.arrays.steps import Effect, Step, arithmetic
from distrag.device import is_array


class Arithmetic(Backend, NDArrayOperatorsMixin):
    """Element-wise operations, with broadcasting. All make a new array."""

    __slots__ = ()

    def astype(self, dtype: DTypeLike) -> Self:
        """Return a copy with the values converted as NumPy converts them."""
        return self._apply(Effect.VALUES, arithmetic.astype, dtype=np.dtype(dtype))  # type: ignore[no-any-return]

    def clip(self, min: Any = None, max: Any = None, *, out: None = None) -> Any:  # noqa: A002
        """Hold the values between two operands, either of which may be None."""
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
        for operand in inputs:
            if isinstance(operand, Arithmetic) and operand._is_sparse:
                return operand._call(ufunc, inputs)
        return _matmul(*_operands(inputs)) if ufunc is np.matmul else elementwise(ufunc, inputs)

    def __bool__(self) -> NoReturn:
        raise ValueError("An array of rows is neither true nor false. Use len(), any() or all().")

    def _rebind(self, other: Any) -> Any:
        """Make Python take ``x += y`` as ``x = x + y``."""
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = __ipow__ = _rebind
    __imatmul__ = __iand__ = __ior__ = __ixor__ = __ilshift__ = __irshift__ = _rebind


def elementwise(ufunc: Any, inputs: Sequence[Any]) -> Any:
    """Call a ufunc, or what acts as one. The result has the first ragged operand's attributes."""
    operands = _operands(inputs)
    ndim = _checked_ndim(operands)
    # A dense collection leads only among its like, since in memory it would be a plain array.
    _, lead = min(
        (None not in op.shape[1:], at) for at, op in enumerate(operands) if isinstance(op, Backend)
    )
    for given in inputs:
        if is_pandas(given) and given.ndim == ndim:
            require_same_order(given, operands[lead].row_attrs)
    operands.insert(0, operands.pop(lead))
    operands = [_by_row_if_it_has_rows(operand, ndim) for operand in operands]
    first, *others = (op.shape[1:].count(None) for op in operands if isinstance(op, Backend))
    effect = Effect.VALUES if all(first >= other for other in others) else Effect.ROWWISE
    results = [
        run(Step(effect, arithmetic.Elementwise(ufunc, output, lead)), *operands)
        for output in range(ufunc.nout)
    ]
    return tuple(results) if ufunc.nout > 1 else results[0]


def _operands(inputs: Sequence[Any]) -> list[Any]:
    is_lazy = any(isinstance(operand, Backend) and operand._is_lazy for operand in inputs)
    return [as_operand(operand, is_lazy) for operand in inputs]


def as_operand(value: Any, is_lazy: bool) -> Any:
    """Return rows, a scalar or an array. A Dask array stays one if the operation is lazy."""
    if isinstance(value, Backend) and value._is_sparse:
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


def _checked_ndim(operands: list[Any]) -> int:
    shapes = [operand.shape for operand in operands if isinstance(operand, Backend)]
    ndim = max(map(len, shapes))
    given = [getattr(operand, "shape", None) for operand in operands]
    arithmetic.require_broadcast([shape for shape in given if shape is not None], ndim)
    for shape in shapes:
        if len(shape) < ndim and (len(shape) == 1 or shape[-1] is not None):
            raise ValueError(
                f"Operands of the shapes {' and '.join(map(describe_shape, shapes))} do not "
                "broadcast, since their rows would not meet. Add the missing axes with None, or "
                "keep them with keepdims=True."
            )
    return ndim


def _by_row_if_it_has_rows(operand: Any, ndim: int) -> Any:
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
    shapes: list[Any] = [getattr(operand, "shape", ()) for operand in (left, right)]
    is_valid = (
        isinstance(left, Backend) and not isinstance(right, Backend) and len(shapes[1]) in (1, 2)
    )
    if not (is_valid and len(shapes[0]) > 1 and shapes[0][-1] == shapes[1][0]):
        raise ValueError(
            "Expected rows with channels on the left of @, and a plain matrix with a row for each "
            f"channel on the right, got the shapes {' and '.join(map(describe_shape, shapes))}."
        )
    return left._apply(Effect.VALUES, arithmetic.matmul, right)
