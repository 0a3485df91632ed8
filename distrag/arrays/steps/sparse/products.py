"""Operations on a sparse chunk that give dense results: conversion, sums and matrix products."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from distrag.arrays.core.chunk import Chunk
from distrag.arrays.core.csr_chunk import SparseChunk
from distrag.arrays.steps import State
from distrag.arrays.steps.checks import on_device_of, require_room, require_same_lists
from distrag.arrays.steps.sparse.entries import broadcastable
from distrag.device import Array, namespace
from distrag.kernels import csr


def toarray(chunk: SparseChunk, *, dtype: np.dtype[Any]) -> Any:
    """Return the rows as a dense chunk of `dtype`."""
    out = _dense_like(chunk, dtype, namespace(chunk.values).zeros)
    csr.add_to(out, chunk._matrix)
    return chunk._like(out.astype(dtype, copy=False), [])


def add(chunk: SparseChunk, dense: Chunk | Array, *, negate: int | None) -> Any:
    """Return the dense sum of the matrix and an operand that broadcasts to it.

    ``negate=0`` gives ``dense - chunk``, and ``negate=1`` gives ``chunk - dense``.
    """
    xp, matrix, dense = namespace(chunk.values), chunk._matrix, broadcastable(chunk, dense)
    out = _dense_like(chunk, dtype := np.result_type(chunk.dtype, dense.dtype), xp.empty)
    out[...] = dense
    if negate == 0:
        matrix = matrix._replace(values=-matrix.values.astype(out.dtype))
    csr.add_to(xp.negative(out, out=out) if negate == 1 else out, matrix)
    return chunk._like(out.astype(dtype, copy=False), [])


def matmul(chunk: SparseChunk, dense: Array) -> Any:
    """Return ``chunk @ dense`` as a dense chunk. `dense` is a vector or a matrix."""
    if len(dense) != chunk.shape[1]:
        raise ValueError(
            f"Expected an inner size of {chunk.shape[1]}, the matrix's columns, got {len(dense)}."
        )
    shape = (len(chunk), *dense.shape[1:])
    require_room(shape, np.result_type(chunk.dtype, dense.dtype), chunk.device)
    out = csr.product(chunk._matrix, _as_matrix(on_device_of(chunk, dense)))
    return chunk._like(out.reshape(shape), [])


@dataclass(frozen=True)
class TransposedProduct:
    """The `Fold` that computes ``matrix.T @ dense`` without transposing the matrix.

    `dense` is a vector or a matrix with the same rows. The product is the sum of the products of
    the chunks, so the state is a partial sum.
    """

    __name__ = "rmatmul"

    def start(self, chunk: SparseChunk, dense: Chunk) -> State:
        """Return ``chunk.T @ dense``, with a leading axis of size 1."""
        require_same_lists(chunk, dense, 0)
        shape = (chunk.shape[1], *dense.values.shape[1:])
        require_room(shape, np.result_type(chunk.dtype, dense.dtype), chunk.device)
        out = csr.transposed_product(chunk._matrix, _as_matrix(on_device_of(chunk, dense.values)))
        return (out.reshape(1, *shape),)

    def merge(self, *states: State) -> State:
        """Add up the partial sums, on the host."""
        return (functools.reduce(np.add, (term for (term,) in states)),)

    def finish(self, state: State, transpose: bool) -> Array:
        """Return the product, transposed if `transpose` is true."""
        return state[0][0].T if transpose else state[0][0]


def _dense_like(chunk: SparseChunk, dtype: np.dtype[Any], make: Any) -> Array:
    """Allocate an array of the chunk's shape with `make`. It is float32 if `dtype` is float16."""
    dtype = np.dtype(np.float32) if dtype == np.float16 else dtype  # Numba has no float16
    require_room(chunk.shape, dtype, chunk.device)
    return make(chunk.shape, dtype)


def _as_matrix(dense: Array) -> Array:
    """Return a vector as a matrix with one column, and a matrix unchanged."""
    return dense.reshape(len(dense), math.prod(dense.shape[1:]))
