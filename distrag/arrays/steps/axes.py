"""Steps that measure, remove, add and swap ragged axes."""

from __future__ import annotations

from distrag.arrays.core.chunk import Chunk, assemble
from distrag.arrays.core.error_labels import row_name
from distrag.arrays.core.validation import first_true
from distrag.device import namespace
from distrag.kernels.gather import Runs


def lengths(chunk: Chunk, *, axis: int) -> Chunk:
    """Replace each list along `axis` by its length. ``[[a, b], []]`` gives ``[2, 0]``."""
    return chunk._like(chunk.ragged_shape.lengths(axis), chunk.ragged_shape.layers[: axis - 1])


def remove_axis(chunk: Chunk, *, axis: int) -> Chunk:
    """Replace the items on `axis` by their children.

    On axis 0 the children become the rows, and each gets the attributes of the row that it was in.
    """
    layers = chunk.ragged_shape._layers_without(axis)
    if axis or not chunk._row_attrs:
        return chunk._like(chunk.values, layers)
    return assemble(chunk.values, layers, chunk._attrs_of(chunk.ragged_shape.row_ids(1)))


def as_one_row(chunk: Chunk) -> Chunk:
    """Add an outer axis: return one row, with no attributes, whose items are the old rows."""
    outer = namespace(chunk.values).asarray([0, len(chunk)])
    return assemble(chunk.values, [outer, *chunk.ragged_shape.layers], {})


def transpose(chunk: Chunk, *, pad: bool, width: int | None = None) -> Chunk:
    """Swap axes 0 and 1, given the longest row's length. The new rows have no attributes.

    Raise a ValueError if the rows differ in length, unless `pad` lets empty lists fill the gaps.
    """
    shape, xp = chunk.ragged_shape, namespace(chunk.values)
    counts, width = shape.lengths(1), shape.max_size(1) if width is None else width
    if not pad and (at := first_true(counts != width)) is not None:
        remedy = "Pass pad=True to add empty lists." if chunk.ragged_axes > 1 else "See to_packed."
        raise ValueError(
            f"Expected rows of equal length to transpose, but {row_name(at)} has "
            f"{int(counts[at])} items and the longest has {width}. {remedy}"
        )
    positions = xp.arange(width)[:, None]
    # Item -1 gives an empty list.
    items = xp.where(positions < counts, shape.row_splits(1)[:-1] + positions, -1)
    values, below = chunk._items(1, Runs.single(items.ravel()))
    return assemble(values, [xp.arange(width + 1) * len(chunk), *below], {})
