"""The table on the CPU, under any rule of `cpu_rules.py`, for 16 pairs of sequences at once.

Cell (i, j) of a pair's *table* is the cost of the best path that ends at frame i of x and frame j
of y. Each pair has one SIMD lane, and the 16 y sequences that run side by side are a *group*. Only
one row of the table is kept in memory. A *pass* moves that row down by four: it goes from left to
right, with four cells of each pair in registers.

Sequences differ in length. All y sequences start at column 0, and each pair's value is read at its
last column. All x sequences end in the last table row, and a shorter one is padded at the top with
NaN frames. For values under `Plain`, the minimum treats NaN as "no path"; otherwise their cells are
set to the top border. The left border is 0 beside the padding, which gives the pair's first real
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
from distrag.kernels.dtw.sequences import METRICS, PLAIN, Sequences
from distrag.kernels.jit import helper
from distrag.kernels.lanes import LANES, aligned, least, load, splat, store, where

# A kernel's goal: DTW values, best subsequence matches, or the moves from which paths are traced.
VALUES, MATCHES, MOVES = range(3)
WORD_COLUMNS = 4  # The moves of a pass's column take a byte, and are kept in words of 32 bits.

_Array = NDArray[Any]

# `pairs` has one of these records for each lane. x_row and y_row are row numbers in the batches.
# `repeats` is 1 in a spare lane, which has the same pair as the lane before it.
_PAIR_FIELDS = "x_row", "y_row", "x_start", "y_start", "x_length", "y_length", "radius", "repeats"
PAIR: Any = np.dtype([(name, np.int64) for name in _PAIR_FIELDS])
# The rows of `limits`, a uint32 array with a column for each lane. X_TOP is the table row of x's
# first frame. The window allows cell (i, j) if `origin + j - i <= span` in unsigned arithmetic,
# which tests both edges of the band at once.
X_TOP, BAND_ORIGIN, BAND_SPAN, _Y_LENGTH = range(4)


class Kind(NamedTuple):
    """The options for which a kernel is specialised."""

    metric: int
    """An index into `METRICS`."""
    one_channel: bool
    windowed: bool
    goal: int
    is_wide: bool
    """Whether `cpu_wide.py` computes the local costs, for a band of table rows at a time."""
    looks_back: bool

    @classmethod
    def of(cls, x: Sequences, goal: int = VALUES) -> Kind:
        """Return the kind for a batch."""
        metric, windowed = METRICS.index(x.metric), x.radii is not None
        return cls(metric, x.channels == 1, windowed, goal, x.is_wide, x.rule.looks_back)


def radii_of(side: Sequences) -> NDArray[np.int64]:
    """Return each row's window radius. With no window, it is the row's length."""
    return side.lengths if side.radii is None else side.radii.astype(np.int64)


@functools.cache
def compile_sweep(kind: Kind, rule_name: str) -> Callable[..., None]:
    """Return the kernel for `kind`. Numba compiles it on first use, and caches it on disk.

    The kernel's `x` and `y` are each (`for_rule`, row splits, window radii, `cpu_wide.side_of`).
    `groups` is a (groups, LANES) array of row numbers of y. Each group is compared with every row
    in `x_rows`. If `x_groups` is not empty, it gives each lane a separate row of x instead, and
    `x_rows` is ``[-1]``. `above` is the top border: 0 if a path may start at any frame of y, as
    in subsequence search, and otherwise infinity.

    The value of rows i and j goes to ``out[i * strides[0] + j * strides[1]]``. `extras` depends on
    the goal:

    - `VALUES`: empty.
    - `MATCHES`: ``(stops, ends)``. `stops` is indexed like `out`. `ends`, unless it is empty, gets
      the last column of each table, as a (rows of y, frames of x) matrix.
    - `MOVES`: ``(moves, starts)``, as described in `_save_moves`.
    """
    # Numba drops branches on a plain constant before it types them.
    goal, windowed, is_wide = kind.goal, kind.windowed, kind.is_wide
    run_pass = pass_for(kind, rule_name)

    @jit.kernel(kind)
    def sweep(
        rule: Any,
        x: Any,
        y: Any,
        groups: _Array,
        x_groups: _Array,
        x_rows: _Array,
        above: float,
        out: _Array,
        strides: tuple[int, int],
        extras: Any,
    ) -> None:
        width = (4 if kind.looks_back else 1) if kind.one_channel else x[0].shape[1]
        shares_x = len(x_groups) == 0
        xs, last_cells = aligned(PASS_ROWS * width, out), aligned(PASS_ROWS, out)
        # If LLVM knew the number of pairs, it would spend long on unrolling each loop over them.
        pairs, limits = aligned(1, PAIR)[0, : groups.shape[1]], aligned(4, np.uint32)
        for number in range(len(groups)):
            x_group = groups[number] if shares_x else x_groups[number]
            columns = _assign_y(y[1], groups[number], x_group, pairs, limits)
            if is_wide:
                ys, places = load_panels(y[3], pairs, columns, shares_x)
                band = aligned(BAND_ROWS * (columns + 1), out)
                tile = aligned(BAND_ROWS + cpu_wide.TILE_ROWS, out)
            else:
                ys = aligned(columns * width + 1, out)
                load_y(y[0], pairs, ys)
            table_row = aligned(columns + 1, out)
            codes = aligned(columns if goal == MOVES else 0, limits)
            for x_row in x_rows:
                rows = _assign_x(x[1], x_group, x_row, pairs, limits)
                diagonals = -rows, columns
                if windowed:
                    diagonals = _set_bands((x[2], y[2]), pairs, rows, columns, limits)
                for j in range(columns + 1):  # Entry 0 is the left border, and j + 1 column j.
                    store(table_row, j, splat(above if j else 0, out))
                for i in range(0, rows, PASS_ROWS):
                    if not is_wide:
                        load_x(x[0], width, pairs, i - rows, shares_x and i > 0, xs)
                    else:
                        if i % BAND_ROWS == 0:
                            panels, table = (ys, places, tile), (i, rows, columns, diagonals)
                            set_band(kind.metric, x[3], y[3], pairs, panels, table, band)
                        xs = band[i % BAND_ROWS * columns :]
                    left = _left_border(load(limits, X_TOP), i, splat(0, out))
                    place, borders = (limits, i, diagonals), (above, left)
                    last = run_pass(kind, rule, xs, ys, width, place, borders, table_row, codes)
                    if goal == MOVES:
                        _save_moves(codes, pairs, i - rows, extras[0], extras[1])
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

    return sweep  # type: ignore[no-any-return]


# Setting up the lanes


@helper
def _assign_y(splits: _Array, group: _Array, x_group: _Array, pairs: _Array, limits: _Array) -> int:
    """Give each lane its row of y, and return the greatest length."""
    columns = 0
    for lane, row in enumerate(group):
        pair = pairs[lane]
        pair.y_row, pair.y_start = row, splits[row]
        pair.y_length = limits[_Y_LENGTH, lane] = splits[row + 1] - splits[row]
        pair.repeats = (lane > 0) & (row == group[lane - 1]) & (x_group[lane] == x_group[lane - 1])
        columns = max(columns, pair.y_length)
    return columns


@helper
def load_y(frames: _Array, pairs: _Array, ys: _Array) -> None:
    """Fill `ys`, in which channel c of frame j is the vector ``ys[j * channels + c]``."""
    values, channels = frames.flat, frames.shape[1]
    for lane, pair in enumerate(pairs):
        for at in range(pair.y_length * channels):
            ys[at, lane] = values[pair.y_start * channels + at]


@helper
def _assign_x(splits: _Array, x_group: _Array, x_row: int, pairs: _Array, limits: _Array) -> int:
    """Give each lane `x_row`, or if that is -1 its row in `x_group`. Return the table's rows."""
    rows = 0
    for lane, pair in enumerate(pairs):
        pair.x_row = row = x_group[lane] if x_row < 0 else x_row
        pair.x_start = splits[row]
        pair.x_length = pair.radius = splits[row + 1] - splits[row]  # which allows every cell
        rows = max(rows, pair.x_length)
    rows += -rows % PASS_ROWS
    for lane, pair in enumerate(pairs):
        limits[X_TOP, lane] = rows - pair.x_length
    return rows


