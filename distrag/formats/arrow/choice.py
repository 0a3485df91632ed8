"""Choose which columns of Arrow tables become values, and which become row attributes."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from distrag.arrays.core.attrs.metadata import Metadata
from distrag.formats.arrow.columns import Column, columns_by_name, columns_of

DEFAULT_COLUMN = "values"

ColumnNames: TypeAlias = list[str] | tuple[str, ...]


class Request(NamedTuple):
    """The columns to read from every table."""

    values: tuple[str, ...]
    is_table: bool
    """Whether the result is a table. If not, `values` has one name."""
    row_attrs: list[str] | None
    """The names of the attributes, or None for all columns that can be one."""

    @classmethod
    def of(
        cls,
        column: str | ColumnNames | None,
        attrs: list[str] | None,
        schemas: Iterable[Any],
    ) -> Request:
        """Interpret a reader's options. The Arrow `schemas` are read only as far as necessary."""
        if isinstance(column, str):
            return cls((column,), False, attrs)
        if column is None:
            tables = map(columns_of, schemas)
            first = next(tables)
            has_default = any(col.path[0] == DEFAULT_COLUMN for col in first)
            if has_default and not any(col.is_table_column for col in first):
                return cls((DEFAULT_COLUMN,), False, attrs)
            return cls(_all_values(itertools.chain([first], tables), attrs or ()), True, attrs)
        names = column if isinstance(column, list | tuple) else ()
        if not names or not all(isinstance(name, str) for name in names):
            raise TypeError(f"Expected a column's name, or a list of some, got {column!r:.200}.")
        if both := [name for name in names if name in (attrs or ())]:
            raise ValueError(f"Expected {both} in only one of column and row_attrs, got both.")
        return cls(tuple(dict.fromkeys(names)), True, attrs)


@dataclass(frozen=True)
class ChosenColumns:
    """The columns of one table that become the values and the row attributes."""

    values: Mapping[str, Column]
    metadata: Mapping[str, Metadata]
    """The metadata of each of `values`."""
    attrs: Mapping[str, Column]
    scalars: frozenset[str]
    """The names of the other columns without lists. Users expect these to be attributes."""
    unread: Mapping[str, Column]
    """The other columns that have lists, or that were written as columns of a table."""

    @classmethod
    def of(
        cls, schema: Any, request: Request, with_nulls: Callable[[Column], Column]
    ) -> ChosenColumns:
        """Choose from an Arrow schema, or raise if a named column is missing or unsuitable.

        By default, the attributes are all suitable columns at the top level or in the same struct
        as any values. `with_nulls` returns a column with `has_nulls` and `has_no_values` set.
        """
        columns = columns_of(schema)
        by_name = columns_by_name(columns)
        values = {name: with_nulls(_named(name, by_name, columns)) for name in request.values}
        for name, col in values.items():
            if not (col.holds_numbers or col.has_no_values):
                found = col.extension or col.type
                raise TypeError(f"Expected numbers or lists of them in {name!r}, got {found}.")
        parents = {(), *(col.path[:-1] for col in values.values())}
        others = [col for col in columns if col.name not in values]
        scalars = [col for col in others if not _is_for_values(col)]
        if request.row_attrs is None:
            siblings = (c for c in scalars if c.path[:-1] in parents and by_name.get(c.name) is c)
            attrs = [col for col in siblings if col.can_be_attr]
        else:
            attrs = [_named(name, by_name, columns) for name in request.row_attrs]
        for attr in attrs:
            attr.attr_dtype()  # raises if the column cannot be an attribute
        return cls(
            values,
            {name: col.metadata for name, col in values.items()},
            {col.name: with_nulls(col) for col in attrs},
            frozenset(col.name if col.path[:-1] in parents else col.path[0] for col in scalars),
            {col.name: col for col in others if _is_for_values(col) and col not in attrs},
        )


def warn_of_unread_lists(request: Request, tables: Iterable[ChosenColumns]) -> None:
    """Warn the caller of a reader, who has named no column, of those that are left out."""
    unread = {name: col for chosen in tables for name, col in chosen.unread.items()}
    if not unread:
        return
    numbers = [name for name, col in unread.items() if col.holds_numbers]
    if request.is_table or not numbers:
        reason = "values must be numbers or booleans, in every file. Choose with column=."
    else:
        reason = (
            f"there is one named {DEFAULT_COLUMN!r}. For a table, pass "
            f"column={[DEFAULT_COLUMN, *numbers]}, and for that array alone, "
            f"column={DEFAULT_COLUMN!r}."
        )
    warnings.warn(f"The columns {list(unread)} are left out: {reason}", stacklevel=4)


def _is_for_values(column: Column) -> bool:
    return bool(column.axes) or column.is_table_column


def _all_values(tables: Iterable[list[Column]], row_attrs: Sequence[str]) -> tuple[str, ...]:
    """Return the names of the columns that are for values in some table, and numbers in all."""
    every = list(map(columns_by_name, tables))

    def is_chosen(name: str) -> bool:
        found = [columns[name] for columns in every if name in columns]
        are_numbers = all(col.holds_numbers or col.is_untyped for col in found)
        return len(found) == len(every) and are_numbers and any(map(_is_for_values, found))

    if not (names := tuple(n for n in every[0] if n not in row_attrs and is_chosen(n))):
        raise KeyError(
            f"Expected a column named {DEFAULT_COLUMN!r}, or lists of numbers that every file has, "
            f"got the columns {list(every[0])}. Choose with column=. If each line is one "
            "observation, use from_long. To make ids of text, read its column with pandas or "
            "pyarrow, and pass that to tokenize."
        )
    return names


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
