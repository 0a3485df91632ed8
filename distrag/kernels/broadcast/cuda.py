"""Broadcasting on the GPU."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from distrag.device import Array, Kernel, KernelTemplate, is_array, namespace, working_bytes
from distrag.kernels.broadcast.constant_shape import RANK, ConstantShape
from distrag.kernels.broadcast.slabs import PerRow, slabs
from distrag.kernels.spans import WIDEST_LOAD, launch_in_spans

_COMBINE = KernelTemplate(Path(__file__).with_name("combine.cu"), "combine")
_FUSED = (np.add, np.subtract, np.multiply, np.divide, np.maximum, np.minimum)
_STEPS_PER_SPAN = 16


def apply(ufunc: np.ufunc, operands: Sequence[Any], outs: tuple[Array, ...]) -> None:
    """Call a ufunc: float arithmetic in one kernel, and anything else through CuPy."""
    out, xp = outs[0], namespace(outs[0])
    splits = {id(op.splits) for op in operands if isinstance(op, PerRow)}
    if ufunc in _FUSED and out.dtype.char in "fd" and out.ndim <= RANK and len(splits) <= 1:

        def converted(operand: Any) -> Array | PerRow:
            if isinstance(operand, PerRow):
                return PerRow(converted(operand.values), operand.splits)
            if is_array(operand):
                return operand.astype(out.dtype, copy=False)
            return xp.full((1,) * out.ndim, operand, out.dtype)

        _combine(ufunc.__name__.capitalize(), *map(converted, operands), out=out)
        return
    slab_bytes = working_bytes("cuda") // 8 if splits else out.nbytes * 16
    for slab in slabs(operands, outs, slab_bytes):
        slab(ufunc)


def rescale(frames: Array, splits: Array, centres: Array, factors: Array, out: Array) -> None:
    """Write ``(frames - centres) * factors``, in float64, for a centre and a factor per row."""
    pairs = namespace(frames).stack([centres, factors], axis=-1).view(np.complex128)[..., 0]
    _combine("Rescale", frames, PerRow(pairs, splits), out=out)


def instances() -> Iterator[Kernel]:
    """Yield kernels that between them take every branch of the source."""
    single, double, pair = map(np.dtype, ("f4", "f8", "c16"))
    layouts = ("LIKE_RESULT", "BY_ITEM", "BY_ROW")
    for number, ufunc in enumerate(_FUSED):
        dtype = (single, double)[number % 2]
        a, b = layouts[number % 3], layouts[number // 2]
        yield _kernel(ufunc.__name__.capitalize(), dtype, dtype, a, b)
    yield _kernel("Rescale", single, pair, "LIKE_RESULT", "BY_ROW")


def _kernel(name: str, dtype: np.dtype[Any], b: np.dtype[Any], *layouts: str) -> Kernel:
    return _COMBINE(
        Op=name,
        Out=dtype,
        A=dtype,
        B=b,
        A_LAYOUT=layouts[0],
        B_LAYOUT=layouts[1],
        N=WIDEST_LOAD // dtype.itemsize,
    )


def _combine(name: str, *operands: Array | PerRow, out: Array) -> None:
    a, b = (op.values if isinstance(op, PerRow) else op for op in operands)
    splits = next((op.splits for op in operands if isinstance(op, PerRow)), None)
    launch_in_spans(
        _kernel(name, out.dtype, b.dtype, *(_layout(operand, out) for operand in operands)),
        math.ceil(out.nbytes / WIDEST_LOAD),
        _STEPS_PER_SPAN,
        a_data=a,
        a_shape=_constant_shape(a, out),
        b_data=b,
        b_shape=_constant_shape(b, out),
        splits=splits if splits is None else namespace(out).ascontiguousarray(splits),
        rows=0 if splits is None else len(splits) - 1,
        shape=ConstantShape.of(_constant_shape(out, out).shape),
        out=out,
    )


def _layout(operand: Array | PerRow, out: Array) -> str:
    if isinstance(operand, PerRow):
        return "BY_ROW"
    is_alike = operand.shape == out.shape and operand.flags.c_contiguous
    return "LIKE_RESULT" if is_alike and operand.data.ptr % WIDEST_LOAD == 0 else "BY_ITEM"


def _constant_shape(array: Array, out: Array) -> ConstantShape:
    """Keep the items on axis 0, and move the result's axes of size 1 in front of its others."""
    axes = [axis for axis in range(1, out.ndim) if out.shape[axis] > 1]
    padding = RANK - 1 - len(axes)
    strides = [stride // array.itemsize for stride in array.strides]
    return ConstantShape(
        (len(array), *[1] * padding, *(array.shape[axis] for axis in axes)),
        (strides[0], *[0] * padding, *(strides[axis] for axis in axes)),
    )
