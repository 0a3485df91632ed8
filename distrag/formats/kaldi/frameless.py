"""Posteriors and sparse matrices with no frames, which have no row of their own to hold their key.

Their keys are kept as text, with spaces between them, in two attributes of the other records' rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

BEFORE = "empty_before"
"""On a record's first frame: the empty records just before it."""
AFTER = "empty_after"
"""On the last frame of all: the empty records that end the file."""


def frameless_attrs(keys: Sequence[str], frames: Sequence[int]) -> dict[str, NDArray[Any]]:
    """Return both attributes, given each record's key and number of frames. Some have frames."""
    before: dict[int, list[str]] = {}
    row = 0
    for key, count in zip(keys, frames, strict=True):
        if not count:
            before.setdefault(row, []).append(key)
        row += count
    after = {row - 1: before.pop(row, [])}
    return {BEFORE: _attr(before, row), AFTER: _attr(after, row)}


def _attr(keys_at: dict[int, list[str]], rows: int) -> NDArray[Any]:
    texts = np.array([" ".join(keys) for keys in keys_at.values()], str)
    attr = np.zeros(rows, texts.dtype)
    attr[list(keys_at)] = texts
    return attr
