"""`Schema`: the dtype, axes and attribute types that all partitions of a collection share."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from distrag.arrays.core.attrs.col_attrs import NO_COL_ATTRS, ColAttrs
from distrag.arrays.core.attrs.metadata import NO_METADATA, Metadata, agreed, joined_metadata
from distrag.kernels.csr import index_type

TEXT = "string"
"""The type name of a text attribute. NumPy's names include a width, which varies by chunk."""


def dtype_name(dtype: np.dtype[Any]) -> str:
    """Return the name of a dtype in a schema: NumPy's, or ``"string"`` for text in either form."""
    return TEXT if dtype.kind in "UO" else dtype.name


def named_dtype(name: str) -> np.dtype[Any]:
    """Return the dtype for a name that `dtype_name` gave."""
    return np.dtype(str if name == TEXT else name)


def describe_shape(shape: Sequence[object]) -> str:
    """Format a shape for users. ``(None, None, 80)`` gives ``"(?, ragged, 80)"``."""
    sizes = [("ragged" if axis else "?") if n is None else str(n) for axis, n in enumerate(shape)]
    return f"({sizes[0]},)" if len(sizes) == 1 else f"({', '.join(sizes)})"


@dataclass(frozen=True)
class Schema:
    """What is known of a chunk, or of a lazy collection, without its rows.

    Float32 utterances of the shape ``(rows, ragged, 80)`` with a text attribute have the schema
    ``Schema(float32, ragged_axes=1, dense_shape=(80,), row_attrs=(("key", "string"),))``.
    """

    dtype: np.dtype[Any]
    ragged_axes: int
    """The number of ragged axes. A sparse matrix has one, along which its stored values lie."""
    dense_shape: tuple[int, ...]
    """The sizes of the axes after the ragged ones."""
    row_attrs: tuple[tuple[str, str], ...] = ()
    """A pair of (name, `dtype_name`) for each row attribute, sorted by name."""
    columns: int | None = None
    """The number of columns of a sparse matrix, and None for any other kind."""
    col_attrs: ColAttrs = field(default_factory=ColAttrs, compare=False, repr=False)
    """A sparse matrix's column attributes, with their values. ``==`` ignores them."""
    metadata: Metadata = field(default=NO_METADATA, compare=False, repr=False)
    """The user's facts about all rows. ``==`` ignores them."""
    fields: tuple[tuple[str, Schema], ...] = ()
    """The name and the schema of each column of a table. A table has no values of its own."""

    @property
    def is_sparse(self) -> bool:
        """Whether the rows are those of a sparse matrix."""
        return self.columns is not None

    @property
    def kind(self) -> str:
        """Which container holds such rows: "ragged", "dense", "csr" or "table"."""
        if self.fields:
            return "table"
        return "csr" if self.is_sparse else "ragged" if self.ragged_axes else "dense"

    @property
    def item_dtypes(self) -> tuple[np.dtype[Any], ...]:
        """The dtype of the values, followed for a sparse matrix by that of the column indices."""
        return (self.dtype,) if self.columns is None else (self.dtype, index_type(self.columns))

    @functools.cached_property
    def item_bytes(self) -> int:
        """The bytes in one item of the innermost ragged axis, or in one row if there is none."""
        return sum(dtype.itemsize for dtype in self.item_dtypes) * math.prod(self.dense_shape)

    @property
    def for_tasks(self) -> Schema:
        """The schema of a partition, which leaves `col_attrs` and `metadata` to its collection."""
        return self.map_columns(
            lambda _, s: replace(s, col_attrs=NO_COL_ATTRS, metadata=NO_METADATA)
        )

    @property
    def by_column(self) -> dict[str, Schema]:
        """A table's `fields`. Any other schema is its own column, named by the empty string."""
        return dict(self.fields) or {"": self}

    def map_columns(self, change: Callable[[str, Schema], Schema]) -> Schema:
        """Replace each of `by_column` by ``change(name, schema)``."""
        if not self.fields:
            return change("", self)
        return table_schema(self.row_attrs, {name: change(name, s) for name, s in self.fields})

    def with_metadata(self, changes: Mapping[str, Any]) -> Schema:
        """Return the schema with entries of metadata changed. A table changes every column's."""
        return self.map_columns(lambda _, s: replace(s, metadata=s.metadata.updated(changes)))

    def loaded(self) -> Schema:
        """Return the schema with all `col_attrs` in memory, so that it needs no store."""
        return self.map_columns(lambda _, s: replace(s, col_attrs=s.col_attrs.loaded()))

    def nbytes(self, rows: Any, items: Any) -> Any:
        """Estimate the bytes in `rows` rows that hold `items` innermost items in all.

        The estimate counts one 8-byte row split per row, and no attributes. Both may be arrays.
        """
        return items * self.item_bytes + 8 * rows

    def shape(self, rows: int | None) -> tuple[int | None, ...]:
        """Return the shape of a chunk with `rows` rows, with None for each ragged axis."""
        return (rows, *[self.columns] * self.ragged_axes, *self.dense_shape)

    def without_attrs(self) -> Schema:
        """Return the schema without row or column attributes."""
        return Schema(self.dtype, self.ragged_axes, self.dense_shape, columns=self.columns)

    def describe(self, rows: int | None) -> str:
        """Return the shape, dtype and attribute names of `rows` rows, as text for a repr."""
        text = f"shape={describe_shape(self.shape(rows))}, dtype={self.dtype}"
        if self.fields:
            columns = ", ".join(
                f"{name!r}: {schema.describe_row()}" for name, schema in self.fields
            )
            text = f"rows={'?' if rows is None else rows}, columns={{{columns}}}"
        attrs = {"row_attrs": dict(self.row_attrs), "col_attrs": self.col_attrs}
        text += "".join(f", {name}={list(names)}" for name, names in attrs.items() if names)
        return text if self.metadata == NO_METADATA else f"{text}, metadata={self.metadata:.200}"

    def describe_row(self) -> str:
        """Return the type of one row as text, such as ``float32[ragged, 80]``."""
        sizes = ", ".join("ragged" if size is None else str(size) for size in self.shape(0)[1:])
        return f"{'sparse ' if self.is_sparse else ''}{self.dtype}{f'[{sizes}]' if sizes else ''}"

    def require(self, other: Schema, *, here: str, there: str) -> None:
        """Raise a ValueError that names the first difference, if `other` differs.

        The message calls this schema's owner `here` and the other's `there`, such as "source 0" and
        "source 3". Column attributes and metadata are not compared.
        """
        names = (sorted(dict(schema.fields)) for schema in (self, other))
        for what, expected, found, remedy in (
            ("table columns", *names, ""),
            ("ragged axes", self.ragged_axes, other.ragged_axes, ""),
            ("kind", self.kind, other.kind, ""),
            ("number of columns", self.columns, other.columns, ""),
            ("dense axes", self.dense_shape, other.dense_shape, ""),
            ("dtype", self.dtype, other.dtype, " Convert one of them with astype."),
        ):
            if expected != found:
                raise ValueError(
                    f"Expected the {what} of {here}, {expected}, but {there} has {found}.{remedy}"
                )
        ours, theirs = dict(self.row_attrs), dict(other.row_attrs)
        if unlike := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
            differences = "; ".join(
                f"{name!r} is {theirs.get(name, 'missing')} instead of {ours.get(name, 'missing')}"
                for name in unlike
            )
            raise ValueError(
                f"Expected the row_attrs of {here}, but in {there}, {differences}. Add, drop or "
                "convert them with with_row_attrs."
            )
        for name, schema in self.fields:
            schema.require(dict(other.fields)[name], here=f"{name!r} in {here}", there=there)


