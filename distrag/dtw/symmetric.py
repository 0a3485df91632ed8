"""A collection against itself: the tiles on and above the diagonal, each of which is used twice.

A tile has to wait for the later of its two bands. Those of a large matrix wait in scratch files.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, Dense, Ragged
from distrag.device import to_host
from distrag.dtw import blocks
from distrag.dtw.arguments import Options, work_dtype
from distrag.dtw.tiles import dense_result
from distrag.dtw.tiling import result_divisions, tile_count
from distrag.graph import DenseCollection, RaggedCollection
from distrag.graph.plans import repartition
from distrag.graph.plans.base import Plan
from distrag.graph.plans.selection import EVERYTHING, VALUES_ONLY
from distrag.graph.runtime import config
from distrag.graph.runtime.calls import Call, Fusion
from distrag.graph.runtime.scratch import Scratch, ScratchChunk
from distrag.graph.runtime.tokens import token_of
from distrag.store import Depth

_MOST_PARTITIONS_IN_MEMORY = 4

_Block: TypeAlias = NDArray[Any] | ScratchChunk


def cdist(x: RaggedCollection, options: Options) -> DenseCollection:
    """Plan the value of every row against every row."""
    dtype, size = work_dtype(x.dtype, x.dtype), len(x)
    most_values = max(config.partition_bytes() // dtype.itemsize, 1)
    bands = repartition.with_divisions(x._plan, cuts := _cuts(x._plan, math.isqrt(most_values)))
    token, count = token_of(bands.token, astuple(options)), bands.npartitions
    scratch = Scratch.lasting() if size**2 > _MOST_PARTITIONS_IN_MEMORY * most_values else None
    sides = [bands.call(band, VALUES_ONLY) for band in range(count)]
    tiles = {
        (i, j): Call(
            (f"{bands.name}-dtw", scratch.name if scratch else token, i, j),
            _tile,
            (scratch, (i, j), options, sides[i], *[sides[j]] * (i < j)),
            Fusion.NEVER,
        )
        for i, j in itertools.combinations_with_replacement(range(count), 2)
    }
    own_tiles = ([tiles[min(i, j), max(i, j)] for j in range(count)] for i in range(count))
    rows_of_blocks = [
        Call(("band", token, i), _blocks_of_band, (i, *own), Fusion.BARRIER)
        for i, own in enumerate(own_tiles)
    ]
    divisions, _ = result_divisions(x._plan, x._plan, max(most_values // size, 1))
    ends = np.union1d(cuts, divisions).tolist()
    result, labels = repartition.with_divisions(bands, ends), EVERYTHING._replace(depth=Depth.ATTRS)
    recipes = []
    for index, (start, stop) in enumerate(itertools.pairwise(ends)):
        band = np.searchsorted(cuts, start, side="right") - 1
        rows = range(start - cuts[band], stop - cuts[band])
        recipes.append((_rows_of, rows_of_blocks[band], rows, result.call(index, labels)))
    tiled = dense_result([result], "dtw-join", (token, ends), dtype, (size,), recipes)._plan
    return DenseCollection(
        repartition.FixedDivisions(tiled, astuple(options), divisions, [x._plan])
    )


def _cuts(plan: Plan, most_rows: int) -> list[int]:
    """Cut bands with about equally many frames, whose rows and tiles fit in a partition."""
    rows, frames = repartition.running_cost(plan, lambda index: plan.row_items(index) + 1.0)
    tiles = tile_count(frames[-1] ** 2 * math.prod(plan.schema.dense_shape) / 2)
    count = max(math.isqrt(2 * tiles), math.ceil(plan.nbytes.sum() / config.partition_bytes()))
    even = repartition.choose_divisions(rows, frames, npartitions=min(count, rows[-1])).tolist()
    return [0] + [
        start + (stop - start) * piece // pieces
        for start, stop in itertools.pairwise(even)
        for pieces in [-((start - stop) // most_rows)]
        for piece in range(1, pieces + 1)
    ]


def _tile(
    scratch: Scratch | None,
    place: tuple[int, int],
    options: Options,
    x: Ragged,
    y: Ragged | None = None,
) -> list[_Block]:
    """Return the block, and, off the diagonal, its transpose."""
    block = to_host(blocks.self_cdist(x, options) if y is None else blocks.cdist(x, y, options))
    turns = {place[::-1]: block.T, place: block}
    return [
        own if scratch is None else scratch.keep(f"{i}-{j}", Dense(own))
        for (i, j), own in sorted(turns.items())
    ]


def _blocks_of_band(band: int, *tiles: list[_Block]) -> list[_Block]:
    return [tile[column < band] for column, tile in enumerate(tiles)]


def _rows_of(band: Sequence[_Block], rows: range, labels: Chunk) -> Chunk:
    pieces = [
        block.read(rows).values
        if isinstance(block, ScratchChunk)
        else block[rows.start : rows.stop]
        for block in band
    ]
    return labels._like(np.hstack(pieces))
