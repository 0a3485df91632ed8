"""Build sparse chunks from users' arrays, from dense rows, from one index per row, or at random."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from distrag.arrays.core.chunk import Chunk, checked_values
from distrag.arrays.core.csr_chunk import assemble_sparse, checked_sparse_dtype
from distrag.arrays.core.error_labels import row_name
from distrag.arrays.core.shape import checked_splits
from distrag.arrays.core.validation import (
    as_array,
    as_int64,
    at_least,
    first_true,
    require_integers,
)
from distrag.arrays.steps.checks import on_device_of, require_room, require_same_lists
from distrag.device import Array, device_of, namespace, on_all_cores, to_device, using_device_of
from distrag.kernels import csr
from distrag.kernels.csr import Matrix, index_type
from distrag.kernels.gather import lengths_to_splits

MAX_COLUMNS = 2**53
"""The most columns that a matrix may have. Up to here, float64 holds every integer."""

_ENTRIES_PER_BLOCK = 1 << 18


def checked_shape(shape: Any) -> tuple[int, int]:
    """Return a user's `shape` as (rows, columns). Raise unless it is two valid sizes."""
    if not np.iterable(shape) or len(shape) != 2:  # type: ignore[arg-type]
        raise ValueError(f"Expected the shape of a matrix, (rows, columns), got {shape!r}.")
    rows, columns = (at_least(0, size, "each size in the shape") for size in shape)
    if columns > MAX_COLUMNS:
        raise ValueError(f"Expected at most 2**53 columns, got {columns}.")
    return rows, columns


def checked_matrix(data: Any, indices: Any, indptr: Any, shape: Any) -> Matrix:
    """Check a user's CSR arrays, and return them in canonical form on the device of `data`.

    In canonical form, the columns in each row are sorted, and entries in the same cell have been
    summed. The inputs are never changed.
    """
    (rows, columns), values = checked_shape(shape), checked_values(data)
    checked_sparse_dtype(values.dtype)
    splits = checked_splits(indptr, "indptr", "It is where each row starts, then the total.")
    indices = as_array(indices)
    require_integers(indices, "indices")
    if len(splits) != rows + 1:
        raise ValueError(
            f"Expected {rows + 1} entries in indptr, for the {rows} rows of the shape, got "
            f"{len(splits)}."
        )
    if not values.shape == indices.shape == (int(splits[-1]),):
        raise ValueError(
            f"Expected data and indices to be 1-D and as long as indptr says, {int(splits[-1])}, "
            f"got the shapes {values.shape} and {indices.shape}."
        )
    xp, device = namespace(values), device_of(values)
    with using_device_of(values):
        indices, splits = to_device(indices, device), to_device(splits, device)
        if len(indices) and (int(indices.min()) < 0 or int(indices.max()) >= columns):
            at = first_true((indices < 0) | (as_int64(indices, "indices") >= columns))
            raise IndexError(
                f"Expected columns from 0 to {columns - 1}, but row "
                f"{int((splits <= at).sum()) - 1} has the column {int(indices[at])}."
            )
        indices = xp.ascontiguousarray(indices, index_type(columns))
        return csr.canonical(Matrix(xp.ascontiguousarray(values), indices, splits, columns))


def from_dense(chunk: Chunk) -> Any:
    """Return a sparse chunk with the nonzero values of a 2-D dense chunk."""
    if chunk.ragged_axes or chunk.ndim != 2:
        raise ValueError(f"Expected a matrix, with two dense axes, got the shape {chunk.shape}.")
    checked_sparse_dtype(chunk.dtype)
    return assemble_sparse(csr.from_dense(chunk.values, chunk.values != 0), chunk._row_attrs)


def one_hot(chunk: Chunk, weights: Chunk | None = None, *, columns: int) -> Any:
    """Return a sparse chunk whose row i has one entry, in the column ``chunk.values[i]``.

    The entry is ``weights.values[i]``, or by default a float32 1. A negative column gives an empty
    row.
    """
    given = [chunk] if weights is None else [chunk, weights]
    if any(operand.ndim != 1 for operand in given) or chunk.dtype.kind not in "iu":
        raise ValueError(
            "Expected one integer index for each row, and one weight if there are weights, got "
            f"{chunk.dtype} indices and the shapes {[operand.shape for operand in given]}."
        )
    require_same_lists(chunk, given[-1], 0)
    indices, xp = as_int64(chunk.values, "indices"), namespace(chunk.values)
    if (at := first_true(indices >= checked_shape((0, columns))[1])) is not None:
        raise IndexError(
            f"Expected indices below the {columns} columns, but {row_name(at)} has "
            f"{int(indices[at])}."
        )
    values = xp.ones(len(chunk), np.float32) if weights is None else weights.values
    values = on_device_of(chunk, values)
    checked_sparse_dtype(values.dtype)
    kept = indices >= 0
    indices = indices[kept].astype(index_type(columns))
    matrix = Matrix(values[kept], indices, lengths_to_splits(kept), columns)
    return assemble_sparse(matrix, chunk._row_attrs)


