"""Cleaning up before the process ends by a signal."""

from __future__ import annotations

import atexit
import contextlib
import gc
import signal
import threading
from collections.abc import Callable
from typing import NoReturn

_STOPPING = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
_SECONDS_FOR_RUNNING_TASKS = 5


def run_until_signalled(work: Callable[[], int]) -> int:
    """Run `work`. On a signal to stop, let it clean up, and then end by that signal."""
    if threading.current_thread() is not threading.main_thread():
        return work()
    received: list[int] = []

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        # Tools such as `timeout` send a signal twice, which must not cut the cleaning short.
        if len(received) == 1 or number == signal.SIGINT:
            raise KeyboardInterrupt

    with contextlib.ExitStack() as stack:
        for number in _STOPPING:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):  # as under nohup
                stack.callback(signal.signal, number, signal.signal(number, interrupt))
        try:
            status = work()
        except KeyboardInterrupt:
            received.append(signal.SIGINT)
        if received:
            _end_by(received[0])
    return status


def _end_by(number: int) -> NoReturn:
    gc.collect()  # closes the generators that were cut off, whose jobs hold scratch folders
    signal.signal(number, signal.SIG_DFL)
    # The exit functions wait for running tasks, which could else make their scratch folder again.
    # A task in the middle of a long kernel is not waited for.
    threading.Timer(_SECONDS_FOR_RUNNING_TASKS, signal.raise_signal, [number]).start()
    atexit._run_exitfuncs()
    signal.raise_signal(number)
    raise SystemExit(128 + number)  # process 1 of a container is not ended by its own signals
