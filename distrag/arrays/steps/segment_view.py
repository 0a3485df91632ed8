"""Seeing any axes of a chunk as what the row kernels take: (frames, channels) and splits."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np

from distrag.arrays.core.chunk import Chunk
from distrag.device import Array, namespace


class Lines:
    """The values as lines that run along `axes`, whose ragged ones must be the innermost.

    Dense axes among them are moved into the frames, and the other dense axes are the channels.
    """

    def __init__(self, chunk: Chunk, axes: Collection[int]) -> None:
        values, depth, xp = chunk.values, chunk.ragged_axes, namespace(chunk.values)
        moved = sorted(axis - depth for axis in axes if axis > depth)
        kept = [axis for axis in range(1, values.ndim) if axis not in moved]
        spread = math.prod(values.shape[axis] for axis in moved)
        channels = math.prod(values.shape[axis] for axis in kept)
        self._order = (0, *moved, *kept)
        self._shape = tuple(values.shape[axis] for axis in self._order)
        values = values.transpose(self._order) if moved else values
        self.frames = values.reshape(len(values) * spread, channels)

        outermost = min([*axes, depth + 1])
        splits = chunk._value_splits(outermost - 1) if outermost else xp.asarray([0, len(values)])
        self.splits = splits if spread == 1 else splits * spread
        self.layers_above = chunk.ragged_shape.layers[: max(outermost - 1, 0)]

    def restored(self, frames: Array) -> Array:
        """Give an array like `frames` the shape of the chunk's values."""
        values = frames.reshape(self._shape).transpose(np.argsort(self._order).tolist())
        return namespace(values).ascontiguousarray(values)
