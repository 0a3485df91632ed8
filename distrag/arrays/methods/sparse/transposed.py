"""The operations of ``m.T`` that run on ``m``, so that the transpose need not be built."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.methods.reduction_types import Axes
from distrag.arrays.steps import Step


class Transposed:
    """A mixin for the result of `T`, which holds only `_original`, the matrix that it transposes.

    It must come before `CSR` or `CSRCollection` among the base classes. Products, reductions and
    element-wise operations are redirected to the original. All other methods are inherited, and
    build the transpose when they need its rows.
    """

    __slots__ = ()

    _original: Any

    @property
    def T(self) -> Any:  # noqa: N802
        """The original matrix."""
        return self._original

    @property
    def shape(self) -> Any:
        """The numbers of rows and columns."""
        return self._original.shape[::-1]

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the values."""
        return self._original.dtype

    @property
    def nnz(self) -> int:
        """The number of stored values."""
        return int(self._original.nnz)

    @property
    def row_attrs(self) -> Mapping[str, NDArray[Any]]:
        """The original matrix's `col_attrs`."""
        return self._original.col_attrs

    @property
    def col_attrs(self) -> Mapping[str, NDArray[Any]]:
        """The original matrix's `row_attrs`."""
        return self._original.row_attrs

    def __len__(self) -> int:
        return int(self._original.shape[1])

    def _on_entries(self, step: Step) -> Any:
        return self._original._on_entries(step).T

    def _with_scalar(self, ufunc: np.ufunc, operands: list[Any], lead: int, scales: bool) -> Any:
        operands = [self._original if operand is self else operand for operand in operands]
        return self._original._with_scalar(ufunc, operands, lead, scales).T

    def _times(self, dense: Any, transpose: bool) -> Any:
        return self._original._transposed_times(dense, transpose)

    def _transposed_times(self, dense: Any, transpose: bool) -> Any:
        return self._original._times(dense, transpose)

    def _inner(self, dense: Any, transpose: bool) -> Any:
        return self._original._inner(dense, not transpose)

    def _with_sparse(self, ufunc: np.ufunc, other: Any) -> Any:
        if isinstance(other, Transposed):
            return self._original._with_sparse(ufunc, other._original).T
        return super()._with_sparse(ufunc, other)  # type: ignore[misc]

    def _reduce(self, name: str, axis: Axes, keepdims: bool, out: None, **options: Any) -> Any:
        original = self._original
        axes = tuple(1 - axis for axis in original._reduction(name, axis, False).axes)
        result = original._reduce(name, axes, keepdims, out, **options)
        return original._as_whole(result).T if keepdims else result
