"""Long reads from a local file to a GPU, through KvikIO, whose threads do not need the GIL."""

from __future__ import annotations

import functools
import importlib.util
import os
import threading
from pathlib import Path
from typing import Any

import numpy as np

from distrag.device import staging
from distrag.device.cores import machine_cores

_MOST_THREADS = 14

_setup_lock = threading.Lock()  # its pool must not be resized while another thread reads

# After a failed read, KvikIO's other threads may still write to its target.
_never_freed: list[Any] = []


def is_worthwhile(size: int) -> bool:
    """Tell whether a read of this size should come this way."""
    return size > staging.PIECE_BYTES and _kvikio() is not None


def read(path: Path, offset: int, size: int) -> Any:
    """Return a range of a file as bytes on the current GPU."""
    import cupy

    target = cupy.empty(size, np.uint8)
    cupy.cuda.get_current_stream().synchronize()  # kernels may still use this memory
    try:
        with _kvikio().CuFile(path) as file:
            file.read(target, file_offset=offset)
    except BaseException as error:
        _never_freed.append(target)
        if isinstance(error, RuntimeError):
            raise OSError(f"{path} could not be read: {error}") from None
        raise
    return target


@functools.cache
def _kvikio() -> Any:
    if importlib.util.find_spec("kvikio") is None:
        return None
    with _setup_lock:
        import kvikio.defaults

        # Left alone, it would use one thread, and pass by the page cache where it can.
        if "KVIKIO_NTHREADS" not in os.environ and kvikio.defaults.get("num_threads") == 1:
            kvikio.defaults.set("num_threads", min(machine_cores(), _MOST_THREADS))
        if "KVIKIO_COMPAT_MODE" not in os.environ:
            kvikio.defaults.set("compat_mode", kvikio.CompatMode.ON)
    return kvikio
