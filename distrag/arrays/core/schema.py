"""What all partitions of a collection have in common."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from distrag.arrays.core.col_attrs import NO_COL_ATTRS, ColAttrs
from distrag.kernels.csr import index_type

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
    """The type, axes and attributes of a chunk, without its sizes."""

    dtype: np.dtype[Any]
    ragged_axes: int
    dense_shape: tuple[int, ...]
    row_attrs: tuple[tuple[str, str], ...] = ()
    """(name, type name), sorted by name."""
    columns: int | None = None
    """The width, if the rows are those of a sparse matrix."""
    col_attrs: ColAttrs = field(default_factory=ColAttrs, compare=False, repr=False)

    @property
    def is_sparse(self) -> bool:
        """Whether the rows are those of a sparse matrix."""
        return self.columns is not None

    @property
    def kind(self) -> str:
        """``"ragged"``, ``"dense"`` or ``"csr"``."""
        return "csr" if self.is_sparse else "ragged" if self.ragged_axes else "dense"

    @property
    def item_dtypes(self) -> tuple[np.dtype[Any], ...]:
        """The types of a chunk's `_item_arrays`."""
        return (self.dtype,) if self.columns is None else (self.dtype, index_type(self.columns))

    @property
    def item_bytes(self) -> int:
        """The size of one item of the innermost ragged axis, or of one dense row."""
        return sum(dtype.itemsize for dtype in self.item_dtypes) * math.prod(self.dense_shape)

    @property
    def for_tasks(self) -> Schema:
        """The same without the `col_attrs`, which would travel with every task."""
        return replace(self, col_attrs=NO_COL_ATTRS)

    def nbytes(self, rows: Any, items: Any) -> Any:
        """Return about how much so many rows and innermost items take, with their row splits."""
        return items * self.item_bytes + 8 * rows

    def shape(self, rows: int | None) -> tuple[int | None, ...]:
        """Return the shape of so many rows, with None for each ragged axis."""
        return (rows, *[self.columns] * self.ragged_axes, *self.dense_shape)

    def without_attrs(self) -> Schema:
        """Return the schema of the values alone."""
        return Schema(self.dtype, self.ragged_axes, self.dense_shape, columns=self.columns)

    def describe(self, rows: int | None) -> str:
        """Summarise so many rows for a repr."""
        text = f"shape={describe_shape(self.shape(rows))}, dtype={self.dtype}"
        attrs = {"row_attrs": dict(self.row_attrs), "col_attrs": self.col_attrs}
        return text + "".join(f", {name}={list(own)}" for name, own in attrs.items() if own)

    def require(self, other: Schema, *, here: str, there: str) -> None:
        """Raise an error that names the first way in which `other` differs from this schema."""
        for what, mine, theirs, remedy in (
            ("ragged axes", self.ragged_axes, other.ragged_axes, ""),
            ("kind", self.kind, other.kind, ""),
            ("number of columns", self.columns, other.columns, ""),
            ("dense axes", self.dense_shape, other.dense_shape, ""),
            ("dtype", self.dtype, other.dtype, " Convert one of them with astype."),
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
