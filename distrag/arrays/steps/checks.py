"""Holding the operands of a step to each other."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from distrag.arrays.core.chunk import Chunk
from distrag.arrays.core.error_labels import list_name, row_name
from distrag.arrays.core.validation import first_true
from distrag.device import Array, Device, device_of, memory_bytes, to_device, to_host


def on_device_of(chunk: Chunk, array: Array) -> Array:
    """Return a plain operand on the chunk's device. It is uploaded, but never downloaded."""
    if device_of(array) == "cpu":
        return to_device(array, chunk.device)
    require_device(chunk, "cuda")
    return array


def require_device(chunk: Chunk, device: str) -> None:
    """Refuse an operand that is on another device."""
    if device != chunk.device:
        raise ValueError(
            f"Expected operands on one device, got one on {chunk.device} and one on {device}. "
            "Move a Ragged or a CSR with to()."
        )


def require_same_lists(first: Chunk, second: Chunk, last_axis: int) -> None:
    """Refuse chunks whose rows, or whose lists along the axes up to `last_axis`, differ."""
    if len(first) != len(second):
        raise ValueError(
            f"Expected operands with equally many rows, got {len(first)} and {len(second)}."
        )
    if last_axis:
        require_device(first, second.device)
    shapes = first.ragged_shape, second.ragged_shape
    for axis in range(1, last_axis + 1):
        mine, theirs = (shape.row_splits(axis) for shape in shapes)
        if mine is not theirs and (at := first_true(mine[1:] != theirs[1:])) is not None:
            a, b = (int(shape.lengths(axis)[at]) for shape in shapes)
            raise ValueError(
                f"Expected operands with equal lengths along axis {axis}, but "
                f"{list_name(axis, at)} has {a} items in one and {b} in the other."
            )


def require_real(chunk: Any, operation: str) -> None:
    """Refuse complex values."""
    if chunk.dtype.kind == "c":
        raise TypeError(
            f"Expected real values for {operation}, got {chunk.dtype}. Take their magnitudes first."
        )


def require_room(
    shape: tuple[int, ...], dtype: np.dtype[Any], device: Device, what: str = "A dense result"
) -> None:
    """Refuse an array that is larger than all the memory of the host, or of the current GPU."""
    size, memory = math.prod(shape) * dtype.itemsize, memory_bytes(device)
    if size > memory:
        raise MemoryError(
            f"{what} of the shape {shape} and the type {dtype} would take {size / 2**30:,.1f} GiB, "
            f"and the {'GPU' if device == 'cuda' else 'host'} has {memory / 2**30:,.1f} GiB."
        )


def require_fit(rows: Chunk, item_bytes: int, device: Device) -> None:
    """Refuse a row that a worker cannot hold on a device; and on the CPU, such a partition."""
    sizes, limit = np.diff(to_host(rows._value_splits())) * item_bytes, memory_bytes(device)
    where = f"this worker has {limit:,} bytes on the {'GPU' if device == 'cuda' else 'host'}"
    if (at := first_true(sizes > limit)) is not None:
        raise MemoryError(
            f"Expected rows that fit in memory, but {row_name(at)} takes {sizes[at]:,} bytes, and "
            f"{where}. Filter it out by its length, or use a larger worker."
        )
    # A GPU worker's limit is only where it begins to spill.
    if device == "cpu" and sizes.sum() > limit:
        raise MemoryError(
            f"Expected partitions that fit in memory, but one takes {sizes.sum():,} bytes, and "
            f"{where}. Cut them with repartition(partition_size=...)."
        )
