"""`Column`, a leaf of an Arrow schema, with the NumPy type and the axes that it stands for."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distrag.arrays.core.attrs.metadata import Metadata
from distrag.arrays.core.schema import describe_shape
from distrag.formats.arrow.field_metadata import has_column_role, metadata_in
from distrag.formats.extras import required

# Other extension types give their stored values another meaning: pandas' periods are integers.
_PLAIN_EXTENSIONS = (None, "awkward")
_NUMPY_NAMES = {"halffloat": "float16", "float": "float32", "double": "float64"}


@dataclass(frozen=True)
class Column:
    """A leaf of an Arrow schema: a column, or a field of the structs in a column."""

    path: tuple[str, ...]
    """The name of the table's column, then the name of the field at each level of structs."""
    position: int
    """The index of the table's column."""
    axes: tuple[int | None, ...]
    """The size of each level of lists, outermost first; None where it is not fixed."""
    type: Any
    """The Arrow type inside the lists."""
    field_metadata: Mapping[bytes, bytes]
    """The metadata of the table's column."""
    extension: str | None = None
    """The name of an extension type, or ``"map"``, if one gives `type` another meaning."""
    has_nulls: bool = False
    has_no_values: bool = False
    """Whether the column holds only nulls and empty lists, so that its type is arbitrary."""

    @property
    def name(self) -> str:
        """The dotted path, such as ``"label"`` or ``"audio.array"``."""
        return ".".join(self.path)

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """The NumPy type for numbers, booleans, text and times, and None for anything else."""
        pa, type_ = required("pyarrow"), self.type
        if self.extension not in _PLAIN_EXTENSIONS:
            return None
        if type_ in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
            return np.dtype(str)
        if pa.types.is_timestamp(type_):
            return np.dtype(f"datetime64[{type_.unit}]")
        if pa.types.is_duration(type_):
            return np.dtype(f"timedelta64[{type_.unit}]")
        if pa.types.is_date(type_):
            return np.dtype("datetime64[D]" if type_ == pa.date32() else "datetime64[ms]")
        if pa.types.is_integer(type_) or pa.types.is_floating(type_) or type_ == pa.bool_():
            return np.dtype(_NUMPY_NAMES.get(str(type_), str(type_)))
        return None

    @property
    def metadata(self) -> Metadata:
        """The `metadata` of the array from which distrag wrote the column."""
        return metadata_in(self.field_metadata, self.name)

    @property
    def is_table_column(self) -> bool:
        """Whether distrag wrote it as a column of a table."""
        return has_column_role(self.field_metadata)

    @property
    def is_untyped(self) -> bool:
        """Whether its items have Arrow's type null, as where a writer saw no value."""
        return bool(self.type == required("pyarrow").null())

    @property
    def zone(self) -> str | None:
        """The time zone, if the column holds times that have one."""
        return getattr(self.type, "tz", None)

    @property
    def holds_numbers(self) -> bool:
        """Whether the innermost items are numbers or booleans."""
        return self.dtype is not None and self.dtype.kind in "biuf"

    @property
    def can_be_attr(self) -> bool:
        """Whether the column holds one number, boolean, text or time for each row."""
        return not self.axes and self.dtype is not None

    def attr_dtype(self) -> np.dtype[Any]:
        """Return `dtype`, or raise TypeError if the column cannot be a row attribute."""
        if not self.can_be_attr:
            raise TypeError(
                f"Expected numbers, booleans, text or times in an attribute, but the column "
                f"{self.name!r} is {self.describe()}. Leave it out."
            )
        return np.dtype(self.dtype)

    def describe(self) -> str:
        """Return a description of the type for error messages."""
        items, shape = str(self.extension or self.type), describe_shape(("rows", *self.axes))
        return f"lists of {items} in the shape {shape}" if self.axes else items


def columns_of(schema: Any) -> list[Column]:
    """Return the leaves of an Arrow schema, in the order in which Parquet stores them."""
    roots = (Column((f.name,), at, (), f.type, f.metadata or {}) for at, f in enumerate(schema))
    return [leaf for root in roots for leaf in _columns_in(schema[root.position], root)]


def columns_by_name(columns: Sequence[Column]) -> dict[str, Column]:
    """Map each unambiguous name to its column. A column "a.b" hides the field b of a struct a."""
    top_level = {col.name for col in columns if len(col.path) == 1}
    visible = [col for col in columns if len(col.path) == 1 or col.name not in top_level]
    counts = collections.Counter(col.name for col in visible)
    return {col.name: col for col in visible if counts[col.name] == 1}


def _columns_in(field: Any, column: Column) -> Iterator[Column]:
    """Yield the leaves under `field`. `column` has the field's type, path and enclosing lists."""
    pa, kind = required("pyarrow"), column.type
    if isinstance(kind, pa.FixedShapeTensorType):
        shape = [kind.shape[axis] for axis in kind.permutation or range(len(kind.shape))]
        yield replace(column, axes=(*column.axes, *shape), type=kind.value_type)
    elif isinstance(kind, pa.BaseExtensionType):
        stored = replace(column, type=kind.storage_type, extension=kind.extension_name)
        yield from _columns_in(field, stored)
    elif pa.types.is_dictionary(kind):
        yield from _columns_in(field, replace(column, type=kind.value_type))
    elif pa.types.is_struct(kind):
        for child in kind:
            path = (*column.path, child.name)
            yield from _columns_in(
                child, replace(column, path=path, type=child.type, extension=None)
            )
    elif pa.types.is_map(kind):
        entries = replace(column, axes=(*column.axes, None), type=kind.field(0).type)
        yield from (replace(child, extension="map") for child in _columns_in(field, entries))
    elif hasattr(kind, "value_field"):  # any kind of list
        items, axes = kind.value_field, (*column.axes, getattr(kind, "list_size", None))
        yield from _columns_in(items, replace(column, axes=axes, type=items.type, extension=None))
    else:
        # If no imported package has registered an extension type, only the metadata names it.
        name = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
        yield replace(column, extension=column.extension or name or None)
