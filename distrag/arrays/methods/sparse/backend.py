"""The primitives that sparse matrices add to `Backend`, and their most basic methods."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Generic, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from distrag.arrays.core.attrs.col_attrs import ColAttrs
from distrag.arrays.core.attrs.conversion import checked_attrs
from distrag.arrays.core.attrs.pandas_input import require_same_order
from distrag.arrays.core.chunk import checked_dtype
from distrag.arrays.methods.backend import DenseT, refuse_table
from distrag.arrays.methods.numpy_functions import SPARSE_SUPPORT, NumPyFunctions
from distrag.arrays.steps import Effect
from distrag.arrays.steps.sparse import products


class SparseBackend(NumPyFunctions, Generic[DenseT]):
    """What `CSR` and `CSRCollection` must implement, and the methods that the others build on."""

    __slots__ = ()

    _is_sparse = True
    _numpy_support = SPARSE_SUPPORT

    @property
    @abstractmethod
    def T(self) -> Any:  # noqa: N802
        """The transpose, which is not built until it is needed."""

    @property
    @abstractmethod
    def col_attrs(self) -> Mapping[str, NDArray[Any]]:
        """The column attributes: a mapping from each name to an array with one value per column."""

    @abstractmethod
    def _with_col_attrs(self, col_attrs: ColAttrs) -> Self: ...

    @abstractmethod
    def _as_whole(self, dense: Any) -> Any:
        """Convert a dense array, lazy or not, to an operand that every partition gets in full."""

    @abstractmethod
    def _as_rows(self, dense: Any) -> Any:
        """Convert a dense array, lazy or not, to an operand that is split by rows as self is."""

    @property
    @abstractmethod
    def _mean_length(self) -> float:
        """The mean number of entries in a row. A collection estimates it."""

    @staticmethod
    @abstractmethod
    def _sparse_product(left: Any, right: Any, *, transpose: bool) -> Any:
        """Return ``left @ right``, or ``left @ right.T``. Call it on the `lazier` of the two."""

    def transpose(self) -> Self:
        """Return `T`."""
        return self.T

    def tocsr(self) -> Self:
        """Return the matrix itself. On the result of `T`, build the transpose and return that."""
        return self

    def toarray(self, dtype: DTypeLike | None = None) -> DenseT:
        """Return the matrix as a dense array, or as a `DenseCollection` if it is lazy.

        Dense rows take more memory, so the collection is split into more partitions where needed.
        """
        dtype = self.dtype if dtype is None else checked_dtype(np.dtype(dtype))
        return self._apply(Effect.ROWWISE, products.toarray, dtype=dtype)

    def with_col_attrs(self, /, **attrs: ArrayLike | None) -> Self:
        """Return the matrix with column attributes added or replaced. None drops an attribute."""
        schema = self._schema
        for name, attr in attrs.items():
            if attr is None and name not in schema.col_attrs:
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

    @property
    def _width(self) -> int:
        return self._schema.columns or 0


def require_sparse(matrix: Any) -> None:
    """Raise `TypeError` unless `matrix` is a `CSR` or a `CSRCollection`."""
    refuse_table(matrix)
    if not isinstance(matrix, SparseBackend):
        raise TypeError(
            f"Expected a CSR or a CSRCollection, got {type(matrix).__name__}. See CSR.from_scipy "
            "and CSR.from_dense."
        )
