"""The jobs that compare sequences with the DTW kernels."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk
from distrag.device import Array, namespace, to_device
from distrag.kernels import dtw as kernels
from distrag.kernels.dtw.sequences import LONGEST_ROW, PLAIN, Rule, Sequences
from distrag.metrics import precision
from distrag.metrics.pruning import Pruner
from distrag.pairwise.job import Job, Labels
from distrag.pairwise.measure import Measure
from distrag.pairwise.range_errors import refuse_overflow
from distrag.pairwise.top_k import Neighbours


class SequenceJob(Job[Sequences]):
    """Compares sequences under one rule. A *sum* is a kernel's result, before `finish`."""

    row_overhead = 8  # the most frames by which the kernels pad a row
    may_be_wide = True

    def __init__(
        self,
        x: Chunk,
        y: Chunk,
        measure: Measure,
        cost: str,
        window: float | None = None,
        rule: Rule = PLAIN,
        root: bool = False,
        normalize: bool = False,
    ) -> None:
        super().__init__(x, y, measure)
        self.require_rows_of_at_most(LONGEST_ROW)
        self._cost, self._window, self._rule = cost, window, rule
        self._root, self._normalize, self._pruner = root, normalize, Pruner()
        self.item_size = 2 * self.channels + 2 if rule.looks_back else self.channels

    def row_pairs(self, x: Sequences, y: Sequences) -> Array:
        values = self.finish(self.row_sums(x, y), x.lengths, y.lengths)
        return precision.checked(self, x, y, values)

    def all_pairs(self, x: Sequences, y: Sequences) -> Array:
        return precision.checked(self, x, y, self.unchecked_pairs(x, y))

    def among_themselves(self, band: Sequences) -> Array:
        if self._rule != PLAIN:  # A triangle would need a second kernel to be compiled.
            return self.all_pairs(band, band)
        # Each row is paired with the rows that come before it in order of length. Rows of similar
        # length, which the kernels run side by side, then have nearly the same list of partners.
        xp, size, order = namespace(band.frames), len(band), np.argsort(band.lengths, kind="stable")
        order, ranks = xp.asarray(order, np.int32), xp.asarray(np.argsort(order))[:, None]
        sums = xp.zeros((size, size), self.dtype)
        kernels.listed_pairs(band, band, xp.where(xp.arange(size) <= ranks, order, -1), sums)
        sums = xp.where(ranks >= ranks.T, sums, sums.T)
        values = self.finish(sums, band.lengths[:, None], band.lengths)
        return precision.checked(self, band, band, values)

    def nearest(
        self, x: Sequences, y: Sequences, k: int, labels: Labels, so_far: Array | None
    ) -> Neighbours:
        xp, skip = namespace(x.frames), self.skipped(labels)
        limits = xp.full((len(x), k), np.inf, self.dtype) if so_far is None else xp.asarray(so_far)
        block = self._pruner.block(self, x, y, limits, k=k, skip=skip)
        return self.checked_neighbours(x, y, self.best_in(block, k, skip))

    def up_to(self, x: Sequences, y: Sequences, radius: float) -> Array:
        limits = namespace(x.frames).full((len(x), 1), radius, self.dtype)
        block = self._pruner.block(self, x, y, limits)
        if (ceiling := precision.ceiling_of(self, x, y)) <= radius:
            refuse_overflow(block, ceiling)
        precision.refuse_underflow(self, x, y, block)
        return block

    def checked_neighbours(self, x: Sequences, y: Sequences, found: Neighbours) -> Neighbours:
        """Refuse neighbours whose distances have underflowed, and note the ceiling."""
        precision.refuse_underflow(self, x, y, *found.fields)
        return replace(found, ceiling=precision.ceiling_of(self, x, y))

    def unchecked_pairs(self, x: Sequences, y: Sequences) -> Array:
        """Return `all_pairs`, without a check for overflow or underflow."""
        return self.finish(self.all_sums(x, y), x.lengths[:, None], y.lengths)

    def row_sums(self, x: Sequences, y: Sequences) -> Array:
        """Return the sum of each row of `x` against the same row of `y`."""
        kernels.row_pairs(x, y, sums := self.empty(len(x)))
        return sums

    def all_sums(self, x: Sequences, y: Sequences) -> Array:
        """Return the sum of every row of `x` against every row of `y`."""
        kernels.all_pairs(x, y, sums := self.empty(len(x), len(y)))
        return sums

    def finish(self, sums: Array, x_lengths: Array, y_lengths: Array = 0) -> Array:
        """Apply `normalize` and `root` to the kernels' sums, in place, and return them.

        For given lengths this keeps the order of the sums, so it may be applied to bounds too.
        """
        xp = namespace(sums)
        if self._normalize:
            lengths = xp.asarray(x_lengths, self.dtype) + xp.asarray(y_lengths, self.dtype)
            sums /= xp.maximum(lengths, 1)
        return xp.sqrt(sums, out=sums) if self._root else sums

    def sums_up_to(self, distances: NDArray[Any], lengths: NDArray[np.int64]) -> NDArray[Any]:
        """Undo `finish` for queries of some lengths, rounding up. The results are finite."""
        limits = np.finfo(self.dtype)
        with np.errstate(over="ignore"):
            sums = distances**2 if self._root else distances
            sums = sums * np.maximum(lengths, 1) if self._normalize else sums
            return np.asarray(np.minimum(sums * (1 + 8 * limits.eps), limits.max), self.dtype)

    def _prepare(self, side: Chunk, items: slice, splits: NDArray[np.int64]) -> Sequences:
        frames = to_device(side.values[items], self.device)
        splits_on_device = None
        if side.ragged_axes and len(splits) > len(side) and side.device == self.device:
            splits_on_device = namespace(frames).ascontiguousarray(side.ragged_shape.row_splits(1))
        return Sequences.prepare(
            frames.reshape(len(frames), self.channels),
            splits,
            splits_on_device,
            dtype=self.dtype,
            metric=self._cost,
            window=self._window,
            rule=self._rule,
            may_be_wide=self.may_be_wide,
        )


class ByChannelJob(SequenceJob):
    """Aligns each channel by itself, and adds the results."""

    def row_sums(self, x: Sequences, y: Sequences) -> Array:
        return _total(map(super().row_sums, _channels(x), _channels(y)))

    def all_sums(self, x: Sequences, y: Sequences) -> Array:
        return _total(map(super().all_sums, _channels(x), _channels(y)))


def _channels(side: Sequences) -> Iterator[Sequences]:
    return (replace(side, frames=values[:, None]) for values in side.by_channel)


def _total(terms: Iterator[Array]) -> Array:
    total = next(terms)
    with np.errstate(over="ignore"):  # `precision` reports it
        for term in terms:
            total += term
    return total


# A block meets many others, and is compared with itself only once.
_own_sums = weakref.WeakKeyDictionary[Sequences, Array]()


class DivergenceJob(SequenceJob):
    """Subtracts from a pair's sum the mean of its two rows' sums against themselves."""

    def row_sums(self, x: Sequences, y: Sequences) -> Array:
        return super().row_sums(x, y) - (self._half_own(x) + self._half_own(y))

    def all_sums(self, x: Sequences, y: Sequences) -> Array:
        sums = super().all_sums(x, y)
        sums -= self._half_own(x)[:, None] + self._half_own(y)
        return sums

    def _half_own(self, side: Sequences) -> Array:
        if side not in _own_sums:
            xp, sums = namespace(side.frames), super().row_sums(side, side)
            _own_sums[side] = xp.where(xp.isfinite(sums), sums / 2, 0)
        return _own_sums[side]
