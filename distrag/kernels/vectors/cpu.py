"""Distances between dense vectors on the CPU: six queries against a *panel* of 16 at a time."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.kernels import jit
from distrag.kernels.dtw.cpu_costs import finish_cost
from distrag.kernels.dtw.sequences import METRICS, Sequences
from distrag.kernels.host import read_only, share_rows
from distrag.kernels.jit import helper
from distrag.kernels.lanes import LANES, aligned, all_lanes, load, multiply_add, splat, store
from distrag.kernels.top_k import Lists
from distrag.kernels.top_k import cpu as top_k
from distrag.kernels.vectors import panels_of

_Array = NDArray[Any]

_QUERIES = 6  # With AVX2, their sums take 12 of the 16 registers.
_TILE_BYTES = 1 << 15  # A *tile* of panels stays in the cache while a job's queries go past it.


def piece_count(x: Sequences, y: Sequences) -> int:
    """Return the number of pieces of `y` that keeps all cores busy."""
    return top_k.piece_count(len(x), _tiles(y)[0])


def compare(x: Sequences, y: Sequences, out: _Array, lists: Lists, root: bool) -> None:
    """Write all costs to `out` or, if that is empty, offer them or their roots to `lists`."""
    (tiles, per_tile), metric = _tiles(y), METRICS.index(x.metric)
    corpus = panels_of(y.frames, LANES), per_tile, len(y)
    run = functools.partial(_compare, metric, read_only(x.frames), corpus, out, lists, root)
    top_k.share_tiles(
        lambda *job: run(np.empty((_QUERIES, LANES), out.dtype), *job), len(x), tiles, lists.pieces
    )


def row_pairs(x: Sequences, y: Sequences, out: _Array) -> None:
    """Fill `out[i]` for row i of `x` and of `y`."""
    sides = METRICS.index(x.metric), read_only(x.frames), read_only(y.frames)
    share_rows(functools.partial(_row_pairs, *sides, out), x.row_splits, x.channels)


def _tiles(y: Sequences) -> tuple[int, int]:
    """Return the number of tiles, and of panels in each."""
    per_tile = max(_TILE_BYTES // (LANES * y.channels * y.frames.itemsize), 1)
    return -(-len(y) // (per_tile * LANES)), per_tile


@jit.kernel(_nrt=False)
def _compare(
    metric: int,
    x: _Array,
    corpus: tuple[_Array, int, int],
    out: _Array,
    lists: Lists,
    root: bool,
    sums: _Array,
    first: int,
    stop: int,
    piece: int,
    tiles: _Array,
) -> None:
    panels, per_tile, rows = corpus
    for tile in tiles:
        for top in range(first, stop, _QUERIES):
            for panel in range(tile * per_tile, min((tile + 1) * per_tile, len(panels))):
                _sum_squares(x[top:stop], panels[panel], sums)
                start, count = panel * LANES, min(rows - panel * LANES, LANES)
                for own, query in enumerate(range(top, min(top + _QUERIES, stop))):
                    costs = finish_cost(metric, load(sums, own))
                    store(sums, own, costs)
                    if out.size:
                        for lane in range(count):
                            out[np.uintp(query), np.uintp(start + lane)] = sums[own, lane]
                    elif not all_lanes(costs > splat(top_k.bound(lists, query, piece, root), x)):
                        for lane in range(count):
                            cost = sums[own, lane]
                            if not cost > top_k.bound(lists, query, piece, root):
                                distance = np.sqrt(cost) if root else cost
                                top_k.offer(lists, query, piece, distance, start + lane)


@helper
def _sum_squares(queries: _Array, panel: _Array, sums: _Array) -> None:
    """Store the squared distances of the first six queries from a panel's rows."""
    last = len(queries) - 1
    x0, x1, x2 = queries[0], queries[min(1, last)], queries[min(2, last)]
    x3, x4, x5 = queries[min(3, last)], queries[min(4, last)], queries[min(5, last)]
    sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = splat(0, sums)
    for c in range(len(panel)):
        y = load(panel, c)
        sum0, sum1, sum2 = _add(sum0, x0[c], y), _add(sum1, x1[c], y), _add(sum2, x2[c], y)
        sum3, sum4, sum5 = _add(sum3, x3[c], y), _add(sum4, x4[c], y), _add(sum5, x5[c], y)
    for own, total in enumerate((sum0, sum1, sum2, sum3, sum4, sum5)):
        store(sums, own, total)


@helper
def _add(total: Any, x: Any, y: Any) -> Any:
    difference = y - splat(x, y)
    return multiply_add(difference, difference, total)


@jit.kernel()
def _row_pairs(metric: int, x: _Array, y: _Array, out: _Array, first: int, stop: int) -> None:
    # All lanes have the same pair, which is then rounded just as in `_compare`.
    costs = aligned(1, x)
    for row in range(first, stop):
        total = splat(0, x)
        for c in range(x.shape[1]):
            total = _add(total, x[row, c], splat(y[row, c], x))
        store(costs, 0, finish_cost(metric, total))
        out[row] = costs[0, 0]
