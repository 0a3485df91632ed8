"""Dynamic time warping, and the other recurrences of its table, between two batches of sequences.

A pair's *value* is the least sum of local costs over its warping paths. Every `out` must be
C-contiguous.

The kernels assume that sequences are finite and not empty. The functions here overwrite the values
of all other pairs afterwards, using `Sequences.penalties`.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from distrag.device import Array, device_of, namespace, to_device
from distrag.kernels import twin_for
from distrag.kernels.dtw.matching import best_matches
from distrag.kernels.dtw.sequences import Sequences
from distrag.kernels.gather import Runs, lengths_to_splits


def all_pairs(x: Sequences, y: Sequences, out: Array) -> None:
    """Write the value of every row of `x` against every row of `y` to the matrix `out`."""
    with twin_for(out, __name__) as twin:
        twin.all_pairs(x, y, out)
        fix_special_rows(x, y, out)


def listed_pairs(x: Sequences, y: Sequences, partners: Array, out: Array) -> None:
    """Write `out[i, j]` for each j in `partners[i]`, where -1 stands for no partner.

    Other entries may be written too. Those of rows that are empty or not finite always are.
    """
    with twin_for(out, __name__) as twin:
        twin.listed_pairs(x, y, partners, out)
        fix_special_rows(x, y, out)


def matches(x: Sequences, y: Sequences) -> tuple[Array, Array]:
    """Find the best subsequence match of each row of `x` in each row of `y`.

    Returns two (len(x), len(y)) matrices: the matches' values, and the frame of y before which each
    match stops. In a tie, the earliest stop wins. Batches on tensor cores need `Profiles` instead.
    """
    with twin_for(x.frames, __name__) as twin:
        values, stops = best_matches(twin, x, y)
        fix_special_rows(x, y, values)
        return values, stops


def row_pairs(x: Sequences, y: Sequences, out: Array) -> None:
    """Write the value of row i of `x` against row i of `y` to `out[i]`."""
    with twin_for(out, __name__) as twin:
        twin.row_pairs(x, y, out)
        fix_special_pairs(x, y, out)


def paths(
    x: Sequences, y: Sequences, *, starts_anywhere: bool = False
) -> tuple[Array, Array, Array]:
    """Return the value and the best path of each row of `x` against the same row of `y`.

    The results are the values, the (i, j) steps of all paths as one int32 array, and that array's
    row splits. A pair whose value is not finite has an empty path. With `starts_anywhere`, a path
    may start at any frame of y, which tensor cores do not offer.
    """
    xp, max_splits = namespace(x.frames), lengths_to_splits(x.lengths + y.lengths)
    with twin_for(x.frames, __name__) as twin:
        values, steps = xp.zeros(len(x), x.frames.dtype), xp.empty((max_splits[-1], 2), np.int32)
        splits = to_device(max_splits, device_of(values))
        firsts = twin.trace(x, y, starts_anywhere, values, splits, steps)
        fix_special_pairs(x, y, values)
        runs = Runs.of(firsts, splits[1:] - firsts)
        return values, runs.gather(steps), runs.splits


def path_bytes(n: NDArray[np.int64], m: NDArray[np.int64], radii: Array | None) -> Array:
    """Return an upper bound on the memory that `paths` needs for pairs of lengths `n` and `m`.

    It needs two bits for each cell inside the window, and room for the path's steps.
    """
    band = m if radii is None else np.minimum(2.0 * radii + abs(n - m), m)
    return (n + 8.0) * (band + 16) / 4 + 16 * (n + m)


def fix_special_rows(x: Sequences, y: Sequences, out: Array) -> None:
    """Overwrite the rows and columns of `out` whose sequence is empty or not finite."""
    xp = namespace(out)
    for side, other, matrix in ((x, y, out), (y, x, out.T)):
        if len(rows := np.flatnonzero(side.penalties != 0)):
            matrix[xp.asarray(rows)] = _special_values(
                xp.asarray(side.penalties[rows, None]),
                xp.asarray(other.penalties),
                xp.asarray(side.lengths[rows, None]) + xp.asarray(other.lengths),
            )


def fix_special_pairs(x: Sequences, y: Sequences, out: Array) -> None:
    """Overwrite the entries of `out` for which either sequence is empty or not finite."""
    if len(rows := np.flatnonzero(x.penalties + y.penalties)):
        values = _special_values(
            x.penalties[rows], y.penalties[rows], (x.lengths + y.lengths)[rows]
        )
        out[namespace(out).asarray(rows)] = namespace(out).asarray(values)


def _special_values(x_penalties: Array, y_penalties: Array, total_lengths: Array) -> Array:
    """Return NaN if either sequence holds a NaN, 0 if both are empty, and otherwise infinity."""
    return namespace(x_penalties).where(total_lengths == 0, 0, x_penalties + y_penalties)
