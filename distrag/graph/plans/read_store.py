"""The plan that reads a store."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import pickle
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, LossyCodec, Schema
from distrag.arrays.core import error_labels
from distrag.arrays.core.schema import TEXT
from distrag.arrays.steps.checks import require_fit
from distrag.device import memory_bytes, resolve_device, without_collecting
from distrag.graph.plans import lost_updates
from distrag.graph.plans.base import Plan, Sizes
from distrag.graph.plans.encode import Encoded
from distrag.graph.plans.provenance import Origin
from distrag.graph.plans.recipes import Empty
from distrag.graph.plans.selection import SHAPE_ONLY, RowIndices, Selection, numbers_of
from distrag.graph.plans.table import Zip
from distrag.graph.runtime import config
from distrag.graph.runtime.calls import Call, Entry, identity
from distrag.store import (
    Depth,
    ExpiredVersionError,
    Folder,
    Manifest,
    Part,
    address_of,
    open_version,
    parts_of,
    read_partition,
    read_row_splits,
    with_col_attrs,
)
from distrag.store.stored_array import StoredArray
from distrag.store.versions import reading_version


@without_collecting()  # Its passes over a long list of parts would outlast parsing it.
def open_store(folder: Folder, version: int | None) -> Plan:
    """Plan the reading of a version of a store; by default, the latest."""
    if version is not None:
        return stored_plan(folder, open_version(folder, version), is_pinned=True)
    lost_updates.note_opened(folder)
    while True:
        manifest = open_version(folder)
        # If a vacuum expires it before its pages are read, there is a later version.
        with contextlib.suppress(ExpiredVersionError):
            return stored_plan(folder, manifest)


def stored_plan(folder: Folder, manifest: Manifest, *, is_pinned: bool = False) -> Plan:
    """Plan the reading of the version with this manifest. A table gets a plan for each column."""
    parts, origin = (
        parts_of(folder, manifest),
        Origin(address_of(folder), manifest.version, is_pinned),
    )
    schema = with_col_attrs(folder, manifest.schema, manifest.col_attrs, manifest.version)
    stored = functools.partial(Stored, folder, origin, manifest.write)
    if not schema.fields:
        return stored(None, schema, parts)
    fields = {name: stored(name, s, [p.fields[name] for p in parts]) for name, s in schema.fields}
    attrs = Schema(schema.dtype, 0, schema.dense_shape, schema.row_attrs)
    return Zip(stored(None, attrs, [replace(part, fields={}) for part in parts]), fields)


class Stored(Encoded):
    """A store's array, a column of its table, or that table's attributes.

    A selection reads only the Zarr chunks that it touches.
    """

    _treats_partitions_alike = True

    def __init__(
        self,
        folder: Folder,
        origin: Origin,
        write_id: str,
        column: str | None,
        schema: Schema,
        parts: Sequence[Part],
    ) -> None:
        sizes = Sizes.exactly([part.sizes for part in parts] or [[0] * (schema.ragged_axes + 1)])
        version = str(folder), origin.version, write_id, column
        codecs = [part.codec if isinstance(part.codec, LossyCodec) else None for part in parts]
        super().__init__("read", version, schema, sizes, codecs=codecs or [None], origins=[origin])
        self._origin, self._write_id = origin, write_id
        # As bytes, parts cost the garbage collector nothing, and are ready to be sent in any job.
        self._parts = list(map(pickle.dumps, parts))
        self._new_ref = functools.partial(_PartRef, folder, origin.version, schema.item_bytes)
        self._first_rows = self.divisions.tolist()
        self.is_like_previous[1:] = list(itertools.starmap(operator.eq, itertools.pairwise(codecs)))
        rows = max(sizes.total_rows or 0, 1)
        self.text_bytes = {
            name: sum(part.row_attrs[name].text_bytes for part in parts) / rows
            for name, kind in schema.row_attrs
            if kind == TEXT
        }

    def _stored_values(self, index: int) -> Part | None:
        return self._part_ref(index).value().part if self._parts else None

    def _stored_attr(self, index: int, name: str) -> StoredArray | None:
        return pickle.loads(self._parts[index]).row_attrs[name] if self._parts else None

    def _row_items(self, index: int) -> Call:
        if not self._parts or not self.schema.ragged_axes:
            return super()._row_items(index)
        return self._row_items_call(index, _values_in_rows, self.call(index, SHAPE_ONLY))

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

    def _part_ref(self, index: int) -> Entry:
        lost_updates.note_read(self._origin, self._write_id)
        return Entry(self._new_ref, (self._parts, self._first_rows), index)


def origins_in(folder: Folder, plan: Plan) -> list[Origin]:
    """Return the versions of one store that a plan is made from."""
    address = address_of(folder)
    return [origin for origin in plan.provenance.origins if origin.store == address]


def is_read(call: Call) -> bool:
    """Tell whether a call reads from a store."""
    return call.function is _read


class _PartRef(NamedTuple):
    """What a task needs to read a part, and to name its version and rows in errors."""

    folder: Folder
    version: int
    item_bytes: int
    pickled_part: bytes
    first_row: int

    @property
    def part(self) -> Part:
        return pickle.loads(self.pickled_part)  # type: ignore[no-any-return]


def _values_in_rows(chunk: Chunk) -> NDArray[Any]:
    return np.diff(np.asarray(chunk._value_splits()))


def _read(
    ref: _PartRef, selection: Selection, decode: Callable[[Chunk], Chunk] = identity
) -> Chunk:
    """Read a selection of a part. Values go straight to the device, if they fit there."""
    (folder, version, item_bytes, _, first_row), part = ref, ref.part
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
