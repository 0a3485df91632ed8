"""`Table`, several columns for the same rows, in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from distrag.arrays.core.chunk import public_form
from distrag.arrays.core.table_chunk import TableChunk
from distrag.arrays.core.validation import integers, row_positions
from distrag.arrays.eager import EagerRows, first_row
from distrag.arrays.methods.tables import TableMethods
from distrag.arrays.steps import long_format


class Table(TableChunk, EagerRows, TableMethods):
    """Named columns with the same rows, and those rows' attributes. `table` makes one.

    A column is a `Ragged`, a `CSR` or a plain array.

    Examples
    --------
    >>> import distrag as dr
    >>> tokens = dr.Ragged.from_nested([[7, 8], [9]], row_attrs={"key": ["a", "b"]})
    >>> t = dr.table({"tokens": tokens, "weight": [0.5, 2.0]})
    >>> t.columns, t[1:]["tokens"].tolist(), t.sort_by("key", descending=True)["weight"]
    (['tokens', 'weight'], [[9]], array([2. , 0.5]))
    """

    __slots__ = ()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("Make a table with distrag.table({name: column, ...}).")

    def to_long(self) -> Any:
        """Return a pandas DataFrame with a line for each frame, which undoes `from_long`.

        The ragged columns must have equal lengths. Attributes and dense columns are repeated.
        """
        return long_format.to_long(self)

    def _column(self, name: str) -> Any:
        return public_form(self._chunks[name]._labelled(self._row_attrs))

    def _with_columns(self, names: Sequence[str]) -> Any:
        return self._of(self._labels, {name: self._chunks[name] for name in names})

    def _row(self, position: int) -> dict[str, NDArray[Any]]:
        row = self._rows(range(position, position + 1))
        return {name: first_row(column) for name, column in row._chunks.items()}

    def _take_positions(self, positions: Any) -> Any:
        return self._take_rows(row_positions(integers(positions, "indices"), len(self)))
