"""Row operations on the CPU."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from distrag.device import core_count, on_all_cores

_LEAST_VALUES_PER_JOB = 1 << 18


def standardize(frames: NDArray[Any], row_splits: NDArray[np.int64], out: NDArray[Any]) -> None:
    """Standardise each row and channel of (frames, channels) into `out`."""
    jobs = min(core_count(), frames.size // _LEAST_VALUES_PER_JOB + 1)
    cuts = np.searchsorted(row_splits, np.linspace(0, len(frames), jobs + 1))
    shares = [row_splits[first : last + 1] for first, last in itertools.pairwise(cuts)]
    on_all_cores(lambda splits: _standardize_rows(frames, splits, out), shares)


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _standardize_rows(frames: NDArray[Any], splits: NDArray[np.int64], out: NDArray[Any]) -> None:
    """See standardize.cu for the arithmetic."""
    channels = frames.shape[1]
    moments = np.empty((4, channels))
    scale, origin, mean, spread = moments[0], moments[1], moments[2], moments[3]
    for row in range(len(splits) - 1):
        start, stop = splits[row], splits[row + 1]
        if start == stop:
            continue
        moments[:] = 0
        if frames.itemsize == 8:
            for i in range(start, stop):
                for c in range(channels):
                    scale[c] = max(scale[c], abs(frames[i, c]))
        for c in range(channels):
            scale[c] = math.ldexp(1.0, min(-math.frexp(scale[c])[1], 1023))
            origin[c] = frames[start, c] * scale[c]
        for i in range(start, stop):
            for c in range(channels):
                mean[c] += frames[i, c] * scale[c] - origin[c]
        for c in range(channels):
            mean[c] /= stop - start
        for i in range(start, stop):
            for c in range(channels):
                spread[c] += (frames[i, c] * scale[c] - origin[c] - mean[c]) ** 2
        for c in range(channels):
            spread[c] = 0.0 if spread[c] == 0 else math.sqrt((stop - start) / spread[c])
        for i in range(start, stop):
            for c in range(channels):
                out[i, c] = (frames[i, c] * scale[c] - origin[c] - mean[c]) * spread[c]
