"""Refuse results that overflow or underflow has made wrong.

`Sequences.prepare` measures each side's magnitudes in its one pass over the values. For ordinary
magnitudes that settles the matter, and these functions return at once. Otherwise they look at the
results, so that an extreme value is refused only where it has changed one.

`values` is either a vector, with one for each pair of equal-numbered rows, or a matrix with a row
for each row of `x`. It has been through `Job.finish`.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.device import Array, device_of, namespace, to_host, working_bytes
from distrag.dtw.job import Job, even_runs
from distrag.kernels import dtw as kernels
from distrag.kernels.dtw import Sequences
from distrag.kernels.gather import lengths_to_splits

# These metrics take the root of each frame's sum of squares.
_ROOTED = ("euclidean", "hypot")
# A GPU makes zero of a subnormal float32, so a sum must be this much larger to be trusted there.
_MARGIN_FOR_FLUSHING = 1024


def checked(job: Job, x: Sequences, y: Sequences, values: Array) -> Array:
    """Return `values`, or raise if any of them has overflowed or underflowed."""
    ceiling = ceiling_of(job, x, y)
    cap(x, y, values, ceiling)
    refuse_overflow(values, ceiling)
    refuse_underflow(job, x, y, values)
    return values


def ceiling_of(job: Job, x: Sequences, y: Sequences) -> float:
    """Return a lower bound on the value of any pair that overflows, or infinity if none can."""
    if x.metric == "cosine":
        return math.inf
    most, gap = float(np.finfo(job.dtype).max), x.magnitudes.largest + y.magnitudes.largest
    term = gap if x.metric == "cityblock" else gap * gap
    if 2 * term * (x.frames.size + y.frames.size) < most:
        return math.inf
    least_sum = np.array([math.sqrt(most) if x.metric in _ROOTED else most], job.dtype)
    return float(job.finish(least_sum, x.lengths.max(), y.lengths.max())[0])


def cap(x: Sequences, y: Sequences, values: Array, ceiling: float) -> None:
    """Lower values to `ceiling` in place, but for pairs that are truly infinite.

    A pair that overflows then ranks after all nearer ones, and can be told from an infinite one.
    """
    if ceiling < math.inf:
        xp = namespace(values)
        x_finite, y_finite = (xp.asarray(side.penalties == 0) for side in (x, y))
        is_finite = (x_finite if values.ndim == 1 else x_finite[:, None]) & y_finite
        values[is_finite & (values > ceiling)] = ceiling


def refuse_overflow(values: Array, ceiling: float) -> None:
    """Raise if any of the values, which have been through `cap`, may stand for an overflow."""
    if ceiling < math.inf and ((values >= ceiling) & (values < math.inf)).any():
        raise overflow_error(values.dtype)


def overflow_error(dtype: np.dtype[Any]) -> ValueError:
    """Make the error for sums that are too large for `dtype`."""
    return _out_of_range("overflow", "large", dtype)


def refuse_underflow(
    job: Job,
    x: Sequences,
    y: Sequences,
    values: Array,
    columns: Array | None = None,
    *spans: Array,
) -> None:
    """Raise if a value is too small to be trusted, and comes from a row of mostly tiny values.

    A true zero is never refused. In a matrix of neighbours, `columns` gives each value's row of
    `y`, and `spans` the starts and stops of matches.
    """
    tiny = _tiny(job.dtype)
    if x.metric == "cosine" or min(x.magnitudes.smallest, y.magnitudes.smallest) >= tiny:
        return
    xp = namespace(values)
    rows = xp.arange(len(x)).reshape(-1, *[1] * (values.ndim - 1))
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
        own = kept[run]
        matches = y.take(columns[own], *(bound[own] for bound in bounds))
        if not _are_all_zero(x.take(rows[own]), matches):
            raise _out_of_range("underflow", "small", job.dtype)


def _tiny(dtype: np.dtype[Any]) -> float:
    """Return the magnitude from which on no difference has a square that underflows."""
    limits = np.finfo(dtype)
    return math.sqrt(limits.smallest_normal) / float(limits.eps)


def _least_cost(x: Sequences) -> float:
    """Return the mean cost of a frame from which on underflow cannot have changed a sum."""
    cost = float(np.finfo(x.frames.dtype).smallest_normal) * x.channels
    if device_of(x.frames) == "cuda" and x.frames.dtype == np.float32:
        cost *= _MARGIN_FOR_FLUSHING
    return math.sqrt(cost) if x.metric in _ROOTED else cost


def _is_mostly_below(limit: float, side: Sequences, rows: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Tell for each of `rows` whether most of its distinct magnitudes, but for 0, are below."""
    answers = np.zeros(len(side), bool)
    if side.magnitudes.smallest < limit:
        distinct = np.unique(rows)
        own = side.take(distinct)
        for row, frames in zip(
            distinct, np.split(to_host(own.frames), own.row_splits[1:-1]), strict=True
        ):
            sizes = np.unique(abs(frames[frames != 0]))
            answers[row] = 2 * np.count_nonzero(sizes < limit) > len(sizes)
    return answers[rows]


def _are_all_zero(x: Sequences, y: Sequences) -> bool:
    """Tell whether each row of `x` is at a true distance of zero from the same row of `y`."""
    if x.metric == "hypot":  # under which only zeros are
        return False
    # The CPU's subtraction gives zero only for equal numbers, and this metric takes no squares.
    x, y = (replace(side, frames=to_host(side.frames), metric="cityblock") for side in (x, y))
    kernels.row_pairs(x, y, sums := np.empty(len(x), x.frames.dtype))
    return not sums.any()


def _out_of_range(problem: str, size: str, dtype: np.dtype[Any]) -> ValueError:
    advice = "Multiply all sequences by one factor that brings them nearer to 1."
    if dtype == np.float32:
        advice = "Convert them with astype('float64'), or scale them."
    return ValueError(
        f"The sequences' values are so {size} that their distances {problem} {dtype}. {advice}"
    )
