"""The product of two sparse matrices, a run of rows at a time.

A *term* is an entry of the left matrix times one of the right. Terms are cheap to count, and they
bound a run's work, its temporary arrays and its entries.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from distrag.device import Array, Device, namespace, to_device, to_host, using_device_of
from distrag.kernels import csr, twin_for
from distrag.kernels.csr import Matrix
from distrag.kernels.gather import Runs, lengths_to_splits


class Factor(NamedTuple):
    """The right side of a product. `Factor.of` prepares it once, for any number of left sides."""

    matrix: Matrix
    shape: tuple[int, int]
    """The shape that `matrix` had before any empty rows or columns were left out."""
    row_numbers: Array | None = None
    """If rows were left out, the former number of each. The last row is empty, and stands in."""
    column_numbers: Array | None = None
    """The same for columns."""

    @classmethod
    def of(cls, matrix: Matrix, *, transpose: bool) -> Factor:
        """Prepare a canonical matrix, or its transpose."""
        values, indices, splits, columns = matrix
        xp, numbers = namespace(values), None
        # Both a transpose and SciPy's product allocate for every column, even an empty one.
        if columns > len(values):
            with using_device_of(values):
                numbers = xp.unique(xp.concatenate([indices, xp.full(1, columns, indices.dtype)]))
                indices = xp.searchsorted(numbers, indices).astype(csr.index_type(len(numbers)))
            matrix = Matrix(values, indices, splits, len(numbers))
        if transpose:
            return cls(csr.transpose(matrix), (columns, matrix.rows), row_numbers=numbers)
        return cls(matrix, (matrix.rows, columns), column_numbers=numbers)

    def to(self, device: Device) -> Factor:
        """Return the factor on `device`."""
        values, indices, splits, rows, columns = (
            None if array is None else to_device(array, device)
            for array in (*self.matrix[:3], self.row_numbers, self.column_numbers)
        )
        matrix = Matrix(values, indices, splits, self.matrix.columns)
        return Factor(matrix, self.shape, rows, columns)


class SparseProduct:
    """``left @ right`` for operands on one device, in the type that NumPy gives it."""

    def __init__(self, left: Matrix, right: Factor) -> None:
        values, indices, splits, _ = left
        xp, matrix = namespace(values), right.matrix
        self.dtype = np.result_type(values.dtype, matrix.values.dtype)
        with using_device_of(values):
            if (numbers := right.row_numbers) is not None:
                found = xp.searchsorted(numbers, indices)
                indices = xp.where(numbers.take(found) == indices, found, len(numbers) - 1)
            lengths = matrix.splits[1:] - matrix.splits[:-1]
            self._terms = to_host(lengths_to_splits(lengths.take(indices)).take(splits))
            matrix = matrix._replace(values=matrix.values.astype(self.dtype, copy=False))
        self._left = Matrix(values, indices, splits, matrix.rows)
        self._right = right._replace(matrix=matrix)
        self._longest = np.minimum(np.diff(self._terms), matrix.columns)
        self.most_entries = int(self._longest.sum())

    def estimate_entries(self, samples: int) -> int:
        """Estimate the number of entries, by computing at most `samples` rows."""
        if not self.most_entries:
            return 0
        # A row is drawn as often as it may be long, so that a few long ones are not missed.
        draws = np.random.default_rng(0).integers(self.most_entries, size=samples)
        drawn = np.searchsorted(np.cumsum(self._longest), draws, "right")
        rows, repeats = np.unique(drawn, return_counts=True)
        values, indices, splits, columns = self._left
        with using_device_of(values):
            picked = Runs.of_lists(splits, namespace(values).asarray(rows))
            sample = Matrix(picked.gather(values), picked.gather(indices), picked.splits, columns)
        runs = csr.in_runs(sample, lengths_to_splits(np.diff(self._terms)[rows]))
        lengths = np.concatenate([np.diff(to_host(self._times(run).splits)) for run in runs])
        return int(self.most_entries * np.average(lengths / self._longest[rows], weights=repeats))

    def runs(self) -> Iterator[Matrix]:
        """Yield the product's rows in one or more canonical matrices, which store no zeros."""
        if self.most_entries:
            yield from map(self._times, csr.in_runs(self._left, self._terms))
            return
        xp, columns = namespace(self._left.values), self._right.shape[1]
        with using_device_of(self._left.values):
            entries = xp.empty(0, self.dtype), xp.empty(0, csr.index_type(columns))
            splits = xp.zeros(self._left.rows + 1, np.int64)
        yield Matrix(entries[0], entries[1], splits, columns)

    def _times(self, run: Matrix) -> Matrix:
        """Multiply some rows of the left side, which have at least one term."""
        right, (_, columns), _, numbers = self._right
        with twin_for(run.values, csr.__name__) as twin:
            run = run._replace(values=run.values.astype(self.dtype, copy=False))
            values, indices, splits = twin.multiply_sparse(run, right)
            indices = indices if numbers is None else numbers.take(indices)
            indices = indices.astype(csr.index_type(columns), copy=False)
            return Matrix(values, indices, splits.astype(np.int64, copy=False), columns)
