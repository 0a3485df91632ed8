"""Distances between dense vectors, which come as `Sequences` of one frame each.

Squared differences are summed, channel after channel. A matrix product would take half the
arithmetic, but cancels for points far from the origin, and rounds by the shape of its batch.
"""

from __future__ import annotations

from distrag.device import Array, namespace
from distrag.kernels import twin_for
from distrag.kernels.dtw import fix_special_pairs, fix_special_rows
from distrag.kernels.dtw.sequences import Sequences
from distrag.kernels.top_k import Lists, Want


def all_pairs(x: Sequences, y: Sequences, out: Array) -> None:
    """Write the cost of every row of `x` against every row of `y` to the matrix `out`."""
    with twin_for(out, __name__) as twin:
        twin.compare(x, y, out, Lists.none(out, twin.piece_count(x, y)), False)
        fix_special_rows(x, y, out)


def nearest(x: Sequences, y: Sequences, want: Want, *, root: bool) -> tuple[Array, Array]:
    """Return the k least costs, or their roots, for each row of `x`, and their rows of `y`."""
    with twin_for(x.frames, __name__) as twin:
        pieces, penalties = twin.piece_count(x, y), (x.penalties, y.penalties)
        lists = Lists.empty(x.frames, pieces, penalties, want)
        twin.compare(x, y, namespace(x.frames).empty((0, 0), x.frames.dtype), lists, root)
        return lists.merged()


def row_pairs(x: Sequences, y: Sequences, out: Array) -> None:
    """Write the cost of row i of `x` against row i of `y` to `out[i]`."""
    with twin_for(out, __name__) as twin:
        twin.row_pairs(x, y, out)
        fix_special_pairs(x, y, out)


def panels_of(vectors: Array, width: int) -> Array:
    """Return the vectors as (panels, channels, width). The last panel is padded with zeros."""
    (count, channels), whole = vectors.shape, len(vectors) // width
    out = namespace(vectors).empty((-(-count // width), channels, width), vectors.dtype)
    out[:whole] = vectors[: whole * width].reshape(whole, width, channels).transpose(0, 2, 1)
    if count % width:
        out[whole] = 0
        out[whole, :, : count % width] = vectors[whole * width :].T
    return out
