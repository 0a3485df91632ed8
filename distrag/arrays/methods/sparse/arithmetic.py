"""Operators, ufuncs and products of sparse matrices."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from distrag.arrays.core.csr_chunk import checked_sparse_dtype
from distrag.arrays.core.pandas_input import is_pandas, require_same_order
from distrag.arrays.core.schema import describe_shape
from distrag.arrays.core.validation import one_of
from distrag.arrays.methods.arithmetic import Arithmetic, as_operand
from distrag.arrays.methods.backend import Backend, run
from distrag.arrays.methods.sparse.backend import SparseBackend
from distrag.arrays.steps import Effect, Step, arithmetic
from distrag.arrays.steps.sparse import entries, products
from distrag.arrays.steps.sparse.entries import PER_ROW_HINT
from distrag.device import is_array, to_host


class SparseAlgebra(SparseBackend, Arithmetic):
    """As in SciPy's ``csr_array``, ``*`` is element-wise and ``@`` is the matrix product."""

    __slots__ = ()

    def astype(self, dtype: DTypeLike) -> Self:
        """Return a copy with the stored values converted as NumPy converts them."""
        options = {"dtype": checked_sparse_dtype(np.dtype(dtype))}
        return self._on_entries(Step(Effect.VALUES, arithmetic.astype, options))  # type: ignore[no-any-return]

    def log1p(self) -> Any:
        """Return ``log(1 + m)``. Any other ufunc that keeps zeros can be called as NumPy's."""
        return self._call(np.log1p, [self])

    def sqrt(self) -> Any:
        """Return the square root of each value."""
        return self._call(np.sqrt, [self])

    def power(self, exponent: float) -> Any:
        """Return ``m ** exponent``."""
        return self._call(np.power, [self, exponent])

    def dot(self, dense: Any) -> Any:
        """Return ``m @ dense``."""
        return self._call(np.matmul, [self, dense])

    def multiply(self, dense: Any) -> Any:
        """Return ``m * dense``, which is sparse. The operand broadcasts as in NumPy.

        Examples
        --------
        >>> from distrag import CSR
        >>> m = CSR.from_dense([[1, 2], [0, 3]])
        >>> m.multiply([10, 1]).toarray().tolist(), m.multiply([[10], [1]]).toarray().tolist()
        ([[10, 2], [0, 3]], [[10, 20], [0, 3]])
        """
        return self._call(np.multiply, [self, dense])

    def normalize(self, norm: str = "l1", *, total: float = 1.0) -> Any:
        """Scale each row so that its ``"l1"``, ``"l2"`` or ``"max"`` norm is `total`.

        A row of zeros stays as it is. The result is float64 for float64 and for integers of 32 bits
        or more, and else float32.
        """
        if not (isinstance(total, Real) and np.isfinite(float(total))):
            raise ValueError(f"Expected total to be a finite number, got {total!r}.")
        options = {"norm": one_of(entries.NORMS, norm, "norm"), "total": float(total)}
        return self._apply(Effect.VALUES, entries.normalize, **options)

    def eliminate_zeros(self) -> Any:
        """Return the matrix without the zeros that it stores."""
        return self._on_entries(Step(Effect.ROWWISE, entries.eliminate_zeros))

    # A transpose passes these to its original.

    def _on_entries(self, step: Step, *scalars: Any) -> Any:
        """Run a step that treats each entry on its own, wherever it is."""
        return run(step, self, *scalars)

    def _times(self, dense: Any, turn: bool) -> Any:
        """Return ``self @ dense``, or, with `turn`, ``dense @ self.T``."""
        operand = self._as_whole(dense)
        result = self._apply(Effect.SUMMARY, products.matmul, operand.T if turn else operand)
        return self._as_whole(result).T if turn and dense.ndim > 1 else result

    def _transposed_times(self, dense: Any, turn: bool) -> Any:
        """Return ``self.T @ dense``, or, with `turn`, ``dense @ self``."""
        if (turn and dense.ndim > 1) or not self._is_lazy:
            dense = self._as_whole(dense).T if turn else self._as_whole(dense)
        product = products.TransposedProduct()
        return self._finish(self._fold(product, self._as_rows(dense)), product.finish, turn)

    def _inner(self, dense: Any, turn: bool) -> Any:
        """Return the sum of ``self * dense``, or, with `turn`, of ``self * dense.T``."""
        dense = self._as_whole(dense).T if turn else dense
        if dense.shape[1] != self._width:
            raise ValueError(_mismatch("to be equal, in a trace", self.shape, dense.shape))
        return self._apply(
            Effect.VALUES, entries.scale, self._as_rows(dense), ufunc=np.multiply
        ).sum()

    # Finding the step for a ufunc

    def _call(self, ufunc: np.ufunc, inputs: Sequence[Any]) -> Any:
        operands = [self._operand(operand) for operand in inputs]
        (lead, *further) = [at for at, op in enumerate(operands) if _is_sparse(op)]
        other = operands[-1 - lead]
        if further:
            return operands[0]._with_sparse(ufunc, operands[1])
        if is_pandas(given := inputs[-1 - lead]):
            self._require_labels_in_order(given, ufunc)
        if ufunc is np.matmul:
            return self._matmul(other, is_on_left=bool(lead))
        scales = ufunc is np.multiply or (ufunc is np.divide and not lead)
        if other is self or not (getattr(other, "shape", ()) or hasattr(other, "__dask_graph__")):
            return self._with_scalar(ufunc, operands, lead, scales)
        if not (scales or ufunc in (np.add, np.subtract)):
            raise TypeError(
                "Expected +, -, * or @ between a sparse matrix and an array, or matrix / array, "
                f"got {ufunc.__name__}. Use toarray()."
            )
        dense = self._broadcast(other)
        if scales:
            return self._apply(Effect.VALUES, entries.scale, dense, ufunc=ufunc)
        pieces = self._in_pieces_for(np.result_type(self.dtype, other.dtype))
        negate = 1 - lead if ufunc is np.subtract else None
        return pieces._apply(Effect.ROWWISE, products.add, dense, negate=negate)

    def _require_labels_in_order(self, given: Any, ufunc: np.ufunc) -> None:
        """Check each axis of a pandas operand against the axis of this matrix that it meets."""
        if ufunc is np.matmul or given.ndim == 1:
            require_same_order(given, self.col_attrs, "column")
        else:
            require_same_order(given, self.row_attrs)
            require_same_order(given.T, self.col_attrs, "column")

    def _operand(self, value: Any) -> Any:
        if hasattr(value, "asformat"):
            raise TypeError(
                f"Expected a CSR or an array, got a {type(value).__name__}. Convert it with "
                "CSR.from_scipy."
            )
        operand = value if _is_sparse(value) else as_operand(value, self._is_lazy)
        if isinstance(operand, Backend) and not operand._is_sparse and operand._schema.ragged_axes:
            raise TypeError(f"Expected a dense operand for a sparse matrix, got {operand!r}.")
        if np.result_type(getattr(operand, "dtype", operand)).kind == "c":
            checked_sparse_dtype(np.result_type(getattr(operand, "dtype", operand)))
        return operand

    def _with_scalar(self, ufunc: np.ufunc, operands: list[Any], lead: int, scales: bool) -> Any:
        operands = [to_host(op)[()] if is_array(op) else op for op in operands]
        with np.errstate(all="ignore"):
            zero = ufunc(*(np.zeros(1, self.dtype) if op is self else op for op in operands))
        if ufunc.nout > 1 or (zero[0] != 0 and not scales):
            raise ValueError(
                f"Expected an operation that keeps zeros, but {ufunc.__name__} turns them into "
                f"{np.ravel(zero).tolist()}. Use toarray() for a dense result."
            )
        matrix = self.astype(np.float32) if zero.dtype == np.float16 else self
        step = Step(Effect.VALUES, arithmetic.Elementwise(ufunc, 0, lead))
        result = matrix._on_entries(step, *(op for op in operands if op is not self))
        return result.eliminate_zeros() if zero.dtype == np.bool_ else result

    def _with_sparse(self, ufunc: np.ufunc, other: Any) -> Any:
        if ufunc not in (np.add, np.subtract):
            raise TypeError(
                f"Expected + or - between two sparse matrices, got {ufunc.__name__}. Make one "
                "dense with toarray(), or use to_scipy()."
            )
        if self._width != other._width:
            raise ValueError(_mismatch("to be equal", self.shape, other.shape))
        dtype = np.result_type(self.dtype, other.dtype)
        left, right = (m if m.dtype == dtype else m.astype(dtype) for m in (self, other))
        return left._apply(Effect.ROWWISE, entries.add, right if ufunc is np.add else -right)

    def _matmul(self, dense: Any, is_on_left: bool) -> Any:
        shape: Any = getattr(dense, "shape", ())
        left, right = (shape, self.shape) if is_on_left else (self.shape, shape)
        if len(shape) not in (1, 2) or not may_be_equal(left[-1], right[0]):
            rule = "to share their inner size, in a product with a vector or a matrix"
            raise ValueError(_mismatch(rule, left, right))
        if not is_on_left:
            return self._times(dense, turn=False)
        if isinstance(dense, Backend) and len(shape) == 2 and not self._is_lazy:
            rows: Any = dense
            return rows.map_partitions(operator.matmul, self.tocsr(), same_rows=True)
        return self._transposed_times(dense, turn=True)

    def _broadcast(self, dense: Any) -> Any:
        shape = (1,) * (2 - dense.ndim) + dense.shape
        if len(shape) > 2 or not all(
            size == 1 or may_be_equal(size, own)
            for size, own in zip(shape, self.shape, strict=True)
        ):
            raise ValueError(
                _mismatch("to broadcast to the first", self.shape, dense.shape) + f" {PER_ROW_HINT}"
            )
        return self._as_whole(dense) if shape[0] == 1 else self._as_rows(dense)


def _is_sparse(value: object) -> bool:
    return isinstance(value, Backend) and value._is_sparse


def may_be_equal(a: int | None, b: int | None) -> bool:
    """Compare sizes, of which None is unknown."""
    return a is None or b is None or a == b


def _mismatch(rule: str, *shapes: Any) -> str:
    return f"Expected the shapes {' and '.join(map(describe_shape, shapes))} {rule}."
