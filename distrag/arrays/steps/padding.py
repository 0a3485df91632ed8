"""Between a ragged axis and a padded, dense one."""

from __future__ import annotations

from typing import Any

import numpy as np

from distrag.arrays.chunk import Chunk
from distrag.arrays.indices import first_true
from distrag.arrays.naming import list_name, row_name
from distrag.device import namespace, to_device
from distrag.kernels.gather import Runs

SIDES = ("right", "left")


def to_padded(
    chunk: Chunk, *, length: int, fill_value: Any, mode: str, side: str, truncate: bool
) -> Chunk:
    """Pad each list along the innermost ragged axis."""
    xp, axis, channels = namespace(chunk.values), chunk.ragged_axes, chunk.values.shape[1:]
    *outer, splits = chunk.ragged_shape.layers
    counts = chunk.ragged_shape.lengths(axis)
    if not truncate and (at := first_true(counts > length)) is not None:
        raise ValueError(
            f"Expected at most length={length} items, but {list_name(axis, at)} has "
            f"{int(counts[at])}. Pass truncate=True to keep only the first ones."
        )
    shape, counts = (len(counts), length, *channels), xp.minimum(counts, length)[:, None]
    if not len(chunk.values):
        return chunk._like(xp.full(shape, fill_value, chunk.dtype), outer)
    places = xp.arange(length) - (length - counts) * (side == "left")
    nearest = xp.minimum(xp.maximum(places, 0), counts - 1)
    items = xp.maximum(splits[:-1, None] + nearest, 0)
    values = Runs.single(items.ravel()).gather(chunk.values).reshape(shape)
    is_filled = places != nearest if mode == "constant" else xp.zeros(places.shape, bool)
    is_filled = (is_filled | (counts == 0)).reshape(*places.shape, *[1] * len(channels))
    xp.copyto(values, xp.full((), fill_value, chunk.dtype), where=is_filled)
    return chunk._like(values, outer)


def from_padded(padded: Chunk, lengths: Chunk, *, side: str) -> Chunk:
    """Keep so many of each row's entries along axis 1."""
    if padded.ragged_axes or padded.ndim < 2 or lengths.shape != (len(padded),):
        raise ValueError(
            "Expected a padded array of the shape (rows, length, ...) and one length for each row, "
            f"got the shapes {padded.shape} and {lengths.shape}."
        )
    if len(lengths) and lengths.dtype.kind not in "iu":
        raise TypeError(f"Expected integers in lengths, got {lengths.dtype}.")
    rows, length, *channels = padded.values.shape
    counts = to_device(lengths.values, padded.device).astype(np.int64, copy=False)
    if (at := first_true((counts < 0) | (counts > length))) is not None:
        raise ValueError(
            f"Expected lengths from 0 to the padded {length}, but {row_name(at)} has "
            f"{int(counts[at])}."
        )
    starts = namespace(counts).arange(rows) * length + (length - counts) * (side == "left")
    runs = Runs.of(starts, counts)
    return padded._like(runs.gather(padded.values.reshape(rows * length, *channels)), [runs.splits])
