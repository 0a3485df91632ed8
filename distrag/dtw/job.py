"""Cut two batches in memory into blocks, and prepare each block for the kernels.

A block, and each side's frames for it, must fit the device's *working memory*: the size to which
`working_bytes` limits a temporary array.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Ragged
from distrag.arrays.core.attrs import text
from distrag.device import (
    Array,
    Device,
    namespace,
    resolve_device,
    to_device,
    to_host,
    working_bytes,
)
from distrag.dtw.arguments import Options, work_dtype
from distrag.graph.runtime import config
from distrag.kernels import dtw as kernels
from distrag.kernels.dtw.sequences import LONGEST_ROW, Sequences

_PADDING = 8  # the most frames by which the kernels pad a row


class Job:
    """Two batches to compare, with the device and the dtype in which the work is done."""

    def __init__(self, x: Ragged, y: Ragged, options: Options) -> None:
        self.x, self.y, self.options = x, y, options
        self.x_splits, self.y_splits = _host_splits(x), _host_splits(y)
        self.dtype = work_dtype(x.dtype, y.dtype)
        self.channels = max(math.prod(side.values.shape[1:]) for side in (x, y))
        self.device = resolve_device(config.device())
        self.max_values = working_bytes(self.device) // self.dtype.itemsize
        self.result_device: Device = "cuda" if "cuda" in (x.device, y.device) else "cpu"

    def cut(self, splits: NDArray[np.int64], max_rows: int, first: int = 0) -> list[slice]:
        """Cut the rows from `first` on into about equal slices that fit the working memory.

        `splits` are the row splits of `x` or of `y`. No slice has more than `max_rows` rows.
        """
        rows = len(splits) - 1
        by_rows = np.linspace(first, rows, -((first - rows) // max(max_rows, 1)) + 1)
        blocks: list[slice] = []
        for start, stop in itertools.pairwise(by_rows.astype(np.int64).tolist()):
            frames = splits[stop] - splits[start] + _PADDING * (stop - start)
            if frames * self.channels <= self.max_values:  # the usual case needs no row's size
                blocks.append(slice(start, stop))
                continue
            padding = _PADDING * np.arange(stop - start + 1)
            sizes = splits[start : stop + 1] - splits[start] + padding
            blocks += even_runs(sizes * self.channels, self.max_values, start)
        return blocks

    def table(self) -> Iterator[tuple[slice, Sequences, Iterator[tuple[slice, Sequences]]]]:
        """Cut the matrix of all pairs into blocks, and yield them a band of x's rows at a time.

        Each item is (slice of x, its rows, blocks). `blocks` yields (slice of y, its rows), in
        order.
        """
        if not len(self.x) or not len(self.y):
            return
        widest = max(math.isqrt(self.max_values), self.max_values // len(self.x))
        runs = self.cut(self.y_splits, widest)
        width = max(columns.stop - columns.start for columns in runs)
        for rows in self.cut(self.x_splits, self.max_values // width):
            yield rows, self.x_rows(rows), ((columns, self.y_rows(columns)) for columns in runs)

    def x_rows(self, rows: slice) -> Sequences:
        """Return a slice of x's rows, on the device and in the form that the kernels take."""
        return self._prepare(self.x, self.x_splits, rows)

    def y_rows(self, rows: slice) -> Sequences:
        """Return a slice of y's rows, on the device and in the form that the kernels take."""
        return self._prepare(self.y, self.y_splits, rows)

    def all_pairs(self, x: Sequences, y: Sequences) -> Array:
        """Return one block of the matrix: every row of `x` against every row of `y`."""
        kernels.all_pairs(x, y, out := namespace(x.frames).empty((len(x), len(y)), self.dtype))
        return self.finish(out, x.lengths[:, None], y.lengths)

    def finish(self, sums: Array, x_lengths: Array, y_lengths: Array = 0) -> Array:
        """Apply `normalize` and `root` to the kernels' sums, in place, and return them.

        For given lengths this keeps the order of the sums, so it may be applied to bounds too.
        """
        xp = namespace(sums)
        if self.options.normalize:
            lengths = xp.asarray(x_lengths, self.dtype) + xp.asarray(y_lengths, self.dtype)
            sums /= xp.maximum(lengths, 1)
        return xp.sqrt(sums, out=sums) if self.options.root else sums

    def sums_up_to(self, distances: NDArray[Any], lengths: NDArray[np.int64]) -> NDArray[Any]:
        """Undo `finish` for queries of some lengths, rounding up. The results are finite."""
        limits = np.finfo(self.dtype)
        with np.errstate(over="ignore"):
            sums = distances**2 if self.options.root else distances
            sums = sums * np.maximum(lengths, 1) if self.options.normalize else sums
            return np.asarray(np.minimum(sums * (1 + 8 * limits.eps), limits.max), self.dtype)

    def labels(self, name: str) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return an attribute of both batches as integers that are equal where it is."""
        keys = text.concatenate([self.x.row_attrs[name], self.y.row_attrs[name]])
        numbers = np.unique(keys, return_inverse=True)[1]
        return numbers[: len(self.x)], numbers[len(self.x) :]

    def deliver(self, array: Array) -> Array:
        """Move an array to the result's device: the GPU if either batch is there."""
        return to_device(array, self.result_device)

    def _prepare(self, side: Ragged, splits: NDArray[np.int64], rows: slice) -> Sequences:
        splits = splits[rows.start : rows.stop + 1]
        frames = to_device(side.values[splits[0] : splits[-1]], self.device)
        return Sequences.prepare(
            frames.reshape(len(frames), self.channels),
            splits - splits[0],
            dtype=self.dtype,
            metric=self.options.metric,
            window=self.options.window,
        )


def home_of(x: Ragged, y: Ragged) -> Array:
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


def _host_splits(side: Ragged) -> NDArray[np.int64]:
    """Return a batch's row splits on the host. Raise `ValueError` if a row is too long."""
    splits = to_host(side.row_splits(1))
    if splits[-1] > LONGEST_ROW and (longest := np.diff(splits).max()) > LONGEST_ROW:
        raise ValueError(
            f"Expected rows of at most {LONGEST_ROW} frames, got one of {longest}. "
            "Cut it into shorter rows."
        )
    return splits
