"""Plan distances between lazy collections, with one task for each tile. `tiling.py` cuts the tiles.

A tile's task loads both of its bands itself, and calls the function for batches in memory. Later
tasks join or merge the tiles' results. A *recipe* is the tuple (function, *arguments) that makes
one partition of a result. The number of tiles grows with the square of the rows, so a recipe and
its tiles are made only when a job asks for that partition.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import dask
import numpy as np
from numpy.typing import NDArray

from distrag.arrays import CSR, Chunk, Dense, Schema, join
from distrag.device import to_host
from distrag.graph import Collection, CSRCollection, DenseCollection
from distrag.graph.plans import repartition
from distrag.graph.plans.base import Plan
from distrag.graph.plans.row_items import running_cost
from distrag.graph.plans.selection import EVERYTHING, VALUES_ONLY, Selection
from distrag.graph.runtime import config
from distrag.graph.runtime.calls import MERGE_FAN_IN, Call, Fusion, merge_tree
from distrag.graph.runtime.tokens import token_of
from distrag.kernels import csr
from distrag.pairwise import blocks
from distrag.pairwise import neighbours as in_memory
from distrag.pairwise.arguments import Wanted
from distrag.pairwise.exclude_self import require_same_rows
from distrag.pairwise.measure import Measure
from distrag.pairwise.tiling import cut_table, result_divisions, tile_count
from distrag.pairwise.top_k import Neighbours
from distrag.store import Depth

# A tile's result, such as `Neighbours`, and a chunk that carries only the queries' `row_attrs`.
Labelled = tuple[Any, Dense]
Recipe = tuple[Any, ...]

# The tiles of `pairs` and `paths` are the result's partitions, so they must not depend on the
# cluster. They are cut for this many threads.
_THREADS_FOR_PAIRS = 16


def pairs(x: Collection[Any], y: Collection[Any], measure: Measure) -> DenseCollection:
    """Plan the distance of each row of `x` against the same row of `y`."""
    schema = Schema(measure._dtype(x.dtype, y.dtype), 0, (), x._schema.row_attrs)
    return DenseCollection(
        row_by_row(x._plan, y._plan, measure._name, schema, _pairs_tile, measure)
    )


def cdist(x: Collection[Any], y: Collection[Any], measure: Measure) -> DenseCollection:
    """Plan the distance of every row of `x` against every row of `y`."""
    dtype = measure._dtype(x.dtype, y.dtype)
    max_rows = max(config.partition_bytes() // (max(len(y), 1) * dtype.itemsize), 1)
    grid = TileGrid(x._plan, y._plan, max_rows, _cdist_tile, measure)
    schema = Schema(dtype, 0, (len(y),), x._schema.row_attrs)
    return DenseCollection(grid.result(f"{measure._name}-join", schema, grid.joined, _join_dense))


def nearest(
    queries: Collection[Any], corpus: Collection[Any], measure: Measure, wanted: Wanted
) -> tuple[DenseCollection, ...]:
    """Plan each query's nearest rows, as one collection for each field of the result.

    Each tile keeps its k nearest rows, and a tree of tasks merges them. The tiles and the merges
    have the same keys in all the collections, which therefore share them.
    """
    k, fields = wanted.candidates, measure._neighbour_fields
    max_rows = max(config.partition_bytes() // (8 * len(fields) * k * MERGE_FAN_IN), 1)
    attrs = () if wanted.exclude_same is None else (wanted.exclude_same,)
    x, y = queries._plan, corpus._plan
    # Unless both sides are the same plan, the tiles must check that they have the same rows.
    numbered = wanted.exclude_self and x.token != y.token
    grid = TileGrid(
        x, y, max_rows, _nearest_tile, measure, wanted, row_attrs=attrs, numbered=numbered
    )
    plan, distances = grid.x.plan, measure._dtype(queries.dtype, corpus.dtype)

    def result(field: int, name: str) -> DenseCollection:
        dtype = np.dtype(np.int64) if field else distances
        schema = Schema(dtype, 0, (int(wanted.k),), plan.schema.row_attrs)
        return DenseCollection(grid.result(name, schema, _merged, grid, field, wanted))

    return tuple(itertools.starmap(result, enumerate(fields)))


def within(
    queries: Collection[Any], corpus: Collection[Any], measure: Measure, radius: float
) -> CSRCollection:
    """Plan the sparse matrix of the values up to `radius`."""
    grid = TileGrid(queries._plan, corpus._plan, math.inf, _within_tile, measure, radius)
    plan, dtype = grid.x.plan, measure._dtype(queries.dtype, corpus.dtype)
    schema = Schema(dtype, 1, (), plan.schema.row_attrs, len(corpus))
    return CSRCollection(grid.result(f"{measure._name}-join", schema, grid.joined, _join_sparse))


class TileGrid:
    """The tiles of two plans, each a call of ``function(x band, y band, measure, *extra)``.

    `row_attrs` are the attributes that `function` needs on both sides. With `numbered`, it gets two
    more arguments: the row numbers at which its two bands start. The function's name is hashed into
    the result's signature, by which an interrupted write is resumed.
    """

    def __init__(
        self,
        x: Plan,
        y: Plan,
        max_rows: float,
        function: Callable[..., Any],
        measure: Measure,
        *extra: Any,
        row_attrs: tuple[str, ...] = (),
        numbered: bool = False,
    ) -> None:
        self._fields = Selection(row_attrs=row_attrs)
        self._divisions, max_rows = result_divisions(
            x, y, weight := measure._weight(x.schema), max_rows
        )
        self.x, right = cut_table(x, y, weight, max_rows)
        if numbered:
            self.x, right = self.x.with_known_rows(), right.with_known_rows()
        self._first_rows = (self.x.plan.divisions, right.plan.divisions) if numbered else None
        self._sides = self.x.plan, y
        self._y = right
        self._function, self._arguments = function, (measure, *extra)
        self._inputs, self._identity = (x, y), (function.__name__, repr(measure), extra)
        sides = (self.x.plan.token, self.x.shares, right.plan.token, right.shares)
        self.token = token_of(sides, self._identity)
        self._name = f"{right.plan.name}-{measure._name}"

    def result(
        self, name: str, schema: Schema, recipe: Callable[..., Recipe], *arguments: Any
    ) -> Plan:
        """Return a result's plan. ``recipe(*arguments, i)`` is for partition i of `self.x`."""
        recipe = functools.partial(recipe, *arguments)
        tiled = RowResult(self._sides, name, self.token, schema, recipe)
        return repartition.FixedDivisions(tiled, self._identity, self._divisions, self._inputs)

    def tiles(self, partition: int) -> list[list[Call]]:
        """Return a row of tiles for each band of one partition of x.

        Only the first tile in a row loads all of x's `row_attrs`, to pass them on to the result.
        """
        first, others = self.x.bands(partition, EVERYTHING), self.x.bands(partition, self._fields)

        def tile(band: int, column: int) -> Call:
            x = first[band] if column == 0 else others[band]
            arguments = x, self._y_bands[column], *self._other_arguments(partition, column)
            key = self._name, self.token, partition, band, column
            return Call(key, self._function, arguments, Fusion.NEVER)

        columns = range(len(self._y_bands))
        return [[tile(band, column) for column in columns] for band in range(len(first))]

    def joined(self, side_by_side: Callable[..., Chunk], partition: int) -> Recipe:
        """Return a partition's recipe, in which `side_by_side` joins each row of tiles."""
        rows = self.tiles(partition)
        return _join_tiles, side_by_side, len(rows[0]), *itertools.chain.from_iterable(rows)

    def merged(self, partition: int, merge: Callable[..., Any], option: Any) -> list[Call]:
        """Return, for each row of a partition's `Labelled` tiles, the root of a tree of merges.

        Each merge is ``merge(option, *results)``.
        """
        rows = self.tiles(partition)
        return [
            merge_tree(row, ("merge", *row[0].key[1:-1]), _merge, merge, option) for row in rows
        ]

    @functools.cached_property
    def _y_bands(self) -> list[Call]:
        return self._y.all_bands(self._fields)

    def _other_arguments(self, partition: int, column: int) -> tuple[Any, ...]:
        """Return a tile's arguments after its two bands."""
        if self._first_rows is None:
            return self._arguments
        x_firsts, y_firsts = self._first_rows
        return *self._arguments, int(x_firsts[partition]), int(y_firsts[column])


