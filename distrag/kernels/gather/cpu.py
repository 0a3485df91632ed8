"""Copy ranges of an array's first axis on the CPU. `Runs`, in this package, describes them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.kernels import jit
from distrag.kernels.host import read_only, share_rows

_Indices = NDArray[np.int64]


def find_lists(
    splits: _Indices, lists: _Indices, starts: _Indices, out: _Indices
) -> tuple[int, int]:
    """Write where each of `lists` starts to `starts`, and the splits of those lists to `out`.

    Return their total number of items, and 1 if any of them does not exist, or else 0.
    """
    return _find_lists(read_only(splits), read_only(lists), starts, out)  # type: ignore[no-any-return]


def positions(starts: _Indices, splits: _Indices, step: int, out: _Indices) -> None:
    """Write the position of each item of the runs."""
    starts, splits = read_only(starts), read_only(splits)
    share_rows(lambda first, end: _positions(starts, splits, step, out, first, end), splits, 1)


def gather(
    source: NDArray[Any], starts: _Indices, splits: _Indices | None, step: int, out: NDArray[Any]
) -> None:
    """Copy the runs' items to `out`."""
    if splits is None:
        np.take(source, starts, axis=0, out=out, mode="clip")  # the other modes buffer `out`
        return
    item_bytes = out.nbytes // len(out)
    word = np.dtype(f"u{math.gcd(item_bytes, 8)}")
    width = item_bytes // word.itemsize
    arguments = read_only(source).reshape(-1).view(word), read_only(starts), read_only(splits)
    target = out.reshape(-1).view(word)
    share_rows(lambda *rows: _gather(*arguments, step, width, target, *rows), splits, width)


def compress(
    source: NDArray[Any], mask: NDArray[np.bool_], splits: _Indices
) -> tuple[NDArray[Any], _Indices]:
    """Return the items for which `mask` is true, and the splits of their lists."""
    kept = np.flatnonzero(mask)
    return source.take(kept, axis=0), np.searchsorted(kept, splits)


def table(
    arrays: Sequence[NDArray[Any]], check: Callable[[], None] | None
) -> Sequence[NDArray[Any]]:
    """Return the arrays in the form that `concatenate` and `join_splits` take.

    If the arrays differ in type or in their trailing shape, call `check`, which raises.
    """
    if check and len({(type(array), array.dtype, array.shape[1:]) for array in arrays}) > 1:
        check()
    return arrays


def concatenate(table: Sequence[NDArray[Any]], offsets: _Indices, out: NDArray[Any]) -> None:
    """Join the arrays of a table."""
    np.concatenate(table, out=out)


def join_splits(
    table: Sequence[_Indices], list_offsets: _Indices, item_offsets: _Indices, ends: _Indices
) -> None:
    """Write where each list of each array ends among the joined items."""
    np.concatenate([splits[1:] for splits in table], out=ends)
    ends += np.repeat(item_offsets[:-1], np.diff(list_offsets))


@jit.kernel()
def _find_lists(
    splits: _Indices, lists: _Indices, starts: _Indices, out: _Indices
) -> tuple[int, int]:
    size = any_missing = out[0] = 0
    for run, number in enumerate(lists):
        if 0 <= number < len(splits) - 1:
            starts[run] = splits[number]
            size += splits[number + 1] - splits[number]
        else:
            starts[run], any_missing = 0, 1
        out[run + 1] = size
    return size, any_missing


@jit.kernel()
def _positions(
    starts: _Indices, splits: _Indices, step: int, out: _Indices, first: int, end: int
) -> None:
    for run in range(first, end):
        for item in range(splits[run + 1] - splits[run]):
            out[splits[run] + item] = starts[run] + item * step


@jit.kernel()
def _gather(
    source: NDArray[Any],
    starts: _Indices,
    splits: _Indices,
    step: int,
    width: int,
    out: NDArray[Any],
    first: int,
    end: int,
) -> None:
    for run in range(first, end):
        count = splits[run + 1] - splits[run]
        pieces, words = (1, count * width) if step == 1 else (count, width)
        for piece in range(pieces):
            # Unsigned indices spare the test for negative ones, and let the loop be vectorised.
            origin = np.uintp((starts[run] + piece * step) * width)
            target = np.uintp((splits[run] + piece) * width)
            for word in range(np.uintp(words)):
                out[target + np.uintp(word)] = source[origin + np.uintp(word)]
