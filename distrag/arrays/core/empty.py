"""Chunks with no rows, which stand in for real ones when a result's type is found."""

from __future__ import annotations

import numpy as np

from distrag.arrays.core.chunk import Chunk, assemble
from distrag.arrays.core.csr_chunk import assemble_sparse
from distrag.arrays.core.schema import Schema, named_dtype
from distrag.kernels.csr import Matrix, index_type


def empty_chunk(schema: Schema) -> Chunk:
    """Make a chunk with no rows, on the host."""
    values, splits = np.empty((0, *schema.dense_shape), schema.dtype), np.zeros(1, np.int64)
    attrs = {name: np.empty(0, named_dtype(dtype)) for name, dtype in schema.row_attrs}
    if schema.columns is None:
        return assemble(values, [splits] * schema.ragged_axes, attrs)
    matrix = Matrix(values, np.empty(0, index_type(schema.columns)), splits, schema.columns)
    return assemble_sparse(matrix, attrs, schema.col_attrs)  # type: ignore[no-any-return]
