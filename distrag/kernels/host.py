"""Helpers for the CPU kernels: uniform arguments for Numba, and division of work among cores."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.device import core_count, on_all_cores

_MIN_VALUES_PER_JOB = 1 << 18  # about what it costs to wake a thread
_JOBS_PER_CORE = 4


def read_only(array: NDArray[Any]) -> NDArray[Any]:
    """Return a contiguous, read-only array; Numba would compile once for each mix of flags."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def row_shares(splits: NDArray[np.int64], width: int, max_jobs: int) -> list[tuple[int, int]]:
    """Cut the rows into at most `max_jobs` ranges ``(start, stop)`` with about equally many items.

    `width` is the cost of an item, counted in values. Small inputs get fewer ranges.
    """
    rows, items = len(splits) - 1, int(splits[-1])
    jobs = min(max_jobs, items * width // _MIN_VALUES_PER_JOB)
    cuts = np.searchsorted(splits, np.arange(1, jobs) * items // max(jobs, 1)).tolist()
    return list(itertools.pairwise([0, *cuts, rows]))


def share_rows(run: Callable[[int, int], object], splits: NDArray[np.int64], width: int) -> None:
    """Call ``run(start, stop)`` on all cores, for the ranges of rows that `row_shares` gives."""
    max_jobs = cores * _JOBS_PER_CORE if (cores := core_count()) > 1 else 1
    on_all_cores(lambda share: run(*share), row_shares(splits, width, max_jobs))


def share_values(run: Callable[[slice], object], size: int) -> None:
    """Call `run` on all cores, with slices that between them cover `size` values."""
    step = max(-(-size // (core_count() * _JOBS_PER_CORE)), _MIN_VALUES_PER_JOB)
    on_all_cores(run, [slice(start, start + step) for start in range(0, size, step)])
