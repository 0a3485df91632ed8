"""The local cost of two frames in each SIMD lane. costs.cuh is the same for the GPU.

A `metric` is an index into `METRICS`, and a `kind` has the fields `metric` and `one_channel`.
"""

from __future__ import annotations

from typing import Any

from distrag.kernels.dtw.sequences import METRICS
from distrag.kernels.jit import helper
from distrag.kernels.lanes import multiply_add, splat, sqrt, where

_SQEUCLIDEAN, _EUCLIDEAN, _CITYBLOCK, _COSINE, _HYPOT = range(len(METRICS))


@helper
def adds_onto_path(kind: Any) -> Any:
    """Tell whether the cost is one term, which `add_term` can add straight to a path's cost."""
    return kind.one_channel & ((kind.metric == _SQEUCLIDEAN) | (kind.metric == _CITYBLOCK))


@helper
def add_term(metric: int, total: Any, a: Any, b: Any) -> Any:
    """Add the term for one channel's values, `a` and `b`, to `total`."""
    if metric == _CITYBLOCK:
        return total + abs(a - b)
    if metric == _HYPOT:
        return total + (a * a + b * b)
    return multiply_add(a - b, a - b, total)


@helper
def finish_cost(metric: int, total: Any) -> Any:
    """Turn a sum over channels into the local cost."""
    if (metric == _EUCLIDEAN) | (metric == _HYPOT):
        return sqrt(total)
    if metric == _COSINE:
        clamped = where(total > splat(4, total), splat(2, total), splat(0.5, total) * total)
        return where(total > splat(8, total), splat(1, total), clamped)
    return total
