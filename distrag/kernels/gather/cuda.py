"""Copy runs of items on the GPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from distrag.device import Array, Kernel, KernelTemplate, namespace
from distrag.kernels.gather import Runs, lengths_to_splits
from distrag.kernels.spans import WARP, WIDEST_LOAD, launch_in_spans, launch_warps

_SOURCE = Path(__file__).with_name("gather.cu")
_GATHER = KernelTemplate(_SOURCE, "gather")
_POSITIONS = KernelTemplate(_SOURCE, "positions")(Index=np.dtype(np.int64))
_JOIN_SPLITS = KernelTemplate(_SOURCE, "join_splits")(Index=np.dtype(np.int64))

_MEASURE_LISTS, _PLACE_LISTS = (
    KernelTemplate(_SOURCE.with_name("lists.cu"), name)(Index=np.dtype(np.int64))
    for name in ("measure_lists", "place_lists")
)
_PACK_MASK, _MOVE_SPLITS, _COPY_MARKED = (
    KernelTemplate(_SOURCE.with_name("compress.cu"), name)
    for name in ("pack_mask", "move_splits", "copy_marked")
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


def compress(source: Array, mask: Array, splits: Array) -> tuple[Array, Array]:
    """Return the items for which `mask` is true, and the splits of their lists."""
    xp, size = namespace(source), source.itemsize * math.prod(source.shape[1:])
    if size not in _WORDS or source.data.ptr % size or not source._c_contiguous:
        kept, new_splits = compress(xp.arange(len(mask)), mask, splits)
        return Runs.single(kept).gather(source), new_splits
    spans = len(mask) // WARP**2 + 1
    marks, counts = xp.empty((spans, WARP), np.uint64), xp.empty(spans, np.int64)
    kernel = _PACK_MASK(Count=counts.dtype)
    launch_warps(kernel, spans, mask=mask, items=len(mask), marks=marks, counts=counts)
    shared, new_splits = (
        {"marks": marks, "starts": lengths_to_splits(counts)},
        xp.empty_like(splits),
    )
    kernel, count = _MOVE_SPLITS(Index=splits.dtype), len(splits)
    launch_warps(kernel, -(-count // WARP), splits=splits, count=count, **shared, out=new_splits)
    out = xp.empty((int(shared["starts"][-1]), *source.shape[1:]), source.dtype)
    kernel = _COPY_MARKED(Word=_WORDS[size])
    launch_warps(kernel, spans, source=source, spans=spans, **shared, out=out)
    return out, new_splits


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
    yield from (_PACK_MASK(Count=_WORDS[8]), _MOVE_SPLITS(Index=_WORDS[8]))
    yield from (_COPY_MARKED(Word=_WORDS[size]) for size in (1, 16))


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
