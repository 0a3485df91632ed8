"""The most that a store holds. Each is far above real use, and keeps sums within int64."""

from __future__ import annotations

from distrag.arrays import Schema

MAX_AXES = 32
MAX_PARTITIONS = 1_000_000
MAX_BYTES_IN_AN_ARRAY = 1 << 40
"""Of one partition, and so of one row. It bounds the items on each axis too."""
MAX_CHUNKS_IN_AN_ARRAY = 1 << 24


def require_at_most(most: int, count: int, what: str) -> None:
    """Refuse a count above its limit."""
    if count > most:
        raise ValueError(f"Expected at most {most:,} {what}, got {count:,}.")


def check_schema(schema: Schema) -> None:
    """Refuse too many axes, or too large a frame."""
    require_at_most(MAX_AXES, 1 + schema.ragged_axes + len(schema.dense_shape), "axes in a store")
    require_at_most(MAX_BYTES_IN_AN_ARRAY, schema.item_bytes, "bytes in a row")


def check_part(sizes: tuple[int, ...], schema: Schema) -> None:
    """Refuse a partition that is too large, given its number of items on each axis."""
    size = max(sizes[-1] * schema.item_bytes, *sizes)
    require_at_most(MAX_BYTES_IN_AN_ARRAY, size, "bytes in a partition, and so in a row")


def check_partitions(count: int) -> None:
    """Refuse too many partitions."""
    require_at_most(MAX_PARTITIONS, count, "partitions (join some with repartition or compact)")
