"""Element-wise operations between chunks, arrays and scalars."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from distrag.arrays.core.chunk import Chunk, checked_dtype
from distrag.arrays.core.exact_integers import require_exact
from distrag.arrays.core.schema import describe_shape
from distrag.arrays.core.validation import checked_scalar
from distrag.arrays.steps.checks import on_device_of, require_same_lists
from distrag.device import Array, is_array, namespace
from distrag.kernels import broadcast

_ONE_TYPE = "Choose between integers of one type, or convert them to floats with astype."


@dataclass(frozen=True)
class Elementwise:
    """One result of a ufunc."""

    ufunc: np.ufunc
    output: int = 0
    lead: int = 0
    """Where the first operand belongs among the ufunc's arguments."""

    @property
    def __name__(self) -> str:
        return self.ufunc.__name__

    def __call__(self, *operands: Any) -> Chunk:
        """Broadcast the operands, whose shapes have passed `require_broadcast`, and call it."""
        chunks = [operand for operand in operands if isinstance(operand, Chunk)]
        deepest = max(chunks, key=lambda chunk: chunk.ragged_axes)
        ndim, depth = max([chunk.ndim for chunk in chunks]), deepest.ragged_axes

        def prepared(operand: Any) -> Any:
            if operand is deepest and operand.ndim == ndim:
                return operand.values
            if not (isinstance(operand, Chunk) or is_array(operand)):
                return operand
            own = _aligned(operand.shape, ndim)[depth + 1 :]
            if not isinstance(operand, Chunk):
                return on_device_of(deepest, operand).reshape(1, *own)
            axes, values = operand.ragged_axes, on_device_of(deepest, operand.values)
            require_same_lists(deepest, operand, axes)
            values = values.reshape(len(values), *own)
            return (
                values if axes == depth else broadcast.PerRow(values, deepest._value_splits(axes))
            )

        arguments = list(map(prepared, operands[1:]))
        arguments.insert(self.lead, prepared(operands[0]))
        results = broadcast.apply(self.ufunc, arguments, len(deepest.values))
        return chunks[0]._like(results[self.output], deepest.ragged_shape.layers)


def where(condition: Any, chosen: Any, other: Any, out: tuple[Array] | None = None) -> Array:
    """Act as a ufunc that `numpy.where` would be."""
    if out is None:
        sample = np.where(condition, chosen, other)
        for number in (choice for choice in (chosen, other) if isinstance(choice, int)):
            # np.where would wrap around an integer that the result's type lacks.
            checked_scalar(number, sample.dtype, "an integer choice")
        return sample
    xp = namespace(out[0])
    condition = xp.asarray(condition)
    out[0][...] = xp.where(condition, chosen, other)
    if out[0].dtype.kind in "fc":
        if _has_long_integers(chosen):
            require_exact(xp.where(condition, chosen, 0), out[0].dtype, _ONE_TYPE)
        if _has_long_integers(other):
            require_exact(xp.where(condition, 0, other), out[0].dtype, _ONE_TYPE)
    return out[0]


where.nout = 1  # type: ignore[attr-defined]


def _has_long_integers(operand: Any) -> bool:
    """Tell whether an operand has the only integers that NumPy promotes to too narrow a float."""
    return is_array(operand) and operand.dtype.kind in "iu" and operand.itemsize == 8


def require_broadcast(shapes: list[tuple[Any, ...]], ndim: int) -> None:
    """Refuse shapes, with None for each ragged axis, that do not broadcast."""
    aligned = [_aligned(shape, ndim) for shape in shapes]
    depth = max([shape[1:].count(None) for shape in shapes])
    sizes = [set(column) - {1} for column in zip(*aligned, strict=False)]
    if max(map(len, aligned)) > ndim or any(
        len(found) > 1 or (axis <= depth and found - {None})
        for axis, found in enumerate(sizes[1:], 1)
    ):
        raise ValueError(
            f"Operands of the shapes {' and '.join(map(describe_shape, shapes))} do not broadcast. "
            "A dense operand aligns on the right, and has size 1 along a ragged axis: give one "
            f"value per row the shape {describe_shape(('rows', *[1] * (ndim - 1)))}, as "
            "keepdims=True does."
        )


def astype(chunk: Chunk, *, dtype: DTypeLike) -> Chunk:
    """Convert the values."""
    return chunk._like(chunk.values.astype(checked_dtype(np.dtype(dtype))))


def call_numpy(chunk: Chunk, *, name: str, **options: Any) -> Chunk:
    """Call an element-wise function that NumPy and CuPy both have, and that is no ufunc."""
    return chunk._like(getattr(namespace(chunk.values), name)(chunk.values, **options))


def matmul(chunk: Chunk, matrix: Array) -> Chunk:
    """Multiply the last axis by a matrix or a vector."""
    return chunk._like(chunk.values @ on_device_of(chunk, matrix))


def _aligned(shape: tuple[Any, ...], ndim: int) -> tuple[Any, ...]:
    """Pad a shape with ones: on the right if it ends in a ragged axis, and else on the left."""
    ones = (1,) * (ndim - len(shape))
    return shape + ones if len(shape) > 1 and shape[-1] is None else ones + shape
