"""Raise an error for distances of sequences that overflow or underflow has made wrong.

`Sequences.prepare` records the least and the greatest magnitude in each batch. Ordinary magnitudes
rule out both problems, and the functions here return at once. Otherwise they examine the results,
so that an extreme input is an error only if it has changed a result.

Throughout, `values` has been through `SequenceJob.finish`. It is a vector, for row i of `x` against
row i of `y`, or a matrix with a row for each row of `x`.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from distrag.device import Array, device_of, namespace, to_host, working_bytes
from distrag.kernels import dtw as kernels
from distrag.kernels.dtw.sequences import PLAIN, Sequences
from distrag.kernels.gather import lengths_to_splits
from distrag.pairwise.job import even_runs
from distrag.pairwise.range_errors import range_error, refuse_overflow

if TYPE_CHECKING:
    from distrag.metrics.sequence_jobs import SequenceJob

# These metrics take the root of each frame's sum of squares.
_ROOTED = ("euclidean", "hypot")
# A GPU flushes subnormal float32 to zero, so a sum must be this much larger to be trusted there.
_MARGIN_FOR_FLUSHING = 1024


def checked(job: SequenceJob, x: Sequences, y: Sequences, values: Array) -> Array:
    """Return `values`, or raise if any of them has overflowed or underflowed."""
    ceiling = ceiling_of(job, x, y)
    cap(x, y, values, ceiling)
    refuse_overflow(values, ceiling)
    refuse_underflow(job, x, y, values)
    return values


def ceiling_of(job: SequenceJob, x: Sequences, y: Sequences) -> float:
    """Return the *ceiling*: a lower bound on the true value of any pair that overflows.

    It is infinity if no pair can overflow.
    """
    if x.metric == "cosine":
        return math.inf
    largest, gap = float(np.finfo(job.dtype).max), x.magnitudes.largest + y.magnitudes.largest
    term = gap if x.metric == "cityblock" else gap * gap
    if 2 * term * (x.frames.size + y.frames.size) < largest:
        return math.inf
    least_sum = np.array([math.sqrt(largest) if x.metric in _ROOTED else largest], job.dtype)
    return float(job.finish(least_sum, x.lengths.max(), y.lengths.max())[0])


def cap(x: Sequences, y: Sequences, values: Array, ceiling: float) -> None:
    """Lower the values above `ceiling` to it, in place, unless a row is empty or not finite.

    A pair that overflowed then ranks after all nearer pairs, and can be told from a pair whose
    value really is infinite.
    """
    if ceiling < math.inf:
        xp = namespace(values)
        x_finite, y_finite = (xp.asarray(side.penalties == 0) for side in (x, y))
        is_finite = (x_finite if values.ndim == 1 else x_finite[:, None]) & y_finite
        values[is_finite & (values > ceiling)] = ceiling


def refuse_underflow(
    job: SequenceJob,
    x: Sequences,
    y: Sequences,
    values: Array,
    columns: Array | None = None,
    *spans: Array,
    rows: Array | None = None,
) -> None:
    """Raise `ValueError` if a value is too small to trust, and comes from a row of tiny values.

    A value whose true result is 0 is always accepted. If `values` is a matrix of neighbours, then
    `columns` gives each value's row of `y`. For subsequence matches, `spans` are their starts and
    stops. If `values` is a list of matches, `rows` gives each one's row of `x`.
    """
    tiny = _tiny(job.dtype)
    if x.metric == "cosine" or min(x.magnitudes.smallest, y.magnitudes.smallest) >= tiny:
        return
    if job.measure._may_be_negative and x.rule != PLAIN:  # Smoothing dwarfs such small costs.
        return
    xp = namespace(values)
    if rows is None:
        rows = xp.arange(len(x)) if values.ndim == 1 else xp.arange(len(x))[:, None]
    columns = xp.arange(len(y)) if columns is None else columns
    lengths = xp.asarray(x.lengths)[rows], 0 if spans else xp.asarray(y.lengths)[columns]
    floors = job.finish((lengths[0] + lengths[1]).astype(job.dtype) * _least_cost(x), *lengths)
    is_suspect = values < floors
    if not is_suspect.any():
        return
    rows, columns, *bounds = (
        to_host(xp.broadcast_to(field, values.shape)[is_suspect])
        for field in (rows, columns, *spans)
    )
    kept = np.flatnonzero(_is_mostly_below(tiny, x, rows) | _is_mostly_below(tiny, y, columns))
    sizes = lengths_to_splits(x.lengths[rows[kept]] + y.lengths[columns[kept]]) * x.channels
    for run in even_runs(sizes, working_bytes("cpu") // job.dtype.itemsize):
        batch = kept[run]
        matches = y.take(columns[batch], *(bound[batch] for bound in bounds))
        if not _are_all_zero(x.take(rows[batch]), matches):
            raise range_error("underflow", job.dtype)


def _tiny(dtype: np.dtype[Any]) -> float:
    """Return a magnitude above which no difference of two values has a square that underflows."""
    limits = np.finfo(dtype)
    return math.sqrt(limits.smallest_normal) / float(limits.eps)


def _least_cost(x: Sequences) -> float:
    """Return the mean cost per frame above which underflow cannot have changed a sum."""
    cost = float(np.finfo(x.frames.dtype).smallest_normal) * x.channels
    if device_of(x.frames) == "cuda" and x.frames.dtype == np.float32:
        cost *= _MARGIN_FOR_FLUSHING
    return math.sqrt(cost) if x.metric in _ROOTED else cost


def _is_mostly_below(limit: float, side: Sequences, rows: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Tell for each of `rows` whether most of its distinct nonzero magnitudes are below `limit`."""
    answers = np.zeros(len(side), bool)
    if side.magnitudes.smallest < limit:
        distinct = np.unique(rows)
        taken = side.take(distinct)
        sequences = np.split(to_host(taken.frames), taken.row_splits[1:-1])
        for row, frames in zip(distinct, sequences, strict=True):
            sizes = np.unique(abs(frames[frames != 0]))
            answers[row] = 2 * np.count_nonzero(sizes < limit) > len(sizes)
    return answers[rows]


def _are_all_zero(x: Sequences, y: Sequences) -> bool:
    """Tell whether each row of `x` is at a true distance of zero from the same row of `y`."""
    if x.metric == "hypot":  # which is 0 only for all zeros, and these rows have tiny values
        return False
    # Cityblock on the CPU cannot underflow: it takes no squares, and keeps subnormal differences.
    plain: Any = {"metric": "cityblock", "is_wide": False}
    x, y = (
        replace(side, frames=to_host(side.frames), splits_on_device=side.row_splits, **plain)
        for side in (x, y)
    )
    kernels.row_pairs(x, y, sums := np.empty(len(x), x.frames.dtype))
    return not sums.any()
