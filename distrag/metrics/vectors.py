"""The measures for dense and sparse rows, which users give by name."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import dask.array as da
import numpy as np
from distributed import system
from numpy.typing import NDArray

from distrag.arrays import CSR, Chunk, Dense, Schema
from distrag.arrays.core.attrs.keys import require_same_column_keys
from distrag.arrays.core.validation import is_scipy_sparse
from distrag.arrays.methods.backend import is_sparse
from distrag.device import Array, core_count, is_array, to_device, working_bytes
from distrag.graph import CSRCollection
from distrag.graph.collections.dense import from_dask_array
from distrag.kernels import csr, sparse_vectors, vectors
from distrag.kernels.dtw.sequences import Sequences, require_fit_in_float64
from distrag.kernels.gather import splits_to_ids
from distrag.kernels.sparse_vectors import SparseVectors
from distrag.kernels.top_k import MAX_LIST_LENGTH, Want
from distrag.metrics import precision
from distrag.metrics.inputs import misfit, narrowed, rows_or_array
from distrag.metrics.sequence_jobs import SequenceJob
from distrag.pairwise.job import Job, Labels
from distrag.pairwise.measure import Measure
from distrag.pairwise.range_errors import range_error
from distrag.pairwise.top_k import Neighbours

_SPARSE_WEIGHT = 1 / 64  # Only the entries of one column meet, though each meeting is slow.


@dataclass(frozen=True, eq=False)
class VectorMeasure(Measure):
    """A measure for rows that all have the same columns."""

    _cost: ClassVar[str] = "sqeuclidean"
    _root: ClassVar[bool] = False

    def _rows(self, x: Any, y: Any) -> tuple[Any, Any]:
        sides = [self._vectors(batch) for batch in ([x] if x is y else [x, y])]
        if any(map(is_sparse, sides)):
            sides = list(map(_as_sparse, sides))
        _require_same_columns(sides[0]._schema, sides[-1]._schema)
        return narrowed(sides[0], sides[-1])

    def _job(self, x: Chunk, y: Chunk) -> Job[Any]:
        return (SparseJob if x.schema.is_sparse else DenseJob)(x, y, self)

    def _weight(self, schema: Schema) -> float:
        return _SPARSE_WEIGHT if schema.is_sparse else super()._weight(schema)

    def _vectors(self, batch: Any) -> Any:
        """Return a batch as dense or sparse rows, in memory or lazy."""
        if is_sparse(batch):
            return batch.tocsr()
        if is_scipy_sparse(batch):
            return CSR.from_scipy(batch, copy=False)
        rows = rows_or_array(batch, "Put one vector in a list.")
        if isinstance(rows, da.Array):
            rows = from_dask_array(rows)
        elif is_array(rows):
            rows = Dense(rows)
        if rows._schema.ragged_axes or len(rows._schema.dense_shape) != 1:
            raise misfit(self, rows._schema)
        if rows.dtype.kind == "c" or not rows.shape[1]:
            raise TypeError(
                f"Expected rows of one or more real values, got {rows._schema.describe_row()}."
            )
        return rows


class Euclidean(VectorMeasure):
    """The Euclidean distance."""

    _name = "euclidean"
    _root = True


class SquaredEuclidean(VectorMeasure):
    """The sum of squared differences."""

    _name = "sqeuclidean"


class Cosine(VectorMeasure):
    """One minus the cosine of the angle between two rows."""

    _name = _cost = "cosine"


def _as_sparse(rows: Any) -> Any:
    dtype = np.float32 if rows.dtype == np.float16 else rows.dtype  # which a CSR cannot hold
    if isinstance(rows, Dense):
        return CSR.from_dense(rows.values.astype(dtype, copy=False))
    return rows if is_sparse(rows) else CSRCollection.from_dense(rows.astype(dtype))


def _require_same_columns(x: Schema, y: Schema) -> None:
    """Raise unless two batches have equally many columns, and no keys that tell them apart."""
    widths = [side.shape(None)[1] for side in (x, y)]
    if widths[0] != widths[1]:
        raise ValueError(
            f"Expected equally many columns on both sides, got {widths[0]} and {widths[1]}."
        )
    require_same_column_keys(x.col_attrs, y.col_attrs)


class DenseJob(SequenceJob):
    """Compares dense rows. They are sequences of one frame, with kernels of their own."""

    row_overhead = 0
    may_be_wide = False

    def __init__(self, x: Chunk, y: Chunk, measure: VectorMeasure) -> None:
        super().__init__(x, y, measure, measure._cost, root=measure._root)
        self.max_k_without_matrix = MAX_LIST_LENGTH[self.device]

    def among_themselves(self, band: Sequences) -> Array:
        return self.all_pairs(band, band)

    def nearest(
        self, x: Sequences, y: Sequences, k: int, labels: Labels, so_far: Array | None
    ) -> Neighbours:
        if k > self.max_k_without_matrix:
            return super().nearest(x, y, k, labels, so_far)
        want = Want(
            k, labels, None if so_far is None else so_far[:, -1], precision.ceiling_of(self, x, y)
        )
        fields = vectors.nearest(x, y, want, root=self._root)
        return self.checked_neighbours(x, y, Neighbours(fields, len(y)))

    def row_sums(self, x: Sequences, y: Sequences) -> Array:
        vectors.row_pairs(x, y, sums := self.empty(len(x)))
        return sums

    def all_sums(self, x: Sequences, y: Sequences) -> Array:
        vectors.all_pairs(x, y, sums := self.empty(len(x), len(y)))
        return sums


class SparseJob(Job[SparseVectors]):
    """Compares sparse rows."""

    item_size = 4  # a value and a column, of eight bytes each

    def __init__(self, x: Chunk, y: Chunk, measure: VectorMeasure) -> None:
        super().__init__(x, y, measure)
        self._cost, self._root = measure._cost, measure._root
        self.max_k_without_matrix = MAX_LIST_LENGTH[self.device]
        room = working_bytes(self.device)
        if self.device == "cpu":
            # One core builds each block's index. With more rows in it, the others wait less often.
            room = max(room, min(working_bytes("cpu", core_count()), system.MEMORY_LIMIT // 64))
        self.max_side_values, columns = room // self.dtype.itemsize, y.schema.columns or 0
        self.max_y_rows = sparse_vectors.max_corpus_rows(columns, len(y.values), self.device, room)

    def row_pairs(self, x: SparseVectors, y: SparseVectors) -> Array:
        sparse_vectors.row_pairs(x, y, out := self.empty(len(x)))
        return out

    def all_pairs(self, x: SparseVectors, y: SparseVectors) -> Array:
        sparse_vectors.all_pairs(x, y, out := self.empty(len(x), len(y)))
        return out

    def nearest(
        self, x: SparseVectors, y: SparseVectors, k: int, labels: Labels, so_far: Array | None
    ) -> Neighbours:
        if k > self.max_k_without_matrix:
            return super().nearest(x, y, k, labels, so_far)
        want = Want(k, labels, None if so_far is None else so_far[:, -1])
        return Neighbours(sparse_vectors.nearest(x, y, want, self.dtype), len(y))

    def _prepare(self, side: Any, items: slice, splits: NDArray[np.int64]) -> SparseVectors:
        arrays = side.values[items], side.indices[items], splits
        values, indices, splits = (to_device(array, self.device) for array in arrays)
        if values.dtype.kind in "iu" and values.itemsize == 8:
            require_fit_in_float64(values)
        matrix = csr.Matrix(values, indices, splits, side.shape[1])
        rows = SparseVectors.prepare(matrix, root=self._root)
        self._require_in_range(rows)
        return rows.as_directions() if self._cost == "cosine" else rows

    def _require_in_range(self, rows: SparseVectors) -> None:
        """Raise if a finite row is so long, or so short, that its distances may not fit."""
        dtype = np.dtype(np.float64) if self._cost == "cosine" else self.dtype
        limits, values = np.finfo(dtype), rows.matrix.values
        # float32 results are summed in float64, where only the root has to fit.
        power = 2 if self._root and dtype == np.float32 else 1
        if ((rows.squares > (float(limits.max) / 4) ** power) & (rows.penalties == 0)).any():
            raise range_error("overflow", dtype)
        is_short = rows.squares < (float(limits.smallest_normal) / float(limits.eps)) ** power
        if (
            is_short.any()
            and values[is_short[splits_to_ids(rows.matrix.splits, len(values))]].any()
        ):
            raise range_error("underflow", dtype)
