"""A long pair on all lanes and cores of the CPU, by the passes of `cpu_sweep.py`.

The table's columns are cut into *strips*, one for each lane, and 16 strips are a *slab*. A lane
runs one pass behind the lane on its left, whose last cells are its border. To the sweep, that is a
row of x with more padding at the top. Slabs follow each other in the same way on several threads, a
block of rows apart. A cell has the same operands as in the sweep, and so the same bits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.device import core_count, on_all_cores
from distrag.kernels import jit
from distrag.kernels.dtw import cpu_wide
from distrag.kernels.dtw.cpu_bands import BAND_ROWS, PASS_ROWS, load_panels, set_band
from distrag.kernels.dtw.cpu_rules import rule_of
from distrag.kernels.dtw.cpu_sweep import (
    BAND_ORIGIN,
    BAND_SPAN,
    PAIR,
    X_TOP,
    Kind,
    band_of,
    load_x,
    load_y,
    pass_for,
    radii_of,
)
from distrag.kernels.dtw.sequences import Sequences
from distrag.kernels.host import read_only
from distrag.kernels.lanes import LANES, aligned, load, store

_Array = NDArray[Any]
_Rows = NDArray[np.int64]

_MIN_CELLS = 1 << 26  # A cell counts once for each channel, here and in the next line.
_MIN_CELLS_PER_BLOCK = 1 << 22
_MIN_BLOCK_ROWS = 4 * BAND_ROWS
_BLOCKS_PER_CORE = 4
_MIN_SLABS = 4  # across a window. With fewer, too much of each lies outside it.
_MIN_COLUMNS = _MIN_SLABS * LANES * LANES
_MAX_STRIP_COLUMNS = 512
_LAG = (LANES - 1) * PASS_ROWS  # of a slab's last lane behind its first


def may_be_long(x: Sequences, y: Sequences) -> bool:
    """Tell at little cost whether `are_long` can hold for any pair of two batches."""
    if len(x.frames) * len(y.frames) * x.channels < _MIN_CELLS:
        return False
    return int(x.lengths.max()) * int(y.lengths.max()) * x.channels >= _MIN_CELLS


def are_long(x: Sequences, y: Sequences, x_rows: _Rows, y_rows: _Rows) -> NDArray[np.bool_]:
    """Tell which pairs would, in one lane, take four times as long as all pairs spread evenly."""
    n, m = x.lengths[x_rows], y.lengths[y_rows]
    radii = np.maximum(radii_of(x)[x_rows], radii_of(y)[y_rows])
    columns = np.minimum(2 * radii + abs(n - m) + 1, np.minimum(n, m))
    cells = np.maximum(n, m) * (columns * float(x.channels))
    least = max(4 * cells.sum() / (LANES * core_count()), _MIN_CELLS)
    return (cells >= least) & (columns >= _MIN_COLUMNS)  # type: ignore[no-any-return]


def values(x: Sequences, y: Sequences, x_rows: _Rows, y_rows: _Rows) -> list[float]:
    """Return the value of each pair ``(x_rows[i], y_rows[i])``."""
    tables = []
    for i, j in zip(x_rows, y_rows, strict=True):
        sides = (x, i, y, j) if x.lengths[i] >= y.lengths[j] else (y, j, x, i)
        tables.append(_Table(*sides, cores=-(-core_count() // len(x_rows))))
    # Jobs start in order, so none waits for one that has no thread.
    jobs = [(table, slabs) for table in tables for slabs in table.shares]
    on_all_cores(lambda job: job[0].run(job[1]), sorted(jobs, key=lambda job: job[1].start))
    return [table.value for table in tables]


class _Table:
    """The table of one pair, of which x is the longer row."""

    value: float

    def __init__(self, x: Sequences, i: int, y: Sequences, j: int, cores: int) -> None:
        self.n, self.m, self.y_start = int(x.lengths[i]), int(y.lengths[j]), y.row_splits[j]
        self.below, self.above = band_of(self.n, self.m, int(max(radii_of(x)[i], radii_of(y)[j])))
        self.top = -self.n % PASS_ROWS

        # The first lanes run on past the end of x, where they find copies of its last frame.
        frames = x.row_splits[i] + np.minimum(np.arange(self.n + _LAG), self.n - 1)
        wide = tuple(read_only(a[frames]) if len(a) else a for a in cpu_wide.side_of(x))
        sides = (read_only(x.for_rule[frames]), wide), (read_only(y.for_rule), cpu_wide.side_of(y))
        self.advance = functools.partial(_compile(Kind.of(x), x.rule.name), rule_of(x), *sides)

        span = self.below + self.above + 1
        height, width = min(span, self.n), min(span, self.m)
        across = max(_multiple(width / LANES / _MAX_STRIP_COLUMNS, cores), _MIN_SLABS)
        self.strip = _multiple(width / across / LANES, LANES)
        fewest = max(_MIN_CELLS_PER_BLOCK / (LANES * self.strip * x.channels), _MIN_BLOCK_ROWS)
        self.block = _multiple(max(height / cores / _BLOCKS_PER_CORE, fewest), BAND_ROWS)
        slabs = range(-(-self.m // (LANES * self.strip)))
        # Slabs of one block cannot overlap in time, so they share a thread.
        self.shares = [slabs[at : at + 1] for at in slabs] if height > self.block else [slabs]
        self.progress: list[SimpleQueue[float]] = [SimpleQueue() for _ in slabs]

        # The border of the next slab: table row i is at ``i + _LAG``. Each slab overwrites it.
        self.edge = np.full(self.top + self.n + 2 * _LAG, np.inf, x.frames.dtype)
        self.edge[_LAG : _LAG + self.top] = 0

    def run(self, slabs: range) -> None:
        """Fill the cells of some slabs within the window. The last slab sets `value`."""
        for slab in slabs:
            try:
                self._run(slab)
            finally:
                self.progress[slab].put(math.inf)

    def _run(self, slab: int) -> None:
        left = slab * LANES * self.strip
        right = min(left + LANES * self.strip, self.m)
        lane, column = divmod(right - 1 - left, self.strip)
        # It starts a row early, which brings in the corner of the first row inside the window.
        first = max(self.top + left - self.above - 1, 0) // PASS_ROWS * PASS_ROWS
        end = _multiple(self.top + min(right + self.below, self.n), PASS_ROWS) + lane * PASS_ROWS
        table_row = np.full((self.strip + 1, LANES), np.inf, self.edge.dtype)
        table_row[0, 0] = np.inf if slab else 0
        borders = np.full((PASS_ROWS, 2 * LANES), np.inf, self.edge.dtype)
        state = *self._lanes(left), table_row, borders, self.edge

        # Counted from `lag` rows before the table, blocks end where those of the slab before do.
        lag, allowed = slab * _LAG, 0 if slab else math.inf
        while first < end:
            stop = min(_multiple(first + lag + 1, self.block) - lag, end)
            while allowed < stop + lag:
                allowed = self.progress[slab - 1].get()
            self.advance(*state, first, stop)
            self.progress[slab].put(stop + lag)
            first = stop
        if right == self.m:
            self.value = table_row[column + 1, lane]

    def _lanes(self, left: int) -> tuple[_Array, _Array]:
        """Return the sweep's `pairs` and `limits` for the slab that starts at column `left`."""
        lags, lefts = np.arange(LANES) * PASS_ROWS, left + np.arange(LANES) * self.strip
        pairs, limits = np.zeros(LANES, PAIR), np.zeros((4, LANES), np.uint32)
        pairs["x_length"], pairs["y_start"] = self.n + _LAG - lags, self.y_start + lefts
        pairs["y_length"] = np.clip(self.m - lefts, 0, self.strip)
        limits[X_TOP], limits[BAND_SPAN] = self.top + lags, self.below + self.above
        limits[BAND_ORIGIN] = self.top + lags + self.below + lefts
        return pairs, limits


