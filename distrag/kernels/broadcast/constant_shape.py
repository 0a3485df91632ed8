"""A shape of fixed rank, small enough to pass to a kernel by value. See constant_shape.cuh.

Kernels need only `dims` and `bindex` (the index after broadcasting).
A slice is made on the host, as strides and an offset.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

RANK = 4

_STRUCT = struct.Struct(f"{3 * RANK + 1}q")
_BYTES = np.dtype((np.void, _STRUCT.size))


@dataclass(frozen=True)
class ConstantShape:
    """Where the elements of a strided array are, counted in elements."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, shape: Sequence[int], stride: Sequence[int] | None = None) -> ConstantShape:
        """Pad a shape on the left with ones. With no `stride`, the array is contiguous."""
        padding = RANK - len(shape)
        if padding < 0:
            raise ValueError(f"Expected at most {RANK} axes, got the shape {tuple(shape)}.")
        if stride is None:
            stride = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return cls((*[1] * padding, *shape), (*[math.prod(shape)] * padding, *stride))

    @property
    def bstride(self) -> tuple[int, ...]:
        """The strides, with 0 on each axis of size 1, along which the array is broadcast."""
        return tuple([0 if n == 1 else s for n, s in zip(self.shape, self.stride, strict=True)])

    def dims(self, position: int) -> tuple[int, ...]:
        """Return the coordinates of an element, given its number in C order."""
        return tuple(map(int, np.unravel_index(position, self.shape)))

    def index(self, dims: Sequence[int]) -> int:
        """Return the address of an element."""
        return self.offset + int(np.dot(dims, self.stride))

    def bindex(self, dims: Sequence[int]) -> int:
        """Return the address of the element that is broadcast to these coordinates."""
        return self.offset + int(np.dot(dims, self.bstride))

    def __getitem__(self, slices: tuple[slice, ...]) -> ConstantShape:
        """Slice the last axes, as Python slices."""
        slices = (*[slice(None)] * (RANK - len(slices)), *slices)
        kept = [range(size)[index] for size, index in zip(self.shape, slices, strict=True)]
        return ConstantShape(
            tuple(map(len, kept)),
            tuple(axis.step * stride for axis, stride in zip(kept, self.stride, strict=True)),
            self.index([axis.start for axis in kept]),
        )

    def as_struct(self) -> NDArray[Any]:
        """Return the bytes of the C++ struct."""
        return np.frombuffer(
            _STRUCT.pack(*self.shape, *self.stride, *self.bstride, self.offset), _BYTES
        )
