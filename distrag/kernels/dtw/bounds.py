"""LB_Keogh, a cheap lower bound on DTW under a window.

A sequence's *envelope* is its running minimum and maximum within the window's radius. Every frame
of the other sequence costs at least its distance from that envelope.
"""

from __future__ import annotations

import numpy as np

from distrag.device import Array, namespace
from distrag.kernels import twin_for
from distrag.kernels.dtw.sequences import PLAIN, Sequences


def has_lower_bounds(x: Sequences, y: Sequences) -> bool:
    """Tell whether `lower_bounds` applies to these batches.

    It needs plain DTW, a window, a cost that is a sum over channels, and rows of one length.
    Unequal lengths would widen the window until the envelope is useless.
    """
    lengths = np.concatenate([x.lengths, y.lengths])
    is_sum = x.rule == PLAIN and x.metric in ("sqeuclidean", "cityblock")
    return bool(is_sum and x.radii is not None and lengths.min() == lengths.max() > 0)


def lower_bounds(x: Sequences, y: Sequences) -> Array:
    """Return a lower bound for every entry of the `all_pairs` matrix.

    The bounds hold despite rounding, and none is NaN.
    """
    xp, length, dtype = namespace(x.frames), int(x.lengths[0]), x.frames.dtype
    radius = 0 if x.radii is None else int(x.radii[0])
    with twin_for(x.frames, __package__) as twin:
        rows = x.frames.reshape(len(x), length, x.channels)
        lows, highs = (_running(f, rows, radius).reshape(len(x), -1) for f in (xp.fmin, xp.fmax))
        out = xp.empty((len(x), len(y)), dtype)
        twin.envelope_costs(lows, highs, y.frames.reshape(len(y), -1), x.metric != "cityblock", out)
        # Leave a margin: the bound and the DTW value may each be off by one rounding error for
        # every term of the sum, and by the terms that underflow.
        limits, terms = np.finfo(dtype), 4 * length * x.channels
        xp.minimum(out, limits.max, out=out)
        out *= dtype.type(max(1 - terms * float(limits.eps), 0))
        out -= dtype.type(terms * float(limits.tiny))
        return xp.fmax(out, 0, out=out)


def _running(extreme: Array, rows: Array, radius: int) -> Array:
    """Apply `extreme`, fmin or fmax, over a sliding window of `radius` frames on each side.

    Each iteration doubles the window, so the time grows with the logarithm of the radius.
    """
    xp, reach, last = namespace(rows), 0, rows.shape[1] - 1
    while reach < radius:
        shift = min(reach + 1, radius - reach)
        before, after = (xp.arange(s, s + last + 1).clip(0, last) for s in (-shift, shift))
        rows = extreme(rows, extreme(rows.take(before, axis=1), rows.take(after, axis=1)))
        reach += shift
    return rows
