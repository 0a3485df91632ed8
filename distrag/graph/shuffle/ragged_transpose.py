"""Ragged operations in which each output row takes values from every input partition.

A row cannot be split across partitions, so they raise if a row would be larger than a partition.
"""

from __future__ import annotations

import itertools

import numpy as np
from dask.utils import format_bytes
from numpy.typing import NDArray

from distrag.arrays import Chunk, assemble, empty_chunk
from distrag.arrays.steps import Effect, Step, axes
from distrag.device import namespace
from distrag.graph.plans import repartition
from distrag.graph.plans.base import Plan, Sizes
from distrag.graph.plans.blockwise import InPartition, on_device, place_of
from distrag.graph.plans.recipes import FromRecipes
from distrag.graph.plans.selection import VALUES_ONLY
from distrag.graph.runtime import config
from distrag.graph.runtime.calls import Call, Fusion
from distrag.graph.runtime.piece_files import Pieces
from distrag.graph.runtime.tokens import token_of
from distrag.graph.shuffle.exchange import Exchange
from distrag.graph.shuffle.gather import coalesced


def as_one_row(source: Plan) -> Plan:
    """Add a leading axis: the result has one row, whose items are the rows of `source`."""
    size, step = _checked_size(source, rows=1), Step(Effect.ROWS, axes.as_one_row)
    whole = repartition.pick_partitions(source, [range(source.npartitions)])
    schema = step(empty_chunk(source.schema)).schema
    sizes = Sizes(np.array([1]), np.array([size // max(schema.item_bytes, 1)]))
    recipe = step, whole.call(0, VALUES_ONLY)
    return FromRecipes(f"{source.name}-as-one-row", step, schema, sizes, [recipe], inputs=[whole])


def transpose(source: Plan, width: int, *, pad: bool) -> Plan:
    """Swap axes 0 and 1. `width` is the length of the longest row.

    Each input partition is transposed alone, and sends each output partition a range of its rows.
    """
    size, (source,) = _checked_size(source, rows=width), coalesced(source)
    count = max(min(-(-size // config.partition_bytes()), width), 1)
    cuts = np.arange(count + 1) * width // count
    step = Step(Effect.ROWS, axes.transpose, {"pad": pad, "width": width})
    name, token = f"{source.name}-transpose", token_of(source.token, step, cuts)
    sources = []
    for index in range(source.npartitions):
        arguments = place_of(source, index), on_device(source.call(index, VALUES_ONLY))
        turned = Call((name, token, "alone", index), InPartition(step), arguments)
        sources.append(Call((name, token, "pieces", index), _pieces, (turned, cuts)))
    exchange = Exchange(name, token, sources, is_small=source.fits_in_a_partition)
    recipes = [
        (_side_by_side, exchange.received(index, on_device=True), stop - start)
        for index, (start, stop) in enumerate(itertools.pairwise(cuts.tolist()))
    ]
    schema = Step(Effect.ROWS, axes.transpose, {"pad": pad})(empty_chunk(source.schema)).schema
    sizes = Sizes(np.diff(cuts), np.full(count, size // count // max(schema.item_bytes, 1)))
    return FromRecipes(
        name, (step, cuts), schema, sizes, recipes, Fusion.UNLESS_SHARED, inputs=[source]
    )


def _pieces(transposed: Chunk, cuts: NDArray[np.int64]) -> list[Pieces]:
    return [Pieces(transposed, cuts)]


def _side_by_side(pieces: Chunk, rows: int) -> Chunk:
    """Concatenate along axis 1 some pieces of `rows` rows each, which lie one after another."""
    if not rows:
        return pieces
    by_row = namespace(pieces.values).arange(len(pieces)).reshape(-1, rows).T.ravel()
    ordered = pieces._take_rows(by_row)
    outer, *inner = ordered.ragged_shape.layers
    return assemble(ordered.values, [outer[:: len(pieces) // rows].copy(), *inner], {})


def _checked_size(source: Plan, rows: int) -> int:
    """Return the size of `source`, or raise if it would not fit in `rows` partitions."""
    limit = config.partition_bytes() * max(rows, 1)
    size = int(source.value_bytes.sum())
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
