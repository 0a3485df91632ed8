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
    """A step function that calls a ufunc on chunks, arrays and scalars, with broadcasting."""

    ufunc: np.ufunc
    output: int = 0
    """Which result to return, for a ufunc with several, such as ``divmod``."""
    lead: int = 0
    """The position of the step's first operand among the ufunc's arguments.

    The chunk whose attributes the result keeps must come first, so ``1 - x`` has ``lead=1``.
    """

    @property
    def __name__(self) -> str:
        return self.ufunc.__name__

    def __call__(self, *operands: Any) -> Chunk:
        """Return the result, with the row splits of the chunk that has the most ragged axes.

        A chunk with fewer ragged axes is repeated along the inner ones: ``[[1, 2], [3]] + [[10],
        [20]]``, whose second operand is dense, gives ``[[11, 12], [23]]``. The shapes must have
        passed `require_broadcast`.
        """
        chunks = [operand for operand in operands if isinstance(operand, Chunk)]
        deepest = max(chunks, key=lambda chunk: chunk.ragged_axes)
        ndim, depth = max([chunk.ndim for chunk in chunks]), deepest.ragged_axes

        def prepared(operand: Any) -> Any:
            """Return an operand as the kernel takes it, aligned with the values of `deepest`."""
            if operand is deepest and operand.ndim == ndim:
                return operand.values
            if not (isinstance(operand, Chunk) or is_array(operand)):
                return operand
            dense_shape = _aligned(operand.shape, ndim)[depth + 1 :]
            if not isinstance(operand, Chunk):
                return on_device_of(deepest, operand).reshape(1, *dense_shape)
            axes, values = operand.ragged_axes, on_device_of(deepest, operand.values)
            require_same_lists(deepest, operand, axes)
            values = values.reshape(len(values), *dense_shape)
            if axes == depth:
                return values
            return broadcast.PerRow(values, deepest._value_splits(axes))

        arguments = list(map(prepared, operands[1:]))
        arguments.insert(self.lead, prepared(operands[0]))
        results = broadcast.apply(self.ufunc, arguments, len(deepest.values))
        return chunks[0]._like(results[self.output], deepest.ragged_shape.layers)


def where(condition: Any, chosen: Any, other: Any, out: tuple[Array] | None = None) -> Array:
    """Return `numpy.where`, with the ``out`` and ``nout`` of a ufunc, for use in `Elementwise`.

    Raise a ValueError if a chosen integer does not keep its exact value in the result's dtype.
    """
    if out is None:
        sample = np.where(condition, chosen, other)
        for number in (choice for choice in (chosen, other) if isinstance(choice, int)):
            # np.where would silently wrap around an integer that does not fit the result's dtype.
            checked_scalar(number, sample.dtype, "an integer choice")
        return sample
    xp = namespace(out[0])
    condition = xp.asarray(condition)
    out[0][...] = xp.where(condition, chosen, other)
    if out[0].dtype.kind in "fc":
        if _is_int64_array(chosen):
            require_exact(xp.where(condition, chosen, 0), out[0].dtype, _ONE_TYPE)
        if _is_int64_array(other):
            require_exact(xp.where(condition, 0, other), out[0].dtype, _ONE_TYPE)
    return out[0]


where.nout = 1  # type: ignore[attr-defined]


def _is_int64_array(operand: Any) -> bool:
    """Return whether `operand` has 64-bit integers, the only ones that promotion can round."""
    return is_array(operand) and operand.dtype.kind in "iu" and operand.itemsize == 8


def require_broadcast(shapes: list[tuple[Any, ...]], ndim: int) -> None:
    """Raise a ValueError unless the shapes broadcast to a result with `ndim` axes.

    The shapes have None for each ragged axis. Along such an axis, every operand must be ragged or
    have size 1. The numbers of rows are not compared, since a lazy operand may not know its own
    yet.
    """
    aligned = [_aligned(shape, ndim) for shape in shapes]
    depth = max([shape[1:].count(None) for shape in shapes])
    sizes = [set(column) - {1} for column in zip(*aligned, strict=False)]
    is_dense_along_ragged = any(found - {None} for found in sizes[1 : depth + 1])
    if max(map(len, aligned)) > ndim or is_dense_along_ragged or any(len(s) > 1 for s in sizes[1:]):
        raise ValueError(
            f"Operands of the shapes {' and '.join(map(describe_shape, shapes))} do not broadcast. "
            "Shapes align on the right, and their sizes must be equal or 1. Along a ragged axis, a "
            "dense operand must have size 1, so one value per row needs the shape "
            f"{describe_shape(('rows', *[1] * (ndim - 1)))}, which keepdims=True gives."
        )


def astype(chunk: Chunk, *, dtype: DTypeLike) -> Chunk:
    """Convert the values to `dtype`, in a copy."""
    return chunk._like(chunk.values.astype(checked_dtype(np.dtype(dtype))))


def call_numpy(chunk: Chunk, *, name: str, **options: Any) -> Chunk:
    """Apply the element-wise NumPy or CuPy function `name` (not a ufunc) to the values."""
    return chunk._like(getattr(namespace(chunk.values), name)(chunk.values, **options))


def matmul(chunk: Chunk, matrix: Array) -> Chunk:
    """Return ``values @ matrix`` in the same rows. `matrix` may also be a vector."""
    return chunk._like(chunk.values @ on_device_of(chunk, matrix))


def _aligned(shape: tuple[Any, ...], ndim: int) -> tuple[Any, ...]:
    """Pad a shape with ones: on the right if its last axis is ragged, else on the left."""
    ones = (1,) * (ndim - len(shape))
    return shape + ones if len(shape) > 1 and shape[-1] is None else ones + shape
