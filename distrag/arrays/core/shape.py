"""`RaggedShape`: how the values of a ragged array are divided into rows and lists.

The terms follow k2. Take this array, which has two ragged axes:

    [ [[a, b], [c]],  [],  [[d]] ]

- An *item* is one entry on an axis. Items are numbered over the whole array, not within their
  parent. Axis 0 has 3 items, the *rows*. Axis 1 has 3: ``[a, b]``, ``[c]`` and ``[d]``. Axis 2 has
  4, the values.
- A *list along axis n* is an item on axis n - 1, seen as the sequence of its children. So the lists
  along axis 1 are the rows.
- The *row splits* of an axis say where each list along it starts, and where the last one ends.
  They are ``[0, 2, 2, 3]`` for axis 1, and ``[0, 2, 3, 4]`` for axis 2. Arrow calls them offsets.
- The *row ids* of an axis say which list each item is in: ``[0, 0, 2]`` and ``[0, 0, 1, 2]``.
- A *layer* is the row splits of one axis. ``layers[0]`` belongs to axis 1.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from distrag.arrays.core import validation
from distrag.arrays.core.validation import at_least, axis_between, first_true, integers
from distrag.device import Array, Device, device_of, namespace, to_device, using_device_of
from distrag.kernels.gather import Runs, lengths_to_splits, splits_to_ids

ONLY_RAGGED_AXES = "Only ragged axes have row splits."
_LENGTHS_HINT = "If these are lengths, pass RaggedShape.from_lengths(lengths)."


class RaggedShape:
    """The structure of a ragged array without its values: the row splits of each ragged axis.

    Item ``i`` of axis ``a - 1`` is a list of the items from ``row_splits(a)[i]`` up to
    ``row_splits(a)[i + 1]`` of axis ``a``. Items are numbered over the whole array, not within
    their parent.

    Parameters
    ----------
    row_splits
        One integer array, or a list with one per ragged axis, outermost first. Each starts at 0 and
        never decreases. All are moved to the device of the first.

    Examples
    --------
    The shape of ``[[[a, b], [c]], [], [[d]]]``:

    >>> shape = RaggedShape([[0, 2, 2, 3], [0, 2, 3, 4]])
    >>> shape.sizes, shape.lengths(1).tolist(), shape.row_ids(2).tolist()
    ((3, 3, 4), [2, 0, 1], [0, 0, 1, 2])
    """

    __slots__ = ("layers", "sizes")

    layers: tuple[NDArray[Any], ...]
    """The row splits of axis 1, axis 2 and so on, each a contiguous int64 array."""
    sizes: tuple[int, ...]
    """The number of items on axis 0 (the rows), axis 1 and so on."""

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
        """Return the shape with one ragged axis whose rows have the given lengths."""
        counts = integers(lengths, "lengths")
        with using_device_of(counts):
            if (at := first_true(counts < 0)) is not None:
                raise ValueError(f"Expected lengths of 0 or more, but row {at} has {counts[at]}.")
        return cls(lengths_to_splits(counts))

    @classmethod
    def from_row_ids(cls, row_ids: ArrayLike, *, rows: int | None = None) -> Self:
        """Return the shape with one ragged axis in which item i is in row ``row_ids[i]``.

        The ids must not decrease. Pass the number of `rows` if the last rows may be empty, since no
        id names them.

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
        """Wrap row splits without checking them. No layers give the shape of a dense chunk.

        `innermost_size` is the number of values. Reading it from the last layer would wait for the
        GPU.
        """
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
                (left == to_device(right, self.device)).all()
                for left, right in zip(self.layers, other.layers, strict=True)
            )

    @property
    def device(self) -> Device:
        """Where the row splits are: ``"cpu"`` or ``"cuda"``."""
        return device_of(self.layers[0])

    def tot_size(self, axis: int) -> int:
        """Return the number of items on `axis`, over all rows."""
        return self.sizes[axis_between(axis, 0, len(self.layers), ONLY_RAGGED_AXES)]

    def row_splits(self, axis: int = 1) -> NDArray[Any]:
        """Return where each list along `axis` starts, and where the last one ends."""
        return self.layers[axis_between(axis, 1, len(self.layers), ONLY_RAGGED_AXES) - 1]

    def row_ids(self, axis: int = 1) -> NDArray[Any]:
        """Return, for each item on `axis`, the number of the list that holds it."""
        return splits_to_ids(self.row_splits(axis), self.tot_size(axis))  # type: ignore[no-any-return]

    def lengths(self, axis: int = 1) -> NDArray[Any]:
        """Return the length of each list along `axis`."""
        splits = self.row_splits(axis)
        with using_device_of(splits):
            return splits[1:] - splits[:-1]  # type: ignore[no-any-return]

    def max_size(self, axis: int = 1) -> int:
        """Return the length of the longest list along `axis`, or 0 if there is none."""
        lengths = self.lengths(axis)
        with using_device_of(lengths):
            return int(lengths.max()) if len(lengths) else 0

    def compose(self, inner: RaggedShape) -> RaggedShape:
        """Return a deeper shape, in which the rows of `inner` replace the innermost items."""
        return RaggedShape([*self.layers, *inner.layers])

    def remove_axis(self, axis: int) -> Self:
        """Return the shape with the items on `axis` replaced by their children.

        Removing axis 1 of ``[[[a, b], [c]], [[d]]]`` gives ``[[a, b, c], [d]]``, and removing axis
        0 gives ``[[a, b], [c], [d]]``. Removing the last axis drops its row splits. One ragged axis
        must remain.
        """
        if len(self.layers) == 1:
            raise ValueError("Expected two or more ragged axes, since a shape keeps one, got 1.")
        axis_between(axis, 0, len(self.layers), ONLY_RAGGED_AXES)
        sizes = self.sizes[:axis] + self.sizes[axis + 1 :]
        return self._unchecked(self._layers_without(axis), sizes[-1])

    def to(self, device: str) -> Self:
        """Return the shape on `device`, ``"cpu"`` or ``"cuda"``."""
        return self._unchecked([to_device(layer, device) for layer in self.layers], self.sizes[-1])

    def _layers_without(self, axis: int) -> list[Array]:
        """Return the layers that `remove_axis` leaves, which here may be none."""
        layers = list(self.layers)
        if 0 < axis < len(layers):
            with using_device_of(layers[0]):
                layers[axis] = layers[axis].take(layers[axis - 1])
        del layers[max(axis - 1, 0)]
        return layers

    def _slice(self, start: int, stop: int) -> tuple[RaggedShape, slice]:
        """Return the shape of the rows ``start:stop``, and the slice of the values in them."""
        layers = []
        for layer in self.layers:
            splits = layer[start : stop + 1]
            start, stop = int(splits[0]), int(splits[-1])
            layers.append(splits - start)
        return self._unchecked(layers, stop - start), slice(start, stop)

    def _below(self, axis: int, runs: Runs) -> tuple[list[Array], Runs]:
        """Return what lies inside some items of `axis`. `runs` gives them as ranges of positions.

        The results are the items' row splits, one array for each deeper axis, and the positions of
        their values. Item -1 counts as an empty list.
        """
        layers = []
        for layer in self.layers[axis:]:
            runs = Runs.of_lists(layer, runs.positions())
            layers.append(runs.splits)
        return layers, runs


def checked_splits(splits: Any, name: str, hint: str) -> Array:
    """Return a user's row splits as a contiguous int64 array, on the device where they are.

    They must be 1-D integers that start at 0 and never decrease. Errors call them `name`, and those
    about their order end with `hint`.
    """
    splits = validation.as_array(splits)
    if splits.ndim != 1 or not len(splits):
        raise ValueError(
            f"Expected {name} to be 1-D with one entry more than there are rows, got shape "
            f"{splits.shape}. No rows is [0]; several ragged axes take a list of arrays."
        )
    validation.require_integers(splits, name)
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
