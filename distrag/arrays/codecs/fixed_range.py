"""`FixedRange`: evenly spaced codes over a given range, as in Kaldi's ``CuCompressedMatrix``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, Self, TypeVar, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

from distrag.arrays.codecs import outliers
from distrag.arrays.codecs.base import FLOAT32, LossyCodec, as_float32, refuse_first, require_finite
from distrag.arrays.core.chunk import Chunk, checked_values
from distrag.arrays.methods import Backend
from distrag.arrays.ragged import Ragged
from distrag.arrays.steps import Effect
from distrag.arrays.steps.checks import require_real
from distrag.device import Array, is_array, namespace, to_host, using_device_of
from distrag.kernels import fixed_range

Rows = TypeVar("Rows")

_TYPES = ("int8", "uint8", "int16", "uint16")
# For these ranges, neither the step between codes nor a decoded value is subnormal or infinite.
_MIN_RANGE, _MAX_RANGE = 1e-30, 3e38
_NAN_REMEDY = "FixedRange has no code for NaN. Replace it first, as np.nan_to_num does."


@dataclass(frozen=True, init=False)
class FixedRange(LossyCodec):
    """A codec that rounds each value to the nearest multiple of a fixed step.

    The step is `range` divided by the highest value of `dtype`, and a value's code is that
    multiple.

    Parameters
    ----------
    dtype
        The type of the codes: ``"int8"`` or ``"int16"`` for values in [-range, range], and
        ``"uint8"`` or ``"uint16"`` for values in [0, range].
    range
        The largest value to be represented; `fit` finds it from data. The range 0 keeps only signs:
        the code is 1 for a value above 0, and 0 otherwise. It needs ``"uint8"``.
    truncate
        If true, a value outside the range gets the nearest code. If false, `encode` lets its code
        wrap around, and writing it to a store raises an error.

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
        if range != 0 and not _MIN_RANGE <= float(range) <= _MAX_RANGE:
            raise ValueError(
                f"Expected a positive range, from {_MIN_RANGE} to {_MAX_RANGE}, or 0 to "
                f"keep only signs, got {range}."
            )
        vars(self).update(dtype=dtype, range=float(range), truncate=bool(truncate))

    def __repr__(self) -> str:
        return f"FixedRange('{self.dtype}', range={self.range}, truncate={self.truncate})"

    @classmethod
    def fit(cls, data: Any, dtype: DTypeLike = "int16", *, truncate: bool = True) -> Self:
        """Return the codec with the smallest range that covers all values in `data`.

        `data` is an array, a `Ragged`, a `CSR` or a collection. Lazy data is read once, and a
        second time if its minimum and maximum suggest outliers.

        Raise a ValueError if a value is not finite, if one is negative and `dtype` is unsigned, or
        if outliers would leave almost no codes for the other values.
        """
        dtype, data = _checked_type(dtype), _rows_or_array(data)
        require_real(data, "FixedRange")
        rows = Ragged(data, [0, len(data)]) if is_array(data) else data
        options: dict[str, Any] = {"initial": 0} if isinstance(rows, Backend) else {}
        low, high = _computed_floats(rows.min(**options), rows.max(**options))
        if not max(-low, high) <= _MAX_RANGE:
            raise ValueError(
                f"Expected finite float32 values to fit, got some from {low} to {high}."
            )
        if low < 0 and dtype.kind == "u":
            raise ValueError(
                f"Expected no negative values for {dtype}, got {low:.7g}. Use {dtype.name[1:]}."
            )
        bits = 8 * dtype.itemsize
        if outliers.may_have_outliers(low, high, bits, ordinary=2 * outliers.MAX_RATIO[bits]):
            _require_no_outliers(rows, max(low, high, key=abs), bits)
        # Data that is all zeros gets the range 1, since the range 0 means that only signs are kept.
        return cls(dtype, max(-low, high, _MIN_RANGE) if low or high else 1, truncate=truncate)

    @overload
    def encode(self, data: NDArray[Any] | Sequence[Any]) -> NDArray[Any]: ...
    @overload
    def encode(self, data: Rows) -> Rows: ...
    def encode(self, data: Any) -> Any:
        """Return the codes of an array, a `Ragged` or a collection, in the same kind of container.

        The values are converted to float32 first. NaN has no code, and raises a ValueError.
        """
        data = _rows_or_array(data)
        require_real(data, "FixedRange")
        if isinstance(data, Backend):
            return data._apply(Effect.VALUES, self._encode)
        return _map_values(data, self._codes_of, self.dtype)

    @overload
    def decode(self, codes: NDArray[Any] | Sequence[Any]) -> NDArray[Any]: ...
    @overload
    def decode(self, codes: Rows) -> Rows: ...
    def decode(self, codes: Any) -> Any:
        """Return the float32 values of `codes`, in the same kind of container.

        Raise a TypeError unless the codes have the codec's dtype.
        """
        codes = _rows_or_array(codes)
        if codes.dtype != self.dtype:
            raise TypeError(f"Expected codes of the codec's type, {self.dtype}, got {codes.dtype}.")
        return _map_values(codes, self._values_of, FLOAT32)

    @property
    def _scale(self) -> np.float32:
        """The step between the values of neighbouring codes."""
        highest_code = np.float32(np.iinfo(self.dtype).max)
        return np.float32(1) if self.range == 0 else np.float32(self.range) / highest_code

    @property
    def _inverse_scale(self) -> np.float32:
        return np.float32(1 / float(self._scale))

    def _codes_of(self, values: Array) -> Array:
        """Encode a plain array."""
        codes, has_nan = self._codes_and_nan(values)
        if has_nan:
            raise ValueError(f"Expected no NaN among the values. {_NAN_REMEDY}")
        return codes

    def _codes_and_nan(self, values: Array) -> tuple[Array, bool]:
        """Return the codes, and whether any value was NaN."""
        if self.range == 0:
            return fixed_range.signs(values)
        return fixed_range.encode(values, self.dtype, self._inverse_scale, clamp=self.truncate)

    def _values_of(self, codes: Array) -> Array:
        return fixed_range.decode(codes, self._scale)

    def _encode(self, chunk: Chunk) -> Chunk:
        """Encode a chunk. Unlike `_codes_of`, this can name the row that has a NaN."""
        codes, has_nan = self._codes_and_nan(chunk.values)
        if has_nan:
            refuse_first(chunk, chunk.values != chunk.values, "no NaN", _NAN_REMEDY)
        return chunk._like(codes)

    def _decode(self, codes: Chunk, frame_shape: tuple[int, ...]) -> Chunk:
        return codes._like(self._values_of(codes.values))

    def _encode_checked(self, chunk: Chunk) -> tuple[Chunk, int]:
        with using_device_of(chunk.values):
            floats = chunk._like(as_float32(chunk.values))
            clamped = self._count_clamped(floats) if floats.values.size else 0
            return self._encode(floats), clamped

    def _count_clamped(self, chunk: Chunk) -> int:
        """Count the values outside the range. Raise for NaN, infinity and codes that would wrap."""
        extremes = np.array([e.item() for e in (chunk.values.min(), chunk.values.max())], FLOAT32)
        if not np.isfinite(extremes).all():
            require_finite(chunk)
        if self.range == 0 or not self._is_outside(extremes).any():
            return 0
        is_outside = self._is_outside(chunk.values)
        if not self.truncate:
            remedy = "Its code would wrap around. Widen the range, or clamp with truncate=True."
            refuse_first(chunk, is_outside, f"values in the range of {self}", remedy)
        return int(is_outside.sum())

    def _is_outside(self, values: Array) -> Array:
        """Return a mask of the values whose rounded code does not fit in the codec's dtype."""
        with np.errstate(over="ignore"):
            codes, limits = (
                namespace(values).rint(values * self._inverse_scale),
                np.iinfo(self.dtype),
            )
        return (codes < limits.min) | (codes > limits.max)