def _multiple(least: float, of: int) -> int:
    return math.ceil(least / of) * of


@functools.cache
def _compile(kind: Kind, rule_name: str) -> Callable[..., None]:
    is_wide, run_pass = kind.is_wide, pass_for(kind, rule_name)

    @jit.kernel(kind)
    def advance(
        rule: Any,
        x: Any,
        y: Any,
        pairs: _Array,
        limits: _Array,
        saved_row: _Array,
        borders: _Array,
        edge: _Array,
        first: int,
        stop: int,
    ) -> None:
        """Take a slab through the table rows from `first` to `stop`.

        `x` and `y` are each (`for_rule`, `cpu_wide.side_of`). A row of `borders` has a cell from
        `edge`, and then the last cell of each lane; it is two vectors long.
        """
        width = (4 if kind.looks_back else 1) if kind.one_channel else x[0].shape[1]
        rows, columns = len(edge) - _LAG, len(saved_row) - 1
        diagonals = -rows, columns
        xs, table_row = aligned(PASS_ROWS * width, edge), aligned(columns + 1, edge)
        if is_wide:
            ys, places = load_panels(y[1], pairs, columns, False)
            band = aligned(BAND_ROWS * (columns + 1), edge)
            tile = aligned(BAND_ROWS + cpu_wide.TILE_ROWS, edge)
        else:
            ys = aligned(columns * width, edge)
            load_y(y[0], pairs, ys)
        for j in range(columns + 1):
            store(table_row, j, load(saved_row, j))
        for i in range(first, stop, PASS_ROWS):
            if not is_wide:
                load_x(x[0], width, pairs, i - rows, False, xs)
            else:
                if (i - first) % BAND_ROWS == 0:
                    table = i, rows, columns, diagonals
                    set_band(kind.metric, x[1], y[1], pairs, (ys, places, tile), table, band)
                xs = band[(i - first) % BAND_ROWS * columns :]
            for r in range(PASS_ROWS):
                borders[r, 0] = edge[i + r + _LAG]
            left = load(borders, 0), load(borders, 2), load(borders, 4), load(borders, 6)
            place = limits, i, diagonals
            last = run_pass(kind, rule, xs, ys, width, place, (np.inf, left), table_row, limits)
            for r in range(PASS_ROWS):
                store(borders[r, 1:], 0, last[r])
                edge[i + r] = borders[r, LANES]
        for j in range(columns + 1):
            store(saved_row, j, load(table_row, j))

    return advance  # type: ignore[no-any-return]
