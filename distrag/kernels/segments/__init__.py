"""Segmented reductions, scans and sorts.

Each function takes a (frames, channels) array, and the `splits` that cut its frames into rows. It
works on each row and channel separately. A reduction returns a (rows, channels) array.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from distrag.device import Array, device_of, namespace, using_device_of
from distrag.kernels import twin_for
from distrag.kernels.gather import Runs

MAX_SELECTED = 32
"""Up to this k, `argtopk` keeps a sorted list of each row's best values, and sorts no row."""

_FLOAT64, _INT64 = np.dtype(np.float64), np.dtype(np.int64)


@functools.cache
def accumulator_for(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type in which sums are kept. Only uint64 does not fit in int64."""
    if dtype.kind in "fc":
        return np.result_type(dtype, np.float64)
    return dtype if dtype == np.uint64 else _INT64


def total(frames: Array, splits: Array, dtype: DTypeLike | None = None) -> Array:
    """Return the sums, (rows, channels), in `dtype` or else in `accumulator_for` their type."""
    result = accumulator_for(frames.dtype) if dtype is None else np.dtype(dtype)
    work = _kernel_type(result)
    sums, _ = _reduce("Sum", _for_kernel(frames), splits, accumulator_for(work), work)
    return _restored(sums, result)


def total_of_squares(frames: Array, splits: Array) -> Array:
    """Return the sums of the squares of one channel of real values, in float64."""
    column = _for_kernel(frames).reshape(len(frames), 1)
    return _reduce("Squares", column, splits, _FLOAT64, _FLOAT64)[0]


def cumsum(frames: Array, splits: Array) -> Array:
    """Return the running sums, which are kept in their accumulator and then rounded."""
    result = frames.dtype if frames.dtype.kind in "fc" else accumulator_for(frames.dtype)
    frames, xp = _for_kernel(frames), namespace(frames)
    with twin_for(frames, __name__) as twin:
        out = xp.empty(frames.shape, _kernel_type(result))
        if out.size:
            twin.cumsum(frames, xp.ascontiguousarray(splits), accumulator_for(out.dtype), out)
    return _restored(out, result)


def worst_value(dtype: np.dtype[Any], *, largest: bool) -> Any:
    """Return the identity of the maximum, or of the minimum: a value that beats no other."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if largest else np.iinfo(dtype).max
    if dtype.kind == "b":
        return not largest
    return -np.inf if largest else np.inf


def extreme(frames: Array, splits: Array, *, largest: bool) -> Array:
    """Return the maxima or the minima. NaN beats everything."""
    return _extreme("Max" if largest else "Min", frames, splits, with_extra=False)[0]


def extreme_at(frames: Array, splits: Array, *, largest: bool) -> tuple[Array, Array]:
    """Return the extremes, and where in its row each first occurs: -1 in an empty row."""
    return _extreme("ArgMax" if largest else "ArgMin", frames, splits, with_extra=True)


def moments(frames: Array, splits: Array) -> tuple[Array, Array]:
    """Return the means and the sums of squared deviations, in float64. Both are 0 if empty."""
    frames = _for_kernel(frames)
    means, spreads = _reduce("Moments", frames, splits, _FLOAT64, _FLOAT64, with_extra=True)
    if frames.itemsize < 8:
        return means, spreads
    # The first pass measures deviations from each row's first frame, which may lie far from the
    # mean. That loses digits of 64-bit values, so measure again from the means.
    return _reduce("Moments", frames, splits, _FLOAT64, _FLOAT64, with_extra=True, origins=means)


def log_sum_exp(frames: Array, splits: Array) -> Array:
    """Return the logarithms of the sums of exponentials, in float64."""
    with using_device_of(frames):
        frames = _for_kernel(frames if frames.dtype.kind == "f" else frames.astype(np.float64))
        peaks = extreme(frames, splits, largest=True).astype(np.float64, copy=False)
    return _reduce("LogSumExp", frames, splits, _FLOAT64, _FLOAT64, origins=peaks)[0]


def order_keys(values: Array, *, descending: bool = False) -> Array:
    """Return unsigned integers that order as real values do. Zeros are equal, and NaN is last."""
    xp, unsigned = namespace(values), np.dtype(f"u{values.itemsize}")
    sign = unsigned.type(1 << (8 * values.itemsize - 1))
    with using_device_of(values):
        keys = xp.ascontiguousarray(values).view(unsigned)
        if values.dtype.kind != "f":
            keys = keys ^ sign if values.dtype.kind == "i" else keys
            return ~keys if descending else keys
        magnitudes = keys & ~sign
        is_falling = (keys < sign) if descending else (keys >= sign)
        keys = xp.where(is_falling, sign - magnitudes, sign + magnitudes)
        infinity = np.array(np.inf, values.dtype).view(unsigned)[()]
        return xp.where(magnitudes > infinity, ~unsigned.type(0), keys)


def sort(frames: Array, splits: Array, *, descending: bool) -> Array:
    """Return the frames with each row and channel in order. The sort is stable, and NaN is last."""
    with twin_for(frames, __name__) as twin:
        if not frames.size:
            return frames.copy()
        values = twin.sort(*channel_by_channel(frames, splits), descending)
        return namespace(frames).ascontiguousarray(values.reshape(frames.shape[::-1]).T)


def argsort(frames: Array, splits: Array, *, descending: bool) -> Array:
    """Return, for each channel, the frames that put each row in order. Ties keep their order."""
    with twin_for(frames, __name__) as twin:
        if not frames.size:
            return namespace(frames).empty(frames.shape, np.int64)
        return _as_frames(twin.argsort(*channel_by_channel(frames, splits), descending), frames)


def argtopk(frames: Array, splits: Array, k: int, *, descending: bool) -> tuple[Array, Array]:
    """Return the first `k` of each row of `argsort`, and the splits of those."""
    xp, k = namespace(frames), min(k, len(frames))
    with twin_for(frames, __name__) as twin:
        if frames.size and 0 < k <= MAX_SELECTED:
            order, kept = twin.select(*channel_by_channel(frames, splits), k, descending)
            return _as_frames(order, frames), kept[: len(splits)]
        firsts = Runs.of(splits[:-1], xp.minimum(splits[1:] - splits[:-1], k))
        return firsts.gather(argsort(frames, splits, descending=descending)), firsts.splits


def standardized(frames: Array, splits: Array, *, scale: bool) -> Array | None:
    """Standardize each row and channel in one pass over a GPU's memory, or else return None."""
    with twin_for(frames, __name__) as twin:
        return twin.standardized(frames, splits, scale) if device_of(frames) == "cuda" else None


def channel_by_channel(frames: Array, splits: Array) -> tuple[Array, Array]:
    """Return flat values and their splits. Each channel's rows follow those of the one before."""
    xp, (count, channels) = namespace(frames), frames.shape
    if channels != 1:
        offsets = xp.arange(channels)[:, None] * count
        splits = xp.concatenate([splits[:1], (splits[1:] + offsets).ravel()])
    return xp.ascontiguousarray(frames.T).ravel(), xp.ascontiguousarray(splits)


def _as_frames(positions: Array, frames: Array) -> Array:
    """Turn positions in the result of `channel_by_channel` into a column of frames for each."""
    xp, (count, channels) = namespace(frames), frames.shape
    if channels == 1:
        return positions[:, None]
    offsets = xp.arange(channels)[:, None] * count
    return xp.ascontiguousarray((positions.reshape(channels, -1) - offsets).T)


def _extreme(operation: str, frames: Array, splits: Array, with_extra: bool) -> tuple[Array, Array]:
    plain, worst = _for_kernel(frames), worst_value(frames.dtype, largest=operation.endswith("Max"))
    best, at = _reduce(operation, plain, splits, _INT64, plain.dtype, with_extra, worst=worst)
    return _restored(best, frames.dtype), at


def _reduce(
    operation: str,
    frames: Array,
    splits: Array,
    accumulator: np.dtype[Any],
    dtype: np.dtype[Any],
    with_extra: bool = False,
    worst: Any = 0,
    origins: Array | None = None,
) -> tuple[Array, Array]:
    """Run an operation of reduce.cu. Return its result, and its second one if `with_extra`."""
    xp, shape = namespace(frames), (len(splits) - 1, frames.shape[1])
    with twin_for(frames, __name__) as twin:
        out, extra = xp.empty(shape, dtype), xp.empty(shape, accumulator) if with_extra else None
        if out.size:
            splits = xp.ascontiguousarray(splits)
            twin.reduce(operation, frames, splits, worst, origins, accumulator, out, extra)
    return out, extra


@functools.cache
def _kernel_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type in which the kernels take such values, or each half of a complex one."""
    if dtype.kind == "c":
        return np.dtype(f"f{dtype.itemsize // 2}")
    return np.dtype({"?": np.uint8, "e": np.float32}.get(dtype.char, dtype))


def _for_kernel(frames: Array) -> Array:
    """Return contiguous frames of a type that the kernels take."""
    xp, dtype = namespace(frames), _kernel_type(frames.dtype)
    with using_device_of(frames):
        frames = xp.ascontiguousarray(frames, dtype=dtype if frames.dtype == np.float16 else None)
        return frames if frames.dtype == dtype else frames.view(dtype)


def _restored(array: Array, dtype: np.dtype[Any]) -> Array:
    """Undo `_for_kernel`: convert a kernel's result to `dtype`."""
    if array.dtype == dtype:
        return array
    with using_device_of(array):
        return array.astype(dtype) if dtype == np.float16 else array.view(dtype)
