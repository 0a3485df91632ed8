"""Changing, dropping and moving a sparse chunk's entries, within their rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from distrag.arrays.core.chunk import Chunk
from distrag.arrays.core.csr_chunk import SparseChunk, assemble_sparse
from distrag.arrays.steps.checks import on_device_of, require_device, require_same_lists
from distrag.arrays.steps.sparse.checks import broadcastable
from distrag.device import Array, namespace, to_host
from distrag.kernels import broadcast, csr, segments
from distrag.kernels.gather import lengths_to_splits

NORMS = ("l1", "l2", "max")

_MOST_COLUMNS_IN_A_TABLE = 1 << 24
_LEAST_SAFE_NORM = 1e-120


def scale(chunk: SparseChunk, dense: Chunk | Array, *, ufunc: np.ufunc) -> Any:
    """Combine each entry with its cell of an operand that broadcasts to the matrix."""
    values, indices, splits, _ = chunk._matrix
    cells = broadcastable(chunk, dense)
    if not isinstance(dense, Chunk):
        cells = cells.reshape(1) if cells.size == 1 else cells.reshape(-1).take(indices)
    elif cells.shape[1] == 1:
        cells = broadcast.PerRow(cells[:, 0], splits)
    else:
        cells = cells[chunk.ragged_shape.row_ids(), indices]
    if np.result_type(values.dtype, dense.dtype) == np.float16:
        values = values.astype(np.float32)
    return chunk._like(*broadcast.apply(ufunc, [values, cells], len(values)))


def normalize(chunk: SparseChunk, *, norm: str, total: float) -> Any:
    """Scale each row to a norm, in float64."""
    frames = chunk.values.astype(np.result_type(chunk.dtype, np.float32), copy=False)[:, None]
    xp, splits = namespace(frames), chunk.ragged_shape.row_splits()
    norms = _norms(frames, splits, norm)
    if norm == "l2" and chunk.dtype == np.float64 and _may_be_spoiled(norms, splits):
        exponents = broadcast.PerRow(-xp.frexp(_norms(frames, splits, "max"))[1], splits)
        (frames,) = broadcast.apply(np.ldexp, [frames, exponents], len(frames))
        norms = _norms(frames, splits, norm)
    factors = total / xp.where(norms == 0, 1, norms)
    return chunk._like(broadcast.rescale(frames, splits, xp.zeros_like(factors), factors)[:, 0])


def _norms(frames: Array, splits: Array, norm: str) -> Array:
    if norm == "l1":
        return segments.total(abs(frames), splits)
    if norm == "l2":
        return namespace(frames).sqrt(segments.total_of_squares(frames, splits))
    return segments.extreme(abs(frames), splits, largest=True).astype(np.float64)


def _may_be_spoiled(norms: Array, splits: Array) -> bool:
    """Tell whether the squares of some row's values may have overflowed or underflowed."""
    is_extreme = (norms[:, 0] < _LEAST_SAFE_NORM) | (norms[:, 0] == np.inf)
    return bool((is_extreme & (splits[1:] > splits[:-1])).any())


def eliminate_zeros(chunk: SparseChunk) -> Any:
    """Drop the entries that are zero."""
    return chunk._with_entries(csr.drop_zeros(chunk._matrix))


def add(chunk: SparseChunk, other: SparseChunk) -> Any:
    """Add two matrices of one shape and type, and drop the zeros."""
    require_same_lists(chunk, other, 0)
    require_device(chunk, other.device)
    chunk._col_attrs.require_agreement(other._col_attrs, here="one matrix", there="the other")
    return eliminate_zeros(chunk._with_entries(csr.add(chunk._matrix, other._matrix)))


def pick_columns(chunk: SparseChunk, wanted: Array) -> Any:
    """Make a matrix of columns that exist. They may repeat, and come in any order."""
    matrix, wanted = chunk._matrix, to_host(wanted)
    xp, targets = namespace(matrix.values), np.argsort(wanted, kind="stable")
    if matrix.columns <= _MOST_COLUMNS_IN_A_TABLE:
        counts = np.bincount(wanted, minlength=matrix.columns)
    else:  # the wanted columns are numbered first, and all others get the next number
        distinct, counts = np.unique(np.append(wanted, matrix.columns), return_counts=True)
        distinct, counts[-1] = on_device_of(chunk, distinct), 0
        numbers = xp.searchsorted(distinct, matrix.indices)
        numbers[distinct.take(numbers) != matrix.indices] = len(distinct) - 1
        matrix = matrix._replace(indices=numbers)
    tables = on_device_of(chunk, lengths_to_splits(counts)), on_device_of(chunk, targets)
    matrix = csr.spread(matrix, *tables, len(wanted))
    matrix = csr.canonical(matrix) if np.any(wanted[1:] < wanted[:-1]) else matrix
    return assemble_sparse(matrix, chunk._row_attrs, chunk._col_attrs.picked(wanted))
