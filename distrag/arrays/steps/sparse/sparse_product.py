"""The product of two sparse matrices, which may be far larger than both."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from distrag.arrays.core.csr_chunk import SparseChunk, assemble_sparse
from distrag.arrays.steps import State
from distrag.device import memory_bytes
from distrag.kernels import csr
from distrag.kernels.csr.sparse_product import Factor, SparseProduct

SAMPLED_ROWS = 64

_COPIES = 3  # A product is held twice while its pieces are joined, beside all else.


def matmul(chunk: SparseChunk, right: Factor, *, tasks: int = 1) -> Any:
    """Return ``chunk @ right`` without column attributes. So many `tasks` share the memory."""
    product, memory = _product(chunk, right), memory_bytes(chunk.device) // tasks
    entry_bytes = product.dtype.itemsize + csr.index_type(right.shape[1]).itemsize
    shape, runs, size = (len(chunk), right.shape[1]), [], 0
    if not fits(product.most_entries * entry_bytes, memory):
        require_product_room(shape, product.estimate_entries(SAMPLED_ROWS) * entry_bytes, memory)
    for run in product.runs():
        runs.append(run)
        size += len(run.values) * entry_bytes
        require_product_room(shape, size, memory)  # The estimate may have been too low.
    return assemble_sparse(csr.stacked(runs), chunk._row_attrs)


@dataclass(frozen=True)
class ProductEntries:
    """The `Fold` that estimates the entries of a product, from `samples` rows of each chunk."""

    samples: int

    __name__ = "estimate"

    def start(self, chunk: SparseChunk, right: Factor) -> State:
        """Return the estimate for ``chunk @ right``."""
        return (np.array([_product(chunk, right).estimate_entries(self.samples)]),)

    def merge(self, *states: State) -> State:
        """Add up the estimates."""
        return (sum(count for (count,) in states),)


def fits(size: float, memory: int) -> bool:
    """Tell whether a product of `size` bytes can be made in `memory` bytes."""
    return size * _COPIES <= memory


def require_product_room(shape: tuple[int, int], size: int, memory: int) -> None:
    """Raise a MemoryError unless a product of `size` bytes `fits`."""
    if not fits(size, memory):
        raise MemoryError(
            f"A sparse product of the shape {shape} would take about {size / 2**30:,.2f} GiB or "
            f"more, and there is room for {memory / _COPIES / 2**30:,.2f} GiB. For each row's "
            "nearest rows, use distrag.knn. Otherwise make the left side a collection with more "
            "partitions, and call topk or to_zarr on the product."
        )


def _product(chunk: SparseChunk, right: Factor) -> SparseProduct:
    if right.shape[0] != chunk.shape[1]:  # A lazy operand's rows may be known only now.
        raise ValueError(
            f"Expected an inner size of {chunk.shape[1]}, the left matrix's columns, got "
            f"{right.shape[0]}."
        )
    return SparseProduct(chunk._matrix, right.to(chunk.device))