@helper
def band_of(x_length: int, y_length: int, radius: int) -> tuple[int, int]:
    """Return how far the window lets column j lie below row i, and how far above it."""
    return radius + max(0, x_length - y_length), radius + max(0, y_length - x_length)


@helper
def _set_bands(
    radii: Any, pairs: _Array, rows: int, columns: int, limits: _Array
) -> tuple[int, int]:
    """Enter each lane's window in `limits`. Return the range of ``j - i`` that any lane needs."""
    lowest, highest = columns, -rows
    for lane, pair in enumerate(pairs):
        pair.radius = max(radii[0][pair.x_row], radii[1][pair.y_row])
        below, above = band_of(pair.x_length, pair.y_length, pair.radius)
        top = rows - pair.x_length
        limits[BAND_ORIGIN, lane], limits[BAND_SPAN, lane] = top + below, below + above
        lowest, highest = min(lowest, -top - below), max(highest, above - top)
    return lowest, highest


@helper
def load_x(
    frames: _Array, channels: int, pairs: _Array, from_end: int, is_same: bool, xs: _Array
) -> None:
    """Copy a pass's four frames of x, which start at the negative index `from_end`, to `xs`.

    Channel c of the pass's frame r is the vector ``xs[r * channels + c]``.
    `is_same` says that all lanes have the same frames, and that none of them is padding.
    """
    values = frames.flat
    if is_same:
        origin = (pairs[0].x_start + pairs[0].x_length + from_end) * channels
        for at in range(PASS_ROWS * channels):
            store(xs, at, splat(values[origin + at], xs))
    else:
        for lane, pair in enumerate(pairs):
            start, first = pair.x_start * channels, (pair.x_length + from_end) * channels
            for at in range(PASS_ROWS * channels):
                xs[np.uintp(at), lane] = values[start + first + at] if first + at >= 0 else np.nan


