"""The steps that compute features of a chunk."""

from __future__ import annotations

import math

import numpy as np

from distrag.arrays import Chunk
from distrag.arrays.core.attrs.timing import FULL_SCALE
from distrag.arrays.core.error_labels import row_name
from distrag.arrays.core.validation import first_true
from distrag.device import Array, namespace
from distrag.kernels import features
from distrag.kernels.gather import lengths_to_splits
from distrag.speech.options import Options, cepstral_basis, delta_taps

_MAX_LOUDNESS = 8  # a frame's root mean square, in full scales


def fbank(waves: Chunk, *, options: Options, use_energy: bool) -> Chunk:
    """Return log mel energies, with `use_energy` after the log energy of the whole frame."""
    result, energies = _filterbank(waves, options)
    if not use_energy or energies is None:
        return result
    return result._like(namespace(energies).concatenate([energies[:, None], result.values], axis=1))


def mfcc(waves: Chunk, *, options: Options, ceps: int, lifter: float, use_energy: bool) -> Chunk:
    """Return cepstra. With `use_energy`, the frame's log energy replaces the first."""
    result, energies = _filterbank(waves, options)
    if energies is None:
        return result
    values = result.values @ namespace(energies).asarray(cepstral_basis(options.bins, ceps, lifter))
    if use_energy:
        values[:, 0] = energies
    return result._like(values)


def deltas(feats: Chunk, *, order: int, window: int) -> Chunk:
    """Follow each frame's channels by their differences of each order."""
    count, channels = len(feats.values), math.prod(feats.values.shape[1:])
    frames = feats.values.astype(np.result_type(feats.dtype, np.float32), copy=False)
    splits, taps = feats.ragged_shape.layers[-1], delta_taps(order, window)
    values = features.correlate(frames.reshape(count, channels), splits, taps)
    return feats._like(values.reshape(count, len(taps) * channels))


def _filterbank(waves: Chunk, options: Options) -> tuple[Chunk, Array | None]:
    """Return the log mel energies, and each frame's log energy.

    If only lengths are wanted, the waves have no channel. The result then has none, and no energy.
    """
    xp, (splits,) = namespace(waves.values), waves.ragged_shape.layers
    frame_splits = lengths_to_splits(options.frame_counts(waves.ragged_shape.lengths(1)))
    if waves.values.ndim > 1:
        return waves._like(xp.empty((int(frame_splits[-1]), 0), bool), [frame_splits]), None
    values, energies = features.filterbank(
        waves.values.astype(np.float32, copy=False),
        splits,
        frame_splits,
        options.framing(FULL_SCALE if waves.dtype.kind == "f" else 1),
        options.window_values(),
        options.filters(),
    )
    is_too_loud = energies > options.size * float(_MAX_LOUDNESS * FULL_SCALE) ** 2
    if (frame := first_true(is_too_loud)) is not None:
        row = int((frame_splits <= frame).sum()) - 1
        raise ValueError(
            f"Expected floats from -1 to 1 as samples, but {row_name(row)} goes far beyond. If "
            f"they are on the scale of int16, as Kaldi's are, divide them by {FULL_SCALE}."
        )
    floor = max(features.LEAST_ENERGY, options.energy_floor)
    return waves._like(values, [frame_splits]), xp.log(xp.maximum(energies, np.float32(floor)))
