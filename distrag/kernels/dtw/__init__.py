"""Dynamic time warping between batches of sequences. Every `out` is C-contiguous."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from distrag.device import Array, device_of, namespace, to_device
from distrag.kernels import twin_for
from distrag.kernels.dtw.bounds import has_lower_bounds, lower_bounds
from distrag.kernels.dtw.integers import require_fit_in_float64
from distrag.kernels.dtw.matching import best_matches
from distrag.kernels.dtw.sequences import LONGEST_ROW, METRICS, Sequences
from distrag.kernels.dtw.smallest import leave_out, left_out, smallest
from distrag.kernels.gather import Runs, lengths_to_splits

__all__ = [
    "LONGEST_ROW",
    "METRICS",
    "Sequences",
    "all_pairs",
    "has_lower_bounds",
    "leave_out",
    "left_out",
    "listed_pairs",
    "lower_bounds",
    "matches",
    "path_bytes",
    "paths",
    "require_fit_in_float64",
    "row_pairs",
    "smallest",
]


def all_pairs(x: Sequences, y: Sequences, out: Array) -> None:
    """Write the value of every row of `x` against every row of `y` to a matrix."""
    with twin_for(out, __name__) as twin:
        twin.all_pairs(x, y, out)
        _settle_matrix(x, y, out)


def listed_pairs(x: Sequences, y: Sequences, partners: Array, out: Array) -> None:
    """Write at least the entries of that matrix that `partners` lists for each row; -1 is none."""
    with twin_for(out, __name__) as twin:
        twin.listed_pairs(x, y, partners, out)
        _settle_matrix(x, y, out)


def matches(x: Sequences, y: Sequences) -> tuple[Array, Array]:
    """Return the matrices of each row of `x` inside each row of `y`: values, and earliest stops."""
    with twin_for(x.frames, __name__) as twin:
        values, stops = best_matches(twin, x, y)
        _settle_matrix(x, y, values)
        return values, stops


def row_pairs(x: Sequences, y: Sequences, out: Array) -> None:
    """Write the value of each row of `x` against the same row of `y`."""
    with twin_for(out, __name__) as twin:
        twin.row_pairs(x, y, out)
        _settle_pairs(x, y, out)


def paths(
    x: Sequences, y: Sequences, *, starts_anywhere: bool = False
) -> tuple[Array, Array, Array]:
    """Return the same values, the paths' int32 steps, and their splits.

    A pair whose value is not finite has no path. With `starts_anywhere`, that is in the row of `y`.
    """
    xp, room = namespace(x.frames), lengths_to_splits(x.lengths + y.lengths)
    with twin_for(x.frames, __name__) as twin:
        values, steps = xp.zeros(len(x), x.frames.dtype), xp.empty((room[-1], 2), np.int32)
        splits = to_device(room, device_of(values))
        firsts = twin.trace(x, y, starts_anywhere, values, splits, steps)
        _settle_pairs(x, y, values)
        runs = Runs.of(firsts, splits[1:] - firsts)
        return values, runs.gather(steps), runs.splits


def path_bytes(n: NDArray[np.int64], m: NDArray[np.int64], radii: Array | None) -> Array:
    """Return the most that `paths` takes for pairs of these lengths: two bits a cell, and steps."""
    band = m if radii is None else np.minimum(2.0 * radii + abs(n - m), m)
    return (n + 8.0) * (band + 16) / 4 + 16 * (n + m)


def _settle_matrix(x: Sequences, y: Sequences, out: Array) -> None:
    xp = namespace(out)
    for side, other, matrix in ((x, y, out), (y, x, out.T)):
        if len(rows := np.flatnonzero(side.penalties)):
            matrix[xp.asarray(rows)] = _settled(
                xp.asarray(side.penalties[rows, None]),
                xp.asarray(other.penalties),
                xp.asarray(side.lengths[rows, None]) + xp.asarray(other.lengths),
            )


def _settle_pairs(x: Sequences, y: Sequences, out: Array) -> None:
    if len(rows := np.flatnonzero(x.penalties + y.penalties)):
        values = _settled(x.penalties[rows], y.penalties[rows], (x.lengths + y.lengths)[rows])
        out[namespace(out).asarray(rows)] = namespace(out).asarray(values)


def _settled(x_penalties: Array, y_penalties: Array, total_lengths: Array) -> Array:
    """Return the values of pairs that an empty row, a NaN or an infinity decides."""
    return namespace(x_penalties).where(total_lengths == 0, 0, x_penalties + y_penalties)
