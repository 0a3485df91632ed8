"""What all partitions of a collection have in common."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

TEXT = "string"


def dtype_name(dtype: np.dtype[Any]) -> str:
    """Name a type as a schema does: text of any width is ``"string"``."""
    return TEXT if dtype.kind == "U" else dtype.name


def named_dtype(name: str) -> np.dtype[Any]:
    """Invert `dtype_name`."""
    return np.dtype(str if name == TEXT else name)


def describe_shape(shape: Sequence[object]) -> str:
    """Write a shape in which None is an unknown number of rows, or a ragged axis."""
    sizes = [("ragged" if axis else "?") if n is None else str(n) for axis, n in enumerate(shape)]
    return f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"


@dataclass(frozen=True)
class Schema:
    """The type, axes and row attributes of a chunk, without its sizes."""

    dtype: np.dtype[Any]
    ragged_axes: int
    dense_shape: tuple[int, ...]
    row_attrs: tuple[tuple[str, str], ...] = ()
    """(name, type name), sorted by name."""

    @property
    def kind(self) -> str:
        """``"ragged"`` or ``"dense"``."""
        return "ragged" if self.ragged_axes else "dense"

    @property
    def item_bytes(self) -> int:
        """The size of one item of the innermost ragged axis, or of one dense row."""
        return self.dtype.itemsize * math.prod(self.dense_shape)

    def shape(self, rows: int | None) -> tuple[int | None, ...]:
        """Return the shape of so many rows, with None for each ragged axis."""
        return (rows, *[None] * self.ragged_axes, *self.dense_shape)

    def without_attrs(self) -> Schema:
        """Return the schema of the values alone."""
        return Schema(self.dtype, self.ragged_axes, self.dense_shape)

    def describe(self, rows: int | None) -> str:
        """Summarise so many rows for a repr."""
        text = f"shape={describe_shape(self.shape(rows))}, dtype={self.dtype}"
        return f"{text}, row_attrs={list(dict(self.row_attrs))}" if self.row_attrs else text

    def require(self, other: Schema, *, here: str, there: str) -> None:
        """Raise an error that names the first way in which `other` differs from this schema."""
        for what, mine, theirs, remedy in (
            ("ragged axes", self.ragged_axes, other.ragged_axes, ""),
            ("dense axes", self.dense_shape, other.dense_shape, ""),
            ("dtype", self.dtype, other.dtype, f" Convert it with astype('{self.dtype}')."),
            (
                "row_attrs",
                dict(self.row_attrs),
                dict(other.row_attrs),
                " Give both the same names and types.",
            ),
        ):
            if mine != theirs:
                raise ValueError(
                    f"Expected the {what} of {here}, {mine}, but {there} has {theirs}.{remedy}"
                )
