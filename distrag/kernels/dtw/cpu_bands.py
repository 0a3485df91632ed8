"""Lay out the local costs of wide frames for `cpu_sweep.py`, a *band* of table rows at a time.

A wide frame of y does not stay in the cache for long, so it meets many frames of x while it is
there. For each of its passes, a band has each column's four vectors of costs. `x` and `y` are the
sides of `cpu_wide.py`, and `pairs` are the sweep's records of its lanes.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.kernels import jit
from distrag.kernels.dtw import cpu_wide
from distrag.kernels.jit import helper
from distrag.kernels.lanes import LANES, aligned

PASS_ROWS = 4
BAND_ROWS = 24 * PASS_ROWS  # That many frames of x stay in the L2 cache.

_Array = NDArray[Any]


@jit.kernel()
def load_panels(y: Any, pairs: _Array, columns: int, shares_x: bool) -> tuple[_Array, _Array]:
    """Pack the lanes' frames of y into panels. Those of one panel are compared with one row of x.

    Returns the panels end to end, and their `places`. For each panel these are three rows: its
    frames' lanes, their columns, and their positions in y. A short panel repeats its last frame.
    """
    lengths, filled, size = np.zeros(LANES, np.int64), 0, y[0].shape[1] + 1
    for lane, pair in enumerate(pairs):
        lengths[lane] = 0 if pair.repeats else pair.y_length
    places = np.empty((lengths.sum() // LANES + LANES, 3, LANES), np.int64)
    if shares_x:  # A panel is then a column of all lanes, whose costs go to one vector.
        for j in range(columns):
            for lane in range(LANES):
                if j < lengths[lane]:
                    filled = _place(places, filled, lane, j, pairs[lane].y_start)
    else:
        for lane in range(LANES):
            for j in range(lengths[lane]):
                filled = _place(places, filled, lane, j, pairs[lane].y_start)
            filled += -filled % LANES
    places = places[: -(-filled // LANES)]
    panels = aligned(len(places) * size + 1, y[0])
    for number, place in enumerate(places):
        cpu_wide.pack(y, place[2], panels[number * size :])
    return panels, places


@helper
def _place(places: _Array, filled: int, lane: int, j: int, y_start: int) -> int:
    """Put a frame in the next free place and the rest of that panel. Return the places filled."""
    place = places[filled // LANES]
    for at in range(filled % LANES, LANES):
        place[0, at], place[1, at], place[2, at] = lane, j, y_start + j
    return filled + 1


@helper
def set_band(
    metric: int, x: Any, y: Any, pairs: _Array, panels: Any, table: Any, band: _Array
) -> None:
    """Fill `band` with the local costs of the table rows from i on, as far as the window needs.

    `panels` is what `load_panels` returns, and room for one panel's costs. `table` is i, the
    table's rows and columns, and the range of ``j - i``. Padding at the top of a lane costs NaN.
    """
    (ys, places, tile), (i, rows, columns, (lowest, highest)) = panels, table
    size, stop = y[0].shape[1] + 1, min(i + BAND_ROWS, rows)
    for number in range(len(places)):
        lanes, js, positions = places[number, 0], places[number, 1], places[number, 2]
        pair, first, last = pairs[lanes[0]], js[0], js[-1]
        top = rows - pair.x_length
        low, high = max(i, top, first - highest), min(stop, last - lowest + 1)
        if low >= high and i >= top:  # The panel is outside the window.
            continue
        panel, shift = ys[number * size : (number + 1) * size], pair.x_start - top
        cpu_wide.panel_costs(metric, x, shift + low, shift + high, y, positions, panel, tile)
        for row in range(i if i < top else low, max(high, min(top, stop))):
            origin = (row - i) // PASS_ROWS * PASS_ROWS * columns + (row - i) % PASS_ROWS
            for at in range(LANES):
                cost = tile[np.uintp(row - low), at] if row >= low else np.nan
                band[np.uintp(origin + PASS_ROWS * js[at]), np.uintp(lanes[at])] = cost
