"""Load the items of one partition on the worker's share of the host's cores.

A GPU worker has two task threads, which would leave most of its host idle while files are decoded.
So all tasks of a process hand their loading to a shared pool. It serves them in turn, and one task
then works on the GPU while the next one loads.
"""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import functools
import itertools
import os
import platform
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

from distributed.utils import set_thread_state, thread_state

from distrag.device import sharing_the_turn
from distrag.graph.runtime import workers

Item = TypeVar("Item")
Result = TypeVar("Result")

_RUNS_PER_THREAD = 8
_DASKS_TRIM_THRESHOLD = "65536"
_MALLOC_OPTIONS = {-1: 16 << 20, -3: 4 << 20}  # glibc's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD


def in_runs(
    load: Callable[[Sequence[Item]], Result], items: Sequence[Item], *, stage: str = "load"
) -> list[Result]:
    """Call `load` with runs of consecutive items, on several threads. Return its results in order.

    If runs fail, the error is that of the first. Each `stage` has a pool of its own, so that a task
    need not wait for the next task's loading to finish its own work.
    """
    threads = workers.core_share()
    if threads == 1 or len(items) <= 1:
        return [load(items)]
    count = min(len(items), _RUNS_PER_THREAD * threads)
    cuts = [len(items) * cut // count for cut in range(count + 1)]
    runs = [items[start:stop] for start, stop in itertools.pairwise(cuts)]
    helper = _like_this_thread(dict(vars(thread_state)))
    pool, turn = _pool(threads, stage)
    with turn:  # Tasks that mixed their runs would all finish loading at the same time.
        futures = [pool.submit(contextvars.copy_context().run, helper(load), run) for run in runs]
    try:
        # A run that no thread has begun is loaded here, so a job inside a loader cannot deadlock.
        return [
            load(run) if future.cancel() else future.result()
            for run, future in zip(runs, futures, strict=True)
        ]
    finally:
        wait([future for future in futures if not future.cancel()])


def each(load: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return ``load(item)`` for each item, which is computed as in `in_runs`."""
    runs = in_runs(lambda run: list(map(load, run)), items)
    return list(itertools.chain.from_iterable(runs))


@contextlib.contextmanager
def _like_this_thread(dask_state: dict[str, Any]) -> Iterator[None]:
    """Give a thread of the pool the task's GPU, and what ``distributed.get_worker`` looks for."""
    with set_thread_state(**dask_state), sharing_the_turn():
        yield


@functools.cache
def _pool(threads: int, stage: str) -> tuple[ThreadPoolExecutor, threading.Lock]:
    _reuse_freed_memory()
    return ThreadPoolExecutor(threads, thread_name_prefix=f"distrag-{stage}"), threading.Lock()


def _reuse_freed_memory() -> None:
    """Let malloc keep a loader's buffers for the next item.

    Dask has its workers return any block of 128 KiB or more to the system at once. Many threads
    then spend more time on page faults than on loading.
    """
    is_dasks = os.environ.get("MALLOC_TRIM_THRESHOLD_") == _DASKS_TRIM_THRESHOLD
    is_dasks &= "MALLOC_MMAP_THRESHOLD_" not in os.environ
    if is_dasks and workers.this_worker() and platform.libc_ver()[0] == "glibc":
        for option, size in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, size)


os.register_at_fork(after_in_child=_pool.cache_clear)
