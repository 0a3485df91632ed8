"""Distances between sparse vectors, through an inverted index of the corpus.

A squared distance is ``|a|^2 + |b|^2 - 2 a.b`` in float64, so a query visits only the entries in
its own columns. Where that form cancels, the pair is computed again from its differences. Every sum
runs in the order of the columns, so a distance depends on its two rows alone.

The corpus is cut into *slabs* of rows, whose dot products with one query fit in a fast memory.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distrag.device import Array, Device, as_struct, device_of, namespace
from distrag.kernels import csr, twin_for
from distrag.kernels.gather import lengths_to_splits, splits_to_ids
from distrag.kernels.magnitudes import magnitudes
from distrag.kernels.top_k import Lists, Want

SLAB_ROWS = {"cpu": 32768, "cuda": 1024}

# A pair is computed again if its squared distance is under this share of the two squared lengths.
# The key is the size of the result's type, which decides how many digits may be lost.
_MIN_SHARE = {4: 2.0**-20, 8: 2.0**-6}
# Rounding changes a squared distance by less than this share, in rows of up to a million entries.
_MARGIN = 2.0**-30


class Form(NamedTuple):
    """How a squared distance is checked, and turned into the result."""

    min_share: float
    margin: float
    factor: float
    root: bool

    def as_struct(self) -> NDArray[Any]:
        """Return the bytes of the C++ struct."""
        return as_struct(*self)


class Index(NamedTuple):
    """An inverted index, and where some queries' entries are in it."""

    postings: csr.Matrix
    """Row ``slab * term_count + term`` has a slab's entries in one column, by their row numbers."""
    terms: Array
    """The term of each of the queries' entries."""
    slabs: int

    @property
    def term_count(self) -> int:
        """The number of terms."""
        return self.postings.rows // self.slabs


@dataclass(frozen=True, eq=False)
class SparseVectors:
    """Rows in the form that the kernels take, all on one device."""

    matrix: csr.Matrix
    """With float64 values and int64 indices."""
    squares: Array
    """Each row's squared length."""
    penalties: Array
    """NaN for a row that holds a NaN, infinity for one that holds an infinity, and otherwise 0."""
    factor: float
    root: bool
    """A distance is the squared one times `factor`, or its root."""

    @classmethod
    def prepare(cls, matrix: csr.Matrix, *, root: bool) -> SparseVectors:
        """Convert a canonical matrix. For the cosine, go on with `as_directions`."""
        values, indices, splits, columns = matrix
        xp = namespace(values)
        with twin_for(values, __name__) as twin:
            values = values.astype(np.float64, copy=False)
            matrix = csr.Matrix(values, indices.astype(np.int64, copy=False), splits, columns)
            squares, penalties = xp.empty(matrix.rows), xp.zeros(matrix.rows, np.float32)
            twin.squared_lengths(matrix, squares)
            if not magnitudes(values).all_finite:
                rows = splits_to_ids(splits, len(values))
                penalties[rows[xp.isinf(values)]] = np.inf
                penalties[rows[xp.isnan(values)]] = np.nan
        return cls(matrix, squares, penalties, 1.0, root)

    def as_directions(self) -> SparseVectors:
        """Scale the rows to length 1. Rows of zeros get their own direction, in a new column."""
        values, indices, splits, columns = self.matrix
        xp, is_zero = namespace(values), self.squares == 0
        lengths = xp.sqrt(xp.where(is_zero, 1, self.squares))
        with np.errstate(invalid="ignore"):
            values = values / lengths[splits_to_ids(splits, len(values))]
        matrix = csr.Matrix(values, indices, splits, columns + 1)
        if count := int(is_zero.sum()):
            marks = xp.ones(count), xp.full(count, columns), lengths_to_splits(is_zero), columns + 1
            matrix = csr.interleave([matrix, csr.Matrix(*marks)])
        # Half the squared distance of two unit vectors is 1 - cos.
        return SparseVectors(matrix, xp.ones_like(lengths), self.penalties, 0.5, False)

    def __len__(self) -> int:
        return self.matrix.rows

    def index_for(self, queries: SparseVectors) -> Index:
        """Return these rows' inverted index."""
        (postings, columns), terms = self._inverted, queries.matrix.indices
        if columns is not None:
            terms = namespace(terms).searchsorted(columns, terms)
            terms[columns[terms] != queries.matrix.indices] = len(columns) - 1
        return Index(postings, terms, -(-len(self) // SLAB_ROWS[device_of(terms)]))

    @functools.cached_property
    def _inverted(self) -> tuple[csr.Matrix, Array | None]:
        """The postings, and each term's column if most columns are unused and so have no term.

        The last of those terms has no postings.
        """
        values, terms, splits, count = self.matrix
        xp, slab, columns = namespace(values), SLAB_ROWS[device_of(values)], None
        if count > len(values):
            columns, terms = xp.unique(xp.append(terms, count), return_inverse=True)
            terms, count = terms[:-1], len(columns)
        slabs = -(-len(self) // slab)
        firsts = xp.arange(len(self)) // slab * count
        keys = terms.astype(dtype := csr.index_type(count * slabs))
        keys += firsts.astype(dtype)[splits_to_ids(splits, len(values))]
        return csr.transpose(csr.Matrix(values, keys, splits, count * slabs)), columns


def max_corpus_rows(columns: int, entries: int, device: Device, room: int) -> int:
    """Return how many rows of a matrix have an index whose splits fit in `room` bytes."""
    return SLAB_ROWS[device] * max(room // (8 * (min(columns, entries) + 1)), 1)


def all_pairs(x: SparseVectors, y: SparseVectors, out: Array) -> None:
    """Write the distance of every row of `x` from every row of `y` to the matrix `out`."""
    with twin_for(out, __name__) as twin:
        index = y.index_for(x)
        lists = Lists.none(out, twin.piece_count(len(x), index.slabs))
        twin.compare(x, y, index, _form(x, out.dtype), out, lists)
        _apply_penalties(out, x.penalties[:, None], y.penalties)


def nearest(
    x: SparseVectors, y: SparseVectors, want: Want, dtype: np.dtype[Any]
) -> tuple[Array, Array]:
    """Return the k least distances for each row of `x`, and their rows of `y`."""
    with twin_for(x.squares, __name__) as twin:
        index, none = y.index_for(x), namespace(x.squares).empty((0, 0), dtype)
        pieces = twin.piece_count(len(x), index.slabs)
        lists = Lists.empty(none, pieces, (x.penalties, y.penalties), want)
        twin.compare(x, y, index, _form(x, dtype), none, lists)
        return lists.merged()


def row_pairs(x: SparseVectors, y: SparseVectors, out: Array) -> None:
    """Write the distance of row i of `x` from row i of `y` to `out[i]`."""
    with twin_for(out, __name__) as twin:
        twin.row_pairs(x, y, _form(x, out.dtype), out)
        _apply_penalties(out, x.penalties, y.penalties)


def _form(x: SparseVectors, dtype: np.dtype[Any]) -> Form:
    return Form(_MIN_SHARE[dtype.itemsize], _MARGIN, x.factor, x.root)


def _apply_penalties(out: Array, x_penalties: Array, y_penalties: Array) -> None:
    if x_penalties.any() or y_penalties.any():
        penalties = x_penalties + y_penalties
        namespace(out).copyto(out, penalties, where=penalties != 0)
