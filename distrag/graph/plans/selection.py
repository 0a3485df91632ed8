"""The part of a partition that a task needs. Plans pass it toward the store, to read less."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, Schema, assemble
from distrag.device import namespace, to_host
from distrag.graph.runtime.tokens import token_of
from distrag.store import Depth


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
class RowIndices:
    """Rows by number. They all rise or all fall."""

    numbers: NDArray[np.int64] = field(compare=False, repr=False)
    token: str

    @classmethod
    def of(cls, numbers: NDArray[np.int64]) -> RowIndices:
        """Wrap row numbers, so that they can be part of a key."""
        return cls(numbers, token_of(np.ascontiguousarray(numbers)))

    def __len__(self) -> int:
        return len(self.numbers)


Rows: TypeAlias = range | RowIndices


def numbers_of(rows: Rows) -> NDArray[np.int64]:
    """Return rows as an array."""
    return (
        rows.numbers
        if isinstance(rows, RowIndices)
        else np.arange(rows.start, rows.stop, rows.step)
    )


class Selection(NamedTuple):
    """Some rows, then a share of those, and the fields to load. The default is everything."""

    rows: Rows | None = None
    share: Share | None = None
    depth: Depth = Depth.VALUES
    row_attrs: tuple[str, ...] | None = None
    as_codes: bool = False
    """Whether each matrix comes as Kaldi's bytes: those that it has, if it is compressed."""

    @property
    def position(self) -> tuple[Any, ...]:
        """What this selection adds to a task's key."""
        # The cache would keep picked rows alive.
        return _position(self) if self.rows is None else (repr(tuple(self)),)

    @property
    def unshared(self) -> Selection:
        """What it takes to find the share afterwards."""
        if self.share is None:
            return self
        return self._replace(share=None, depth=max(self.depth, Depth.SHAPE))

    @property
    def fields(self) -> Selection:
        """What it takes, of all rows, to make this selection afterwards."""
        return self.unshared._replace(rows=None)

    def to_depth(self, depth: Depth) -> Selection:
        """Return the same selection, read to another depth."""
        return self if depth is self.depth else _changed(self, depth, self.row_attrs)

    def with_attrs(self, names: tuple[str, ...] | None) -> Selection:
        """Return the same selection with other attributes; None stands for all."""
        return self if names == self.row_attrs else _changed(self, self.depth, names)

    def attrs_in(self, schema: Schema) -> tuple[str, ...]:
        """Return the names of the attributes to load."""
        return tuple(dict(schema.row_attrs)) if self.row_attrs is None else self.row_attrs

    def of(self, chunk: Chunk) -> Chunk:
        """Select from a chunk in memory."""
        chunk = self.fields._fields_of(chunk)
        if isinstance(self.rows, RowIndices):
            chunk = chunk._take_rows(self.rows.numbers)
        elif self.rows is not None:
            chunk = chunk._rows(self.rows)
        if self.share is not None:
            chunk = chunk._rows(self.share.of(to_host(chunk.ragged_shape.row_splits(1))))
        return self._fields_of(chunk)

    def _fields_of(self, chunk: Chunk) -> Chunk:
        names = chunk.row_attrs if self.row_attrs is None else self.row_attrs
        attrs = {name: chunk.row_attrs[name] for name in names}
        if self.depth is Depth.VALUES:
            return chunk._labelled(attrs)
        if self.depth is Depth.ATTRS:
            return assemble(np.empty((len(chunk), 0), bool), (), attrs)
        values = namespace(chunk.values).empty((len(chunk.values), 0), bool)
        return assemble(values, chunk.ragged_shape.layers, attrs)


def _changed(selection: Selection, depth: Depth, names: tuple[str, ...] | None) -> Selection:
    if selection.rows is None and selection.share is None:
        return _of_all_rows(depth, names, selection.as_codes)
    return selection._replace(depth=depth, row_attrs=names)


@functools.lru_cache(maxsize=64)
def _of_all_rows(depth: Depth, names: tuple[str, ...] | None, as_codes: bool) -> Selection:
    """Return one object for all partitions, since a job makes several selections of each."""
    return Selection(None, None, depth, names, as_codes)


@functools.lru_cache(maxsize=64)
def _position(selection: Selection) -> tuple[str, ...]:
    return () if selection == EVERYTHING else (repr(tuple(selection)),)


EVERYTHING = Selection()
AS_CODES = Selection(as_codes=True)
VALUES_ONLY = Selection(row_attrs=())
SHAPE_ONLY = Selection(depth=Depth.SHAPE, row_attrs=())