def joined_schema(schemas: Sequence[Schema], names: Sequence[str] = ()) -> Schema:
    """Return the schema of rows that follow one another. Raise a ValueError if they cannot.

    Unlike `Schema.require`, it compares column attributes and metadata too. Errors call the owners
    of the schemas by their `names`, which by default are "source 0" and so on.
    """
    here, *others = names or [f"source {index}" for index in range(len(schemas))]
    for schema, there in zip(schemas[1:], others, strict=True):
        schemas[0].require(schema, here=here, there=there)

    def joined(name: str, first: Schema) -> Schema:
        owner = f"{name!r} in {here}" if name else here
        rest = dict(zip(others, (schema.by_column[name] for schema in schemas[1:]), strict=True))
        for there, column in rest.items():
            first.col_attrs.require(column.col_attrs, here=owner, there=there)
        every = {owner: first.metadata} | {there: column.metadata for there, column in rest.items()}
        return replace(first, metadata=joined_metadata(every))

    return schemas[0].map_columns(joined)


def table_schema(row_attrs: tuple[tuple[str, str], ...], fields: Mapping[str, Schema]) -> Schema:
    """Return the schema of a table. Its metadata is that on which its columns do not disagree."""
    columns = tuple((name, replace(schema, row_attrs=())) for name, schema in fields.items())
    metadata = agreed(schema.metadata for schema in fields.values())
    return Schema(np.dtype(bool), 0, (0,), row_attrs, metadata=metadata, fields=columns)
