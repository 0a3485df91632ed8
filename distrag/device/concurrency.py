"""Letting the threads of one process take turns on a GPU, which has room for only a few tasks."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar

from distrag.device import placement

# A task holds a few partitions of up to 512 MiB, and DTW's blocks take up to a quarter of the card.
_BYTES_FOR_A_TASK, _MOST_TASKS = 4 << 30, 4

_turns: dict[int, threading.Semaphore] = {}
_current_turn: ContextVar[_Turn | None] = ContextVar("turn", default=None)


def current_gpu() -> int | None:
    """Return the GPU that this thread has chosen, by CuPy or PyTorch. CUDA is not started."""
    # Another thread may be halfway through importing either.
    if cuda := getattr(sys.modules.get("cupy"), "cuda", None):
        with contextlib.suppress(RuntimeError, AttributeError):  # CUDA has not started
            if cuda.driver.ctxGetCurrent():
                return int(cuda.runtime.getDevice())
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return int(cuda.current_device()) if cuda and cuda.is_initialized() else None


@contextlib.contextmanager
def taking_turns_on_gpu(gpu: int | None) -> Iterator[None]:
    """Make the block wait for room on `gpu`, and make that the current one, when it first needs it.

    Until then it runs freely, so that all threads can parse files. None is the thread's own GPU.
    """
    with contextlib.ExitStack() as stack:
        # A job that a task starts shares that task's turn, for which it would otherwise wait.
        if (turn := _current_turn.get()) is None:
            turn = stack.enter_context(contextlib.closing(_Turn()))
            stack.callback(_current_turn.reset, _current_turn.set(turn))

        @functools.cache
        def prepare() -> None:
            import cupy

            turn.take(stack.enter_context(cupy.cuda.Device(gpu)).id)

        stack.callback(placement.before_gpu_use.reset, placement.before_gpu_use.set(prepare))
        yield


class _Turn:
    """One task's place among those that a GPU has room for."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held: threading.Semaphore | None = None

    def take(self, gpu: int) -> None:
        with self._lock:
            if self._held is None:
                tasks = min(
                    max(placement.memory_bytes("cuda") // _BYTES_FOR_A_TASK, 1), _MOST_TASKS
                )
                places = _turns.setdefault(gpu, threading.Semaphore(tasks))
                places.acquire()
                self._held = places

    def close(self) -> None:
        if self._held is not None:
            self._held.release()
