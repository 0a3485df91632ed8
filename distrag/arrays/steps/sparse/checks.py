"""Holding a dense operand to a sparse chunk. A lazy one's shape may not have been known before."""

from __future__ import annotations

from distrag.arrays.core.chunk import Chunk
from distrag.arrays.core.csr_chunk import SparseChunk
from distrag.arrays.steps.checks import on_device_of, require_same_lists
from distrag.device import Array

PER_ROW_HINT = "A vector is per column; give one value per row the shape (rows, 1)."


def broadcastable(chunk: SparseChunk, dense: Chunk | Array) -> Array:
    """Return an operand's values on the chunk's device, if they broadcast to it."""
    if isinstance(dense, Chunk):
        require_same_lists(chunk, dense, 0)
        dense = dense.values
    if dense.ndim and dense.shape[-1] not in (1, chunk.shape[1]):
        raise ValueError(
            f"Expected an operand that broadcasts to {chunk.shape[1]} columns, got one with "
            f"{dense.shape[-1]}. {PER_ROW_HINT}"
        )
    return on_device_of(chunk, dense)
