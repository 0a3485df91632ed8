"""DTW on the CPU: sorting rows into groups of one row per SIMD lane, and sharing out the groups."""

from __future__ import annotations

import itertools
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from distrag.device import core_count, on_all_cores
from distrag.kernels.dtw.cpu_sweep import compile_sweep
from distrag.kernels.dtw.sequences import Sequences
from distrag.kernels.host import read_only
from distrag.kernels.lanes import LANES

_JOBS_PER_CORE = 8
_LEAST_CELLS_PER_JOB = 1 << 22  # about what it costs to wake a thread


def all_pairs(x: Sequences, y: Sequences, out: NDArray[Any]) -> None:
    """Fill `out[i, j]` for every row i of `x` and j of `y`."""
    strides = (len(y), 1)
    # Every cost is symmetric, so the side that fills the lanes better takes them.
    if (_padded_cells(y, x), x.lengths.max()) < (_padded_cells(x, y), y.lengths.max()):
        x, y, strides = y, x, strides[::-1]
    groups = _in_groups(np.argsort(-y.lengths, kind="stable"))
    jobs = _job_count(len(x.frames) * len(y.frames) * x.channels)
    group_jobs = min(jobs, len(groups))
    row_jobs = min(-(-jobs // group_jobs), len(x))
    shares = itertools.product(
        (groups[first::group_jobs] for first in range(group_jobs)),
        (np.arange(first, len(x), row_jobs) for first in range(row_jobs)),
    )
    _run(x, y, list(shares), out, strides, paired=False)


def row_pairs(x: Sequences, y: Sequences, out: NDArray[Any]) -> None:
    """Fill `out[i]` for row i of `x` and of `y`."""
    if x.lengths.max() < y.lengths.max():
        x, y = y, x  # the lanes' side is the one that is copied
    # Lanes run for as long as the longest row on either side, so group by both lengths.
    groups = _in_groups(np.lexsort((-x.lengths, -np.round(4 * np.log2(y.lengths + 1)))))
    jobs = min(_job_count(int(x.lengths @ y.lengths) * x.channels), len(groups))
    shares = [(groups[first::jobs], np.zeros(1, np.int64)) for first in range(jobs)]
    _run(x, y, shares, out, (0, 1), paired=True)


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


def _run(
    x: Sequences,
    y: Sequences,
    shares: list[tuple[NDArray[np.int64], NDArray[np.int64]]],
    out: NDArray[Any],
    strides: tuple[int, int],
    *,
    paired: bool,
) -> None:
    sweep = compile_sweep(x.metric, one_channel=x.channels == 1, windowed=x.radii is not None)
    sides = (*_arrays(x), *_arrays(y))
    on_all_cores(
        lambda share: sweep(*sides, share[0].copy(), share[1], paired, out.reshape(-1), *strides),
        shares,
    )


def _arrays(side: Sequences) -> list[NDArray[Any]]:
    radii = np.zeros(len(side), np.int32) if side.radii is None else side.radii
    return [read_only(array) for array in (side.frames, side.row_splits, radii)]
