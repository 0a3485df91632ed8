"""Read large ranges of a local file into GPU memory with KvikIO, whose threads need no GIL."""

from __future__ import annotations

import functools
import os
import threading
from typing import Any

import numpy as np

from distrag.device import staging
from distrag.device.cores import machine_cores

_MAX_THREADS = 14
_TASK_BYTES = 8 << 20  # about a tenth faster than KvikIO's default of 4 MiB

_setup_lock = (
    threading.Lock()
)  # KvikIO's thread pool must not be resized while another thread reads


def is_worthwhile(size: int) -> bool:
    """Tell whether KvikIO is available, and a read of `size` bytes is large enough to use it."""
    return size > staging.PIECE_BYTES and _kvikio() is not None


def read(path: str, offset: int, size: int) -> Any:
    """Return `size` bytes from `offset` on the current GPU. A short read raises `OSError`."""
    import cupy

    target = cupy.empty(size, np.uint8)
    cupy.cuda.get_current_stream().synchronize()  # kernels may still use this memory
    try:
        with _kvikio().CuFile(path) as file:
            count = file.read(target, file_offset=offset, task_size=_TASK_BYTES)
    except RuntimeError as error:
        raise OSError(f"{path} could not be read: {error}") from None
    if count != size:
        raise OSError(f"{path} gave {count} of {size} bytes.")
    return target


@functools.cache
def _kvikio() -> Any:
    """Import and configure KvikIO. Return the module, or None if it is not available."""
    with _setup_lock:
        try:
            import kvikio.defaults
        except (ImportError, OSError, RuntimeError):
            return None  # staging.py is used instead, at about two thirds of the speed

        # By default KvikIO uses one thread, and bypasses the page cache where it can.
        if "KVIKIO_NTHREADS" not in os.environ and kvikio.defaults.get("num_threads") == 1:
            kvikio.defaults.set("num_threads", min(machine_cores(), _MAX_THREADS))
        if "KVIKIO_COMPAT_MODE" not in os.environ:
            kvikio.defaults.set("compat_mode", kvikio.CompatMode.ON)
    return kvikio
