"""Element-wise operations whose smaller operands are never expanded to the result's size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from distrag.device import Array, is_array, namespace
from distrag.kernels import twin_for
from distrag.kernels.broadcast.slabs import PerRow

__all__ = ["PerRow", "apply", "rescale"]


def apply(ufunc: np.ufunc, operands: Sequence[Any], items: int) -> tuple[Array, ...]:
    """Apply a ufunc, and return a tuple of its outputs, in the types that NumPy would give them.

    An operand is a scalar, an array or a `PerRow`. All arrays have the same number of axes. The
    first axis of an output has the length `items`, and that of an array `items` or 1.
    """
    plain = [operand.values if isinstance(operand, PerRow) else operand for operand in operands]
    first, *others = filter(is_array, plain)
    shape = (items, *first.shape[1:])
    if any(other.shape[1:] != shape[1:] for other in others):
        shape = (items, *np.broadcast_shapes(shape[1:], *(other.shape[1:] for other in others)))
    samples = ufunc(*(np.empty(0, op.dtype) if is_array(op) else op for op in plain))
    with twin_for(first, __name__) as twin:
        outs = tuple(
            namespace(first).empty(shape, sample.dtype)
            for sample in (samples if ufunc.nout > 1 else [samples])
        )
        if outs[0].size:
            twin.apply(ufunc, operands, outs)
        return outs


def rescale(frames: Array, splits: Array, centres: Array, factors: Array) -> Array:
    """Return ``(frames - centres) * factors``, in the floating-point type of `frames`.

    `frames` has the shape (items, channels). `centres` and `factors` are float64 arrays of the
    shape (rows, channels), whose rows apply to the frames that `splits` assigns to them.
    """
    with twin_for(frames, __name__) as twin:
        out = namespace(frames).empty(frames.shape, frames.dtype)
        if out.size:
            twin.rescale(frames, splits, centres, factors, out)
        return out
