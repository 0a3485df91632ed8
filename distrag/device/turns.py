"""Letting the threads of one process take turns on a GPU, which has room for only a few tasks."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator

from distrag.device import placement

# A task holds a few partitions of up to 512 MiB, and DTW's blocks take up to a quarter of the card.
_BYTES_FOR_A_TASK, _MOST_TASKS = 4 << 30, 4

_turns: dict[int, threading.Semaphore] = {}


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
        # A job that a task starts would otherwise wait for the turn which that task holds.
        if placement.before_gpu_use.get() is None:
            take_turn = functools.cache(functools.partial(_take_turn, stack, gpu))
            stack.callback(placement.before_gpu_use.reset, placement.before_gpu_use.set(take_turn))
        yield


def _take_turn(stack: contextlib.ExitStack[bool | None], gpu: int | None) -> None:
    import cupy

    gpu = stack.enter_context(cupy.cuda.Device(gpu)).id
    tasks = min(max(placement.memory_bytes("cuda") // _BYTES_FOR_A_TASK, 1), _MOST_TASKS)
    stack.enter_context(_turns.setdefault(gpu, threading.Semaphore(tasks)))
