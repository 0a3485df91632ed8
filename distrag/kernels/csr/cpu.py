"""CSR operations on the CPU."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.device import core_count, on_all_cores
from distrag.kernels import jit
from distrag.kernels.csr import Matrix, library_arrays
from distrag.kernels.host import read_only, row_shares, share_rows

_Array = NDArray[Any]
_Arrays = tuple[_Array, _Array, _Array]  # values, indices and splits

_kernel = jit.kernel(fastmath={"contract"})

_OPERATIONS = ("Sum", "Count", "Deviations", "Max", "Min")
_SUM, _COUNT, _DEVIATIONS, _MAX, _MIN = range(len(_OPERATIONS))
_MIN_ENTRIES_PER_CELL = 8  # with fewer, another partial result costs more than it saves
_LONGEST_RANKED_ROW = 256  # up to here, comparing all pairs in SIMD beats sorting


def multiply(matrix: Matrix, dense: _Array, out: _Array) -> None:
    """Write ``matrix @ dense``."""
    arrays, dense = _arrays(matrix), read_only(dense)
    share_rows(lambda *rows: _multiply(arrays, dense, out, *rows), matrix.splits, dense.shape[1])


def multiply_transposed(matrix: Matrix, dense: _Array, accumulator: np.dtype[Any]) -> _Array:
    """Return partial results, whose sum along axis 0 is ``matrix.T @ dense``."""
    kernel = functools.partial(_multiply_transposed, _arrays(matrix), read_only(dense))
    shape = matrix.columns, dense.shape[1]
    return _in_copies(kernel, matrix.splits, shape, accumulator.type(0), dense.shape[1])


def multiply_sparse(a: Matrix, b: Matrix) -> _Arrays:
    """Return the arrays of ``a @ b``, with sorted rows and no zeros."""
    product = in_library(a) @ in_library(b)
    product.sort_indices()
    return product.data, product.indices, product.indptr


def by_column(
    operation: str,
    matrix: Matrix,
    groups: _Array | None,
    origins: _Array | None,
    shape: tuple[int, int],
    start: np.generic,
) -> _Array:
    """Return partial results of the shape `shape`, stacked on axis 0 for the caller to merge."""
    groups = read_only(np.empty(0, np.int64) if groups is None else groups)
    origins = read_only(np.empty((shape[0], 0)) if origins is None else origins)
    arguments = _arrays(matrix), _OPERATIONS.index(operation), groups, origins
    return _in_copies(functools.partial(_by_column, *arguments), matrix.splits, shape, start, 1)


def transpose(matrix: Matrix) -> _Arrays:
    """Return the arrays of the transpose."""
    csc = in_library(matrix).tocsc()
    return csc.data, csc.indices, csc.indptr


def sum_duplicates(matrix: Matrix) -> _Arrays:
    """Return the arrays of a copy in which each row is sorted, and has each column once."""
    arrays, is_done = _arrays(matrix), np.empty(matrix.rows, bool)
    values, indices = np.empty_like(matrix.values), np.empty_like(matrix.indices)
    share_rows(lambda *rows: _rank(arrays, values, indices, is_done, *rows), matrix.splits, 4)
    if is_done.all():
        return values, indices, matrix.splits
    copy = in_library(matrix._replace(values=values, indices=indices))
    copy.sum_duplicates()
    return copy.data, copy.indices, copy.indptr


def drop_zeros(matrix: Matrix) -> _Arrays:
    """Return new arrays without the zeros."""
    copy = in_library(matrix).copy()
    copy.eliminate_zeros()
    return copy.data, copy.indices, copy.indptr


def spread(matrix: Matrix, firsts: _Array, targets: _Array) -> _Arrays:
    """Return the arrays of a matrix that has each entry once for each of its column's targets."""
    # The narrowest type is the likeliest to stay in the L1 cache.
    copies = np.diff(firsts).astype(np.min_scalar_type(np.diff(firsts).max()))
    arrays, splits = _arrays(matrix), np.zeros(matrix.rows + 1, np.int64)
    share_rows(lambda *rows: _count_spread(arrays, copies, splits[1:], *rows), matrix.splits, 1)
    np.cumsum(splits, out=splits)
    out = np.empty(splits[-1], matrix.values.dtype), np.empty(splits[-1], targets.dtype), splits
    share_rows(
        lambda *rows: _spread(arrays, (copies, firsts, targets), out, *rows), matrix.splits, 1
    )
    return out


def add(a: Matrix, b: Matrix) -> _Arrays:
    """Return the arrays of the sum."""
    total = in_library(a) + in_library(b)
    return total.data, total.indices, total.indptr


def add_to(out: _Array, matrix: Matrix) -> None:
    """Add each entry to its cell of the dense array `out`."""
    arrays = _arrays(matrix)
    share_rows(lambda *rows: _add_to(arrays, out, *rows), matrix.splits, 16)


def in_library(matrix: Matrix) -> Any:
    """Return SciPy's ``csr_array``."""
    import scipy.sparse

    return scipy.sparse.csr_array(library_arrays(matrix), shape=(matrix.rows, matrix.columns))


def _arrays(matrix: Matrix) -> _Arrays:
    return read_only(matrix.values), read_only(matrix.indices), read_only(matrix.splits)


