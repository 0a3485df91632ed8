"""Element-wise operations between chunks, arrays and scalars."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from distrag.arrays.chunk import Chunk, checked_dtype
from distrag.arrays.schema import describe_shape
from distrag.arrays.steps.operands import beside, require_same_lists
from distrag.device import Array, is_array
from distrag.kernels import broadcast


@dataclass(frozen=True)
class Elementwise:
    """One result of a ufunc."""

    ufunc: np.ufunc
    output: int = 0

    @property
    def __name__(self) -> str:
        return self.ufunc.__name__

    def __call__(self, *operands: Any) -> Chunk:
        """Broadcast the operands, whose shapes have passed `broadcast_channels`, and call it."""
        chunks = [operand for operand in operands if isinstance(operand, Chunk)]
        deepest = max(chunks, key=lambda chunk: chunk.ragged_axes)
        ndim, depth = max(chunk.ndim for chunk in chunks), deepest.ragged_axes
        channels = broadcast_channels([op.shape for op in operands if _has_shape(op)], ndim)

        def prepared(operand: Any) -> Any:
            if not _has_shape(operand):
                return operand
            own = _aligned(operand.shape, ndim)[depth + 1 :]
            if not isinstance(operand, Chunk):
                return beside(deepest, operand).reshape(1, *own)
            if not operand.ragged_axes:
                operand = operand._like(beside(deepest, operand.values))
            require_same_lists(deepest, operand, operand.ragged_axes)
            values = operand.values.reshape(len(operand.values), *own)
            if operand.ragged_axes == depth:
                return values
            return broadcast.PerRow(values, deepest._value_splits(operand.ragged_axes))

        shape = (len(deepest.values), *channels)
        results = broadcast.apply(self.ufunc, [prepared(operand) for operand in operands], shape)
        return chunks[0]._like(results[self.output], deepest.ragged_shape.layers)


def broadcast_channels(shapes: list[tuple[Any, ...]], ndim: int) -> tuple[int, ...]:
    """Return the dense axes of the result, given shapes with None for each ragged axis."""
    aligned = [_aligned(shape, ndim) for shape in shapes]
    depth = max(shape[1:].count(None) for shape in shapes)
    try:
        if all(len(a) == ndim and set(a[1 : depth + 1]) <= {None, 1} for a in aligned):
            return np.broadcast_shapes(*(shape[depth + 1 :] for shape in aligned))
    except ValueError:
        pass
    raise ValueError(
        f"Operands of the shapes {' and '.join(map(describe_shape, shapes))} do not broadcast. A "
        "dense operand aligns on the right, and has size 1 along a ragged axis: give one value per "
        f"row the shape {describe_shape(('rows', *[1] * (ndim - 1)))}, as keepdims=True does."
    )


def astype(chunk: Chunk, *, dtype: DTypeLike) -> Chunk:
    """Convert the values."""
    return chunk._like(chunk.values.astype(checked_dtype(np.dtype(dtype))))


def matmul(chunk: Chunk, matrix: Array) -> Chunk:
    """Multiply the last axis by a matrix or a vector."""
    return chunk._like(chunk.values @ beside(chunk, matrix))


def _has_shape(operand: Any) -> bool:
    return isinstance(operand, Chunk) or is_array(operand)


def _aligned(shape: tuple[Any, ...], ndim: int) -> tuple[Any, ...]:
    """Pad a shape with ones: on the right if it ends in a ragged axis, and else on the left."""
    ones = (1,) * (ndim - len(shape))
    return shape + ones if len(shape) > 1 and shape[-1] is None else ones + shape
