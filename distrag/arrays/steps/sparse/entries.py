"""Steps that change, drop or move a sparse chunk's stored values, and give a sparse result."""

from __future__ import annotations

from typing import Any

import numpy as np

from distrag.arrays.core.chunk import Chunk
from distrag.arrays.core.csr_chunk import SparseChunk, assemble_sparse
from distrag.arrays.steps.checks import on_device_of, require_device, require_same_lists
from distrag.arrays.steps.ordering import is_in_top
from distrag.arrays.steps.statistics import per_segment
from distrag.device import Array, namespace, to_host
from distrag.kernels import broadcast, csr, segments
from distrag.kernels.gather import lengths_to_splits

NORMS = ("l1", "l2", "max")
PER_ROW_HINT = "A vector has a value for each column. For each row, use the shape (rows, 1)."

_MAX_TABLE_COLUMNS = 1 << 24  # up to this width, pick_columns uses a table entry for every column
_MIN_SAFE_NORM = 1e-120  # below it, the squares of the values may have underflowed


def broadcastable(chunk: SparseChunk, dense: Chunk | Array) -> Array:
    """Return the values of `dense` on the chunk's device. Raise unless they broadcast to it.

    `dense` is a chunk with the same rows, or an array that applies to every row. The methods check
    shapes too, but the shape of a lazy operand may be known only now.
    """
    if isinstance(dense, Chunk):
        require_same_lists(chunk, dense, 0)
        dense = dense.values
    if dense.ndim and dense.shape[-1] not in (1, chunk.shape[1]):
        raise ValueError(
            f"Expected an operand that broadcasts to {chunk.shape[1]} columns, got one with "
            f"{dense.shape[-1]}. {PER_ROW_HINT}"
        )
    return on_device_of(chunk, dense)


def scale(chunk: SparseChunk, dense: Chunk | Array, *, ufunc: np.ufunc) -> Any:
    """Replace each stored value by ``ufunc(value, cell)``, with the matching cell of `dense`.

    `dense` broadcasts to the matrix. Cells that are not stored stay zero, so the ufunc should be a
    multiplication or a division.
    """
    values, indices, splits, _ = chunk._matrix
    cells = broadcastable(chunk, dense)
    if not isinstance(dense, Chunk):
        cells = cells.reshape(1) if cells.size == 1 else cells.reshape(-1).take(indices)
    elif cells.shape[1] == 1:
        cells = broadcast.PerRow(cells[:, 0], splits)
    else:
        cells = cells[chunk.ragged_shape.row_ids(), indices]
    if np.result_type(values.dtype, dense.dtype) == np.float16:  # which a CSR cannot hold
        values = values.astype(np.float32)
    return chunk._like(*broadcast.apply(ufunc, [values, cells], len(values)))


def normalize(chunk: SparseChunk, *, norm: str, total: float) -> Any:
    """Scale each row so that its norm, computed in float64, is `total`. Rows of zeros stay."""
    frames = chunk.values.astype(np.result_type(chunk.dtype, np.float32), copy=False)[:, None]
    xp, splits = namespace(frames), chunk.ragged_shape.row_splits()
    norms = _norms(frames, splits, norm)
    if norm == "l2" and chunk.dtype == np.float64 and _may_be_out_of_range(norms, splits):
        # Scale each row by a power of two, which is exact, so that its largest value is near 1.
        _, exponents = xp.frexp(_norms(frames, splits, "max"))
        frames = per_segment(np.ldexp, frames, -exponents, splits)
        norms = _norms(frames, splits, norm)
    factors = total / xp.where(norms == 0, 1, norms)
    return chunk._like(broadcast.rescale(frames, splits, xp.zeros_like(factors), factors)[:, 0])


def _norms(frames: Array, splits: Array, norm: str) -> Array:
    """Return the norm of each row, as float64 in the shape (rows, 1)."""
    if norm == "l1":
        return segments.total(abs(frames), splits)
    if norm == "l2":
        return namespace(frames).sqrt(segments.total_of_squares(frames, splits))
    return segments.extreme(abs(frames), splits, largest=True).astype(np.float64)


def _may_be_out_of_range(norms: Array, splits: Array) -> bool:
    """Return whether the squares of some row's values may have overflowed or underflowed."""
    is_extreme = (norms[:, 0] < _MIN_SAFE_NORM) | (norms[:, 0] == np.inf)
    return bool((is_extreme & (splits[1:] > splits[:-1])).any())


def eliminate_zeros(chunk: SparseChunk) -> Any:
    """Drop the stored values that are zero."""
    return chunk._with_entries(csr.drop_zeros(chunk._matrix))


def topk(chunk: SparseChunk, *, k: int, largest: bool) -> Any:
    """Keep the `k` largest or smallest stored values of each row."""
    matrix, xp, runs = chunk._matrix, namespace(chunk.values), []
    if not len(matrix.values):
        return chunk._with_entries(matrix)
    for values, indices, splits, columns in csr.in_runs(matrix, matrix.splits):
        kept = xp.flatnonzero(is_in_top(values, splits, k, largest=largest))
        new_splits = xp.searchsorted(kept, splits)
        runs.append(csr.Matrix(values.take(kept), indices.take(kept), new_splits, columns))
    return chunk._with_entries(csr.stacked(runs))


def add(chunk: SparseChunk, other: SparseChunk) -> Any:
    """Return the sum of two matrices of one shape and dtype, with no stored zeros."""
    require_same_lists(chunk, other, 0)
    require_device(chunk, other.device)
    chunk._col_attrs.require_agreement(other._col_attrs, here="one matrix", there="the other")
    return eliminate_zeros(chunk._with_entries(csr.add(chunk._matrix, other._matrix)))


def pick_columns(chunk: SparseChunk, wanted: Array) -> Any:
    """Return ``chunk[:, wanted]``. The columns must exist, and may repeat or be in any order."""
    matrix, wanted = chunk._matrix, to_host(wanted)
    xp, targets = namespace(matrix.values), np.argsort(wanted, kind="stable")
    if matrix.columns <= _MAX_TABLE_COLUMNS:
        counts = np.bincount(wanted, minlength=matrix.columns)
    else:  # renumber the wanted columns from 0, and give all others one further number
        distinct, counts = np.unique(np.append(wanted, matrix.columns), return_counts=True)
        distinct, counts[-1] = on_device_of(chunk, distinct), 0
        numbers = xp.searchsorted(distinct, matrix.indices)
        numbers[distinct.take(numbers) != matrix.indices] = len(distinct) - 1
        matrix = matrix._replace(indices=numbers)
    # Old column c goes to counts[c] new columns, which are consecutive entries of targets.
    tables = on_device_of(chunk, lengths_to_splits(counts)), on_device_of(chunk, targets)
    matrix = csr.spread(matrix, *tables, len(wanted))
    matrix = csr.canonical(matrix) if np.any(wanted[1:] < wanted[:-1]) else matrix
    return assemble_sparse(matrix, chunk._row_attrs, chunk._col_attrs.picked(wanted))
