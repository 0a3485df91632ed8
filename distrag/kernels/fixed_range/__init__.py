"""Linear quantization: convert between float32 values and integer multiples of a scale."""

from __future__ import annotations

from typing import Any

import numpy as np

from distrag.device import Array, namespace
from distrag.kernels import twin_for


def encode(
    values: Array, dtype: np.dtype[Any], inverse: np.float32, *, clamp: bool
) -> tuple[Array, bool]:
    """Round ``values * inverse`` to int32, and clamp it or keep its low bits.

    Return the codes, and whether any value is NaN.
    """
    limits = np.iinfo(dtype if clamp else np.int32)
    return _convert("encode", values, np.float32, dtype, inverse, limits.min, limits.max)


def signs(values: Array) -> tuple[Array, bool]:
    """Return ``values > 0`` as uint8, and whether any value is NaN."""
    return _convert("signs", values, np.float32, np.uint8)


def decode(codes: Array, scale: np.float32) -> Array:
    """Return ``codes * scale``."""
    return _convert("decode", codes, codes.dtype, np.float32, scale)[0]


def _convert(
    name: str, source: Array, source_type: Any, result_type: Any, *options: Any
) -> tuple[Array, bool]:
    xp = namespace(source)
    with twin_for(source, __name__) as twin:
        out = xp.empty(source.shape, result_type)
        if not out.size:
            return out, False
        with np.errstate(over="ignore"):
            source = xp.ascontiguousarray(source, source_type)
        return out, bool(getattr(twin, name)(source, out, *options))
