"""Plan `cdist` of a collection against itself, computing each pair once.

The rows are cut into *bands*, and a *tile* is one band against another. Only the tiles on and above
the diagonal are computed. Tile (i, j) is part of band i of the result and, transposed, of band j,
so an exchange brings it to both.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, Dense, Schema
from distrag.device import to_host
from distrag.graph import Collection, DenseCollection
from distrag.graph.plans import repartition
from distrag.graph.plans.base import Plan
from distrag.graph.plans.row_items import running_cost
from distrag.graph.plans.selection import EVERYTHING, VALUES_ONLY
from distrag.graph.runtime import config
from distrag.graph.runtime.calls import Call
from distrag.graph.runtime.piece_files import Pieces
from distrag.graph.runtime.tokens import token_of
from distrag.graph.shuffle.exchange import Exchange
from distrag.pairwise import blocks
from distrag.pairwise.measure import Measure
from distrag.pairwise.tiles import RowResult
from distrag.pairwise.tiling import result_divisions, tile_count
from distrag.store import Depth

_MAX_PARTITIONS_IN_MEMORY = 4  # the tiles of a larger matrix go to scratch files

_Place: TypeAlias = tuple[int, NDArray[np.int64]]


def cdist(x: Collection[Any], measure: Measure) -> DenseCollection:
    """Plan the distance of every row against every row."""
    dtype, size = measure._dtype(x.dtype, x.dtype), len(x)
    max_values = max(config.partition_bytes() // dtype.itemsize, 1)
    cuts = _cuts(x._plan, weight := measure._weight(x._schema), math.isqrt(max_values))
    bands = repartition.with_divisions(x._plan, cuts)
    divisions, _ = result_divisions(x._plan, x._plan, weight, max(max_values // size, 1))
    is_small = size**2 <= _MAX_PARTITIONS_IN_MEMORY * max_values
    tiles = _Tiles(bands, ends := np.union1d(cuts, divisions), measure)
    exchange = Exchange(tiles.name, tiles.token, tiles.call, is_small=is_small)
    rows = repartition.with_divisions(bands, ends)
    schema = Schema(dtype, 0, (size,), x._schema.row_attrs)
    recipe = functools.partial(_recipe, tiles, exchange, rows)
    tiled = RowResult([rows], f"{measure._name}-join", tiles.token, schema, recipe)
    # The blocks depend on the size of the cluster, and the result's partitions must not.
    fixed = repartition.FixedDivisions(tiled, repr(measure), divisions, [x._plan])
    return DenseCollection(fixed)


class _Tiles:
    """The tiles of `bands`. Tile (i, j) has the number ``i * bands.npartitions + j``.

    `ends` are the divisions of the result, and include those of the bands.
    """

    def __init__(self, bands: Plan, ends: NDArray[np.int64], measure: Measure) -> None:
        self._bands, self._ends, self._measure = bands, ends, measure
        self.name, self.token = (
            f"{bands.name}-{measure._name}",
            token_of(bands.token, repr(measure), ends),
        )
        self.cuts: list[int] = bands.divisions.tolist()
        self._firsts: list[int] = np.searchsorted(ends, self.cuts).tolist()

    def call(self, number: int) -> Call:
        """Return the call that computes a tile."""
        i, j = divmod(number, self._bands.npartitions)
        (x, x_place), (y, y_place) = self._sides[i], self._sides[j]
        arguments = self._measure, x, y if i < j else None, x_place, y_place
        return Call((self.name, self.token, i, j), _tile, arguments)

    def behind(self, partition: int) -> tuple[int, ...]:
        """Return the numbers of the tiles that a partition of the result needs, left to right."""
        i, count = bisect.bisect_right(self._firsts, partition) - 1, self._bands.npartitions
        return tuple(min(i, j) * count + max(i, j) for j in range(count))

    @functools.cached_property
    def _sides(self) -> list[tuple[Call, _Place]]:
        """Each band's rows, its first partition of the result, and where each of those starts."""
        return [
            (self._bands.call(band, VALUES_ONLY), (a, self._ends[a : b + 1] - self._ends[a]))
            for band, (a, b) in enumerate(itertools.pairwise(self._firsts))
        ]


def _recipe(tiles: _Tiles, exchange: Exchange, rows: Plan, partition: int) -> tuple[Any, ...]:
    received = exchange.received(partition, senders=tiles.behind(partition))
    labels = rows.call(partition, EVERYTHING._replace(depth=Depth.ATTRS))
    return _side_by_side, received, tiles.cuts, labels


def _cuts(plan: Plan, weight: float, max_rows: int) -> list[int]:
    """Return the bands' divisions, with about equally many items in each band.

    A band's values fit in a partition, and it has at most `max_rows` rows, so that a tile does too.
    """
    rows, items = running_cost([plan], functools.partial(np.add, 1.0))
    tiles = tile_count(items[-1] ** 2 * weight / 2, weight)
    count = max(math.isqrt(2 * tiles), math.ceil(plan.nbytes.sum() / config.partition_bytes()))
    even = repartition.choose_divisions(rows, items, npartitions=min(count, rows[-1])).tolist()
    cuts = [0]
    for start, stop in itertools.pairwise(even):
        pieces = math.ceil((stop - start) / max_rows)
        cuts += [start + (stop - start) * piece // pieces for piece in range(1, pieces + 1)]
    return cuts


def _tile(measure: Measure, x: Chunk, y: Chunk | None, *places: _Place) -> Iterator[Pieces]:
    """Yield a tile's block for the band of `x` and, off the diagonal, its transpose for `y`'s."""
    block = to_host(blocks.self_cdist(x, measure) if y is None else blocks.cdist(x, y, measure))
    for matrix, (first, starts) in zip(
        [block] if y is None else [block, block.T], places, strict=False
    ):
        yield Pieces(Dense(matrix.ravel()), starts * matrix.shape[1], first)


def _side_by_side(received: Chunk, cuts: list[int], labels: Chunk) -> Chunk:
    """Join the flat blocks of some rows, which arrive from left to right, and label the rows."""
    flat, rows = received.values, len(labels)
    pieces = [flat[a * rows : b * rows].reshape(rows, b - a) for a, b in itertools.pairwise(cuts)]
    return labels._like(np.hstack(pieces))
