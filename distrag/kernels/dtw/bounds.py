"""LB_Keogh: what one row must cost outside the envelope that a window lays around the other."""

from __future__ import annotations

import numpy as np

from distrag.device import Array, namespace
from distrag.kernels import twin_for
from distrag.kernels.dtw.sequences import Sequences


def has_lower_bounds(x: Sequences, y: Sequences) -> bool:
    """Tell whether there are any. Unequal lengths widen a band until its envelope is useless."""
    lengths = np.concatenate([x.lengths, y.lengths])
    is_sum = x.metric in ("sqeuclidean", "cityblock")
    return bool(is_sum and x.radii is not None and lengths.min() == lengths.max() > 0)


def lower_bounds(x: Sequences, y: Sequences) -> Array:
    """Return a matrix with no NaN, which is nowhere above that of all pairs, rounding included."""
    xp, length, dtype = namespace(x.frames), int(x.lengths[0]), x.frames.dtype
    radius = 0 if x.radii is None else int(x.radii[0])
    with twin_for(x.frames, __package__) as twin:
        rows = x.frames.reshape(len(x), length, x.channels)
        lows, highs = (_running(f, rows, radius).reshape(len(x), -1) for f in (xp.fmin, xp.fmax))
        out = xp.empty((len(x), len(y)), dtype)
        twin.envelope_costs(lows, highs, y.frames.reshape(len(y), -1), x.metric != "cityblock", out)
        # Either sum may be off by a rounding in each term, and by the terms that underflow.
        limits, terms = np.finfo(dtype), 4 * length * x.channels
        xp.minimum(out, limits.max, out=out)
        out *= dtype.type(max(1 - terms * float(limits.eps), 0))
        out -= dtype.type(terms * float(limits.tiny))
        return xp.fmax(out, 0, out=out)


def _running(extreme: Array, rows: Array, radius: int) -> Array:
    """Return the extreme within `radius` of each frame. Each pass doubles the reach."""
    xp, reach, last = namespace(rows), 0, rows.shape[1] - 1
    while reach < radius:
        shift = min(reach + 1, radius - reach)
        before, after = (xp.arange(s, s + last + 1).clip(0, last) for s in (-shift, shift))
        rows = extreme(rows, extreme(rows.take(before, axis=1), rows.take(after, axis=1)))
        reach += shift
    return rows
