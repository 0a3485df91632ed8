"""Detect outliers that would leave a codec no codes for the other values.

A codec that takes its range from the data spreads its codes up to the largest value. One value of
-1e10 among log-mel features then gives all the others the same code.

The lowest and highest values, which the codec has anyway, rule that out for ordinary data. Only
what they leave in doubt is examined: its values are split into *large* ones, near the peak, and
*small* ones, and the large ones are outliers if a wide gap in size lies between the two.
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
"""By the bits of a code: how many times the other values an outlier may be. At that ratio, they
still have one 8-bit code, or sixteen 16-bit codes, on each side of zero."""

_GREATEST_ORDINARY_VALUE = 4096  # above any log energy, cepstrum or pitch in hertz
_LEAST_ODDS_AGAINST_CHANCE = 1e9


def may_have_outliers(lows: Any, highs: Any, gap: int) -> Any:
    """Tell which ranges are unusually large, or reach far on one side of zero and not the other."""
    peaks, nearer_ends = np.maximum(-lows, highs), np.minimum(-lows, highs)
    return (peaks > _GREATEST_ORDINARY_VALUE) | ((nearer_ends > 0) & (nearer_ends < peaks / gap))


def is_wide_gap(greatest_small: Any, least_large: Any, small_count: Any, gap: int) -> Any:
    """Tell whether the large values are over `gap` times the small ones, and not by chance.

    In a short row, one or two values may well happen to lie close to zero.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = np.divide(least_large, greatest_small, dtype=np.float64)
        return (ratios > gap) & (
            small_count * np.log(ratios) > math.log(_LEAST_ODDS_AGAINST_CHANCE)
        )


def matrices_with_outliers(
    frames: Array, splits: Array, lows: NDArray[Any], highs: NDArray[Any], gap: int
) -> NDArray[np.int64]:
    """Return the numbers of the matrices that have outliers, given each one's extremes."""
    suspects = np.flatnonzero(may_have_outliers(lows, highs, gap))
    if not len(suspects):
        return suspects
    xp, lows, peaks = namespace(frames), lows[suspects], np.maximum(-lows, highs)[suspects]
    runs = Runs.of_lists(splits, xp.asarray(suspects))
    values, owners = runs.gather(frames), splits_to_ids(runs.splits, runs.size)
    sizes = abs(values)
    is_small = sizes <= xp.asarray(peaks / gap)[owners, None]
    # A matrix's minimum is stored exactly, and a sparse one has little else but zeros.
    is_at_risk = is_small & (values != 0) & (values != xp.asarray(lows)[owners, None])
    greatest_small, least_large, small_count, small_frames = map(
        to_host,
        (
            segments.extreme(xp.where(is_at_risk, sizes, 0), runs.splits, largest=True).max(axis=1),
            segments.extreme(xp.where(is_small, np.inf, sizes), runs.splits, largest=False).min(
                axis=1
            ),
            segments.total(is_at_risk, runs.splits).sum(axis=1),
            segments.total(is_small.all(axis=1, keepdims=True), runs.splits)[:, 0],
        ),
    )
    # A value of ordinary size that most frames have is no outlier: the cepstra of silence are
    # a large c0 beside rounding errors.
    is_rare = 2 * small_frames > np.diff(to_host(runs.splits))
    is_odd = is_rare | (peaks > _GREATEST_ORDINARY_VALUE)
    return suspects.compress(is_odd & is_wide_gap(greatest_small, least_large, small_count, gap))
