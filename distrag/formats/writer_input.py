"""Helpers shared by the file writers, which take both collections and rows in memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from distrag.graph.collections.rows import LazyRows
from distrag.graph.runtime import streaming


def parts_of(rows: Any) -> Iterator[Any]:
    """Yield the non-empty partitions of `rows` in order, in host memory.

    Rows that are in memory already count as one partition.
    """
    if isinstance(rows, LazyRows):
        parts = streaming.results_in_order(rows._outputs(), prefetch=2)
    else:
        parts = iter([rows.to("cpu")])
    return (part for part in parts if len(part))


def would_lose(path: object, lost: Iterable[str]) -> FileExistsError:
    """Return the error for replacing a file with contents, listed in `lost`, that would be lost."""
    return FileExistsError(
        f"{path} holds {', '.join(lost)}, which the new file would lack. Write to another path, or "
        "remove it first."
    )
