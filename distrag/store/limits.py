"""Limits on what a store may hold, which are checked on writing and on opening a manifest.

They are far above any real use. They keep sums of sizes within int64, even for a bad manifest.
"""

from __future__ import annotations

from distrag.arrays import Schema

MAX_AXES = 32
MAX_PARTITIONS = 1_000_000
MAX_BYTES_IN_AN_ARRAY = 1 << 40
"""For one partition, and so for one row. It also limits the number of items on each axis."""
MAX_CHUNKS_IN_AN_ARRAY = 1 << 24


def require_at_most(limit: int, count: int, what: str) -> None:
    """Raise `ValueError` if `count` is above `limit`. `what` names the things counted."""
    if count > limit:
        raise ValueError(f"Expected at most {limit:,} {what}, got {count:,}.")


def check_schema(schema: Schema) -> None:
    """Raise `ValueError` if there are too many axes, or if a single item is too large."""
    for column in schema.by_column.values():
        axes = 1 + column.ragged_axes + len(column.dense_shape)
        require_at_most(MAX_AXES, axes, "axes in a store")
        require_at_most(MAX_BYTES_IN_AN_ARRAY, column.item_bytes, "bytes in a row")


def check_part(sizes: tuple[int, ...], schema: Schema) -> None:
    """Raise `ValueError` if a partition with `sizes` items on its axes is too large."""
    size = max(sizes[-1] * schema.item_bytes, *sizes)
    require_at_most(MAX_BYTES_IN_AN_ARRAY, size, "bytes in a partition, and so in a row")


def check_partitions(count: int) -> None:
    """Raise `ValueError` if a version would have too many partitions."""
    require_at_most(MAX_PARTITIONS, count, "partitions (join some with repartition or compact)")
