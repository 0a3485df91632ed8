"""Operators, ufuncs and products of sparse matrices."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from distrag.arrays.core.attrs.keys import require_same_inner_keys
from distrag.arrays.core.attrs.pandas_input import is_pandas, require_same_order
from distrag.arrays.core.csr_chunk import checked_sparse_dtype
from distrag.arrays.core.schema import describe_shape
from distrag.arrays.core.validation import at_least, is_scipy_sparse, one_of
from distrag.arrays.methods.arithmetic import Arithmetic, as_operand
from distrag.arrays.methods.backend import Backend, DenseT, TotalT, is_sparse, lazier, run
from distrag.arrays.methods.sparse.backend import SparseBackend
from distrag.arrays.methods.sparse.transposed import Transposed
from distrag.arrays.steps import Effect, Step, arithmetic
from distrag.arrays.steps.sparse import entries, products
from distrag.arrays.steps.sparse.entries import PER_ROW_HINT
from distrag.device import is_array, to_host

_KEEP_LOG_BASE = np.minimum, np.maximum, np.fmin, np.fmax, np.absolute


class SparseAlgebra(SparseBackend[DenseT], Arithmetic[DenseT, TotalT]):
    """Sparse arithmetic. As in SciPy's ``csr_array``, ``*`` is element-wise and ``@`` is not."""

    __slots__ = ()

    if TYPE_CHECKING:
        # Where the types differ from those in Arithmetic. m + array is dense, but m + 0 is sparse.
        @overload  # type: ignore[override]
        def __add__(self, other: Self) -> Self: ...
        @overload
        def __add__(self, other: ArrayLike) -> Any: ...
        def __add__(self, other: Any) -> Any: ...
        @overload  # type: ignore[override]
        def __matmul__(self, other: Self) -> Self: ...
        @overload
        def __matmul__(self, other: SparseBackend[Any]) -> Any: ...
        @overload
        def __matmul__(self, other: ArrayLike) -> DenseT | TotalT: ...
        def __matmul__(self, other: Any) -> Any: ...

        __radd__ = __sub__ = __rsub__ = __add__  # type: ignore[assignment]

    def astype(self, dtype: DTypeLike) -> Self:
        """Return a copy with the stored values converted to `dtype`, as NumPy converts them."""
        options = {"dtype": checked_sparse_dtype(np.dtype(dtype))}
        return self._on_entries(Step(Effect.VALUES, arithmetic.astype, options))

    def log1p(self) -> Self:
        """Return ``log(1 + m)``. Call any other ufunc that maps 0 to 0 directly: ``np.sin(m)``."""
        return self._call(np.log1p, [self])

    def sqrt(self) -> Self:
        """Return the square root of each value."""
        return self._call(np.sqrt, [self])

    def power(self, exponent: float) -> Self:
        """Return ``m ** exponent``."""
        return self._call(np.power, [self, exponent])

    @overload
    def dot(self, dense: Self) -> Self: ...
    @overload
    def dot(self, dense: SparseBackend[Any]) -> Any: ...
    @overload
    def dot(self, dense: ArrayLike) -> DenseT | TotalT: ...
    def dot(self, dense: Any) -> Any:
        """Return ``m @ dense``. The operand may be sparse too, and the result then is."""
        return self._call(np.matmul, [self, dense])

    @overload
    def multiply(self, dense: Backend) -> Any: ...
    @overload
    def multiply(self, dense: ArrayLike) -> Self: ...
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

    def normalize(self, norm: str = "l1", *, total: float = 1.0) -> Self:
        """Scale each row so that its ``"l1"``, ``"l2"`` or ``"max"`` norm is `total`.

        A row of zeros stays as it is. The result is float64 for float64 and for integers of 32 bits
        or more, and else float32.
        """
        if isinstance(norm, Real):  # It may be meant as a total, or as the p of a norm.
            raise ValueError(
                f"Expected norm to be 'l1', 'l2' or 'max', got {norm}. To scale each row to that "
                f"sum, use normalize(total={norm})."
            )
        if not (isinstance(total, Real) and np.isfinite(float(total))):
            raise ValueError(f"Expected total to be a finite number, got {total!r}.")
        options = {"norm": one_of(entries.NORMS, norm, "norm"), "total": float(total)}
        return self._apply(Effect.VALUES, entries.normalize, **options)

    def eliminate_zeros(self) -> Self:
        """Return the matrix without any explicitly stored zeros."""
        return self._on_entries(Step(Effect.ROWWISE, entries.eliminate_zeros))

    def topk(self, k: int, *, largest: bool = True) -> Self:
        """Keep the `k` largest stored values of each row, in their columns, and drop the others.

        With ``largest=False``, keep the smallest. A shorter row is kept whole. Ties go to the lower
        column, and NaN is chosen last.

        Examples
        --------
        >>> from distrag import CSR
        >>> CSR.from_dense([[1, 3, 2, 2], [0, -1, 0, 0]]).topk(2).toarray().tolist()
        [[0, 3, 2, 0], [0, -1, 0, 0]]
        """
        k = at_least(0, k, "k")
        growth = 1.0 if k >= (length := self._mean_length) else k / length
        return run(Step(Effect.ROWWISE, entries.topk, {"k": k, "largest": largest}, growth), self)

    # A `Transposed` overrides these four and `_with_scalar` to call its original matrix, so that it
    # is never built.

    def _on_entries(self, step: Step) -> Any:
        """Run a step whose result for a stored value does not depend on its row or column."""
        return run(step, self)

    def _times(self, dense: Any, transpose: bool) -> Any:
        """Return ``self @ dense``, or, with `transpose`, ``dense @ self.T``."""
        operand = self._as_whole(dense)
        result = self._apply(Effect.SUMMARY, products.matmul, operand.T if transpose else operand)
        return self._as_whole(result).T if transpose and dense.ndim > 1 else result

    def _transposed_times(self, dense: Any, transpose: bool) -> Any:
        """Return ``self.T @ dense``, or, with `transpose`, ``dense @ self``."""
        if (transpose and dense.ndim > 1) or not self._is_lazy:
            dense = self._as_whole(dense).T if transpose else self._as_whole(dense)
        product = products.TransposedProduct()
        return self._finish(self._fold(product, self._as_rows(dense)), product.finish, transpose)

    def _inner(self, dense: Any, transpose: bool) -> Any:
        """Return ``(self * dense).sum()``, or, with `transpose`, ``(self * dense.T).sum()``."""
        dense = self._as_whole(dense).T if transpose else dense
        if dense.shape[1] != self._width:
            raise ValueError(_mismatch("to be equal, in a trace", self.shape, dense.shape))
        product = self._apply(Effect.VALUES, entries.scale, self._as_rows(dense), ufunc=np.multiply)
        return product.sum()

    # Choosing the step for a ufunc

    def _call(self, ufunc: np.ufunc, inputs: Sequence[Any]) -> Any:
        operands = [self._operand(operand) for operand in inputs]
        if sum(map(is_sparse, operands)) > 1:
            left, right = operands
            return (
                left._times_sparse(right) if ufunc is np.matmul else left._with_sparse(ufunc, right)
            )
        # The positions of this matrix and of the other operand. For a unary ufunc, both are self.
        lead, other_at = (0, -1) if operands[0] is self else (1, 0)
        other = operands[other_at]
        if is_pandas(given := inputs[other_at]):
            self._require_labels_in_order(given, ufunc)
        if ufunc is np.matmul:
            return self._matmul(other, is_on_left=lead == 1)
        # Scaling touches only the stored values, as in SciPy, even where 0 * inf would be NaN.
        scales = ufunc is np.multiply or (ufunc is np.divide and lead == 0)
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
        negate = 1 - lead if ufunc is np.subtract else None  # 0 is the matrix, and 1 the array
        return self._apply(Effect.ROWWISE, products.add, dense, negate=negate)

    def _require_labels_in_order(self, given: Any, ufunc: np.ufunc) -> None:
        """Raise if a pandas operand's labels are in another order than the matrix's attributes."""
        if ufunc is np.matmul or given.ndim == 1:
            require_same_order(given, self.col_attrs, "column")
        else:
            require_same_order(given, self.row_attrs)
            require_same_order(given.T, self.col_attrs, "column")

    def _operand(self, value: Any) -> Any:
        """Convert a user's operand. SciPy matrices, ragged rows and complex values are refused."""
        if is_scipy_sparse(value):
            raise TypeError(
                f"Expected a CSR or an array, got a {type(value).__name__}. Convert it with "
                "CSR.from_scipy."
            )
        operand = value if is_sparse(value) else as_operand(value, self._is_lazy)
        if isinstance(operand, Backend) and not operand._is_sparse and operand._schema.ragged_axes:
            raise TypeError(f"Expected a dense operand for a sparse matrix, got {operand!r}.")
        if (dtype := np.result_type(getattr(operand, "dtype", operand))).kind == "c":
            checked_sparse_dtype(dtype)  # raises
        return operand

    def _with_scalar(self, ufunc: np.ufunc, operands: list[Any], lead: int, scales: bool) -> Any:
        """Apply a ufunc to the stored values. Unless it `scales` them, it must map 0 to 0."""
        operands = [to_host(op)[()] if is_array(op) else op for op in operands]
        with np.errstate(all="ignore"):
            zero = ufunc(*(np.zeros(1, self.dtype) if op is self else op for op in operands))
        if ufunc.nout > 1 or (zero[0] != 0 and not scales):
            raise ValueError(
                f"Expected an operation that keeps zeros, but {ufunc.__name__} turns them into "
                f"{np.ravel(zero).tolist()}. Use toarray() for a dense result."
            )
        # NumPy gives float16 for small integers, and a sparse matrix cannot hold that type.
        matrix = self.astype(np.float32) if zero.dtype == np.float16 else self
        step = Step(Effect.VALUES, arithmetic.Elementwise(ufunc, 0, lead))
        scalars = [op for op in operands if op is not self]
        result = run(step, matrix, *scalars)
        keeps_base = ufunc in _KEEP_LOG_BASE or (scales and scalars == [1])
        if not keeps_base and "log_base" in self._schema.metadata.entries:
            result = result.with_metadata(log_base=None)
        return result.eliminate_zeros() if zero.dtype == np.bool_ else result

    def _with_sparse(self, ufunc: np.ufunc, other: Any) -> Any:
        """Add or subtract another sparse matrix."""
        if ufunc not in (np.add, np.subtract):
            raise TypeError(
                f"Two sparse matrices can only be combined by +, - or @. For {ufunc.__name__}, "
                "make one dense with toarray(), or use to_scipy()."
            )
        if self._width != other._width:
            raise ValueError(_mismatch("to be equal", self.shape, other.shape))
        dtype = np.result_type(self.dtype, other.dtype)
        left, right = (m if m.dtype == dtype else m.astype(dtype) for m in (self, other))
        return left._apply(Effect.ROWWISE, entries.add, right if ufunc is np.add else -right)

    def _times_sparse(self, other: Any) -> Any:
        """Return ``self @ other`` for another sparse matrix."""
        if not may_be_equal(self.shape[1], other.shape[0]):
            raise ValueError(_mismatch("to share their inner size", self.shape, other.shape))
        require_same_inner_keys(self.col_attrs, other.row_attrs)
        transpose = isinstance(other, Transposed)
        right = other.T if transpose else other
        return lazier(self, other)._sparse_product(self, right, transpose=transpose)

    def _matmul(self, dense: Any, is_on_left: bool) -> Any:
        """Return ``self @ dense``, or ``dense @ self`` if the dense operand `is_on_left`."""
        shape: Any = getattr(dense, "shape", ())
        left, right = (shape, self.shape) if is_on_left else (self.shape, shape)
        if len(shape) not in (1, 2) or not may_be_equal(left[-1], right[0]):
            rule = "to share their inner size, in a product with a vector or a matrix"
            raise ValueError(_mismatch(rule, left, right))
        if not is_on_left:
            return self._times(dense, transpose=False)
        if isinstance(dense, Backend) and len(shape) == 2 and not self._is_lazy:
            rows: Any = dense
            return rows.map_partitions(operator.matmul, self.tocsr(), same_rows=True)
        return self._transposed_times(dense, transpose=True)

    def _broadcast(self, dense: Any) -> Any:
        """Check that a dense array broadcasts to the matrix, and convert it to an operand."""
        shape = (1,) * (2 - dense.ndim) + dense.shape
        if len(shape) > 2 or not all(
            size == 1 or may_be_equal(size, wanted)
            for size, wanted in zip(shape, self.shape, strict=True)
        ):
            raise ValueError(
                _mismatch("to broadcast to the first", self.shape, dense.shape) + f" {PER_ROW_HINT}"
            )
        return self._as_whole(dense) if shape[0] == 1 else self._as_rows(dense)


def may_be_equal(a: int | None, b: int | None) -> bool:
    """Tell whether two sizes are equal, or one of them is None, which means unknown."""
    return a is None or b is None or a == b


def _mismatch(rule: str, *shapes: Any) -> str:
    return f"Expected the shapes {' and '.join(map(describe_shape, shapes))} {rule}."
