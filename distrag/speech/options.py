"""Kaldi's options for features, and the windows, filters and bases that follow from them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
import scipy.fft
from numpy.typing import NDArray

from distrag.arrays.core.validation import at_least, one_of, positive, real_number
from distrag.device import Array, namespace
from distrag.kernels.features import Filters, Framing, transform_size

_WINDOWS: dict[str, Callable[[int], Any]] = {
    "povey": lambda size: np.hanning(size) ** 0.85,
    "hanning": np.hanning,
    "hamming": np.hamming,
    "blackman": np.blackman,
    "rectangular": np.ones,
}
_MAX_SECONDS = 1  # Anything longer is surely meant as milliseconds, which Kaldi uses.


class Keywords(TypedDict, total=False):
    """The options that `fbank` and `mfcc` share, as their callers give them."""

    rate: float | None
    frame_length: float
    frame_shift: float
    snip_edges: bool
    dither: float
    seed: int
    remove_dc_offset: bool
    preemphasis: float
    window: str
    low_freq: float
    high_freq: float
    energy_floor: float


@dataclass(frozen=True, kw_only=True)
class Options:
    """All options of a filterbank, which `fbank` describes. They are checked when they are made."""

    bins: int
    rate: float
    frame_length: float = 0.025
    frame_shift: float = 0.01
    snip_edges: bool = True
    dither: float = 0.0
    seed: int = 0
    remove_dc_offset: bool = True
    preemphasis: float = 0.97
    window: str = "povey"
    low_freq: float = 20.0
    high_freq: float = 0.0
    energy_floor: float = 0.0

    def __post_init__(self) -> None:
        at_least(1, self.bins, "bins")
        at_least(0, self.seed, "seed")
        one_of(tuple(_WINDOWS), self.window, "window")
        positive(self.rate, "rate", "samples a second")
        for name, least in ("frame_length", 2), ("frame_shift", 1):
            seconds = positive(getattr(self, name), name)
            if seconds >= _MAX_SECONDS or self._samples_in(seconds) < least:
                raise ValueError(
                    f"Expected {name} in seconds, from {least / self.rate:g} to below "
                    f"{_MAX_SECONDS}, got {seconds:g}. For 10 ms, pass 0.01."
                )
        for name, most in ("dither", math.inf), ("energy_floor", math.inf), ("preemphasis", 1):
            if not 0 <= real_number(value := getattr(self, name), name) <= most:
                raise ValueError(f"Expected {name} from 0 to {most}, got {value!r}.")
        self.filters()

    @property
    def size(self) -> int:
        """The samples in a frame."""
        return self._samples_in(self.frame_length)

    @property
    def shift(self) -> int:
        """The samples from one frame to the next."""
        return self._samples_in(self.frame_shift)

    def frame_counts(self, lengths: Array) -> Array:
        """Return the number of frames in waveforms of the given lengths."""
        if self.snip_edges:
            return namespace(lengths).maximum((lengths - self.size) // self.shift + 1, 0)
        return (lengths + self.shift // 2) // self.shift

    def framing(self, scale: float) -> Framing:
        """Return the kernel's options, for samples that `scale` brings to the range of int16."""
        return Framing(
            shift=self.shift,
            start=0 if self.snip_edges else self.shift // 2 - self.size // 2,
            removes_mean=int(bool(self.remove_dc_offset)),
            seed=int(self.seed) % 2**63,
            scale=float(scale),
            dither=float(self.dither),
            preemphasis=float(self.preemphasis),
        )

    def window_values(self) -> NDArray[np.float32]:
        """Return the window."""
        return np.asarray(_WINDOWS[self.window](self.size), np.float32)

    def filters(self) -> Filters:
        """Return triangles that are evenly spaced on the mel scale, each of height 1."""
        nyquist, low = self.rate / 2, real_number(self.low_freq, "low_freq")
        high = real_number(self.high_freq, "high_freq")
        if not 0 <= low < (high := high if high > 0 else nyquist + high) <= nyquist:
            raise ValueError(
                f"Expected 0 <= low_freq < high_freq <= {nyquist:g} Hz, got {low:g} and {high:g}."
            )
        size = transform_size(self.size)
        mels = _mel(np.arange(size // 2) * self.rate / size)
        edges, width = np.linspace(_mel(low), _mel(high), self.bins + 2, retstep=True)
        firsts = np.searchsorted(mels, edges[:-2], "right")
        counts = np.searchsorted(mels, edges[2:]) - firsts
        if counts.min() < 1:
            raise ValueError(
                f"Expected fewer bins than {self.bins}, or a longer frame_length: the lowest "
                f"filters fall between the frequencies of a transform of {size} samples."
            )
        taps = firsts + np.arange(counts.max())[:, None]
        weights = 1 - abs(mels.take(taps, mode="clip") - edges[1:-1]) / width
        return Filters(firsts.astype(np.int32), counts.astype(np.int32), weights.astype(np.float32))

    def _samples_in(self, seconds: float) -> int:
        return int(round(self.rate * seconds, 6))  # Kaldi truncates


def cepstral_basis(bins: int, ceps: int, lifter: float) -> NDArray[np.float32]:
    """Return the matrix that turns log energies into liftered cepstra."""
    basis = scipy.fft.dct(np.eye(bins), norm="ortho")[:, :ceps]
    if lifter:
        basis *= 1 + lifter / 2 * np.sin(np.pi * np.arange(ceps) / lifter)
    return np.asarray(basis, np.float32)


def delta_taps(order: int, window: int) -> NDArray[np.float64]:
    """Return a row of taps for the frames themselves, and one for each order of differences."""
    slope, taps = np.arange(-window, window + 1.0), [np.ones(1)]
    for _ in range(order):
        taps.append(np.convolve(taps[-1], slope / (slope @ slope)))
    return np.stack([np.pad(row, (order - at) * window) for at, row in enumerate(taps)])


def _mel(hertz: Any) -> Any:
    return 1127 * np.log1p(hertz / 700)
