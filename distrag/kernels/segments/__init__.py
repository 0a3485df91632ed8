"""Operations on the rows of a flat array, which `row_splits` delimit."""

from __future__ import annotations

import math

import numpy as np

from distrag.device import Array, namespace
from distrag.kernels import twin_for


def standardize(values: Array, row_splits: Array) -> Array:
    """Bring each row and channel to mean 0 and population deviation 1, or to zeros if constant."""
    xp = namespace(values)
    with twin_for(values, __name__) as twin:
        frames = xp.ascontiguousarray(values, dtype=np.result_type(values.dtype, np.float32))
        frames = frames.reshape(len(values), math.prod(values.shape[1:]))
        out = xp.empty_like(frames)
        if out.size:
            twin.standardize(frames, xp.ascontiguousarray(row_splits), out)
        return out.reshape(values.shape)