def _checked_type(dtype: DTypeLike) -> np.dtype[Any]:
    if not any(np.dtype(name) == dtype for name in _TYPES):
        raise ValueError(f"Expected the codes' type to be one of {_TYPES}, got {dtype!r}.")
    return np.dtype(dtype)


def _computed_floats(*scalars: Any) -> Any:
    """Return scalars as a float array on the host. Lazy ones are computed in one pass."""
    return to_host(np.stack(scalars)).astype(float)


def _require_no_outliers(rows: Any, peak: float, bits: int) -> None:
    """Raise a ValueError if a range of `peak` would swamp most values; see `outliers`."""
    depths = _map_values(rows, partial(outliers.depths, peaks=abs(peak), bits=bits), np.float64)
    swamped = _map_values(depths, partial(outliers.only_swamped, bits=bits), np.float64)
    if outliers.is_mostly_swamped(
        *_computed_floats((depths > 0).sum(), (swamped > 0).sum(), swamped.sum())
    ):
        raise ValueError(
            f"Expected no outliers in the values to fit, but they reach {peak:.7g}, while many lie "
            f"within {abs(peak) / outliers.MAX_RATIO[bits]:.3g} of zero and would be lost. "
            "Limit the values with clip(low, high), or give FixedRange a range yourself."
        )


def _rows_or_array(data: Any) -> Any:
    """Return a distrag container or a Dask array unchanged, and anything else as an array."""
    is_ready = isinstance(data, Backend) or hasattr(data, "map_blocks")
    return data if is_ready else checked_values(data)


def _map_values(data: Any, function: Callable[[Array], Array], dtype: DTypeLike) -> Any:
    """Apply an element-wise function, which returns `dtype`, to a container or an array."""
    if isinstance(data, Backend):
        return data._apply(Effect.VALUES, convert, conversion=function)
    return function(data) if is_array(data) else data.map_blocks(function, dtype=dtype)


def convert(chunk: Chunk, *, conversion: Callable[[Array], Array]) -> Chunk:
    """Replace the values by ``conversion(values)``."""
    return chunk._like(conversion(chunk.values))
