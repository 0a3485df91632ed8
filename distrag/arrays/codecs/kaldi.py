"""`KaldiCodec`: the compression of Kaldi's ``CompressedMatrix``, with identical bytes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.codecs import outliers
from distrag.arrays.codecs.base import LossyCodec, as_float32, refuse_first, require_finite
from distrag.arrays.core.chunk import Chunk, Dense, checked_values
from distrag.arrays.core.schema import Schema, describe_shape
from distrag.arrays.core.validation import at_least, first_true, is_integer
from distrag.arrays.methods import Backend
from distrag.arrays.steps import Effect, Step, axes
from distrag.device import Array, namespace, to_host, using_device_of
from distrag.kernels import kaldi
from distrag.kernels.kaldi.layout import HEADER, Form, Layout

Rows = TypeVar("Rows")
_Bytes = NDArray[Any] | bytes
_Shape = tuple[int, ...] | int | None

_AUTOMATIC = 1
_MAX_FRAMES_FOR_CM2 = 8
_CODES_IN_A_BYTE = 256
_MAX_SAFE_VALUE = 1e36  # decoding multiplies a span by up to 128 in float32
_OUTLIER_REMEDY = (
    "KaldiCodec spreads its codes over the matrix's whole range, so the others would be lost. "
    "Limit the values with clip(low, high), give the channels one scale, or use no lossy codec."
)
# For each method: Kaldi's byte format, and the range of values if it does not depend on the data.
_METHODS = {
    _AUTOMATIC: (Form.CM, None),
    2: (Form.CM, None),
    3: (Form.CM2, None),
    4: (Form.CM2, (-32768, 32767)),
    5: (Form.CM3, None),
    6: (Form.CM3, (0, 255)),
    7: (Form.CM3, (0, 1)),
}


@dataclass(frozen=True)
class KaldiCodec(LossyCodec):
    """A codec that compresses each matrix of (frames, channels) separately, as Kaldi does.

    Parameters
    ----------
    method
        The number of Kaldi's compression method.

        - 1, the default: method 2 for a matrix of more than eight frames, and method 3 otherwise.
        - 2: one byte per value, with codes spaced by the quartiles of each channel.
        - 3: two bytes per value, spaced evenly over the range of the matrix.
        - 4: two bytes per value, for integers that fit in int16.
        - 5: one byte per value, spaced evenly over the range of the matrix.
        - 6: one byte per value, for integers from 0 to 255.
        - 7: one byte per value, spaced evenly from 0 to 1.

    Examples
    --------
    >>> codec = KaldiCodec(method=6)
    >>> codes = codec.encode(np.array([[1.0, 2.0], [3.0, 300.0]]))
    >>> codes[:4].tobytes(), codec.decode(codes).tolist()
    (b'CM3 ', [[1.0, 2.0], [3.0, 255.0]])
    """

    method: int = _AUTOMATIC

    def __post_init__(self) -> None:
        if not is_integer(self.method) or int(self.method) not in _METHODS:
            raise ValueError(f"Expected one of Kaldi's methods, 1 to 7, got {self.method!r}.")
        vars(self).update(method=int(self.method))

    @overload
    def encode(self, data: NDArray[Any] | list[Any]) -> NDArray[np.uint8]: ...
    @overload
    def encode(self, data: Rows) -> Rows: ...
    def encode(self, data: Any) -> Any:
        """Return the bytes that Kaldi would write, as uint8, starting with a token such as "CM ".

        A 2-D array is one matrix, and gives a 1-D array. In a `Ragged` or a collection, each list
        along the innermost ragged axis is a matrix, and is replaced by the list of its bytes. NaN
        and infinity raise a ValueError.
        """
        if isinstance(data, Backend):
            self._decoded_schema(data._schema)
            return data._apply(Effect.ROWWISE, self._encode)
        matrix = _as_one_row(data, 2, "a matrix")
        if not matrix.values.size:  # Kaldi writes every empty matrix alike
            matrix = _as_one_row(matrix.values.reshape(0, 1), 2, "a matrix")
        return self.encode(matrix).values

    @overload
    def decode(self, codes: _Bytes, *, frame_shape: _Shape = None) -> NDArray[np.float32]: ...
    @overload
    def decode(self, codes: Rows, *, frame_shape: _Shape = None) -> Rows: ...
    def decode(self, codes: Any, *, frame_shape: _Shape = None) -> Any:
        """Return the float32 values of bytes from `encode`, whichever method made them.

        `frame_shape` gives the dense axes of the result. In memory it defaults to ``(channels,)``,
        as the headers say. For a collection it is required, since the headers have not been read
        yet.
        """
        if not isinstance(codes, Backend):
            given = np.frombuffer(codes, np.uint8) if isinstance(codes, bytes) else codes
            return self.decode(_as_one_row(given, 1, "bytes"), frame_shape=frame_shape).values
        if codes.dtype != np.uint8 or len(codes.shape) == 1 or codes.shape[-1] is not None:
            raise TypeError(f"Expected lists of bytes, as uint8, got {codes!r}.")
        if frame_shape is not None:
            sizes: Any = [frame_shape] if is_integer(frame_shape) else frame_shape
            frame_shape = tuple(at_least(1, size, "each of frame_shape") for size in sizes)
        elif codes._is_lazy:
            raise ValueError("Expected frame_shape, such as (80,), to decode a collection.")
        return codes._apply(Effect.ROWWISE, self._decode, frame_shape=frame_shape)

    def _decoded_schema(self, schema: Schema) -> Schema:
        if schema.kind != "ragged" or 0 in schema.dense_shape:
            raise ValueError(
                "Expected ragged rows with channels, each of which KaldiCodec takes as a matrix, "
                f"got the shape {describe_shape(schema.shape(None))}. Use FixedRange."
            )
        return super()._decoded_schema(schema)

    def _encode_checked(self, chunk: Chunk) -> tuple[Chunk, int]:
        with using_device_of(chunk.values):
            matrices = _Matrices.of(chunk)
            if fixed := _METHODS[self.method][1]:
                return self._codes_of(matrices), matrices.count_outside(*fixed)
            matrices.require_safe_sizes()
            matrices.require_no_rounding(chunk.values)
            matrices.require_no_outliers(bits=8 if _METHODS[self.method][0] is Form.CM3 else 16)
            return self._codes_of(matrices), 0

    def _encode(self, chunk: Chunk) -> Chunk:
        """Encode a chunk as Kaldi would, without the further checks of `_encode_checked`."""
        return self._codes_of(_Matrices.of(chunk))

    def _codes_of(self, matrices: _Matrices) -> Chunk:
        chunk, frames, lengths, lows, highs = matrices
        form, fixed = _METHODS[self.method]
        headers = _headers(lengths, frames.shape[1], *(fixed or (lows, highs)))
        if (at := first_true(np.isinf(headers["range"]))) is not None:
            matrices.refuse_peak(at, "a range that float32 holds", "Scale it down.")
        is_short = (lengths <= _MAX_FRAMES_FOR_CM2) & (self.method == _AUTOMATIC)
        forms = np.select([lengths == 0, is_short], [Form.EMPTY, Form.CM2], form)
        layout = Layout.of(forms, headers, chunk.device)
        outer = chunk.ragged_shape.layers[:-1]
        return chunk._like(kaldi.encode(frames, layout), [*outer, layout.code_splits])

    def _decode(self, codes: Chunk, frame_shape: tuple[int, ...] | None) -> Chunk:
        *outer, code_splits = codes.ragged_shape.layers
        layout, columns = kaldi.read_layout(codes.values, code_splits)
        if frame_shape is None:
            frame_shape = (int(columns[0]) if len(columns) else 0,)
        if (at := first_true(columns != math.prod(frame_shape))) is not None:
            raise ValueError(
                f"Expected {math.prod(frame_shape)} channels in every matrix, got {columns[at]}."
            )
        frames = kaldi.decode(codes.values, layout, math.prod(frame_shape))
        return codes._like(frames.reshape(len(frames), *frame_shape), [*outer, layout.splits])


class _Matrices(NamedTuple):
    """The innermost lists of a chunk, seen as float32 matrices.

    `frames` has the values of all matrices, as (frames, channels). `lengths`, `lows` and `highs`
    are on the host, and have each matrix's number of frames, minimum and maximum.
    """

    chunk: Chunk
    frames: Array
    lengths: NDArray[np.int64]
    lows: NDArray[np.float32]
    highs: NDArray[np.float32]

    @classmethod
    def of(cls, chunk: Chunk) -> _Matrices:
        """Convert a chunk to float32 and measure its matrices. Raise for NaN and infinity."""
        chunk, splits = chunk._like(as_float32(chunk.values)), chunk.ragged_shape.layers[-1]
        frames = chunk.values.reshape(len(chunk.values), math.prod(chunk.values.shape[1:]))
        lengths = np.diff(to_host(splits))
        if (longest := max(lengths.max(initial=0), frames.shape[1])) >= 2**31:
            raise ValueError(f"Expected fewer than 2**31 frames and channels, got {longest}.")
        lows, highs = (np.where(lengths > 0, bound, 0) for bound in kaldi.bounds(frames, splits))
        if not np.isfinite([lows, highs]).all():
            require_finite(chunk)
        return cls(chunk, frames, lengths, lows, highs)

    @property
    def peaks(self) -> Any:
        """Each matrix's largest absolute value."""
        return np.maximum(-self.lows, self.highs)

    def count_outside(self, low: int, high: int) -> int:
        """Return how many values are below `low` or above `high`."""
        if low <= self.lows.min(initial=0) and self.highs.max(initial=0) <= high:
            return 0
        return int(((self.frames < low) | (self.frames > high)).sum())

    def require_safe_sizes(self) -> None:
        """Raise a ValueError for values so large that decoding could overflow."""
        if (at := first_true(self.peaks > _MAX_SAFE_VALUE)) is not None:
            remedy = "Kaldi's arithmetic may make infinities of its whole matrix. Clip it."
            self.refuse_peak(at, f"values up to {_MAX_SAFE_VALUE:g} in size", remedy)

    def require_no_rounding(self, original: Array) -> None:
        """Raise a ValueError if converting `original` to float32 blurred large, close numbers.

        Time stamps are an example. A matrix is at risk if float32 cannot hold every integer of its
        size, and has fewer than 256 values within its range.
        """
        spacings = np.spacing(self.peaks)
        is_coarse = (spacings > 1) & (self.highs - self.lows < _CODES_IN_A_BYTE * spacings)
        if not is_coarse.any():
            return
        is_at_risk = np.repeat(is_coarse, self.lengths).reshape(-1, *[1] * (original.ndim - 1))
        is_rounded = (original != self.chunk.values) & namespace(original).asarray(is_at_risk)
        if is_rounded.any():
            remedy = "Subtract an offset first, or store the rows with no lossy codec."
            expected = "values that float32 tells apart, since the codec works in it"
            refuse_first(self.chunk._like(original), is_rounded, expected, remedy)

    def require_no_outliers(self, bits: int) -> None:
        """Raise a ValueError if an outlier leaves only a few codes for the rest of its matrix."""
        splits, ratio = self.chunk.ragged_shape.layers[-1], outliers.MAX_RATIO[bits]
        expected = f"no value that is over {ratio} times the others in its matrix"
        for at in outliers.matrices_with_outliers(self.frames, splits, self.lows, self.highs, bits):
            self.refuse_peak(at, expected, _OUTLIER_REMEDY)

    def refuse_peak(self, matrix: int, expected: str, remedy: str) -> NoReturn:
        """Raise a ValueError that names the value of largest magnitude in the given matrix."""
        is_peak = abs(self.chunk.values) == self.peaks[matrix]
        is_peak[: int(self.lengths[:matrix].sum())] = False
        refuse_first(self.chunk, is_peak, expected, remedy)


def _headers(lengths: NDArray[np.int64], columns: int, lows: Any, highs: Any) -> NDArray[Any]:
    """Return Kaldi's header for each matrix, given the ranges of their values."""
    headers, wide = np.zeros(len(lengths), HEADER), np.asarray(lows, np.float64)
    with np.errstate(over="ignore"):
        # As in Kaldi, a constant matrix gets the range 1 + |min|.
        highs = np.where(highs == lows, wide + (1 + abs(wide)), highs).astype(np.float32)
        headers["min"], headers["range"] = lows, highs - np.asarray(lows, np.float32)
    headers["rows"], headers["columns"] = lengths, columns
    headers[lengths == 0] = 0
    return headers


def _as_one_row(data: Any, ndim: int, what: str) -> Any:
    """Return an array with `ndim` axes as a `Ragged` with one row. Errors call it `what`."""
    array: Array = checked_values(data)
    if array.ndim != ndim:
        raise ValueError(f"Expected {what}, a Ragged or a collection, got the shape {array.shape}.")
    return Step(Effect.ROWS, axes.as_one_row)(Dense(array))
