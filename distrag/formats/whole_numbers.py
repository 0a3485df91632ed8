"""Convert numbers and text without rounding a whole number, such as a count or a time stamp.

float32 holds every whole number up to 2**24, and float64 up to 2**53. Past that limit, a whole
number written in plain digits must be stored exactly. A number written with an exponent counts as a
measurement, which may be rounded like any fraction, unless it spells out digits that the dtype
would change: ``3e10`` and ``1.2345678e+08`` fit float32, and ``1.700000001e+09`` does not. Floats
that do not come from text are treated as if they were written with an exponent.
"""

from __future__ import annotations

from collections.abc import Sequence
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk
from distrag.device import namespace, to_host
from distrag.kernels.integers import are_rounded, exact_limit

Words: TypeAlias = Sequence[str] | Sequence[bytes]
"""The text from which each value was parsed, in the order of ``values.ravel()``."""

FLOAT32, FLOAT64, INT64, UINT64 = map(np.dtype, ("float32", "float64", "int64", "uint64"))

_MAX_MEASURED_DIGITS = 8
"""A number with trailing zeros and at most this many significant digits may always be rounded."""


def as_floats(values: NDArray[Any], dtype: np.dtype[Any], words: Words = ()) -> NDArray[Any]:
    """Return `values` in the floating-point `dtype`. Pass `words` if they were parsed from text.

    Raises ValueError if a value overflows, or if a whole number would be rounded.
    """
    if not words and values.dtype.kind in "bf" and np.can_cast(values.dtype, dtype):
        return values.astype(dtype, copy=False)
    with np.errstate(over="ignore", invalid="ignore"):
        result = values.astype(dtype, copy=False)
    if not len(at := _indices_of_large(result, dtype)):
        return result
    large = values.ravel()[at]
    if (overflows := np.isinf(result.ravel()[at]) & np.isfinite(large)).any():
        raise ValueError(f"{large[overflows][0]} is too large for {dtype}. Pass dtype='float64'.")
    texts = [_text(words[index]) for index in at] if words else []
    if (is_rounded := _is_rounded(large, dtype, texts)).any():
        first = int(is_rounded.argmax())
        number = Decimal(texts[first] if texts else large[first].item())
        is_double = Decimal(float(number)) == number
        remedy = "Pass dtype='float64'." if is_double else "No floating-point dtype can."
        raise ValueError(f"{dtype} cannot hold the whole number {number} exactly. {remedy}")
    return result


def chunk_converted(chunk: Chunk, *, dtype: np.dtype[Any]) -> Chunk:
    """Cast a chunk on either device to a floating-point dtype, with the checks of `as_floats`."""
    with np.errstate(over="ignore", invalid="ignore"):
        result = chunk.values.astype(dtype)
    is_large = namespace(result).abs(result) >= exact_limit(dtype)
    as_floats(to_host(chunk.values[is_large]), dtype)
    return chunk._like(result)


def narrowest_dtype(values: NDArray[np.float64], words: Words) -> np.dtype[Any]:
    """Return the first of float32, float64, int64 and uint64 that rounds no whole number.

    A large fraction in plain digits, such as ``1700000001.25``, also needs float64, since float32
    would change its integer part.
    """
    at = _indices_of_large(values, FLOAT32)
    if not len(at := at[np.isfinite(values.ravel()[at])]):
        return FLOAT32
    large, texts = values.ravel()[at], [_text(words[index]) for index in at]
    if _is_rounded(large, FLOAT64, texts).any():
        return UINT64 if max(map(Decimal, texts)) >= 2**63 else INT64
    is_plain_fraction = _is_plain(texts) & (large % 1 != 0)
    return FLOAT64 if (is_plain_fraction | _is_rounded(large, FLOAT32, texts)).any() else FLOAT32


def parse_integers(words: Words, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Parse text without going through floats. Raise ValueError for what `dtype` cannot hold."""
    numbers, bounds = [], np.iinfo(dtype)
    for text in map(_text, words):
        try:
            number = Decimal(text)
            fits = bounds.min <= number <= bounds.max and number == number.to_integral_value()
        except ArithmeticError:  # a missing value
            fits = False
        if not fits:
            raise ValueError(
                f"the dtype {dtype} cannot hold {text.strip()[:40]!r}. Whole numbers past 2**53 "
                "need such a dtype; if they may be rounded, write them with an exponent."
            )
        numbers.append(int(number))
    return np.array(numbers, dtype)


def require_no_overflow(values: NDArray[np.float64], words: Sequence[bytes]) -> None:
    """Raise ValueError if parsing has turned a finite number, such as ``1e999``, into infinity."""
    for index in np.isinf(values).ravel().nonzero()[0].tolist():
        if b"inf" not in words[index].lower():
            raise ValueError(f"{words[index][:40]!r} is too large for float64.")


def format_values(values: NDArray[Any]) -> Any:
    """Return nested lists of strings that parse back to `values`, in their dtype or a wider one."""
    words = values.astype(str)
    if values.dtype.kind == "f" and len(at := _indices_of_large(values, values.dtype)):
        # NumPy prints float32's 1700000128 as 1.7000001e+09, which is another number in float64.
        words = words.astype(object)
        at = at[np.abs(values.ravel()[at]) < np.float64(2**64)]
        words.flat[at] = [f"{value:.1f}" for value in values.ravel()[at].tolist()]
    return words.tolist()


def _indices_of_large(values: NDArray[Any], dtype: np.dtype[Any]) -> Any:
    """Return the flat indices of the values so large that `dtype` may round a whole number."""
    return (np.abs(values.ravel()) >= exact_limit(dtype)).nonzero()[0]


def _text(word: str | bytes) -> str:
    return word if isinstance(word, str) else word.decode("latin-1")


def _is_plain(texts: Sequence[str]) -> NDArray[np.bool_]:
    """Mark the numbers that are written without an exponent."""
    return np.array(["e" not in text and "E" not in text for text in texts], bool)


@np.errstate(over="ignore", invalid="ignore")
def _is_rounded(large: NDArray[Any], dtype: np.dtype[Any], texts: list[str]) -> NDArray[np.bool_]:
    """Mark the whole numbers that `dtype` would round. `texts` is empty if they were not parsed."""
    if large.dtype.kind in "iu":
        return np.asarray(are_rounded(large, dtype))
    stored, large = large.astype(dtype).astype(np.float64), large.astype(np.float64)
    magnitudes = np.abs(large)
    is_rounded = (stored != large) & (large % 1 == 0) & (magnitudes < exact_limit(FLOAT64))
    is_plain = _is_plain(texts) if texts else np.zeros(len(large), bool)
    # A measurement may be rounded if it has few digits, or if its last nonzero digit survives.
    at = np.flatnonzero(is_rounded & ~is_plain)
    trailing_zeros = (magnitudes[at, None] % 10.0 ** np.arange(1, 16) == 0).sum(axis=1)
    last_digit = 10.0**trailing_zeros
    is_short = (last_digit > 1) & (magnitudes[at] < last_digit * 10**_MAX_MEASURED_DIGITS)
    is_rounded[at] = ~is_short & (np.abs(stored[at] - large[at]) > last_digit / 2)
    # Parsing as float64 has already rounded numbers past 2**53, so compare with their text.
    at = np.flatnonzero(is_plain & (magnitudes >= exact_limit(FLOAT64)) & np.isfinite(large))
    for index in at.tolist():
        number = Decimal(texts[index])
        is_rounded[index] = number == number.to_integral_value() and number != Decimal(
            stored[index]
        )
    return np.asarray(is_rounded)
