"""The CPU's DTW functions. `cuda.py` has the same functions for the GPU.

They sort the rows into groups of 16, one row for each SIMD lane, and divide the groups among
threads. The recurrence itself is in `cpu_sweep.py`. A few long pairs go to `cpu_long.py`.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.device import core_count, on_all_cores
from distrag.kernels import jit
from distrag.kernels.dtw import cpu_long
from distrag.kernels.dtw.cpu_bands import PASS_ROWS
from distrag.kernels.dtw.cpu_rules import rule_of
from distrag.kernels.dtw.cpu_sweep import (
    MATCHES,
    MOVES,
    VALUES,
    WORD_COLUMNS,
    Kind,
    compile_sweep,
    moves_layout,
    radii_of,
)
from distrag.kernels.dtw.cpu_wide import side_of
from distrag.kernels.dtw.sequences import Sequences
from distrag.kernels.gather import lengths_to_splits
from distrag.kernels.host import read_only
from distrag.kernels.lanes import LANES

_JOBS_PER_CORE = 8
_MIN_CELLS_PER_JOB = 1 << 22  # these take about as long as waking a thread
_MAX_PIECE_FRAMES = 1 << 13  # a group of such pieces fits in the L2 cache

_Rows = NDArray[np.int64]
# One call of the kernel: its arguments `groups`, `x_groups` and `x_rows`.
_Job = tuple[_Rows, _Rows, _Rows]


def all_pairs(x: Sequences, y: Sequences, out: NDArray[Any]) -> None:
    """Fill `out[i, j]` for every row i of `x` and j of `y`."""
    strides = (len(y), 1)
    if out.size < LANES * core_count() and cpu_long.may_be_long(x, y):
        _run_pairs(x, y, *np.divmod(np.arange(out.size), len(y)), out, strides)
        return
    # Costs and rules are symmetric, so the side that wastes fewer lanes can be made y.
    if (_padded_cells(y, x), x.lengths.max()) < (_padded_cells(x, y), y.lengths.max()):
        x, y, strides = y, x, strides[::-1]
    _run(x, y, _jobs_for_all_pairs(x, y), out, strides)


def row_pairs(x: Sequences, y: Sequences, out: NDArray[Any]) -> None:
    """Fill `out[i]` for row i of `x` and of `y`."""
    rows = np.arange(len(x))
    if x.lengths.max() < y.lengths.max():
        x, y = y, x  # the kernel copies whole rows of y, so make y the shorter side
    _run_pairs(x, y, rows, rows, out, (0, 1))


def listed_pairs(x: Sequences, y: Sequences, partners: NDArray[Any], out: NDArray[Any]) -> None:
    """Fill `out[i, j]` for each j in `partners[i]` that is not negative."""
    rows, places = np.nonzero(partners >= 0)
    _run_pairs(x, y, rows, partners[rows, places].astype(np.int64), out, (len(y), 1))


def matches(
    x: Sequences, y: Sequences, out: NDArray[Any], stops: NDArray[Any], ends: NDArray[Any] | None
) -> None:
    """Fill `out[i, j]` and `stops[i, j]` for the best match of row i of `x` in row j of `y`.

    `ends`, if given, is a (rows of y, frames of x) matrix for the last column of each pair's table.
    """
    extras = stops.reshape(-1), np.empty((0, 0), out.dtype) if ends is None else ends
    _run(x, y, _jobs_for_all_pairs(x, y), out, (len(y), 1), MATCHES, extras, starts_anywhere=True)


def piece_length(x: Sequences, y: Sequences) -> int:
    """Return the length of the pieces of `y` with which `matches` uses every lane and core."""
    return min(len(y.frames) // (LANES * core_count()), _MAX_PIECE_FRAMES)


def trace(
    x: Sequences,
    y: Sequences,
    starts_anywhere: bool,
    out: NDArray[Any],
    splits: _Rows,
    steps: NDArray[np.int32],
) -> NDArray[np.int64]:
    """Fill `out[i]` for row i of `x` and of `y`, and write the pair's path to `steps`.

    Path i is written backwards from ``steps[splits[i + 1] - 1]``. Returns the index in `steps` at
    which each path starts.
    """
    radii = np.maximum(radii_of(x), radii_of(y))
    widths = np.minimum(2 * radii + abs(x.lengths - y.lengths) + PASS_ROWS, y.lengths)
    offsets = lengths_to_splits(-(-x.lengths // PASS_ROWS) * -(-widths // WORD_COLUMNS))
    extras = np.empty(offsets[-1], np.uint32), offsets
    jobs = _jobs_for_pairs(x, y, np.arange(len(x)), np.arange(len(y)))
    _run(x, y, jobs, out, (0, 1), MOVES, extras, starts_anywhere=starts_anywhere)
    has_no_path = (x.penalties + y.penalties != 0) | ~np.isfinite(out)
    pairs, firsts = np.flatnonzero(~has_no_path), splits[1:].copy()
    _trace_back(x.lengths, y.lengths, radii, pairs, starts_anywhere, *extras, firsts, steps)
    return firsts


def envelope_costs(
    lows: NDArray[Any], highs: NDArray[Any], rows: NDArray[Any], squared: bool, out: NDArray[Any]
) -> None:
    """Fill `out[i, j]` with the summed distance of `rows[j]` outside [`lows[i]`, `highs[i]`]."""
    lows, highs, rows = map(read_only, (lows, highs, rows))
    blocks = [slice(start, start + LANES) for start in range(0, len(lows), LANES)]
    on_all_cores(lambda at: _envelope_costs(lows[at], highs[at], rows, squared, out[at]), blocks)


@jit.kernel(fastmath={"reassoc", "contract"})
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


@jit.kernel()
def _trace_back(
    x_lengths: _Rows,
    y_lengths: _Rows,
    radii: _Rows,
    pairs: _Rows,
    starts_anywhere: bool,
    moves: NDArray[np.uint32],
    offsets: _Rows,
    firsts: _Rows,
    steps: NDArray[np.int32],
) -> None:
    """Follow each pair's `moves` back from its last cell. `cpu_sweep._save_moves` lays them out."""
    for pair in pairs:
        n, m = x_lengths[pair], y_lengths[pair]
        i, j = n - 1, m - 1
        while True:
            firsts[pair] -= 1
            steps[firsts[pair], 0], steps[firsts[pair], 1] = i, j
            if i == 0 and (j == 0 or starts_anywhere):
                break
            move = 2 if i == 0 else 1  # 0 is diagonal, 1 is up and 2 is left
            if i and j:
                number = (n - 1 - i) // PASS_ROWS
                top = n - (number + 1) * PASS_ROWS
                words, last = moves_layout(n, m, radii[pair], top)
                word = moves[offsets[pair] + number * words + (last - j) // WORD_COLUMNS]
                move = word >> 8 * ((last - j) % WORD_COLUMNS) + 2 * (i - top) & 3
            i, j = i if move == 2 else i - 1, j if move == 1 else j - 1


@jit.kernel(fastmath={"reassoc"}, error_model="numpy")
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
    """Return the work, in vectors of cells, if `lanes` is the side that is grouped."""
    return len(rows.frames) * int(np.sort(lanes.lengths)[::-LANES].sum())


def _in_groups(order: NDArray[np.int64]) -> NDArray[np.int64]:
    # Spare lanes repeat the last row.
    return np.pad(order, (0, -len(order) % LANES), mode="edge").reshape(-1, LANES)


def _job_count(cells: int) -> int:
    cores = core_count()
    return 1 if cores == 1 else min(cores * _JOBS_PER_CORE, cells // _MIN_CELLS_PER_JOB + 1)


def _jobs_for_all_pairs(x: Sequences, y: Sequences) -> list[_Job]:
    """Deal the groups of `y` to jobs, and the rows of `x` too if there are few groups."""
    groups = _in_groups(np.argsort(-y.lengths, kind="stable"))
    jobs = _job_count(len(x.frames) * len(y.frames) * x.channels)
    group_jobs = min(jobs, len(groups))
    row_jobs = min(-(-jobs // group_jobs), len(x))
    return [
        (groups[first::group_jobs], groups[:0], np.arange(first_row, len(x), row_jobs))
        for first, first_row in itertools.product(range(group_jobs), range(row_jobs))
    ]


def _jobs_for_pairs(x: Sequences, y: Sequences, x_rows: _Rows, y_rows: _Rows) -> list[_Job]:
    """Deal the pairs ``(x_rows[i], y_rows[i])`` to jobs, in groups of similar sizes."""
    n, m = x.lengths[x_rows], y.lengths[y_rows]
    # A group takes as long as its longest row on either side, so group by both lengths.
    groups = _in_groups(np.lexsort((-n, -np.round(4 * np.log2(m + 1)))))
    jobs = min(_job_count(int(n @ m) * x.channels), len(groups))
    return [
        (y_rows[groups[first::jobs]], x_rows[groups[first::jobs]], np.full(1, -1))
        for first in range(jobs)
    ]


def _run_pairs(
    x: Sequences,
    y: Sequences,
    x_rows: _Rows,
    y_rows: _Rows,
    out: NDArray[Any],
    strides: tuple[int, int],
) -> None:
    """Write the value of each pair ``(x_rows[i], y_rows[i])``."""
    if cpu_long.may_be_long(x, y):
        is_long = cpu_long.are_long(x, y, x_rows, y_rows)
        i, j = x_rows[is_long], y_rows[is_long]
        out.flat[i * strides[0] + j * strides[1]] = cpu_long.values(x, y, i, j)
        x_rows, y_rows = x_rows[~is_long], y_rows[~is_long]
    if len(x_rows):
        _run(x, y, _jobs_for_pairs(x, y, x_rows, y_rows), out, strides)


def _run(
    x: Sequences,
    y: Sequences,
    jobs: list[_Job],
    out: NDArray[Any],
    strides: tuple[int, int],
    goal: int = VALUES,
    extras: tuple[NDArray[Any], ...] = (),
    starts_anywhere: bool = False,
) -> None:
    """Run the jobs on all cores. `compile_sweep` describes the other arguments."""
    sweep, rule = compile_sweep(Kind.of(x, goal), x.rule.name), rule_of(x)
    sides = [(*map(read_only, (s.for_rule, s.row_splits, radii_of(s))), side_of(s)) for s in (x, y)]
    others = 0.0 if starts_anywhere else np.inf, out.reshape(-1), strides, extras
    on_all_cores(lambda job: sweep(rule, *sides, *map(read_only, job), *others), jobs)
