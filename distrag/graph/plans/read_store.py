"""The plan that reads a store."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, LossyCodec, empty_chunk
from distrag.arrays.core import error_labels
from distrag.arrays.steps.checks import require_fit
from distrag.device import memory_bytes, resolve_device
from distrag.graph.plans import lost_updates
from distrag.graph.plans.base import Empty, Plan, Sizes
from distrag.graph.plans.encode import Encoded
from distrag.graph.plans.provenance import Origin
from distrag.graph.plans.selection import SHAPE_ONLY, RowIndices, Selection, numbers_of
from distrag.graph.runtime import config
from distrag.graph.runtime.calls import Call, identity
from distrag.store import (
    Depth,
    Folder,
    Manifest,
    Part,
    address_of,
    col_attrs_in,
    open_version,
    read_partition,
    read_row_splits,
)
from distrag.store.versions import reading_version


class Stored(Encoded):
    """One version of a store. A selection reads only the Zarr chunks that it touches."""

    def __init__(self, folder: Folder, manifest: Manifest, *, is_pinned: bool = False) -> None:
        nothing = empty_chunk(manifest.schema).ragged_shape.sizes
        sizes = Sizes.exactly([part.sizes for part in manifest.parts] or [nothing])
        version = (str(folder), manifest.version, manifest.write)
        schema = replace(
            manifest.schema, col_attrs=col_attrs_in(folder, manifest.col_attrs, manifest.version)
        )
        origin = Origin(address_of(folder), manifest.version, is_pinned)
        codecs = [p.codec if isinstance(p.codec, LossyCodec) else None for p in manifest.parts]
        super().__init__("read", version, schema, sizes, codecs=codecs or [None], origins=[origin])
        self._folder, self.version, self._parts = folder, manifest.version, manifest.parts
        self._origin, self._write_id = origin, manifest.write

    @classmethod
    def open(cls, folder: Folder, version: int | None) -> Stored:
        """Read a version's manifest; by default, the latest's."""
        if version is None:
            lost_updates.note_opened(folder)
        return cls(folder, open_version(folder, version), is_pinned=version is not None)

    def _row_items(self, index: int) -> NDArray[Any]:
        if not self._parts or not self.schema.ragged_axes:
            return super()._row_items(index)
        rows = _read(self._part_ref(index), SHAPE_ONLY)
        return np.diff(np.asarray(rows._value_splits()))

    def _make_call(self, index: int, selection: Selection) -> Call:
        if not self._parts:
            return Empty(self.schema).call(0, selection)
        decode, codec = identity, self.codecs[index]
        if codec and selection.depth is Depth.VALUES:
            decode = functools.partial(codec._decode, frame_shape=self.schema.dense_shape)
        return self._new_call(index, selection, _read, self._part_ref(index), selection, decode)

    def codes(self, index: int, selection: Selection) -> Call:
        """Return the call that reads a selection of a partition as it is stored."""
        key = (self.name, self.token, index, "codes", *selection.position)
        return Call(key, _read, (self._part_ref(index), selection))

    def read_row(self, row: int) -> Chunk:
        """Read one row in this process, on the CPU, without a Dask job."""
        index = int(np.searchsorted(self.divisions, row, side="right")) - 1
        start = row - int(self.divisions[index])
        call = self.call(index, Selection(rows=range(start, start + 1)))
        with config.task_device("cpu"):
            return call.function(*call.arguments)  # type: ignore[no-any-return]

    def _part_ref(self, index: int) -> _PartRef:
        lost_updates.note_read(self._origin, self._write_id)
        part, first_row = self._parts[index], int(self.divisions[index])
        return _PartRef(self._folder, self.version, part, first_row, self.schema.item_bytes)


def origins_in(folder: Folder, plan: Plan) -> list[Origin]:
    """Return the versions of one store that a plan is made from."""
    address = address_of(folder)
    return [origin for origin in plan.provenance.origins if origin.store == address]


class _PartRef(NamedTuple):
    """What a task needs to read a part, and to name its version and rows in errors."""

    folder: Folder
    version: int
    part: Part
    first_row: int
    item_bytes: int


def _read(
    ref: _PartRef, selection: Selection, decode: Callable[[Chunk], Chunk] = identity
) -> Chunk:
    """Read a selection of a part. Values go straight to the device, if they fit there."""
    folder, version, part, first_row, item_bytes = ref
    rows = range(part.sizes[0]) if selection.rows is None else selection.rows or range(0)
    names = part.row_attrs if selection.row_attrs is None else selection.row_attrs
    device = resolve_device(config.device()) if selection.depth is Depth.VALUES else "cpu"
    wanted: Any = numbers_of(rows) if isinstance(rows, RowIndices) or rows.step != 1 else rows
    with reading_version(folder, version):
        if selection.share is not None and isinstance(wanted, range):
            share = selection.share.of(read_row_splits(folder, part, wanted))
            wanted, selection = wanted[share.start : share.stop], selection._replace(share=None)
        depth = selection.unshared.depth
        if depth is Depth.VALUES and part.sizes[-1] * item_bytes > memory_bytes(device):
            splits = read_partition(folder, part, wanted, Depth.SHAPE, ())
            with error_labels.in_partition(0, first_row + np.asarray(wanted)):
                require_fit(splits, item_bytes, device)
        chunk = decode(read_partition(folder, part, wanted, depth, names, device))
    return chunk if selection.share is None else selection._replace(rows=None).of(chunk)
