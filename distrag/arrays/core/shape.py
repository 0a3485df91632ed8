"""The structure of a ragged array, apart from its values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from distrag.arrays.core.validation import at_least, axis_between, first_true, integers
from distrag.device import (
    Array,
    Device,
    device_of,
    is_array,
    namespace,
    to_device,
    using_device_of,
)
from distrag.kernels.gather import Runs, lengths_to_splits, splits_to_ids

ONLY_RAGGED_AXES = "Only ragged axes have row splits."
_LENGTHS_HINT = "If these are lengths, pass RaggedShape.from_lengths(lengths)."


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
    """The row splits of axes 1, 2, ..., as contiguous int64."""
    sizes: tuple[int, ...]
    """The number of items on axes 0, 1, ..."""

    def __init__(self, row_splits: Array | Sequence[Any]) -> None:
        is_nested = isinstance(row_splits, list | tuple) and any(map(np.ndim, row_splits[:1]))
        layers = [
            checked_splits(splits, f"row_splits({axis})", _LENGTHS_HINT)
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
    def from_lengths(cls, lengths: ArrayLike) -> Self:
        """Make the shape of rows with these lengths."""
        counts = integers(lengths, "lengths")
        with using_device_of(counts):
            if (at := first_true(counts < 0)) is not None:
                raise ValueError(f"Expected lengths of 0 or more, but row {at} has {counts[at]}.")
        return cls(lengths_to_splits(counts))

    @classmethod
    def from_row_ids(cls, row_ids: ArrayLike, *, rows: int | None = None) -> Self:
        """Make the shape in which item i is in row ``row_ids[i]``.

        Ids cannot show empty rows at the end; `rows` does.

        Examples
        --------
        >>> RaggedShape.from_row_ids([0, 0, 2], rows=4).row_splits().tolist()
        [0, 2, 2, 3, 3]
        """
        ids = integers(row_ids, "row_ids")
        xp, needed = namespace(ids), int(ids[-1]) + 1 if len(ids) else 0
        with using_device_of(ids):
            before = xp.concatenate([xp.zeros(1, np.int64), ids])[:-1]
            if (at := first_true(ids < before)) is not None:
                raise ValueError(
                    f"Expected row_ids to rise from 0 or more, but entry {at} is {ids[at]}, below "
                    f"{before[at]}. Sort the values by their row first."
                )
            rows = needed if rows is None else at_least(needed, rows, "rows")
            return cls(xp.searchsorted(ids, xp.arange(rows + 1)))

    @classmethod
    def _unchecked(cls, layers: Sequence[Array], innermost_size: int) -> Self:
        """Wrap splits that are known to be valid. With none, this is a dense array's shape."""
        shape = cls.__new__(cls)
        shape.layers = tuple(layers)
        shape.sizes = (*[len(layer) - 1 for layer in layers], int(innermost_size))
        return shape

    def __len__(self) -> int:
        return self.sizes[0]

    def __repr__(self) -> str:
        return f"<RaggedShape sizes={self.sizes}>"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RaggedShape):
            return NotImplemented
        with using_device_of(self.layers[0]):
            return self.sizes == other.sizes and all(
                (mine == to_device(theirs, self.device)).all()
                for mine, theirs in zip(self.layers, other.layers, strict=True)
            )

    @property
    def device(self) -> Device:
        """``"cpu"`` or ``"cuda"``."""
        return device_of(self.layers[0])

    def tot_size(self, axis: int) -> int:
        """Return the number of items on `axis`, over all rows."""
        return self.sizes[axis_between(axis, 0, len(self.layers), ONLY_RAGGED_AXES)]

    def row_splits(self, axis: int = 1) -> Array:
        """Return where each list along `axis` starts, and where the last one ends."""
        return self.layers[axis_between(axis, 1, len(self.layers), ONLY_RAGGED_AXES) - 1]

    def row_ids(self, axis: int = 1) -> Array:
        """Return, for each item on `axis`, the list that it is in."""
        return splits_to_ids(self.row_splits(axis), self.tot_size(axis))

    def lengths(self, axis: int = 1) -> Array:
        """Return the length of each list along `axis`."""
        splits = self.row_splits(axis)
        with using_device_of(splits):
            return splits[1:] - splits[:-1]

    def max_size(self, axis: int = 1) -> int:
        """Return the length of the longest list along `axis`, or 0 if there is none."""
        lengths = self.lengths(axis)
        with using_device_of(lengths):
            return int(lengths.max()) if len(lengths) else 0

    def compose(self, inner: RaggedShape) -> RaggedShape:
        """Return the shape in which the innermost items of this one are the rows of `inner`."""
        return RaggedShape([*self.layers, *inner.layers])

    def remove_axis(self, axis: int) -> RaggedShape:
        """Return the shape without the items on `axis`; their children move up."""
        if len(self.layers) == 1:
            raise ValueError("Expected two or more ragged axes, since a shape keeps one, got 1.")
        axis_between(axis, 0, len(self.layers), ONLY_RAGGED_AXES)
        sizes = self.sizes[:axis] + self.sizes[axis + 1 :]
        return self._unchecked(self._layers_without(axis), sizes[-1])

    def to(self, device: str) -> RaggedShape:
        """Return the shape on ``"cpu"`` or ``"cuda"``."""
        return self._unchecked([to_device(layer, device) for layer in self.layers], self.sizes[-1])

    def _layers_without(self, axis: int) -> list[Array]:
        layers = list(self.layers)
        if 0 < axis < len(layers):
            with using_device_of(layers[0]):
                layers[axis] = layers[axis].take(layers[axis - 1])
        del layers[max(axis - 1, 0)]
        return layers

    def _slice(self, start: int, stop: int) -> tuple[RaggedShape, slice]:
        """Return the shape of a run of rows, and the values that they own."""
        layers = []
        for layer in self.layers:
            splits = layer[start : stop + 1]
            start, stop = int(splits[0]), int(splits[-1])
            layers.append(splits - start)
        return self._unchecked(layers, stop - start), slice(start, stop)

    def _below(self, axis: int, runs: Runs) -> tuple[list[Array], Runs]:
        """Return the layers and the values under some items on `axis`. Item -1 is an empty list."""
        layers = []
        for layer in self.layers[axis:]:
            runs = Runs.of_lists(layer, runs.positions())
            layers.append(runs.splits)
        return layers, runs


def checked_splits(splits: Any, name: str, hint: str) -> Array:
    """Return a user's splits as contiguous int64."""
    if not is_array(splits):
        splits = np.asarray(splits)
    if splits.ndim != 1 or not len(splits):
        raise ValueError(
            f"Expected {name} to be 1-D with one entry more than there are rows, got shape "
            f"{splits.shape}. No rows is [0]; several ragged axes take a list of arrays."
        )
    if splits.dtype.kind not in "iu":
        raise TypeError(f"Expected integers in {name}, got {splits.dtype}. Use astype('int64').")
    with using_device_of(splits):
        splits = namespace(splits).ascontiguousarray(splits, dtype=np.int64)
        at = first_true(splits[1:] < splits[:-1])
    if int(splits[0]) != 0:
        raise ValueError(f"Expected {name} to start at 0, got {int(splits[0])}. {hint}")
    if at is not None:
        raise ValueError(
            f"Expected {name} never to decrease, but it falls from {int(splits[at])} to "
            f"{int(splits[at + 1])} at position {at + 1}. {hint}"
        )
    return splits
