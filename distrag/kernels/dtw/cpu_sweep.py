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

PASS_ROWS = 4
_SQEUCLIDEAN, _EUCLIDEAN, _CITYBLOCK, _COSINE, _HYPOT = range(len(METRICS))
VALUES, MATCHES, MOVES = range(3)

_helper = numba.njit(forceinline=True)


# Local costs, as in costs.cuh. `metric` is a constant once these are inlined.
@_helper
def _add(metric: int, total: Any, a: Any, b: Any) -> Any:
    if metric == _CITYBLOCK:
        return total + abs(a - b)
    if metric == _HYPOT:
        return total + (a * a + b * b)
    return multiply_add(a - b, a - b, total)


@_helper
def _finish(metric: int, total: Any) -> Any:
    if metric in (_EUCLIDEAN, _HYPOT):
        return sqrt(total)
    if metric == _COSINE:
        clamped = where(total > splat(4, total), splat(2, total), splat(0.5, total) * total)
        return where(total > splat(8, total), splat(1, total), clamped)
    return total


@_helper
def _cell(
    kind: tuple[int, bool, bool, bool],
    before: tuple[Any, Any, Any],
    x: Any,
    y: Any,
    cost: Any,
    band: tuple[Any, Any],
    row_of_pass: int,
    is_above: Any,
) -> Any:
    """Extend the best of three paths, by the frames `x` and `y` or by their summed `cost`."""
    metric, adds_onto_path, windowed, starts_anywhere = kind
    (diagonal, up, left), (place, span) = before, band
    path = least(least(diagonal, left), up)
    path = _add(metric, path, x, y) if adds_onto_path else path + _finish(metric, cost)
    if windowed:
        return where(place - splat(row_of_pass, span) > span, splat(np.inf, path), path)
    return where(is_above, splat(0, path), path) if starts_anywhere else path


@_helper
def _move(before: tuple[Any, Any, Any], row_of_pass: int, like: Any) -> Any:
    """Return two bits: 0 for the diagonal, or else 1 for up and 2 for left."""
    diagonal, up, left = before
    best, one = least(least(diagonal, left), up), 1 << 2 * row_of_pass
    sideways = where(up > best, splat(2 * one, like), splat(one, like))
    return where(diagonal > best, sideways, splat(0, like))


