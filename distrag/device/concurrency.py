"""Limit how many threads of one process use a GPU at once, since its memory holds few tasks.

Each GPU has a semaphore. A task acquires it when it first uses the GPU, which is called taking a
*turn*, and releases it when the task ends.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar

from distrag.device import placement

# A task holds a few partitions of up to 512 MiB, and DTW's blocks take up to a quarter of the card.
_BYTES_PER_TASK, MAX_TASKS_ON_A_GPU = 4 << 30, 4

_semaphores: dict[int, threading.Semaphore] = {}
_current_turn: ContextVar[_Turn | None] = ContextVar("turn", default=None)


def current_gpu() -> int | None:
    """Return this thread's current GPU in CuPy or PyTorch, or None. Does not initialise CUDA."""
    # Another thread may be halfway through importing either library.
    if cuda := getattr(sys.modules.get("cupy"), "cuda", None):
        with contextlib.suppress(RuntimeError, AttributeError):  # CUDA has not started
            if cuda.driver.ctxGetCurrent():
                return int(cuda.runtime.getDevice())
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return int(cuda.current_device()) if cuda and cuda.is_initialized() else None


@contextlib.contextmanager
def taking_turns_on_gpu(gpu: int | None) -> Iterator[None]:
    """When the block first uses a GPU, make `gpu` the current one, and wait for a turn on it.

    Until then the block runs freely, so that all threads can parse files at once. If `gpu` is
    None, the thread keeps its current GPU.
    """
    with contextlib.ExitStack() as stack:
        # A job that runs inside a task shares that task's turn. Waiting for another could deadlock.
        if (turn := _current_turn.get()) is None:
            turn = stack.enter_context(contextlib.closing(_Turn(gpu)))
            stack.callback(_current_turn.reset, _current_turn.set(turn))

        @functools.cache
        def prepare() -> None:
            import cupy

            turn.take(stack.enter_context(cupy.cuda.Device(gpu)).id)

        stack.callback(placement.before_gpu_use.reset, placement.before_gpu_use.set(prepare))
        yield


def sharing_the_turn() -> contextlib.AbstractContextManager[None]:
    """Give a thread that has a copy of a task's context that task's GPU, once it needs one."""
    turn = _current_turn.get()
    return taking_turns_on_gpu(turn.gpu) if turn else contextlib.nullcontext()


class _Turn:
    """One task's hold on a GPU's semaphore. Only the first call of `take` acquires it."""

    def __init__(self, gpu: int | None) -> None:
        self.gpu, self._lock = gpu, threading.Lock()
        self._held: threading.Semaphore | None = None

    def take(self, gpu: int) -> None:
        with self._lock:
            if self._held is None:
                tasks = min(
                    max(placement.memory_bytes("cuda") // _BYTES_PER_TASK, 1), MAX_TASKS_ON_A_GPU
                )
                semaphore = _semaphores.setdefault(gpu, threading.Semaphore(tasks))
                semaphore.acquire()
                self._held = semaphore

    def close(self) -> None:
        if self._held is not None:
            self._held.release()
