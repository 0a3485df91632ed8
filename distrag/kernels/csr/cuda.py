"""CSR operations on the GPU."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from distrag.device import Array, Kernel, KernelTemplate, namespace
from distrag.kernels import segments
from distrag.kernels.csr import Matrix, index_type, interleave, library_arrays
from distrag.kernels.gather import Runs, lengths_to_splits, splits_to_ids
from distrag.kernels.segments.cuda import Tiles
from distrag.kernels.spans import WIDEST_LOAD

_MULTIPLY = KernelTemplate(Path(__file__).with_name("multiply.cu"), "multiply")
_MULTIPLY_TRANSPOSED, _BY_COLUMN = (
    KernelTemplate(Path(__file__).with_name("scatter.cu"), name)
    for name in ("multiply_transposed", "by_column")
)
_COUNT_DIGITS, _PLACE_ENTRIES = (
    KernelTemplate(Path(__file__).with_name("transpose.cu"), name)
    for name in ("count_digits", "place_entries")
)

_DIGIT_BITS, _ENTRIES_IN_A_TILE = 8, 4096  # as in transpose.cu
_ENOUGH_CELLS = 1 << 18  # with so many in all partial results, atomic operations seldom collide
_MAX_COPIES = 256

_Arrays = tuple[Array, Array, Array]


def multiply(matrix: Matrix, dense: Array, out: Array) -> None:
    """Write ``matrix @ dense``."""
    pack = _pack_length(dense)
    tiles = Tiles(matrix.splits, len(matrix.values), dense.shape[1] // pack)
    types, scratch = {"T": out.dtype, "Index": matrix.indices.dtype}, tiles.scratch()
    for is_second in (False, True)[: tiles.count]:  # a single tile needs no second launch
        kernel = _MULTIPLY(**types, N=pack, WIDTH=tiles.width, SECOND=is_second)
        tiles.launch(kernel, **_entries(matrix), dense=dense, **scratch, out=out)


def multiply_transposed(matrix: Matrix, dense: Array, accumulator: np.dtype[Any]) -> Array:
    """Return partial results, whose sum along axis 0 is ``matrix.T @ dense``."""
    # Only float32 has an atomic sum of a whole pack.
    pack = _pack_length(dense) if accumulator == np.float32 else 1
    tiles = Tiles(matrix.splits, len(matrix.values), dense.shape[1] // pack)
    types = {"T": dense.dtype, "Acc": accumulator, "Index": matrix.indices.dtype}
    copies = _copies(matrix, (matrix.columns, dense.shape[1]), accumulator.type(0))
    kernel = _MULTIPLY_TRANSPOSED(**types, N=pack, WIDTH=tiles.width)
    tiles.launch(kernel, **_entries(matrix), dense=dense, **copies)
    return copies["out"]


def multiply_sparse(a: Matrix, b: Matrix) -> _Arrays:
    """Return the arrays of ``a @ b``, with sorted rows and no zeros. It must have some terms."""
    runs = Runs.of_lists(b.splits, a.indices.astype(np.int64))
    repeats = Runs(namespace(a.values).arange(len(a.values)), runs.splits, runs.size, step=0)
    values = repeats.gather(a.values) * runs.gather(b.values)
    terms = Matrix(values, runs.gather(b.indices), runs.splits.take(a.splits), b.columns)
    return drop_zeros(Matrix(*sum_duplicates(terms), b.columns))


def by_column(
    operation: str,
    matrix: Matrix,
    groups: Array | None,
    origins: Array | None,
    shape: tuple[int, int],
    start: np.generic,
) -> Array:
    """Return partial results of the shape `shape`, stacked on axis 0 for the caller to merge."""
    types = {"T": matrix.values.dtype, "Acc": start.dtype, "Index": matrix.indices.dtype}
    copies = _copies(matrix, shape, start)
    Tiles(matrix.splits, len(matrix.values), 1).launch(
        _BY_COLUMN(OPERATION=f"Operation::{operation}", **types),
        **_entries(matrix),
        columns=matrix.columns,
        groups=groups,
        origins=origins,
        **copies,
    )
    return copies["out"]


def transpose(matrix: Matrix) -> _Arrays:
    """Return the arrays of the transpose, by a radix sort that carries rows and values along."""
    xp, entries, word = namespace(matrix.values), len(matrix.values), f"u{matrix.values.itemsize}"
    columns, rows, values = matrix.indices, None, matrix.values.view(word)
    types = {"Column": columns.dtype, "Row": index_type(matrix.rows), "Word": values.dtype}
    bits, tiles = max(matrix.columns - 1, 1).bit_length(), -(-entries // _ENTRIES_IN_A_TILE)
    width = math.ceil(bits / math.ceil(bits / _DIGIT_BITS))  # fewer digits make longer runs
    grid, counts = (tiles, 1 << _DIGIT_BITS), xp.empty(tiles << width, np.int64)
    for shift in range(0, bits, width):
        shared = {"columns": columns, "entries": entries, "tiles": tiles}
        shared |= {"shift": shift, "mask": (1 << width) - 1}
        _COUNT_DIGITS(Column=columns.dtype).launch(*grid, **shared, counts=counts)
        shared |= {"rows": rows, "values": values, "starts": lengths_to_splits(counts)}
        columns, rows, values = (xp.empty(entries, dtype) for dtype in types.values())
        _PLACE_ENTRIES(**types).launch(
            *grid,
            **shared,
            splits=matrix.splits,
            row_count=matrix.rows,
            new_columns=columns,
            new_rows=rows,
            new_values=values,
        )
    splits = xp.searchsorted(columns, xp.arange(matrix.columns + 1))
    return values.view(matrix.values.dtype), rows, splits


def sum_duplicates(matrix: Matrix) -> _Arrays:
    """Return new arrays in which each row is sorted, and has each column once."""
    values, indices, splits, _ = matrix
    xp, order = namespace(values), segments.argsort(indices[:, None], splits, descending=False)
    values, indices = values.take(order), indices.take(order[:, 0])
    is_first = xp.ones(len(indices) + 1, bool)
    is_first[1:-1] = indices[1:] != indices[:-1]
    is_first[splits] = True
    firsts = xp.flatnonzero(is_first)
    sums = segments.total(values, firsts)[:, 0].astype(values.dtype)
    return sums, indices.take(firsts[:-1]), xp.searchsorted(firsts, splits)


def drop_zeros(matrix: Matrix) -> _Arrays:
    """Return new arrays without the zeros."""
    xp = namespace(matrix.values)
    kept = xp.flatnonzero(matrix.values)
    return matrix.values.take(kept), matrix.indices.take(kept), xp.searchsorted(kept, matrix.splits)


def spread(matrix: Matrix, firsts: Array, targets: Array) -> _Arrays:
    """Return the arrays of a matrix that has each entry once for each of its column's targets."""
    runs = Runs.of_lists(firsts, matrix.indices.astype(np.int64))
    repeats = Runs(namespace(firsts).arange(len(matrix.values)), runs.splits, runs.size, step=0)
    return repeats.gather(matrix.values), runs.gather(targets), runs.splits.take(matrix.splits)


