"""Detect outliers that would leave a codec no codes for the other values.

A codec that takes its range from the data spreads its codes up to the *peak*, the largest
magnitude. A single -1e10 among log-mel features then gives all the other values the same code.

The test has two stages. `may_have_outliers` looks only at the minimum and maximum, which the codec
has anyway, and clears ordinary data. For the rest, each value gets a *depth*, ``log(peak /
|value|)``. A value is *swamped* if the peak is over `MAX_RATIO` times as large, so that the value
is hardly more than the step between two codes. The data has outliers if `is_mostly_swamped` says
so.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.device import Array, namespace, to_host
from distrag.kernels import segments
from distrag.kernels.gather import Runs, splits_to_ids

MAX_RATIO = {8: 128, 16: 2048}
"""The largest acceptable ratio of the peak to a typical value, for 8-bit and for 16-bit codes.

At this ratio, the step between 8-bit codes equals the typical value, and the step between 16-bit
codes is a sixteenth of it.
"""

_MAX_ORDINARY_VALUE = 4096  # above any log energy, cepstrum or pitch in hertz
_MIN_ODDS_AGAINST_CHANCE = 1e9


def may_have_outliers(
    lows: Any, highs: Any, bits: int, ordinary: float = _MAX_ORDINARY_VALUE
) -> Any:
    """Return a mask of the (low, high) ranges that need a closer look.

    Those have a peak above `ordinary`, or reach over `MAX_RATIO` times as far on one side of zero
    as on the other.
    """
    peaks, nearer_ends = np.maximum(-lows, highs), np.minimum(-lows, highs)
    return (peaks > ordinary) | ((nearer_ends > 0) & (nearer_ends < peaks / MAX_RATIO[bits]))


def depths(values: Array, peaks: Any, bits: int) -> Array:
    """Return ``log(peak / |value|)`` for each value, or 0 for one that the codes preserve anyway.

    The codes preserve zeros, the peak, and whole numbers if the step between codes is at most 1.
    """
    xp, sizes = namespace(values), abs(values.astype(np.float64))
    is_kept = (sizes == 0) | ((sizes % 1 == 0) & (peaks <= 2 ** (bits - 1)))
    return -xp.log(xp.where(is_kept, 1, xp.maximum(sizes / peaks, 1e-300)))


def only_swamped(depths: Array, bits: int) -> Array:
    """Return the depths of the swamped values, and 0 for all other values."""
    return namespace(depths).where(depths > math.log(MAX_RATIO[bits]), depths, 0)


def is_mostly_swamped(count: Any, swamped_count: Any, swamped_depth: Any) -> Any:
    """Return whether so many values are swamped that the peak must be an outlier.

    `count` values have a depth above 0. Of these, `swamped_count` are swamped, and their depths add
    up to `swamped_depth`. Nine tenths must be swamped, or one third if their mean depth is very
    large, and there must be too many to be chance. This lets the quiet stretches of a waveform
    pass, and also a short row with a few values that happen to be near zero.
    """
    are_far_down = swamped_depth > swamped_count * math.log(max(MAX_RATIO.values()))
    are_enough = swamped_count >= count * np.where(are_far_down, 1 / 3, 0.9)
    # A value falls at depth d by chance with a probability of about exp(-d). Each value that is not
    # swamped counts against outliers.
    log_odds = swamped_depth - (count - swamped_count)
    return are_enough & (log_odds > math.log(_MIN_ODDS_AGAINST_CHANCE))


def matrices_with_outliers(
    frames: Array, splits: Array, lows: NDArray[Any], highs: NDArray[Any], bits: int
) -> NDArray[np.int64]:
    """Return the numbers of the matrices that have outliers.

    `splits` divides `frames` into matrices, whose minima and maxima are `lows` and `highs`, on the
    host.
    """
    suspects = np.flatnonzero(may_have_outliers(lows, highs, bits))
    if not len(suspects):
        return suspects
    xp, lows, peaks = namespace(frames), lows[suspects], np.maximum(-lows, highs)[suspects]
    runs = Runs.of_lists(splits, xp.asarray(suspects))
    values, matrices = runs.gather(frames), splits_to_ids(runs.splits, runs.size)
    frame_lows, frame_peaks = (xp.asarray(each)[matrices, None] for each in (lows, peaks))
    # A matrix's minimum is stored exactly in its header, so it is never lost.
    all_depths = xp.where(values == frame_lows, 0, depths(values, frame_peaks, bits))
    swamped = only_swamped(all_depths, bits)
    is_small_frame = (abs(values) <= frame_peaks / MAX_RATIO[bits]).all(axis=1, keepdims=True)
    *totals, small_frames = (
        to_host(segments.total(each, runs.splits).sum(axis=1))
        for each in (all_depths > 0, swamped > 0, swamped, is_small_frame)
    )
    # A peak of ordinary size is no outlier if most frames have such a value. The cepstra of
    # silence, for example, are a large first coefficient followed by rounding errors.
    is_rare = 2 * small_frames > np.diff(to_host(runs.splits))
    is_unusual = is_rare | (peaks > _MAX_ORDINARY_VALUE)
    return suspects.compress(is_unusual & is_mostly_swamped(*totals))
