"""The DTW recurrence on the CPU, for 16 pairs at once and four table rows in each pass.

The y rows are transposed, one to a lane, and all start at column 0. The x rows all end in the last
table row. Above a shorter one lie NaN frames, which the minimum treats as "no path", beside a
border of 0 that gives its table the corner to start from.

A pair with an empty row, a NaN or an infinity gets a meaningless value, and harms no other pair.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from distrag.kernels.dtw.sequences import METRICS
from distrag.kernels.lanes import LANES, least, load, multiply_add, splat, sqrt, store, where

_PASS_ROWS = 4
_EUCLIDEAN, _CITYBLOCK, _COSINE = map(METRICS.index, ("euclidean", "cityblock", "cosine"))

_helper = numba.njit(forceinline=True)


# Local costs, as in costs.cuh. `metric` is a constant once these are inlined.
@_helper
def _add(metric: int, total: Any, a: Any, b: Any) -> Any:
    if metric == _CITYBLOCK:
        return total + abs(a - b)
    return multiply_add(a - b, a - b, total)


@_helper
def _finish(metric: int, total: Any) -> Any:
    if metric == _EUCLIDEAN:
        return sqrt(total)
    if metric == _COSINE:
        clamped = where(total > splat(4, total), splat(2, total), splat(0.5, total) * total)
        return where(total > splat(8, total), splat(1, total), clamped)
    return total


@_helper
def _cell(
    kind: tuple[int, bool, bool],
    diagonal: Any,
    up: Any,
    left: Any,
    x: Any,
    y: Any,
    cost: Any,
    place: Any,
    span: Any,
    row_of_pass: int,
) -> Any:
    """Extend the best of three paths, by the frames `x` and `y` or by their summed `cost`."""
    metric, adds_onto_path, windowed = kind
    path = least(least(diagonal, left), up)
    path = _add(metric, path, x, y) if adds_onto_path else path + _finish(metric, cost)
    if windowed:
        return where(place - splat(row_of_pass, span) > span, splat(np.inf, path), path)
    return path


@_helper
def _aligned(rows: int, like: NDArray[Any]) -> NDArray[Any]:
    """Allocate (rows, LANES) so that no vector straddles a cache line."""
    memory = np.zeros((rows + 1) * LANES, like.dtype)
    skip = np.intp(-memory.ctypes.data % 64) // memory.itemsize
    return memory[skip : skip + rows * LANES].reshape(rows, LANES)


@_helper
def _fill_lane(
    lanes: NDArray[Any], lane: int, frames: NDArray[Any], start: int, first: int, count: int
) -> None:
    """Copy `count` frames of the row at `start`, from its frame `first` on; NaN before frame 0."""
    channels = frames.shape[1]
    for i in range(count):
        for channel in range(channels):
            value = frames[start + first + i, channel] if first + i >= 0 else np.nan
            lanes[i * channels + channel, lane] = value


@functools.cache
def compile_sweep(metric_name: str, *, one_channel: bool, windowed: bool) -> Callable[..., None]:
    """Return the kernel for one kind of job. Numba compiles it on first use, and keeps it on disk.

    It sweeps each of `groups`, rows of y, against each of `x_rows`; with `paired`, against the same
    rows of x. The value of rows i and j goes to ``out[i * x_stride + j * y_stride]``.
    """
    metric = METRICS.index(metric_name)
    adds_onto_path = one_channel and metric not in (_EUCLIDEAN, _COSINE)
    kind = metric, adds_onto_path, windowed

    def sweep(
        x_frames: NDArray[Any],
        x_splits: NDArray[np.int64],
        x_radii: NDArray[np.int32],
        y_frames: NDArray[Any],
        y_splits: NDArray[np.int64],
        y_radii: NDArray[np.int32],
        groups: NDArray[np.int64],
        x_rows: NDArray[np.int64],
        paired: bool,
        out: NDArray[Any],
        x_stride: int,
        y_stride: int,
    ) -> None:
        channels = 1 if one_channel else x_frames.shape[1]
        zero, infinity = splat(0, out), splat(np.inf, out)
        xs = _aligned(_PASS_ROWS * channels, out)
        x_starts, x_lengths = np.empty(LANES, np.int64), np.empty(LANES, np.int64)
        # By lane: the table row where x starts; and the band, which allows cell (i, j) of the
        # table if origin + j - i <= span without sign.
        limits = np.zeros((3, LANES), np.uint32)

        for group in groups:
            columns = 0
            for y_row in group:
                columns = max(columns, y_splits[y_row + 1] - y_splits[y_row])
            ys, table_row = _aligned(columns * channels, out), _aligned(columns + 1, out)
            for lane, y_row in enumerate(group):
                y_start = y_splits[y_row]
                _fill_lane(ys, lane, y_frames, y_start, 0, y_splits[y_row + 1] - y_start)

            for shared_row in x_rows:
                rows = 0
                for lane in range(LANES):
                    x_row = group[lane] if paired else shared_row
                    x_starts[lane] = x_splits[x_row]
                    x_lengths[lane] = x_splits[x_row + 1] - x_splits[x_row]
                    rows = max(rows, x_lengths[lane])
                rows += -rows % _PASS_ROWS

                lowest, highest = (columns, -rows) if windowed else (-rows, columns)  # of j - i
                for lane, y_row in enumerate(group):
                    limits[0, lane] = first_row = rows - x_lengths[lane]
                    if windowed:
                        radius = max(x_radii[y_row if paired else shared_row], y_radii[y_row])
                        excess = y_splits[y_row + 1] - y_splits[y_row] - x_lengths[lane]
                        below, above = radius + max(0, -excess), radius + max(0, excess)
                        limits[1, lane], limits[2, lane] = first_row + below, below + above
                        lowest = min(lowest, -first_row - below)
                        highest = max(highest, above - first_row)
                first_rows, origin, span = load(limits, 0), load(limits, 1), load(limits, 2)

                # table_row[j + 1] is the cell of column j, and table_row[0] the border.
                store(table_row, 0, zero)
                for j in range(columns):
                    store(table_row, j + 1, infinity)

                for i in range(0, rows, _PASS_ROWS):
                    if paired or i < _PASS_ROWS:
                        for lane in range(LANES):
                            first = i - rows + x_lengths[lane]
                            _fill_lane(xs, lane, x_frames, x_starts[lane], first, _PASS_ROWS)
                    else:
                        frame = x_starts[0] + x_lengths[0] - rows + i
                        for r in range(_PASS_ROWS):
                            for c in range(channels):
                                store(xs, r * channels + c, splat(x_frames[frame + r, c], xs))

                    start = min(max(i + lowest, 0), columns)
                    stop = min(i + _PASS_ROWS + highest, columns)
                    corner = load(table_row, start)
                    left0 = where(first_rows > splat(i, span), zero, infinity)
                    left1 = where(first_rows > splat(i + 1, span), zero, infinity)
                    left2 = where(first_rows > splat(i + 2, span), zero, infinity)
                    left3 = where(first_rows > splat(i + 3, span), zero, infinity)
                    store(table_row, start, left3)
                    x0, x1 = load(xs, 0), load(xs, channels)
                    x2, x3 = load(xs, 2 * channels), load(xs, 3 * channels)

                    for j in range(start, stop):
                        up, y = load(table_row, j + 1), load(ys, j * channels)
                        cost0 = cost1 = cost2 = cost3 = zero
                        if not adds_onto_path:
                            for c in range(channels):
                                y = load(ys, j * channels + c)
                                cost0 = _add(metric, cost0, load(xs, c), y)
                                cost1 = _add(metric, cost1, load(xs, channels + c), y)
                                cost2 = _add(metric, cost2, load(xs, 2 * channels + c), y)
                                cost3 = _add(metric, cost3, load(xs, 3 * channels + c), y)

                        place = origin + splat(j - i, span)
                        cell0 = _cell(kind, corner, up, left0, x0, y, cost0, place, span, 0)
                        cell1 = _cell(kind, left0, cell0, left1, x1, y, cost1, place, span, 1)
                        cell2 = _cell(kind, left1, cell1, left2, x2, y, cost2, place, span, 2)
                        cell3 = _cell(kind, left2, cell2, left3, x3, y, cost3, place, span, 3)
                        store(table_row, j + 1, cell3)
                        corner, left0, left1, left2, left3 = up, cell0, cell1, cell2, cell3

                for lane, y_row in enumerate(group):
                    value = table_row[y_splits[y_row + 1] - y_splits[y_row], lane]
                    out[shared_row * x_stride + y_row * y_stride] = value

    # Numba names the cache file and the symbols after the function, so each kind needs its own.
    sweep.__qualname__ = f"sweep_{metric_name}_{int(one_channel)}{int(windowed)}"
    return numba.njit(sweep, nogil=True, cache=True)  # type: ignore[no-any-return]
