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
from distrag.kernels.dtw.tensor_cores.rectangles import TILE
from distrag.kernels.spans import launch_warps

SPLIT = KernelTemplate(Path(__file__).with_name("split.cu"), "split")

_GROUP_WORDS, _FRAME_WORDS = 16, 12
_STRUCT = struct.Struct("3Q3q")

# A batch meets many others, and is split only once.
_sides = weakref.WeakKeyDictionary[Sequences, dict[bool, "Side"]]()


@dataclass(frozen=True)
class Side:
    """The arrays that the struct of this name points to."""

    values: Array
    frames: Array
    words: Array
    groups: int

    @classmethod
    def of(cls, batch: Sequences, *, is_split: bool) -> Side:
        """Return a batch's form. It must be split unless the frames came as float16."""
        forms = _sides.setdefault(batch, {})
        if is_split not in forms:
            xp, count = namespace(batch.frames), len(batch.frames)
            groups = -(-batch.channels // (_GROUP_WORDS * (1 if is_split else 2)))
            frames = xp.empty((count + TILE, _FRAME_WORDS), np.uint32)
            words = xp.empty((groups * count + TILE, _GROUP_WORDS), np.uint32)
            launch_warps(
                SPLIT(SPLIT=is_split),
                count,
                side=(side := cls(batch.frames, frames, words, groups)),
                is_cosine=batch.metric == "cosine",
                row_splits=xp.asarray(batch.row_splits),
                rows=len(batch),
                radii=None if batch.radii is None else xp.asarray(batch.radii),
            )
            forms[is_split] = side
        return forms[is_split]

    def as_struct(self) -> NDArray[Any]:
        """Return the bytes of the C++ struct."""
        addresses = (array.data.ptr for array in (self.values, self.frames, self.words))
        packed = _STRUCT.pack(*addresses, *self.values.shape, self.groups)
        return np.frombuffer(packed, (np.void, _STRUCT.size))
