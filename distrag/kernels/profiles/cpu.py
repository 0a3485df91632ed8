"""Distance profiles on the CPU, for 16 pieces or 16 spans at once, one in each SIMD lane.

Cell (i, j) of the table is the cost of the best path that ends at frame i of the query and frame j
of the corpus. A kernel goes from column to column, and keeps only the last one or two.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distrag.device import core_count, on_all_cores
from distrag.kernels import jit, segments
from distrag.kernels.dtw import cpu_wide
from distrag.kernels.dtw.cpu_costs import add_term, adds_onto_path, finish_cost
from distrag.kernels.dtw.sequences import METRICS, Sequences
from distrag.kernels.host import read_only
from distrag.kernels.jit import helper
from distrag.kernels.lanes import LANES, aligned, converted, least, load, splat, sqrt, store, where
from distrag.kernels.profiles.pieces import BEFORE_THE_PIECE, LEAST_PEAK

_Array = NDArray[Any]

_JOBS_PER_CORE = 4
_MIN_CELLS_PER_JOB = 1 << 22  # these take about as long as waking a thread
_MIN_RUN_UPS_PER_PIECE = 8
_SPANS_PER_COPY = 64 * LANES
_COLUMNS_PER_CHECK = 4


class _Kind(NamedTuple):
    """The options for which a kernel is specialised."""

    metric: int
    one_channel: bool
    limit_slope: bool = False
    with_starts: bool = False
    is_wide: bool = False


def piece_count(x: Sequences, frames: int, run_up: int, is_warped: bool) -> int:
    """Return how many pieces each query needs to use all lanes and, if they are long, all cores."""
    groups = min(-(-core_count() // len(x)), frames // (LANES * _MIN_RUN_UPS_PER_PIECE * run_up))
    return LANES * max(groups, 1)


def minima(matrix: _Array, cuts: NDArray[np.int64], starts: Any) -> tuple[_Array, _Array]:
    """Return the result of `least_in_parts`. The last of the `cuts` is the matrix's width."""
    if starts is not None:
        matrix = np.where(starts == BEFORE_THE_PIECE, matrix, np.inf)
    height, width = (matrix := matrix[:, cuts[0] :]).shape
    splits = np.append(np.arange(height)[:, None] * width + cuts[:-1] - cuts[0], matrix.size)
    values, places = segments.extreme_at(matrix.reshape(-1, 1), splits, largest=False)
    return values.reshape(height, -1), places.reshape(height, -1) + cuts[:-1]


def warped(
    x: Sequences, y: Sequences, pieces: _Array, limit_slope: bool, sums: _Array, starts: Any
) -> None:
    """Write each piece's part of a profile to `sums`, and the matches' `starts` unless None."""
    kind = _Kind(
        METRICS.index(x.metric), x.channels == 1, limit_slope, starts is not None, x.is_wide
    )
    starts = np.empty(0, np.int32) if starts is None else starts
    _run(
        _compile_warped(kind),
        x,
        y,
        _in_groups(pieces),
        sums,
        starts,
        tuple(map(cpu_wide.side_of, (x, y))),
    )


def standardized(x: Sequences, y: Sequences, pieces: _Array, limits: _Array, sums: _Array) -> None:
    """Write each piece's part of a profile of z-normalised spans to `sums`."""
    radii = x.lengths if x.radii is None else x.radii.astype(np.int64)
    kernel = _compile_standardized(_Kind(METRICS.index(x.metric), x.channels == 1))
    _run(kernel, x, y, pieces, sums, read_only(radii), read_only(limits))


def _in_groups(pieces: _Array) -> Any:
    """Return a matrix of pieces, in which each row has one query and pieces of similar lengths."""
    pieces = pieces[np.lexsort((pieces["stop"] - pieces["first"], pieces["query"]))]
    ends = np.searchsorted(pieces["query"], pieces["query"], side="right")
    heads = np.flatnonzero(
        (np.arange(len(pieces)) - np.searchsorted(pieces["query"], pieces["query"])) % LANES == 0
    )
    # Spare lanes repeat their query's last piece, and write its values again.
    return pieces[np.minimum(heads[:, None] + np.arange(LANES), ends[heads, None] - 1)]


