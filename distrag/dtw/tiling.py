"""Cutting the table of two collections into tiles with similar numbers of cells."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from distrag.graph.plans import repartition
from distrag.graph.plans.base import Plan
from distrag.graph.plans.selection import Selection, Share
from distrag.graph.runtime import calls, config, workers
from distrag.graph.runtime.calls import Call

# Work is cells times channels. A thread gets a few tiles, so that none waits long for the last one,
# but only if they outweigh what Dask spends on a task.
_TILES_PER_THREAD_FROM_WORK = {2: 1 << 20, 8: 1 << 29}
_MOST_WORK_PER_TILE = 1 << 42  # under a second on a GPU
_MOST_WORK_PER_PARTITION = 1 << 47  # of a result: what a crash can cost, about 20 s of a GPU
_LEAST_ROWS_PER_PARTITION = 256  # fewer would leave a GPU waiting for the other side's reads
_MOST_TILES = 1 << 16  # beyond this, tiles grow, up to a partition on each side


@dataclass(frozen=True)
class Side:
    """One side of the table: small partitions joined, and large ones to be cut into shares."""

    plan: Plan
    shares: tuple[int, ...]

    @classmethod
    def cut(cls, plan: Plan, bands: float, most_rows: float = math.inf) -> Side:
        """Aim at `bands` equal bands, none above a partition's size or `most_rows`."""
        most_items = min(
            max(plan.sizes.items.sum(), 1) / bands,
            config.partition_bytes() / max(plan.schema.item_bytes, 1),
        )
        plan = repartition.with_divisions(plan, _divisions(plan, most_items, most_rows))
        shares = np.minimum(np.rint(plan.sizes.items / most_items), np.diff(plan.divisions))
        return cls(plan, tuple(np.maximum(shares, 1).astype(int).tolist()))

    def with_known_rows(self) -> Side:
        """Make a partition of each share, so that the client knows which rows each band has."""
        cuts = [0]
        for index, count in enumerate(self.shares):
            first, stop = self.plan.divisions[index : index + 2].tolist()
            if count > 1:
                splits = np.append(0, np.cumsum(self.plan.row_items(index))).astype(np.int64)
                cuts += [first + Share(i, count).of(splits).start for i in range(1, count)]
            cuts.append(stop)
        return Side(repartition.with_divisions(self.plan, cuts), (1,) * (len(cuts) - 1))

    def bands(self, partition: int, fields: Selection) -> list[Call]:
        """Return the calls that load each share of a partition."""
        count = self.shares[partition]
        return [
            self.plan.call(partition, fields._replace(share=Share(i, count) if count > 1 else None))
            for i in range(count)
        ]

    def all_bands(self, fields: Selection) -> list[Call]:
        """Return the calls that load the whole side, band by band."""
        return [band for index in range(len(self.shares)) for band in self.bands(index, fields)]


def cut_table(x: Plan, y: Plan, most_x_rows: float = math.inf) -> tuple[Side, Side]:
    """Cut both sides, so that every band of `x` against every band of `y` is a tile."""
    x_items, y_items = (max(int(plan.sizes.items.sum()), 1) for plan in (x, y))
    x_rows, y_rows = (max(int(plan.divisions[-1]), 1) for plan in (x, y))
    tiles = tile_count(x_items * y_items * math.prod(x.schema.dense_shape))
    # Square tiles read least. But a costly y is held until every band of x has met it, so if it is
    # the larger side, x stays whole where it can.
    x_bands = math.sqrt(tiles * x_items / y_items)
    if y_items > x_items and calls.is_costly(y.call(0)):
        x_bands = 1
    x_bands = min(max(x_bands, tiles / y_rows, 1), tiles, x_rows)
    x_side = Side.cut(x, round(x_bands), most_x_rows)
    return x_side, Side.cut(y, math.ceil(tiles / sum(x_side.shares)))


def tile_count(work: float, threads: int | None = None) -> int:
    """Return how many tasks so much work deserves on some threads; by default, the scheduler's."""
    threads = threads or workers.thread_count()
    wanted = [min(n * threads, work / least) for n, least in _TILES_PER_THREAD_FROM_WORK.items()]
    return math.ceil(max(*wanted, min(work / _MOST_WORK_PER_TILE, _MOST_TILES), 1))


def result_divisions(x: Plan, y: Plan, most_rows: float = math.inf) -> tuple[list[int], float]:
    """Return where a result for each row of `x` is cut on any cluster, and its most rows."""
    work = float(x.sizes.items.sum()) * float(y.sizes.items.sum()) * math.prod(x.schema.dense_shape)
    by_work = int(x.divisions[-1]) * _MOST_WORK_PER_PARTITION // max(work, 1)
    most_rows = min(most_rows, max(by_work, _LEAST_ROWS_PER_PARTITION))
    return _divisions(x, -1, most_rows), most_rows


def _divisions(plan: Plan, most_items: float, most_rows: float) -> list[int]:
    """Join neighbouring partitions while they stay small, and cut those with too many rows."""
    cuts, held = [0], 0
    old = plan.divisions.tolist()
    for start, stop, items in zip(old, old[1:], plan.sizes.items.tolist(), strict=False):
        is_full = plan.sizes.is_guess or held + items > most_items or stop - cuts[-1] > most_rows
        if start > cuts[-1] and is_full:
            cuts.append(start)
            held = 0
        held += items
        if stop - start > most_rows:
            count = math.ceil((stop - start) / most_rows)
            cuts += [start + (stop - start) * piece // count for piece in range(1, count + 1)]
            held = 0
    return cuts if len(cuts) > 1 and cuts[-1] == old[-1] else [*cuts, old[-1]]
