"""DTW on collections: one task for each tile, which loads both of its sides itself."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import Any

import numpy as np

from distrag.arrays import CSR, Chunk, Dense, Ragged, Schema, join
from distrag.device import to_host
from distrag.dtw import alignment, blocks
from distrag.dtw import neighbours as in_memory
from distrag.dtw.arguments import Options, Wanted, work_dtype
from distrag.dtw.exclude_self import require_own_rows
from distrag.dtw.tiling import cut_table, result_divisions, tile_count
from distrag.dtw.top_k import FIELDS, Neighbours
from distrag.graph import CSRCollection, DenseCollection, RaggedCollection
from distrag.graph.plans import repartition
from distrag.graph.plans.base import FromRecipes, Plan
from distrag.graph.plans.selection import EVERYTHING, VALUES_ONLY, Selection
from distrag.graph.runtime import config
from distrag.graph.runtime.calls import MERGE_FAN_IN, Call, Fusion, merge_tree
from distrag.graph.runtime.tokens import token_of
from distrag.kernels import csr
from distrag.store import Depth

# A tile's result, beside its queries' attributes as a chunk with no columns.
_Labelled = tuple[Neighbours, Dense]

_THREADS_FOR_PAIRS = 16  # not the cluster's: these tiles are the result's partitions


def pairs(x: RaggedCollection, y: RaggedCollection, options: Options) -> DenseCollection:
    """Plan the value of each row of `x` against the same row of `y`."""
    sides, identity, recipes = _row_by_row(x, y, _pairs_tile, options)
    return dense_result(sides, "dtw", identity, work_dtype(x.dtype, y.dtype), (), recipes)


def paths(x: RaggedCollection, y: RaggedCollection, options: Options) -> RaggedCollection:
    """Plan their paths."""
    sides, identity, recipes = _row_by_row(x, y, alignment.paths, options)
    schema = Schema(np.dtype(np.int64), 1, (2,), x._schema.row_attrs)
    return RaggedCollection(_Result(sides, "dtw-paths", identity, schema, recipes))


def cdist(x: RaggedCollection, y: RaggedCollection, options: Options) -> DenseCollection:
    """Plan the value of every row of `x` against every row of `y`."""
    dtype = work_dtype(x.dtype, y.dtype)
    most_rows = max(config.partition_bytes() // (max(len(y), 1) * dtype.itemsize), 1)
    table = _Table(x._plan, y._plan, most_rows, _cdist_tile, options)
    schema = Schema(dtype, 0, (len(y),), x._schema.row_attrs)
    return DenseCollection(table.result("dtw-join", schema, table.joins(_join_dense)))


def nearest(
    queries: RaggedCollection, corpus: RaggedCollection, options: Options, wanted: Wanted
) -> tuple[DenseCollection, ...]:
    """Plan each query's nearest rows. A tile keeps its own, and a tree merges them."""
    k, fields = wanted.candidates, FIELDS[: 4 if wanted.spans else 2]
    most_rows = max(config.partition_bytes() // (8 * len(fields) * k * MERGE_FAN_IN), 1)
    attrs = () if wanted.exclude_same is None else (wanted.exclude_same,)
    x, y = queries._plan, corpus._plan
    numbered = wanted.exclude_self and x.token != y.token
    table = _Table(
        x, y, most_rows, _nearest_tile, options, wanted, row_attrs=attrs, numbered=numbered
    )
    plan, distances = table.x.plan, work_dtype(queries.dtype, corpus.dtype)
    merged = [
        [merge_tree(row, ("merge", *row[0].key[1:-1]), _merge, k) for row in table.tiles(partition)]
        for partition in range(plan.npartitions)
    ]

    def result(field: int, name: str) -> DenseCollection:
        own = zip(plan.divisions.tolist(), merged, strict=False)
        recipes = [(_join_field, field, wanted, first, *bands) for first, bands in own]
        dtype = np.dtype(np.int64) if field else distances
        schema = Schema(dtype, 0, (int(wanted.k),), plan.schema.row_attrs)
        return DenseCollection(table.result(name, schema, recipes))

    return tuple(itertools.starmap(result, enumerate(fields)))


def within(
    queries: RaggedCollection, corpus: RaggedCollection, options: Options, radius: float
) -> CSRCollection:
    """Plan the values up to `radius`."""
    table = _Table(queries._plan, corpus._plan, math.inf, _within_tile, options, radius)
    plan, dtype = table.x.plan, work_dtype(queries.dtype, corpus.dtype)
    schema = Schema(dtype, 1, (), plan.schema.row_attrs, len(corpus))
    return CSRCollection(table.result("dtw-join", schema, table.joins(_join_sparse)))


def dense_result(
    sides: Sequence[Plan],
    name: str,
    identity: object,
    dtype: np.dtype[Any],
    columns: tuple[int, ...],
    recipes: Sequence[tuple[Any, ...]],
) -> DenseCollection:
    """Wrap a recipe for each partition of the first side."""
    schema = Schema(dtype, 0, columns, sides[0].schema.row_attrs)
    return DenseCollection(_Result(sides, name, identity, schema, recipes))


class _Table:
    """The calls of `function(x band, y band, options, *extra)` for every tile.

    With `numbered`, each call gets two more arguments: the first row of either band.
    """

    def __init__(
        self,
        x: Plan,
        y: Plan,
        most_rows: float,
        function: Callable[..., Any],
        options: Options,
        *extra: Any,
        row_attrs: tuple[str, ...] = (),
        numbered: bool = False,
    ) -> None:
        self._fields = Selection(row_attrs=row_attrs)
        self._divisions, most_rows = result_divisions(x, y, most_rows)
        self.x, right = cut_table(x, y, most_rows)
        if numbered:
            self.x, right = self.x.with_known_rows(), right.with_known_rows()
        self._first_rows = (self.x.plan.divisions, right.plan.divisions) if numbered else None
        self._sides = self.x.plan, y
        self._y_bands = right.all_bands(self._fields)
        self._function, self._arguments = function, (options, *extra)
        self._inputs, self._identity = (x, y), (function.__name__, astuple(options), extra)
        sides = (self.x.plan.token, self.x.shares, right.plan.token, right.shares)
        self.token = token_of(sides, self._identity)
        self._name = f"{right.plan.name}-dtw"

    def result(self, name: str, schema: Schema, recipes: Sequence[tuple[Any, ...]]) -> Plan:
        """Wrap a recipe for each partition of the tiles' `x`."""
        tiled = _Result(self._sides, name, self.token, schema, recipes)
        return repartition.FixedDivisions(tiled, self._identity, self._divisions, self._inputs)

    def tiles(self, partition: int) -> list[list[Call]]:
        """Return a row of tiles for each band of one partition. The first carries attributes."""
        first, others = self.x.bands(partition, EVERYTHING), self.x.bands(partition, self._fields)
        return [
            [
                Call(
                    (self._name, self.token, partition, band, column),
                    self._function,
                    (others[band] if column else first[band], y, *self._rest(partition, column)),
                    Fusion.NEVER,
                )
                for column, y in enumerate(self._y_bands)
            ]
            for band in range(len(first))
        ]

    def joins(self, side_by_side: Callable[..., Chunk]) -> list[tuple[Any, ...]]:
        """Return a recipe for each partition, which puts its tiles together."""
        return [
            (_join_tiles, side_by_side, len(rows[0]), *itertools.chain.from_iterable(rows))
            for rows in map(self.tiles, range(self.x.plan.npartitions))
        ]

    def _rest(self, partition: int, column: int) -> tuple[Any, ...]:
        """Return a tile's arguments after its two bands."""
        if self._first_rows is None:
            return self._arguments
        x_firsts, y_firsts = self._first_rows
        return *self._arguments, int(x_firsts[partition]), int(y_firsts[column])


def _row_by_row(
    x: RaggedCollection, y: RaggedCollection, function: Callable[..., Chunk], options: Options
) -> tuple[Sequence[Plan], object, list[tuple[Any, ...]]]:
    """Cut both sides alike, by their work. Return them, an identity and the recipes."""
    left, right = repartition.align([x._plan, y._plan])
    channels = math.prod(left.schema.dense_shape)
    rows, work = repartition.running_cost(
        left, lambda index: (left.row_items(index) + 1.0) * (right.row_items(index) + 1) * channels
    )
    count = min(tile_count(work[-1], _THREADS_FOR_PAIRS), len(x))
    if count > 1:
        cuts = repartition.choose_divisions(rows, work, npartitions=count)
        cuts = np.union1d(cuts, left.divisions)
        left, right = (repartition.with_divisions(plan, cuts) for plan in (left, right))
    recipes = [
        (function, left.call(index), right.call(index, VALUES_ONLY), options)
        for index in range(left.npartitions)
    ]
    return (left, right), astuple(options), recipes


class _Result(FromRecipes):
    """Something for each row of the first side, whose attributes need not wait for any tile."""

    def __init__(
        self,
        sides: Sequence[Plan],
        name: str,
        identity: object,
        schema: Schema,
        recipes: Sequence[tuple[Any, ...]],
    ) -> None:
        sizes = sides[0].sizes.of_the_same_rows(schema)
        inputs = [side.provenance for side in sides]
        super().__init__(
            name, identity, schema, sizes, recipes, Fusion.UNLESS_SHARED, inputs=inputs
        )
        self._x = sides[0]

    def _make_call(self, index: int, selection: Selection) -> Call:
        if selection.depth is Depth.ATTRS and selection.share is None:
            return self._x.call(index, selection)
        return super()._make_call(index, selection)


def _pairs_tile(x: Ragged, y: Ragged, options: Options) -> Dense:
    return Dense(blocks.pairs(x, y, options), row_attrs=x.row_attrs)


def _cdist_tile(x: Ragged, y: Ragged, options: Options) -> Dense:
    return Dense(to_host(blocks.cdist(x, y, options)), row_attrs=x.row_attrs)


def _within_tile(queries: Ragged, corpus: Ragged, options: Options, radius: float) -> CSR:
    return in_memory.within(queries, corpus, options, radius).to("cpu")


def _join_tiles(side_by_side: Callable[..., Chunk], columns: int, *tiles: Chunk) -> Chunk:
    return join([side_by_side(tiles[at : at + columns]) for at in range(0, len(tiles), columns)])


def _join_dense(tiles: Sequence[Dense]) -> Chunk:
    return tiles[0]._like(np.hstack([tile.values for tile in tiles]))


def _join_sparse(tiles: Sequence[CSR]) -> Any:
    return tiles[0]._with_entries(csr.side_by_side([tile._matrix for tile in tiles]))


def _nearest_tile(
    queries: Ragged, corpus: Ragged, options: Options, wanted: Wanted, *first_rows: int
) -> _Labelled:
    if first_rows:
        require_own_rows(queries, corpus, *first_rows)
    labels = Dense(np.empty((len(queries), 0)), row_attrs=queries.row_attrs)
    return in_memory.nearest(queries, corpus, options, wanted).to("cpu"), labels


def _merge(k: int, *results: _Labelled) -> _Labelled:
    return Neighbours.merge(k, *(neighbours for neighbours, _ in results)), results[0][1]


def _join_field(field: int, wanted: Wanted, first_query: int, *bands: _Labelled) -> Chunk:
    firsts = itertools.accumulate((len(labels) for _, labels in bands), initial=first_query)
    own = zip(bands, firsts, strict=False)
    return join([labels._like(found.results(wanted, at)[field]) for (found, labels), at in own])
