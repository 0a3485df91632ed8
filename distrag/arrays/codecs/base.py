"""What a store, or a worker that holds partitions, needs of a codec."""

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
    """Turns a chunk into another chunk with the same rows and attributes, and back."""

    def _decoded_schema(self, schema: Schema) -> Schema:
        """Return what such rows come back as, if the codec takes them."""
        require_real(schema, type(self).__name__)
        return replace(schema, dtype=FLOAT32)

    @abc.abstractmethod
    def _encode_checked(self, chunk: Chunk) -> tuple[Chunk, int]:
        """Return the codes and how many values were clamped."""

    @abc.abstractmethod
    def _encode(self, chunk: Chunk) -> Chunk: ...

    @abc.abstractmethod
    def _decode(self, codes: Chunk, frame_shape: tuple[int, ...]) -> Chunk: ...


def as_float32(values: Array) -> Array:
    """Return contiguous float32. What is too large becomes infinite."""
    with np.errstate(over="ignore"):
        return namespace(values).ascontiguousarray(values, FLOAT32)


def require_finite(chunk: Chunk) -> None:
    """Refuse NaN and infinity."""
    is_bad = ~namespace(chunk.values).isfinite(chunk.values)
    if is_bad.any():
        remedy = "Replace it, or store it with no lossy codec."
        refuse_first(chunk, is_bad, "values that are finite in float32", remedy)


def refuse_first(chunk: Chunk, is_bad: Array, expected: str, remedy: str) -> NoReturn:
    """Raise an error that names the first marked value, its row and that row's attributes."""
    where: Any = np.unravel_index(int(is_bad.argmax()), is_bad.shape)
    row = int((chunk._value_splits() <= where[0]).sum()) - 1
    attrs = ", ".join(f"{name}={attr[row].item()!r}" for name, attr in chunk.row_attrs.items())
    name = f"{row_name(row)} ({attrs:.200})" if attrs else row_name(row)
    value, digits = chunk.values[where].item(), 7 if chunk.dtype == FLOAT32 else 17
    raise ValueError(f"Expected {expected}, but {name} has {value:.{digits}g}. {remedy}")
