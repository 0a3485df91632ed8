"""DTW on batches in memory, cut into blocks that fit the device's working memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Ragged
from distrag.device import (
    Array,
    namespace,
    resolve_device,
    to_device,
    to_host,
    using_device_of,
    working_bytes,
)
from distrag.dtw.arguments import Options, work_dtype
from distrag.dtw.neighbours import Neighbours
from distrag.graph import settings
from distrag.kernels import dtw as kernels


def pairs(x: Ragged, y: Ragged, options: Options) -> Array:
    """Return the value of each row of `x` against the same row of `y`."""
    with using_device_of(home := _home(x, y)):
        job = _Job(x, y, options)
        out = namespace(home).empty(len(x), job.dtype)
        for rows in job.cut(job.x_splits + job.y_splits, len(x)):
            out[rows] = to_device(job.row_pairs(rows), _device(x, y))
        return out


def cdist(x: Ragged, y: Ragged, options: Options) -> Array:
    """Return the value of every row of `x` against every row of `y`."""
    with using_device_of(home := _home(x, y)):
        job = _Job(x, y, options)
        out = namespace(home).empty((len(x), len(y)), job.dtype)
        for rows, blocks in job.all_pairs():
            for columns, block in blocks:
                out[rows, columns] = to_device(block, _device(x, y))
        return out


def knn(queries: Ragged, corpus: Ragged, k: int, options: Options) -> Neighbours:
    """Return each query's k nearest rows, or all rows if the corpus has fewer."""
    with using_device_of(home := _home(queries, corpus)):
        job, xp = _Job(queries, corpus, options), namespace(home)
        shape = len(queries), min(k, len(corpus))
        out = Neighbours(xp.empty(shape, job.dtype), xp.empty(shape, np.int64), len(corpus))
        for rows, blocks in job.all_pairs():
            stretches = (Neighbours.among(block, k) for _, block in blocks)
            nearest = next(stretches)
            for stretch in stretches:
                nearest = Neighbours.merge(k, nearest, stretch)
            nearest = nearest.to(_device(queries, corpus))
            out.distances[rows], out.indices[rows] = nearest.distances, nearest.indices
        return out


def _home(x: Ragged, y: Ragged) -> Array:
    """Return an array on the device where the result belongs."""
    return x.values if x.device == "cuda" else y.values


def _device(x: Ragged, y: Ragged) -> str:
    return "cuda" if "cuda" in (x.device, y.device) else "cpu"


class _Job:
    """Two batches, and the device and type in which they are compared."""

    def __init__(self, x: Ragged, y: Ragged, options: Options) -> None:
        self.x, self.y, self.options = x, y, options
        self.x_splits, self.y_splits = _host_splits(x), _host_splits(y)
        self.dtype = work_dtype(x.dtype, y.dtype)
        self.channels = max(math.prod(side.values.shape[1:]) for side in (x, y))
        self.device = resolve_device(settings.device())
        self.most_values = working_bytes(self.device) // self.dtype.itemsize

    def cut(self, splits: NDArray[np.int64], most_rows: int) -> list[slice]:
        """Cut rows into about equal runs of at most `most_rows`, whose frames fit."""
        rows = len(splits) - 1
        if not rows:
            return []
        by_rows = np.linspace(0, rows, -(-rows // most_rows) + 1).astype(np.int64)
        blocks: list[slice] = []
        for start, stop in itertools.pairwise(by_rows.tolist()):
            # A kernel pads each row by a few frames.
            sizes = splits[start : stop + 1] - splits[start] + 8 * np.arange(stop - start + 1)
            count = -(-int(sizes[-1]) * self.channels // self.most_values)
            cuts = start + np.unique(np.searchsorted(sizes, np.linspace(0, sizes[-1], count + 1)))
            blocks += itertools.starmap(slice, itertools.pairwise(cuts.tolist()))
        return blocks

    def row_pairs(self, rows: slice) -> Array:
        x = self._prepare(self.x, self.x_splits, rows)
        y = self._prepare(self.y, self.y_splits, rows)
        out = namespace(x.frames).empty(len(x), self.dtype)
        kernels.row_pairs(x, y, out)
        return self._finish(out)

    def all_pairs(self) -> Iterator[tuple[slice, Iterator[tuple[slice, Array]]]]:
        """Yield runs of x's rows, each with its blocks of the matrix from left to right."""
        if not len(self.x) or not len(self.y):
            return
        widest = max(math.isqrt(self.most_values), self.most_values // len(self.x))
        all_columns = self.cut(self.y_splits, widest)
        width = max(columns.stop - columns.start for columns in all_columns)
        for rows in self.cut(self.x_splits, self.most_values // width):
            x = self._prepare(self.x, self.x_splits, rows)
            yield rows, ((columns, self._block(x, columns)) for columns in all_columns)

    def _block(self, x: kernels.Sequences, columns: slice) -> Array:
        y = self._prepare(self.y, self.y_splits, columns)
        out = namespace(x.frames).empty((len(x), len(y)), self.dtype)
        kernels.all_pairs(x, y, out)
        return self._finish(out)

    def _prepare(self, side: Ragged, splits: NDArray[np.int64], rows: slice) -> kernels.Sequences:
        splits = splits[rows.start : rows.stop + 1]
        frames = to_device(side.values[splits[0] : splits[-1]], self.device)
        return kernels.Sequences.prepare(
            frames.reshape(len(frames), self.channels),
            splits - splits[0],
            dtype=self.dtype,
            metric=self.options.metric,
            window=self.options.window,
        )

    def _finish(self, values: Array) -> Array:
        return namespace(values).sqrt(values, out=values) if self.options.root else values


def _host_splits(side: Ragged) -> NDArray[np.int64]:
    splits = to_host(side.row_splits(1))
    if (
        splits[-1] > kernels.LONGEST_ROW
        and (longest := np.diff(splits).max()) > kernels.LONGEST_ROW
    ):
        raise ValueError(
            f"Expected rows of at most {kernels.LONGEST_ROW} frames, got one of {longest}. "
            "Cut it into shorter rows."
        )
    return splits
