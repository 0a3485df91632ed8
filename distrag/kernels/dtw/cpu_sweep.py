"""The table on the CPU, under any rule of `cpu_rules.py`, for 16 pairs of sequences at once.

Cell (i, j) of a pair's *table* is the cost of the best path that ends at frame i of x and frame j
of y. Each pair has one SIMD lane, and the 16 y sequences that run side by side are a *group*. Only
one row of the table is kept in memory. A *pass* moves that row down by four: it goes from left to
right, with four cells of each pair in registers.

Sequences differ in length. All y sequences start at column 0, and each pair's value is read at its
last column. All x sequences end in the last table row, and a shorter one is padded at the top with
NaN frames. The minimum treats NaN as "no path"; under a rule other than `Plain`, their cells are
set to infinity instead. The left border is 0 beside the padding, which gives the pair's first real
cell a corner to start from.

A pair with an empty sequence, a NaN or an infinity gets a meaningless value, which the caller
replaces. It does not affect the other lanes. In a search, such a frame of y only blocks its column.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distrag.kernels import jit
from distrag.kernels.dtw import cpu_rules, cpu_wide
from distrag.kernels.dtw.cpu_bands import BAND_ROWS, PASS_ROWS, load_panels, set_band
from distrag.kernels.dtw.cpu_costs import add_term, adds_onto_path, finish_cost
from distrag.kernels.lanes import (
    LANES,
    aligned,
    allocating_helper,
    helper,
    least,
    load,
    splat,
    store,
    where,
)

# A kernel's goal: DTW values, best subsequence matches, or the moves from which paths are traced.
VALUES, MATCHES, MOVES = range(3)

_Array = NDArray[Any]

# `pairs` has one of these records for each lane. x_row and y_row are row numbers in the batches.
# `repeats` is 1 in a spare lane, which has the same pair as the lane before it.
_PAIR_FIELDS = "x_row", "y_row", "x_start", "y_start", "x_length", "y_length", "radius", "repeats"
_PAIR: Any = np.dtype([(name, np.int64) for name in _PAIR_FIELDS])
# The rows of `limits`, a uint32 array with a column for each lane. _X_TOP is the table row of x's
# first frame. The window allows cell (i, j) if `origin + j - i <= span` in unsigned arithmetic,
# which tests both edges of the band at once.
_X_TOP, _BAND_ORIGIN, _BAND_SPAN, _Y_LENGTH = range(4)


class Kind(NamedTuple):
    """The options for which a kernel is specialised."""

    metric: int
    """An index into `METRICS`."""
    one_channel: bool
    windowed: bool
    goal: int
    starts_anywhere: bool
    """Whether a path may start at any frame of y, as in subsequence search."""
    is_wide: bool
    """Whether `cpu_wide.py` computes the local costs, for a band of table rows at a time."""
    is_plain: bool
    looks_back: bool


@functools.cache
def compile_sweep(kind: Kind) -> Callable[..., None]:
    """Return the kernel for `kind`. Numba compiles it on first use, and caches it on disk.

    The kernel's `x` and `y` are each (`for_rule`, row splits, window radii, `cpu_wide.side_of`).
    `groups` is a (groups, LANES) array of row numbers of y. Each group is compared with every row
    in `x_rows`. If `x_groups` is not empty, it gives each lane a separate row of x instead, and
    `x_rows` has one entry, which is ignored.

    The value of rows i and j goes to ``out[i * strides[0] + j * strides[1]]``. `extras` depends on
    the goal:

    - `VALUES`: empty.
    - `MATCHES`: ``(stops, ends)``. `stops` is indexed like `out`. `ends`, unless it is empty, gets
      the last column of each table, as a (rows of y, frames of x) matrix.
    - `MOVES`: ``(moves, starts)``, as described in `_save_moves`.
    """
    # Numba drops branches on a plain constant before it types them.
    goal, is_wide = kind.goal, kind.is_wide

    def sweep(
        rule: Any,
        x: Any,
        y: Any,
        groups: _Array,
        x_groups: _Array,
        x_rows: _Array,
        out: _Array,
        strides: tuple[int, int],
        extras: Any,
    ) -> None:
        width = (4 if kind.looks_back else 1) if kind.one_channel else x[0].shape[1]
        shares_x = len(x_groups) == 0
        xs, last_cells = aligned(PASS_ROWS * width, out), aligned(PASS_ROWS, out)
        pairs, limits = np.empty(LANES, _PAIR), np.empty((4, LANES), np.uint32)
        for number, group in enumerate(groups):
            columns = _assign_y(y, group, group if shares_x else x_groups[number], pairs, limits)
            if is_wide:
                ys, places = load_panels(y[3], pairs, columns, shares_x)
                band = aligned(BAND_ROWS * (columns + 1), out)
                tile = aligned(BAND_ROWS + cpu_wide.TILE_ROWS, out)
            else:
                ys = _load_y(y[0], pairs, columns)
            table_row = aligned(columns + 1, out)
            codes = aligned(columns if goal == MOVES else 0, limits)
            for x_row in x_rows:
                for lane in range(LANES):
                    _assign_x(pairs[lane], x_row if shares_x else x_groups[number, lane], x, y)
                rows, diagonals = _set_limits(kind.windowed, pairs, columns, limits)
                _set_top_border(kind.starts_anywhere, table_row)
                for i in range(0, rows, PASS_ROWS):
                    if not is_wide:
                        _load_x(x[0], width, pairs, i - rows, shares_x and i > 0, xs)
                    else:
                        if i % BAND_ROWS == 0:
                            panels, table = (ys, places, tile), (i, rows, columns, diagonals)
                            set_band(kind.metric, x[3], y[3], pairs, panels, table, band)
                        xs = band[i % BAND_ROWS * columns :]
                    place = limits, i, diagonals
                    last = _run_pass(kind, rule, xs, ys, width, place, table_row, codes)
                    if goal == MOVES:
                        _save_moves(codes, pairs, i - rows, *extras)
                    if goal == MATCHES and extras[1].size:
                        _save_ends(last, last_cells, pairs, i - rows, extras[1])
                for lane, pair in enumerate(pairs):
                    if pair.repeats:
                        continue
                    at, stop = pair.x_row * strides[0] + pair.y_row * strides[1], pair.y_length
                    if goal == MATCHES:
                        extras[0][at] = stop = _best_stop(table_row, lane, stop)
                    value = table_row[stop, lane]
                    out[at] = np.inf if goal == MATCHES and np.isnan(value) else value

    # Numba names the cache file and the symbols after the function, so each kind needs a name.
    sweep.__qualname__ = "sweep_" + "".join(str(int(option)) for option in kind)
    return jit.kernel()(sweep)  # type: ignore[no-any-return]


# Setting up the lanes


@helper
def _assign_y(y: Any, group: _Array, x_group: _Array, pairs: _Array, limits: _Array) -> int:
    """Give each lane its row of y, and return the greatest length."""
    splits, columns = y[1], 0
    for lane, row in enumerate(group):
        pair = pairs[lane]
        pair.y_row, pair.y_start = row, splits[row]
        pair.y_length = limits[_Y_LENGTH, lane] = splits[row + 1] - splits[row]
        pair.repeats = lane > 0 and row == group[lane - 1] and x_group[lane] == x_group[lane - 1]
        columns = max(columns, pair.y_length)
    return columns


@allocating_helper
def _load_y(frames: _Array, pairs: _Array, columns: int) -> Any:
    """Return `ys`, in which channel c of frame j is the vector ``ys[j * channels + c]``."""
    ys = aligned(max(columns, 1) * frames.shape[1], frames)
    for lane, pair in enumerate(pairs):
        for at, value in enumerate(frames[pair.y_start : pair.y_start + pair.y_length].flat):
            ys[at, lane] = value
    return ys


@helper
def _assign_x(pair: Any, row: int, x: Any, y: Any) -> None:
    """Complete a lane's record with its row of x."""
    splits, x_radii, y_radii = x[1], x[2], y[2]
    pair.x_row, pair.x_start, pair.x_length = row, splits[row], splits[row + 1] - splits[row]
    pair.radius = max(x_radii[row], y_radii[pair.y_row])


