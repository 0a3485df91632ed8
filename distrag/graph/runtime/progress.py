"""A progress bar for whatever is computed in a block."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sized
from contextvars import ContextVar
from typing import Any

from dask.callbacks import Callback
from dask.utils import format_time
from distributed import Client, span

from distrag.graph.runtime.workers import active_client

_QUIET_SECONDS, _SECONDS_BETWEEN_DRAWS = 1.0, 0.25
_WIDTH = 30

_bar: ContextVar[_Bar | None] = ContextVar("bar", default=None)


@contextlib.contextmanager
def progress(label: str = "distrag") -> Iterator[None]:
    """Show on standard error how many of the block's tasks are done, once it has run for a second.

    It counts those of the active client, or else of Dask's threads. The total grows with each job.
    `label` stands before the bar.
    """
    client = active_client()
    with _on_cluster(client, label) if client else _on_threads() as count_tasks:
        bar = _Bar(label, count_tasks)
        token = _bar.set(bar)
        bar.start()
        try:
            yield
        finally:
            _bar.reset(token)
            bar.has_ended.set()
            bar.join()


def count_partitions(partitions: Sized) -> Callable[[], None]:
    """Let any bar count partitions, which are submitted a few at a time, in the place of tasks."""
    counts = [0, len(partitions)]

    def advance() -> None:
        counts[0] += 1

    if bar := _bar.get():
        bar.partitions = counts
    return advance


class _Bar(threading.Thread):
    def __init__(self, label: str, count_tasks: Callable[[], tuple[int, int]]) -> None:
        super().__init__(name="distrag-progress", daemon=True)
        self._label, self._count_tasks, self._began = label, count_tasks, time.monotonic()
        self.has_ended = threading.Event()
        self.partitions: list[int] | None = None

    def run(self) -> None:
        if self.has_ended.wait(_QUIET_SECONDS):
            return
        with contextlib.suppress(OSError, RuntimeError):  # the job itself reports a lost cluster
            self._draw()
            while not self.has_ended.wait(_SECONDS_BETWEEN_DRAWS):
                self._draw()
            self._draw()
        print(file=sys.stderr)

    def _draw(self) -> None:
        tasks, partitions = self._count_tasks(), self.partitions
        if partitions and partitions[0] == partitions[1] and tasks[0] < tasks[1]:
            partitions = self.partitions = None  # another job has begun
        done, total = partitions or tasks
        filled, took = "#" * (_WIDTH * done // max(total, 1)), time.monotonic() - self._began
        counts = f"{done:,} of {total:,} {'partitions' if partitions else 'tasks'}"
        line = f"{self._label} [{filled:{_WIDTH}}] {counts}, {format_time(took)}"
        print(f"\r{line:79}", end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _on_threads() -> Iterator[Callable[[], tuple[int, int]]]:
    started, finished = list[int](), list[None]()  # appending is safe on any thread

    def start(graph: Any, state: Any) -> None:
        started.append(len(state["ready"]) + len(state["waiting"]))

    with Callback(start_state=start, posttask=lambda *_: finished.append(None)):
        yield lambda: (len(finished), sum(started))


@contextlib.contextmanager
def _on_cluster(client: Client, label: str) -> Iterator[Callable[[], tuple[int, int]]]:
    def count(span_id: str, dask_scheduler: Any) -> tuple[int, int]:
        own = dask_scheduler.extensions["spans"].spans.get(span_id)
        states = own.states if own else {}
        return states.get("memory", 0) + states.get("forgotten", 0) + states.get(
            "released", 0
        ), sum(states.values())

    with span(label) as span_id:
        yield lambda: client.run_on_scheduler(count, span_id)
