"""Fill `Lists` on the CPU. lists.cuh is the same for the GPU."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.device import core_count, on_all_cores
from distrag.kernels import jit
from distrag.kernels.jit import helper
from distrag.kernels.top_k import Lists

_QUERIES_PER_JOB = 96
_JOBS_PER_CORE = 4


def piece_count(queries: int, tiles: int) -> int:
    """Return the number of pieces that gives every core enough jobs."""
    jobs = 1 if (cores := core_count()) == 1 else cores * _JOBS_PER_CORE
    return min(-(-jobs // -(-queries // _QUERIES_PER_JOB)), tiles)


def share_tiles(run: Callable[..., None], queries: int, tiles: int, pieces: int) -> None:
    """Call ``run(first query, stop, piece, the piece's tiles)`` on all cores.

    A piece's first tile comes first, since it wins ties. The others are shuffled: in order, rows
    that come ever nearer would all enter a list.
    """
    parts = np.array_split(np.arange(tiles), pieces)
    for part in parts:
        np.random.default_rng(0).shuffle(part[1:])
    on_all_cores(
        lambda job: run(job[0], min(job[0] + _QUERIES_PER_JOB, queries), *job[1]),
        list(itertools.product(range(0, queries, _QUERIES_PER_JOB), enumerate(parts))),
    )


@helper
def bound(lists: Lists, query: int, piece: int, squared: bool) -> float:
    """Return a distance, or a square, above which none can enter a list. It may be NaN."""
    worst = np.float64(lists.distances[query, piece, -1])
    return (worst * worst if squared else worst) * 1.000001 + 2e-38


@helper
def shuts_out(lists: Lists, query: int, piece: int, distance: Any, row: int) -> Any:
    """Tell whether no row from `row` on can enter a list, if it is at `distance` or more."""
    worst, worst_row = lists.distances[query, piece, -1], lists.rows[query, piece, -1]
    rounded = lists.distances.dtype.type(distance)
    return rounded > worst or (rounded == worst and 0 <= worst_row < row)


@helper
def offer(lists: Lists, query: int, piece: int, distance: Any, row: int) -> None:
    """Insert a row into a list, if it is among the best."""
    distances, rows = lists.distances[query, piece], lists.rows[query, piece]
    penalty = lists.x_penalties[query] + lists.y_penalties[row]
    distance = distances.dtype.type(min(distance, lists.ceiling) if penalty == 0 else penalty)
    is_left_out = len(lists.x_labels) and lists.x_labels[query] == lists.y_labels[row]
    if not is_left_out and _precedes(distance, row, distances, rows, len(rows) - 1):
        _insert(distance, row, distances, rows)


@jit.kernel(_nrt=False)
def _insert(distance: Any, row: int, distances: NDArray[Any], rows: NDArray[Any]) -> None:
    place = len(rows) - 1
    while place and _precedes(distance, row, distances, rows, place - 1):
        distances[place], rows[place] = distances[place - 1], rows[place - 1]
        place -= 1
    distances[place], rows[place] = distance, row


@helper
def _precedes(distance: Any, row: int, distances: NDArray[Any], rows: NDArray[Any], at: int) -> Any:
    other = distances[at]
    if rows[at] < 0 or distance < other:
        return True
    if distance > other:
        return False
    return row < rows[at] if np.isnan(distance) == np.isnan(other) else np.isnan(other)
