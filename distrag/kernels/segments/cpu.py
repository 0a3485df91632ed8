"""Row operations on the CPU. reduce.cu explains the arithmetic."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.kernels import jit
from distrag.kernels.gather import lengths_to_splits
from distrag.kernels.host import read_only, share_rows
from distrag.kernels.segments import order_keys

_Splits = NDArray[np.int64]

# Sums may be reordered, and so vectorised. NaN and infinity keep their meaning.
_summing = jit.kernel(error_model="numpy", fastmath={"reassoc"})
_exact = jit.kernel(error_model="numpy")

_LONGEST_INSERTION_SORT = 24
_SHORTEST_VECTORISED_ROW = 16


def reduce(
    operation: str,
    frames: NDArray[Any],
    splits: _Splits,
    worst: Any,
    origins: NDArray[np.float64] | None,
    accumulator: np.dtype[Any],
    out: NDArray[Any],
    extra: NDArray[Any] | None,
) -> None:
    """Run one of the operations in reduce.cu on each row and channel."""
    frames, splits = read_only(frames), read_only(splits)

    def run(first: int, end: int) -> None:
        rows = frames, splits[first : end + 1]
        results = [array[first:end] for array in (out, extra) if array is not None]
        about = None if origins is None else origins[first:end]
        if operation == "Sum":
            _sum(*rows, np.empty(frames.shape[1], accumulator), *results)
        elif operation == "Squares":
            _squares(*rows, *results)
        elif operation == "Moments":
            _moments(*rows, about, *results)
        elif operation == "LogSumExp":
            _log_sum_exp(*rows, about, *results)
        else:
            kernel = _extreme if extra is None else _extreme_at
            kernel(*rows, operation.endswith("Max"), frames.dtype.type(worst), *results)

    share_rows(run, splits, frames.shape[1])


def cumsum(
    frames: NDArray[Any], splits: _Splits, accumulator: np.dtype[Any], out: NDArray[Any]
) -> None:
    """Write the running sum of each row and channel."""
    frames, splits, channels = read_only(frames), read_only(splits), frames.shape[1]

    def run(first: int, end: int) -> None:
        _cumsum(frames, splits[first : end + 1], np.empty(channels, accumulator), out)

    share_rows(run, splits, channels)


def sort(values: NDArray[Any], splits: _Splits, descending: bool) -> NDArray[Any]:
    """Return the values with each row in order."""
    return values.take(argsort(values, splits, descending))


def select(
    values: NDArray[Any], splits: _Splits, k: int, descending: bool
) -> tuple[_Splits, _Splits]:
    """Return the first `k` of each row of `argsort`, and the splits of those."""
    keys, splits = _keys(values, descending), read_only(splits)
    kept = lengths_to_splits(np.minimum(np.diff(splits), k))
    out = np.empty(kept[-1], np.int64)
    share_rows(
        lambda first, end: _select(keys, splits[first : end + 1], kept[first:], out), splits, 2
    )
    return out, kept


def argsort(values: NDArray[Any], splits: _Splits, descending: bool) -> _Splits:
    """Return the positions in `values` that sort each row, stably."""
    keys, splits = _keys(values, descending), read_only(splits)
    out = np.empty(len(keys), np.int64)
    share_rows(lambda first, end: _argsort(keys, splits[first : end + 1], out), splits, 16)
    return out


def _keys(values: NDArray[Any], descending: bool) -> NDArray[np.uint64]:
    return read_only(order_keys(values, descending=descending).astype(np.uint64, copy=False))


@_summing
def _sum(frames: NDArray[Any], splits: _Splits, sums: NDArray[Any], out: NDArray[Any]) -> None:
    channels, flat = frames.shape[1], frames.flat
    for row in range(len(splits) - 1):
        if channels == 1:
            total = sums.dtype.type(0)
            for i in range(np.uintp(splits[row]), np.uintp(splits[row + 1])):
                total += sums.dtype.type(flat[i])
            out[row, 0] = total
            continue
        sums[:] = 0
        for i in range(splits[row], splits[row + 1]):
            for c in range(channels):
                sums[c] += sums.dtype.type(frames[i, c])
        for c in range(channels):
            out[row, c] = sums[c]


@_summing
def _squares(frames: NDArray[Any], splits: _Splits, out: NDArray[np.float64]) -> None:
    values = frames.flat
    for row in range(len(splits) - 1):
        start, stop = splits[row], splits[row + 1]
        half = (stop - start) // 2  # two streams keep more loads in flight
        total = np.float64(values[stop - 1]) ** 2 if (stop - start) % 2 else 0.0
        for i in range(np.uintp(start), np.uintp(start + half)):
            total += np.float64(values[i]) ** 2 + np.float64(values[i + np.uintp(half)]) ** 2
        out[row, 0] = total


@jit.helper
def _beats(largest: bool, a: Any, b: Any) -> Any:
    return (b == b) & ~(a <= b if largest else a >= b)


@jit.helper
def _has_nan(frames: NDArray[Any], start: int, stop: int) -> bool:
    values, found = frames.flat, False
    for i in range(np.uintp(start), np.uintp(stop)):
        found |= values[i] != values[i]
    return found


# Only without NaN can it be vectorised.
@jit.kernel(fastmath={"nnan", "nsz"})
def _extreme_of_numbers(frames: NDArray[Any], start: int, stop: int, largest: bool) -> Any:
    values, best = frames.flat, frames[start, 0]
    if largest:
        for i in range(np.uintp(start), np.uintp(stop)):
            best = values[i] if values[i] > best else best
    else:
        for i in range(np.uintp(start), np.uintp(stop)):
            best = values[i] if values[i] < best else best
    return best


@_exact
def _extreme(
    frames: NDArray[Any], splits: _Splits, largest: bool, worst: Any, out: NDArray[Any]
) -> None:
    channels, flat = frames.shape[1], frames.flat
    for row in range(len(splits) - 1):
        if channels == 1:
            is_long = splits[row + 1] - splits[row] >= _SHORTEST_VECTORISED_ROW
            if is_long and not _has_nan(frames, splits[row], splits[row + 1]):
                out[row, 0] = _extreme_of_numbers(frames, splits[row], splits[row + 1], largest)
                continue
            best = worst
            for i in range(np.uintp(splits[row]), np.uintp(splits[row + 1])):
                best = flat[i] if _beats(largest, flat[i], best) else best
            out[row, 0] = best
            continue
        out[row] = worst
        for i in range(splits[row], splits[row + 1]):
            for c in range(channels):
                value, best = frames[i, c], out[row, c]
                out[row, c] = value if _beats(largest, value, best) else best


@_exact
def _extreme_at(
    frames: NDArray[Any],
    splits: _Splits,
    largest: bool,
    worst: Any,
    out: NDArray[Any],
    positions: _Splits,
) -> None:
    for row in range(len(splits) - 1):
        start, stop = splits[row], splits[row + 1]
        for c in range(frames.shape[1]):
            out[row, c], positions[row, c] = worst, 0 if stop > start else -1
        for i in range(start, stop):
            for c in range(frames.shape[1]):
                if _beats(largest, frames[i, c], out[row, c]):
                    out[row, c], positions[row, c] = frames[i, c], i - start


@_summing
def _deviations(line: NDArray[Any], origin: float) -> tuple[float, float]:
    total = squares = 0.0
    for i in range(len(line)):
        deviation = _minus(line.flat[i], origin)
        total += deviation
        squares += deviation * deviation
    return total, squares


@jit.helper
def _minus(value: Any, origin: float) -> Any:
    return value - origin  # apart, so that it is not reordered with the sums


@_exact
def _moments(
    frames: NDArray[Any],
    splits: _Splits,
    origins: NDArray[np.float64] | None,
    means: NDArray[np.float64],
    spreads: NDArray[np.float64],
) -> None:
    channels = frames.shape[1]
    origin, sums, squares = np.zeros(channels), np.empty(channels), np.empty(channels)
    for row in range(len(splits) - 1):
        start, stop = splits[row], splits[row + 1]
        for c in range(channels):
            if origins is None:
                origin[c] = frames[start, c] if stop > start else 0
            else:
                origin[c] = origins[row, c]
            sums[c] = squares[c] = 0
        if channels == 1:
            sums[0], squares[0] = _deviations(frames[start:stop], origin[0])
        else:
            for i in range(start, stop):
                for c in range(channels):
                    deviation = frames[i, c] - origin[c]
                    sums[c] += deviation
                    squares[c] += deviation * deviation
        for c in range(channels):
            shift = sums[c] / max(stop - start, 1)
            spread = squares[c] - shift * sums[c]
            means[row, c], spreads[row, c] = origin[c] + shift, 0 if spread < 0 else spread


@_exact
def _log_sum_exp(
    frames: NDArray[Any], splits: _Splits, peaks: NDArray[np.float64], out: NDArray[np.float64]
) -> None:
    out[:] = 0
    for row in range(len(splits) - 1):
        for i in range(splits[row], splits[row + 1]):
            for c in range(frames.shape[1]):
                out[row, c] += np.exp(frames[i, c] - frames.dtype.type(peaks[row, c]))
        for c in range(frames.shape[1]):
            peak = peaks[row, c]
            out[row, c] = peak + np.log(out[row, c]) if np.isfinite(peak) else peak


@_exact
def _cumsum(frames: NDArray[Any], splits: _Splits, sums: NDArray[Any], out: NDArray[Any]) -> None:
    for row in range(len(splits) - 1):
        sums[:] = 0
        for i in range(splits[row], splits[row + 1]):
            for c in range(frames.shape[1]):
                sums[c] += sums.dtype.type(frames[i, c])
                out[i, c] = sums[c]


@_exact
def _argsort(keys: NDArray[np.uint64], splits: _Splits, out: _Splits) -> None:
    for row in range(len(splits) - 1):
        start, stop = splits[row], splits[row + 1]
        if stop - start > _LONGEST_INSERTION_SORT:
            for at, position in enumerate(np.argsort(keys[start:stop], kind="mergesort")):
                out[start + at] = start + position
            continue
        for position in range(start, stop):
            at = position
            while at > start and keys[out[at - 1]] > keys[position]:
                out[at] = out[at - 1]
                at -= 1
            out[at] = position


@_exact
def _select(keys: NDArray[np.uint64], splits: _Splits, kept: _Splits, out: _Splits) -> None:
    """Run an insertion sort whose list loses what falls off its end."""
    for row in range(len(splits) - 1):
        start, stop = kept[row], kept[row + 1]
        for position in range(splits[row], splits[row + 1]):
            at = min(start + position - splits[row], stop)
            while at > start and keys[out[at - 1]] > keys[position]:
                if at < stop:
                    out[at] = out[at - 1]
                at -= 1
            if at < stop:
                out[at] = position
