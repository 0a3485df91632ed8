"""Choose the distrag schema for one or more Arrow tables, from their column types alone.

The files of a data set seldom have exactly the same types: one has a null among its integers,
another has only nulls, a third has wider integers. `common_schema` finds a schema that can hold
them all.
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


@dataclass(frozen=True)
class ChosenColumns:
    """The columns of one table that become the values and the row attributes."""

    values: Column
    attrs: Mapping[str, Column]
    others: frozenset[str]
    """The names of all columns without lists, but for the values. Users expect these to be kept."""

    @classmethod
    def of(
        cls,
        schema: Any,
        column: str,
        row_attrs: Sequence[str] | None,
        with_nulls: Callable[[Column], Column],
    ) -> ChosenColumns:
        """Choose from an Arrow schema, or raise if a named column is missing or unsuitable.

        If `row_attrs` is None, all suitable columns at the top level or in the same struct as
        `column` are chosen. `with_nulls` returns a column with `has_nulls` and `has_no_values` set.
        """
        columns = columns_of(schema)
        by_name = columns_by_name(columns)
        values = with_nulls(_named(column, by_name, columns))
        if not (values.holds_numbers or values.has_no_values):
            found = values.extension or values.type
            raise TypeError(f"Expected numbers or lists of them in {column!r}, got {found}.")
        parents = (), values.path[:-1]
        if row_attrs is None:
            siblings = (col for col in by_name.values() if col.path[:-1] in parents)
            attrs = [col for col in siblings if col.can_be_attr and col.name != column]
        else:
            attrs = [_named(name, by_name, columns) for name in row_attrs]
        for attr in attrs:
            attr.attr_dtype()  # raises if the column cannot be an attribute
        scalars = (col for col in columns if not col.axes and col.name != column)
        others = frozenset(col.name if col.path[:-1] in parents else col.path[0] for col in scalars)
        return cls(values, {col.name: with_nulls(col) for col in attrs}, others)


def columns_of(schema: Any) -> list[Column]:
    """Return the leaves of an Arrow schema, in the order in which Parquet stores them."""
    roots = (Column((field.name,), at, (), field.type) for at, field in enumerate(schema))
    return [leaf for root in roots for leaf in _columns_in(schema[root.position], root)]


def columns_by_name(columns: Sequence[Column]) -> dict[str, Column]:
    """Map each unambiguous name to its column. A column "a.b" hides the field b of a struct a."""
    top_level = {col.name for col in columns if len(col.path) == 1}
    visible = [col for col in columns if len(col.path) == 1 or col.name not in top_level]
    counts = collections.Counter(col.name for col in visible)
    return {col.name: col for col in visible if counts[col.name] == 1}


def names_to_keep(given: Iterable[str] | None, option: str) -> list[str] | None:
    """Return the column names in the option ``row_attrs`` or ``col_attrs`` as a list, or None.

    A mapping raises TypeError. It is a likely mistake, since constructors such as `Ragged` take one
    under the same name.
    """
    if isinstance(given, Mapping):
        raise TypeError(
            f"Expected {option} to list the columns to keep, got a mapping. To add attributes, "
            f"call with_{option} on the result."
        )
    if given is None:
        return None
    return [given] if isinstance(given, str) else list(given)


def common_schema(
    tables: Mapping[str, ChosenColumns], frame_shape: FrameShape, *, needs_all_attrs: bool
) -> Schema:
    """Return a schema that can hold the rows of all `tables`, whose keys name them in errors.

    An attribute that some table lacks is left out. So is one whose types are incompatible, unless
    `needs_all_attrs` makes that a ValueError.
    """
    values = {table: chosen.values for table, chosen in tables.items()}
    ragged_axes, dense_shape = _common_axes(values, frame_shape)
    attrs = []
    for name in sorted(set.intersection(*(set(chosen.attrs) for chosen in tables.values()))):
        with contextlib.nullcontext() if needs_all_attrs else contextlib.suppress(ValueError):
            dtype = _attr_dtype({table: chosen.attrs[name] for table, chosen in tables.items()})
            attrs.append((name, dtype_name(dtype)))
    return Schema(_values_dtype(values), ragged_axes, dense_shape, tuple(attrs))


def nullable_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype for an attribute with a null: integers and booleans become float64."""
    return np.dtype(np.float64) if dtype.kind in "biu" else dtype


