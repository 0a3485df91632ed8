"""A batch of sequences, in the form that the CPU and CUDA kernels take."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.device import (
    Array,
    device_of,
    namespace,
    runs_hopper_kernels,
    to_device,
    to_host,
    working_bytes,
)
from distrag.kernels import twin_for
from distrag.kernels.gather import Runs, lengths_to_splits, list_starts
from distrag.kernels.integers import holds_exactly
from distrag.kernels.magnitudes import Magnitudes, magnitudes

METRICS = ("sqeuclidean", "euclidean", "cityblock", "cosine", "hypot")

# With this limit, positions within a pair's window fit in 32 bits.
LONGEST_ROW = 2**30 - 1

# For the cosine cost, frames become unit vectors with an extra channel of 0. A zero frame has no
# direction, and gets this in the extra channel. That puts it further from a unit vector than any
# other unit vector is, so the kernels can recognise it.
_ZERO_FRAME_MARK = 4.0

# From these numbers of channels on, frames are *wide*. On the CPU, cosine starts where that is a
# little slower, since it is more accurate for near copies.
MIN_TENSOR_CORE_CHANNELS = 64
_MIN_WIDE_CHANNELS = {
    "cpu": {"sqeuclidean": 128, "euclidean": 128, "cosine": 64},
    "cuda": dict.fromkeys(("sqeuclidean", "euclidean", "cosine"), MIN_TENSOR_CORE_CHANNELS),
}


@dataclass(frozen=True)
class Rule:
    """A recurrence. `name` is that of a struct in rules.cuh, and of a class in `cpu_rules.py`."""

    name: str
    parameters: tuple[float, ...] = ()
    """At most two."""
    looks_back: bool = False
    """Whether a cell needs more of its two frames than their local cost."""


PLAIN = Rule("Plain")


@dataclass(frozen=True, eq=False)
class Sequences:
    """A batch of sequences. The frames are on either device, and all else is on the host."""

    frames: Array
    """(frames, channels), C-contiguous, float32 or float64."""
    row_splits: NDArray[np.int64]
    splits_on_device: Array
    """The same, on the device that has the frames."""
    metric: str
    rule: Rule
    radii: NDArray[np.int32] | None
    """Each row's window radius, or None for no window. A pair uses the larger of its two radii."""
    penalties: NDArray[np.float32]
    """NaN for a row that holds a NaN, infinity for one that is empty or holds an infinity, and 0
    for the others. A penalty other than 0 decides the value of every pair that has the row."""
    magnitudes: Magnitudes
    """The range of the input's magnitudes. `take` keeps it as it is, so it may be too wide."""
    is_wide: bool
    """Whether the local costs come from a matrix product, in `cpu_wide.py` or `tensor_cores`."""
    came_as_float16: bool
    originals: Array | None
    """On the CPU, wide float32 frames before they became unit vectors, for near copies."""

    @classmethod
    def prepare(
        cls,
        frames: Array,
        row_splits: NDArray[np.int64],
        splits_on_device: Array | None = None,
        *,
        dtype: np.dtype[Any],
        metric: str,
        window: float | None = None,
        rule: Rule = PLAIN,
        may_be_wide: bool = True,
    ) -> Sequences:
        """Make a batch from (frames, channels) of any real dtype and memory layout.

        An int `window` is a radius in frames, and a float is a fraction of each row's length.
        Raises `ValueError` for integers that float64 would round.
        """
        with twin_for(frames, __package__) as twin:
            given, frames = frames, namespace(frames).ascontiguousarray(frames, dtype=dtype)
            extremes = magnitudes(frames)
            if given.dtype.kind in "iu" and extremes.largest >= 2**53:
                require_fit_in_float64(given)
            penalties = _penalties(frames, row_splits, extremes.all_finite)
            is_wide, originals = may_be_wide and _is_wide(frames, metric, rule), None
            if metric == "cosine" and is_wide and device_of(frames) == "cuda":
                frames = _without_subnormals(frames, extremes)  # split.cu makes the unit vectors
            elif metric == "cosine":
                if is_wide and dtype == np.float32:
                    originals = frames
                spoiled = None if extremes.all_finite else _frames_where(_is_not_finite, frames)
                frames = twin.unit_frames(_without_subnormals(frames, extremes), _ZERO_FRAME_MARK)
                if spoiled is not None:
                    frames[namespace(frames).asarray(spoiled)] = np.nan
            elif metric == "euclidean" and frames.shape[1] == 1:
                metric = "cityblock"  # the same cost, with no square to overflow
        radii, is_half = _radii(row_splits, window), given.dtype == np.float16
        if splits_on_device is None:
            splits_on_device = to_device(row_splits, device_of(frames))
        return cls(
            frames,
            row_splits,
            splits_on_device,
            metric,
            rule,
            radii,
            penalties,
            extremes,
            is_wide,
            is_half,
            originals,
        )

    def __len__(self) -> int:
        return len(self.row_splits) - 1

    @property
    def channels(self) -> int:
        """The number of values in a frame."""
        return int(self.frames.shape[1])

    @property
    def on_tensor_cores(self) -> bool:
        """Whether the frames are wide and on a GPU."""
        return self.is_wide and device_of(self.frames) == "cuda"

    @functools.cached_property
    def lengths(self) -> NDArray[np.int64]:
        """The number of frames in each row."""
        return np.diff(self.row_splits)

    @functools.cached_property
    def by_channel(self) -> Array:
        """The frames as a C-contiguous (channels, frames) array."""
        return namespace(self.frames).ascontiguousarray(self.frames.T)

    @functools.cached_property
    def for_rule(self) -> Array:
        """The frames as the rule reads them.

        If it looks back, each frame is followed by the frame before it, by its Euclidean distance
        from that, and by its position in its row. Before a row's first frame is one of zeros.
        """
        if not self.rule.looks_back:
            return self.frames
        xp, (count, channels) = namespace(self.frames), self.frames.shape
        out = xp.zeros((count, 2 * channels + 2), self.frames.dtype)
        befores, changes = out[:, channels:-2], out[:, -2]
        out[:, :channels], befores[1:] = self.frames, self.frames[:-1]
        befores[xp.asarray(self.row_splits[:-1][self.lengths > 0])] = 0
        out[:, -1] = xp.arange(count) - list_starts(self.splits_on_device, count)
        with np.errstate(all="ignore"):
            for channel in range(channels):  # A reduction's rounding may depend on the batch.
                xp.hypot(changes, out[:, channel] - befores[:, channel], out=changes)
        return out

    @functools.cached_property
    def spoiled(self) -> NDArray[np.int64]:
        """The positions of the frames that hold a NaN or an infinity."""
        if self.magnitudes.all_finite:
            return np.empty(0, np.int64)
        return _frames_where(_is_not_finite, self.frames)

    @functools.cached_property
    def walls(self) -> NDArray[np.int64]:
        """The sorted positions of the frames that a subsequence match may hold only as its first.

        They are the first frame of each row, and the frame after each run of spoiled ones. The last
        wall is past all frames.
        """
        if not len(self.spoiled):
            return self.row_splits
        ends_a_run = np.diff(self.spoiled, append=-1) != 1
        return np.sort(np.concatenate([self.row_splits, self.spoiled[ends_a_run] + 1]))

    @functools.cached_property
    def walls_on_device(self) -> Array:
        """A copy of `walls` on the device that has the frames."""
        return to_device(self.walls, device_of(self.frames))

    def as_corpus(self) -> Sequences:
        """Return the batch as a search takes it: a row with any finite frame has no penalty."""
        if self.magnitudes.all_finite:
            return self
        spoiled_frames = np.diff(np.searchsorted(self.spoiled, self.row_splits))
        penalties = np.where(spoiled_frames < self.lengths, 0, self.penalties)
        return replace(self, penalties=penalties)

    def take(self, rows: NDArray[np.int64], starts: Any = 0, stops: Any = None) -> Sequences:
        """Return a copy of some rows, or of the frames from `starts` to `stops` in each."""
        firsts = self.row_splits[rows] + starts
        splits = lengths_to_splits((self.lengths[rows] if stops is None else stops) - starts)
        starts, ends = (to_device(a, device_of(self.frames)) for a in (firsts, splits))
        runs = Runs(starts, ends, int(splits[-1]))
        return replace(
            self,
            frames=runs.gather(self.frames),
            originals=None if self.originals is None else runs.gather(self.originals),
            row_splits=splits,
            splits_on_device=ends,
            radii=None if self.radii is None else self.radii[rows],
            penalties=self.penalties[rows],
        )


