"""Choose the schema that Arrow tables are converted to, from their column types alone.

A data set's files seldom have exactly the same types: one has a null among its integers, another
has only nulls, a third has wider integers. `common_schema` finds a schema that holds them all.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distrag.arrays import Schema
from distrag.arrays.core.schema import describe_shape, dtype_name
from distrag.arrays.core.validation import at_least
from distrag.formats.extras import required

FrameShape = int | Sequence[int] | None

# Other extension types change what their storage means, as pandas' periods do with integers.
_PLAIN_EXTENSIONS = (None, "awkward")
_NUMPY_NAMES = {"halffloat": "float16", "float": "float32", "double": "float64"}


@dataclass(frozen=True)
class Column:
    """A column of a table or, if that holds structs, one of their fields."""

    path: tuple[str, ...]
    """The table's column, then the field at each level of structs."""
    position: int
    """The index of the table's column."""
    axes: tuple[int | None, ...]
    """The size of each level of lists, or None if it may vary."""
    type: Any
    """The Arrow type inside the lists."""
    extension: str | None = None
    """The name of any type that gives `type` another meaning: an extension type, or a map."""
    has_nulls: bool = False
    is_blank: bool = False
    """Whether it holds only nulls and empty lists, so that its type means nothing."""

    @property
    def name(self) -> str:
        """Such as ``"label"`` or ``"audio.array"``."""
        return ".".join(self.path)

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """The NumPy type for numbers, booleans, text and times, and None for anything else."""
        pa, kind = required("pyarrow"), self.type
        if self.extension not in _PLAIN_EXTENSIONS:
            return None
        if kind in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
            return np.dtype(str)
        if pa.types.is_timestamp(kind):
            return np.dtype(f"datetime64[{kind.unit}]")
        if pa.types.is_duration(kind):
            return np.dtype(f"timedelta64[{kind.unit}]")
        if pa.types.is_date(kind):
            return np.dtype("datetime64[D]" if kind == pa.date32() else "datetime64[ms]")
        if pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_():
            return np.dtype(_NUMPY_NAMES.get(str(kind), str(kind)))
        return None

    @property
    def zone(self) -> str | None:
        """The time zone, if it holds times that have one."""
        return getattr(self.type, "tz", None)

    @property
    def holds_numbers(self) -> bool:
        """Whether its items are numbers or booleans."""
        return self.dtype is not None and self.dtype.kind in "biuf"

    @property
    def can_be_attr(self) -> bool:
        """Whether it holds one number, boolean, text or time for each row."""
        return not self.axes and self.dtype is not None

    def attr_dtype(self) -> np.dtype[Any]:
        """Return `dtype`, or raise if the column cannot be an attribute."""
        if not self.can_be_attr:
            raise TypeError(
                f"Expected numbers, booleans, text or times in an attribute, but the column "
                f"{self.name!r} is {self.describe()}. Leave it out."
            )
        return np.dtype(self.dtype)

    def describe(self) -> str:
        """Name the type in an error."""
        items, shape = str(self.extension or self.type), describe_shape(("rows", *self.axes))
        return f"lists of {items} in the shape {shape}" if self.axes else items


@dataclass(frozen=True)
class Chosen:
    """The columns to read from one table."""

    values: Column
    attrs: Mapping[str, Column]
    others: frozenset[str]
    """The table's other columns that do not hold lists."""

    @classmethod
    def of(
        cls,
        schema: Any,
        column: str,
        row_attrs: Sequence[str] | None,
        with_nulls: Callable[[Column], Column],
    ) -> Chosen:
        """Pick from an Arrow schema. `with_nulls` fills in what is known of a column's nulls."""
        columns = columns_of(schema)
        by_name = columns_by_name(columns)
        values = with_nulls(_named(column, by_name, columns))
        if not (values.holds_numbers or values.is_blank):
            raise TypeError(
                f"Expected numbers or lists of them in {column!r}, got "
                f"{values.extension or values.type}."
            )
        parents = (), values.path[:-1]
        if row_attrs is None:
            beside = (own for own in by_name.values() if own.path[:-1] in parents)
            attrs = [own for own in beside if own.can_be_attr and own.name != column]
        else:
            attrs = [_named(name, by_name, columns) for name in row_attrs]
        for attr in attrs:
            attr.attr_dtype()
        scalars = (own for own in columns if not own.axes and own.name != column)
        others = frozenset(own.name if own.path[:-1] in parents else own.path[0] for own in scalars)
        return cls(values, {own.name: with_nulls(own) for own in attrs}, others)


