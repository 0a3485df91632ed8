"""A limit on the shape that a sparse file may declare."""

from __future__ import annotations

_MAX_EMPTY_ROWS = 1 << 28


def require_rows_in_proportion(rows: int, entries: int) -> None:
    """Raise ValueError if a file declares vastly more rows than entries.

    Even an empty row takes 8 bytes in ``indptr``, so a file of a few bytes could otherwise fill
    memory or a disk.
    """
    if rows - entries > _MAX_EMPTY_ROWS:
        raise ValueError(
            f"expected at most {_MAX_EMPTY_ROWS:,} more rows than entries, since even an empty "
            f"row takes memory, got {rows:,} rows for {entries:,} entries. Check the declared "
            "shape, number the rows without gaps, or use the transpose."
        )
