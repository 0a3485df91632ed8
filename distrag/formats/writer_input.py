"""What writers do with the rows that they are given, lazy or not."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from distrag.graph import Collection
from distrag.graph.runtime import streaming


def parts_of(rows: Any) -> Iterator[Any]:
    """Yield a collection's partitions that have rows, or rows in memory, as chunks on the host."""
    is_lazy = isinstance(rows, Collection)
    parts = streaming.results_in_order(rows._outputs, prefetch=2) if is_lazy else [rows.to("cpu")]
    return (part for part in parts if len(part))


def would_lose(path: object, lost: Iterable[str]) -> FileExistsError:
    """Make the error for replacing a file that holds more than the rows do."""
    return FileExistsError(
        f"{path} holds {', '.join(lost)}, which the new file would lack. Write to another path, or "
        "remove it first."
    )
