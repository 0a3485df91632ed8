"""Plan `paths` and `matches` on lazy collections, with the tiles of `distrag.pairwise`."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from distrag.arrays import Ragged, Schema, join
from distrag.dtw import alignment, occurrences
from distrag.dtw.spans import Spans, WantedSpans
from distrag.dtw.subsequence import SearchResult, SubsequenceDTW
from distrag.graph import RaggedCollection
from distrag.graph.runtime import config
from distrag.graph.runtime.calls import MERGE_FAN_IN
from distrag.metrics import DTW
from distrag.pairwise.exclude_self import require_same_rows
from distrag.pairwise.tiles import Labelled, Recipe, TileGrid, labels_of, row_by_row


def paths(x: RaggedCollection, y: RaggedCollection, measure: DTW) -> RaggedCollection:
    """Plan the path of each row of `x` against the same row of `y`."""
    schema = Schema(np.dtype(np.int64), 1, (2,), x._schema.row_attrs)
    plan = row_by_row(x._plan, y._plan, "dtw-paths", schema, alignment.paths, measure)
    return RaggedCollection(plan)


def matches(
    queries: RaggedCollection,
    corpus: RaggedCollection,
    measure: SubsequenceDTW,
    wanted: WantedSpans,
) -> tuple[RaggedCollection, ...]:
    """Plan each query's matches, as one collection for each field. They share their tiles."""
    x, y, fields = queries._plan, corpus._plan, SearchResult._fields
    bytes_per_query = 8 * len(fields) * (wanted.k or 1) * MERGE_FAN_IN
    max_rows = max(config.partition_bytes() // bytes_per_query, 1)
    attrs = () if wanted.exclude_same is None else (wanted.exclude_same,)
    grid = TileGrid(
        x, y, max_rows, _tile, measure, wanted, row_attrs=attrs, numbered=wanted.exclude_self
    )

    def result(field: int, name: str) -> RaggedCollection:
        dtype = np.dtype(np.int64) if field else measure._dtype(queries.dtype, corpus.dtype)
        schema = Schema(dtype, 1, (), x.schema.row_attrs)
        return RaggedCollection(grid.result(name, schema, _merged, grid, field, wanted))

    return tuple(itertools.starmap(result, enumerate(fields)))


def _merged(grid: TileGrid, field: int, wanted: WantedSpans, partition: int) -> Recipe:
    """Return the recipe for one field of a partition's matches."""
    return _join_field, field, wanted, *grid.merged(partition, Spans.merge, wanted)


def _tile(
    queries: Ragged, corpus: Ragged, measure: SubsequenceDTW, wanted: WantedSpans, *first_rows: int
) -> Labelled:
    if first_rows:
        require_same_rows(queries, corpus, *first_rows)
    return occurrences.find(queries, corpus, measure, wanted, *first_rows), labels_of(queries)


def _join_field(field: int, wanted: WantedSpans, *bands: Labelled) -> Any:
    return join(
        [found.result(field, wanted)._labelled(labels.row_attrs) for found, labels in bands]
    )
