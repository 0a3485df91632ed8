"""`SparseChunk`, the chunk that holds rows of a sparse matrix.

A matrix in compressed sparse row (CSR) form is a ragged array of its stored values, or *entries*,
with a second array that gives the column of each entry. For ``[[0, 5, 0], [7, 0, 8]]``:

    values      [5, 7, 8]   SciPy's ``data``
    indices     [1, 0, 2]
    row splits  [0, 1, 3]   SciPy's ``indptr``

Code that only picks or joins rows therefore works for both ragged and sparse chunks.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.core.attrs.col_attrs import NO_COL_ATTRS, ColAttrs
from distrag.arrays.core.chunk import KINDS, Chunk, RowAttrs
from distrag.arrays.core.schema import Schema
from distrag.arrays.core.shape import RaggedShape
from distrag.device import Array
from distrag.kernels.csr import Matrix


class SparseChunk(Chunk):
    """The arrays of a `CSR`, without its operations.

    They are in canonical form: the column indices increase strictly within each row. All are
    contiguous.
    """

    __slots__ = ("_col_attrs", "_columns", "_indices")

    _indices: Array
    _columns: int
    _col_attrs: ColAttrs

    @classmethod
    def _from_arrays(
        cls, schema: Schema, items: Sequence[Array], layers: Sequence[Array], row_attrs: RowAttrs
    ) -> Any:
        matrix = Matrix(items[0], items[1], layers[0], schema.columns or 0)
        return assemble_sparse(matrix, row_attrs, schema.col_attrs)

    @property
    def _item_arrays(self) -> tuple[Array, ...]:
        return self._values, self._indices

    @property
    def col_attrs(self) -> Mapping[str, NDArray[Any]]:
        """The columns' attributes: read-only NumPy arrays, by name, with one value per column."""
        return self._col_attrs

    @property
    def schema(self) -> Schema:
        """The dtype, columns and attribute types: all that does not depend on the rows."""
        return replace(super().schema, columns=self._columns, col_attrs=self._col_attrs)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return len(self), self._columns

    @property
    def _matrix(self) -> Matrix:
        """The arrays in the form that the kernels take."""
        return Matrix(self._values, self._indices, self._shape.layers[0], self._columns)

    def _with_entries(self, matrix: Matrix) -> Any:
        """Return a chunk with the same attributes, and the entries of `matrix`."""
        return assemble_sparse(matrix, self._row_attrs, self._col_attrs)

    def _with_col_attrs(self, col_attrs: ColAttrs) -> Any:
        chunk = self._labelled(self._row_attrs)
        chunk._col_attrs = col_attrs
        return chunk

    def _described_by(self, schema: Schema) -> Any:
        return self._with_col_attrs(schema.col_attrs)._with_metadata(schema.metadata)

    def _like(self, values: Array, layers: Sequence[Array] | None = None) -> Any:
        """Keep the column indices, unless new row splits make the result ragged or dense."""
        if layers is None or layers is self._shape.layers:
            return self._with_entries(self._matrix._replace(values=values))
        return super()._like(values, layers)

    def _remade(
        self, pick: Callable[[Array], Array], shape: RaggedShape, row_attrs: RowAttrs
    ) -> Self:
        matrix = Matrix(pick(self._values), pick(self._indices), shape.layers[0], self._columns)
        chunk: Self = assemble_sparse(matrix, row_attrs, self._col_attrs)
        chunk._metadata = self._metadata
        return chunk


def assemble_sparse(matrix: Matrix, row_attrs: RowAttrs, col_attrs: ColAttrs = NO_COL_ATTRS) -> Any:
    """Return a `CSR` of a canonical matrix and its attributes. Nothing is checked."""
    shape = RaggedShape._unchecked([matrix.splits], len(matrix.values))
    chunk: Any = KINDS["csr"]._unchecked(matrix.values, shape, row_attrs)
    chunk._indices, chunk._columns, chunk._col_attrs = matrix.indices, matrix.columns, col_attrs
    return chunk


def checked_sparse_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return `dtype`. Raise a TypeError for complex types and float16, which `CSR` lacks."""
    if dtype.kind == "c":
        raise TypeError(
            f"Expected real values in a sparse matrix, got complex ones ({dtype}). Keep the real "
            "and imaginary parts in two matrices, or take the magnitudes."
        )
    if dtype == np.float16:
        raise TypeError(
            "Expected float32 or float64 in a sparse matrix, got float16. To store two bytes for "
            "each value, use FixedRange."
        )
    return dtype
