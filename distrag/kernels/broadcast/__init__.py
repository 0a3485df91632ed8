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
    """Return each result of a ufunc, in the type that NumPy gives it.

    An operand is a scalar, an array or a `PerRow`. Arrays have equally many axes, and along the
    first they have `items` entries or one.
    """
    plain = [operand.values if isinstance(operand, PerRow) else operand for operand in operands]
    home, *others = filter(is_array, plain)
    shape = (items, *home.shape[1:])
    if any(other.shape[1:] != shape[1:] for other in others):
        shape = (items, *np.broadcast_shapes(shape[1:], *(other.shape[1:] for other in others)))
    samples = ufunc(*(np.empty(0, op.dtype) if is_array(op) else op for op in plain))
    with twin_for(home, __name__) as twin:
        outs = tuple(
            namespace(home).empty(shape, sample.dtype)
            for sample in (samples if ufunc.nout > 1 else [samples])
        )
        if outs[0].size:
            twin.apply(ufunc, operands, outs)
        return outs


def rescale(frames: Array, splits: Array, centres: Array, factors: Array) -> Array:
    """Return ``(frames - centres) * factors`` for floats, with float64 (rows, channels) of each."""
    with twin_for(frames, __name__) as twin:
        out = namespace(frames).empty(frames.shape, frames.dtype)
        if out.size:
            twin.rescale(frames, splits, centres, factors, out)
        return out
