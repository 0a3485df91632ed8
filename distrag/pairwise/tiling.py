"""Cut the matrix of all pairs of two collections into tiles with similar amounts of work.

Each collection is cut into *bands* of consecutive rows. A *tile* is a band of x against a band of
y, and is computed by one task. *Work* is the items of x times the items of y, times the measure's
*weight*. For DTW, that is table cells times channels.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.graph.plans import repartition
from distrag.graph.plans.base import Plan
from distrag.graph.plans.row_items import map_row_items
from distrag.graph.plans.selection import Selection, Share
from distrag.graph.runtime import calls, config, workers
from distrag.graph.runtime.calls import Call
from distrag.kernels.dtw.sequences import MIN_TENSOR_CORE_CHANNELS

# Each thread gets a few tiles, so that none waits long for the last tile. But a tile must outweigh
# Dask's overhead for a task. So it gets two tiles of the least work, and up to eight of ample work.
_MIN_WORK_PER_TILE, _AMPLE_WORK_PER_TILE = 1 << 20, 1 << 29
# With wide frames on a GPU, a smaller tile would take less time than bringing its queries there.
_AMPLE_WIDE_WORK_PER_TILE = 1 << 40
_MAX_WORK_PER_TILE = 1 << 42  # under a second on a GPU
_MAX_WORK_PER_PARTITION = 1 << 47  # a crash loses a result's partition; this is 20 s on a GPU
_MIN_ROWS_PER_PARTITION = 256  # with fewer, a GPU would mostly wait for reads of the other side
_MAX_TILES = 1 << 16  # beyond this, tiles grow, up to a whole partition on each side


@dataclass(frozen=True)
class Side:
    """One collection, cut into bands.

    Small partitions have been joined. A large one is divided into *shares* with about equally many
    items, whose rows are found only when a task loads the partition. Each share is a band.
    """

    plan: Plan
    shares: tuple[int, ...]
    """The number of shares in each partition."""

    @classmethod
    def cut(cls, plan: Plan, bands: float, max_rows: float = math.inf) -> Side:
        """Cut a plan into about `bands` equal bands, within the partition size and `max_rows`."""
        max_items = min(
            max(plan.sizes.items.sum(), 1) / bands,
            config.partition_bytes() / max(plan.schema.item_bytes, 1),
        )
        plan = repartition.with_divisions(plan, _divisions(plan, max_items, max_rows))
        shares = np.minimum(np.rint(plan.sizes.items / max_items), np.diff(plan.divisions))
        side = cls(plan, tuple(np.maximum(shares, 1).astype(int).tolist()))
        return side if plan.schema.ragged_axes else side.with_known_rows()  # with no row splits

    def with_known_rows(self) -> Side:
        """Turn each share into a partition, so that every band's rows are known in advance."""
        cuts, is_shared = [0], np.array(self.shares) > 1
        starts = map_row_items(_starts_of_shares, [self.plan], self.shares, where=is_shared)
        for index, (first, stop) in enumerate(itertools.pairwise(self.plan.divisions.tolist())):
            cuts += [*(first + start for start in starts.get(index, ())), stop]
        return Side(repartition.with_divisions(self.plan, cuts), (1,) * (len(cuts) - 1))

    def bands(self, partition: int, fields: Selection) -> list[Call]:
        """Return the calls that load each share of a partition."""
        count = self.shares[partition]
        return [
            self.plan.call(partition, fields._replace(share=Share(i, count) if count > 1 else None))
            for i in range(count)
        ]

    def all_bands(self, fields: Selection) -> list[Call]:
        """Return the calls that load every band, in order."""
        return [band for index in range(len(self.shares)) for band in self.bands(index, fields)]


def cut_table(x: Plan, y: Plan, weight: float, max_x_rows: float = math.inf) -> tuple[Side, Side]:
    """Cut both collections into bands. No band of `x` has more than `max_x_rows` rows."""
    x_items, y_items = (max(int(plan.sizes.items.sum()), 1) for plan in (x, y))
    x_rows, y_rows = (max(int(plan.divisions[-1]), 1) for plan in (x, y))
    tiles = tile_count(x_items * y_items * weight, weight)
    # Square tiles read the fewest bytes. But if y is costly to make, Dask holds each of its bands
    # until all their tiles have run. So if such a y is the larger side, x stays whole if possible.
    x_bands = math.sqrt(tiles * x_items / y_items)
    if y_items > x_items and calls.is_costly(y.call(0)):
        x_bands = 1
    x_bands = min(max(x_bands, tiles / y_rows, 1), tiles, x_rows)
    x_side = Side.cut(x, round(x_bands), max_x_rows)
    return x_side, Side.cut(y, math.ceil(tiles / sum(x_side.shares)))


def tile_count(work: float, weight: float, threads: int | None = None) -> int:
    """Return the number of tasks for `work` on some threads; by default, the scheduler's."""
    ample = _AMPLE_WORK_PER_TILE
    if threads is None:
        threads = workers.thread_count()
        if weight >= MIN_TENSOR_CORE_CHANNELS and workers.all_use_gpus(config.device()):
            ample = _AMPLE_WIDE_WORK_PER_TILE
    wanted = [min(n * threads, work / size) for n, size in ((2, _MIN_WORK_PER_TILE), (8, ample))]
    return math.ceil(max(*wanted, min(work / _MAX_WORK_PER_TILE, _MAX_TILES), 1))


def result_divisions(
    x: Plan, y: Plan, weight: float, max_rows: float = math.inf
) -> tuple[list[int], float]:
    """Return the divisions of a result with a row for each row of `x`, and their limit on rows.

    They do not depend on the cluster, so a write of the result can be resumed on another cluster.
    """
    work = float(x.sizes.items.sum()) * float(y.sizes.items.sum()) * weight
    by_work = int(x.divisions[-1]) * _MAX_WORK_PER_PARTITION // max(work, 1)
    max_rows = min(max_rows, max(by_work, _MIN_ROWS_PER_PARTITION))
    return _divisions(x, -1, max_rows), max_rows


def _starts_of_shares(count: int, lengths: NDArray[Any]) -> list[int]:
    """Return the first row of each of a partition's `count` shares, except the first."""
    splits = np.append(0, np.cumsum(lengths)).astype(np.int64)
    return [Share(index, count).of(splits).start for index in range(1, count)]


def _divisions(plan: Plan, max_items: float, max_rows: float) -> list[int]:
    """Return divisions that join small neighbouring partitions, and cut those with many rows."""
    cuts, held = [0], 0
    old = plan.divisions.tolist()
    for start, stop, items in zip(old, old[1:], plan.sizes.items.tolist(), strict=False):
        is_full = plan.sizes.is_guess or held + items > max_items or stop - cuts[-1] > max_rows
        if start > cuts[-1] and is_full:
            cuts.append(start)
            held = 0
        held += items
        if stop - start > max_rows:
            count = math.ceil((stop - start) / max_rows)
            cuts += [start + (stop - start) * piece // count for piece in range(1, count + 1)]
            held = 0
    return cuts if len(cuts) > 1 and cuts[-1] == old[-1] else [*cuts, old[-1]]
