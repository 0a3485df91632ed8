"""Convert between ragged rows and the time-major layout of PyTorch's ``PackedSequence``."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.core.chunk import Chunk, assemble, checked_values
from distrag.arrays.core.validation import integers
from distrag.device import Array, device_of, namespace, to_device, to_host, using_device_of
from distrag.kernels.gather import Runs, lengths_to_splits, list_starts, splits_to_ids


class Packed(NamedTuple):
    """Rows in time-major order, with the four fields of PyTorch's ``PackedSequence``.

    `data` holds item 0 of every row, longest row first, then item 1 of every row that has one, and
    so on. The rows ``[[1], [2, 3]]`` give the data ``[2, 1, 3]`` and the batch sizes ``[2, 1]``.
    """

    data: NDArray[Any]
    """The items of all rows, in time-major order."""
    batch_sizes: NDArray[np.int64]
    """For each time step, the number of rows that reach it. Always on the host."""
    sorted_indices: NDArray[Any]
    """The row numbers, longest row first. Rows of equal length keep their order."""
    unsorted_indices: NDArray[Any]
    """Each row's position in `sorted_indices`."""

    def lengths(self) -> NDArray[np.int64]:
        """Return the length of each row, in the original order of the rows, on the host."""
        ranks = to_host(self.unsorted_indices)
        return _count_above(self.batch_sizes, len(ranks)).take(ranks)


def pack(chunk: Chunk) -> Packed:
    """Return the rows in time-major order. They must have exactly one ragged axis."""
    if chunk.ragged_axes != 1:
        raise ValueError(f"Expected one ragged axis, time, to pack, got {chunk.ragged_axes}.")
    xp, shape = namespace(chunk.values), chunk.ragged_shape
    with using_device_of(chunk.values):
        order = xp.argsort(-shape.lengths(), kind="stable")
        batch_sizes = _count_above(to_host(shape.lengths()), shape.max_size())
        step_splits = to_device(lengths_to_splits(batch_sizes), chunk.device)
        items = _transposed_items(step_splits, shape.row_splits().take(order), len(chunk.values))
        return Packed(items.gather(chunk.values), batch_sizes, order, xp.argsort(order))


def unpack(data: Any, batch_sizes: Any, sorted_indices: Any) -> Chunk:
    """Check the fields of a `Packed`, and return its rows as a `Ragged`.

    If `sorted_indices` is None, the rows come longest first.
    """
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
    ranks = np.argsort(order)
    on_host = lengths_to_splits(_count_above(sizes, len(order))[ranks]), lengths_to_splits(sizes)
    with using_device_of(data):
        splits, step_splits, ranks = (to_device(a, device_of(data)) for a in (*on_host, ranks))
        items = _transposed_items(splits, step_splits, len(data), ranks)
        return assemble(items.gather(data), [splits], {})


def _count_above(sizes: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    """Return how many of `sizes` exceed 0, 1, ..., ``count - 1``.

    That turns row lengths into batch sizes, and batch sizes into lengths in descending order.
    """
    return len(sizes) - np.searchsorted(np.sort(sizes), np.arange(count), side="right")


def _transposed_items(splits: Array, starts: Array, size: int, ranks: Array | None = None) -> Runs:
    """Return the source positions that turn rows into time steps, or time steps into rows.

    `splits` divides the `size` items of the result into lists. Item j of list i comes from
    ``starts[j] + ranks[i]``, where `starts` locates the source's lists. By default,
    ``ranks[i] = i``.
    """
    lists = splits_to_ids(splits, size)
    source_starts = starts.take(namespace(splits).arange(size) - list_starts(splits, size))
    return Runs.single(source_starts + (lists if ranks is None else ranks.take(lists)))