def _merged(grid: TileGrid, field: int, wanted: Wanted, partition: int) -> Recipe:
    """Return the recipe for one field of a partition's neighbours."""
    bands = grid.merged(partition, Neighbours.merge, wanted.candidates)
    return _join_field, field, wanted, int(grid.x.plan.divisions[partition]), *bands


def row_by_row(
    x: Plan, y: Plan, name: str, schema: Schema, function: Callable[..., Chunk], measure: Measure
) -> Plan:
    """Plan ``function(x rows, y rows, measure)``, in partitions with similar amounts of work."""
    left, right = repartition.align([x, y])
    weight = measure._weight(left.schema)
    rows, work = running_cost([left, right], functools.partial(_work_of_pairs, weight))
    count = min(tile_count(work[-1], weight, _THREADS_FOR_PAIRS), int(x.divisions[-1]))
    if count > 1:
        cuts = repartition.choose_divisions(rows, work, npartitions=count)
        cuts = np.union1d(cuts, left.divisions)
        left, right = (repartition.with_divisions(plan, cuts) for plan in (left, right))
    recipe = functools.partial(_side_against_side, function, left, right, measure)
    return RowResult((left, right), name, repr(measure), schema, recipe)


def _work_of_pairs(weight: float, x_items: NDArray[Any], y_items: NDArray[Any]) -> NDArray[Any]:
    return np.asarray((x_items + 1.0) * (y_items + 1) * weight)


