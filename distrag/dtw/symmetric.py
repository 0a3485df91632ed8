"""Plan `cdist` of a collection against itself, computing each pair once.

The rows are cut into *bands*, and a *tile* is one band against another. Only the tiles on and above
the diagonal are computed. Tile (i, j) is part of band i of the result and, transposed, of band j,
so it must be kept until both are assembled. For a large matrix, tiles are kept in scratch files.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, Dense, Ragged, Schema
from distrag.device import to_host
from distrag.dtw import blocks
from distrag.dtw.arguments import Options, work_dtype
from distrag.dtw.tiles import RowResult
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

_MAX_PARTITIONS_IN_MEMORY = 4  # the tiles of a larger matrix go to scratch files

_Block: TypeAlias = NDArray[Any] | ScratchChunk


def cdist(x: RaggedCollection, options: Options) -> DenseCollection:
    """Plan the distance of every row against every row."""
    dtype, size = work_dtype(x.dtype, x.dtype), len(x)
    max_values = max(config.partition_bytes() // dtype.itemsize, 1)
    bands = repartition.with_divisions(x._plan, cuts := _cuts(x._plan, math.isqrt(max_values)))
    token, count = token_of(bands.token, astuple(options)), bands.npartitions
    scratch = Scratch.lasting() if size**2 > _MAX_PARTITIONS_IN_MEMORY * max_values else None
    sides = [bands.call(band, VALUES_ONLY) for band in range(count)]
    tiles = {
        (i, j): Call(
            (f"{bands.name}-dtw", scratch.name if scratch else token, i, j),
            _tile,
            (scratch, (i, j), options, sides[i], sides[j] if i < j else None),
            Fusion.NEVER,
        )
        for i, j in itertools.combinations_with_replacement(range(count), 2)
    }
    tiles_by_band = ([tiles[min(i, j), max(i, j)] for j in range(count)] for i in range(count))
    rows_of_blocks = [
        Call(("band", token, i), _blocks_of_band, (i, *row), Fusion.BARRIER)
        for i, row in enumerate(tiles_by_band)
    ]
    divisions, _ = result_divisions(x._plan, x._plan, max(max_values // size, 1))
    ends = np.union1d(cuts, divisions).tolist()
    result, labels = repartition.with_divisions(bands, ends), EVERYTHING._replace(depth=Depth.ATTRS)
    recipes = []
    for index, (start, stop) in enumerate(itertools.pairwise(ends)):
        band = np.searchsorted(cuts, start, side="right") - 1
        rows = range(start - cuts[band], stop - cuts[band])
        recipes.append((_rows_of, rows_of_blocks[band], rows, result.call(index, labels)))
    schema = Schema(dtype, 0, (size,), x._schema.row_attrs)
    tiled = RowResult([result], "dtw-join", (token, ends), schema, recipes)
    # The blocks depend on the size of the cluster, and the result's partitions must not.
    fixed = repartition.FixedDivisions(tiled, astuple(options), divisions, [x._plan])
    return DenseCollection(fixed)


def _cuts(plan: Plan, max_rows: int) -> list[int]:
    """Return the bands' divisions, with about equally many frames in each band.

    A band's frames fit in a partition, and it has at most `max_rows` rows, so that a tile does too.
    """
    rows, frames = repartition.running_cost(plan, lambda index: plan.row_items(index) + 1.0)
    tiles = tile_count(frames[-1] ** 2 * math.prod(plan.schema.dense_shape) / 2)
    count = max(math.isqrt(2 * tiles), math.ceil(plan.nbytes.sum() / config.partition_bytes()))
    even = repartition.choose_divisions(rows, frames, npartitions=min(count, rows[-1])).tolist()
    cuts = [0]
    for start, stop in itertools.pairwise(even):
        pieces = math.ceil((stop - start) / max_rows)
        cuts += [start + (stop - start) * piece // pieces for piece in range(1, pieces + 1)]
    return cuts


def _tile(
    scratch: Scratch | None, place: tuple[int, int], options: Options, x: Ragged, y: Ragged | None
) -> list[_Block]:
    """Return [block] for a tile on the diagonal, and otherwise [block, its transpose].

    With `scratch`, the blocks are written to files, and handles to those are returned.
    """
    block = to_host(blocks.self_cdist(x, options) if y is None else blocks.cdist(x, y, options))
    by_place = sorted({place[::-1]: block.T, place: block}.items())
    return [scratch.keep(f"{i}-{j}", Dense(b)) if scratch else b for (i, j), b in by_place]


def _blocks_of_band(band: int, *tiles: list[_Block]) -> list[_Block]:
    """Pick one band's blocks, from left to right. Left of the diagonal they are transposes."""
    return [tile[1] if column < band else tile[0] for column, tile in enumerate(tiles)]


def _rows_of(band: Sequence[_Block], rows: range, labels: Chunk) -> Chunk:
    """Return some rows of a band of the matrix, with the `row_attrs` of `labels`."""
    part = slice(rows.start, rows.stop)
    pieces = [b.read(rows).values if isinstance(b, ScratchChunk) else b[part] for b in band]
    return labels._like(np.hstack(pieces))
