"""Handle SIGINT, SIGTERM and SIGHUP, so that a command removes its temporary files."""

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
    """Call `work`, and return the exit status that it gives.

    A signal to stop raises `KeyboardInterrupt` in `work`, so that its ``with`` blocks clean up.
    The process then ends by that same signal, and this function does not return.
    """
    if threading.current_thread() is not threading.main_thread():
        return work()
    received: list[int] = []

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        # Tools such as `timeout` send a signal twice, and only Ctrl-C may cut the cleanup short.
        if len(received) == 1 or number == signal.SIGINT:
            raise KeyboardInterrupt

    with contextlib.ExitStack() as stack:
        for number in _STOPPING:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):  # nohup ignores SIGHUP
                stack.callback(signal.signal, number, signal.signal(number, interrupt))
        try:
            status = work()
        except KeyboardInterrupt:
            received.append(signal.SIGINT)
        if received:
            _end_by(received[0])
    return status


def _end_by(number: int) -> NoReturn:
    """Run the exit functions, and then end the process by the signal `number`."""
    gc.collect()  # closes interrupted generators, whose jobs hold scratch folders
    signal.signal(number, signal.SIG_DFL)
    # The exit functions wait for running tasks, which could otherwise recreate a scratch folder.
    # The timer limits that wait, in case a task is in the middle of a long kernel.
    threading.Timer(_SECONDS_FOR_RUNNING_TASKS, signal.raise_signal, [number]).start()
    atexit._run_exitfuncs()
    signal.raise_signal(number)
    raise SystemExit(128 + number)  # a container's process 1 survives signals from itself
