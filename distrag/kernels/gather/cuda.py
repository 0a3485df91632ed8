"""Copy runs of items on the GPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from distrag.device import Array, Kernel, KernelTemplate, namespace
from distrag.kernels.spans import WARP, WIDEST_LOAD, launch_in_spans, launch_warps

_SOURCE = Path(__file__).with_name("gather.cu")
_GATHER = KernelTemplate(_SOURCE, "gather")
_POSITIONS = KernelTemplate(_SOURCE, "positions")(Index=np.dtype(np.int64))
_JOIN_SPLITS = KernelTemplate(_SOURCE, "join_splits")(Index=np.dtype(np.int64))

_MEASURE_LISTS, _PLACE_LISTS = (
    KernelTemplate(_SOURCE.with_name("lists.cu"), name)(Index=np.dtype(np.int64))
    for name in ("measure_lists", "place_lists")
)

_WORDS = {word.itemsize: word for word in map(np.dtype, ("u1", "u2", "u4", "u8", "c16"))}
_MAX_WORDS_IN_A_PACK = 4
_STEPS_PER_SPAN = 8
_MAX_WARPS_ON_LISTS = 2048  # each adds up the tallies of all before it


@dataclass(frozen=True)
class Addresses:
    """The device addresses of contiguous arrays, with references that keep the arrays alive."""

    arrays: Sequence[Array]
    addresses: Array
    alignment: int
    """The bitwise OR of the addresses. A power of two divides it only if it divides them all."""


def find_lists(splits: Array, lists: Array, starts: Array, out: Array) -> tuple[int, int]:
    """Write where each of `lists` starts to `starts`, and the splits of those lists to `out`.

    Return their total number of items, and 1 if any of them does not exist, or else 0.
    """
    span = WARP * (len(lists) // (WARP * _MAX_WARPS_ON_LISTS) + 1)
    warps = len(lists) // span + 1
    tallies = namespace(out).empty((warps + 1, 2), np.int64)
    shared = {"runs": len(lists), "span": span, "tallies": tallies, "out": out}
    launch_warps(
        _MEASURE_LISTS,
        warps,
        splits=splits,
        count=len(splits) - 1,
        lists=lists,
        starts=starts,
        **shared,
    )
    launch_warps(_PLACE_LISTS, warps, **shared)
    size, any_missing = tallies[warps].get().tolist()
    return size, any_missing


def positions(starts: Array, splits: Array, step: int, out: Array) -> None:
    """Write the position of each item of the runs."""
    runs = {"starts": starts, "splits": splits, "runs": len(starts), "step": step}
    launch_in_spans(_POSITIONS, len(out), _STEPS_PER_SPAN, **runs, items=len(out), out=out)


def gather(source: Array, starts: Array, splits: Array | None, step: int, out: Array) -> None:
    """Copy the runs' items to `out`. Items may lie apart, as those of a slice of channels do."""
    if source.strides[1:] != out.strides[1:]:
        source = namespace(source).ascontiguousarray(source)
    runs = {"starts": starts, "splits": splits, "runs": len(starts), "step": step}
    _copy(out, source.data.ptr, source.strides[0], source=source, table=None, **runs)


def table(arrays: Sequence[Array], check: Callable[[], None] | None) -> Addresses:
    """Return the arrays in the form that `concatenate` and `join_splits` take."""
    xp = namespace(arrays[0])
    if check and len(found := _addresses_if_like_the_first(arrays)) < len(arrays):
        check()
        if len(gpus := {array.data.device_id for array in arrays}) > 1:
            raise ValueError(f"Expected sources on one GPU, got some on each of {sorted(gpus)}.")
        return table([xp.ascontiguousarray(array) for array in arrays], None)
    addresses = np.array(found if check else [array.data.ptr for array in arrays], np.int64)
    return Addresses(arrays, xp.asarray(addresses), int(np.bitwise_or.reduce(addresses)))


def concatenate(table: Addresses, offsets: Array, out: Array) -> None:
    """Join the arrays of a table."""
    runs = {"starts": None, "splits": offsets, "runs": len(table.arrays), "step": 1}
    _copy(out, table.alignment, out.nbytes // len(out), source=None, table=table.addresses, **runs)


def join_splits(table: Addresses, list_offsets: Array, item_offsets: Array, ends: Array) -> None:
    """Write where each list of each array ends among the joined items."""
    launch_in_spans(
        _JOIN_SPLITS,
        len(ends),
        _STEPS_PER_SPAN,
        table=table.addresses,
        list_offsets=list_offsets,
        item_offsets=item_offsets,
        sources=len(table.arrays),
        lists=len(ends),
        ends=ends,
    )


def instances() -> Iterator[Kernel]:
    """Yield kernels that between them take every branch of the source."""
    yield from (_GATHER(Word=word, N=_pack_length(size)) for size, word in _WORDS.items())
    yield from (_POSITIONS, _JOIN_SPLITS, _MEASURE_LISTS, _PLACE_LISTS)


def _pack_length(word_bytes: int) -> int:
    return min(WIDEST_LOAD // word_bytes, _MAX_WORDS_IN_A_PACK)


def _copy(out: Array, alignment: int, stride_bytes: int, **arguments: Any) -> None:
    item_bytes = out.nbytes // len(out)
    word = math.gcd(WIDEST_LOAD, alignment, stride_bytes, item_bytes)
    launch_in_spans(
        _GATHER(Word=_WORDS[word], N=_pack_length(word)),
        -(-out.nbytes // (word * _pack_length(word))),
        _STEPS_PER_SPAN,
        **arguments,
        stride=stride_bytes // word,
        items=len(out),
        width=item_bytes // word,
        out=out,
    )


def _addresses_if_like_the_first(arrays: Sequence[Array]) -> list[int]:
    """Return the addresses of the contiguous arrays with the first one's type, item shape and GPU.

    This loop takes most of the time of stacking many small arrays.
    """
    first = arrays[0]
    dtype, channels, gpu = first.dtype, first.shape[1:], first.data.device_id
    try:
        return [
            data.ptr
            for array in arrays
            if array._c_contiguous
            and array.dtype is dtype
            and (array.shape[1:] == channels if channels else array.ndim == 1)
            and (data := array.data).device_id == gpu
        ]
    except AttributeError:  # an array on the host
        return []
