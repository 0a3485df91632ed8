"""Convert the kinds of input that the measures accept to `Ragged` or `RaggedCollection`."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any, TypeAlias

import dask.array as da
import numpy as np
from dask.base import is_dask_collection
from dask.delayed import Delayed
from numpy.typing import ArrayLike

from distrag.arrays import Chunk, Ragged, Schema, assemble
from distrag.arrays.core.attrs.channel_names import require_same_channel_order
from distrag.arrays.core.attrs.pandas_input import require_no_table
from distrag.arrays.core.attrs.timing import AUDIO_RATE
from distrag.arrays.core.attrs.vocabulary import has_marks
from distrag.arrays.core.chunk import checked_values
from distrag.arrays.core.validation import is_scipy_sparse
from distrag.arrays.methods.backend import is_sparse, refuse_table
from distrag.arrays.ragged import CHANNELS_FIRST_HINT
from distrag.arrays.steps.padding import is_wide, nan_frames
from distrag.device import device_of, is_array, to_device, using_device_of
from distrag.graph import DenseCollection, RaggedCollection
from distrag.kernels.integers import holds_exactly
from distrag.pairwise.measure import Measure

InMemory: TypeAlias = Ragged | Sequence[ArrayLike] | ArrayLike
Lazy: TypeAlias = RaggedCollection | DenseCollection | da.Array
Batch: TypeAlias = InMemory | Lazy

_Rows: TypeAlias = Ragged | RaggedCollection

_FOR_ONE_SEQUENCE = "Put one sequence in a list. To compare two sequences, use distance."
# The advice when NumPy cannot convert a library's container.
_ADVICE_BY_LIBRARY = {
    "awkward": "Convert it with distrag.from_awkward.",
    "torch": "Convert it with distrag.torch.from_torch, after float() if it is bfloat16.",
}


def as_rows(x: Batch, y: Batch) -> tuple[Any, Any]:
    """Return two batches as ragged rows, checked to have the same channels.

    It leaves each side lazy or in memory as it was, and changes no dtype.
    """
    given = [x] if x is y else [x, y]
    plain = list(map(rows_or_array, given))
    _require_known_time_axis(plain, has_list=any(isinstance(b, list | tuple) for b in given))
    return _comparable(plain)


def misfit(measure: Measure, rows: Schema) -> TypeError:
    """Return the error for a measure that does not fit some rows. It names those that do."""
    names, advice = [], ""
    if rows.is_sparse or (not rows.ragged_axes and len(rows.dense_shape) == 1):
        names += ["euclidean", "sqeuclidean", "cosine"]
    elif rows.ragged_axes == 1 and not rows.dense_shape:
        advice = " To compare rows of one length as vectors, pass their to_padded()."
    if not rows.is_sparse:
        names += ["dtw", "soft-dtw", "msm", "twe"]
        if rows.dtype.kind in "biu" and len(rows.shape(None)) == 2:
            names.append("levenshtein")
    expected = "Expected a batch of sequences. " if rows.is_sparse else ""
    return TypeError(
        f"{expected}The metric {measure._name!r} does not fit rows of {rows.describe_row()}. "
        f"Those that do are {', '.join(map(repr, names))}.{advice}"
    )


def refuse_sparse(measure: Measure, *batches: Any) -> None:
    """Raise `misfit` if a batch is a sparse matrix: distrag's, SciPy's or CuPy's."""
    for batch in batches:
        if is_sparse(batch) or is_scipy_sparse(batch):
            raise misfit(measure, Schema(batch.dtype, 1, (), columns=batch.shape[-1]))


def refuse_tokens(measure: Measure, *sides: _Rows) -> None:
    """Raise a TypeError if a side has the ids of `tokenize`, which the measure would subtract."""
    if any(side.dtype.kind in "iu" and has_marks(side.metadata) for side in sides):
        raise TypeError(
            f"Expected measured values for the metric {measure._name!r}, got ids from tokenize, "
            "whose differences mean nothing. Compare them with metric='levenshtein'."
        )


def single_rows(a: ArrayLike, b: ArrayLike) -> tuple[Ragged, Ragged]:
    """Return each of two sequences as a batch of one row."""
    for sequence in (a, b):
        if isinstance(sequence, Ragged) or is_dask_collection(sequence):
            raise TypeError(
                f"Expected one sequence in memory, got a {type(sequence).__name__}. For batches, "
                "lazy or not, use pairs or cdist."
            )
    plain = [_joined([a]), _joined([b])]
    if all(_is_wide(side) and side.shape[1] == 1 for side in plain):
        raise ValueError(
            f"Cannot tell which axis is time in sequences of the shapes {plain[0].shape[1:]} and "
            f"{plain[1].shape[1:]}. If they are (channel, time), as in aeon, transpose them. If "
            "each is one frame, call pairs on Ragged.from_padded([a], channels_first=False)."
        )
    return narrowed(*_comparable(plain))


