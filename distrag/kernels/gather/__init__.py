"""Copy runs of items. Every take, repeat, slice and concatenation of values goes through here.

An *item* is one entry of an array's first axis, and a *list* is the items between two splits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from distrag.device import Array, namespace, using_device_of
from distrag.kernels import twin_for


def lengths_to_splits(lengths: Array) -> Array:
    """Return 0 followed by the running sum of `lengths`, as int64."""
    xp = namespace(lengths)
    with using_device_of(lengths):
        splits = xp.zeros(len(lengths) + 1, np.int64)
        if len(lengths):
            xp.cumsum(xp.asarray(lengths, np.int64), out=splits[1:])
    return splits


def splits_to_ids(splits: Array, size: int) -> Array:
    """Return, for each of the `size` items that `splits` covers, the list that it is in."""
    with using_device_of(splits):
        return Runs(namespace(splits).arange(len(splits) - 1), splits, size, step=0).positions()


def list_starts(splits: Array, size: int) -> Array:
    """Return, for each of the `size` items that `splits` covers, where its list starts."""
    return Runs(splits[:-1], splits, size, step=0).positions()


def compress(source: Array, mask: Array, splits: Array) -> tuple[Array, Array]:
    """Return the items for which `mask` is true, and the splits of their lists."""
    xp = namespace(source)
    with twin_for(source, __name__) as twin:
        return twin.compress(source, xp.ascontiguousarray(mask), xp.ascontiguousarray(splits))  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Runs:
    """The items to copy from an array: run i is ``starts[i]``, ``starts[i] + step``, and so on.

    Every item must exist. The kernels do not check.
    """

    starts: Array
    splits: Array
    """Where each run begins in the result, and where the last one ends; None for single items."""
    size: int
    step: int = 1
    lacks_lists: bool = False
    """Whether `of_lists` was given a list that does not exist."""

    @classmethod
    def of(cls, starts: Array, counts: Array, step: int = 1) -> Runs:
        """Make runs of the given lengths."""
        splits = lengths_to_splits(counts)
        return cls(starts, splits, int(splits[-1]), step)

    @classmethod
    def of_lists(cls, splits: Array, lists: Array) -> Runs:
        """Make a run for each list whose number is in `lists`. A missing one gives an empty run."""
        xp = namespace(splits)
        with twin_for(splits, __name__) as twin:
            starts, out = xp.empty(len(lists), np.int64), xp.empty(len(lists) + 1, np.int64)
            size, any_missing = twin.find_lists(splits, xp.ascontiguousarray(lists), starts, out)
        return cls(starts, out, size, lacks_lists=bool(any_missing))

    @classmethod
    def single(cls, items: Array) -> Runs:
        """Make a run of each item."""
        return cls(items, None, len(items))

    def positions(self) -> Array:
        """Return the items' positions in the source."""
        if self.splits is None:
            return self.starts
        with twin_for(self.starts, __name__) as twin:
            out = namespace(self.starts).empty(self.size, np.int64)
            if self.size:
                twin.positions(*self._arrays(), self.step, out)
            return out

    def gather(self, source: Array) -> Array:
        """Copy the items from an array of any type and layout."""
        with twin_for(source, __name__) as twin:
            out = namespace(source).empty((self.size, *source.shape[1:]), source.dtype)
            if out.size:
                twin.gather(source, *self._arrays(), self.step, out)
            return out

    def _arrays(self) -> tuple[Array, Array | None]:
        xp = namespace(self.starts)
        splits = None if self.splits is None else xp.ascontiguousarray(self.splits)
        return xp.ascontiguousarray(self.starts, dtype=np.int64), splits


class Table:
    """Arrays of one type, item shape and device, ready to be joined by one kernel launch."""

    def __init__(self, arrays: Sequence[Array], check: Callable[[], None] | None = None) -> None:
        """Record the arrays, or on a GPU their addresses.

        `check` is called if the arrays seem to differ, and should raise if they do. Without it,
        the caller promises that they are alike and contiguous.
        """
        self._first = arrays[0]
        with twin_for(self._first, __name__) as twin:
            self._table: Any = twin.table(arrays, check)

    def concatenate(self, offsets: Array, size: int) -> Array:
        """Join the arrays. `offsets` says where each begins in the result, and ends in `size`."""
        with twin_for(self._first, __name__) as twin:
            out = namespace(self._first).empty((size, *self._first.shape[1:]), self._first.dtype)
            if out.size:
                twin.concatenate(self._table, offsets, out)
            return out

    def join_splits(self, list_offsets: Array, item_offsets: Array, lists: int) -> Array:
        """Join row splits, given where each array's lists and items begin in the result."""
        with twin_for(self._first, __name__) as twin:
            out = namespace(self._first).zeros(lists + 1, np.int64)
            if lists:
                twin.join_splits(self._table, list_offsets, item_offsets, out[1:])
            return out
