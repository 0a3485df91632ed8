"""Checking the arguments of the DTW functions, before any work is scheduled."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from dask.base import is_dask_collection
from numpy.typing import ArrayLike, NDArray

from distrag.arrays import Ragged, join
from distrag.arrays.indices import is_integer, real_number
from distrag.arrays.ragged import CHANNELS_FIRST_HINT
from distrag.arrays.schema import named_dtype
from distrag.device import is_array
from distrag.graph import RaggedCollection, from_ragged
from distrag.kernels.dtw import METRICS

Batch: TypeAlias = Ragged | RaggedCollection | Sequence[ArrayLike] | NDArray[Any]


@dataclass
class Options:
    """The options that decide a pair's value."""

    metric: str = "sqeuclidean"
    window: float | None = None
    root: bool = False
    normalize: bool = False

    def __post_init__(self) -> None:
        if self.metric not in METRICS:
            raise ValueError(f"Expected a metric among {', '.join(METRICS)}, got {self.metric!r}.")
        self.window = _checked_window(self.window)
        _require_flags(root=self.root, normalize=self.normalize)


@dataclass(frozen=True)
class Wanted:
    """Which neighbours are asked for."""

    k: int
    exclude_self: bool = False
    exclude_same: str | None = None
    spans: bool = False
    """Whether a query is matched inside a row, and not with all of it."""

    @property
    def candidates(self) -> int:
        """How many are kept until the end, when a query's own row is dropped from them."""
        return int(self.k) + bool(self.exclude_self)

    def check(self, queries: Any, corpus: Any) -> None:
        """Refuse what these batches cannot give."""
        _require_flags(exclude_self=self.exclude_self)
        if not is_integer(self.k):
            raise TypeError(f"Expected k to be an integer, got {self.k!r}.")
        if self.exclude_self and len(queries) != len(corpus):
            raise ValueError(
                f"Expected the queries to be the corpus's {len(corpus)} rows with exclude_self, "
                f"got {len(queries)}. To match rows by a key, use exclude_same."
            )
        if self.k < 1 or self.candidates > len(corpus):
            raise ValueError(
                f"Expected k to be between 1 and the corpus's {len(corpus)} rows"
                f"{', less one' * bool(self.exclude_self)}, got {self.k}. Ask for fewer "
                "neighbours, or pass a larger corpus."
            )
        if (name := self.exclude_same) is not None:
            sides = {"queries": queries, "corpus": corpus}
            for side in (side for side, rows in sides.items() if name not in rows.row_attrs):
                raise KeyError(f"Expected {name!r} among the row_attrs of the {side}.")
            types = [dict(rows._schema.row_attrs)[name] for rows in sides.values()]
            if len({named_dtype(given).kind for given in types}) > 1:
                raise TypeError(
                    f"Expected row_attrs[{name!r}] to be of one kind on both sides, got "
                    f"{' and '.join(types)}."
                )


def work_dtype(x: np.dtype[Any], y: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type in which two sides are compared."""
    return np.dtype(np.float64 if np.float64 in (x, y) else np.float32)


def batches(x: Batch, y: Batch) -> tuple[Any, Any]:
    """Return two comparable `Ragged`, or, if either is lazy, two collections of known sizes."""
    given: tuple[Any, Any] = x, y
    x, y = [as_batch(x)] * 2 if x is y else (as_batch(x), as_batch(y))
    shapes = [_frame_shape(side) for side in (x, y)]
    if shapes[0] != shapes[1] and not (_has_no_frames(x) or _has_no_frames(y)):
        x_channels, y_channels = (" x ".join(map(str, shape)) for shape in shapes)
        # One side's "length" is the other's channels, or both have the same "length".
        lengths = _mean_length(x), _mean_length(y)
        is_transposed = (lengths[0],) == shapes[1] or (lengths[1],) == shapes[0]
        is_transposed |= lengths[0] == lengths[1] and x.ndim == y.ndim == 3
        hint = CHANNELS_FIRST_HINT if is_transposed else " A sequence is (time, channel)."
        if any(is_array(side) and side.ndim == 2 and side.shape[1:] in shapes for side in given):
            hint = " An array of two axes is a batch of one channel. Put one sequence in a list."
        raise ValueError(
            f"Expected equally many channels on both sides, got {x_channels} and {y_channels}."
            + hint
        )
    if isinstance(x, Ragged) and isinstance(y, Ragged):
        return x, y
    # Copied, since a caller may fill the same buffer again before it computes.
    x, y = (from_ragged(join([side])) if isinstance(side, Ragged) else side for side in (x, y))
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


def check_radius(radius: Any) -> float:
    """Return a distance of 0 or more."""
    if not real_number(radius, "radius") >= 0:
        raise ValueError(f"Expected a radius of 0 or more, got {radius!r}.")
    return float(radius)


def _require_flags(**flags: object) -> None:
    for name, flag in flags.items():
        if flag not in (True, False):
            raise TypeError(f"Expected {name} to be True or False, got {flag!r}.")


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


def as_batch(batch: Any) -> Ragged | RaggedCollection:
    """Return a batch as checked rows."""
    if is_array(batch) and batch.ndim > 1:
        rows, length, *frame = batch.shape
        batch = Ragged(batch.reshape(rows * length, *frame), np.arange(rows + 1) * length)
    elif isinstance(batch, list | tuple) and not any(map(np.isscalar, batch[:1])):
        batch = Ragged.from_rows(batch)
    if not isinstance(batch, Ragged | RaggedCollection):
        raise TypeError(
            "Expected a batch of sequences: a Ragged, a RaggedCollection, a list, or an array with "
            f"two or more axes, got {type(batch).__name__}. Put one sequence in a list, or, for "
            "two sequences' value, use distance."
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