@helper
def band_of(x_length: int, y_length: int, radius: int) -> tuple[int, int]:
    """Return how far the window lets column j lie below row i, and how far above it."""
    return radius + max(0, x_length - y_length), radius + max(0, y_length - x_length)


@helper
def _set_limits(windowed: bool, pairs: _Array, columns: int, limits: _Array) -> tuple[int, Any]:
    """Fill `limits`. Return the table's rows, and the range of ``j - i`` that any lane needs."""
    rows = 0
    for pair in pairs:
        rows = max(rows, pair.x_length)
    rows += -rows % PASS_ROWS
    lowest, highest = (columns, -rows) if windowed else (-rows, columns)
    for lane, pair in enumerate(pairs):
        limits[_X_TOP, lane] = top = rows - pair.x_length
        if windowed:
            below, above = band_of(pair.x_length, pair.y_length, pair.radius)
            limits[_BAND_ORIGIN, lane], limits[_BAND_SPAN, lane] = top + below, below + above
            lowest, highest = min(lowest, -top - below), max(highest, above - top)
    return rows, (lowest, highest)


@helper
def _set_top_border(starts_anywhere: bool, table_row: _Array) -> None:
    """Make `table_row` the row above the table. Entry 0 is the left border, and j + 1 column j."""
    for j in range(len(table_row)):
        store(table_row, j, splat(0 if starts_anywhere or j == 0 else np.inf, table_row))


