"""Fill or read a large array on either device in *pieces* of about 8 MiB, on many threads.

The caller's function, which typically reads or writes a file, always sees a piece in host memory.
A GPU array's pieces are staged in a few pinned buffers, which are reused because pinning is slow.
Each buffer has a stream, so one piece is read while others are copied, and kernels run meanwhile.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from distrag.device.cores import machine_cores

PIECE_BYTES = 8 << 20
MAX_THREADS = 12

Visitor: TypeAlias = Callable[[int, NDArray[np.uint8]], object]
"""Takes the index of a piece's first row, and the piece on the host, which it must not keep."""

_idle_buffers: dict[int, list[tuple[Any, NDArray[np.uint8]]]] = collections.defaultdict(list)


def fill(rows: Any, write_to: Visitor) -> None:
    """Fill a contiguous matrix of bytes by calling `write_to` with each piece of whole rows."""
    _in_pieces(rows, write_to, is_filling=True)


def drain(rows: Any, read_from: Visitor) -> None:
    """Call `read_from` with each piece of whole rows of a contiguous matrix of bytes."""
    _in_pieces(rows, read_from, is_filling=False)


def _in_pieces(rows: Any, visit: Visitor, *, is_filling: bool) -> None:
    step, move = max(PIECE_BYTES // max(rows.shape[1], 1), 1), visit
    if not isinstance(rows, np.ndarray):
        with rows.device:
            # Kernels may still be writing this memory, or reading what was in it before.
            ready = sys.modules["cupy"].cuda.get_current_stream().record()
        move = functools.partial(_through_pinned_buffer, visit, ready, is_filling)
    if 0 < len(rows) <= step:
        move(0, rows)
        return
    pieces = []
    try:
        for first in range(0, len(rows), step):
            pieces.append(_threads().submit(move, first, rows[first : first + step]))
        for piece in pieces:
            piece.result()
    finally:
        # After an error or an interrupt, no piece may outlive the file that the caller will close.
        wait([piece for piece in pieces if not piece.cancel()])


def _through_pinned_buffer(
    visit: Visitor, ready: Any, is_filling: bool, first: int, piece: Any
) -> None:
    """Visit a piece of a GPU array by way of a host buffer, once the event `ready` has passed."""
    with piece.device, _pinned_buffer(piece.device.id, piece.size) as (stream, buffer):
        stream.wait_event(ready)
        if is_filling:
            visit(first, buffer.reshape(piece.shape))
            piece.data.copy_from_host_async(buffer.ctypes.data, piece.size, stream)
            stream.synchronize()
        else:
            piece.data.copy_to_host_async(buffer.ctypes.data, piece.size, stream)
            stream.synchronize()
            visit(first, buffer.reshape(piece.shape))


@contextlib.contextmanager
def _pinned_buffer(gpu: int, size: int) -> Iterator[tuple[Any, NDArray[np.uint8]]]:
    """Borrow a stream and a host buffer of `size` bytes."""
    import cupy

    idle = _idle_buffers[gpu]
    try:
        stream, buffer = idle.pop()
    except IndexError:
        memory = cupy.cuda.alloc_pinned_memory(PIECE_BYTES)
        stream, buffer = cupy.cuda.Stream(non_blocking=True), np.frombuffer(memory, np.uint8)
    try:
        # Only a single row can be larger than a piece.
        yield stream, buffer[:size] if size <= len(buffer) else np.empty(size, np.uint8)
    finally:
        idle.append((stream, buffer))


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(machine_cores(), MAX_THREADS), thread_name_prefix="distrag-io")


os.register_at_fork(after_in_child=_threads.cache_clear)