def add(a: Matrix, b: Matrix) -> _Arrays:
    """Return the arrays of the sum."""
    return sum_duplicates(interleave([a, b]))


def add_to(out: Array, matrix: Matrix) -> None:
    """Add each entry to its cell of the dense array `out`."""
    cells = splits_to_ids(matrix.splits, len(matrix.values)) * matrix.columns + matrix.indices
    out.reshape(-1)[cells] += matrix.values


def in_library(matrix: Matrix) -> Any:
    """Return CuPy's ``csr_array``."""
    import cupyx.scipy.sparse

    return cupyx.scipy.sparse.csr_array(library_arrays(matrix), shape=(matrix.rows, matrix.columns))


def instances() -> Iterator[Kernel]:
    """Yield kernels that between them take every branch of the source."""
    f4, f8, i4, i8, u1, u8 = map(np.dtype, ("f4", "f8", "i4", "i8", "u1", "u8"))
    for dtype, index, pack, width in (f4, i4, 1, 1), (f4, i4, 4, 16), (f8, i8, 2, 32):
        for is_second in (False, True):
            yield _MULTIPLY(T=dtype, Index=index, N=pack, WIDTH=width, SECOND=is_second)
    for dtype, wide, pack, width in (f4, f8, 1, 1), (f4, f4, 4, 16), (f4, f4, 2, 4), (i8, i8, 1, 2):
        yield _MULTIPLY_TRANSPOSED(T=dtype, Acc=wide, Index=i4, N=pack, WIDTH=width)
    for operation, dtype, wide in [
        ("Sum", f4, f8),
        ("Sum", u8, u8),
        ("Count", u1, i8),
        ("Deviations", i4, f8),
        ("Max", f4, f8),
        ("Min", i4, i8),
    ]:
        yield _BY_COLUMN(OPERATION=f"Operation::{operation}", T=dtype, Acc=wide, Index=i4)
    for index, word in (i4, u1), (i8, u8):
        yield from (_COUNT_DIGITS(Column=index), _PLACE_ENTRIES(Column=index, Row=index, Word=word))


def _entries(matrix: Matrix) -> dict[str, Array]:
    return {"values": matrix.values, "indices": matrix.indices}


def _pack_length(dense: Array) -> int:
    """Return how many channels a lane can take in one load."""
    size = math.gcd(WIDEST_LOAD, dense.data.ptr, dense.shape[1] * dense.itemsize)
    return size // int(dense.itemsize)


def _copies(matrix: Matrix, shape: tuple[int, int], start: np.generic) -> dict[str, Any]:
    """Allocate partial results that are filled with `start`, as arguments for scatter.cu."""
    cells = math.prod(shape)
    copies = min(max(_ENOUGH_CELLS // cells, 1), _MAX_COPIES)
    out = namespace(matrix.values).full((copies, *shape), start, start.dtype)
    return {"copies": copies, "cells": cells, "out": out}
