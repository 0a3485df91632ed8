"""One side of a DTW batch, in the form that both twins take."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.device import Array, device_of, namespace, to_device, to_host
from distrag.kernels import twin_for
from distrag.kernels.dtw.integers import require_fit_in_float64
from distrag.kernels.gather import Runs, lengths_to_splits
from distrag.kernels.magnitudes import Magnitudes, magnitudes

METRICS = ("sqeuclidean", "euclidean", "cityblock", "cosine", "hypot")

# Positions within a pair's band then fit 32 bits.
LONGEST_ROW = 2**30 - 1

# A zero frame carries this in an extra channel: further from any unit vector than its opposite.
_ZERO_FRAME_MARK = 4.0


@dataclass(frozen=True)
class Sequences:
    """Frames on a device, and what is known about each row on the host."""

    frames: Array
    """(frames, channels), C-contiguous, float32 or float64."""
    row_splits: NDArray[np.int64]
    metric: str
    radii: NDArray[np.int32] | None
    """A pair's window is the larger of its two radii."""
    penalties: NDArray[np.float32]
    """NaN for a row that holds one; infinity for a row that holds one or is empty; else 0."""
    magnitudes: Magnitudes
    """Of the values that were given. Rows that are taken from these keep the same bounds."""

    @classmethod
    def prepare(
        cls,
        frames: Array,
        row_splits: NDArray[np.int64],
        *,
        dtype: np.dtype[Any],
        metric: str,
        window: float | None,
    ) -> Sequences:
        """Convert (frames, channels) of any real type and layout. An int `window` is in cells."""
        with twin_for(frames, __package__) as twin:
            given, frames = frames, namespace(frames).ascontiguousarray(frames, dtype=dtype)
            found = magnitudes(frames)
            if given.dtype.kind in "iu" and found.largest >= 2**53:
                require_fit_in_float64(given)
            penalties = _penalties(frames, row_splits, found.all_finite)
            if metric == "cosine":
                frames = twin.unit_frames(_without_subnormals(frames, found), _ZERO_FRAME_MARK)
            elif metric == "euclidean" and frames.shape[1] == 1:
                metric = "cityblock"  # the same cost, with no square to overflow
        radii = _radii(np.diff(row_splits), window)
        return cls(frames, row_splits, metric, radii, penalties, found)

    def __len__(self) -> int:
        return len(self.row_splits) - 1

    @property
    def channels(self) -> int:
        """The number of values in a frame."""
        return int(self.frames.shape[1])

    @functools.cached_property
    def lengths(self) -> NDArray[np.int64]:
        """The number of frames in each row."""
        return np.diff(self.row_splits)

    def take(self, rows: NDArray[np.int64], starts: Any = 0, stops: Any = None) -> Sequences:
        """Return a copy of some rows, or of a span of each."""
        splits = lengths_to_splits((self.lengths[rows] if stops is None else stops) - starts)
        runs = (
            to_device(a, device_of(self.frames)) for a in (self.row_splits[rows] + starts, splits)
        )
        return replace(
            self,
            frames=Runs(next(runs), next(runs), int(splits[-1])).gather(self.frames),
            row_splits=splits,
            radii=None if self.radii is None else self.radii[rows],
            penalties=self.penalties[rows],
        )


def _without_subnormals(frames: Array, found: Magnitudes) -> Array:
    """Enlarge frames that are so small that a GPU would take some of their values for zero.

    The factor is a power of two, which changes no frame's direction.
    """
    limits, xp = np.finfo(frames.dtype), namespace(frames)
    if found.smallest >= limits.smallest_normal:
        return frames
    small = xp.flatnonzero(abs(frames).max(axis=1) < limits.smallest_normal / limits.eps)
    frames = frames.copy()
    frames[small] = xp.asarray(to_host(frames[small]) / limits.eps)
    return frames


def _penalties(
    frames: Array, row_splits: NDArray[np.int64], all_finite: bool
) -> NDArray[np.float32]:
    xp = namespace(frames)
    penalties = np.zeros(len(row_splits) - 1, np.float32)
    penalties[row_splits[1:] == row_splits[:-1]] = np.inf
    if not all_finite:
        for is_special, penalty in ((xp.isinf, np.inf), (xp.isnan, np.nan)):
            special = to_host(xp.flatnonzero(is_special(frames).any(axis=1)))
            penalties[np.searchsorted(row_splits, special, side="right") - 1] = penalty
    return penalties


def _radii(lengths: NDArray[np.int64], window: float | None) -> NDArray[np.int32] | None:
    if window is None:
        return None
    if isinstance(window, int):
        return np.minimum(lengths, min(window, LONGEST_ROW)).astype(np.int32)
    # 0.07 * 100 is 7.000000000000001 in binary, and must not round up to 8.
    return np.ceil(window * lengths * (1 - 2.0**-50)).astype(np.int32)
