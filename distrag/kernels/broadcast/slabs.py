"""Apply any ufunc a *slab*, or run of consecutive items, at a time.

An operand that has one entry per row must be repeated for each item of that row. Doing so for one
slab at a time bounds the temporary memory.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from distrag.device import Array, is_array, namespace
from distrag.kernels.gather import Runs

_WIDEST_ELEMENT = 16


@dataclass(frozen=True)
class PerRow:
    """An operand with one entry of `values` per row, which applies to all items of that row."""

    values: Array
    splits: Array

    def repeated(self, start: int, stop: int) -> Array:
        """Return, for each item from `start` up to `stop`, the entry of that item's row."""
        xp = namespace(self.splits)
        first, last = xp.searchsorted(self.splits, xp.asarray([start, stop - 1]), "right").tolist()
        splits = xp.clip(self.splits[first - 1 : last + 1], start, stop) - start
        return Runs(xp.arange(first - 1, last), splits, stop - start, step=0).gather(self.values)


def slabs(
    operands: Sequence[Any], outs: tuple[Array, ...], slab_bytes: int
) -> list[Callable[[np.ufunc], None]]:
    """Return a job for each slab. Given a ufunc, a job writes its slab of `outs`."""
    items = len(outs[0])
    step = max(slab_bytes * items // (outs[0].size * _WIDEST_ELEMENT), 1)

    def run(start: int, ufunc: np.ufunc) -> None:
        stop = min(start + step, items)

        def part(operand: Any) -> Any:
            if isinstance(operand, PerRow):
                return operand.repeated(start, stop)
            return operand[start:stop] if is_array(operand) and len(operand) > 1 else operand

        parts = tuple(out[start:stop] for out in outs)
        if namespace(parts[0]) is np or len(parts) == 1:
            ufunc(*map(part, operands), out=parts)
        else:  # CuPy takes one `out` at most
            for target, result in zip(parts, ufunc(*map(part, operands)), strict=True):
                target[...] = result

    return [functools.partial(run, start) for start in range(0, items, step)]