@_helper
def band_of(x_length: int, y_length: int, radius: int) -> tuple[int, int]:
    """Return how far j may lie below i, and above it."""
    return radius + max(0, x_length - y_length), radius + max(0, y_length - x_length)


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
def compile_sweep(
    metric_name: str, *, one_channel: bool, windowed: bool, goal: int, starts_anywhere: bool
) -> Callable[..., None]:
    """Return the kernel for one kind of job. Numba compiles it on first use, and keeps it on disk.

    It sweeps each of `groups`, rows of y, against each of `x_rows`; or, if there are `x_groups`,
    lane by lane against those. The value of rows i and j goes to
    ``out[i * x_stride + j * y_stride]``. `extras` is what walk.cu describes for each goal: the
    stops and the ends for `MATCHES`, and the moves and where each pair's begin for `MOVES`.
    """
    metric = METRICS.index(metric_name)
    adds_onto_path = one_channel and metric in (_SQEUCLIDEAN, _CITYBLOCK)
    kind = metric, adds_onto_path, windowed, starts_anywhere

    def sweep(
        x_frames: NDArray[Any],
        x_splits: NDArray[np.int64],
        x_radii: NDArray[np.int32],
        y_frames: NDArray[Any],
        y_splits: NDArray[np.int64],
        y_radii: NDArray[np.int32],
        groups: NDArray[np.int64],
        x_groups: NDArray[np.int64],
        x_rows: NDArray[np.int64],
        out: NDArray[Any],
        x_stride: int,
        y_stride: int,
        extras: Any,
    ) -> None:
        channels, paired = 1 if one_channel else x_frames.shape[1], len(x_groups) > 0
        zero, infinity = splat(0, out), splat(np.inf, out)
        xs, last_cells = _aligned(PASS_ROWS * channels, out), _aligned(PASS_ROWS, out)
        own_rows, x_starts, x_lengths, y_lengths, radii = np.empty((5, LANES), np.int64)
        # By lane: the table row where x starts; the band, which allows cell (i, j) of the table if
        # origin + j - i <= span without sign; and the length of y.
        limits = np.zeros((4, LANES), np.uint32)

        for number, group in enumerate(groups):
            for lane, y_row in enumerate(group):
                limits[3, lane] = y_lengths[lane] = y_splits[y_row + 1] - y_splits[y_row]
            columns = y_lengths.max()
            ys, table_row = _aligned(columns * channels, out), _aligned(columns + 1, out)
            codes = _aligned(columns if goal == MOVES else 0, limits)
            for lane, y_row in enumerate(group):
                _fill_lane(ys, lane, y_frames, y_splits[y_row], 0, y_lengths[lane])

            for shared_row in x_rows:
                for lane in range(LANES):
                    own_rows[lane] = x_row = x_groups[number, lane] if paired else shared_row
                    x_starts[lane] = x_splits[x_row]
                    x_lengths[lane] = x_splits[x_row + 1] - x_splits[x_row]
                    radii[lane] = max(x_radii[x_row], y_radii[group[lane]])
                rows = x_lengths.max() + -x_lengths.max() % PASS_ROWS

                lowest, highest = (columns, -rows) if windowed else (-rows, columns)  # of j - i
                for lane in range(LANES):
                    limits[0, lane] = first_row = rows - x_lengths[lane]
                    if windowed:
                        below, above = band_of(x_lengths[lane], y_lengths[lane], radii[lane])
                        limits[1, lane], limits[2, lane] = first_row + below, below + above
                        lowest = min(lowest, -first_row - below)
                        highest = max(highest, above - first_row)
                first_rows, origin, span = load(limits, 0), load(limits, 1), load(limits, 2)

                # table_row[j + 1] is the cell of column j, and table_row[0] the border.
                store(table_row, 0, zero)
                for j in range(columns):
                    store(table_row, j + 1, zero if starts_anywhere else infinity)

                for i in range(0, rows, PASS_ROWS):
                    if paired or i < PASS_ROWS:
                        for lane in range(LANES):
                            first = i - rows + x_lengths[lane]
                            _fill_lane(xs, lane, x_frames, x_starts[lane], first, PASS_ROWS)
                    else:
                        frame = x_starts[0] + x_lengths[0] - rows + i
                        for r in range(PASS_ROWS):
                            for c in range(channels):
                                store(xs, r * channels + c, splat(x_frames[frame + r, c], xs))

                    start = min(max(i + lowest, 0), columns)
                    stop = min(i + PASS_ROWS + highest, columns)
                    corner = load(table_row, start)
                    pad0, pad1 = first_rows > splat(i, span), first_rows > splat(i + 1, span)
                    pad2, pad3 = first_rows > splat(i + 2, span), first_rows > splat(i + 3, span)
                    left0, left1 = where(pad0, zero, infinity), where(pad1, zero, infinity)
                    left2, left3 = where(pad2, zero, infinity), where(pad3, zero, infinity)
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

                        band = origin + splat(j - i, span), span
                        cell0 = _cell(kind, (corner, up, left0), x0, y, cost0, band, 0, pad0)
                        cell1 = _cell(kind, (left0, cell0, left1), x1, y, cost1, band, 1, pad1)
                        cell2 = _cell(kind, (left1, cell1, left2), x2, y, cost2, band, 2, pad2)
                        cell3 = _cell(kind, (left2, cell2, left3), x3, y, cost3, band, 3, pad3)
                        store(table_row, j + 1, cell3)
                        if goal == MOVES:
                            code = _move((corner, up, left0), 0, span)
                            code = code + _move((left0, cell0, left1), 1, span)
                            code = code + _move((left1, cell1, left2), 2, span)
                            store(codes, j, code + _move((left2, cell2, left3), 3, span))
                        if goal == MATCHES:  # a lane keeps the cells of its own last column
                            is_real = load(limits, 3) > splat(j, span)
                            cell0, cell1 = (
                                where(is_real, cell0, left0),
                                where(is_real, cell1, left1),
                            )
                            cell2, cell3 = (
                                where(is_real, cell2, left2),
                                where(is_real, cell3, left3),
                            )
                        corner, left0, left1, left2, left3 = up, cell0, cell1, cell2, cell3

                    if goal == MOVES:
                        _keep_moves(codes, i - rows, group, x_lengths, y_lengths, radii, *extras)
                    if goal == MATCHES and extras[1].size:
                        for r, cell in enumerate((left0, left1, left2, left3)):
                            store(last_cells, r, cell)
                        for r in range(max(rows - x_lengths[0] - i, 0), PASS_ROWS):
                            frame = x_starts[0] + x_lengths[0] - rows + i + r
                            for lane, y_row in enumerate(group):
                                extras[1][y_row, frame] = last_cells[r, lane]

                for lane, y_row in enumerate(group):
                    place, end = own_rows[lane] * x_stride + y_row * y_stride, y_lengths[lane]
                    if goal == MATCHES:
                        extras[0][place] = end = _best_stop(table_row, lane, end)
                    out[place] = table_row[end, lane]

    # Numba names the cache file and the symbols after the function, so each kind needs its own.
    flags = "".join(str(int(flag)) for flag in (one_channel, windowed, goal, starts_anywhere))
    sweep.__qualname__ = f"sweep_{metric_name}_{flags}"
    return numba.njit(sweep, nogil=True, cache=True)  # type: ignore[no-any-return]


@_helper
def _best_stop(table_row: NDArray[Any], lane: int, length: int) -> int:
    best = min(length, 1)
    for stop in range(2, length + 1):
        best = stop if table_row[stop, lane] < table_row[best, lane] else best
    return best


@_helper
def _keep_moves(
    codes: NDArray[np.uint32],
    from_end: int,
    group: NDArray[np.int64],
    x_lengths: NDArray[np.int64],
    y_lengths: NDArray[np.int64],
    radii: NDArray[np.int64],
    moves: NDArray[np.uint8],
    offsets: NDArray[np.int64],
) -> None:
    """Copy a pass's codes within each pair's band. A pair's passes count from its last."""
    for lane, pair in enumerate(group):
        n, m, i = x_lengths[lane], y_lengths[lane], x_lengths[lane] + from_end
        if i + PASS_ROWS > 0 and not (lane and pair == group[lane - 1]):
            below, above = band_of(n, m, radii[lane])
            first, width = max(i - below, 0), min(below + above + PASS_ROWS, m)
            place = offsets[pair] + (-from_end // PASS_ROWS - 1) * width - first
            for j in range(first, min(first + width, m)):
                moves[np.uintp(place + j)] = codes[np.uintp(j), lane]
