"""Copying runs on the GPU."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from distrag.device import Array, Kernel, KernelTemplate, namespace
from distrag.kernels.spans import WIDEST_LOAD, launch_in_spans

_SOURCE = Path(__file__).with_name("gather.cu")
_GATHER = KernelTemplate(_SOURCE, "gather")
_POSITIONS = KernelTemplate(_SOURCE, "positions")(Index=np.dtype(np.int64))
_JOIN_SPLITS = KernelTemplate(_SOURCE, "join_splits")(Index=np.dtype(np.int64))

_BY_WORD_SIZE = {
    word.itemsize: _GATHER(Word=word) for word in map(np.dtype, ("u1", "u2", "u4", "u8", "c16"))
}
_STEPS_PER_SPAN = 32


@dataclass(frozen=True)
class Addresses:
    """Where contiguous arrays are. It keeps them alive."""

    arrays: Sequence[Array]
    addresses: Array
    alignment: int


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


def table(arrays: Sequence[Array]) -> Addresses:
    """Return what `concatenate` and `join_splits` take."""
    xp, first = namespace(arrays[0]), arrays[0]
    sizes = (*first.shape[1:], first.itemsize)
    contiguous = tuple(math.prod(sizes[axis:]) for axis in range(first.ndim))
    # There may be many thousands of arrays, so no Python code runs for each.
    if set(map(attrgetter("strides"), arrays)) != {contiguous}:
        arrays = [xp.ascontiguousarray(array) for array in arrays]
    pointers = list(map(attrgetter("data"), arrays))
    if len(gpus := set(map(attrgetter("device_id"), pointers))) > 1:
        raise ValueError(f"Expected sources on one GPU, got some on each of {sorted(gpus)}.")
    addresses = np.fromiter(map(attrgetter("ptr"), pointers), np.uint64, len(arrays))
    return Addresses(arrays, xp.asarray(addresses), int(np.gcd.reduce(addresses)))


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
    yield from (*_BY_WORD_SIZE.values(), _POSITIONS, _JOIN_SPLITS)


def _copy(out: Array, alignment: int, stride_bytes: int, **arguments: Any) -> None:
    item_bytes = out.nbytes // len(out)
    word = math.gcd(WIDEST_LOAD, alignment, stride_bytes, item_bytes)
    launch_in_spans(
        _BY_WORD_SIZE[word],
        out.nbytes // word,
        _STEPS_PER_SPAN * (1 if word == WIDEST_LOAD else 2),
        **arguments,
        stride=stride_bytes // word,
        items=len(out),
        width=item_bytes // word,
        out=out,
    )
