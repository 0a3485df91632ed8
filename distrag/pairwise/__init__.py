"""The engine that compares all pairs of two batches, under any `Measure`.

A measure checks its batches, and makes a `Job` that computes one block of distances. All else is
here: cutting the pairs into blocks and tiles, top-k, exclusions, and merging by offsets. The
functions below compute their result if both batches are in memory, and otherwise plan it.
"""

from __future__ import annotations

from typing import Any

from distrag.arrays import Chunk
from distrag.graph.collections.protocol import collection_of
from distrag.graph.plans.in_memory import in_memory
from distrag.pairwise import blocks, neighbours, symmetric, tiles
from distrag.pairwise.arguments import Wanted, check_radius, require_equal_row_counts
from distrag.pairwise.exclude_self import require_same_rows
from distrag.pairwise.measure import Measure


def batches(x: Any, y: Any, measure: Measure) -> tuple[Any, Any]:
    """Return two checked chunks or, if either batch is lazy, two collections with known sizes."""
    sides = measure._rows(x, y)
    if all(isinstance(side, Chunk) for side in sides):
        return sides
    # `in_memory` copies, since the caller may overwrite its buffer before the job runs.
    left, right = (collection_of(in_memory(s)) if isinstance(s, Chunk) else s for s in sides)
    return left.resolve_sizes(), right.resolve_sizes()


def pairs(x: Any, y: Any, measure: Measure) -> Any:
    """Return the distance of each row of `x` from the same row of `y`."""
    x, y = batches(x, y, measure)
    require_equal_row_counts(x, y)
    return (blocks if isinstance(x, Chunk) else tiles).pairs(x, y, measure)


def cdist(x: Any, y: Any | None, measure: Measure) -> Any:
    """Return the distance of every row of `x` from every row of `y`, or else of `x`."""
    left, right = batches(x, x if y is None else y, measure)
    if y is not None or not len(left):
        return (blocks if isinstance(left, Chunk) else tiles).cdist(left, right, measure)
    if isinstance(left, Chunk):
        return blocks.self_cdist(left, measure)
    return symmetric.cdist(left, measure)


def nearest(queries: Any, corpus: Any, measure: Measure, wanted: Wanted) -> tuple[Any, ...]:
    """Return each query's nearest rows, as the fields of the measure's `_neighbour_fields`."""
    x, y = batches(queries, corpus, measure)
    wanted.check(x, y)
    if not isinstance(x, Chunk):
        return tiles.nearest(x, y, measure, wanted)
    if wanted.exclude_self:
        require_same_rows(x, y)
    return neighbours.nearest(x, y, measure, wanted).results(wanted)


def within(queries: Any, corpus: Any, measure: Measure, radius: float) -> Any:
    """Return the distances up to `radius`, as a sparse matrix."""
    radius = check_radius(radius, may_be_negative=measure._may_be_negative)
    x, y = batches(queries, corpus, measure)
    return (neighbours if isinstance(x, Chunk) else tiles).within(x, y, measure, radius)
