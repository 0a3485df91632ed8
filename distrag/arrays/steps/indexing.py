"""Steps that pick rows, or items within rows, by index, slice or mask."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from distrag.arrays.core.chunk import Chunk, assemble
from distrag.arrays.core.error_labels import list_name
from distrag.arrays.core.validation import as_int64, first_true, row_positions
from distrag.arrays.steps.checks import on_device_of, require_same_lists
from distrag.device import Array, namespace, to_device
from distrag.kernels.gather import Runs, compress, lengths_to_splits


def take(source: Chunk, index: Chunk, *, allow_fill: bool, fill_value: Any = 0) -> Chunk:
    """Return the rows of `source` at the positions in `index`.

    A dense index gives rows with their attributes in `source`. A ragged index keeps its own
    structure and attributes, and each of its values is replaced by a row. With `allow_fill`, -1
    gives an empty row, or a dense row of `fill_value`; without it, negative indices count from the
    end.
    """
    rows, xp = to_device(index.values, source.device), namespace(source.values)
    # Usually all indices are rows that exist, and one kernel both checks that and finds the rows.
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
    """Replace each value of `index` by that row of a table, keeping the attributes of `index`.

    The table is wrapped in a tuple, since a bare chunk operand would be paired with `index` row by
    row. The options are those of `take`.
    """
    index = index._like(as_int64(index.values, "indices"))
    rows = take(table[0].to(index.device), index, **options)
    return index._like(rows.values, rows.ragged_shape.layers)


def filter_rows(chunk: Chunk, mask: Chunk) -> Chunk:
    """Keep the rows for which the dense, boolean `mask` is true."""
    if len(mask) != len(chunk):
        raise IndexError(f"Expected a mask of {len(chunk)} rows, got one of {len(mask)}.")
    is_kept = to_device(mask.values, chunk.device)
    return chunk._take_rows(namespace(is_kept).flatnonzero(is_kept))


def filter_items(chunk: Chunk, mask: Chunk) -> Chunk:
    """Keep the items for which the ragged `mask` is true, on the mask's innermost axis.

    Their lists stay, even if they become empty.
    """
    axis, mask = mask.ragged_axes, mask.to(chunk.device)
    require_same_lists(chunk, mask, axis)
    *outer, splits = chunk.ragged_shape.layers[:axis]
    if axis == chunk.ragged_axes:
        values, splits = compress(chunk.values, mask.values, splits)
        return chunk._like(values, [*outer, splits])
    kept, splits = compress(namespace(splits).arange(len(mask.values)), mask.values, splits)
    return _with_items(chunk, axis, Runs.single(kept), [splits])


def take_within(chunk: Chunk, index: Chunk) -> Chunk:
    """Index each list by the matching list of the ragged `index`, along its innermost axis.

    ``[[a, b, c], [d]]`` and the index ``[[2, 0], [-1]]`` give ``[[c, a], [d]]``.
    """
    index = index.to(chunk.device)
    axis, shape, xp = index.ragged_axes, index.ragged_shape, namespace(chunk.values)
    require_same_lists(chunk, index, axis - 1)
    lists = shape.row_ids(axis).reshape(-1, *[1] * (index.values.ndim - 1))
    items = _items_at(chunk, axis, lists, as_int64(index.values, "indices"))
    if items.ndim == 1:  # whole items; otherwise each channel has its own positions
        return _with_items(chunk, axis, Runs.single(items), shape.layers[-1:])
    if not items.size:
        empty = xp.empty((len(items), *chunk.values.shape[1:]), chunk.dtype)
        return chunk._like(empty, shape.layers)
    return chunk._like(xp.take_along_axis(chunk.values, items, 0), shape.layers)


def take_along_axis(chunk: Chunk, index: Chunk, *, axis: int) -> Chunk:
    """Apply `numpy.take_along_axis` along the innermost ragged axis, or along a dense axis."""
    index, depth, xp = index.to(chunk.device), chunk.ragged_axes, namespace(chunk.values)
    if axis > depth:
        require_same_lists(chunk, index, depth)
        positions, size = as_int64(index.values, "indices"), chunk.shape[axis] or 0
        if (at := first_true(((positions >= size) | (positions < -size)).ravel())) is not None:
            # CuPy would silently wrap the index around.
            raise _out_of_range(int(positions.ravel()[at]), axis, size)
        return chunk._like(xp.take_along_axis(chunk.values, positions, axis - depth))
    if index.ragged_axes == depth:
        return take_within(chunk, index)
    # The index is dense along this axis. Make it ragged, and make the result dense again.
    (lists, count, *channels), outer = index.values.shape, index.ragged_shape.layers
    positions = index.values.reshape(lists * count, *channels)
    taken = take_within(chunk, index._like(positions, [*outer, xp.arange(lists + 1) * count]))
    return chunk._like(taken.values.reshape(lists, count, *chunk.values.shape[1:]), outer)


def slice_each_row(chunk: Chunk, start: Any, stop: Any, *, step: int | None) -> Chunk:
    """Return ``chunk[:, start:stop:step]``. Each bound may be a chunk with an integer per row."""
    items = chunk.ragged_shape.sizes[1]

    def checked(bound: Chunk | int | None) -> Any:
        if not isinstance(bound, Chunk):
            return _basic_index(slice(bound), items).stop
        require_same_lists(chunk, bound, 0)
        return as_int64(to_device(bound.values, chunk.device), "the bounds of a slice")

    index = slice(checked(start), checked(stop), _basic_index(slice(None, None, step), items).step)
    runs = _slice_lists(chunk.ragged_shape.row_splits(1), index)
    return _with_items(chunk, 1, runs, [runs.splits])


def index_channels(chunk: Chunk, *, index: tuple[Any, ...]) -> Chunk:
    """Index the dense axes with integers, slices, None and 1-D arrays.

    Each array picks along its own axis. Unlike in NumPy, several are not broadcast together.
    """
    values = chunk.values
    axes = np.cumsum([entry is not None for entry in index]).tolist()  # None uses up no axis
    for axis, entry in zip(axes, index, strict=True):
        if isinstance(entry, int) and not -values.shape[axis] <= entry < values.shape[axis]:
            raise _out_of_range(entry, chunk.ragged_axes + axis, values.shape[axis])
        if isinstance(entry, np.ndarray):
            picked = np.arange(values.shape[axis])[entry]  # CuPy would wrap a bad index around
            values = values.take(on_device_of(chunk, picked), axis)
    return chunk._like(values[:, *(_basic_index(entry, max(values.shape)) for entry in index)])


def index_lists(chunk: Chunk, *, index: tuple[Any, ...]) -> Chunk:
    """Index the ragged axes, outermost first, with slices, integers and None.

    A slice or an integer applies to every list along its axis. None adds an axis of one-item lists.
    """
    xp, axis = namespace(chunk.values), 1
    for entry in index:
        layers, lists = chunk.ragged_shape.layers, chunk.ragged_shape.sizes[axis - 1]
        if entry is None:
            ones = xp.arange(lists + 1)
            chunk = chunk._like(chunk.values, [*layers[: axis - 1], ones, *layers[axis - 1 :]])
        elif not isinstance(entry, slice):
            items = _items_at(chunk, axis, xp.arange(lists), xp.full(lists, entry, np.int64))
            chunk, axis = _with_items(chunk, axis, Runs.single(items), []), axis - 1
        elif entry != slice(None):
            runs = _slice_lists(
                layers[axis - 1], _basic_index(entry, chunk.ragged_shape.sizes[axis])
            )
            chunk = _with_items(chunk, axis, runs, [runs.splits])
        axis += 1
    return chunk


def child(chunk: Chunk, *, axis: int, position: int) -> Chunk:
    """Replace each list along `axis` by its item at `position`, which may be negative.

    A list that is too short gives an empty list. On the innermost ragged axis, it is dropped
    instead.
    """
    shape, xp = chunk.ragged_shape, namespace(chunk.values)
    splits = shape.row_splits(axis)
    items = (splits[:-1] if position >= 0 else splits[1:]) + position
    exists = (splits[:-1] <= items) & (items < splits[1:])
    if axis < chunk.ragged_axes:
        return _with_items(chunk, axis, Runs.single(xp.where(exists, items, -1)), [])
    values = Runs.single(items[exists]).gather(chunk.values)
    if axis == 1:
        return assemble(values, [], chunk._attrs_of(xp.flatnonzero(exists)))
    *outer, parents, _ = shape.layers
    return chunk._like(values, [*outer, lengths_to_splits(exists).take(parents)])


def _with_items(chunk: Chunk, axis: int, runs: Runs, layers: Any) -> Chunk:
    """Keep the items `runs` of `axis`, with all that is inside them.

    `layers` replaces the row splits of that axis: it has their new value, or is empty to remove the
    axis.
    """
    values, below = chunk._items(axis, runs)
    return chunk._like(values, [*chunk.ragged_shape.layers[: axis - 1], *layers, *below])


def _items_at(chunk: Chunk, axis: int, lists: Array, positions: Array) -> Array:
    """Return the number on `axis` of the item at each position in each of `lists`.

    Negative positions count from the end. Raise an IndexError for a position outside its list.
    """
    splits, xp = chunk.ragged_shape.row_splits(axis), namespace(positions)
    starts, stops = splits.take(lists), splits.take(lists + 1)
    is_outside = (positions >= stops - starts) | (positions < starts - stops)
    if (at := first_true(is_outside.ravel())) is not None:
        number = int(xp.broadcast_to(lists, positions.shape).ravel()[at])
        raise IndexError(
            f"Index {int(positions.ravel()[at])} is out of range for {list_name(axis, number)}, "
            f"which has {int(splits[number + 1] - splits[number])} items on axis {axis}."
        )
    return xp.where(positions < 0, stops, starts) + positions


def _out_of_range(index: int, axis: int, size: int) -> IndexError:
    return IndexError(f"Index {index} is out of range for axis {axis}, whose size is {size}.")


def _basic_index(entry: Any, longest: int) -> Any:
    """Return an entry of an index in a form that is safe for CuPy's basic indexing.

    An array, which the caller has already applied, becomes ``:``. The numbers in a slice are
    clipped to just beyond `longest`, so that they cannot overflow.
    """
    if not isinstance(entry, slice):
        return slice(None) if isinstance(entry, np.ndarray) else entry
    entry.indices(0)  # raises if the slice is invalid
    parts, cap = (entry.start, entry.stop, entry.step), longest + 1
    return slice(*(None if n is None else max(min(operator.index(n), cap), -cap) for n in parts))


def _slice_lists(splits: Array, index: slice) -> Runs:
    """Return the items that Python's slicing would pick from each list.

    The start and the stop are each None, an integer, or an array with an integer per list.
    """
    xp, lengths = namespace(splits), splits[1:] - splits[:-1]
    start, stop, step = index.start, index.stop, index.step or 1
    lowest, highest = (0, lengths) if step > 0 else (-1, lengths - 1)

    def resolve(bound: Any, default: Array) -> Array:
        if bound is None:
            return default
        if not isinstance(bound, int):
            from_start = xp.where(bound < 0, lengths + bound, bound)
            return xp.minimum(xp.maximum(from_start, lowest), highest)
        return xp.maximum(lengths + bound, lowest) if bound < 0 else xp.minimum(highest, bound)

    first = resolve(start, lowest if step > 0 else highest)
    end = resolve(stop, highest if step > 0 else lowest)
    return Runs.of(splits[:-1] + first, xp.maximum(-((first - end) // step), 0), step)
