"""Results in which each row needs every partition. They are refused if a row cannot fit one."""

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
    """Make all rows the lists of one row."""
    size = _checked_size(source, rows=1)
    return _on_all_rows(source, Step(Effect.ROWS, axes.as_one_row), 1, size)


def transpose(source: Plan, step: Step, width: int) -> Plan:
    """Make each partition of a band of axis 1, for which it reads every old partition."""
    size = _checked_size(source, rows=width)
    count = max(min(-(-size // config.partition_bytes()), width), 1)
    bands = []
    for start, stop in itertools.pairwise(width * band // count for band in range(count + 1)):
        cut = Step(Effect.LISTS, indexing.index_lists, {"index": (slice(start, stop),)})
        bands.append(_on_all_rows(Blockwise(cut, [source]), step, stop - start, size // count))
    return repartition.concatenate(bands)


def _on_all_rows(source: Plan, step: Step, rows: int, size: int) -> Plan:
    whole = repartition.pick_partitions(source, [range(source.npartitions)])
    schema = step(empty_chunk(source.schema)).schema
    sizes = Sizes(np.array([rows]), np.array([size // max(schema.item_bytes, 1)]))
    name = f"{source.name}-{dashboard_name(step.function)}"
    recipe = step, whole.call(0, VALUES_ONLY)
    return FromRecipes(name, step, schema, sizes, [recipe], inputs=[whole.provenance])


def _checked_size(source: Plan, rows: int) -> int:
    """Return about how many bytes the source has. An estimate is not enough to refuse it."""
    most = config.partition_bytes() * max(rows, 1)
    size = int(source.nbytes.sum())
    if size > most:
        size = int(source.size_table[:, -1].sum()) * source.schema.item_bytes
    if size > most:
        raise ValueError(
            f"Each row of the result would take {format_bytes(size // rows)}, and a row must fit "
            f"in a partition of {format_bytes(config.partition_bytes())}. To keep sources apart "
            "in one collection, use concatenate and its meta_row_splits(); or raise the setting "
            "distrag.partition-size."
        )
    return size
