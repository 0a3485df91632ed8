"""What the CPU twins share."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.device import core_count, on_all_cores

_LEAST_VALUES_PER_JOB = 1 << 18  # about what it costs to wake a thread
_JOBS_PER_CORE = 4


def read_only(array: NDArray[Any]) -> NDArray[Any]:
    """Return a contiguous, read-only form; Numba would compile once for each mix of flags."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def row_shares(splits: NDArray[np.int64], width: int, most: int) -> list[tuple[int, int]]:
    """Return the first and end rows of up to `most` runs with about equally many items."""
    rows, items = len(splits) - 1, int(splits[-1])
    jobs = min(most, items * width // _LEAST_VALUES_PER_JOB)
    cuts = np.searchsorted(splits, np.arange(1, jobs) * items // max(jobs, 1)).tolist()
    return list(itertools.pairwise([0, *cuts, rows]))


def share_rows(run: Callable[[int, int], object], splits: NDArray[np.int64], width: int) -> None:
    """Call ``run(first row, end row)`` on all cores."""
    most = cores * _JOBS_PER_CORE if (cores := core_count()) > 1 else 1
    on_all_cores(lambda share: run(*share), row_shares(splits, width, most))


def share_values(run: Callable[[slice], object], size: int) -> None:
    """Call `run` on all cores, with slices that between them cover `size` values."""
    step = max(-(-size // (core_count() * _JOBS_PER_CORE)), _LEAST_VALUES_PER_JOB)
    on_all_cores(run, [slice(start, start + step) for start in range(0, size, step)])
