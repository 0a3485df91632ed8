"""Evenly spaced codes over a range that is fixed beforehand: Kaldi's ``CuCompressedMatrix``."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from distrag.arrays.codecs import outliers
from distrag.arrays.codecs.base import FLOAT32, LossyCodec, as_float32, refuse_first, require_finite
from distrag.arrays.core.chunk import Chunk, checked_values
from distrag.arrays.methods import Backend
from distrag.arrays.ragged import Ragged
from distrag.arrays.steps import Effect
from distrag.arrays.steps.checks import require_real
from distrag.device import Array, is_array, namespace, to_host, using_device_of
from distrag.kernels import fixed_range

_FLOAT64 = np.dtype(np.float64)
_TYPES = ("int8", "uint8", "int16", "uint16")
# Between these, neither the step nor any decoded value is subnormal or infinite.
_LEAST_RANGE, _GREATEST_RANGE = 1e-30, 3e38
_NAN_REMEDY = "FixedRange has no code for NaN. Replace it first, as np.nan_to_num does."


@dataclass(frozen=True, init=False)
class FixedRange(LossyCodec):
    """Rounds values to the nearest multiple of ``range / (the type's highest code)``.

    Parameters
    ----------
    dtype
        ``"int8"`` or ``"int16"`` for values in [-range, range], and ``"uint8"`` or ``"uint16"``
        for values in [0, range].
    range
        With 0, which needs uint8, a code says only whether its value is above 0.
    truncate
        Whether a value outside the range gets the nearest code. Otherwise its code wraps around.

    Examples
    --------
    >>> codec = FixedRange("int8", range=2.0)
    >>> codec.encode(np.array([-2.5, 1, 2.01]))
    array([-128,   64,  127], dtype=int8)
    """

    dtype: np.dtype[Any]
    range: float
    truncate: bool

    def __init__(self, dtype: DTypeLike, range: float, *, truncate: bool = True) -> None:  # noqa: A002
        dtype = _checked_type(dtype)
        if not isinstance(range, Real):
            raise TypeError(f"Expected the range to be one number, the upper end, got {range!r}.")
        if range == 0 and dtype != np.uint8:
            raise ValueError(f"Expected uint8 with range 0, which keeps only signs, got {dtype}.")
        if range != 0 and not _LEAST_RANGE <= float(range) <= _GREATEST_RANGE:
            raise ValueError(
                f"Expected a positive range, from {_LEAST_RANGE} to {_GREATEST_RANGE}, or 0 to "
                f"keep only signs, got {range}."
            )
        vars(self).update(dtype=dtype, range=float(range), truncate=bool(truncate))

    def __repr__(self) -> str:
        return f"FixedRange('{self.dtype}', range={self.range}, truncate={self.truncate})"

    @classmethod
    def fit(cls, data: Any, dtype: DTypeLike = "int16", *, truncate: bool = True) -> FixedRange:
        """Return the codec with the least range that holds `data`.

        Outliers that would leave the other values almost no codes are refused. Lazy data is read
        once, and again if its extremes suggest that it has some.
        """
        dtype, data = _checked_type(dtype), _rows_or_array(data)
        require_real(data, "FixedRange")
        rows = Ragged(data, [0, len(data)]) if is_array(data) else data
        options: dict[str, Any] = {"initial": 0} if isinstance(rows, Backend) else {}
        low, high = _together(rows.min(**options), rows.max(**options))
        if not max(-low, high) <= _GREATEST_RANGE:
            raise ValueError(
                f"Expected finite float32 values to fit, got some from {low} to {high}."
            )
        if low < 0 and dtype.kind == "u":
            raise ValueError(
                f"Expected no negative values for {dtype}, got {low:.7g}. Use {dtype.name[1:]}."
            )
        bits = 8 * dtype.itemsize
        if outliers.may_have_outliers(low, high, bits, ordinary=2 * outliers.GREATEST_GAP[bits]):
            _require_no_outliers(rows, max(low, high, key=abs), bits)
        return cls(dtype, max(-low, high, _LEAST_RANGE) if low or high else 1, truncate=truncate)

    def encode(self, data: Any) -> Any:
        """Return the codes of an array, a `Ragged` or a collection, in the same form.

        Values are converted to float32 first. NaN, which has no code, is refused.
        """
        data = _rows_or_array(data)
        require_real(data, "FixedRange")
        if isinstance(data, Backend):
            return data._apply(Effect.VALUES, self._encode)
        return _mapped(data, self._codes_of, self.dtype)

    def decode(self, codes: Any) -> Any:
        """Return the float32 values of codes, in the same form."""
        codes = _rows_or_array(codes)
        if codes.dtype != self.dtype:
            raise TypeError(f"Expected codes of the codec's type, {self.dtype}, got {codes.dtype}.")
        return _mapped(codes, self._values_of, FLOAT32)

    @property
    def _scale(self) -> np.float32:
        if self.range == 0:
            return np.float32(1)
        return np.float32(self.range) / np.float32(np.iinfo(self.dtype).max)

    @property
    def _inverse(self) -> np.float32:
        return np.float32(1 / float(self._scale))

    def _codes_of(self, values: Array) -> Array:
        codes, has_nan = self._codes_and_nan(values)
        if has_nan:
            raise ValueError(f"Expected no NaN among the values. {_NAN_REMEDY}")
        return codes

    def _codes_and_nan(self, values: Array) -> tuple[Array, bool]:
        if self.range == 0:
            return fixed_range.signs(values)
        return fixed_range.encode(values, self.dtype, self._inverse, clamp=self.truncate)

    def _values_of(self, codes: Array) -> Array:
        return fixed_range.decode(codes, self._scale)

    def _encode(self, chunk: Chunk) -> Chunk:
        codes, has_nan = self._codes_and_nan(chunk.values)
        if has_nan:
            refuse_first(chunk, chunk.values != chunk.values, "no NaN", _NAN_REMEDY)
        return chunk._like(codes)

    def _decode(self, codes: Chunk, frame_shape: tuple[int, ...]) -> Chunk:
        return codes._like(self._values_of(codes.values))

    def _encode_checked(self, chunk: Chunk) -> tuple[Chunk, int]:
        with using_device_of(chunk.values):
            floats = chunk._like(as_float32(chunk.values))
            clamped = 0
            if floats.values.size:
                low, high = (
                    np.float32(e.item()) for e in (floats.values.min(), floats.values.max())
                )
                if not np.isfinite([low, high]).all():
                    require_finite(floats)
                clamped = self._count_clamped(floats, low, high)
            return self._encode(floats), clamped

    def _count_clamped(self, chunk: Chunk, low: np.float32, high: np.float32) -> int:
        if self.range == 0 or not self._is_outside(np.array([low, high])).any():
            return 0
        is_outside = self._is_outside(chunk.values)
        if not self.truncate:
            remedy = "Its code would wrap around. Widen the range, or clamp with truncate=True."
            refuse_first(chunk, is_outside, f"values in the range of {self}", remedy)
        return int(is_outside.sum())

    def _is_outside(self, values: Array) -> Array:
        with np.errstate(over="ignore"):
            codes, limits = namespace(values).rint(values * self._inverse), np.iinfo(self.dtype)
        return (codes < limits.min) | (codes > limits.max)


def _checked_type(dtype: DTypeLike) -> np.dtype[Any]:
    if not any(np.dtype(name) == dtype for name in _TYPES):
        raise ValueError(f"Expected the codes' type to be one of {_TYPES}, got {dtype!r}.")
    return np.dtype(dtype)


def _together(*scalars: Any) -> Any:
    """Return scalars as floats. Lazy ones are computed in one pass."""
    return to_host(np.stack(scalars)).astype(float)


def _require_no_outliers(rows: Any, peak: float, bits: int) -> None:
    depths = _mapped(rows, functools.partial(outliers.depths, peaks=abs(peak), bits=bits), _FLOAT64)
    swamped = _mapped(depths, functools.partial(outliers.only_swamped, bits=bits), _FLOAT64)
    if outliers.is_typical(*_together((depths > 0).sum(), (swamped > 0).sum(), swamped.sum())):
        raise ValueError(
            f"Expected no outliers in the values to fit, but they reach {peak:.7g}, while many lie "
            f"within {abs(peak) / outliers.GREATEST_GAP[bits]:.3g} of zero and would be lost. "
            "Limit the values with clip(low, high), or give FixedRange a range yourself."
        )


def _rows_or_array(data: Any) -> Any:
    is_ready = isinstance(data, Backend) or hasattr(data, "map_blocks")
    return data if is_ready else checked_values(data)


def _mapped(data: Any, function: Callable[[Array], Array], dtype: np.dtype[Any]) -> Any:
    if isinstance(data, Backend):
        return data._apply(Effect.VALUES, convert, conversion=function)
    return function(data) if is_array(data) else data.map_blocks(function, dtype=dtype)


def convert(chunk: Chunk, *, conversion: Callable[[Array], Array]) -> Chunk:
    """Replace the values by what an element-wise function makes of them."""
    return chunk._like(conversion(chunk.values))