def _run(kernel: Any, x: Sequences, y: Sequences, work: _Array, *others: Any) -> None:
    """Deal the items of `work`, which are pieces or rows of pieces, to all cores."""
    cells = int((x.lengths[work["query"]] * (work["stop"] - work["first"])).sum()) * x.channels
    count = min(len(work), core_count() * _JOBS_PER_CORE, cells // _MIN_CELLS_PER_JOB + 1)
    sides = tuple(map(read_only, (x.frames, x.row_splits, y.frames, y.walls)))
    on_all_cores(lambda job: kernel(*sides, work[job::count].copy(), *others), range(count))


@functools.cache
def _compile_warped(kind: _Kind) -> Callable[..., None]:
    # Numba drops branches on a plain constant before it types them.
    is_wide, limit_slope = kind.is_wide, kind.limit_slope

    @jit.kernel(kind)
    def warped(
        x: _Array,
        splits: _Array,
        y: _Array,
        walls: _Array,
        groups: _Array,
        sums: _Array,
        starts: _Array,
        wide_sides: Any,
    ) -> None:
        frames, here = aligned(y.shape[1] + is_wide, y), aligned(1, starts)
        next_walls = aligned(1, walls)[0]  # as positions in `walls`
        for group in groups:
            query, width = x[splits[group[0].query] : splits[group[0].query + 1]], 0
            for lane, piece in enumerate(group):
                next_walls[lane] = _count_below(walls, piece.first)
                width = max(width, piece.stop - piece.first)
            # The last two columns. Each has the cells, and the starts of their paths.
            m, costs = len(query), aligned(len(query) + cpu_wide.TILE_ROWS, y)
            last, older = (aligned(m, y), aligned(m, starts)), (aligned(m, y), aligned(m, starts))
            for i in range(m):
                store(last[1], i, splat(BEFORE_THE_PIECE, starts))
                store(older[1], i, splat(BEFORE_THE_PIECE, starts))
            for column in range(width):
                for lane, piece in enumerate(group):
                    # A lane that has reached its stop repeats its last frame, and writes nothing.
                    here[0, lane] = j = min(piece.first + column, piece.stop - 1)
                    for c in range(1 if kind.one_channel else 0 if is_wide else y.shape[1]):
                        frames[c, lane] = y[np.uintp(j), c]
                    while walls[np.uintp(next_walls[lane])] <= j:
                        next_walls[lane] += 1
                        for i in range(m):
                            last[0][i, lane] = older[0][i, lane] = np.inf
                if is_wide:
                    (wide_x, wide_y), first = wide_sides, splits[group[0].query]
                    cpu_wide.pack(wide_y, here[0], frames)
                    cpu_wide.panel_costs(
                        kind.metric, wide_x, first, first + m, wide_y, here[0], frames, costs
                    )
                else:
                    _set_costs(kind, query, frames, 0, m, costs)
                if limit_slope:
                    _limited_column(kind, (query, frames, costs), load(here, 0), last, older)
                else:
                    _free_column(kind, (query, frames, costs), load(here, 0), last, older)
                last, older = older, last
                for lane, piece in enumerate(group):
                    if piece.cut <= piece.first + column < piece.stop:
                        at = np.uintp(piece.offset + piece.first + column - piece.cut)
                        sums[at] = last[0][m - 1, lane] if last[0][m - 1, lane] < np.inf else np.inf
                        if kind.with_starts:
                            starts[at] = last[1][m - 1, lane]

    return warped  # type: ignore[no-any-return]


@helper
def _limited_column(kind: _Kind, local: Any, here: Any, last: Any, older: Any) -> None:
    """Overwrite the `older` column with the next one, which is at the frames `here`.

    A path comes from (i - 1, j - 1), from (i - 1, j - 2), or from (i - 2, j - 1) by way of
    (i - 1, j). Ties go to the first of these.
    """
    cells, starts = older
    skip, skip_start = load(cells, 0), load(starts, 0)
    steep, steep_start = splat(np.inf, cells), here
    store(cells, 0, _extended(kind, local, splat(0, cells), 0))
    store(starts, 0, here)
    for i in range(1, len(cells)):
        diagonal, next_skip = load(last[0], i - 1), load(cells, i)
        flat = least(diagonal, skip)
        store(cells, i, _extended(kind, local, least(flat, steep), i))
        if kind.with_starts:
            start = where(diagonal > skip, skip_start, load(last[1], i - 1))
            start = where(flat > steep, steep_start, start)
            skip_start, steep_start = load(starts, i), load(last[1], i - 1)
            store(starts, i, start)
        skip, steep = next_skip, _extended(kind, local, diagonal, i)


@helper
def _free_column(kind: _Kind, local: Any, here: Any, last: Any, older: Any) -> None:
    """Overwrite the `older` column with the next one. Ties go to the diagonal, then to i - 1."""
    cells, starts = older
    cell, start = _extended(kind, local, splat(0, cells), 0), here
    store(cells, 0, cell)
    store(starts, 0, start)
    for i in range(1, len(cells)):
        diagonal, left = load(last[0], i - 1), load(last[0], i)
        if kind.with_starts:
            start = where(diagonal > cell, start, load(last[1], i - 1))
            start = where(least(diagonal, cell) > left, load(last[1], i), start)
            store(starts, i, start)
        cell = _extended(kind, local, least(least(diagonal, left), cell), i)
        store(cells, i, cell)


@functools.cache
def _compile_standardized(kind: _Kind) -> Callable[..., None]:
    @jit.kernel(kind)
    def standardized(
        x: _Array,
        splits: _Array,
        y: _Array,
        walls: _Array,
        pieces: _Array,
        sums: _Array,
        radii: _Array,
        limits: _Array,
    ) -> None:
        for piece in pieces:
            query, channels = x[splits[piece.query] : splits[piece.query + 1]], y.shape[1]
            m, radius, limit = len(query), radii[piece.query], limits[piece.query]
            copy, results = np.zeros((channels, _SPANS_PER_COPY + m)), aligned(1, y)
            moments, cells = aligned(3 * channels, copy), aligned(m, y)
            local, wall = (
                (query, aligned(channels, y), aligned(m, y)),
                _count_below(walls, piece.cut + 1),
            )
            for cut in range(piece.cut, piece.stop, _SPANS_PER_COPY):
                count, first = min(_SPANS_PER_COPY, piece.stop - cut), cut - m + 1
                for j in range(max(first, 0), cut + count):
                    for c in range(channels):
                        copy[c, j - first] = y[j, c]
                for span in range(0, count, LANES):
                    _set_moments(copy, span, m, y.itemsize == 8, moments)
                    _banded(kind, local, (copy, span, moments), radius, limit, cells, results)
                    for lane in range(min(LANES, count - span)):
                        j, value = cut + span + lane, results[0, lane]
                        while walls[wall] <= j:
                            wall += 1
                        is_match = walls[wall - 1] <= j - m + 1 and value <= limit
                        sums[piece.offset + j - piece.cut] = value if is_match else np.inf

    return standardized  # type: ignore[no-any-return]


@helper
def _set_moments(copy: _Array, span: int, m: int, is_double: bool, moments: _Array) -> None:
    """Store each channel's unit, mean and inverse deviation, for the 16 spans from `span` on.

    Values are measured from their span's first frame, so a large offset does not cancel.
    """
    zero, one, count = splat(0, copy), splat(1, copy), splat(m, copy)
    for c in range(len(copy)):
        origin, peak = load(copy[c, span:], 0), splat(LEAST_PEAK if is_double else 1, copy)
        for j in range(span, span + m if is_double else span):
            size = abs(load(copy[c, j:], 0) - origin)
            peak = where(size > peak, size, peak)
        unit, total, squares = one / peak, zero, zero
        for j in range(span, span + m):
            shifted = (load(copy[c, j:], 0) - origin) * unit
            total, squares = total + shifted, squares + shifted * shifted
        mean = total / count
        variance = squares / count - mean * mean
        store(moments, 3 * c, unit)
        store(moments, 3 * c + 1, mean)
        store(moments, 3 * c + 2, where(variance > zero, one / sqrt(variance), zero))


@helper
def _banded(
    kind: _Kind, local: Any, spans: Any, radius: int, limit: float, cells: _Array, results: _Array
) -> None:
    """Store the DTW sums of 16 spans in `results`, or give up once all are over the limit."""
    (query, frames, costs), (copy, span, moments) = local, spans
    m, infinity = len(query), splat(np.inf, cells)
    for i in range(min(radius + 1, m)):
        store(cells, i, infinity)
    for j in range(m):
        for c in range(1 if kind.one_channel else len(copy)):
            shifted = load(copy[c, span + j :], 0) - load(copy[c, span:], 0)
            centred = shifted * load(moments, 3 * c) - load(moments, 3 * c + 1)
            score = centred * load(moments, 3 * c + 2)
            store(frames, c, converted(score, frames))
        first, stop = max(j - radius, 0), min(j + radius + 1, m)
        _set_costs(kind, query, frames, first, stop, costs)
        if j + radius < m:  # This row has just entered the window.
            store(cells, j + radius, infinity)
        diagonal = load(cells, first - 1) if first else splat(np.inf if j else 0, cells)
        cell = lowest = infinity
        for i in range(first, stop):
            left = load(cells, i)
            cell = _extended(kind, local, least(least(diagonal, left), cell), i)
            store(cells, i, cell)
            diagonal, lowest = left, least(lowest, cell)
        if j % _COLUMNS_PER_CHECK == 0:
            store(results, 0, lowest)
            if _count_up_to(results[0], limit) == 0:
                return
    store(results, 0, load(cells, m - 1))


@helper
def _set_costs(
    kind: _Kind, query: _Array, frames: _Array, first: int, stop: int, costs: _Array
) -> None:
    """Store the local costs of some of the query's frames against each lane's frame."""
    if adds_onto_path(kind):
        return
    metric, last = kind.metric, stop - 1
    for i in range(first, stop, 4):  # Four sums at once hide the latency of each addition.
        rows = i, min(i + 1, last), min(i + 2, last), min(i + 3, last)
        x0, x1, x2, x3 = query[rows[0]], query[rows[1]], query[rows[2]], query[rows[3]]
        sum0 = sum1 = sum2 = sum3 = splat(0, costs)
        for c in range(len(frames)):
            y = load(frames, c)
            sum0 = add_term(metric, sum0, splat(x0[c], y), y)
            sum1 = add_term(metric, sum1, splat(x1[c], y), y)
            sum2 = add_term(metric, sum2, splat(x2[c], y), y)
            sum3 = add_term(metric, sum3, splat(x3[c], y), y)
        store(costs, rows[0], finish_cost(metric, sum0))
        store(costs, rows[1], finish_cost(metric, sum1))
        store(costs, rows[2], finish_cost(metric, sum2))
        store(costs, rows[3], finish_cost(metric, sum3))


@helper
def _extended(kind: _Kind, local: Any, path: Any, i: int) -> Any:
    """Return `path` plus the cost of the query's frame i. `local` is (query, frames, costs)."""
    query, frames, costs = local
    if adds_onto_path(kind):
        return add_term(kind.metric, path, splat(query.flat[np.uintp(i)], path), load(frames, 0))
    return path + load(costs, i)


@helper
def _count_up_to(values: _Array, limit: float) -> int:
    count = 0
    for lane in range(LANES):
        count += values[lane] <= limit
    return count


@helper
def _count_below(ordered: _Array, value: int) -> int:
    """Return ``np.searchsorted(ordered, value)``, which would take a second to compile."""
    low, high = 0, len(ordered)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if ordered[middle] < value else (low, middle)
    return low
