"""The calls that write a plan's partitions, and that compute only what the store does not have."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from distrag.arrays import Chunk, LossyCodec
from distrag.graph.plans.base import Plan
from distrag.graph.plans.blockwise import InPartition, on_device, place_of
from distrag.graph.plans.encode import codes_selection
from distrag.graph.plans.read_store import origins_in
from distrag.graph.plans.selection import EVERYTHING, Selection
from distrag.graph.plans.table import columns_by_name
from distrag.graph.runtime.calls import Call
from distrag.store import CorruptStoreError, Depth, Part, Write
from distrag.store.folders.base import random_id
from distrag.store.manifest import REPLACE
from distrag.store.partition import Codes
from distrag.store.stored_array import StoredArray
from distrag.store.versions import read_latest
from distrag.store.writing.write import array_paths


def write_calls(plan: Plan, write: Write, indices: Sequence[int]) -> list[Call]:
    """Return, for each of these partitions, a call that writes it and returns its `Part`."""
    columns, available = columns_by_name(plan), _files_to_share(plan, write)
    encodings = {name: codes_selection(c, write.codecs.get(name)) for name, c in columns.items()}
    are_encoded = frozenset(name for name, selection in encodings.items() if selection)
    attempt = random_id()  # new task keys, since Dask may still hold an earlier attempt's errors

    def call(index: int) -> Call:
        kept, kept_attrs = _unchanged(plan, index, write, available) if available else ({}, {})
        new = [name for name in columns if name not in kept]
        attrs = tuple(name for name in plan.attr_names if name not in kept_attrs)
        chunks: list[Call] = []
        for name in new:  # The first brings the attributes.
            selection = (encodings[name] or EVERYTHING).with_attrs(() if chunks else attrs)
            chunk = columns[name].call(index, selection)
            is_to_encode = isinstance(write.codecs.get(name), LossyCodec) and not encodings[name]
            chunks.append(on_device(chunk) if is_to_encode else chunk)
        if attrs and not new:
            chunks.append(plan.call(index, Selection(depth=Depth.ATTRS, row_attrs=attrs)))
        add = _Add(write, index, new, are_encoded, kept, kept_attrs)
        key = f"{plan.name}-write", attempt, index
        return Call(key, InPartition(add), (place_of(plan, index), *chunks))

    return list(map(call, indices))


@dataclass(frozen=True, slots=True)
class _Add:
    """Writes a partition, given a chunk for each `new` column, or else one for new attributes."""

    write: Write
    index: int
    new: Sequence[str]
    are_encoded: frozenset[str]
    kept: Mapping[str, Part]
    kept_attrs: Mapping[str, StoredArray]

    def __call__(self, *chunks: Chunk) -> Part | None:
        attrs, columns = chunks[0].row_attrs if chunks else {}, dict[str, Codes | Part](self.kept)
        for name, chunk in zip(self.new, chunks, strict=False):
            if name in self.are_encoded:
                columns[name] = Codes(chunk, self.write.codecs[name])
            else:  # An error in encoding names a row by its attributes.
                columns[name] = self.write.encoded(self.index, name, chunk._labelled(attrs))
        return self.write.add_columns(self.index, columns, {**self.kept_attrs, **attrs})


def _files_to_share(plan: Plan, write: Write) -> set[str]:
    """Return the paths of the latest version's arrays, if the write replaces it by its own rows."""
    if write.record.mode == REPLACE and origins_in(write.folder, plan):
        with contextlib.suppress(CorruptStoreError):  # a damaged version may be replaced
            return array_paths(write.folder, read_latest(write.folder, write.record.base_version))
    return set()


def _unchanged(
    plan: Plan, index: int, write: Write, available: set[str]
) -> tuple[dict[str, Part], dict[str, StoredArray]]:
    """Return the columns and attributes of a partition that the store has, just as they are."""
    columns = {name: column._stored_values(index) for name, column in columns_by_name(plan).items()}
    attrs = {name: plan._stored_attr(index, name) for name in plan.attr_names}
    return {
        name: part
        for name, part in columns.items()
        if part
        and part.values.path in available
        and write.codecs.get(name, part.codec) == part.codec
    }, {name: array for name, array in attrs.items() if array and array.path in available}
