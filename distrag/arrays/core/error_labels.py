"""Name a row or list in an error message by its number in the user's whole collection.

Code that works on one partition counts rows from 0. If the partition starts at row 1000, the user
should read "row 1003" and not "row 3".
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

_partition: ContextVar[tuple[int, Any] | None] = ContextVar("partition", default=None)


@contextlib.contextmanager
def in_partition(index: int, rows: Any) -> Iterator[None]:
    """Within this context, name rows and lists as belonging to partition `index`.

    ``rows[i]`` is the number of the chunk's row i in the collection. `rows` is None if that is
    unknown.
    """
    token = _partition.set((index, rows))
    try:
        yield
    finally:
        _partition.reset(token)


def list_name(axis: int, number: int) -> str:
    """Return a name for list `number` along `axis`: "row 1003", or "list 7 of partition 2"."""
    name = f"row {number}" if axis == 1 else f"list {number}"
    if (partition := _partition.get()) is None:
        return name
    index, rows = partition
    if axis == 1 and rows is not None:
        return f"row {rows[number]}"
    return f"{name} of partition {index}"


def row_name(number: int) -> str:
    """Return a name for a row of the current chunk: "row 1003", or "row 3 of partition 2"."""
    return list_name(1, number)
