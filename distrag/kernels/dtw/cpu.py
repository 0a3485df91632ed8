"""DTW on the CPU: sorting rows into groups of one row per SIMD lane, and sharing out the groups."""

from __future__ import annotations

import itertools
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from distrag.device import core_count, on_all_cores
from distrag.kernels.dtw import cpu_sweep
from distrag.kernels.dtw.cpu_sweep import MATCHES, MOVES, PASS_ROWS, VALUES, band_of
from distrag.kernels.dtw.sequences import Sequences
from distrag.kernels.gather import lengths_to_splits
from distrag.kernels.host import read_only
from distrag.kernels.lanes import LANES

_JOBS_PER_CORE = 8
_LEAST_CELLS_PER_JOB = 1 << 22  # about what it costs to wake a thread
_LONGEST_PIECE = 1 << 13  # a group of them stays in the L2 cache

_Rows = NDArray[np.int64]
_Share = tuple[_Rows, _Rows, _Rows]


def all_pairs(x: Sequences, y: Sequences, out: NDArray[Any]) -> None:
    """Fill `out[i, j]` for every row i of `x` and j of `y`."""
    strides = (len(y), 1)
    # Every cost is symmetric, so the side that fills the lanes better takes them.
    if (_padded_cells(y, x), x.lengths.max()) < (_padded_cells(x, y), y.lengths.max()):
        x, y, strides = y, x, strides[::-1]
    _run(x, y, _shares_of_all(x, y), out, strides)


def row_pairs(x: Sequences, y: Sequences, out: NDArray[Any]) -> None:
    """Fill `out[i]` for row i of `x` and of `y`."""
    if x.lengths.max() < y.lengths.max():
        x, y = y, x  # the lanes' side is the one that is copied
    _run(x, y, _shares_of(x, y, *[np.arange(len(x))] * 2), out, (0, 1))


def listed_pairs(x: Sequences, y: Sequences, partners: NDArray[Any], out: NDArray[Any]) -> None:
    """Fill `out[i, j]` for each j in `partners[i]` that is not negative."""
    rows, places = np.nonzero(partners >= 0)
    _run(x, y, _shares_of(x, y, rows, partners[rows, places].astype(np.int64)), out, (len(y), 1))


def matches(
    x: Sequences, y: Sequences, out: NDArray[Any], stops: NDArray[Any], ends: NDArray[Any] | None
) -> None:
    """Fill in the value and the stop of each row of `x` inside each row of `y`."""
    extras = stops.reshape(-1), np.empty((0, 0), out.dtype) if ends is None else ends
    _run(x, y, _shares_of_all(x, y), out, (len(y), 1), MATCHES, extras, starts_anywhere=True)


