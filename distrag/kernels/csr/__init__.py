"""Operations on a CSR matrix's three arrays."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from distrag.device import Array, device_of, namespace, to_host, using_device_of, working_bytes
from distrag.kernels import segments, twin_for
from distrag.kernels.gather import Runs, lengths_to_splits

_FLOAT64, _INT64 = np.dtype(np.float64), np.dtype(np.int64)
_BYTES_TO_SORT_AN_ITEM = 16  # a key and a position


class Matrix(NamedTuple):
    """A CSR matrix as contiguous arrays on one device: SciPy's data, indices and indptr.

    The kernels do not check that the indices are below `columns`. A matrix is *canonical* if the
    indices in each row rise strictly.
    """

    values: Array
    indices: Array
    """Of the type that `index_type` gives."""
    splits: Array
    columns: int

    @property
    def rows(self) -> int:
        """The number of rows."""
        return len(self.splits) - 1


def index_type(columns: int) -> np.dtype[Any]:
    """Return the type of the indices in a matrix of this width."""
    return np.dtype(np.int32) if columns < 2**31 else _INT64


def from_dense(dense: Array, is_kept: Array) -> Matrix:
    """Return a matrix of those cells of a 2-D array for which `is_kept` is true."""
    xp, (rows, columns) = namespace(dense), dense.shape
    with using_device_of(dense):
        cells = xp.flatnonzero(is_kept)
        splits = xp.searchsorted(cells, xp.arange(rows + 1) * columns)
        return _typed((dense.take(cells), cells % max(columns, 1), splits), columns)


def product(matrix: Matrix, dense: Array) -> Array:
    """Return ``matrix @ dense`` for a 2-D array, in the type that NumPy gives it."""
    result, work = _product_types(matrix.values.dtype, dense.dtype)
    xp, shape = namespace(dense), (matrix.rows, dense.shape[1])
    with twin_for(dense, __name__) as twin:
        if not (len(matrix.values) and dense.size):
            return xp.zeros(shape, result)
        out = xp.empty(shape, work)
        twin.multiply(_converted(matrix, work), xp.ascontiguousarray(dense, work), out)
        return out.astype(result, copy=False)


def transposed_product(matrix: Matrix, dense: Array) -> Array:
    """Return ``matrix.T @ dense`` for a 2-D array, without making the transpose."""
    result, work = _product_types(matrix.values.dtype, dense.dtype)
    xp, shape = namespace(dense), (matrix.columns, dense.shape[1])
    with twin_for(dense, __name__) as twin:
        if not (len(matrix.values) and dense.size):
            return xp.zeros(shape, result)
        # For a vector, wider sums take no longer.
        accumulator = segments.accumulator_for(work) if shape[1] == 1 else work
        operands = _converted(matrix, work), xp.ascontiguousarray(dense, work)
        return _merged("Sum", twin.multiply_transposed(*operands, accumulator), result)


def by_column(
    operation: str, matrix: Matrix, groups: Array | None, count: int, origins: Array | None = None
) -> Array:
    """Reduce the entries in each column of each of `count` groups of rows, in 64 bits.

    The result has the shape (count, columns). `groups` gives each row's group, or is None if there
    is only one. The operation is ``"Sum"``, ``"Count"``, ``"Max"``, ``"Min"``, or ``"Deviations"``,
    which sums the squared differences from `origins`, an array of the result's shape.
    """
    dtype, shape = matrix.values.dtype, (count, matrix.columns)
    wide = {"Count": _INT64, "Deviations": _FLOAT64}.get(operation, segments.accumulator_for(dtype))
    is_extreme = operation in ("Max", "Min")
    start = wide.type(segments.worst_value(dtype, largest=operation == "Max") if is_extreme else 0)
    with twin_for(matrix.values, __name__) as twin:
        if not len(matrix.values):
            return namespace(matrix.values).full(shape, start, wide)
        if dtype.kind == "b":
            matrix = matrix._replace(values=matrix.values.view(np.uint8))
        return _merged(operation, twin.by_column(operation, matrix, groups, origins, shape, start))


def transpose(matrix: Matrix) -> Matrix:
    """Return the transpose, with the indices of each row in order."""
    xp, dtype = namespace(matrix.values), index_type(matrix.rows)
    with twin_for(matrix.values, __name__) as twin:
        if not len(matrix.values):
            splits = xp.zeros(matrix.columns + 1, _INT64)
            return Matrix(matrix.values, xp.empty(0, dtype), splits, matrix.rows)
        return _typed(twin.transpose(matrix), matrix.rows)


def canonical(matrix: Matrix) -> Matrix:
    """Return the matrix if it is canonical, and else a sorted copy with duplicates summed."""
    indices = matrix.indices
    with twin_for(indices, __name__) as twin:
        rises = namespace(indices).ones(len(indices) + 1, bool)
        namespace(indices).greater(indices[1:], indices[:-1], out=rises[1:-1])
        rises[matrix.splits] = True
        return matrix if rises.all() else _typed(twin.sum_duplicates(matrix), matrix.columns)


def drop_zeros(matrix: Matrix) -> Matrix:
    """Return the matrix without the zeros that it stores."""
    with twin_for(matrix.values, __name__) as twin:
        return _typed(twin.drop_zeros(matrix), matrix.columns) if len(matrix.values) else matrix


def spread(matrix: Matrix, firsts: Array, targets: Array, columns: int) -> Matrix:
    """Copy each entry of column c to the new columns ``targets[firsts[c] : firsts[c + 1]]``."""
    with twin_for(matrix.values, __name__) as twin:
        if not len(matrix.values):
            return _typed(matrix[:3], columns)
        return _typed(twin.spread(matrix, firsts, targets.astype(index_type(columns))), columns)


def add(a: Matrix, b: Matrix) -> Matrix:
    """Return the sum of canonical matrices of one shape and type. It may store zeros."""
    if not (len(a.values) and len(b.values)):
        return a if len(a.values) else b
    with twin_for(a.values, __name__) as twin:
        return _typed(twin.add(a, b), a.columns)


def interleave(matrices: Sequence[Matrix]) -> Matrix:
    """Join matrices of one shape: row i gets row i of the first, then of the second, and so on."""
    xp = namespace(matrices[0].values)
    values, indices, splits, (columns, *_) = zip(*matrices, strict=True)
    with using_device_of(values[0]):
        offsets = xp.asarray(lengths_to_splits([len(part) for part in values])[:-1])
        bounds = xp.stack(splits, axis=1) + offsets
        runs = Runs.of(bounds[:-1].ravel(), (bounds[1:] - bounds[:-1]).ravel())
        entries = [runs.gather(xp.concatenate(arrays)) for arrays in (values, indices)]
        return Matrix(entries[0], entries[1], runs.splits[:: len(matrices)].copy(), columns)


def side_by_side(matrices: Sequence[Matrix]) -> Matrix:
    """Join matrices with equally many rows along their columns, as ``hstack`` does."""
    *offsets, columns = itertools.accumulate((m.columns for m in matrices), initial=0)
    with using_device_of(matrices[0].values):
        shifted = [
            Matrix(
                values, indices.astype(index_type(columns), copy=False) + offset, splits, columns
            )
            for (values, indices, splits, _), offset in zip(matrices, offsets, strict=True)
        ]
    return interleave(shifted)


def stacked(matrices: Sequence[Matrix]) -> Matrix:
    """Join matrices of one width and type along their rows, as ``vstack`` does."""
    if len(matrices) == 1:
        return matrices[0]
    xp = namespace(matrices[0].values)
    values, indices, splits, (columns, *_) = zip(*matrices, strict=True)
    with using_device_of(values[0]):
        joined = lengths_to_splits(xp.concatenate([each[1:] - each[:-1] for each in splits]))
        return Matrix(xp.concatenate(values), xp.concatenate(indices), joined, columns)


def in_runs(matrix: Matrix, items: Array) -> Iterator[Matrix]:
    """Yield views of consecutive rows, whose items can be sorted within `working_bytes`.

    `items` counts those before each row and after the last. A run may exceed the limit by one row,
    and has at least one item if the matrix does.
    """
    values, indices, splits, columns = matrix
    with using_device_of(values):
        items, size = (
            to_host(items),
            working_bytes(device_of(values)) // _BYTES_TO_SORT_AN_ITEM or 1,
        )
    cuts = np.unique(np.searchsorted(items, np.arange(size, items[-1], size)))
    for first, end in itertools.pairwise([0, *cuts[items[cuts] < items[-1]].tolist(), matrix.rows]):
        with using_device_of(values):
            start, stop = int(splits[first]), int(splits[end])
            own_splits = splits[first : end + 1] - start
        yield Matrix(values[start:stop], indices[start:stop], own_splits, columns)


def add_to(out: Array, matrix: Matrix) -> None:
    """Add a canonical matrix to a contiguous array of its shape."""
    with twin_for(out, __name__) as twin:
        if len(matrix.values):
            twin.add_to(out, _converted(matrix, out.dtype))


def in_library(matrix: Matrix) -> Any:
    """Return SciPy's or CuPy's ``csr_array``, which shares the values and, if it can, indices."""
    with twin_for(matrix.values, __name__) as twin:
        return twin.in_library(matrix)


def library_arrays(matrix: Matrix) -> tuple[Array, Array, Array]:
    """Return the arrays as SciPy and CuPy take them: with indices and splits of one type."""
    dtype = index_type(max(matrix.rows, matrix.columns, len(matrix.values)))
    return matrix.values, matrix.indices.astype(dtype, copy=False), matrix.splits.astype(dtype)


@functools.cache
def _product_types(a: np.dtype[Any], b: np.dtype[Any]) -> tuple[np.dtype[Any], np.dtype[Any]]:
    """Return the type of a product, and the type in which the kernels compute it.

    Integers are computed in int64. Casting that down wraps around just as the narrow type would.
    """
    result = np.result_type(a, b)
    return result, np.result_type(result, np.float32) if result.kind == "f" else _INT64


def _converted(matrix: Matrix, dtype: np.dtype[Any]) -> Matrix:
    values = matrix.values
    return matrix if values.dtype == dtype else matrix._replace(values=values.astype(dtype))


def _typed(arrays: tuple[Array, Array, Array], columns: int) -> Matrix:
    """Make a `Matrix` of a twin's three arrays, whose indices and splits may have any type."""
    values, indices, splits = arrays
    indices = indices.astype(index_type(columns), copy=False)
    return Matrix(values, indices, splits.astype(_INT64, copy=False), columns)


def _merged(operation: str, copies: Array, dtype: np.dtype[Any] | None = None) -> Array:
    """Reduce partial results along axis 0. Threads fill separate ones, to avoid contention."""
    if len(copies) > 1:
        merge = {"Max": copies.max, "Min": copies.min}.get(operation, copies.sum)
        copies = merge(axis=0, keepdims=True)
    return copies[0] if dtype is None else copies[0].astype(dtype, copy=False)
