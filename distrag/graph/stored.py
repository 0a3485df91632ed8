"""Plans that read a store, and calls that write one."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, empty_chunk
from distrag.graph.calls import Call
from distrag.graph.plan import Plan, Sizes
from distrag.graph.selection import SHAPE_ONLY, Picks, Selection, numbers_of
from distrag.store import Folder, Manifest, Part, Write, read_partition, read_row_splits


class Stored(Plan):
    """One version of a store. A selection reads only the chunks that it touches."""

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        nothing = empty_chunk(manifest.schema).ragged_shape.sizes
        sizes = Sizes.exactly([part.sizes for part in manifest.parts] or [nothing])
        identity = (str(folder), manifest.version, manifest.write)
        super().__init__("read", identity, manifest.schema, sizes)
        self._folder, self._parts = folder, manifest.parts

    def _row_items(self, index: int) -> NDArray[Any]:
        if not self._parts or not self.schema.ragged_axes:
            return super()._row_items(index)
        rows = _read(self._folder, self._parts[index], SHAPE_ONLY)
        return np.diff(np.asarray(rows._value_splits()))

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
    if isinstance(rows, Picks) or rows.step != 1:
        chunk = read_partition(folder, part, numbers_of(rows), selection.unshared.depth, names)
        return replace(selection, rows=None).of(chunk)
    if selection.share is not None:
        share = selection.share.of(read_row_splits(folder, part, 1, rows.start, rows.stop))
        rows = rows[share.start : share.stop]
    return read_partition(folder, part, rows, selection.depth, names)