def columns_of(schema: Any) -> list[Column]:
    """List an Arrow schema's columns with their structs taken apart, in the order of Parquet's."""
    return [
        column
        for position, field in enumerate(schema)
        for column in _columns_in(field, Column((field.name,), position, (), field.type))
    ]


def columns_by_name(columns: Sequence[Column]) -> dict[str, Column]:
    """Index the columns whose names are unambiguous. A column "a.b" hides the field b of a."""
    whole = {own.name for own in columns if len(own.path) == 1}
    visible = [own for own in columns if len(own.path) == 1 or own.name not in whole]
    counts = collections.Counter(own.name for own in visible)
    return {own.name: own for own in visible if counts[own.name] == 1}


def names_to_keep(given: Iterable[str] | None, option: str) -> list[str] | None:
    """Return the columns that an option lists. Constructors take values under the same name."""
    if isinstance(given, Mapping):
        raise TypeError(
            f"Expected {option} to list the columns to keep, got a mapping. To add attributes, "
            f"call with_{option} on the result."
        )
    return None if given is None else [given] if isinstance(given, str) else list(given)


def common_schema(
    tables: Mapping[str, Chosen], frame_shape: FrameShape, *, needs_all_attrs: bool
) -> Schema:
    """Return a schema that holds the rows of all tables, whose names are for errors.

    An attribute that some table lacks, or whose types disagree, is left out. With
    `needs_all_attrs`, types that disagree are an error.
    """
    values = {table: chosen.values for table, chosen in tables.items()}
    ragged_axes, dense_shape = _common_axes(values, frame_shape)
    attrs = []
    for name in sorted(set.intersection(*(set(chosen.attrs) for chosen in tables.values()))):
        with contextlib.nullcontext() if needs_all_attrs else contextlib.suppress(ValueError):
            dtype = _attr_dtype({table: chosen.attrs[name] for table, chosen in tables.items()})
            attrs.append((name, dtype_name(dtype)))
    return Schema(_values_dtype(values), ragged_axes, dense_shape, tuple(attrs))


