"""Time-major packed sequences, laid out as PyTorch's ``PackedSequence``."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.core.chunk import Chunk, assemble, checked_values
from distrag.arrays.core.validation import integers
from distrag.device import Array, device_of, namespace, to_device, to_host, using_device_of
from distrag.kernels.gather import Runs, lengths_to_splits, list_starts, splits_to_ids


class Packed(NamedTuple):
    """Step 0 of every row, longest row first, then step 1 of every row that has one, and so on."""

    data: Array
    batch_sizes: NDArray[np.int64]
    """The number of rows that have each step. It is on the host."""
    sorted_indices: Array
    """The rows, longest first. Equal lengths keep their order."""
    unsorted_indices: Array
    """Each row's place in `sorted_indices`."""

    def lengths(self) -> NDArray[np.int64]:
        """Return each row's length, in the rows' own order."""
        places = to_host(self.unsorted_indices)
        return _count_above(self.batch_sizes, len(places)).take(places)


def pack(chunk: Chunk) -> Packed:
    """Pack rows with one ragged axis."""
    if chunk.ragged_axes != 1:
        raise ValueError(f"Expected one ragged axis, time, to pack, got {chunk.ragged_axes}.")
    xp, shape = namespace(chunk.values), chunk.ragged_shape
    with using_device_of(chunk.values):
        order = xp.argsort(-shape.lengths(), kind="stable")
        batch_sizes = _count_above(to_host(shape.lengths()), shape.max_size())
        steps = to_device(lengths_to_splits(batch_sizes), chunk.device)
        items = _crossing(steps, shape.row_splits().take(order), len(chunk.values))
        return Packed(items.gather(chunk.values), batch_sizes, order, xp.argsort(order))


def unpack(data: Any, batch_sizes: Any, sorted_indices: Any) -> Chunk:
    """Invert `pack`. Without `sorted_indices`, the rows come longest first."""
    data, sizes = checked_values(data), to_host(integers(batch_sizes, "batch_sizes"))
    if (np.diff(sizes, append=0) > 0).any() or sizes.sum() != len(data):
        raise ValueError(
            f"Expected batch_sizes that never rise and that sum to the {len(data)} items of data, "
            f"got {sizes}, whose sum is {sizes.sum()}."
        )
    rows = int(sizes[0]) if len(sizes) else 0
    order = np.arange(rows) if sorted_indices is None else sorted_indices
    order = to_host(integers(order, "sorted_indices"))
    if len(order) < rows or not np.array_equal(np.sort(order), np.arange(len(order))):
        raise ValueError(f"Expected sorted_indices to order {rows} or more rows, got {order}.")
    places = np.argsort(order)
    with using_device_of(data):
        splits, steps, places = (
            to_device(array, device_of(data))
            for array in (
                lengths_to_splits(_count_above(sizes, len(order))[places]),
                lengths_to_splits(sizes),
                places,
            )
        )
        return assemble(_crossing(splits, steps, len(data), places).gather(data), [splits], {})


def _count_above(sizes: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    """Count the sizes above 0, 1, ...: that turns lengths into batch sizes, and back."""
    return len(sizes) - np.searchsorted(np.sort(sizes), np.arange(count), side="right")


def _crossing(splits: Array, starts: Array, size: int, places: Array | None = None) -> Runs:
    """Make item j of list i the one at ``starts[j] + places[i]``; by default, ``places[i] = i``."""
    lists = splits_to_ids(splits, size)
    across = starts.take(namespace(splits).arange(size) - list_starts(splits, size))
    return Runs.single(across + (lists if places is None else places.take(lists)))
