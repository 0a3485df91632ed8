"""DTW on collections: one task for each tile, which loads both of its sides itself."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import Any

import numpy as np
from dask.base import tokenize

from distrag.arrays import Chunk, Dense, Ragged, Schema, join
from distrag.device import to_host
from distrag.dtw import blocks
from distrag.dtw.arguments import Options, work_dtype
from distrag.dtw.neighbours import Neighbours
from distrag.dtw.tiling import Side, cut_table, tile_count
from distrag.graph import DenseCollection, RaggedCollection, regroup, settings
from distrag.graph.calls import MERGE_FAN_IN, Call, Fusion, merge_tree
from distrag.graph.plan import Opaque, Plan
from distrag.graph.selection import EVERYTHING, VALUES_ONLY

# A tile's result, beside its queries' attributes as a chunk with no columns.
_Labelled = tuple[Neighbours, Dense]


def pairs(x: RaggedCollection, y: RaggedCollection, options: Options) -> DenseCollection:
    """Plan the value of each row of `x` against the same row of `y`."""
    left, right = regroup.align([x._plan, y._plan])
    channels = math.prod(left.schema.dense_shape)
    rows, work = regroup.running_cost(
        left, lambda index: (left.row_items(index) + 1.0) * (right.row_items(index) + 1) * channels
    )
    count = min(tile_count(work[-1]), len(x))
    if count > 1:
        cuts = regroup.choose_divisions(rows, work, npartitions=count)
        cuts = np.union1d(cuts, left.divisions)
        left, right = (regroup.with_divisions(plan, cuts) for plan in (left, right))
    recipes = [
        (_pairs_tile, left.call(index), right.call(index, VALUES_ONLY), options)
        for index in range(left.npartitions)
    ]
    identity = (left.token, right.token, astuple(options))
    return _result(left, "dtw", identity, work_dtype(x.dtype, y.dtype), (), recipes)


def cdist(x: RaggedCollection, y: RaggedCollection, options: Options) -> DenseCollection:
    """Plan the value of every row of `x` against every row of `y`."""
    dtype = work_dtype(x.dtype, y.dtype)
    most_rows = max(settings.partition_bytes() // (max(len(y), 1) * dtype.itemsize), 1)
    table = _Table(*cut_table(x._plan, y._plan, most_rows), _cdist_tile, options)
    recipes = [
        (_join_tiles, len(rows[0]), *(tile for row in rows for tile in row))
        for rows in map(table.tiles, range(table.x.plan.npartitions))
    ]
    return _result(table.x.plan, "join", table.token, dtype, (len(y),), recipes)


def knn(
    queries: RaggedCollection, corpus: RaggedCollection, k: int, options: Options
) -> tuple[DenseCollection, DenseCollection]:
    """Plan each query's k nearest rows. A tile keeps k of its own, and a tree merges them."""
    most_rows = max(settings.partition_bytes() // (16 * k * MERGE_FAN_IN), 1)
    table = _Table(*cut_table(queries._plan, corpus._plan, most_rows), _knn_tile, options, k)
    merged = [
        [merge_tree(row, ("merge", *row[0].key[1:-1]), _merge, k) for row in table.tiles(partition)]
        for partition in range(table.x.plan.npartitions)
    ]

    def result(field: str, dtype: np.dtype[Any]) -> DenseCollection:
        recipes = [(_join_field, field, *bands) for bands in merged]
        return _result(table.x.plan, field, table.token, dtype, (k,), recipes)

    dtype = work_dtype(queries.dtype, corpus.dtype)
    return result("distances", dtype), result("indices", np.dtype(np.int64))


class _Table:
    """The calls of `function(x band, y band, options, *extra)` for every tile."""

    def __init__(
        self, x: Side, y: Side, function: Callable[..., Any], options: Options, *extra: Any
    ) -> None:
        self.x, self._y_bands = x, y.all_bands(VALUES_ONLY)
        self._function, self._arguments = function, (options, *extra)
        sides = (x.plan.token, x.shares, y.plan.token, y.shares)
        self.token = tokenize(sides, function.__name__, astuple(options), extra)
        self._name = f"{y.plan.name}-dtw"

    def tiles(self, partition: int) -> list[list[Call]]:
        """Return a row of tiles for each band of one partition. The first carries attributes."""
        first, others = self.x.bands(partition, EVERYTHING), self.x.bands(partition, VALUES_ONLY)
        return [
            [
                Call(
                    (self._name, self.token, partition, band, column),
                    self._function,
                    (others[band] if column else first[band], y, *self._arguments),
                    Fusion.NEVER,
                )
                for column, y in enumerate(self._y_bands)
            ]
            for band in range(len(first))
        ]


def _result(
    x: Plan,
    name: str,
    identity: object,
    dtype: np.dtype[Any],
    columns: tuple[int, ...],
    recipes: Sequence[tuple[Any, ...]],
) -> DenseCollection:
    schema = Schema(dtype, 0, columns, x.schema.row_attrs)
    sizes = x.sizes.of_the_same_rows(schema)
    return DenseCollection(Opaque(name, identity, schema, sizes, recipes, Fusion.UNLESS_SHARED))


def _pairs_tile(x: Ragged, y: Ragged, options: Options) -> Dense:
    return Dense(blocks.pairs(x, y, options), row_attrs=x.row_attrs)


def _cdist_tile(x: Ragged, y: Ragged, options: Options) -> Dense:
    return Dense(to_host(blocks.cdist(x, y, options)), row_attrs=x.row_attrs)


def _join_tiles(columns: int, *tiles: Dense) -> Chunk:
    rows = (tiles[start : start + columns] for start in range(0, len(tiles), columns))
    return join([row[0]._like(np.hstack([tile.values for tile in row])) for row in rows])


def _knn_tile(queries: Ragged, corpus: Ragged, options: Options, k: int) -> _Labelled:
    labels = Dense(np.empty((len(queries), 0)), row_attrs=queries.row_attrs)
    return blocks.knn(queries, corpus, k, options).to("cpu"), labels


def _merge(k: int, *results: _Labelled) -> _Labelled:
    return Neighbours.merge(k, *(neighbours for neighbours, _ in results)), results[0][1]


def _join_field(field: str, *bands: _Labelled) -> Chunk:
    return join([labels._like(getattr(neighbours, field)) for neighbours, labels in bands])
