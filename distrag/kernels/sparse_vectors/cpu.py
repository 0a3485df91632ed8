"""Distances between sparse vectors on the CPU."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.kernels import jit
from distrag.kernels.csr import Matrix
from distrag.kernels.host import read_only, share_rows
from distrag.kernels.jit import helper
from distrag.kernels.lanes import LANES, all_lanes, load, prefetch, splat, store
from distrag.kernels.sparse_vectors import SLAB_ROWS, Form, Index, SparseVectors
from distrag.kernels.top_k import Lists
from distrag.kernels.top_k import cpu as top_k

_Array = NDArray[Any]
_Side = tuple[_Array, ...]  # values, columns, splits and squared lengths

_SLAB = SLAB_ROWS["cpu"]
_ROWS_PER_POSTING = 8  # In vectors, so many rows are looked at in the time of one by itself.
# A rare term has too few postings for the processor to prefetch them by itself.
_ENTRIES_AHEAD, _POSTINGS_AHEAD, _POSTINGS_PER_CACHE_LINE = 6, 32, 8
_NO_COLUMN = np.iinfo(np.int64).max

piece_count = top_k.piece_count


def compare(
    x: SparseVectors, y: SparseVectors, index: Index, form: Form, out: _Array, lists: Lists
) -> None:
    """Write all distances to `out` or, if that is empty, offer them to `lists`."""
    postings = *map(read_only, (*index.postings[:3], index.terms)), index.term_count
    run = functools.partial(_compare, _side(x), _side(y), postings, form, out, lists)
    top_k.share_tiles(lambda *job: run(np.zeros(_SLAB), *job), len(x), index.slabs, lists.pieces)


def row_pairs(x: SparseVectors, y: SparseVectors, form: Form, out: _Array) -> None:
    """Fill `out[i]` for row i of `x` and of `y`."""
    share_rows(functools.partial(_row_pairs, _side(x), _side(y), form, out), x.matrix.splits, 8)


def squared_lengths(matrix: Matrix, out: _Array) -> None:
    """Write each row's sum of squares."""
    _squared_lengths(read_only(matrix.values), read_only(matrix.splits), out)


def _side(rows: SparseVectors) -> _Side:
    return tuple(map(read_only, (*rows.matrix[:3], rows.squares)))


