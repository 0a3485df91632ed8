"""Ragged operations in which each output row takes values from every input partition.

A row cannot be split across partitions, so they raise if a row would be larger than a partition.
"""

from __future__ import annotations

import itertools

import numpy as np
from dask.utils import format_bytes

from distrag.arrays import empty_chunk
from distrag.arrays.steps import Effect, Step, axes, indexing
from distrag.graph.plans import repartition
from distrag.graph.plans.base import FromRecipes, Plan, Sizes, dashboard_name
from distrag.graph.plans.blockwise import Blockwise
from distrag.graph.plans.selection import VALUES_ONLY
from distrag.graph.runtime import config


def as_one_row(source: Plan) -> Plan:
    """Add a leading axis: the result has one row, whose items are the rows of `source`."""
    size = _checked_size(source, rows=1)
    return _on_all_rows(source, Step(Effect.ROWS, axes.as_one_row), 1, size)


def transpose(source: Plan, step: Step, width: int) -> Plan:
    """Swap axes 0 and 1. `width` is the length of the longest row.

    Each output partition covers a range of axis 1, and reads that range of every input partition.
    """
    size = _checked_size(source, rows=width)
    count = max(min(-(-size // config.partition_bytes()), width), 1)
    bands = []
    for start, stop in itertools.pairwise(width * band // count for band in range(count + 1)):
        cut = Step(Effect.LISTS, indexing.index_lists, {"index": (slice(start, stop),)})
        bands.append(_on_all_rows(Blockwise(cut, [source]), step, stop - start, size // count))
    return repartition.concatenate(bands)


def _on_all_rows(source: Plan, step: Step, rows: int, size: int) -> Plan:
    """Plan one partition, of `rows` rows and about `size` bytes, by a step on all rows joined."""
    whole = repartition.pick_partitions(source, [range(source.npartitions)])
    schema = step(empty_chunk(source.schema)).schema
    sizes = Sizes(np.array([rows]), np.array([size // max(schema.item_bytes, 1)]))
    name = f"{source.name}-{dashboard_name(step.function)}"
    recipe = step, whole.call(0, VALUES_ONLY)
    return FromRecipes(name, step, schema, sizes, [recipe], inputs=[whole])


def _checked_size(source: Plan, rows: int) -> int:
    """Return the size of `source`, or raise if it would not fit in `rows` partitions."""
    limit = config.partition_bytes() * max(rows, 1)
    size = int(source.nbytes.sum())
    if size > limit:  # An estimate is no ground for an error, so the source is measured.
        size = int(source.size_table[:, -1].sum()) * source.schema.item_bytes
    if size > limit:
        raise ValueError(
            f"Each row of the result would take {format_bytes(size // rows)}, and a row must fit "
            f"in a partition of {format_bytes(config.partition_bytes())}. To keep sources apart "
            "in one collection, use concatenate and its meta_row_splits(); or raise the setting "
            "distrag.partition-size."
        )
    return size
