"""Arrays of text, whose memory is in proportion to the length of the text.

NumPy's fixed-width type pads every string to the longest, so one long transcript among many short
ones would multiply the memory. An array of text therefore has that type only where the padding is
small, and holds Python strings otherwise. NumPy, pandas and scikit-learn all accept both forms as
labels, which they do not for ``StringDType``.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.kernels.gather import lengths_to_splits

# A Python string and the pointer to it take this much besides the characters.
_OBJECT_BYTES = sys.getsizeof("") + 8
_FREE_WIDTH = _OBJECT_BYTES // 4  # a fixed width up to this is never the larger form
_FREE_PADDING = 1 << 14  # characters in all


def is_text(array: NDArray[Any]) -> bool:
    """Tell whether an attribute holds text, in either form."""
    return array.dtype.kind in "UO"


def as_text(strings: Sequence[str] | NDArray[Any]) -> NDArray[Any]:
    """Return strings as a 1-D array, of a fixed width unless that would be mostly padding."""
    if isinstance(strings, np.ndarray) and strings.dtype.kind == "U":
        if strings.itemsize <= 4 * _FREE_WIDTH or _is_compact(strings.itemsize // 4, [strings]):
            return strings
        return strings.astype(object)
    lengths = _lengths(strings)
    width = int(lengths.max(initial=1))
    if _fits(width, len(lengths), int(lengths.sum())):
        return np.array(strings, f"U{width}")
    return np.array(strings, object)


def to_text(attr: NDArray[Any]) -> NDArray[Any]:
    """Return an attribute of any type as text."""
    return attr if is_text(attr) else attr.astype(str)


def concatenate(attrs: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Join arrays of one attribute, of any type, without padding short text to a long one."""
    widths = {attr.itemsize // 4 for attr in attrs if attr.dtype.kind == "U"}
    if len(widths) > 1 and max(widths) > _FREE_WIDTH and not _is_compact(max(widths), attrs):
        return np.concatenate(attrs, dtype=object)
    return np.concatenate(attrs)


def text_bytes(attr: NDArray[Any]) -> NDArray[np.int64]:
    """Estimate the memory that each string of a text attribute takes."""
    if attr.dtype.kind == "U":
        return np.broadcast_to(np.int64(attr.itemsize), attr.shape)
    return _lengths(attr) + _OBJECT_BYTES


def attr_bytes(attr: NDArray[Any]) -> int:
    """Return the memory of an attribute of any type, with the strings that it points to."""
    return int(text_bytes(attr).sum()) if attr.dtype.kind == "O" else attr.nbytes


def encoded(attr: NDArray[Any]) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Return strings as their UTF-8 bytes, end to end, and the number of bytes in each."""
    items = [string.encode(errors="surrogatepass") for string in attr.tolist()]
    return np.frombuffer(b"".join(items), np.uint8), _lengths(items)


def decoded(content: NDArray[np.uint8], lengths: NDArray[np.int64]) -> NDArray[Any]:
    """Undo `encoded`."""
    data, bounds = content.tobytes(), itertools.pairwise(lengths_to_splits(lengths).tolist())
    return as_text([data[start:stop].decode(errors="surrogatepass") for start, stop in bounds])


def _lengths(strings: Any) -> NDArray[np.int64]:
    if isinstance(strings, np.ndarray) and strings.dtype.kind == "U":
        return np.strings.str_len(strings)
    return np.fromiter(map(len, strings), np.int64, len(strings))


def _is_compact(width: int, attrs: Sequence[NDArray[Any]]) -> bool:
    return _fits(width, sum(map(len, attrs)), sum(int(_lengths(attr).sum()) for attr in attrs))


def _fits(width: int, count: int, characters: int) -> bool:
    return width * count <= 2 * characters + _FREE_WIDTH * count + _FREE_PADDING
