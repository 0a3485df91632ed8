"""Run CPU kernels on several cores. They release the GIL, so threads are enough."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import TypeVar

Job = TypeVar("Job")

_single_core = ContextVar("single_core", default=False)


@contextlib.contextmanager
def single_core() -> Iterator[None]:
    """Keep kernels on the calling thread, for a caller that already has a thread per core."""
    token = _single_core.set(True)
    try:
        yield
    finally:
        _single_core.reset(token)


def core_count() -> int:
    """Return how many cores a kernel called from this thread may use."""
    return 1 if _single_core.get() else machine_cores()


def machine_cores() -> int:
    """Return how many cores this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def on_all_cores(run: Callable[[Job], object], jobs: Sequence[Job]) -> None:
    """Call `run` with each job, on up to `core_count` threads, and wait until all are done."""
    threads = min(core_count(), len(jobs))
    if threads <= 1:
        for job in jobs:
            run(job)
        return
    with ThreadPoolExecutor(threads, thread_name_prefix="distrag") as pool:
        list(pool.map(run, jobs))