def _comparable(sides: Sequence[Any]) -> tuple[_Rows, _Rows]:
    """Strip the padding from one or two sides, and check them. One side is returned twice."""
    rows = list(map(_without_padding, sides))
    _require_no_batch_axis(rows[0], rows[-1])
    _require_same_channels(rows[0], rows[-1], sides)
    require_same_channel_order(rows[0].metadata, rows[-1].metadata)
    _require_same_audio_rate(rows[0], rows[-1])
    return rows[0], rows[-1]


def rows_or_array(batch: Any, advice: str = _FOR_ONE_SEQUENCE) -> Any:
    """Return a batch as ragged rows or, if it is rectangular, as an array, lazy or not."""
    if isinstance(batch, Ragged | RaggedCollection):
        return batch
    refuse_table(batch)
    if isinstance(batch, Delayed):
        raise _not_a_batch(Delayed, "For one row of a collection, use x[i : i + 1].")
    if hasattr(batch, "vocabulary"):
        raise TypeError("Expected tokens, got both results of tokenize. Pass its first alone.")
    require_no_table(batch)
    kind = type(batch)
    if hasattr(batch, "__array__") and not (is_array(batch) or is_dask_collection(batch)):
        batch = _as_numpy(batch)
    if is_array(batch) and batch.dtype == object:
        batch = batch.tolist()
    if _starts_with_text(batch):
        raise TypeError("Expected rows of numbers, got text. Make ids of it with distrag.tokenize.")
    if isinstance(batch, list | tuple) and not any(map(np.isscalar, batch[:1])):
        return _joined(batch)
    if is_array(batch) and batch.ndim > 1:
        return checked_values(batch)
    if isinstance(batch, DenseCollection | da.Array) and batch.ndim > 1:
        return batch
    if isinstance(batch, str | os.PathLike):
        raise _not_a_batch(kind, "Open it first, with from_zarr or a reader.")
    raise _not_a_batch(kind, advice)


def _starts_with_text(batch: Any) -> bool:
    if isinstance(batch, dict):
        return isinstance(next(iter(batch.values()), None), str)
    if isinstance(batch, np.ndarray):
        return batch.dtype.kind in "SUT"
    return isinstance(batch, list | tuple) and any(
        isinstance(row, str) or _starts_with_text(row) for row in batch[:1]
    )


def _as_numpy(batch: Any) -> Any:
    """Convert another library's container, or raise a `TypeError` that says how to."""
    library = type(batch).__module__.partition(".")[0]
    refusal = _not_a_batch(type(batch), _ADVICE_BY_LIBRARY.get(library, "Convert it to one."))
    try:
        return np.asarray(batch)
    except (TypeError, ValueError, RuntimeError) as error:
        raise refusal from error


def _not_a_batch(kind: type, advice: str) -> TypeError:
    return TypeError(
        "Expected a batch of rows: a Ragged, a collection, a list, or an array of one "
        f"dtype with two or more axes, got {kind.__name__}. {advice}"
    )


def _joined(sequences: Sequence[Any]) -> Any:
    """Join sequences: into an array if they have one length, and otherwise into a `Ragged`."""
    rows = Ragged.from_rows(sequences)
    if not len(rows.values) or len(set(map(len, sequences))) > 1:
        return rows
    return rows.values.reshape(len(rows), -1, *rows.values.shape[1:])


def _is_wide(batch: Any) -> bool:
    """Tell whether a batch is an array of three axes that has fewer frames than channels."""
    return not isinstance(batch, Ragged | RaggedCollection) and is_wide(batch.shape)


def _require_known_time_axis(sides: Sequence[Any], *, has_list: bool) -> None:
    """Raise if every side could as well be (rows, channels, time) as (rows, time, channels)."""
    if not all(map(_is_wide, sides)):
        return
    if has_list and len({side.shape[1] for side in sides}) > 1:
        return  # the sequences' first axes differ, so those cannot be channels
    raise ValueError(
        f"Cannot tell which axis is time in a batch of the shape {sides[0].shape}, which would "
        "have fewer frames than channels. Pass Ragged.from_padded(X, channels_first=True) if X is "
        "(rows, channel, time), as in aeon, or channels_first=False if it is (rows, time, "
        "channel), as from a speech model. For a lazy X, use RaggedCollection.from_padded."
    )


def _without_padding(batch: Any) -> _Rows:
    """Return a batch as checked ragged rows. In an array, trailing NaN frames are padding."""
    if isinstance(batch, DenseCollection | da.Array):
        batch = RaggedCollection.from_padded(batch, channels_first=False)
    elif is_array(batch) and _ends_in_nan(batch):
        batch = Ragged.from_padded(batch, channels_first=False)
    elif is_array(batch):  # with no padding, the array need not be copied
        rows, length, *frame = batch.shape
        with using_device_of(batch):
            splits = to_device(np.arange(rows + 1) * length, device_of(batch))
            batch = assemble(batch.reshape(rows * length, *frame), [splits], {})
    _require_sequences(batch)
    return batch  # type: ignore[no-any-return]


