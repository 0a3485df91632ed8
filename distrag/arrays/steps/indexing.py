"""Picking rows, and items within rows, by index and by mask."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from distrag.arrays.core.chunk import Chunk, assemble
from distrag.arrays.core.error_labels import list_name
from distrag.arrays.core.validation import as_int64, first_true, row_positions
from distrag.arrays.steps.checks import on_device_of, require_same_lists
from distrag.device import Array, namespace, to_device
from distrag.kernels.gather import Runs, lengths_to_splits


def take(source: Chunk, index: Chunk, *, allow_fill: bool, fill_value: Any = 0) -> Chunk:
    """Replace each index by that row. A ragged index keeps its own lists and attributes."""
    rows, xp = to_device(index.values, source.device), namespace(source.values)
    lists = Runs.of_lists(source.ragged_shape.layers[0], rows) if source.ragged_axes else None
    if lists is None or lists.lacks_lists:
        rows, lists = row_positions(rows, len(source), allow_fill=allow_fill), None
    shape, attrs = source.ragged_shape, {} if index.ragged_axes else source._attrs_of(rows)
    if allow_fill and not source.ragged_axes:
        values = xp.full((len(rows), *source.shape[1:]), fill_value, source.dtype)
        values[rows >= 0] = Runs.single(rows[rows >= 0]).gather(source.values)
        taken = assemble(values, [], attrs)
    else:
        below, items = shape._below(1, lists) if lists else shape._below(0, Runs.single(rows))
        taken = source._gathered(items, [lists.splits, *below] if lists else below, attrs)
    if not index.ragged_axes:
        return taken
    outer = index.ragged_shape.to(source.device).layers
    return index._like(taken.values, [*outer, *taken.ragged_shape.layers])


def look_up(index: Chunk, table: tuple[Chunk], **options: Any) -> Chunk:
    """Take from a table that all rows of `index` share."""
    index = index._like(as_int64(index.values, "indices"))
    rows = take(table[0].to(index.device), index, **options)
    return index._like(rows.values, rows.ragged_shape.layers)


def filter_rows(chunk: Chunk, mask: Chunk) -> Chunk:
    """Keep the rows that are marked."""
    if len(mask) != len(chunk):
        raise IndexError(f"Expected a mask of {len(chunk)} rows, got one of {len(mask)}.")
    return chunk._take_rows(
        namespace(chunk.values).flatnonzero(to_device(mask.values, chunk.device))
    )


def filter_items(chunk: Chunk, mask: Chunk) -> Chunk:
    """Keep the marked items on the mask's innermost axis. Their parents stay, even if emptied."""
    axis, mask = mask.ragged_axes, mask.to(chunk.device)
    require_same_lists(chunk, mask, axis)
    splits = lengths_to_splits(mask.values).take(chunk.ragged_shape.row_splits(axis))
    return with_items(
        chunk, axis, Runs.single(namespace(splits).flatnonzero(mask.values)), [splits]
    )


def take_within(chunk: Chunk, index: Chunk) -> Chunk:
    """Take, from each list along the index's innermost axis, the positions in its own list."""
    index = index.to(chunk.device)
    axis, shape, xp = index.ragged_axes, index.ragged_shape, namespace(chunk.values)
    require_same_lists(chunk, index, axis - 1)
    lists = shape.row_ids(axis).reshape(-1, *[1] * (index.values.ndim - 1))
    items = _items_at(chunk, axis, lists, as_int64(index.values, "indices"))
    if items.ndim == 1:
        return with_items(chunk, axis, Runs.single(items), shape.layers[-1:])
    if not items.size:
        return chunk._like(
            xp.empty((len(items), *chunk.values.shape[1:]), chunk.dtype), shape.layers
        )
    return chunk._like(xp.take_along_axis(chunk.values, items, 0), shape.layers)


def take_along_axis(chunk: Chunk, index: Chunk, *, axis: int) -> Chunk:
    """Do as NumPy's function does, along the innermost ragged axis or a dense one."""
    index, depth, xp = index.to(chunk.device), chunk.ragged_axes, namespace(chunk.values)
    if axis > depth:
        require_same_lists(chunk, index, depth)
        positions, size = as_int64(index.values, "indices"), chunk.shape[axis] or 0
        if (at := first_true(((positions >= size) | (positions < -size)).ravel())) is not None:
            raise IndexError(  # CuPy would wrap it around
                f"Index {int(positions.ravel()[at])} is out of range for axis {axis}, whose size "
                f"is {size}."
            )
        return chunk._like(xp.take_along_axis(chunk.values, positions, axis - depth))
    if index.ragged_axes == depth:
        return take_within(chunk, index)
    # Equally many positions for each list, so the result is dense along this axis too.
    (lists, count, *channels), outer = index.values.shape, index.ragged_shape.layers
    positions = index.values.reshape(lists * count, *channels)
    taken = take_within(chunk, index._like(positions, [*outer, xp.arange(lists + 1) * count]))
    return chunk._like(taken.values.reshape(lists, count, *chunk.values.shape[1:]), outer)


def slice_each_row(chunk: Chunk, start: Any, stop: Any, *, step: int | None) -> Chunk:
    """Slice along axis 1. The start and the stop may each be a chunk with a value for every row."""
    items = chunk.ragged_shape.sizes[1]

    def checked(bound: Chunk | int | None) -> Any:
        if not isinstance(bound, Chunk):
            return _basic(slice(bound), items).stop
        require_same_lists(chunk, bound, 0)
        return as_int64(to_device(bound.values, chunk.device), "the bounds of a slice")

    index = slice(checked(start), checked(stop), _basic(slice(None, None, step), items).step)
    runs = _sliced(chunk.ragged_shape.row_splits(1), index)
    return with_items(chunk, 1, runs, [runs.splits])


