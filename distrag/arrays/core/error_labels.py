"""Naming a row or a list in an error, by the number that the user knows it by."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

_place: ContextVar[tuple[int, Any] | None] = ContextVar("place", default=None)


@contextlib.contextmanager
def in_partition(index: int, rows: Any) -> Iterator[None]:
    """Say that chunks come from a partition, and what their rows' numbers are, if that is known."""
    token = _place.set((index, rows))
    try:
        yield
    finally:
        _place.reset(token)


def list_name(axis: int, number: int) -> str:
    """Name one of a chunk's lists along `axis`."""
    name = f"{'row' if axis == 1 else 'list'} {number}"
    if (place := _place.get()) is None:
        return name
    index, rows = place
    return (
        f"row {rows[number]}" if axis == 1 and rows is not None else f"{name} of partition {index}"
    )


def row_name(number: int) -> str:
    """Name one of a chunk's rows."""
    return list_name(1, number)
