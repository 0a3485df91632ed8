"""Detect outliers that would leave a codec no codes for the other values.

A codec that takes its range from the data spreads its codes up to the largest value. One value of
-1e10 among log-mel features then gives all the others the same code.

The lowest and highest values, which the codec has anyway, rule that out for ordinary data. Only
what they leave in doubt is examined. A value is *swamped* if it is so far below the peak that it is
hardly more than the step between two codes. The data has outliers if that is typical of its values.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.device import Array, namespace, to_host
from distrag.kernels import segments
from distrag.kernels.gather import Runs, splits_to_ids

GREATEST_GAP = {8: 128, 16: 2048}
"""By the bits of a code: how many times a typical value the peak may be. At that ratio, the step
between 8-bit codes equals that value, and the step between 16-bit codes is a sixteenth of it."""

_GREATEST_ORDINARY_VALUE = 4096  # above any log energy, cepstrum or pitch in hertz
_LEAST_ODDS_AGAINST_CHANCE = 1e9


def may_have_outliers(
    lows: Any, highs: Any, bits: int, ordinary: float = _GREATEST_ORDINARY_VALUE
) -> Any:
    """Tell which ranges are unusually large, or reach far on one side of zero and not the other."""
    peaks, nearer_ends = np.maximum(-lows, highs), np.minimum(-lows, highs)
    return (peaks > ordinary) | ((nearer_ends > 0) & (nearer_ends < peaks / GREATEST_GAP[bits]))


def depths(values: Array, peaks: Any, bits: int) -> Array:
    """Return log(peak / size) for each value, or 0 for one that the codes keep in any case.

    Those are zeros, the peak, and whole numbers if the step between codes is at most 1.
    """
    xp, sizes = namespace(values), abs(values.astype(np.float64))
    is_kept = (sizes == 0) | ((sizes % 1 == 0) & (peaks <= 2 ** (bits - 1)))
    return -xp.log(xp.where(is_kept, 1, xp.maximum(sizes / peaks, 1e-300)))


def only_swamped(depths: Array, bits: int) -> Array:
    """Set to 0 the depths of the values that are not swamped."""
    return namespace(depths).where(depths > math.log(GREATEST_GAP[bits]), depths, 0)


def is_typical(count: Any, swamped_count: Any, swamped_depth: Any) -> Any:
    """Tell whether it is typical of the `count` values that have a depth to be swamped.

    That takes nine tenths of them, or a third if they lie far down. The quiet stretches of a
    waveform are neither, and nor are a few values of a short row that are near zero by chance.
    """
    are_far_down = swamped_depth > swamped_count * math.log(max(GREATEST_GAP.values()))
    are_enough = swamped_count >= count * np.where(are_far_down, 1 / 3, 0.9)
    log_odds = swamped_depth - (count - swamped_count)
    return are_enough & (log_odds > math.log(_LEAST_ODDS_AGAINST_CHANCE))


def matrices_with_outliers(
    frames: Array, splits: Array, lows: NDArray[Any], highs: NDArray[Any], bits: int
) -> NDArray[np.int64]:
    """Return the numbers of the matrices that have outliers, given each one's extremes."""
    suspects = np.flatnonzero(may_have_outliers(lows, highs, bits))
    if not len(suspects):
        return suspects
    xp, lows, peaks = namespace(frames), lows[suspects], np.maximum(-lows, highs)[suspects]
    runs = Runs.of_lists(splits, xp.asarray(suspects))
    values, owners = runs.gather(frames), splits_to_ids(runs.splits, runs.size)
    own_lows, own_peaks = (xp.asarray(each)[owners, None] for each in (lows, peaks))
    # A matrix's minimum is stored exactly.
    every = xp.where(values == own_lows, 0, depths(values, own_peaks, bits))
    swamped = only_swamped(every, bits)
    is_small_frame = (abs(values) <= own_peaks / GREATEST_GAP[bits]).all(axis=1, keepdims=True)
    *totals, small_frames = (
        to_host(segments.total(each, runs.splits).sum(axis=1))
        for each in (every > 0, swamped > 0, swamped, is_small_frame)
    )
    # A value of ordinary size that most frames have is no outlier: the cepstra of silence are
    # a large c0 beside rounding errors.
    is_rare = 2 * small_frames > np.diff(to_host(runs.splits))
    is_odd = is_rare | (peaks > _GREATEST_ORDINARY_VALUE)
    return suspects.compress(is_odd & is_typical(*totals))
