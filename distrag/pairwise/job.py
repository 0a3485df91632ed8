"""`Job`, which cuts two batches in memory into blocks. A subclass computes a block's distances.

A block, and each side's rows for it, must fit the device's *working memory*: the size to which
`working_bytes` limits a temporary array.
"""

from __future__ import annotations

import abc
import itertools
import math
from collections.abc import Iterator, Sized
from typing import Generic, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk
from distrag.arrays.core.attrs import text
from distrag.device import (
    Array,
    Device,
    empty,
    is_small,
    resolve_device,
    to_device,
    to_host,
    working_bytes,
)
from distrag.graph.runtime import config
from distrag.pairwise.measure import Measure
from distrag.pairwise.top_k import Neighbours

_VALUES_PER_NEIGHBOUR = 4  # a distance and an int64 row, twice over when blocks are merged

Rows = TypeVar("Rows", bound=Sized)
"""Some rows on the job's device, in the form that its kernels take."""

Labels: TypeAlias = tuple[NDArray[np.int64], NDArray[np.int64]] | None
"""A number for each query and each row. A pair with equal numbers is left out."""


class Job(abc.ABC, Generic[Rows]):
    """Two batches to compare, with the device and the dtype in which the work is done."""

    item_size: int = 1
    """The memory for a frame, a token or an entry, counted in values of `dtype`."""
    row_overhead: int = 1
    """The same for a row, counted in items."""
    max_k_without_matrix: int = 0
    """Up to this k, `nearest` keeps no matrix of distances, so its blocks can be far larger."""

    def __init__(self, x: Chunk, y: Chunk, measure: Measure, device: Device | None = None) -> None:
        self.x, self.y, self.measure = x, y, measure
        self.x_splits, self.y_splits = _host_splits(x), _host_splits(y)
        self.dtype = measure._dtype(x.dtype, y.dtype)
        self.channels = max(math.prod(side.values.shape[1:]) for side in (x, y))
        self.device = device or resolve_device(config.device())
        self.max_values = working_bytes(self.device) // self.dtype.itemsize
        self.max_side_values = self.max_y_rows = self.max_values
        self.ranker: Device = "cpu" if is_small(len(x) * len(y), self.device) else self.device
        self.result_device: Device = "cuda" if "cuda" in (x.device, y.device) else "cpu"

    # What a subclass provides

    @abc.abstractmethod
    def _prepare(self, side: Chunk, items: slice, splits: NDArray[np.int64]) -> Rows:
        """Convert the rows that have some `items` of a batch's values, which `splits` divide."""

    @abc.abstractmethod
    def row_pairs(self, x: Rows, y: Rows) -> Array:
        """Return the distance of each row of `x` from the same row of `y`."""

    @abc.abstractmethod
    def all_pairs(self, x: Rows, y: Rows) -> Array:
        """Return one block of the matrix: every row of `x` against every row of `y`."""

    # What a subclass may do faster

    def among_themselves(self, band: Rows) -> Array:
        """Return a block on the diagonal of a batch against itself."""
        return self.all_pairs(band, band)

    def nearest(self, x: Rows, y: Rows, k: int, labels: Labels, so_far: Array | None) -> Neighbours:
        """Return each query's k nearest rows in a block.

        `so_far` has its k least distances in the blocks before. Any beyond those may be missed.
        """
        return self.best_in(self.all_pairs(x, y), k, self.skipped(labels))

    def up_to(self, x: Rows, y: Rows, radius: float) -> Array:
        """Return a block in which the distances beyond `radius` need not be exact."""
        return self.all_pairs(x, y)

    # Blocks

    def cut(self, splits: NDArray[np.int64], max_rows: int, first: int = 0) -> list[slice]:
        """Cut the rows from `first` on into about equal slices that fit the working memory.

        `splits` are the row splits of `x` or of `y`. No slice has more than `max_rows` rows.
        """
        rows = len(splits) - 1
        by_rows = np.linspace(first, rows, -((first - rows) // max(max_rows, 1)) + 1)
        blocks: list[slice] = []
        for start, stop in itertools.pairwise(by_rows.astype(np.int64).tolist()):
            items = splits[stop] - splits[start] + self.row_overhead * (stop - start)
            if items * self.item_size <= self.max_side_values:  # Usually no row's size is needed.
                blocks.append(slice(start, stop))
                continue
            overheads = self.row_overhead * np.arange(stop - start + 1)
            sizes = splits[start : stop + 1] - splits[start] + overheads
            blocks += even_runs(sizes * self.item_size, self.max_side_values, start)
        return blocks

    def table(self, k: int = 0) -> Iterator[tuple[slice, Rows, Iterator[tuple[slice, Rows]]]]:
        """Cut the matrix of all pairs into blocks, and yield them a band of x's rows at a time.

        Each item is (slice of x, its rows, blocks). `blocks` yields (slice of y, its rows), in
        order. With `k`, the blocks are for `nearest`.
        """
        if not len(self.x) or not len(self.y):
            return
        if 0 < k <= self.max_k_without_matrix:
            runs, width = self.cut(self.y_splits, self.max_y_rows), _VALUES_PER_NEIGHBOUR * k
        else:
            widest = max(math.isqrt(self.max_values), self.max_values // len(self.x))
            runs = self.cut(self.y_splits, min(widest, self.max_y_rows))
            width = max(columns.stop - columns.start for columns in runs)
        for rows in self.cut(self.x_splits, self.max_values // width):
            yield rows, self.x_rows(rows), ((columns, self.y_rows(columns)) for columns in runs)

    def x_rows(self, rows: slice) -> Rows:
        """Return a slice of x's rows."""
        return self._rows(self.x, self.x_splits[rows.start : rows.stop + 1])

    def y_rows(self, rows: slice) -> Rows:
        """Return a slice of y's rows."""
        return self._rows(self.y, self.y_splits[rows.start : rows.stop + 1])

    def _rows(self, side: Chunk, splits: NDArray[np.int64]) -> Rows:
        first = splits[0]
        return self._prepare(side, slice(first, splits[-1]), splits - first if first else splits)

    def require_rows_of_at_most(
        self, limit: int, advice: str = "Cut it into shorter rows."
    ) -> None:
        """Raise `ValueError` if a row is longer than `limit`."""
        for splits in self.x_splits, self.y_splits:
            if splits[-1] > limit and (longest := np.diff(splits).max()) > limit:
                raise ValueError(
                    f"Expected rows of at most {limit} frames, got one of {longest}. {advice}"
                )

    # Results

    def empty(self, *shape: int) -> Array:
        """Allocate distances on the job's device."""
        return empty(shape, self.dtype, self.device)

    def labels(self, name: str) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return an attribute of both batches as integers that are equal where it is."""
        keys = text.concatenate([self.x.row_attrs[name], self.y.row_attrs[name]])
        numbers = np.unique(keys, return_inverse=True)[1]
        return numbers[: len(self.x)], numbers[len(self.x) :]

    def skipped(self, labels: Labels) -> Array | None:
        """Return a mask of the pairs that are left out, on the device that ranks them."""
        if labels is None:
            return None
        return to_device(labels[0], self.ranker)[:, None] == to_device(labels[1], self.ranker)

    def best_in(self, block: Array, k: int, skip: Array | None) -> Neighbours:
        """Keep the k least distances in each row of a block, which may be overwritten."""
        block = to_device(block, self.ranker)
        return Neighbours.among(block, k, skip, self.measure._may_be_negative)

    def deliver(self, array: Array) -> Array:
        """Move an array to the result's device: the GPU if either batch is there."""
        return to_device(array, self.result_device)


def home_of(x: Chunk, y: Chunk) -> Array:
    """Return the values of a batch that is on the result's device, as a handle to that device."""
    return x.values if x.device == "cuda" else y.values


def even_runs(sizes: Array, max_size: float, first: int = 0) -> list[slice]:
    """Cut items into slices of about equal size, each less than one item above `max_size`.

    `sizes` is the cumulative size before each item and after the last. Items are numbered from
    `first`.
    """
    marks = np.linspace(0, sizes[-1], math.ceil(float(sizes[-1]) / max_size) + 1)
    cuts = first + np.unique(np.searchsorted(sizes, marks))
    return list(itertools.starmap(slice, itertools.pairwise(cuts.tolist())))


def _host_splits(side: Chunk) -> NDArray[np.int64]:
    """Return where each row's items start. A dense row is one item."""
    return (
        to_host(side.ragged_shape.row_splits(1)) if side.ragged_axes else np.arange(len(side) + 1)
    )
