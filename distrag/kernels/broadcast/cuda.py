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
_ARITHMETIC = np.add, np.subtract, np.multiply, np.divide, np.maximum, np.minimum
_COMPARISONS = np.less, np.less_equal, np.greater, np.greater_equal
_FUSED: dict[np.ufunc, str] = {
    ufunc: ufunc.__name__.title().replace("_", "") for ufunc in (*_ARITHMETIC, *_COMPARISONS)
}
_STEPS_PER_SPAN = 8


def apply(ufunc: np.ufunc, operands: Sequence[Any], outs: tuple[Array, ...]) -> None:
    """Call a ufunc: float arithmetic and comparisons in one kernel, and the rest through CuPy."""
    out = outs[0]
    dtype = _compared_type(operands) if ufunc in _COMPARISONS else out.dtype
    splits = {id(op.splits) for op in operands if isinstance(op, PerRow)}
    is_float = dtype is not None and dtype.char in "fd"
    if ufunc in _FUSED and is_float and out.ndim <= RANK and len(splits) <= 1:
        _combine(_FUSED[ufunc], *[_converted(operand, dtype, out) for operand in operands], out=out)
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
    for number, name in enumerate(_FUSED.values()):
        dtype = (single, double)[number % 2]
        out = np.dtype(bool) if name.startswith(("Less", "Greater")) else dtype
        sides = layouts[number % 3], layouts[number // 2 % 3]
        yield _kernel(name, out, dtype, dtype, *sides, number % RANK + 1)
    yield _kernel("Rescale", single, single, pair, "LIKE_RESULT", "BY_ROW", 2)


def _compared_type(operands: Sequence[Any]) -> Any:
    """Return the type in which operands are compared, or None if an array would need a cast."""
    plain = [op.values if isinstance(op, PerRow) else op for op in operands]
    dtype = np.result_type(*(op.dtype if is_array(op) else op for op in plain))
    return dtype if all(op.dtype == dtype for op in plain if is_array(op)) else None


def _converted(operand: Any, dtype: np.dtype[Any], out: Array) -> Array | PerRow:
    if isinstance(operand, PerRow):
        return PerRow(_converted(operand.values, dtype, out), operand.splits)
    if is_array(operand):
        return operand if operand.dtype == dtype else operand.astype(dtype)
    return namespace(out).full((1,) * out.ndim, operand, dtype)


def _kernel(
    name: str,
    out: np.dtype[Any],
    a: np.dtype[Any],
    b: np.dtype[Any],
    a_layout: str,
    b_layout: str,
    axes: int,
) -> Kernel:
    layouts, pack = {"A_LAYOUT": a_layout, "B_LAYOUT": b_layout}, WIDEST_LOAD // a.itemsize
    return _COMBINE(Op=name, Out=out, A=a, B=b, **layouts, AXES=axes, N=pack)


def _combine(name: str, *operands: Array | PerRow, out: Array) -> None:
    a, b = [op.values if isinstance(op, PerRow) else op for op in operands]
    splits = next((op.splits for op in operands if isinstance(op, PerRow)), None)
    axes = [axis for axis, size in enumerate(out.shape) if axis and size > 1]
    layouts = _layout(operands[0], out), _layout(operands[1], out)
    shape = _constant_shape(out, axes)
    launch_in_spans(
        _kernel(name, out.dtype, a.dtype, b.dtype, *layouts, 1 + len(axes)),
        math.ceil(out.size * a.itemsize / WIDEST_LOAD),
        _STEPS_PER_SPAN,
        a_data=a,
        a_shape=shape if layouts[0] == "LIKE_RESULT" else _constant_shape(a, axes),
        b_data=b,
        b_shape=shape if layouts[1] == "LIKE_RESULT" else _constant_shape(b, axes),
        splits=splits,
        rows=0 if splits is None else len(splits) - 1,
        shape=shape,
        size=out.size,
        out=out,
    )


def _layout(operand: Array | PerRow, out: Array) -> str:
    if isinstance(operand, PerRow):
        return "BY_ROW"
    is_alike = operand.shape == out.shape and operand._c_contiguous
    return "LIKE_RESULT" if is_alike and operand.data.ptr % WIDEST_LOAD == 0 else "BY_ITEM"


def _constant_shape(array: Array, axes: Sequence[int]) -> ConstantShape:
    """Describe `array` to a kernel: axis 0 stays first, `axes` go last, and ones fill the gap."""
    shape, strides, itemsize, gap = array.shape, array.strides, array.itemsize, RANK - 1 - len(axes)
    return ConstantShape(
        (shape[0], *[1] * gap, *[shape[axis] for axis in axes]),
        (strides[0] // itemsize, *[0] * gap, *[strides[axis] // itemsize for axis in axes]),
    )
