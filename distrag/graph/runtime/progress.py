"""A progress bar for the jobs that run inside a ``with`` block."""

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
    """Show a progress bar on standard error, once the block has run for a second.

    The bar counts the tasks of the active client, or else of Dask's threads. Its total grows with
    each job in the block. `label` is printed before it.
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
    """Make the current bar count partitions, and return a function to call after each of them.

    This is for jobs that are submitted a few partitions at a time, whose total of tasks is unknown.
    """
    counts = [0, len(partitions)]

    def advance() -> None:
        counts[0] += 1

    if bar := _bar.get():
        bar.partitions = counts
    return advance


class _Bar(threading.Thread):
    """Redraws the bar until `has_ended` is set. `count_tasks` returns (done, total)."""

    def __init__(self, label: str, count_tasks: Callable[[], tuple[int, int]]) -> None:
        super().__init__(name="distrag-progress", daemon=True)
        self._label, self._count_tasks, self._began = label, count_tasks, time.monotonic()
        self.has_ended = threading.Event()
        self.partitions: list[int] | None = None

    def run(self) -> None:
        if self.has_ended.wait(_QUIET_SECONDS):
            return
        with contextlib.suppress(OSError, RuntimeError):  # The job itself reports a lost cluster.
            self._draw()
            while not self.has_ended.wait(_SECONDS_BETWEEN_DRAWS):
                self._draw()
            self._draw()
        print(file=sys.stderr)

    def _draw(self) -> None:
        tasks, partitions = self._count_tasks(), self.partitions
        if partitions and partitions[0] == partitions[1] and tasks[0] < tasks[1]:
            partitions = self.partitions = None  # Another job has begun.
        done, total = partitions or tasks
        filled, took = "#" * (_WIDTH * done // max(total, 1)), time.monotonic() - self._began
        counts = f"{done:,} of {total:,} {'partitions' if partitions else 'tasks'}"
        line = f"{self._label} [{filled:{_WIDTH}}] {counts}, {format_time(took)}"
        print(f"\r{line:79}", end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _on_threads() -> Iterator[Callable[[], tuple[int, int]]]:
    started, finished = list[int](), list[None]()  # Appending is thread-safe.

    def start(graph: Any, state: Any) -> None:
        started.append(len(state["ready"]) + len(state["waiting"]))

    with Callback(start_state=start, posttask=lambda *_: finished.append(None)):
        yield lambda: (len(finished), sum(started))


@contextlib.contextmanager
def _on_cluster(client: Client, label: str) -> Iterator[Callable[[], tuple[int, int]]]:
    def count(span_id: str, dask_scheduler: Any) -> tuple[int, int]:
        found = dask_scheduler.extensions["spans"].spans.get(span_id)
        states = found.states if found else {}
        done = sum(states.get(state, 0) for state in ("memory", "forgotten", "released"))
        return done, sum(states.values())

    with span(label) as span_id:
        yield lambda: client.run_on_scheduler(count, span_id)