@helper
def _load_x(
    frames: _Array, channels: int, pairs: _Array, from_end: int, is_same: bool, xs: _Array
) -> None:
    """Copy a pass's four frames of x, which start at the negative index `from_end`, to `xs`.

    Channel c of the pass's frame r is the vector ``xs[r * channels + c]``.
    `is_same` says that all lanes have the same frames, and that none of them is padding.
    """
    if is_same:
        first = pairs[0].x_start + pairs[0].x_length + from_end
        for r in range(PASS_ROWS):
            for c in range(channels):
                store(xs, r * channels + c, splat(frames[np.uintp(first + r), c], xs))
    else:
        for lane, pair in enumerate(pairs):
            start, first = pair.x_start, pair.x_length + from_end
            for r in range(PASS_ROWS):
                for c in range(channels):
                    value = frames[np.uintp(start + first + r), c] if first + r >= 0 else np.nan
                    xs[r * channels + c, lane] = value


# The recurrence. Tuples of four hold one vector for each table row of a pass.


@helper
def _run_pass(
    kind: Kind,
    rule: Any,
    xs: _Array,
    ys: _Array,
    width: int,
    place: tuple[_Array, int, tuple[int, int]],
    table_row: _Array,
    codes: _Array,
) -> Any:
    """Advance `table_row` through table rows i to i + 3, and return their last cells.

    `width` is the number of vectors in a frame. `place` is the limits, i, and the range of
    ``j - i``. For `MOVES`, ``codes[j]`` gets the moves of column j.
    """
    (limits, i, diagonals), channels = place, width // 2 - 1 if kind.looks_back else width
    columns, zero, infinity = len(table_row) - 1, splat(0, xs), splat(np.inf, xs)
    start = min(max(i + diagonals[0], 0), columns)
    stop = min(i + PASS_ROWS + diagonals[1], columns)
    is_padding = _rows_above(load(limits, _X_TOP), i)
    zeros, infinities = (zero, zero, zero, zero), (infinity, infinity, infinity, infinity)
    corner, left = load(table_row, start), _where_each(is_padding, zeros, infinities)
    store(table_row, start, left[3])
    for j in range(start, stop):
        up, y = load(table_row, j + 1), load(ys, j * width if kind.one_channel else 0)
        cost = zeros if adds_onto_path(kind) else _local_costs(kind, xs, ys, width, channels, j)
        span = load(limits, _BAND_SPAN)
        band = load(limits, _BAND_ORIGIN) + splat(j - i, span), span
        column = kind, rule, (xs, ys, width, j, channels), y, band
        cell0 = _cell(column, 0, (corner, up, left[0]), cost[0], is_padding[0])
        cell1 = _cell(column, 1, (left[0], cell0, left[1]), cost[1], is_padding[1])
        cell2 = _cell(column, 2, (left[1], cell1, left[2]), cost[2], is_padding[2])
        cell3 = _cell(column, 3, (left[2], cell2, left[3]), cost[3], is_padding[3])
        cells = cell0, cell1, cell2, cell3
        store(table_row, j + 1, cell3)
        if kind.goal == MOVES:
            store(codes, j, _moves(corner, up, left, cells, span))
        if kind.goal == MATCHES:  # past the end of its y, a lane keeps its last column
            is_real = load(limits, _Y_LENGTH) > splat(j, span)
            cells = _where_each((is_real, is_real, is_real, is_real), cells, left)
        corner, left = up, cells
    return left


@helper
def _rows_above(top: Any, i: int) -> Any:
    """Tell for each of the table rows i to i + 3 whether it lies above the row `top`."""
    above0, above1 = top > splat(i, top), top > splat(i + 1, top)
    return above0, above1, top > splat(i + 2, top), top > splat(i + 3, top)


@helper
def _where_each(c: Any, a: Any, b: Any) -> Any:
    """Return ``where(c, a, b)`` for each of the four table rows."""
    first, second = where(c[0], a[0], b[0]), where(c[1], a[1], b[1])
    return first, second, where(c[2], a[2], b[2]), where(c[3], a[3], b[3])


