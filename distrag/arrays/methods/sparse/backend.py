"""What a sparse matrix must have beyond the hooks of all rows."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from distrag.arrays.core.attr_values import checked_attrs
from distrag.arrays.core.chunk import checked_dtype
from distrag.arrays.core.col_attrs import ColAttrs
from distrag.arrays.core.pandas_input import require_same_order
from distrag.arrays.methods.numpy_functions import NO_SPARSE_ARRAY, NumPyFunctions
from distrag.arrays.steps import Effect
from distrag.arrays.steps.sparse import products


class SparseBackend(NumPyFunctions):
    """The hooks, and the methods that all others build on."""

    __slots__ = ()

    _is_sparse = True

    @property
    @abstractmethod
    def nnz(self) -> int:
        """The number of stored values."""

    @property
    @abstractmethod
    def T(self) -> Any:  # noqa: N802
        """The transpose, which is not built until it is needed."""

    @property
    @abstractmethod
    def col_attrs(self) -> Mapping[str, NDArray[Any]]:
        """Names, each with one value per column."""

    @abstractmethod
    def _with_col_attrs(self, col_attrs: ColAttrs) -> Any: ...

    @abstractmethod
    def _in_pieces_for(self, dtype: np.dtype[Any]) -> Any:
        """Return the matrix in partitions that are of the usual size when they are dense."""

    @abstractmethod
    def _as_whole(self, dense: Any) -> Any:
        """Turn an array, lazy or not, into an operand that is the same for every row."""

    @abstractmethod
    def _as_rows(self, dense: Any) -> Any:
        """Turn an array, lazy or not, into an operand with this matrix's rows."""

    def transpose(self) -> Any:
        """Return `T`."""
        return self.T

    def tocsr(self) -> Any:
        """Return the matrix with its own rows: for `T`, the finished transpose."""
        return self

    def toarray(self, dtype: DTypeLike | None = None) -> Any:
        """Return a dense array, or a `DenseCollection` with as many partitions as it takes.

        To cut those, a collection with unknown sizes is computed once by this call.
        """
        dtype = self.dtype if dtype is None else checked_dtype(np.dtype(dtype))
        return self._in_pieces_for(dtype)._apply(Effect.ROWWISE, products.toarray, dtype=dtype)

    def with_col_attrs(self, /, **attrs: ArrayLike | None) -> Any:
        """Return the same matrix with column attributes added, replaced or, by None, dropped."""
        schema = self._schema
        for name in (name for name, attr in attrs.items() if attr is None):
            if name not in schema.col_attrs:
                raise KeyError(
                    f"Expected one of the col_attrs {list(self.col_attrs)}, got {name!r}."
                )
        kept = {name: old for name, old in schema.col_attrs.sources.items() if name not in attrs}
        new = {name: attr for name, attr in attrs.items() if attr is not None}
        for attr in new.values():
            require_same_order(attr, schema.col_attrs, "column")
        for name, attr in checked_attrs(new, self._width, "column").items():
            kept[name] = attr.copy()
        return self._with_col_attrs(ColAttrs(kept))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError(f"A sparse matrix makes no NumPy array by itself. {NO_SPARSE_ARRAY}")

    @property
    def _width(self) -> int:
        return self._schema.columns or 0


def require_sparse(matrix: Any) -> None:
    """Refuse all but distrag's sparse matrices."""
    if not isinstance(matrix, SparseBackend):
        raise TypeError(
            f"Expected a CSR or a CSRCollection, got {type(matrix).__name__}. See CSR.from_scipy "
            "and CSR.from_dense."
        )
