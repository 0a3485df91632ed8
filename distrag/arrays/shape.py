"""The structure of a ragged array, apart from its values."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from distrag.device import Array, device_of, is_array, namespace, to_device, using_device_of


class RaggedShape:
    """One array of row splits for each ragged axis.

    Item ``i`` of axis ``a - 1`` owns the items ``row_splits(a)[i]`` up to ``row_splits(a)[i + 1]``
    of axis ``a``. Items are counted over the whole array, not within their parent.

    Parameters
    ----------
    row_splits
        One integer array, or a list of one per ragged axis, outermost first.
    """

    __slots__ = ("layers", "sizes")

    layers: tuple[Array, ...]
    """The row splits of axes 1, 2, ..., as int64."""
    sizes: tuple[int, ...]
    """The number of items on axes 0, 1, ..."""

    def __init__(self, row_splits: Array | Sequence[Any]) -> None:
        is_nested = isinstance(row_splits, list | tuple) and any(map(np.ndim, row_splits[:1]))
        layers = [
            _checked_splits(splits, axis)
            for axis, splits in enumerate(row_splits if is_nested else [row_splits], start=1)
        ]
        self.layers = tuple(to_device(layer, device_of(layers[0])) for layer in layers)
        self.sizes = (len(layers[0]) - 1, *(int(layer[-1]) for layer in layers))
        for axis, layer in enumerate(layers[1:], start=2):
            if len(layer) - 1 != self.sizes[axis - 1]:
                raise ValueError(
                    f"row_splits({axis - 1}) ends at {self.sizes[axis - 1]}, so row_splits({axis}) "
                    f"needs {self.sizes[axis - 1] + 1} entries, but it has {len(layer)}."
                )

    @classmethod
    def _unchecked(cls, layers: Sequence[Array], innermost_size: int) -> Self:
        """Wrap splits that are known to be valid. With none, this is a dense array's shape."""
        shape = cls.__new__(cls)
        shape.layers = tuple(layers)
        shape.sizes = (*(len(layer) - 1 for layer in layers), int(innermost_size))
        return shape

    def __len__(self) -> int:
        return self.sizes[0]

    def __repr__(self) -> str:
        return f"<RaggedShape sizes={self.sizes}>"

    def tot_size(self, axis: int) -> int:
        """Return the number of items on `axis`, over all rows."""
        return self.sizes[check_axis(axis, 0, len(self.layers))]

    def row_splits(self, axis: int = 1) -> Array:
        """Return where each list along `axis` starts, and where the last one ends."""
        return self.layers[check_axis(axis, 1, len(self.layers)) - 1]

    def lengths(self, axis: int = 1) -> Array:
        """Return the length of each list along `axis`."""
        splits = self.row_splits(axis)
        with using_device_of(splits):
            return splits[1:] - splits[:-1]

    def row_ids(self, axis: int = 1) -> Array:
        """Return, for each item on `axis`, the list that it is in."""
        return splits_to_ids(self.row_splits(axis), self.tot_size(axis))

    def to(self, device: str) -> RaggedShape:
        """Return the shape on ``"cpu"`` or ``"cuda"``."""
        return self._unchecked([to_device(layer, device) for layer in self.layers], self.sizes[-1])

    def _value_splits(self) -> Array:
        """Return where each top-level row starts among the values."""
        splits = self.layers[0]
        for layer in self.layers[1:]:
            splits = layer[splits]
        return splits

    def _slice(self, start: int, stop: int) -> tuple[RaggedShape, slice]:
        """Return the shape of a run of rows, and the values that they own."""
        layers = []
        for layer in self.layers:
            splits = layer[start : stop + 1]
            start, stop = int(splits[0]), int(splits[-1])
            layers.append(splits - start)
        return self._unchecked(layers, stop - start), slice(start, stop)

    def _take(self, items: Array) -> tuple[RaggedShape, Array]:
        """Return the shape of the given rows, and the positions of their values."""
        xp, layers = namespace(items), []
        for layer in self.layers:
            starts = layer[items]
            splits = lengths_to_splits(layer[items + 1] - starts)
            size = int(splits[-1])
            items = (starts - splits[:-1])[splits_to_ids(splits, size)] + xp.arange(size)
            layers.append(splits)
        return self._unchecked(layers, len(items)), items


def lengths_to_splits(lengths: Array) -> Array:
    """Return 0 followed by the running sum of `lengths`, as int64."""
    xp = namespace(lengths)
    splits = xp.zeros(len(lengths) + 1, np.int64)
    splits[1:] = xp.cumsum(xp.asarray(lengths, np.int64))
    return splits


def splits_to_ids(splits: Array, size: int) -> Array:
    """Return, for each of the `size` items that `splits` covers, the list that it is in."""
    xp = namespace(splits)
    with using_device_of(splits):
        return xp.searchsorted(splits[1:], xp.arange(size), side="right")


def check_axis(axis: int, first: int, last: int) -> int:
    """Return `axis` if it lies between `first` and `last`."""
    if not first <= operator.index(axis) <= last:
        expected = f"axis {first}" if first == last else f"an axis from {first} to {last}"
        raise ValueError(f"Expected {expected}, got {axis}. Only ragged axes have row splits.")
    return axis


def _checked_splits(splits: Any, axis: int) -> Array:
    name = f"row_splits({axis})"
    if not is_array(splits):
        splits = np.asarray(splits)
    if splits.ndim != 1 or not len(splits):
        raise ValueError(
            f"Expected {name} to be 1-D with one entry more than there are rows, got shape "
            f"{splits.shape}. No rows is [0]; several ragged axes take a list of arrays."
        )
    if splits.dtype.kind not in "iu":
        raise TypeError(f"Expected integers in {name}, got {splits.dtype}. Use astype('int64').")
    xp = namespace(splits)
    with using_device_of(splits):
        splits = xp.ascontiguousarray(splits, dtype=np.int64)
        falls = xp.flatnonzero(splits[1:] < splits[:-1])
    hint = "If these are lengths, pass [0, *cumsum(lengths)]."
    if int(splits[0]) != 0:
        raise ValueError(f"Expected {name} to start at 0, got {int(splits[0])}. {hint}")
    if len(falls):
        at = int(falls[0]) + 1
        raise ValueError(
            f"Expected {name} never to decrease, but it falls from {int(splits[at - 1])} to "
            f"{int(splits[at])} at position {at}. {hint}"
        )
    return splits
