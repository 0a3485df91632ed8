"""Distances between sparse vectors on the GPU."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distrag.device import Array, Kernel, KernelTemplate, as_struct, multiprocessors
from distrag.kernels.csr import Matrix
from distrag.kernels.spans import WARP, launch_warps
from distrag.kernels.sparse_vectors import Form, Index, SparseVectors
from distrag.kernels.top_k import Lists

_COMPARE, _ROW_PAIRS, _SQUARED_LENGTHS = (
    KernelTemplate(Path(__file__).with_name("distances.cu"), name)
    for name in ("compare", "row_pairs", "squared_lengths")
)

_ITEMS_PER_MULTIPROCESSOR = 64


class Side(NamedTuple):
    """Rows as the struct of this name has them."""

    rows: SparseVectors

    def as_struct(self) -> NDArray[Any]:
        """Return the bytes of the C++ struct."""
        return as_struct(*self.rows.matrix[:3], self.rows.squares)


def piece_count(queries: int, slabs: int) -> int:
    """Return the number of pieces of the corpus that keeps the whole GPU busy."""
    return min(-(-_ITEMS_PER_MULTIPROCESSOR * multiprocessors() // queries), slabs)


def compare(
    x: SparseVectors, y: SparseVectors, index: Index, form: Form, out: Array, lists: Lists
) -> None:
    """Write all distances to `out` or, if that is empty, offer them to `lists`."""
    launch_warps(
        _COMPARE(T=out.dtype, NEAREST=not out.size),
        len(x) * lists.pieces,
        x=Side(x),
        queries=len(x),
        y=Side(y),
        rows=len(y),
        terms=index.terms,
        posting_values=index.postings.values,
        posting_rows=index.postings.indices,
        posting_splits=index.postings.splits,
        term_count=index.term_count,
        slabs=index.slabs,
        form=form,
        out=out,
        lists=lists,
    )


def row_pairs(x: SparseVectors, y: SparseVectors, form: Form, out: Array) -> None:
    """Fill `out[i]` for row i of `x` and of `y`."""
    kernel, warps = _ROW_PAIRS(T=out.dtype), -(-len(x) // WARP)
    launch_warps(kernel, warps, x=Side(x), y=Side(y), rows=len(x), form=form, out=out)


def squared_lengths(matrix: Matrix, out: Array) -> None:
    """Write each row's sum of squares."""
    kernel, warps = _SQUARED_LENGTHS(T=out.dtype), -(-len(out) // WARP)
    launch_warps(kernel, warps, values=matrix.values, splits=matrix.splits, rows=len(out), out=out)


def instances() -> Iterator[Kernel]:
    """Yield kernels that together cover every branch of the CUDA source, for compile checks."""
    f4, f8 = map(np.dtype, ("f4", "f8"))
    yield from (_COMPARE(T=f4, NEAREST=True), _COMPARE(T=f8, NEAREST=False))
    yield from (_ROW_PAIRS(T=f4), _SQUARED_LENGTHS(T=f8))
