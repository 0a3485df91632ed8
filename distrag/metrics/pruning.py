"""Skip the pairs that a lower bound, LB_Keogh, shows to be too far apart to be neighbours."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from distrag.device import Array, device_of, namespace
from distrag.kernels import dtw as kernels
from distrag.kernels.dtw.bounds import has_lower_bounds, lower_bounds
from distrag.kernels.dtw.sequences import Sequences
from distrag.kernels.top_k import smallest
from distrag.metrics import precision

if TYPE_CHECKING:
    from distrag.metrics.sequence_jobs import SequenceJob

# Below these sizes, sorting the bounds or launching the rounds takes longer than pruning saves.
_MIN_CELLS_PER_PAIR = {"cpu": 1 << 11, "cuda": 1 << 13}
_MIN_CELLS = {"cpu": 1 << 24, "cuda": 1 << 35}
_FIRST_ROUND = 8  # pairs for each query
_MAX_SURVIVORS = 0.5  # `listed_pairs` is slower for each pair than `all_pairs`


class Pruner:
    """Computes blocks of a job's matrix, with pruning where it is likely to save time.

    Once pruning has failed to pay on one block, it is not tried on later blocks.
    """

    def __init__(self) -> None:
        self._pays = True

    def block(
        self,
        job: SequenceJob,
        x: Sequences,
        y: Sequences,
        limits: Array,
        *,
        k: int = 0,
        skip: Array | None = None,
    ) -> Array:
        """Return the values of `x` against `y`. Those too large to be wanted may be infinity.

        Without `k`, `limits` is a column with each query's radius. With `k`, it has each query's k
        least distances so far, in ascending order. `skip` marks entries that are not wanted at all.
        Values that overflow are capped; see `precision.cap`.
        """
        ceiling = precision.ceiling_of(job, x, y)
        # A pruned entry could not be told from one that has overflowed.
        if ceiling == np.inf and self._pays and self._may_pay(x, y):
            if (block := self._pruned(job, x, y, limits, k, skip)) is not None:
                return block
            self._pays = False
        precision.cap(x, y, block := job.unchecked_pairs(x, y), ceiling)
        return block

    def _may_pay(self, x: Sequences, y: Sequences) -> bool:
        """Tell whether lower bounds apply, and the block is large enough to repay their cost."""
        if x.radii is None or x.on_tensor_cores or not has_lower_bounds(x, y):
            return False
        length, device = int(x.lengths[0]), device_of(x.frames)
        cells = length * min(2 * int(x.radii[0]) + 1, length) * x.channels
        return (
            cells >= _MIN_CELLS_PER_PAIR[device] and cells * len(x) * len(y) >= _MIN_CELLS[device]
        )

    def _pruned(
        self,
        job: SequenceJob,
        x: Sequences,
        y: Sequences,
        limits: Array,
        k: int,
        skip: Array | None,
    ) -> Array | None:
        """Return the block, or None if too many pairs survive their bounds.

        Each query's pairs are computed in the order of their bounds, in rounds of growing width.
        With `k`, each round tightens the limits for the next.
        """
        xp, lengths = namespace(x.frames), (x.lengths[0], y.lengths[0])
        bounds = job.finish(lower_bounds(x, y), *lengths)
        if skip is not None:
            bounds[xp.asarray(skip)] = np.nan  # NaN sorts last, and is within no limit
        order, sums = xp.argsort(bounds, axis=1), xp.full(bounds.shape, np.inf, job.dtype)
        done, width = 0, max(k, _FIRST_ROUND) if k else len(y)
        while done < len(y):
            limit, partners = xp.fmin(limits[:, -1:], np.inf), order[:, done : done + width]
            limits_have_settled = not k or done > 4 * max(k, _FIRST_ROUND)
            if limits_have_settled and (bounds <= limit).mean() > _MAX_SURVIVORS:
                return None
            is_wanted = xp.take_along_axis(bounds, partners, axis=1) <= limit
            if not (count := int(is_wanted.sum(axis=1).max())):
                break
            partners, is_wanted = partners[:, :count], is_wanted[:, :count]
            kernels.listed_pairs(x, y, xp.where(is_wanted, partners, -1), sums)
            if k:
                found = job.finish(xp.take_along_axis(sums, partners, axis=1), *lengths)
                limits, _ = smallest(xp.concatenate([limits, found], axis=1), k)
            done, width = done + width, 4 * width
        return job.finish(sums, *lengths)