def _in_copies(
    kernel: Callable[..., None], splits: _Array, shape: tuple[int, int], start: Any, width: int
) -> _Array:
    """Call ``kernel(out, first, end)`` with a separate `out` on each core, and return them all."""
    worthwhile = int(splits[-1]) * width // (_MIN_ENTRIES_PER_CELL * shape[0] * shape[1])
    shares = row_shares(splits, width, min(core_count(), worthwhile))
    copies = np.zeros((len(shares), *shape), start.dtype)
    if start:
        copies.fill(start)
    on_all_cores(lambda job: kernel(copies[job], *shares[job]), range(len(shares)))
    return copies


@jit.helper
def _entries(splits: _Array, row: int) -> Any:
    """Return the positions of a row's entries. Unsigned, they skip Numba's test for negatives."""
    return range(np.uintp(splits[row]), np.uintp(splits[row + 1]))


@_kernel
def _multiply(matrix: _Arrays, dense: _Array, out: _Array, first: int, end: int) -> None:
    values, indices, splits = matrix
    width, flat = dense.shape[1], dense.flat
    for row in range(first, end):
        if width == 1:
            total = out.dtype.type(0)
            for at in _entries(splits, row):
                total += values[at] * flat[np.uintp(indices[at])]
            out[row, 0] = total
            continue
        out[row] = 0
        for at in _entries(splits, row):
            value, column = values[at], np.uintp(indices[at])
            for channel in range(width):
                out[row, channel] += value * dense[column, channel]


@_kernel
def _multiply_transposed(matrix: _Arrays, dense: _Array, out: _Array, first: int, end: int) -> None:
    values, indices, splits = matrix
    width = out.shape[1]
    for row in range(first, end):
        if width == 1:
            factor = dense[row, 0]
            for at in _entries(splits, row):
                out[np.uintp(indices[at]), 0] += values[at] * factor
            continue
        for at in _entries(splits, row):
            value, column = values[at], np.uintp(indices[at])
            for channel in range(width):
                out[column, channel] += value * dense[row, channel]


@_kernel
def _by_column(
    matrix: _Arrays,
    operation: int,
    groups: _Array,
    origins: _Array,
    out: _Array,
    first: int,
    end: int,
) -> None:
    values, indices, splits = matrix
    for row in range(first, end):
        group = np.uintp(groups[row] if len(groups) else 0)
        if operation == _SUM:
            for at in _entries(splits, row):
                out[group, np.uintp(indices[at])] += out.dtype.type(values[at])
        elif operation == _COUNT:
            for at in _entries(splits, row):
                out[group, np.uintp(indices[at])] += out.dtype.type(1)
        elif operation == _DEVIATIONS:
            for at in _entries(splits, row):
                column = np.uintp(indices[at])
                deviation = values[at] - origins[group, column]
                out[group, column] += deviation * deviation
        else:
            for at in _entries(splits, row):
                value, best = out.dtype.type(values[at]), out[group, np.uintp(indices[at])]
                if best == best and not (value <= best if operation == _MAX else value >= best):
                    out[group, np.uintp(indices[at])] = value


@_kernel
def _count_spread(matrix: _Arrays, copies: _Array, counts: _Array, first: int, end: int) -> None:
    _, indices, splits = matrix
    for row in range(first, end):
        count = np.int64(0)
        for at in _entries(splits, row):
            count += np.int64(copies[np.uintp(indices[at])])
        counts[row] = count


@_kernel
def _spread(matrix: _Arrays, mapping: Any, out: _Arrays, first: int, end: int) -> None:
    values, indices, splits = matrix
    copies, firsts, targets = mapping
    new_values, new_indices, new_splits = out
    place = np.uintp(new_splits[first])
    for at in range(np.uintp(splits[first]), np.uintp(splits[end])):
        column = np.uintp(indices[at])
        if copies[column]:
            target = np.uintp(firsts[column])
            new_values[place], new_indices[place] = values[at], targets[target]
            for copy in range(np.uintp(1), np.uintp(copies[column])):
                new_values[place + copy] = values[at]
                new_indices[place + copy] = targets[target + copy]
            place += np.uintp(copies[column])


@_kernel
def _add_to(matrix: _Arrays, out: _Array, first: int, end: int) -> None:
    values, indices, splits = matrix
    for row in range(first, end):
        for at in _entries(splits, row):
            out[row, np.uintp(indices[at])] += values[at]


@_kernel
def _rank(
    matrix: _Arrays, out_values: _Array, out_indices: _Array, is_done: _Array, first: int, end: int
) -> None:
    """Sort each row, by counting for each entry how many have a smaller column.

    A row that is long or repeats a column is copied unsorted, and gets False in `is_done`.
    """
    values, indices, splits = matrix
    for row in range(first, end):
        length, total = splits[row + 1] - splits[row], 0
        if length <= _LONGEST_RANKED_ROW:
            for at in _entries(splits, row):
                column, rank = indices[at], np.int32(0)
                for other in _entries(splits, row):
                    rank = np.int32(rank + (indices[other] < column))
                place = np.uintp(splits[row] + rank)
                out_values[place], out_indices[place] = values[at], column
                total += int(rank)
        is_done[row] = total == length * (length - 1) // 2  # a tie lowers the sum of the ranks
        if not is_done[row]:
            for at in _entries(splits, row):
                out_values[at], out_indices[at] = values[at], indices[at]
