"""Plans that read a store, and calls that write one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import distributed
import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, KaldiCodec, LossyCodec, empty_chunk
from distrag.device import resolve_device
from distrag.graph import settings
from distrag.graph.calls import Call, identity
from distrag.graph.derived import InPartition, on_device
from distrag.graph.plan import Plan, Sizes, kaldi_codes
from distrag.graph.selection import AS_CODES, EVERYTHING, SHAPE_ONLY, Picks, Selection, numbers_of
from distrag.store import (
    ClampingWarning,
    Codec,
    Depth,
    Folder,
    Manifest,
    Part,
    Write,
    col_attrs_in,
    read_partition,
    read_row_splits,
)


class Stored(Plan):
    """One version of a store. A selection reads only the chunks that it touches."""

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        nothing = empty_chunk(manifest.schema).ragged_shape.sizes
        sizes = Sizes.exactly([part.sizes for part in manifest.parts] or [nothing])
        version = (str(folder), manifest.version, manifest.write)
        schema = replace(manifest.schema, col_attrs=col_attrs_in(folder, manifest.col_attrs))
        super().__init__("read", version, schema, sizes)
        self._folder, self._parts = folder, manifest.parts
        self.lossy_codecs = [
            p.codec if isinstance(p.codec, LossyCodec) else None for p in self._parts
        ]
        self.has_codes = any(isinstance(codec, KaldiCodec) for codec in self.lossy_codecs)

    def _row_items(self, index: int) -> NDArray[Any]:
        if not self._parts or not self.schema.ragged_axes:
            return super()._row_items(index)
        rows = _read(self._folder, self._parts[index], SHAPE_ONLY)
        return np.diff(np.asarray(rows._value_splits()))

    def _make_call(self, index: int, selection: Selection) -> Call:
        if not self._parts:
            return self._step(index, selection, selection.of, empty_chunk(self.schema.for_tasks))
        part, codec = self._parts[index], self.lossy_codecs[index]
        read = functools.partial(self._step, index, selection, _read, self._folder, part, selection)
        if selection.depth is not Depth.VALUES or (selection.as_codes and part.code_splits):
            return read()
        if selection.as_codes:
            return self.call(index, replace(selection, as_codes=False)).then("codes", kaldi_codes)
        return read(
            functools.partial(codec._decode, frame_shape=self.schema.dense_shape)
            if codec
            else identity
        )

    def undecoded(self, index: int) -> Call:
        """Return the call that reads a whole partition as it is stored."""
        arguments = self._folder, self._parts[index], EVERYTHING
        return Call((self.name, self.token, index, "undecoded"), _read, arguments)


def write_calls(plan: Plan, write: Write) -> list[Call]:
    """Return a call for each partition that writes it and returns its manifest entry."""
    add: Callable[..., Part | None] = write.add
    selection = EVERYTHING
    wrap = on_device if isinstance(write.codec, LossyCodec) else identity
    if keeps_codes(plan, write.codec):
        add, selection, wrap = write.add_codes, AS_CODES, identity
    return [
        Call(
            (f"{plan.name}-write", write.id, index),
            InPartition.of(plan, index, add),
            (index, wrap(plan.call(index, selection))),
        )
        for index in range(plan.npartitions)
    ]


def keeps_codes(plan: Plan, codec: Codec) -> bool:
    """Tell whether matrices that are compressed already can be written with no second loss."""
    return plan.has_codes and codec == KaldiCodec()


def warn_of_clamping(count: int, codec: Codec, where: object) -> None:
    """Warn, from a worker too, if any values were clamped."""
    if count:
        distributed.warn(
            f"{count:,} value(s) in {where} lay outside the range of {codec}, and were clamped.",
            ClampingWarning,
            stacklevel=4,
        )


def _read(
    folder: Folder, part: Part, selection: Selection, decode: Callable[[Chunk], Chunk] = identity
) -> Chunk:
    rows = range(part.sizes[0]) if selection.rows is None else selection.rows or range(0)
    names = part.row_attrs if selection.row_attrs is None else selection.row_attrs
    device = resolve_device(settings.device()) if selection.depth is Depth.VALUES else "cpu"
    if isinstance(rows, Picks) or rows.step != 1:
        depth = selection.unshared.depth
        chunk = decode(read_partition(folder, part, numbers_of(rows), depth, names, device))
        return replace(selection, rows=None).of(chunk)
    if selection.share is not None:
        share = selection.share.of(read_row_splits(folder, part, rows))
        rows = rows[share.start : share.stop]
    return decode(read_partition(folder, part, rows, selection.depth, names, device))