def _attr_dtype(columns: Mapping[str, Column]) -> np.dtype[Any]:
    """Return the type of an attribute, given its column in each table."""

    def family(column: Column) -> object:
        return column.holds_numbers or (np.dtype(column.dtype).kind, column.zone is None)

    typed = _informative(columns)
    _require_same(typed, "type", family, "Leave it out of row_attrs.")
    dtype = _widest(typed.values())
    return nullable_dtype(dtype) if any(column.has_nulls for column in columns.values()) else dtype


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


def _named(name: str, by_name: Mapping[str, Column], columns: Sequence[Column]) -> Column:
    """Return the column called `name`, or raise an error that says why there is none."""
    if name in by_name:
        return by_name[name]
    names = [column.name for column in columns]
    if name in names:
        raise KeyError(f"Expected one column named {name!r}, got {names.count(name)}. Rename them.")
    if fields := [field for field in names if field.startswith(f"{name}.")]:
        raise TypeError(f"Expected plain values in {name!r}, got structs. Name one of {fields}.")
    raise KeyError(f"Expected the name of one of the columns {names}, got {name!r}.")


def _informative(columns: Mapping[str, Column]) -> dict[str, Column]:
    """Return the columns that hold values. If none does, return the one with the fullest type."""
    if typed := {table: column for table, column in columns.items() if not column.has_no_values}:
        return typed
    null = required("pyarrow").null()
    best = max(columns, key=lambda table: (len(columns[table].axes), columns[table].type != null))
    return {best: columns[best]}


def _widest(columns: Iterable[Column]) -> np.dtype[Any]:
    dtypes = {np.dtype(column.dtype) for column in columns}
    dtype: np.dtype[Any] = np.result_type(*dtypes)
    if dtype.kind == "f" and all(part.kind != "f" for part in dtypes):
        return np.dtype(np.int64)  # NumPy would promote uint64 and a signed integer to float64
    return dtype


def _values_dtype(columns: Mapping[str, Column]) -> np.dtype[Any]:
    typed = _informative(columns)
    if not all(column.holds_numbers for column in typed.values()):  # there is no value at all
        return np.dtype(np.float64)
    # Floats are not widened silently, since that could double the size of the whole data set.
    floats = {table: col for table, col in typed.items() if np.dtype(col.dtype).kind == "f"}
    remedy = "Read them separately, convert one with astype, and concatenate."
    _require_same(floats, "dtype", lambda column: column.dtype, remedy)
    return _widest(typed.values())


def _common_axes(
    columns: Mapping[str, Column], frame_shape: FrameShape
) -> tuple[int, tuple[int, ...]]:
    """Return the number of ragged axes, and the dense shape."""
    typed, remedy = _informative(columns), "Read them separately."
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
    while ragged_axes and all(col.axes[ragged_axes - 1] is not None for col in typed.values()):
        ragged_axes -= 1
    remedy = "Read them separately, or make an axis ragged by leaving it out of frame_shape."
    _require_same(typed, "dense axes", lambda col: col.axes[ragged_axes:], remedy)
    return ragged_axes, tuple(size or 0 for size in first.axes[ragged_axes:])


def _require_same(
    columns: Mapping[str, Column], what: str, key: Callable[[Column], object], remedy: str
) -> None:
    """Raise ValueError unless `key` gives the same result for the column of every table."""
    tables = list(columns)
    for table in tables[1:]:
        first, other = columns[tables[0]], columns[table]
        if key(first) != key(other):
            raise ValueError(
                f"{table}: Expected the {what} of {tables[0]}, where {first.name!r} is "
                f"{first.describe()}, got {other.describe()}. {remedy}"
            )
