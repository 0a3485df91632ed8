"""Checking the arguments of the DTW functions, before any work is scheduled."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from dask.base import is_dask_collection
from numpy.typing import ArrayLike, NDArray

from distrag.arrays import Ragged
from distrag.arrays.ragged import CHANNELS_FIRST_HINT
from distrag.device import is_array
from distrag.graph import RaggedCollection, from_ragged
from distrag.kernels.dtw import METRICS

Batch: TypeAlias = Ragged | RaggedCollection | Sequence[ArrayLike] | NDArray[Any]


@dataclass
class Options:
    """The options that all DTW functions take."""

    metric: str
    window: float | None
    root: bool

    def __post_init__(self) -> None:
        if self.metric not in METRICS:
            raise ValueError(f"Expected a metric among {', '.join(METRICS)}, got {self.metric!r}.")
        self.window = _checked_window(self.window)


def work_dtype(x: np.dtype[Any], y: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type in which two sides are compared."""
    return np.dtype(np.float64 if np.float64 in (x, y) else np.float32)


def batches(x: Batch, y: Batch) -> tuple[Any, Any]:
    """Return two comparable `Ragged`, or, if either is lazy, two collections of known sizes."""
    x, y = _as_batch(x), _as_batch(y)
    shapes = [_frame_shape(side) for side in (x, y)]
    if shapes[0] != shapes[1] and not (_has_no_frames(x) or _has_no_frames(y)):
        x_channels, y_channels = (" x ".join(map(str, shape)) for shape in shapes)
        # One side's "length" is the other's channels, or both have the same "length".
        lengths = _mean_length(x), _mean_length(y)
        is_transposed = (lengths[0],) == shapes[1] or (lengths[1],) == shapes[0]
        is_transposed |= lengths[0] == lengths[1] and x.ndim == y.ndim == 3
        raise ValueError(
            f"Expected equally many channels on both sides, got {x_channels} and {y_channels}."
            + (CHANNELS_FIRST_HINT if is_transposed else " A sequence is (time, channel).")
        )
    if isinstance(x, Ragged) and isinstance(y, Ragged):
        return x, y
    x, y = (from_ragged(side) if isinstance(side, Ragged) else side for side in (x, y))
    return x.resolve_sizes(), y.resolve_sizes()


def check_sequence(sequence: object) -> None:
    """Refuse a batch, or something lazy, where one sequence belongs."""
    if isinstance(sequence, Ragged) or is_dask_collection(sequence):
        raise TypeError(
            f"Expected one sequence in memory, got a {type(sequence).__name__}. For batches, lazy "
            "or not, use pairs or cdist."
        )


def check_same_rows(x: Ragged | RaggedCollection, y: Ragged | RaggedCollection) -> None:
    """Refuse batches that cannot be paired row by row."""
    if len(x) != len(y):
        raise ValueError(
            f"Expected equally many rows on both sides, got {len(x)} and {len(y)}. "
            "For every row against every row, use cdist."
        )


def check_k(k: int, corpus_rows: int) -> int:
    """Return `k` if the corpus has that many rows."""
    if not isinstance(k, int | np.integer):
        raise TypeError(f"Expected k to be an integer, got {k!r}.")
    if not 1 <= k <= corpus_rows:
        raise ValueError(
            f"Expected k to be between 1 and the corpus's {corpus_rows} rows, got {k}. "
            "Ask for fewer neighbours, or pass a larger corpus."
        )
    return int(k)


def _checked_window(window: object) -> float | None:
    if window is None:
        return None
    if isinstance(window, int | np.integer) and not isinstance(window, bool):
        if window >= 0:
            return int(window)
    elif isinstance(window, float | np.floating) and 0 <= window <= 1:
        return float(str(window))  # as it is written: float32(0.1) is above 0.1
    raise ValueError(
        "Expected window to be None, an int of 0 or more (cells) or a float from 0 to 1 (a "
        f"fraction of the longer length), got {window!r}."
    )


def _as_batch(batch: Any) -> Ragged | RaggedCollection:
    if is_array(batch) and batch.ndim > 1:
        rows, length, *frame = batch.shape
        batch = Ragged(batch.reshape(rows * length, *frame), np.arange(rows + 1) * length)
    elif isinstance(batch, list | tuple):
        batch = Ragged.from_rows(batch)
    if not isinstance(batch, Ragged | RaggedCollection):
        raise TypeError(
            "Expected a batch of sequences: a Ragged, a RaggedCollection, a list, or an array with "
            f"two or more axes, got {type(batch).__name__}. For two sequences, use distance."
        )
    schema = batch._schema
    if schema.ragged_axes != 1:
        raise ValueError(
            f"Expected one ragged axis, time, got {schema.ragged_axes}. Ragged.from_rows keeps "
            "the channel axis dense."
        )
    if schema.dtype.kind == "c":
        raise TypeError(f"Expected real values, got {schema.dtype}. Take their magnitudes first.")
    if not math.prod(schema.dense_shape):
        raise ValueError(
            f"Expected at least one channel, got frames of shape {schema.dense_shape}."
        )
    return batch


def _frame_shape(batch: Ragged | RaggedCollection) -> tuple[int, ...]:
    return batch._schema.dense_shape or (1,)


def _has_no_frames(batch: Ragged | RaggedCollection) -> bool:
    """Tell whether this is what a list of empty lists gives, which fits any number of channels."""
    return isinstance(batch, Ragged) and batch.values.shape == (0,)


def _mean_length(batch: Ragged | RaggedCollection) -> float:
    if isinstance(batch, Ragged):
        return len(batch.values) / max(len(batch), 1)
    sizes = batch._plan.sizes
    return math.nan if sizes.rows is None else float(sizes.items.sum() / max(sizes.rows.sum(), 1))
