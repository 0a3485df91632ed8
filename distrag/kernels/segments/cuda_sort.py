"""Sorting and selection within rows on the GPU. Values are flat, contiguous and not empty."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distrag.device import Array, Kernel, KernelTemplate, as_struct, namespace
from distrag.kernels.gather import Runs, lengths_to_splits, splits_to_ids
from distrag.kernels.segments import order_keys
from distrag.kernels.spans import launch_warps

_SORT_ROWS, _SELECT_IN_ROWS = (
    KernelTemplate(Path(__file__).with_name("sort.cu"), name)
    for name in ("sort_rows", "select_in_rows")
)
_THREADS = 256
_VALUES_PER_THREAD = {1: 15, 2: 15, 4: 15, 8: 11}  # by the values' size, to fit shared memory
_LONGEST_FOR_A_WARP = 1 << 14


class Order(NamedTuple):
    """How the bits of a value give its place in the order."""

    infinity: int
    """The bits of infinity, or 0 for integers."""
    is_signed: bool
    is_descending: bool

    @classmethod
    def of(cls, dtype: np.dtype[Any], descending: bool) -> Order:
        """Describe the order of a real type."""
        infinity = np.array(np.inf, dtype).view(_bits(dtype)) if dtype.kind == "f" else 0
        return cls(int(infinity), dtype.kind == "i", bool(descending))

    def as_struct(self) -> NDArray[Any]:
        """Return the bytes of the C++ struct."""
        return as_struct(*self)


def sort(values: Array, splits: Array, descending: bool) -> Array:
    """Return the values with each row in order."""
    out = namespace(values).empty_like(values)
    if long := _sort_rows(values, splits, descending, out.view(_bits(out.dtype)), None):
        places, order = long
        out[places] = values.take(order)
    return out


def argsort(values: Array, splits: Array, descending: bool) -> Array:
    """Return the positions in `values` that sort each row, stably."""
    out = namespace(values).empty(len(values), np.int64)
    if long := _sort_rows(values, splits, descending, None, out):
        places, order = long
        out[places] = order
    return out


def select(values: Array, splits: Array, k: int, descending: bool) -> tuple[Array, Array]:
    """Return the first `k` of each row of `argsort`, and the splits of those."""
    xp = namespace(values)
    if (splits[1:] - splits[:-1]).max() <= _LONGEST_FOR_A_WARP:
        return _select_in_rows(values, splits, k, descending)
    # Select in pieces of the rows first, and then among what those keep.
    cuts = xp.sort(xp.concatenate([splits, xp.arange(0, len(values), _LONGEST_FOR_A_WARP)]))
    kept, kept_cuts = _select_in_rows(values, cuts, k, descending)
    splits = kept_cuts.take(xp.searchsorted(cuts, splits))
    order, splits = select(values.take(kept), splits, k, descending)
    return kept.take(order), splits


def instances() -> Iterator[Kernel]:
    """Yield kernels that between them take every branch of the source."""
    for bits in map(np.dtype, ("u1", "u4", "u8")):
        yield from (_sorter(bits), _selector(bits))


def _sort_rows(
    values: Array, splits: Array, descending: bool, sorted_bits: Array, positions: Array
) -> tuple[Array, Array] | None:
    """Write the results of the short rows. For any others, return their places and their order."""
    xp, bits = namespace(values), _bits(values.dtype)
    longest = _THREADS * _VALUES_PER_THREAD[bits.itemsize] // 2
    _sorter(bits).launch(
        -(-len(values) // longest),
        _THREADS,
        bits=values.view(bits),
        size=len(values),
        splits=splits,
        rows=len(splits) - 1,
        order=Order.of(values.dtype, descending),
        values=sorted_bits,
        positions=positions,
    )
    if not len(long := xp.flatnonzero(splits[1:] - splits[:-1] > longest)):
        return None
    runs = Runs.of_lists(splits, long)
    keys, places = order_keys(runs.gather(values), descending=descending), runs.positions()
    return places, places.take(_radix_argsort(keys, runs.splits))


def _radix_argsort(keys: Array, splits: Array) -> Array:
    """Return the positions in `keys` that sort each row, stably. One radix sort does all rows."""
    xp, rows = namespace(keys), splits_to_ids(splits, len(keys)).view(np.uint64)
    if keys.itemsize <= 4:
        return xp.argsort(rows << np.uint64(32) | keys, kind="stable")
    order = xp.argsort(keys, kind="stable")
    return order[xp.argsort(rows[order], kind="stable")]


def _select_in_rows(values: Array, splits: Array, k: int, descending: bool) -> tuple[Array, Array]:
    xp, bits, rows = namespace(values), _bits(values.dtype), len(splits) - 1
    kept_splits = lengths_to_splits(xp.minimum(splits[1:] - splits[:-1], k))
    positions = xp.empty(int(kept_splits[-1]), np.int64)
    launch_warps(
        _selector(bits),
        rows,
        bits=values.view(bits),
        splits=splits,
        rows=rows,
        order=Order.of(values.dtype, descending),
        kept_splits=kept_splits,
        positions=positions,
    )
    return positions, kept_splits


def _sorter(bits: np.dtype[Any]) -> Kernel:
    return _SORT_ROWS(Bits=bits, THREADS=_THREADS, N=_VALUES_PER_THREAD[bits.itemsize])


def _selector(bits: np.dtype[Any]) -> Kernel:
    return _SELECT_IN_ROWS(Bits=bits, Key=np.promote_types(bits, np.uint32))


def _bits(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(f"u{dtype.itemsize}")
