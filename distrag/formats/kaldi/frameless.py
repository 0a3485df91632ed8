"""Preserve the keys of posteriors and sparse matrices that have no frames.

Each frame of such an object is a row, so an object without frames has no row to hold its key. These
keys are joined with spaces and kept in two row attributes of the neighbouring records.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.core.attrs.text import as_text

BEFORE = "empty_before"
"""On the first frame of a record: the keys of the empty records just before that record."""
AFTER = "empty_after"
"""On the very last frame: the keys of the empty records at the end of the file."""


def frameless_attrs(keys: Sequence[str], frames: Sequence[int]) -> dict[str, NDArray[Any]]:
    """Return both attributes, given each record's key and number of frames, which are not all 0."""
    before: dict[int, list[str]] = {}
    row = 0
    for key, count in zip(keys, frames, strict=True):
        if not count:
            before.setdefault(row, []).append(key)
        row += count
    after = {row - 1: before.pop(row, [])}
    return {BEFORE: _attr(before, row), AFTER: _attr(after, row)}


def _attr(keys_at: dict[int, list[str]], rows: int) -> NDArray[Any]:
    attr = np.full(rows, "", object)
    attr[list(keys_at)] = [" ".join(keys) for keys in keys_at.values()]
    return as_text(attr)
