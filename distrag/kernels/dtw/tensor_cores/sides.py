"""Batches of wide frames in the form that tensor cores take. sides.cuh describes it."""

from __future__ import annotations

import struct
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.device import Array, KernelTemplate, namespace
from distrag.kernels.dtw.sequences import Sequences
from distrag.kernels.spans import WIDEST_LOAD, launch_warps

SPLIT = KernelTemplate(Path(__file__).with_name("split.cu"), "split", for_hopper=True)

_GROUP_CHANNELS, _FRAME_WORDS = 32, 12
_STRUCT = struct.Struct("3Q4q")

# A batch meets many others, and is split only once.
_sides = weakref.WeakKeyDictionary[Sequences, dict[bool, "Side"]]()


@dataclass(frozen=True)
class Side:
    """The arrays that the struct of this name points to."""

    values: Array
    frames: Array
    planes: Array
    channels: int

    @classmethod
    def of(cls, batch: Sequences, *, is_split: bool) -> Side:
        """Return a batch's form. It must be split unless the frames came as float16."""
        forms = _sides.setdefault(batch, {})
        if is_split not in forms:
            xp, room = namespace(batch.frames), -(-len(batch.frames) // 8) * 8
            planes = -(-batch.channels // _GROUP_CHANNELS) * (8 if is_split else 4)
            frames = xp.empty((room, _FRAME_WORDS), np.uint32)
            halves = xp.empty((planes, room, 8), np.float16)
            launch_warps(
                SPLIT(SPLIT=is_split),
                len(batch.frames),
                side=(side := cls(_aligned(batch.frames), frames, halves, batch.channels)),
                is_cosine=batch.metric == "cosine",
                row_splits=xp.asarray(batch.row_splits),
                rows=len(batch),
                radii=None if batch.radii is None else xp.asarray(batch.radii),
            )
            forms[is_split] = side
        return forms[is_split]

    def as_struct(self) -> NDArray[Any]:
        """Return the bytes of the C++ struct."""
        addresses = (array.data.ptr for array in (self.values, self.frames, self.planes))
        count, pitch = self.values.shape
        packed = _STRUCT.pack(*addresses, count, len(self.frames), self.channels, pitch)
        return np.frombuffer(packed, (np.void, _STRUCT.size))


def _aligned(frames: Array) -> Array:
    """Return the frames, or a copy padded with zeros if they are not aligned to 16 bytes."""
    count, channels = frames.shape
    if not channels % 4 and not frames.data.ptr % WIDEST_LOAD:
        return frames
    padded = namespace(frames).zeros((count, channels + -channels % 4), frames.dtype)
    padded[:, :channels] = frames
    return padded
