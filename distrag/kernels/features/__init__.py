"""Kaldi's speech features: log energies in mel filters, and differences along time.

One kernel cuts a block of frames from the waveforms and windows them, SciPy or cuFFT transforms the
block, and a second kernel applies the filters. The frames of all rows lie end to end.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from distrag.device import Array, as_struct, namespace
from distrag.kernels import twin_for
from distrag.kernels.gather import splits_to_ids

LEAST_ENERGY = float(np.finfo(np.float32).eps)
"""Kaldi raises a lower energy to this before it takes the logarithm."""


class Framing(NamedTuple):
    """How frames are cut from a waveform, and what is done to them before the transform."""

    shift: int
    start: int
    """The first frame's first sample. Samples outside the row are mirrored into it."""
    removes_mean: int
    seed: int
    scale: float
    dither: float
    preemphasis: float

    def as_struct(self) -> Array:
        """Return the struct of this name in ``filterbank.cu``."""
        return as_struct(*self)


class Filters(NamedTuple):
    """Filter i weighs the powers from bin ``firsts[i]`` on by ``weights[:counts[i], i]``."""

    firsts: Array
    counts: Array
    weights: Array


def transform_size(window: int) -> int:
    """Return the power of two to which a frame of `window` samples is padded."""
    return 1 << (window - 1).bit_length()


def filterbank(
    samples: Array,
    splits: Array,
    frame_splits: Array,
    framing: Framing,
    window: Array,
    filters: Filters,
) -> tuple[Array, Array]:
    """Return each frame's log energy in each filter, and its energy before the pre-emphasis.

    `samples` are float32, and `frame_splits` say how many frames each row gives.
    """
    with twin_for(samples, __name__) as twin:
        xp, total = namespace(samples), int(frame_splits[-1])
        out = xp.empty((total, len(filters.firsts)), np.float32)
        energies, rows = xp.empty(total, np.float32), splits_to_ids(frame_splits, total)
        waves = xp.ascontiguousarray(samples), splits, frame_splits, rows
        filters, window = Filters(*map(xp.asarray, filters)), xp.asarray(window)

        def run(first: int, stop: int, frames: Array) -> None:
            twin.cut_frames(*waves, first, framing, window, frames, energies[first:stop])
            twin.apply_filters(twin.transform(frames), filters, out[first:stop])

        twin.in_blocks(run, total, transform_size(len(window)))
        return out, energies


def correlate(frames: Array, splits: Array, taps: Array) -> Array:
    """Apply each row of `taps`, centred, along each list. Its end frames repeat beyond its ends.

    `frames` is (frames, channels), and the result (frames, len(taps), channels).
    """
    with twin_for(frames, __name__) as twin:
        xp = namespace(frames)
        out = xp.empty((len(frames), len(taps), frames.shape[1]), frames.dtype)
        twin.correlate(xp.ascontiguousarray(frames), splits, xp.asarray(taps, frames.dtype), out)
        return out
