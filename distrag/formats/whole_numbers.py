"""Converting values so that no whole number, such as a count or a time stamp, is rounded.

float32 holds every whole number up to 2**24, and float64 up to 2**53. Past that, a number in plain
digits must be held exactly. One with an exponent is a measurement, which may be rounded as any
fraction is, unless it states digits that the type would change: ``3e10`` and ``1.2345678e+08`` fit
float32, and ``1.700000001e+09`` does not. Binary floats are judged as if they had an exponent.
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
"""The text of each value, in the order of ``values.ravel()``."""

FLOAT32, FLOAT64, INT64, UINT64 = map(np.dtype, ("float32", "float64", "int64", "uint64"))

_DIGITS_OF_A_MEASUREMENT = 8


def converted(values: NDArray[Any], dtype: np.dtype[Any], words: Words | None = None) -> Any:
    """Return values in a floating-point type, or raise ValueError if it changes a whole number."""
    if words is None and values.dtype.kind in "bf" and np.can_cast(values.dtype, dtype):
        return values.astype(dtype, copy=False)
    with np.errstate(over="ignore", invalid="ignore"):
        result = values.astype(dtype, copy=False)
    if not len(at := _places_of_large(result, dtype)):
        return result
    large = values.ravel()[at]
    if (overflows := np.isinf(result.ravel()[at]) & np.isfinite(large)).any():
        raise ValueError(f"{large[overflows][0]} is too large for {dtype}. Pass dtype='float64'.")
    texts = None if words is None else [_text(words[place]) for place in at]
    if (is_rounded := _is_rounded(large, dtype, texts)).any():
        first = int(is_rounded.argmax())
        number = Decimal(large[first].item() if texts is None else texts[first])
        is_double = Decimal(float(number)) == number
        remedy = "Pass dtype='float64'." if is_double else "No floating-point dtype can."
        raise ValueError(f"{dtype} cannot hold the whole number {number} exactly. {remedy}")
    return result


def chunk_converted(chunk: Chunk, *, dtype: np.dtype[Any]) -> Chunk:
    """Do as `converted` does to a chunk on either device."""
    with np.errstate(over="ignore", invalid="ignore"):
        result = chunk.values.astype(dtype)
    is_large = namespace(result).abs(result) >= exact_limit(dtype)
    converted(to_host(chunk.values[is_large]), dtype)
    return chunk._like(result)


def type_needed(values: NDArray[np.float64], words: Words) -> np.dtype[Any]:
    """Return the first of float32, float64, int64 and uint64 that suits some parsed text.

    A large fraction in plain digits, such as ``1700000001.25``, takes float64 too, since float32
    would change its whole part.
    """
    at = _places_of_large(values, FLOAT32)
    if not len(at := at[np.isfinite(values.ravel()[at])]):
        return FLOAT32
    large, texts = values.ravel()[at], [_text(words[place]) for place in at]
    if _is_rounded(large, FLOAT64, texts).any():
        return UINT64 if max(map(Decimal, texts)) >= 2**63 else INT64
    is_plain_fraction = _is_plain(texts) & (large % 1 != 0)
    return FLOAT64 if (is_plain_fraction | _is_rounded(large, FLOAT32, texts)).any() else FLOAT32


def integers(words: Words, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Parse numbers into an integer type, without passing through floats."""
    numbers, bounds = [], np.iinfo(dtype)
    for text in map(_text, words):
        try:
            number = Decimal(text)
            is_held = bounds.min <= number <= bounds.max and number == number.to_integral_value()
        except ArithmeticError:  # a missing value
            is_held = False
        if not is_held:
            raise ValueError(
                f"the dtype {dtype} cannot hold {text.strip()[:40]!r}. Whole numbers past 2**53 "
                "need such a dtype; if they may be rounded, write them with an exponent."
            )
        numbers.append(int(number))
    return np.array(numbers, dtype)


def as_words(values: NDArray[Any]) -> Any:
    """Return nested lists of text that reads back as the same values, in this or a wider type."""
    words = values.astype(str)
    if values.dtype.kind == "f" and len(at := _places_of_large(values, values.dtype)):
        # NumPy prints the shortest digits, so that float32's 1700000128 would be 1.7000001e+09.
        words, at = words.astype(object), at[np.abs(values.ravel()[at]) < np.float64(2**64)]
        words.flat[at] = [f"{value:.1f}" for value in values.ravel()[at].tolist()]
    return words.tolist()


def _places_of_large(values: NDArray[Any], dtype: np.dtype[Any]) -> Any:
    return (np.abs(values.ravel()) >= exact_limit(dtype)).nonzero()[0]


def _text(word: str | bytes) -> str:
    return word if isinstance(word, str) else word.decode("latin-1")


def _is_plain(texts: Sequence[str]) -> NDArray[np.bool_]:
    return np.array(["e" not in text and "E" not in text for text in texts], bool)


@np.errstate(over="ignore", invalid="ignore")
def _is_rounded(
    large: NDArray[Any], dtype: np.dtype[Any], texts: Sequence[str] | None
) -> NDArray[np.bool_]:
    """Tell which large values are whole numbers that `dtype` changes."""
    if large.dtype.kind in "iu":
        return np.asarray(are_rounded(large, dtype))
    held, large = large.astype(dtype).astype(np.float64), large.astype(np.float64)
    sizes = np.abs(large)
    is_rounded = (held != large) & (large % 1 == 0) & (sizes < exact_limit(FLOAT64))
    is_plain = np.zeros(len(large), bool) if texts is None else _is_plain(texts)
    at = np.flatnonzero(is_rounded & ~is_plain)
    trailing_zeros = (sizes[at, None] % 10.0 ** np.arange(1, 16) == 0).sum(axis=1)
    last_digit = 10.0**trailing_zeros
    is_short = (last_digit > 1) & (sizes[at] < last_digit * 10**_DIGITS_OF_A_MEASUREMENT)
    is_rounded[at] = ~is_short & (np.abs(held[at] - large[at]) > last_digit / 2)
    # These have been rounded already, by parsing, so only their text tells.
    at = np.flatnonzero(is_plain & (sizes >= exact_limit(FLOAT64)) & np.isfinite(large))
    for place in at.tolist():
        number = Decimal(texts[place])  # type: ignore[index]
        is_rounded[place] = number == number.to_integral_value() and number != Decimal(held[place])
    return np.asarray(is_rounded)