# The recurrence. Tuples of four hold one vector for each table row of a pass. The rows are written
# out, since LLVM would not unroll a loop over them under the larger rules.


@helper
def _left_border(top: Any, i: int, corner: Any) -> Any:
    """Return the border beside table rows i to i + 3: `corner` beside padding, or else infinity."""
    cells, infinity = (corner, corner, corner, corner), splat(np.inf, corner)
    for row in range(i, i + PASS_ROWS):
        cells = cells[1], cells[2], cells[3], where(top > splat(row, top), corner, infinity)
    return cells


def pass_for(kind: Kind, rule_name: str) -> Any:
    """Return the helper that runs one pass, for `kind` and a class in `cpu_rules.py`."""
    return _pass_for(kind.goal, kind.windowed, not adds_onto_path(kind), rule_name)


@functools.cache
def _pass_for(goal: int, windowed: bool, has_costs: bool, rule_name: str) -> Any:
    cell_of = helper(getattr(cpu_rules, rule_name).cell)
    sets_padding = goal != VALUES or rule_name != PLAIN.name

    @helper
    def cell_at(column: Any, r: int, diagonal: Any, up: Any, left: Any, cost: Any) -> Any:
        """Return the cell in row r of the pass. `cost` is its local cost, if `has_costs`."""
        kind, rule, xs, ys, width, channels, i, j, y, top, above, offset, span = column
        x = load(xs, r * width if kind.one_channel else 0)
        pair = kind, x, y, cost, (xs, ys, r * width, j * width, channels)
        cell = cell_of(rule, diagonal, up, left, pair)
        if sets_padding:
            border = splat(np.inf if goal == VALUES else above, cell)
            cell = where(top > splat(i + r, top), border, cell)
        if windowed:
            cell = where(offset - splat(r, span) > span, splat(np.inf, cell), cell)
        return cell

    @helper
    def run_pass(
        kind: Kind,
        rule: Any,
        xs: _Array,
        ys: _Array,
        width: int,
        place: tuple[_Array, int, tuple[int, int]],
        borders: tuple[float, Any],
        table_row: _Array,
        codes: _Array,
    ) -> Any:
        """Advance `table_row` through table rows i to i + 3, and return their last cells.

        `width` is the number of vectors in a frame. `place` is the limits, i, and the range of
        ``j - i``. `borders` is the value above the table, and the four cells on the left. For
        `MOVES`, ``codes[j]`` gets the moves of columns j - 3 to j, the last in its lowest byte.
        """
        (limits, i, diagonals), (above, left) = place, borders
        channels, top = width // 2 - 1 if kind.looks_back else width, load(limits, X_TOP)
        start, stop, offset, span = 0, len(table_row) - 1, top, load(limits, BAND_SPAN)
        if windowed:
            start = min(max(i + diagonals[0], 0), stop)
            stop = min(i + PASS_ROWS + diagonals[1], stop)
            offset = load(limits, BAND_ORIGIN) + splat(start - i, span)
        corner, word = load(table_row, start), splat(0, span)
        store(table_row, start, left[3])
        for j in range(start, stop):
            up, y = load(table_row, j + 1), load(ys, j * width if kind.one_channel else 0)
            costs = _local_costs(kind, xs, ys, width, channels, j) if has_costs else left
            column = kind, rule, xs, ys, width, channels, i, j, y, top, above, offset, span
            cell0 = cell_at(column, 0, corner, up, left[0], costs[0])
            cell1 = cell_at(column, 1, left[0], cell0, left[1], costs[1])
            cell2 = cell_at(column, 2, left[1], cell1, left[2], costs[2])
            cells = cell0, cell1, cell2, cell_at(column, 3, left[2], cell2, left[3], costs[3])
            store(table_row, j + 1, cells[3])
            if goal == MOVES:
                word = word << splat(8, span) | _moves(corner, up, left, cells, span)
                store(codes, j, word)
            if goal == MATCHES:  # past the end of its y, a lane keeps its last column
                cells = _where_each(load(limits, _Y_LENGTH) > splat(j, span), cells, left)
            corner, left, offset = up, cells, offset + splat(1, span)
        return left

    return run_pass


