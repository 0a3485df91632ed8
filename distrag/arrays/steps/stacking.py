"""Stack and concatenate ragged arrays."""

from __future__ import annotations

import numpy as np

from distrag.arrays.core.array_of_ragged import ArrayOfRagged
from distrag.arrays.core.attrs.keys import require_same_keys
from distrag.arrays.core.chunk import Chunk, assemble
from distrag.arrays.core.validation import first_true
from distrag.arrays.steps.checks import require_same_lists
from distrag.device import Array, namespace, using_device_of
from distrag.kernels.gather import Runs, list_starts, splits_to_ids


def combine(sources: ArrayOfRagged, *, axis: int, new_axis: bool) -> Chunk:
    """Concatenate the sources along `axis`, or with `new_axis` stack them. The axis is 0 or 1.

    Along axis 1, row i of the result is made of row i of every source, and has the attributes of
    the first source. Stacking on axis 0 gives rows without attributes.
    """
    if axis:
        require_same_keys(sources)
    attrs = sources._joined_attrs() if axis == 0 and not new_axis else {}
    joined = sources._joined(attrs)
    return _arranged(sources, joined, axis, new_axis)._with_metadata(joined._metadata)


def merge_map(sources: ArrayOfRagged, *, axis: int) -> Array:
    """Return k2's merge map, which says where each value in the result of `combine` came from.

    Value p of source s has the entry ``p * len(sources) + s``.
    """
    offsets, size = sources._offsets[-1], sources._sizes[-1]
    with using_device_of(offsets):
        positions = namespace(offsets).arange(size) - list_starts(offsets, size)
        codes = positions * len(sources) + splits_to_ids(offsets, size)
    if axis == 0:
        return codes
    shapes = ArrayOfRagged(sources._shapes)
    return _arranged(shapes, shapes._joined({})._like(codes), axis, new_axis=False).values


def combine_rows(*chunks: Chunk, axis: int, new_axis: bool) -> Chunk:
    """Concatenate or stack chunks row by row, along axis 1 or a dense axis."""
    first = chunks[0]
    if axis <= first.ragged_axes:
        return combine(ArrayOfRagged(chunks), axis=axis, new_axis=new_axis)
    for chunk in chunks[1:]:
        require_same_lists(first, chunk, first.ragged_axes)
    xp = namespace(first.values)
    join_values = xp.stack if new_axis else xp.concatenate
    return first._like(join_values([chunk.values for chunk in chunks], axis - first.ragged_axes))


def _arranged(sources: ArrayOfRagged, joined: Chunk, axis: int, new_axis: bool) -> Chunk:
    """Turn `joined`, the rows of all sources one after another, into the result of `combine`."""
    xp, layers = namespace(joined.values), joined.ragged_shape.layers
    if axis == 0:
        return joined._like(joined.values, [sources._offsets[0], *layers]) if new_axis else joined
    counts, count = np.diff(sources._host_offsets[0]), len(sources)
    if (at := first_true(counts != counts[0])) is not None:
        raise ValueError(
            f"Expected the {counts[0]} rows of source 0 in every source, to join them along axis "
            f"1, but source {at} has {counts[at]}."
        )
    rows = int(counts[0])
    with using_device_of(joined.values):
        # Row 0 of every source, then row 1 of every source, and so on.
        by_row = xp.arange(rows)[:, None] + xp.arange(count) * rows
        values, (lists, *inner) = joined._items(0, Runs.single(by_row.ravel()))
        outer = [xp.arange(rows + 1) * count, lists] if new_axis else [lists[::count].copy()]
    return assemble(values, [*outer, *inner], sources[0]._row_attrs if sources._has_values else {})
