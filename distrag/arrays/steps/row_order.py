"""New orders for rows: sorted by keys, or shuffled."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.core.attrs.text import is_text
from distrag.arrays.steps.unique import key_words
from distrag.device import Array, Device, namespace, to_device

_MAX_LISTED_ROWS = 1 << 16
_FEISTEL_ROUNDS = 6


def stable_order(keys: Sequence[Array], *, descending: Sequence[bool], device: Device) -> Array:
    """Return the positions, on `device`, that sort rows by the first key, then by the next ones.

    Each key has its own direction. Equal rows keep their order, and NaN and NaT come last.
    """
    order = None
    for key, is_descending in zip(reversed(keys), reversed(descending), strict=True):
        words = key_words(_ranks(key) if is_text(key) else key, device, descending=is_descending)
        ranked = namespace(words).argsort(words if order is None else words[order], kind="stable")
        order = ranked if order is None else order[ranked]
    return order


@dataclass(frozen=True)
class Permutation:
    """A random order of `size` rows, of which any stretch can be computed alone.

    A short one is listed in full. A long one is a Feistel network: a row number is split into two
    digits, and each round adds to one digit a random number that the other digit picks. Every round
    can be undone, so no two rows collide, and the tables have only about ``sqrt(size)`` entries.
    """

    size: int
    tables: NDArray[np.int64]

    @classmethod
    def draw(cls, size: int, seed: int | None) -> Permutation:
        """Draw a permutation. The same size and seed give the same one."""
        rng = np.random.default_rng(seed)
        if size <= _MAX_LISTED_ROWS:
            return cls(size, rng.permutation(size))
        base = math.isqrt(size - 1) + 1
        return cls(size, rng.integers(base, size=(_FEISTEL_ROUNDS, base)))

    def rows_at(self, start: int, stop: int, device: Device) -> Array:
        """Return the rows that the order has at the positions from `start` to `stop`."""
        if self.tables.ndim == 1:
            return to_device(self.tables[start:stop], device)
        tables = to_device(self.tables, device)
        xp = namespace(tables)
        rows = _scrambled(xp.arange(start, stop), tables)
        # Two digits reach a little past the last row. Such numbers are scrambled until they fit.
        while len(beyond := xp.flatnonzero(rows >= self.size)):
            rows[beyond] = _scrambled(rows[beyond], tables)
        return rows


def _scrambled(numbers: Array, tables: Array) -> Array:
    base = tables.shape[1]
    high, low = numbers // base, numbers % base
    for table in tables:
        high, low = low, (high + table.take(low)) % base
    return high * base + low


def _ranks(strings: NDArray[Any]) -> NDArray[np.int64]:
    return np.unique(strings, return_inverse=True)[1]