@helper
def _where_each(c: Any, a: Any, b: Any) -> Any:
    return where(c, a[0], b[0]), where(c, a[1], b[1]), where(c, a[2], b[2]), where(c, a[3], b[3])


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
def moves_layout(x_length: int, y_length: int, radius: int, i: int) -> tuple[int, int]:
    """Return a pair's words of moves in each pass, and the last column of the pass from row i."""
    below, above = band_of(x_length, y_length, radius)
    words = -(-min(below + above + PASS_ROWS, y_length) // WORD_COLUMNS)
    return words, min(i + PASS_ROWS + above, y_length) - 1


@helper
def _save_moves(codes: _Array, pairs: _Array, from_end: int, moves: _Array, starts: _Array) -> None:
    """Copy the part of a pass's `codes` that lies in each pair's band to `moves`.

    A pair's moves start at ``starts[y_row]``. They are a matrix of words, as wide as the band,
    with a row for each pass. The last pass comes first, and so does its last column.
    """
    for lane, pair in enumerate(pairs):
        i = pair.x_length + from_end
        if i + PASS_ROWS > 0 and not pair.repeats:
            words, last = moves_layout(pair.x_length, pair.y_length, pair.radius, i)
            place = starts[pair.y_row] + (-from_end // PASS_ROWS - 1) * words
            for word in range(min(words, last // WORD_COLUMNS + 1)):
                moves.flat[place + word] = codes.flat[(last - word * WORD_COLUMNS) * LANES + lane]