def require_fit_in_float64(integers: Array) -> None:
    """Raise `ValueError` unless float64 represents each of the integers exactly."""
    if not holds_exactly(np.dtype(np.float64), integers):
        raise ValueError(
            "Expected integers that float64 holds exactly, which all up to 2**53 are, got larger "
            "ones, such as time stamps in nanoseconds. Subtract one origin from all sequences, or "
            "use a coarser unit. To accept the rounding, convert them with astype('float64')."
        )


def _is_wide(frames: Array, metric: str, rule: Rule) -> bool:
    device = device_of(frames)
    if rule.looks_back or frames.shape[1] < _MIN_WIDE_CHANNELS[device].get(metric, np.inf):
        return False
    if device == "cpu":
        return True
    return rule == PLAIN and frames.dtype == np.float32 and runs_hopper_kernels()


def _without_subnormals(frames: Array, extremes: Magnitudes) -> Array:
    """Scale up the frames that are so small that a GPU would flush some of their values to zero.

    The factor is a power of two, so no frame's direction, and no cosine, changes.
    """
    limits, xp = np.finfo(frames.dtype), namespace(frames)
    if extremes.smallest >= limits.smallest_normal:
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
            special = _frames_where(is_special, frames)
            penalties[np.searchsorted(row_splits, special, side="right") - 1] = penalty
    return penalties


def _is_not_finite(values: Array) -> Array:
    return ~namespace(values).isfinite(values)


def _frames_where(test: Callable[[Array], Array], frames: Array) -> NDArray[np.int64]:
    """Return, on the host, the positions of the frames in which any value passes a test."""
    xp, step = namespace(frames), max(working_bytes(device_of(frames)) // frames[:1].nbytes, 1)
    return np.concatenate(
        [
            first + to_host(xp.flatnonzero(test(frames[first : first + step]).any(axis=1)))
            for first in range(0, len(frames), step)
        ]
    )


def _radii(row_splits: NDArray[np.int64], window: float | None) -> NDArray[np.int32] | None:
    if window is None:
        return None
    lengths = np.diff(row_splits)
    if isinstance(window, int):
        return np.minimum(lengths, min(window, LONGEST_ROW)).astype(np.int32)
    return np.asarray(np.ceil(rounded_down(window) * lengths), np.int32)


def rounded_down(fraction: float) -> float:
    """Lower a window's fraction a little. 0.07 * 100 is 7.000000000000001, but must not give 8."""
    return fraction * (1 - 2.0**-50)
