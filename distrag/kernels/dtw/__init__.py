"""Dynamic time warping between batches of sequences."""

from __future__ import annotations

import numpy as np

from distrag.device import Array, namespace
from distrag.kernels import twin_for
from distrag.kernels.dtw.sequences import LONGEST_ROW, METRICS, Sequences
from distrag.kernels.dtw.smallest import smallest

__all__ = ["LONGEST_ROW", "METRICS", "Sequences", "all_pairs", "row_pairs", "smallest"]


def all_pairs(x: Sequences, y: Sequences, out: Array) -> None:
    """Write the value of every row of `x` against every row of `y` to a C-contiguous matrix."""
    with twin_for(out, __name__) as twin:
        twin.all_pairs(x, y, out)
        xp = namespace(out)
        for side, other, matrix in ((x, y, out), (y, x, out.T)):
            rows = np.flatnonzero(side.penalties)
            if len(rows):
                matrix[xp.asarray(rows)] = _settled(
                    xp.asarray(side.penalties[rows, None]),
                    xp.asarray(other.penalties),
                    xp.asarray(side.lengths[rows, None]) + xp.asarray(other.lengths),
                )


def row_pairs(x: Sequences, y: Sequences, out: Array) -> None:
    """Write the value of each row of `x` against the same row of `y`."""
    with twin_for(out, __name__) as twin:
        twin.row_pairs(x, y, out)
        xp = namespace(out)
        rows = np.flatnonzero(x.penalties + y.penalties)
        if len(rows):
            values = _settled(x.penalties[rows], y.penalties[rows], (x.lengths + y.lengths)[rows])
            out[xp.asarray(rows)] = xp.asarray(values)


def _settled(x_penalties: Array, y_penalties: Array, total_lengths: Array) -> Array:
    """Return the values of pairs that an empty row, a NaN or an infinity decides."""
    return namespace(x_penalties).where(total_lengths == 0, 0, x_penalties + y_penalties)
