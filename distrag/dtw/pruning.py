"""Leaving out the pairs that a lower bound shows to be too far apart."""

from __future__ import annotations

import numpy as np

from distrag.device import Array, namespace
from distrag.dtw import precision
from distrag.dtw.job import Job
from distrag.kernels import dtw as kernels
from distrag.kernels.dtw import Sequences

# Below these, sorting the bounds or launching the rounds takes longer than all pairs do.
_LEAST_CELLS_PER_PAIR = {"cpu": 1 << 11, "cuda": 1 << 13}
_LEAST_CELLS = {"cpu": 1 << 24, "cuda": 1 << 35}
_FIRST_ROUND = 8
_MOST_SURVIVORS = 0.5  # a listed pair takes longer than one of all pairs


class Pruner:
    """Gives blocks of the matrix in which any entry above its row's limit may be infinite.

    Once the bounds have failed to pay on a block, it no longer tries them.
    """

    def __init__(self, job: Job) -> None:
        self._job, self._pays = job, True

    def block(
        self, x: Sequences, y: Sequences, limits: Array, *, k: int = 0, skip: Array | None = None
    ) -> Array:
        """`limits` has one for each row; or, with `k`, the row's k nearest values so far.

        Entries that `skip` marks are not wanted. Those that overflow are capped.
        """
        ceiling = precision.ceiling_of(self._job, x, y)
        # A pruned entry could not be told from one that has overflowed.
        if ceiling == np.inf and self._pays and self._may_pay(x, y):
            if (block := self._pruned(x, y, limits, k, skip)) is not None:
                return block
            self._pays = False
        precision.cap(x, y, block := self._job.all_pairs(x, y), ceiling)
        return block

    def _may_pay(self, x: Sequences, y: Sequences) -> bool:
        if x.radii is None or not kernels.has_lower_bounds(x, y):
            return False
        length, device = int(x.lengths[0]), self._job.device
        cells = length * min(2 * int(x.radii[0]) + 1, length) * x.channels
        return (
            cells >= _LEAST_CELLS_PER_PAIR[device]
            and cells * len(x) * len(y) >= _LEAST_CELLS[device]
        )

    def _pruned(
        self, x: Sequences, y: Sequences, limits: Array, k: int, skip: Array | None
    ) -> Array | None:
        """Compute each row's pairs in the order of their bounds, in rounds of growing width."""
        xp, job, lengths = namespace(x.frames), self._job, (x.lengths[0], y.lengths[0])
        bounds = job.finish(kernels.lower_bounds(x, y), *lengths)
        if skip is not None:
            bounds[skip] = np.nan  # which sorts last, and is within no limit
        order, sums = xp.argsort(bounds, axis=1), xp.full(bounds.shape, np.inf, job.dtype)
        done, width = 0, max(k, _FIRST_ROUND) if k else len(y)
        while done < len(y):
            limit, partners = xp.fmin(limits[:, -1:], np.inf), order[:, done : done + width]
            if (done > 4 * max(k, _FIRST_ROUND) or not k) and (
                bounds <= limit
            ).mean() > _MOST_SURVIVORS:
                return None
            is_wanted = xp.take_along_axis(bounds, partners, axis=1) <= limit
            if not (count := int(is_wanted.sum(axis=1).max())):
                break
            partners, is_wanted = partners[:, :count], is_wanted[:, :count]
            kernels.listed_pairs(x, y, xp.where(is_wanted, partners, -1), sums)
            if k:
                found = job.finish(xp.take_along_axis(sums, partners, axis=1), *lengths)
                limits, _ = kernels.smallest(xp.concatenate([limits, found], axis=1), k)
            done, width = done + width, 4 * width
        return job.finish(sums, *lengths)