@jit.kernel(_nrt=False)
def _compare(
    x: _Side,
    y: _Side,
    postings: Any,
    form: Form,
    out: _Array,
    lists: Lists,
    dots: _Array,
    first: int,
    stop: int,
    piece: int,
    slabs: _Array,
) -> None:
    for slab in slabs:
        first_row, squares = slab * _SLAB, y[3][slab * _SLAB : (slab + 1) * _SLAB]
        shortest = np.inf
        for square in squares:
            shortest = min(shortest, square)
        for query in range(first, stop):
            count, own = _add_postings(x, query, postings, slab, dots), x[3][query]
            state = x, y, form, out, lists, query, piece, first_row
            bound = np.nan if out.size else _bound(lists, query, piece, form)
            has_few = not out.size and count < len(squares) // _ROWS_PER_POSTING
            nearest_other = _finish(form, own + shortest)  # of the rows that share no column
            for vector in range(-(-len(squares) // LANES)):
                start = vector * LANES
                if has_few and top_k.shuts_out(
                    lists, query, piece, nearest_other, first_row + start
                ):
                    _visit_postings(state, postings, slab, dots, bound, own + shortest)
                    break
                if _are_far(own, squares, dots, vector, bound, form.margin):
                    store(dots, vector, splat(0, dots))
                else:
                    for place in range(start, min(start + LANES, len(squares))):
                        bound = _visit(state, dots, place, bound)


@helper
def _visit_postings(
    state: Any, postings: Any, slab: int, dots: _Array, bound: float, least_total: float
) -> None:
    """`_visit` the rows that share a column with the query.

    `least_total` is the least sum of the two squared lengths. It rules out most rows without a
    look at their own lengths, which would crowd the dot products out of the cache.
    """
    splits, query, margin = state[0][2], state[5], state[2].margin
    for entry in range(splits[query], splits[query + 1]):
        for posting in _run_of(postings, entry, slab):
            at = postings[1][posting] & (_SLAB - 1)
            if least_total - 2 * dots[np.uintp(at)] > bound + margin * least_total:
                dots[np.uintp(at)] = 0
            elif dots[np.uintp(at)] != 0:
                bound = _visit(state, dots, at, bound)


@helper
def _visit(state: Any, dots: _Array, at: int, bound: float) -> Any:
    """Use up the dot product with one row of a slab. Return the query's new bound."""
    x, y, form, out, lists, query, piece, first_row = state
    row = first_row + at
    total = x[3][query] + y[3][np.uintp(row)]
    squared, dots[np.uintp(at)] = total - 2 * dots[np.uintp(at)], 0
    if squared > bound + form.margin * total:
        return bound
    if squared < form.min_share * total:
        squared = _merged_sums(x, query, y, row)[1]
    if out.size:
        out[query, row] = _finish(form, squared)
    elif not squared > bound:
        top_k.offer(lists, query, piece, _finish(form, squared), row)
        return _bound(lists, query, piece, form)
    return bound


@helper
def _bound(lists: Lists, query: int, piece: int, form: Form) -> Any:
    return top_k.bound(lists, query, piece, form.root) / form.factor


@helper
def _run_of(postings: Any, entry: int, slab: int) -> Any:
    """Return the positions of a slab's postings for one of the queries' entries."""
    _, _, splits, terms, term_count = postings
    run = slab * term_count + terms[entry]
    return range(np.uintp(splits[run]), np.uintp(splits[run + 1]))


@helper
def _prefetch_postings(postings: Any, entry: int, slab: int) -> None:
    """Start to load the first postings for a later entry, and the splits for one later still."""
    values, rows, splits, terms, term_count = postings
    if entry + 2 * _ENTRIES_AHEAD < len(terms):
        prefetch(splits, slab * term_count + terms[entry + 2 * _ENTRIES_AHEAD])
        first = splits[slab * term_count + terms[entry + _ENTRIES_AHEAD]]
        for ahead in range(0, _POSTINGS_AHEAD, _POSTINGS_PER_CACHE_LINE):
            prefetch(values, first + ahead)
            prefetch(rows, first + ahead)


@helper
def _add_postings(x: _Side, query: int, postings: Any, slab: int, dots: _Array) -> int:
    """Add up a query's dot products with the rows of a slab. Return the number of postings."""
    values, rows, count = postings[0], postings[1], 0
    for entry in range(x[2][query], x[2][query + 1]):
        _prefetch_postings(postings, entry, slab)
        weight = x[0][entry]
        for at in _run_of(postings, entry, slab):
            dots[np.uintp(rows[at] & (_SLAB - 1))] += weight * values[at]
            count += 1
    return count


@helper
def _are_far(
    own: float, squares: _Array, dots: _Array, vector: int, bound: float, margin: float
) -> Any:
    """Tell whether a vector's rows are all beyond the bound, whatever digits have cancelled."""
    if len(squares) < (vector + 1) * LANES:
        return False
    total, dot = splat(own, dots) + load(squares, vector), load(dots, vector)
    return all_lanes(total - (dot + dot) > splat(bound, dots) + splat(margin, dots) * total)


@helper
def _finish(form: Form, squared: float) -> float:
    return np.sqrt(squared) if form.root else form.factor * squared


@jit.kernel(_nrt=False)
def _merged_sums(x: _Side, i: int, y: _Side, j: int) -> tuple[float, float]:
    """Return the dot product of two rows, and the sum of their squared differences."""
    a, b, x_stop, y_stop = x[2][i], y[2][j], x[2][i + 1], y[2][j + 1]
    dot = squared = 0.0
    while a < x_stop or b < y_stop:
        left, right = x[1][a] if a < x_stop else _NO_COLUMN, y[1][b] if b < y_stop else _NO_COLUMN
        x_value, y_value = x[0][a] if left <= right else 0.0, y[0][b] if right <= left else 0.0
        dot += x_value * y_value
        squared += (x_value - y_value) * (x_value - y_value)
        a, b = a + (left <= right), b + (right <= left)
    return dot, squared


@jit.kernel()
def _row_pairs(x: _Side, y: _Side, form: Form, out: _Array, first: int, stop: int) -> None:
    for row in range(first, stop):
        (dot, exact), total = _merged_sums(x, row, y, row), x[3][row] + y[3][row]
        squared = total - 2 * dot
        out[row] = _finish(form, exact if squared < form.min_share * total else squared)


@jit.kernel()
def _squared_lengths(values: _Array, splits: _Array, out: _Array) -> None:
    for row in range(len(out)):
        out[row] = 0
        for at in range(splits[row], splits[row + 1]):
            out[row] += values[at] * values[at]
