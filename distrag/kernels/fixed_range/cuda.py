"""Fixed-range codes on the GPU."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from distrag.device import Array, Kernel, KernelTemplate, namespace
from distrag.kernels.spans import launch_in_spans

_CONVERT = KernelTemplate(Path(__file__).with_name("convert.cu"), "convert")
_VALUES_IN_A_PACK = 4
_STEPS_PER_SPAN = 8


def encode(values: Array, out: Array, inverse: np.float32, low: int, high: int) -> bool:
    """Write the rounded products, held between `low` and `high`. Tell whether any is NaN."""
    has_nan = namespace(out).zeros((), bool)
    _convert("Encode", values, out, has_nan, inverse, low, high)
    return bool(has_nan)


def signs(values: Array, out: Array) -> bool:
    """Write whether each value is above 0. Tell whether any is NaN."""
    has_nan = namespace(out).zeros((), bool)
    _convert("Sign", values, out, has_nan, 0)
    return bool(has_nan)


def decode(codes: Array, out: Array, scale: np.float32) -> None:
    """Write the products."""
    _convert("Decode", codes, out, None, scale)


def instances() -> Iterator[Kernel]:
    """Yield kernels that between them take every branch of the source."""
    single, byte, short = map(np.dtype, ("f4", "u1", "i2"))
    yield _CONVERT(Op="Encode", In=single, Out=short, N=_VALUES_IN_A_PACK)
    yield _CONVERT(Op="Sign", In=single, Out=byte, N=1)
    yield _CONVERT(Op="Decode", In=byte, Out=single, N=_VALUES_IN_A_PACK)


def _convert(
    name: str, source: Array, out: Array, has_nan: Array, factor: Any, low: int = 0, high: int = 0
) -> None:
    pack = 1 if source.data.ptr % (_VALUES_IN_A_PACK * source.itemsize) else _VALUES_IN_A_PACK
    launch_in_spans(
        _CONVERT(Op=name, In=source.dtype, Out=out.dtype, N=pack),
        -(-out.size // pack),
        _STEPS_PER_SPAN,
        source=source,
        size=out.size,
        factor=factor,
        low=low,
        high=high,
        out=out,
        has_nan=has_nan,
    )