def piece_length(x: Sequences, y: Sequences) -> int:
    """Return how long a row of `y` may be for `matches` to use every lane and core."""
    return min(len(y.frames) // (LANES * core_count()), _LONGEST_PIECE)


def trace(
    x: Sequences,
    y: Sequences,
    starts_anywhere: bool,
    out: NDArray[Any],
    splits: _Rows,
    steps: NDArray[np.int32],
) -> NDArray[np.int64]:
    """Fill `out`, and the end of each pair's run of `steps`. Return where each path starts."""
    radii = np.maximum(_radii(x), _radii(y)).astype(np.int64)
    widths = np.minimum(2 * radii + abs(x.lengths - y.lengths) + PASS_ROWS, y.lengths)
    offsets = lengths_to_splits(-(-x.lengths // PASS_ROWS) * widths)
    extras = np.empty(offsets[-1], np.uint8), offsets
    shares = _shares_of(x, y, *[np.arange(len(x))] * 2)
    _run(x, y, shares, out, (0, 1), MOVES, extras, starts_anywhere=starts_anywhere)
    is_lost = (x.penalties + y.penalties != 0) | ~np.isfinite(out)
    arguments = x.lengths, y.lengths, radii, is_lost, starts_anywhere
    return _trace_back(*arguments, *extras, splits, steps)  # type: ignore[no-any-return]


def envelope_costs(
    lows: NDArray[Any], highs: NDArray[Any], rows: NDArray[Any], squared: bool, out: NDArray[Any]
) -> None:
    """Write how far each of `rows` lies outside each envelope."""
    arrays, step = [read_only(array) for array in (lows, highs, rows)], LANES
    on_all_cores(
        lambda at: _envelope_costs(
            *(array[at : at + step] for array in arrays[:2]),
            arrays[2],
            squared,
            out[at : at + step],
        ),
        range(0, len(lows), step),
    )


@numba.njit(nogil=True, cache=True, fastmath={"reassoc", "contract"})
def _envelope_costs(
    lows: NDArray[Any], highs: NDArray[Any], rows: NDArray[Any], squared: bool, out: NDArray[Any]
) -> None:
    for j in range(len(rows)):
        for i in range(len(lows)):
            total = zero = out.dtype.type(0)
            for at in range(rows.shape[1]):
                under, over = lows[i, at] - rows[j, at], rows[j, at] - highs[i, at]
                gap = under if under > over else over
                gap = gap if gap > zero else zero
                total += gap * gap if squared else gap
            out[i, j] = total


@numba.njit(nogil=True, cache=True)
def _trace_back(
    x_lengths: _Rows,
    y_lengths: _Rows,
    radii: _Rows,
    is_lost: NDArray[np.bool_],
    starts_anywhere: bool,
    moves: NDArray[np.uint8],
    offsets: _Rows,
    splits: _Rows,
    steps: NDArray[np.int32],
) -> _Rows:
    firsts = splits[1:].copy()
    for pair in np.flatnonzero(~is_lost):
        n, m = x_lengths[pair], y_lengths[pair]
        below, above = band_of(n, m, radii[pair])
        i, j, width = n - 1, m - 1, min(below + above + PASS_ROWS, m)
        while True:
            firsts[pair] -= 1
            steps[firsts[pair], 0], steps[firsts[pair], 1] = i, j
            if i == 0 and (j == 0 or starts_anywhere):
                break
            move = 2 if i == 0 else 1
            if i and j:
                number = (n - 1 - i) // PASS_ROWS
                top = n - (number + 1) * PASS_ROWS
                code = moves[offsets[pair] + number * width + j - max(top - below, 0)]
                move = code >> 2 * (i - top) & 3
            i, j = i - (move != 2), j - (move != 1)
    return firsts


@numba.njit(nogil=True, cache=True)
def unit_frames(frames: NDArray[Any], zero_mark: float) -> NDArray[Any]:
    """Scale frames to length 1, and add a channel that is `zero_mark` for zero frames, else 0."""
    count, channels = frames.shape
    out = np.zeros((count, channels + 1), frames.dtype)
    for index in range(count):
        # Dividing by the peak first keeps the squares from overflowing or vanishing.
        peak = squares = frames.dtype.type(0)
        for channel in range(channels):
            peak = max(peak, abs(frames[index, channel]))
        if peak == 0:
            out[index, channels] = zero_mark
            continue
        for channel in range(channels):
            out[index, channel] = frames[index, channel] / peak
            squares += out[index, channel] * out[index, channel]
        for channel in range(channels):
            out[index, channel] /= np.sqrt(squares)
    return out


def _padded_cells(rows: Sequences, lanes: Sequences) -> int:
    return len(rows.frames) * int(np.sort(lanes.lengths)[::-LANES].sum())


def _in_groups(order: NDArray[np.int64]) -> NDArray[np.int64]:
    # Spare lanes repeat the last row, and write its value again.
    return np.pad(order, (0, -len(order) % LANES), mode="edge").reshape(-1, LANES)


def _job_count(cells: int) -> int:
    cores = core_count()
    return 1 if cores == 1 else min(cores * _JOBS_PER_CORE, cells // _LEAST_CELLS_PER_JOB + 1)


def _shares_of_all(x: Sequences, y: Sequences) -> list[_Share]:
    groups = _in_groups(np.argsort(-y.lengths, kind="stable"))
    jobs = _job_count(len(x.frames) * len(y.frames) * x.channels)
    group_jobs = min(jobs, len(groups))
    row_jobs = min(-(-jobs // group_jobs), len(x))
    return [
        (groups[first::group_jobs], groups[:0], np.arange(first_row, len(x), row_jobs))
        for first, first_row in itertools.product(range(group_jobs), range(row_jobs))
    ]


def _shares_of(x: Sequences, y: Sequences, x_rows: _Rows, y_rows: _Rows) -> list[_Share]:
    n, m = x.lengths[x_rows], y.lengths[y_rows]
    # Lanes run for as long as the longest row on either side, so group by both lengths.
    groups = _in_groups(np.lexsort((-n, -np.round(4 * np.log2(m + 1)))))
    jobs = min(_job_count(int(n @ m) * x.channels), len(groups))
    return [
        (y_rows[groups[first::jobs]], x_rows[groups[first::jobs]], np.zeros(1, np.int64))
        for first in range(jobs)
    ]


def _run(
    x: Sequences,
    y: Sequences,
    shares: list[_Share],
    out: NDArray[Any],
    strides: tuple[int, int],
    goal: int = VALUES,
    extras: tuple[NDArray[Any], ...] = (),
    *,
    starts_anywhere: bool = False,
) -> None:
    sweep = cpu_sweep.compile_sweep(
        x.metric,
        one_channel=x.channels == 1,
        windowed=x.radii is not None,
        goal=goal,
        starts_anywhere=starts_anywhere,
    )
    sides = [read_only(a) for side in (x, y) for a in (side.frames, side.row_splits, _radii(side))]
    on_all_cores(
        lambda share: sweep(*sides, *map(read_only, share), out.reshape(-1), *strides, extras),
        shares,
    )


def _radii(side: Sequences) -> NDArray[np.int32]:
    return side.lengths.astype(np.int32) if side.radii is None else side.radii