def _side_against_side(
    function: Callable[..., Chunk], x: Plan, y: Plan, measure: Measure, partition: int
) -> Recipe:
    return function, x.call(partition), y.call(partition, VALUES_ONLY), measure


class RowResult(Plan):
    """A result with a row for each row of the first side, and with that side's `row_attrs`.

    `recipe` gives a partition's recipe from its number. Reading only the attributes makes no tile.
    """

    def __init__(
        self,
        sides: Sequence[Plan],
        name: str,
        identity: object,
        schema: Schema,
        recipe: Callable[[int], Recipe],
    ) -> None:
        sizes = sides[0].sizes.of_the_same_rows(schema)
        super().__init__(name, identity, schema, sizes, inputs=sides)
        self._x, self._recipe = sides[0], recipe
        self._calls: dict[int, Call] = {}  # Many slices of a partition need its tiles only once.

    def _widen(self, selection: Selection) -> Selection:
        return selection if selection.unshared.depth is Depth.ATTRS else EVERYTHING

    def _make_call(self, index: int, selection: Selection) -> Call:
        if selection.depth is Depth.ATTRS:
            return self._x.call(index, selection)
        if index not in self._calls:
            with dask.annotate(**self._annotations or {}):
                function, *arguments = self._recipe(index)
            key = self.name, self.token, index
            self._calls[index] = Call(key, function, tuple(arguments), Fusion.UNLESS_SHARED, None)
        return self._calls[index]


def _pairs_tile(x: Chunk, y: Chunk, measure: Measure) -> Dense:
    return Dense(blocks.pairs(x, y, measure), row_attrs=x.row_attrs)


def _cdist_tile(x: Chunk, y: Chunk, measure: Measure) -> Dense:
    return Dense(to_host(blocks.cdist(x, y, measure)), row_attrs=x.row_attrs)


def _within_tile(queries: Chunk, corpus: Chunk, measure: Measure, radius: float) -> CSR:
    return in_memory.within(queries, corpus, measure, radius).to("cpu")


def _join_tiles(side_by_side: Callable[..., Chunk], columns: int, *tiles: Chunk) -> Chunk:
    """Join a grid of tiles, which is given row by row and is `columns` wide."""
    return join([side_by_side(tiles[at : at + columns]) for at in range(0, len(tiles), columns)])


def _join_dense(tiles: Sequence[Dense]) -> Chunk:
    return tiles[0]._like(np.hstack([tile.values for tile in tiles]))


def _join_sparse(tiles: Sequence[CSR]) -> Any:
    return tiles[0]._with_entries(csr.side_by_side([tile._matrix for tile in tiles]))


def _nearest_tile(
    queries: Chunk, corpus: Chunk, measure: Measure, wanted: Wanted, *first_rows: int
) -> Labelled:
    if first_rows:
        require_same_rows(queries, corpus, *first_rows)
    return in_memory.nearest(queries, corpus, measure, wanted).to("cpu"), labels_of(queries)


def labels_of(queries: Chunk) -> Dense:
    """Return a chunk that has only the queries' attributes."""
    return Dense(np.empty((len(queries), 0)), row_attrs=queries.row_attrs)


def _merge(merge: Callable[..., Any], option: Any, *results: Labelled) -> Labelled:
    return merge(option, *(found for found, _ in results)), results[0][1]


def _join_field(field: int, wanted: Wanted, first_query: int, *bands: Labelled) -> Chunk:
    """Return one field of the neighbours, for a partition that starts at row `first_query`."""
    firsts = itertools.accumulate((len(labels) for _, labels in bands), initial=first_query)
    parts = zip(bands, firsts, strict=False)
    return join([labels._like(found.results(wanted, at)[field]) for (found, labels), at in parts])
