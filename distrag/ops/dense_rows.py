"""Give a plain array the methods of a collection, so that one fold serves both."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import dask.array as da
import numpy as np

from distrag.arrays import CSR, Chunk, Ragged
from distrag.arrays.core.chunk import checked_values
from distrag.arrays.core.validation import is_scipy_sparse
from distrag.arrays.methods.backend import Backend, refuse_table
from distrag.graph.collections.dense import from_dask_array


def with_backend(given: Any) -> Any:
    """Return distrag's own arrays as they are, and any other of (rows, columns) as one of those.

    A sparse matrix becomes a `CSR`, and an array in memory a `Ragged` with one frame in each row.
    """
    refuse_table(given)
    if isinstance(given, Backend):
        return given
    if is_scipy_sparse(given):
        return CSR.from_scipy(given)
    values = given if isinstance(given, da.Array) else checked_values(given)
    if values.ndim != 2:
        raise TypeError(
            f"Expected an array of (rows, columns), got the shape {values.shape}. For a padded "
            "batch, use Ragged.from_padded."
        )
    if isinstance(values, da.Array):
        return from_dask_array(values)
    return Ragged(values, np.arange(len(values) + 1))


def like_given(result: Any, given: Any) -> Any:
    """Undo `with_backend` on a result that has an entry for each frame."""
    return result.values if isinstance(result, Ragged) and not isinstance(given, Ragged) else result


def in_blocks(chunk: Chunk, row_bytes: int, max_bytes: int) -> Iterator[Any]:
    """Yield runs of rows that fit in `max_bytes`, if each row needs `row_bytes`."""
    size = max(max_bytes // row_bytes, 1)
    for start in range(0, len(chunk), size):
        yield chunk if size >= len(chunk) else chunk._rows(range(len(chunk))[start : start + size])
