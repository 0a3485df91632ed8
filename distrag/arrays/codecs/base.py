"""`LossyCodec`, the interface through which stores and ``persist`` use a codec."""

from __future__ import annotations

import abc
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from distrag.arrays.core.chunk import Chunk
from distrag.arrays.core.error_labels import row_name
from distrag.arrays.core.schema import Schema
from distrag.arrays.steps.checks import require_real
from distrag.device import Array, namespace

FLOAT32 = np.dtype(np.float32)


class LossyCodec(abc.ABC):
    """A lossy conversion between a chunk of real values and a smaller chunk of integer codes.

    Both chunks have the same rows and attributes. See `FixedRange` and `KaldiCodec`.
    """

    def _decoded_schema(self, schema: Schema) -> Schema:
        """Return the schema after encoding and decoding. Raise if the codec cannot encode it."""
        require_real(schema, type(self).__name__)
        return replace(schema, dtype=FLOAT32)

    @abc.abstractmethod
    def _encode_checked(self, chunk: Chunk) -> tuple[Chunk, int]:
        """Return the codes to store, and the number of values that were clamped to the range.

        This is stricter than the public ``encode``, since the codes may become the only copy: it
        raises a ValueError for values that they would misrepresent badly, such as infinities.
        """

    @abc.abstractmethod
    def _decode(self, codes: Chunk, frame_shape: tuple[int, ...]) -> Chunk:
        """Return the float32 values of `codes`. `frame_shape` gives their dense axes."""


def as_float32(values: Array) -> Array:
    """Return the values as contiguous float32. Values that are too large become infinite."""
    with np.errstate(over="ignore"):
        return namespace(values).ascontiguousarray(values, FLOAT32)


def require_finite(chunk: Chunk) -> None:
    """Raise a ValueError that names the first NaN or infinity in the chunk, if there is one."""
    is_bad = ~namespace(chunk.values).isfinite(chunk.values)
    if is_bad.any():
        remedy = "Replace it, or store it with no lossy codec."
        refuse_first(chunk, is_bad, "values that are finite in float32", remedy)


def refuse_first(chunk: Chunk, is_bad: Array, expected: str, remedy: str) -> NoReturn:
    """Raise a ValueError for the first value where the mask `is_bad` is true.

    The message reads "Expected {expected}, but row 3 (key='a') has 1e+30. {remedy}".
    """
    where: Any = np.unravel_index(int(is_bad.argmax()), is_bad.shape)
    row = int((chunk._value_splits() <= where[0]).sum()) - 1
    attrs = ", ".join(f"{name}={attr.item(row)!r}" for name, attr in chunk.row_attrs.items())
    name = f"{row_name(row)} ({attrs:.200})" if attrs else row_name(row)
    value, digits = chunk.values[where].item(), 7 if chunk.dtype == FLOAT32 else 17
    raise ValueError(f"Expected {expected}, but {name} has {value:.{digits}g}. {remedy}")