@dataclass(frozen=True)
class RandomCells:
    """A recipe for a matrix whose cells hold a standard normal value with probability `density`.

    The rows are generated in fixed blocks, each with its own random stream. A row's entries
    therefore do not depend on how the matrix is partitioned.
    """

    rows: int
    columns: int
    density: float
    dtype: np.dtype[Any]
    seed: int

    @classmethod
    def of(cls, shape: Any, density: float, dtype: DTypeLike, seed: int | None) -> RandomCells:
        """Check a user's options. Without a `seed`, draw one now, for all partitions to share."""
        if not (isinstance(density, Real) and 0 <= density <= 1):
            raise ValueError(f"Expected a density from 0 to 1, got {density!r}.")
        if np.dtype(dtype) not in (np.float32, np.float64):
            raise TypeError(f"Expected float32 or float64 for normal values, got {dtype}.")
        entropy: Any = np.random.SeedSequence().entropy if seed is None else seed
        seed = at_least(0, entropy, "seed")
        return cls(*checked_shape(shape), float(density), np.dtype(dtype), seed)

    def rows_between(self, start: int, stop: int) -> Any:
        """Generate the rows ``start:stop``, as a `CSR` on the host."""
        entries = math.ceil((stop - start) * self.columns * self.density)
        require_room((entries,), np.dtype(np.float64), "cpu", "The vector of stored values")
        size = self._block_rows
        numbers = range(start // size, max(-(-stop // size), start // size + 1))
        blocks: dict[int, tuple[NDArray[Any], ...]] = {}
        on_all_cores(lambda number: blocks.update({number: self._block(number)}), numbers)
        values, indices, counts = map(np.concatenate, zip(*map(blocks.pop, numbers), strict=True))
        matrix = Matrix(values, indices, lengths_to_splits(counts), self.columns)
        return assemble_sparse(matrix, {})._rows(range(start % size, start % size + stop - start))

    @property
    def _block_rows(self) -> int:
        """The rows in a block: about `_ENTRIES_PER_BLOCK` entries, and at most 2**53 cells."""
        wanted = int(_ENTRIES_PER_BLOCK / (1 + self.columns * self.density))
        return max(min(wanted, MAX_COLUMNS // max(self.columns, 1)), 1)

    def _block(self, number: int) -> tuple[NDArray[Any], ...]:
        """Return a block's values, indices and row lengths."""
        rng, size = np.random.default_rng([self.seed, number]), self._block_rows
        rows = min(size, self.rows - number * size)
        cells = self._cells(rng, rows * self.columns)
        counts = np.diff(np.searchsorted(cells, np.arange(rows + 1) * self.columns))
        indices = cells - np.repeat(np.arange(rows) * self.columns, counts)
        values = rng.standard_normal(len(cells), self.dtype)
        return values, indices.astype(index_type(self.columns)), counts

    def _cells(self, rng: np.random.Generator, count: int) -> NDArray[np.int64]:
        """Choose each of `count` cells with probability `density`, and return their numbers.

        Only the gaps between chosen cells are drawn, from a geometric distribution. Their running
        sums are exact in float64, since `count` is at most 2**53.
        """
        if self.density in (0, 1):
            return np.arange(count if self.density == 1 else 0)
        # Draw a few more than the expected number, so that one round is usually enough.
        draws, runs = int(count * self.density * 1.01) + 64, [np.array([-1.0])]
        while runs[-1][-1] < count:
            with np.errstate(over="ignore"):
                gaps = np.floor(rng.standard_exponential(draws) / -math.log1p(-self.density)) + 1
                runs.append(runs[-1][-1] + np.cumsum(gaps))
        cells: Array = np.concatenate(runs[1:])
        return np.asarray(cells[: np.searchsorted(cells, count)], np.int64)