@helper
def _cell(column: Any, row: int, before: Any, cost: Any, is_padding: Any) -> Any:
    """Return the cell in a `row` of the pass, from the three cells `before` it.

    `cost` is its local cost, unless `adds_onto_path`.
    """
    kind, rule, (xs, ys, width, j, channels), y, (place, span) = column
    x = load(xs, row * width if kind.one_channel else 0)
    pair = kind, x, y, cost, (xs, ys, row * width, j * width, channels)
    path = cpu_rules.apply(rule, before[0], before[1], before[2], pair)
    if not kind.is_plain:
        path = where(is_padding, splat(np.inf, path), path)
    if kind.windowed:
        return where(place - splat(row, span) > span, splat(np.inf, path), path)
    return where(is_padding, splat(0, path), path) if kind.starts_anywhere else path


@helper
def _moves(corner: Any, up: Any, left: Any, cells: Any, like: Any) -> Any:
    """Return the moves into one column's four cells, two bits each, in the dtype of `like`."""
    code = _move(corner, up, left[0], 1, like) + _move(left[0], cells[0], left[1], 4, like)
    code = code + _move(left[1], cells[1], left[2], 16, like)
    return code + _move(left[2], cells[2], left[3], 64, like)


@helper
def _move(diagonal: Any, up: Any, left: Any, unit: int, like: Any) -> Any:
    """Return `unit` times 0, 1 or 2, for the first of the three cells that is least."""
    best = least(least(diagonal, left), up)
    sideways = where(up > best, splat(2 * unit, like), splat(unit, like))
    return where(diagonal > best, sideways, splat(0, like))


@helper
def _local_costs(kind: Kind, xs: _Array, ys: _Array, width: int, channels: int, j: int) -> Any:
    """Return the local costs of the pass's four frames of x against frame j of y."""
    if kind.is_wide:  # `xs` has the costs themselves, as `set_band` lays them out.
        at = PASS_ROWS * j
        return load(xs, at), load(xs, at + 1), load(xs, at + 2), load(xs, at + 3)
    metric = kind.metric
    sum0 = sum1 = sum2 = sum3 = splat(0, xs)
    for c in range(channels):
        y = load(ys, j * width + c)
        sum0 = add_term(metric, sum0, load(xs, c), y)
        sum1 = add_term(metric, sum1, load(xs, width + c), y)
        sum2 = add_term(metric, sum2, load(xs, 2 * width + c), y)
        sum3 = add_term(metric, sum3, load(xs, 3 * width + c), y)
    first, second = finish_cost(metric, sum0), finish_cost(metric, sum1)
    return first, second, finish_cost(metric, sum2), finish_cost(metric, sum3)


# Results other than values


@helper
def _best_stop(table_row: _Array, lane: int, length: int) -> int:
    """Return j + 1 for the first column j whose cell in a lane's last row is least, NaN aside."""
    best = min(length, 1)
    for stop in range(2, length + 1):
        cell, least_cell = table_row[stop, lane], table_row[best, lane]
        best = stop if cell < least_cell or np.isnan(least_cell) else best
    return best


@helper
def _save_ends(cells: Any, buffer: _Array, pairs: _Array, from_end: int, ends: _Array) -> None:
    """Copy a pass's last cells to `ends`, by way of `buffer`. All lanes have the same row of x."""
    for r, cell in enumerate(cells):
        store(buffer, r, cell)
    first = pairs[0].x_length + from_end
    for r in range(max(-first, 0), PASS_ROWS):
        for lane, pair in enumerate(pairs):
            if not pair.repeats:
                ends[pair.y_row, pair.x_start + first + r] = buffer[r, lane]


@helper
def _save_moves(codes: _Array, pairs: _Array, from_end: int, moves: _Array, starts: _Array) -> None:
    """Copy the part of a pass's `codes` that lies in each pair's band to `moves`.

    A pair's moves start at ``starts[y_row]``. They are a matrix of bytes, as wide as the band,
    with a row for each pass, last pass first.
    """
    for lane, pair in enumerate(pairs):
        i = pair.x_length + from_end
        if i + PASS_ROWS > 0 and not pair.repeats:
            below, above = band_of(pair.x_length, pair.y_length, pair.radius)
            first, width = max(i - below, 0), min(below + above + PASS_ROWS, pair.y_length)
            place = starts[pair.y_row] + (-from_end // PASS_ROWS - 1) * width - first
            for j in range(first, min(first + width, pair.y_length)):
                moves[np.uintp(place + j)] = codes.flat[np.uintp(j * LANES + lane)]
