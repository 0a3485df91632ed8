"""Plans that read a store, and calls that write one."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, empty_chunk
from distrag.graph.calls import Call
from distrag.graph.plan import Plan, Sizes
from distrag.graph.selection import SHAPE_ONLY, Selection
from distrag.store import Folder, Manifest, Part, Write, read_partition, read_row_splits


class Stored(Plan):
    """One version of a store. A selection reads only the chunks that it touches."""

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        sizes = Sizes.exactly([part.sizes for part in manifest.parts] or [(0,)])
        identity = (str(folder), manifest.version, manifest.write)
        super().__init__("read", identity, manifest.schema, sizes)
        self._folder, self._parts = folder, manifest.parts

    def row_items(self, index: int) -> NDArray[Any]:
        """Return how long each row's values are."""
        if not self._parts or not self.schema.ragged_axes:
            return super().row_items(index)
        shape = _read(self._folder, self._parts[index], SHAPE_ONLY).ragged_shape
        return np.asarray(np.diff(shape._value_splits()))

    def _make_call(self, index: int, selection: Selection) -> Call:
        if not self._parts:
            return self._step(index, selection, selection.of, empty_chunk(self.schema))
        return self._step(index, selection, _read, self._folder, self._parts[index], selection)


def write_calls(plan: Plan, write: Write) -> list[Call]:
    """Return a call for each partition that writes it and returns its manifest entry."""
    return [
        Call((f"{plan.name}-write", write.id, index), write.add, (index, plan.call(index)))
        for index in range(plan.npartitions)
    ]


def _read(folder: Folder, part: Part, selection: Selection) -> Chunk:
    rows = range(part.sizes[0]) if selection.rows is None else selection.rows or range(0)
    names = part.row_attrs if selection.row_attrs is None else selection.row_attrs
    read = functools.partial(read_partition, folder, part, values=selection.values, row_attrs=names)
    if rows and rows.step != 1:
        first, last = sorted((rows[0], rows[-1]))
        local = range(rows.start - first, rows.stop - first, rows.step)
        return replace(selection, rows=local).of(read(first, last + 1))
    if selection.share is not None:
        share = selection.share.of(read_row_splits(folder, part, 1, rows.start, rows.stop))
        rows = rows[share.start : share.stop]
    return read(rows.start, rows.stop)