def _ends_in_nan(array: Any) -> bool:
    """Tell whether any row's last frame is NaN in every channel."""
    with using_device_of(array):
        return array.dtype.kind == "f" and bool(nan_frames(array[:, -1:]).any())


def _require_sequences(batch: _Rows) -> None:
    """Raise unless each row is a sequence of real frames with at least one channel."""
    schema = batch._schema
    if schema.ragged_axes != 1:
        raise ValueError(
            f"Expected one ragged axis, time, got {schema.ragged_axes}. If the inner lists are "
            "frames of one size, make them dense: read them with read_parquet(..., frame_shape="
            "(channels,)), build them with Ragged.from_rows, or call to_padded(channels)."
        )
    if schema.dtype.kind == "c":
        raise TypeError(f"Expected real values, got {schema.dtype}. Take their magnitudes first.")
    if not math.prod(schema.dense_shape):
        raise ValueError(
            f"Expected at least one channel, got frames of shape {schema.dense_shape}."
        )


def _require_no_batch_axis(x: _Rows, y: _Rows) -> None:
    """Raise if sequences look like (1, time, channels), which would pass for a single frame."""
    shapes = [side._schema.dense_shape for side in (x, y)]
    suspects = [
        len(shape) > 1 and _mean_length(side) == 1
        for shape, side in zip(shapes, (x, y), strict=True)
    ]
    if all(suspects) or (any(suspects) and shapes[0] != shapes[1]):
        raise ValueError(
            f"Expected sequences of (time, channels), got {(1, *shapes[suspects.index(True)])}. If "
            "the first axis is a model's batch axis, drop it with [0]. If each sequence is one "
            "frame, give that frame a single axis."
        )


def _require_same_channels(x: _Rows, y: _Rows, given: Sequence[Any]) -> None:
    """Raise if the frames differ in shape. The inputs as `given` suggest the likely mistake."""
    shapes = [side._schema.dense_shape or (1,) for side in (x, y)]
    if shapes[0] == shapes[1] or _has_no_frames(x) or _has_no_frames(y):
        return
    # Time may be last if one side's length equals the other's channels, or the lengths are equal.
    lengths = _mean_length(x), _mean_length(y)
    is_transposed = (lengths[0],) == shapes[1] or (lengths[1],) == shapes[0]
    is_transposed |= lengths[0] == lengths[1] and x.ndim == y.ndim == 3
    if any(is_array(side) and side.ndim == 2 and side.shape[1:] in shapes for side in given):
        hint = " An array of two axes is a batch of one channel. Put one sequence in a list."
    elif is_transposed:
        hint = CHANNELS_FIRST_HINT
    else:
        hint = " A sequence is (time, channel)."
    if any(map(_is_wide, given)):
        hint += " If an array has time last, use from_padded(X, channels_first=True)."
    x_channels, y_channels = (" x ".join(map(str, shape)) for shape in shapes)
    raise ValueError(
        f"Expected equally many channels on both sides, got {x_channels} and {y_channels}.{hint}"
    )


def _require_same_audio_rate(x: _Rows, y: _Rows) -> None:
    """Raise if features come from audio of two rates. Their bins then have other frequencies."""
    first, second = (side.metadata.get(AUDIO_RATE) for side in (x, y))
    if first != second and None not in (first, second):
        raise ValueError(
            f"Expected features of audio at one sample rate, got {first} Hz and {second} Hz. "
            f"Compute them from read_audio(..., rate={second}) on both sides."
        )


def _has_no_frames(batch: _Rows) -> bool:
    """Tell whether a batch came from a list of empty lists, which fits any number of channels."""
    return isinstance(batch, Ragged) and batch.values.shape == (0,)


def _mean_length(batch: _Rows) -> float:
    """Return the mean number of frames in a row, or NaN if the number of rows is unknown."""
    if isinstance(batch, Ragged):
        return len(batch.values) / max(len(batch), 1)
    sizes = batch._plan.sizes
    return math.nan if sizes.rows is None else float(sizes.items.sum() / max(sizes.rows.sum(), 1))


def narrowed(x: Any, y: Any) -> tuple[Any, Any]:
    """Convert integers of over 16 bits to float32, where that keeps the work in float32.

    It applies to a batch in memory that is compared with float16 or float32, and only if float32
    holds each of its integers exactly.
    """

    def narrow(side: Any, other: Any) -> Any:
        is_wide_integer = side.dtype.kind in "iu" and side.dtype.itemsize > 2
        helps = is_wide_integer and other.dtype in (np.float16, np.float32)
        if helps and isinstance(side, Chunk) and holds_exactly(np.dtype(np.float32), side.values):
            with using_device_of(side.values):
                return side._like(side.values.astype(np.float32))
        return side

    return narrow(x, y), narrow(y, x)
