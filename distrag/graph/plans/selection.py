"""Selections: the rows and fields of a partition that a task needs.

Plans push a selection down toward the store, as a query engine pushes down filters and projections,
so that a job reads only what it uses.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, Schema, assemble, attrs_only
from distrag.device import namespace, to_host
from distrag.graph.runtime.calls import Call
from distrag.graph.runtime.tokens import token_of
from distrag.store import Depth


@dataclass(frozen=True)
class Share:
    """Piece number `index` of a partition that is cut into `count` pieces of about equal size.

    The task finds the cuts from the row splits, so building the graph needs no row's length.
    """

    index: int
    count: int

    def of(self, row_splits: NDArray[np.int64]) -> range:
        """Return the rows of this piece."""
        # A row weighs one more than its length, so that empty rows spread out too.
        weights = row_splits - row_splits[0] + np.arange(len(row_splits))
        bounds = [int(weights[-1]) * cut // self.count for cut in (self.index, self.index + 1)]
        return range(*np.searchsorted(weights, bounds).tolist())


@dataclass(frozen=True)
class RowIndices:
    """Row numbers in ascending or descending order. They compare and hash by their token."""

    numbers: NDArray[np.int64] = field(compare=False, repr=False)
    token: str

    @classmethod
    def of(cls, numbers: NDArray[np.int64]) -> RowIndices:
        """Wrap an array of row numbers."""
        return cls(numbers, token_of(np.ascontiguousarray(numbers)))

    def __len__(self) -> int:
        return len(self.numbers)


Rows: TypeAlias = range | RowIndices


def numbers_of(rows: Rows) -> NDArray[np.int64]:
    """Return row numbers as an array."""
    return (
        rows.numbers
        if isinstance(rows, RowIndices)
        else np.arange(rows.start, rows.stop, rows.step)
    )


class Encoding(Hashable, Protocol):
    """A form other than plain values in which rows may be asked for. See `encode.py`."""

    def call(self, plan: Any, index: int, selection: Selection) -> Call | None:
        """Return a call for the encoded rows, or None if the plan should pass the request on."""


class Selection(NamedTuple):
    """Which rows and fields of a partition to compute. The default is everything."""

    rows: Rows | None = None
    """Row numbers within the partition, or None for all rows."""
    share: Share | None = None
    """A piece of those rows, or None for all of them."""
    depth: Depth = Depth.VALUES
    """Whether attributes alone are needed, or row splits too, or values too."""
    row_attrs: tuple[str, ...] | None = None
    """The names of the attributes, or None for all."""
    encoding: Encoding | None = None

    @property
    def position(self) -> tuple[Any, ...]:
        """The items that this selection adds to a call's key."""
        # Selections of rows are not cached, since the cache would keep their arrays alive.
        return _position(self) if self.rows is None else (repr(tuple(self)),)

    @property
    def has_row_splits(self) -> bool:
        """Whether the result has the partition's own row splits. Codes have other ones."""
        return self.depth is not Depth.ATTRS and self.encoding is None

    @property
    def unshared(self) -> Selection:
        """The selection without its share, but with the row splits from which to cut the share."""
        if self.share is None:
            return self
        return self._replace(share=None, depth=max(self.depth, Depth.SHAPE))

    @property
    def all_rows(self) -> Selection:
        """The selection of all rows from which this one can be made."""
        return self.unshared._replace(rows=None)

    def to_depth(self, depth: Depth) -> Selection:
        """Return the same selection with another depth."""
        return self if depth is self.depth else _changed(self, depth, self.row_attrs)

    def with_attrs(self, names: tuple[str, ...] | None) -> Selection:
        """Return the same selection with other attributes; None stands for all."""
        return self if names == self.row_attrs else _changed(self, self.depth, names)

    def attrs_in(self, schema: Schema) -> tuple[str, ...]:
        """Return the names of the attributes to load."""
        return tuple(dict(schema.row_attrs)) if self.row_attrs is None else self.row_attrs

    def of(self, chunk: Chunk) -> Chunk:
        """Apply the selection to a chunk in memory."""
        chunk = self.all_rows._fields_of(chunk)
        if isinstance(self.rows, RowIndices):
            chunk = chunk._take_rows(self.rows.numbers)
        elif self.rows is not None:
            chunk = chunk._rows(self.rows)
        if self.share is not None:
            chunk = chunk._rows(self.share.of(to_host(chunk.ragged_shape.row_splits(1))))
        return self._fields_of(chunk)

    def _fields_of(self, chunk: Chunk) -> Chunk:
        """Drop unwanted attributes, and replace unwanted values by an array with no channels."""
        names = chunk.row_attrs if self.row_attrs is None else self.row_attrs
        attrs = {name: chunk.row_attrs[name] for name in names}
        if self.depth is Depth.VALUES:
            return chunk._labelled(attrs)
        if self.depth is Depth.ATTRS:
            return attrs_only(attrs, len(chunk))
        values = namespace(chunk.values).empty((len(chunk.values), 0), bool)
        return assemble(values, chunk.ragged_shape.layers, attrs)


def _changed(selection: Selection, depth: Depth, names: tuple[str, ...] | None) -> Selection:
    if selection.rows is None and selection.share is None:
        return _of_all_rows(depth, names, selection.encoding)
    return selection._replace(depth=depth, row_attrs=names)


@functools.lru_cache(maxsize=64)
def _of_all_rows(
    depth: Depth, names: tuple[str, ...] | None, encoding: Encoding | None
) -> Selection:
    """Return a cached selection, since a job makes the same few for every partition."""
    return Selection(None, None, depth, names, encoding)


@functools.lru_cache(maxsize=64)
def _position(selection: Selection) -> tuple[str, ...]:
    return () if selection == EVERYTHING else (repr(tuple(selection)),)


EVERYTHING = Selection()
VALUES_ONLY = Selection(row_attrs=())
SHAPE_ONLY = Selection(depth=Depth.SHAPE, row_attrs=())
