"""The part of a partition that a task needs. Plans pass it toward the store, to read less."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, assemble
from distrag.device import namespace, to_host


@dataclass(frozen=True)
class Share:
    """One of `count` runs of rows with about equal numbers of values.

    The task finds the cuts itself, so building a graph needs no row's length.
    """

    index: int
    count: int

    def of(self, row_splits: NDArray[np.int64]) -> range:
        """Return the share's rows."""
        # A row weighs one more than its length, so that empty rows spread out too.
        weights = row_splits - row_splits[0] + np.arange(len(row_splits))
        bounds = [int(weights[-1]) * cut // self.count for cut in (self.index, self.index + 1)]
        return range(*np.searchsorted(weights, bounds).tolist())


@dataclass(frozen=True)
class Selection:
    """Some rows, then a share of those, and the fields to load. The default is everything."""

    rows: range | None = None
    share: Share | None = None
    values: bool = True
    """If false, the values come with zero channels, which keeps their count and costs nothing."""
    row_attrs: tuple[str, ...] | None = None

    @property
    def position(self) -> tuple[Any, ...]:
        """What this selection adds to a task's key."""
        return () if self == EVERYTHING else (repr(self),)

    @property
    def fields(self) -> Selection:
        """The same fields of all rows."""
        return replace(self, rows=None, share=None)

    def of(self, chunk: Chunk) -> Chunk:
        """Select from a chunk in memory."""
        if self.rows is not None:
            chunk = chunk._rows(self.rows)
        if self.share is not None:
            chunk = chunk._rows(self.share.of(to_host(chunk.ragged_shape.row_splits(1))))
        values = chunk.values
        if not self.values:
            values = namespace(values).empty((len(values), 0), bool)
        names = chunk.row_attrs if self.row_attrs is None else self.row_attrs
        return assemble(values, chunk.ragged_shape.layers, {n: chunk.row_attrs[n] for n in names})


EVERYTHING = Selection()
SHAPE_ONLY = Selection(values=False, row_attrs=())