def with_a_blank(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type for an attribute that has a null: integers and booleans become floats."""
    return np.dtype(np.float64) if dtype.kind in "biu" else dtype


def is_tensor(kind: Any) -> bool:
    """Tell whether an Arrow type is ``fixed_shape_tensor``."""
    return isinstance(kind, required("pyarrow").FixedShapeTensorType)


def _attr_dtype(columns: Mapping[str, Column]) -> np.dtype[Any]:
    """Return the type of an attribute, given its column in each table."""

    def family(column: Column) -> object:
        return column.holds_numbers or (np.dtype(column.dtype).kind, column.zone is None)

    typed = _telling(columns)
    _require_same(typed, "type", family, "Leave it out of row_attrs.")
    dtype = _widest(typed.values())
    return with_a_blank(dtype) if any(column.has_nulls for column in columns.values()) else dtype


def _columns_in(field: Any, column: Column) -> Iterator[Column]:
    """Yield the columns under `field`. `column` has the field's type, and what lies around it."""
    pa, kind = required("pyarrow"), column.type
    if is_tensor(kind):
        shape = [kind.shape[axis] for axis in kind.permutation or range(len(kind.shape))]
        yield replace(column, axes=(*column.axes, *shape), type=kind.value_type)
    elif isinstance(kind, pa.BaseExtensionType):
        stored = replace(column, type=kind.storage_type, extension=kind.extension_name)
        yield from _columns_in(field, stored)
    elif pa.types.is_dictionary(kind):
        yield from _columns_in(field, replace(column, type=kind.value_type))
    elif pa.types.is_struct(kind):
        for own in kind:
            path = (*column.path, own.name)
            yield from _columns_in(own, replace(column, path=path, type=own.type, extension=None))
    elif pa.types.is_map(kind):
        entries = replace(column, axes=(*column.axes, None), type=kind.field(0).type)
        yield from (replace(own, extension="map") for own in _columns_in(field, entries))
    elif hasattr(kind, "value_field"):  # any kind of list
        items, axes = kind.value_field, (*column.axes, getattr(kind, "list_size", None))
        yield from _columns_in(items, replace(column, axes=axes, type=items.type, extension=None))
    else:
        # An extension type that no imported package defines leaves its name in the metadata.
        name = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
        yield replace(column, extension=column.extension or name or None)


def _named(name: str, by_name: Mapping[str, Column], columns: Sequence[Column]) -> Column:
    if name in by_name:
        return by_name[name]
    names = [column.name for column in columns]
    if name in names:
        raise KeyError(f"Expected one column named {name!r}, got {names.count(name)}. Rename them.")
    if fields := [own for own in names if own.startswith(f"{name}.")]:
        raise TypeError(f"Expected plain values in {name!r}, got structs. Name one of {fields}.")
    raise KeyError(f"Expected the name of one of the columns {names}, got {name!r}.")


def _telling(columns: Mapping[str, Column]) -> dict[str, Column]:
    """Keep the columns that are not blank. If all are, keep the one that says most."""
    if typed := {table: column for table, column in columns.items() if not column.is_blank}:
        return typed
    null = required("pyarrow").null()
    return dict([max(columns.items(), key=lambda own: (len(own[1].axes), own[1].type != null))])


def _widest(columns: Iterable[Column]) -> np.dtype[Any]:
    dtypes = {np.dtype(column.dtype) for column in columns}
    dtype: np.dtype[Any] = np.result_type(*dtypes)
    if dtype.kind == "f" and all(own.kind != "f" for own in dtypes):
        return np.dtype(np.int64)  # NumPy makes floats of uint64 beside signed integers
    return dtype


def _values_dtype(columns: Mapping[str, Column]) -> np.dtype[Any]:
    typed = _telling(columns)
    if not all(column.holds_numbers for column in typed.values()):  # there is no value at all
        return np.dtype(np.float64)
    # The precision of floats is a choice, and widening it would double the size of everything.
    floats = {table: own for table, own in typed.items() if np.dtype(own.dtype).kind == "f"}
    remedy = "Read them apart, convert one with astype, and concatenate."
    _require_same(floats, "dtype", lambda column: column.dtype, remedy)
    return _widest(typed.values())


def _common_axes(
    columns: Mapping[str, Column], frame_shape: FrameShape
) -> tuple[int, tuple[int, ...]]:
    """Return the number of ragged axes, and the dense shape."""
    typed, remedy = _telling(columns), "Read them apart."
    _require_same(typed, "levels of lists", lambda column: len(column.axes), remedy)
    first = next(iter(typed.values()))
    if frame_shape is not None:
        sizes = frame_shape if isinstance(frame_shape, Iterable) else [frame_shape]
        shape = tuple(at_least(1, size, "each size in frame_shape") for size in sizes)
        if first.type == required("pyarrow").null():  # empty lists do not show how deep they go
            return max(len(first.axes) - len(shape), 1), shape
        if len(shape) > len(first.axes):
            raise ValueError(
                f"Expected frame_shape to have no more axes than {first.name!r} has levels of "
                f"lists, {len(first.axes)}, got {shape}."
            )
        return len(first.axes) - len(shape), shape
    # The dense axes are the innermost ones whose size is fixed in every table.
    ragged_axes = len(first.axes)
    while ragged_axes and all(own.axes[ragged_axes - 1] is not None for own in typed.values()):
        ragged_axes -= 1
    remedy = "Read them apart, or make an axis ragged by leaving it out of frame_shape."
    _require_same(typed, "dense axes", lambda own: own.axes[ragged_axes:], remedy)
    return ragged_axes, tuple(size or 0 for size in first.axes[ragged_axes:])


def _require_same(
    columns: Mapping[str, Column], what: str, key: Callable[[Column], object], remedy: str
) -> None:
    tables = list(columns)
    for table in tables[1:]:
        first, other = columns[tables[0]], columns[table]
        if key(first) != key(other):
            raise ValueError(
                f"{table}: Expected the {what} of {tables[0]}, where {first.name!r} is "
                f"{first.describe()}, got {other.describe()}. {remedy}"
            )
