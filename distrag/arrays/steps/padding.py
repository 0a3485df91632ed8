"""Steps that convert between a ragged axis and a padded, dense one."""

from __future__ import annotations

from typing import Any

import numpy as np

from distrag.arrays.core.chunk import Chunk
from distrag.arrays.core.error_labels import list_name, row_name
from distrag.arrays.core.validation import first_true, require_integers
from distrag.device import Array, namespace, to_device
from distrag.kernels.gather import Runs

SIDES = ("right", "left")


def to_padded(
    chunk: Chunk, *, length: int, fill_value: Any, mode: str, side: str, truncate: bool
) -> Chunk:
    """Make the innermost ragged axis a dense one of size `length`, with padding on `side`.

    The mode ``"constant"`` pads with `fill_value`. ``"edge"`` repeats the nearest item, and uses
    `fill_value` only for empty lists. A longer list raises a ValueError, unless `truncate` is true.
    """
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
    # For each cell of the result: its position in the list, and the nearest position that exists.
    positions = xp.arange(length) - (length - counts if side == "left" else xp.zeros_like(counts))
    nearest = xp.minimum(xp.maximum(positions, 0), counts - 1)
    items = xp.maximum(splits[:-1, None] + nearest, 0)
    values = Runs.single(items.ravel()).gather(chunk.values).reshape(shape)
    is_filled = positions != nearest if mode == "constant" else xp.zeros(positions.shape, bool)
    is_filled = (is_filled | (counts == 0)).reshape(*positions.shape, *[1] * len(channels))
    xp.copyto(values, xp.full((), fill_value, chunk.dtype), where=is_filled)
    return chunk._like(values, outer)


def from_padded(
    padded: Chunk, lengths: Chunk | None = None, *, side: str, channels_first: bool | None
) -> Chunk:
    """Drop the padding on `side` from dense rows of the shape (rows, length, ...).

    Row i keeps ``lengths[i]`` frames. Without `lengths`, the padding is the frames at that end that
    are NaN in every channel. With `channels_first`, time is the last axis of the input. Raise a
    ValueError if neither is given and the shape suggests that time may be last; see `is_wide`.
    """
    if padded.ragged_axes or padded.ndim < 2:
        raise ValueError(
            f"Expected a padded array of the shape (rows, length, ...), got {padded.shape}."
        )
    if channels_first is None and lengths is None and is_wide(padded.shape):
        raise ValueError(
            f"Cannot tell which axis is time in rows of the shape {padded.shape[1:]}, which would "
            "have fewer frames than channels. Pass channels_first=True for (channel, time), as in "
            "aeon, or channels_first=False for (time, channel)."
        )
    xp = namespace(padded.values)
    values = xp.moveaxis(padded.values, -1, 1) if channels_first else padded.values
    rows, length, *channels = values.shape
    if lengths is None:
        is_padding = nan_frames(values if side == "left" else values[:, ::-1])
        # Append a frame that is not padding, so that argmin finds one in every row.
        is_padding = xp.concatenate([is_padding, xp.zeros((rows, 1), bool)], axis=1)
        counts = length - is_padding.argmin(axis=1)
    else:
        counts = _checked_lengths(lengths, rows, length, padded.device)
    starts = xp.arange(rows) * length
    runs = Runs.of(starts + length - counts if side == "left" else starts, counts)
    return padded._like(runs.gather(values.reshape(rows * length, *channels)), [runs.splits])


def is_wide(shape: tuple[Any, ...]) -> bool:
    """Return whether `shape`, read as (rows, time, channel), has fewer frames than channels."""
    return len(shape) == 3 and bool(0 < shape[1] < shape[2])


def nan_frames(values: Array) -> Array:
    """Return a (rows, length) mask of the frames that are NaN in every channel."""
    is_nan = namespace(values).isnan(values)
    return is_nan.all(axis=tuple(range(2, values.ndim))) if values.ndim > 2 else is_nan


def _checked_lengths(lengths: Chunk, rows: int, length: int, device: str) -> Array:
    """Return `lengths` as int64 on `device`. There must be one per row, from 0 to `length`."""
    if lengths.shape != (rows,):
        raise ValueError(
            f"Expected one length for each row of the padded {rows}, got the shape {lengths.shape}."
        )
    require_integers(lengths.values, "lengths")
    counts = to_device(lengths.values, device).astype(np.int64, copy=False)
    if (at := first_true((counts < 0) | (counts > length))) is not None:
        raise ValueError(
            f"Expected lengths from 0 to the padded {length}, but {row_name(at)} has "
            f"{int(counts[at])}."
        )
    return counts
