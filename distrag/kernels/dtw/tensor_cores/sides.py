"""Batches of wide frames in the form that tensor cores take. sides.cuh describes it."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.device import Array, KernelTemplate, as_struct, namespace
from distrag.kernels.dtw.sequences import Sequences
from distrag.kernels.dtw.tensor_cores.rectangles import BUNDLE
from distrag.kernels.spans import WIDEST_LOAD, launch_warps

SPLIT = KernelTemplate(Path(__file__).with_name("split.cu"), "split", for_hopper=True)

_GROUP_CHANNELS, _FRAME_WORDS = 32, 12

# A batch meets many others, and is split only once.
_sides = weakref.WeakKeyDictionary[Sequences, dict[tuple[bool, bool], "Side"]]()


@dataclass(frozen=True)
class Side:
    """The arrays that the struct of this name points to."""

    values: Array
    frames: Array
    halves: Array
    channels: int

    @classmethod
    def of(cls, batch: Sequences, *, is_split: bool, is_low_first: bool) -> Side:
        """Return a batch's form. It must be split unless the frames came as float16."""
        forms = _sides.setdefault(batch, {})
        if (is_split, is_low_first) not in forms:
            xp, count = namespace(batch.frames), len(batch.frames)
            shape = -(-batch.channels // _GROUP_CHANNELS), -(-count // BUNDLE), 1 + is_split
            frames = xp.empty((count, _FRAME_WORDS), np.uint32)
            halves = xp.empty((*shape, _GROUP_CHANNELS * BUNDLE), np.float16)
            launch_warps(
                SPLIT(SPLIT=is_split),
                count,
                side=(side := cls(_aligned(batch.frames), frames, halves, batch.channels)),
                is_low_first=is_low_first,
                is_cosine=batch.metric == "cosine",
                row_splits=batch.splits_on_device,
                rows=len(batch),
                radii=None if batch.radii is None else xp.asarray(batch.radii),
            )
            forms[is_split, is_low_first] = side
        return forms[is_split, is_low_first]

    def as_struct(self) -> NDArray[Any]:
        """Return the bytes of the C++ struct."""
        count, pitch = self.values.shape
        return as_struct(self.values, self.frames, self.halves, count, self.channels, pitch)


def _aligned(frames: Array) -> Array:
    """Return the frames, or a copy padded with zeros if they are not aligned to 16 bytes."""
    count, channels = frames.shape
    if not channels % 4 and not frames.data.ptr % WIDEST_LOAD:
        return frames
    padded = namespace(frames).zeros((count, channels + -channels % 4), frames.dtype)
    padded[:, :channels] = frames
    return padded
