"""Check that a step's operands agree in rows, lengths and device, and fit in memory."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from distrag.arrays.core.chunk import Chunk
from distrag.arrays.core.error_labels import list_name, row_name
from distrag.arrays.core.validation import first_true
from distrag.device import Array, Device, device_of, memory_bytes, to_device, to_host


def on_device_of(chunk: Chunk, array: Array) -> Array:
    """Return `array` on the device of `chunk`.

    A NumPy array is copied to the GPU if the chunk is there. A CuPy array is never copied to the
    host: with a chunk on the host, it raises a ValueError.
    """
    if device_of(array) == "cpu":
        return to_device(array, chunk.device)
    require_device(chunk, "cuda")
    return array


def require_device(chunk: Chunk, device: str) -> None:
    """Raise a ValueError unless `chunk` is on `device`, the device of another operand."""
    if device != chunk.device:
        raise ValueError(
            f"Expected operands on one device, got one on {chunk.device} and one on {device}. "
            "Move a Ragged or a CSR with to()."
        )


def require_same_lists(first: Chunk, second: Chunk, last_axis: int) -> None:
    """Raise a ValueError unless two chunks have the same row splits on axes 1 to `last_axis`.

    They must always have equally many rows. If `last_axis` is above 0, they must be on one device
    too.
    """
    if len(first) != len(second):
        raise ValueError(
            f"Expected operands with equally many rows, got {len(first)} and {len(second)}."
        )
    if last_axis:
        require_device(first, second.device)
    shapes = first.ragged_shape, second.ragged_shape
    for axis in range(1, last_axis + 1):
        left, right = (shape.row_splits(axis) for shape in shapes)
        if left is not right and (at := first_true(left[1:] != right[1:])) is not None:
            a, b = (int(shape.lengths(axis)[at]) for shape in shapes)
            raise ValueError(
                f"Expected operands with equal lengths along axis {axis}, but "
                f"{list_name(axis, at)} has {a} items in one and {b} in the other."
            )


def require_real(operand: Any, operation: str) -> None:
    """Raise a TypeError if `operand` is complex. It is a dtype, or anything that has one."""
    if (dtype := getattr(operand, "dtype", operand)).kind == "c":
        raise TypeError(
            f"Expected real values for {operation}, got {dtype}. Take their magnitudes first."
        )


def require_room(
    shape: tuple[int, ...], dtype: np.dtype[Any], device: Device, what: str = "A dense result"
) -> None:
    """Raise a MemoryError if an array would exceed all the memory of the host or current GPU.

    Call it before allocating. The message calls the array `what`.
    """
    size, memory = math.prod(shape) * dtype.itemsize, memory_bytes(device)
    if size > memory:
        raise MemoryError(
            f"{what} of the shape {shape} and the type {dtype} would take {size / 2**30:,.1f} GiB, "
            f"and the {'GPU' if device == 'cuda' else 'host'} has {memory / 2**30:,.1f} GiB."
        )


def require_fit(rows: Chunk, item_bytes: int, device: Device) -> None:
    """Raise a MemoryError if a worker cannot hold one of the rows or, on the host, all of them.

    Only the row splits of `rows` are used, so this can run before the values are read. `item_bytes`
    is the size of one innermost item.
    """
    sizes, limit = np.diff(to_host(rows._value_splits())) * item_bytes, memory_bytes(device)
    where = f"this worker has {limit:,} bytes on the {'GPU' if device == 'cuda' else 'host'}"
    if (at := first_true(sizes > limit)) is not None:
        raise MemoryError(
            f"Expected rows that fit in memory, but {row_name(at)} takes {sizes[at]:,} bytes, and "
            f"{where}. Filter it out by its length, or use a larger worker."
        )
    # A GPU worker's limit is only where it begins to spill, so a partition may exceed it.
    if device == "cpu" and sizes.sum() > limit:
        raise MemoryError(
            f"Expected partitions that fit in memory, but one takes {sizes.sum():,} bytes, and "
            f"{where}. Cut them with repartition(partition_size=...)."
        )
