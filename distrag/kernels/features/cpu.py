"""Speech features on the CPU."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import scipy.fft
from numpy.typing import NDArray

from distrag.kernels import jit
from distrag.kernels.features import LEAST_ENERGY, Filters, Framing
from distrag.kernels.host import read_only, share_rows, share_values

_Array = NDArray[Any]

_BLOCK_VALUES = 1 << 16  # A block and its transform stay in the second-level cache.
_ANY_ORDER = {"reassoc", "contract"}  # lets sums be vectorised


def in_blocks(run: Callable[[int, int, _Array], None], total: int, size: int) -> None:
    """Call ``run(first, stop, frames)`` for blocks of frames, with room for `size` values each."""
    count = max(_BLOCK_VALUES // size, 1)

    def run_blocks(values: slice) -> None:
        frames = np.empty((count, size), np.float32)
        start, end = values.start // size, min(values.stop // size, total)
        for first in range(start, end, count):
            stop = min(first + count, end)
            run(first, stop, frames[: stop - first])

    share_values(run_blocks, total * size)


def cut_frames(samples: _Array, splits: _Array, frame_splits: _Array, *others: Any) -> None:
    """Fill `frames` with the windowed frames from number `first` on, and note their energies."""
    _cut_frames(read_only(samples), read_only(splits), frame_splits, *others)


def transform(frames: _Array) -> _Array:
    """Return each frame's spectrum."""
    return scipy.fft.rfft(frames)  # type: ignore[no-any-return]


def apply_filters(spectra: _Array, filters: Filters, out: _Array) -> None:
    """Fill `out` with the logarithm of each frame's power in each filter."""
    _apply_filters(spectra, filters, out)
    np.log(np.maximum(out, LEAST_ENERGY, out=out), out=out)


def correlate(frames: _Array, splits: _Array, taps: _Array, out: _Array) -> None:
    """Fill ``out[frame, i]`` with the sum of the frames around it, weighted by ``taps[i]``."""
    run = functools.partial(_correlate, read_only(frames), read_only(splits), taps, out)
    share_rows(run, splits, taps.size * frames.shape[1])


@jit.kernel(fastmath=_ANY_ORDER)
def _cut_frames(
    samples: _Array,
    splits: _Array,
    frame_splits: _Array,
    rows: _Array,
    first: int,
    framing: Framing,
    window: _Array,
    frames: _Array,
    energies: _Array,
) -> None:
    size, raw = len(window), np.empty(len(window), np.float32)
    scale, preemphasis = np.float32(framing.scale), np.float32(framing.preemphasis)
    for own, frame in enumerate(frames):
        row = rows[first + own]
        wave, number = samples[splits[row] : splits[row + 1]], first + own - frame_splits[row]
        start = framing.start + number * framing.shift
        if start >= 0 and start + size <= len(wave):
            for at, sample in enumerate(wave[start : start + size]):
                raw[at] = sample * scale
        else:
            for at in range(size):
                place = (start + at) % (2 * len(wave))
                raw[at] = wave[min(place, 2 * len(wave) - 1 - place)] * scale
        if framing.dither:
            key = _mixed(_row_key(wave, framing.seed) + np.uint64(number))
            for at in range(size):
                raw[at] += np.float32(framing.dither) * _normal(key + np.uint64(at))

        total = energy = np.float32(0)
        for at in range(size):
            total += raw[at]
        mean = total / np.float32(size) if framing.removes_mean else np.float32(0)
        for at in range(size):
            raw[at] -= mean
            energy += raw[at] * raw[at]
        energies[own] = energy
        frame[0] = (raw[0] - preemphasis * raw[0]) * window[0]
        for at in range(size - 1):
            frame[at + 1] = (raw[at + 1] - preemphasis * raw[at]) * window[at + 1]
        frame[size:] = 0


# The noise is as in filterbank.cu, which explains it.


@numba.njit(inline="always")
def _row_key(wave: _Array, seed: int) -> Any:
    middle = np.float32(wave[len(wave) // 2]).view(np.uint32)
    return _mixed(_mixed(_mixed(np.uint64(seed)) + np.uint64(len(wave))) + np.uint64(middle))


@numba.njit(inline="always")
def _mixed(bits: Any) -> Any:
    bits += np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@numba.njit(inline="always")
def _normal(counter: Any) -> Any:
    bits, unit = _mixed(counter), np.float32(2**-24)
    radius = np.float32((bits >> np.uint64(40)) + np.uint64(1)) * unit
    turns = np.float32(bits & np.uint64(0xFFFFFF)) * unit
    return np.sqrt(np.float32(-2) * np.log(radius)) * np.cos(np.float32(2 * np.pi) * turns)


@jit.kernel(fastmath=_ANY_ORDER)
def _apply_filters(spectra: _Array, filters: Filters, out: _Array) -> None:
    # The inner loop is over frames, since a filter is too narrow to fill a vector.
    powers, sums = np.empty(spectra.shape[::-1], np.float32), np.empty(len(out), np.float32)
    for frame, spectrum in enumerate(spectra):
        for at, value in enumerate(spectrum):
            powers[at, frame] = value.real * value.real + value.imag * value.imag
    for number, first in enumerate(filters.firsts):
        sums[:] = 0
        for tap in range(filters.counts[number]):
            weight, power = filters.weights[tap, number], powers[first + tap]
            for frame in range(len(sums)):
                sums[frame] += weight * power[frame]
        for frame in range(len(sums)):
            out[frame, number] = sums[frame]


@jit.kernel()
def _correlate(
    frames: _Array, splits: _Array, taps: _Array, out: _Array, first_row: int, stop_row: int
) -> None:
    reach = taps.shape[1] // 2
    for row in range(first_row, stop_row):
        for frame in range(splits[row], splits[row + 1]):
            out[frame] = 0
            for tap in range(taps.shape[1]):
                source = frames[min(max(frame + tap - reach, splits[row]), splits[row + 1] - 1)]
                for order, weight in enumerate(taps[:, tap]):
                    if weight:  # A NaN must not spread through a tap of 0.
                        for channel, value in enumerate(source):
                            out[frame, order, channel] += weight * value