def index_channels(chunk: Chunk, *, index: tuple[Any, ...]) -> Chunk:
    """Index the dense axes. An array among the entries picks along its own axis alone."""
    values = chunk.values
    axes = np.cumsum([entry is not None for entry in index]).tolist()
    for axis, entry in zip(axes, index, strict=True):
        if isinstance(entry, int) and not -values.shape[axis] <= entry < values.shape[axis]:
            raise IndexError(
                f"Index {entry} is out of range for axis {chunk.ragged_axes + axis}, whose size is "
                f"{values.shape[axis]}."
            )
        if isinstance(entry, np.ndarray):
            picked = np.arange(values.shape[axis])[entry]  # CuPy would wrap a bad index around
            values = values.take(on_device_of(chunk, picked), axis)
    return chunk._like(values[:, *(_basic(entry, max(values.shape)) for entry in index)])


def index_lists(chunk: Chunk, *, index: tuple[Any, ...]) -> Chunk:
    """Index the ragged axes, outermost first, with slices, integers and None."""
    xp, axis = namespace(chunk.values), 1
    for entry in index:
        layers, lists = chunk.ragged_shape.layers, chunk.ragged_shape.sizes[axis - 1]
        if entry is None:
            ones = xp.arange(lists + 1)
            chunk = chunk._like(chunk.values, [*layers[: axis - 1], ones, *layers[axis - 1 :]])
        elif not isinstance(entry, slice):
            items = _items_at(chunk, axis, xp.arange(lists), xp.full(lists, entry, np.int64))
            chunk, axis = with_items(chunk, axis, Runs.single(items), []), axis - 1
        elif entry != slice(None):
            runs = _sliced(layers[axis - 1], _basic(entry, chunk.ragged_shape.sizes[axis]))
            chunk = with_items(chunk, axis, runs, [runs.splits])
        axis += 1
    return chunk


def child(chunk: Chunk, *, axis: int, position: int) -> Chunk:
    """Take one item of each list along `axis`. One without it gives an empty list, or nothing."""
    shape, xp = chunk.ragged_shape, namespace(chunk.values)
    splits = shape.row_splits(axis)
    items = (splits[:-1] if position >= 0 else splits[1:]) + position
    exists = (splits[:-1] <= items) & (items < splits[1:])
    if axis < chunk.ragged_axes:
        return with_items(chunk, axis, Runs.single(xp.where(exists, items, -1)), [])
    values = Runs.single(items[exists]).gather(chunk.values)
    if axis == 1:
        return assemble(values, [], chunk._attrs_of(xp.flatnonzero(exists)))
    *outer, parents, _ = shape.layers
    return chunk._like(values, [*outer, lengths_to_splits(exists).take(parents)])


def with_items(chunk: Chunk, axis: int, runs: Runs, layers: Any) -> Chunk:
    """Keep some items on `axis`, with `layers` in the place of that axis's row splits."""
    values, below = chunk._items(axis, runs)
    return chunk._like(values, [*chunk.ragged_shape.layers[: axis - 1], *layers, *below])


def _items_at(chunk: Chunk, axis: int, lists: Array, positions: Array) -> Array:
    """Turn positions within lists, negative or not, into items on `axis`."""
    splits, xp = chunk.ragged_shape.row_splits(axis), namespace(positions)
    starts, stops = splits.take(lists), splits.take(lists + 1)
    is_outside = (positions >= stops - starts) | (positions < starts - stops)
    if (at := first_true(is_outside.ravel())) is not None:
        owner = int(xp.broadcast_to(lists, positions.shape).ravel()[at])
        raise IndexError(
            f"Index {int(positions.ravel()[at])} is out of range for {list_name(axis, owner)}, "
            f"which has {int(splits[owner + 1] - splits[owner])} items on axis {axis}."
        )
    return xp.where(positions < 0, stops, starts) + positions


def _basic(entry: Any, longest: int) -> Any:
    """Return an entry that CuPy takes: all for an array, and a slice with no huge numbers."""
    if not isinstance(entry, slice):
        return slice(None) if isinstance(entry, np.ndarray) else entry
    entry.indices(0)  # raises for what is no valid slice
    parts, most = (entry.start, entry.stop, entry.step), longest + 1
    return slice(*(None if n is None else max(min(operator.index(n), most), -most) for n in parts))


def _sliced(splits: Array, index: slice) -> Runs:
    """Slice every list as Python would. A bound is None, an integer, or one for each list."""
    xp, lengths = namespace(splits), splits[1:] - splits[:-1]
    start, stop, step = index.start, index.stop, index.step or 1
    lowest, highest = (0, lengths) if step > 0 else (-1, lengths - 1)

    def place(bound: Any, default: Array) -> Array:
        if bound is None:
            return default
        if not isinstance(bound, int):
            return xp.minimum(
                xp.maximum(xp.where(bound < 0, lengths + bound, bound), lowest), highest
            )
        return xp.maximum(lengths + bound, lowest) if bound < 0 else xp.minimum(highest, bound)

    first = place(start, lowest if step > 0 else highest)
    end = place(stop, highest if step > 0 else lowest)
    return Runs.of(splits[:-1] + first, xp.maximum(-((first - end) // step), 0), step)
