"""`table`, which makes a table of columns that are in memory or lazy."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from distrag.arrays import Table
from distrag.arrays.methods import Backend
from distrag.arrays.methods.tables import table_of, with_column
from distrag.graph import TableCollection


def table(columns: Mapping[str, Any], *, on: str | None = "key") -> Table | TableCollection | Any:
    """Make a table of named columns, with the rows in the order of the first.

    The result is a `TableCollection` if any column is lazy, and otherwise a `Table`. It has the
    attributes of all columns, which must agree where they share a name.

    Parameters
    ----------
    columns
        Each is a `Ragged`, a `CSR`, a plain array with an entry for each row, or a collection.
    on
        The attribute by which rows are paired. Unless two columns have the same keys in the same
        order, each must have every key exactly once, or this call raises `KeyError`. With None, or
        if no column has a ``key``, rows are paired by position. A plain array always is.

    Examples
    --------
    >>> from distrag import Ragged
    >>> feats = Ragged.from_nested([[0.5], [1.5, 2.5]], row_attrs={"key": ["a", "b"]})
    >>> tokens = Ragged.from_nested([[9], [7, 8]], row_attrs={"key": ["b", "a"]})
    >>> table({"feats": feats, "tokens": tokens})["tokens"].tolist()
    [[7, 8], [9]]
    """
    if not isinstance(columns, Mapping) or not columns:
        raise TypeError(f"Expected a dict of one or more columns by name, got {columns!r:.200}.")
    keyed = {name: on in c.row_attrs for name, c in columns.items() if isinstance(c, Backend)}
    if on is None or (on == "key" and not any(keyed.values())):
        on = None
    elif len(columns) > 1 and not (keyed and all(keyed.values())):
        lacking = [name for name, has_key in keyed.items() if not has_key] or list(columns)
        raise KeyError(
            f"Expected the attribute {on!r} in every column, but {lacking} lack it. To pair the "
            "rows by position, pass on=None."
        )
    (name, first), *others = columns.items()
    result = table_of(name, first, {})
    for name, column in others:
        by = on if name in keyed and on in result.row_attrs else None
        result = with_column(result, name, column, by, is_one_to_one=True)
    return result
