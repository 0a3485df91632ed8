"""Unpack a compressed file once for all the partitions that read it.

Such a file can only be read from its start. If each partition did that, the work would grow with
the square of the file's size. So one task unpacks the file, and sends each partition its *excerpts*
through an exchange: the bytes of its records or lines, which the partition still parses itself.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np

from distrag.arrays import Chunk, assemble
from distrag.formats.compression import is_compressed
from distrag.formats.files import File
from distrag.graph.runtime import config
from distrag.graph.runtime.calls import Call
from distrag.graph.runtime.piece_files import Pieces
from distrag.graph.runtime.tokens import token_of
from distrag.graph.shuffle.exchange import Exchange
from distrag.kernels.gather import lengths_to_splits

Excerpts: TypeAlias = Mapping[tuple[Path, int], memoryview]
"""Unpacked bytes, by their file and the offset at which they start."""

_Copy: TypeAlias = Callable[[Sequence[Any]], Iterator[bytes]]

_MAX_DIRECT_READERS = 2  # A file that lies across one cut is not worth a scratch folder.
_HEAD_ROWS = 5  # Partitions that `head` needs read for themselves, and so stop early.
_BATCHES_PER_PARTITION = 4


class Place(Protocol):
    """Where something starts in the unpacked content of a file."""

    @property
    def file(self) -> File:
        """The file."""

    @property
    def offset(self) -> int:
        """The offset of the first byte."""


def excerpts_for(
    name: str, identity: object, groups: Sequence[Sequence[Place]], cuts: Any, copy: _Copy
) -> list[Call | None]:
    """Return a call that gives each partition its `Excerpts`, or None for one that gets none.

    `groups` are the places that each partition reads, and `cuts` the number of records before it. A
    partition must read for itself whatever it is not sent. ``copy(places)`` yields the bytes at
    some places of one file, in ascending order, which may repeat.
    """
    needs = collections.defaultdict[File, dict[tuple[int, int], Place]](dict)
    packed = set(filter(is_compressed, {place.file.path for group in groups for place in group}))
    for index, group in enumerate(groups):
        for place in group if packed else ():
            if place.file.path in packed:
                needs[place.file][place.offset, index] = place
    shared = {
        file: sent
        for file, places in needs.items()
        if len({index for _, index in places}) > _MAX_DIRECT_READERS
        and (sent := sorted(key for key in places if cuts[key[1]] >= _HEAD_ROWS))
    }
    if not shared:
        return [None] * len(groups)

    token, max_bytes = token_of(identity), config.partition_bytes()
    is_small = sum(sent[-1][0] for sent in shared.values()) <= max_bytes
    received = collections.defaultdict[int, dict[Path, Call]](dict)
    for number, (file, sent) in enumerate(shared.items()):
        places, readers = [needs[file][key] for key in sent], [index for _, index in sent]
        arguments = copy, places, readers, max_bytes // _BATCHES_PER_PARTITION
        source = Call((f"{name}-unpack", token, number), _batches, arguments)
        exchange = Exchange(name, token_of(token, number, is_small), [source], is_small=is_small)
        for index in set(readers):
            received[index][file.path] = exchange.received(index)
    return [
        Call((f"{name}-excerpts", token, index), _by_place, (list(calls), *calls.values()))
        if (calls := received.get(index))
        else None
        for index in range(len(groups))
    ]


def _batches(
    copy: _Copy, places: Sequence[Place], readers: Sequence[int], max_bytes: int
) -> Iterator[Pieces]:
    """Unpack a file, and yield the excerpt at each place for its reader, `max_bytes` at a time."""
    batch, size = list[tuple[int, int, bytes]](), 0
    for reader, place, content in zip(readers, places, copy(places), strict=True):
        batch.append((reader, place.offset, content))
        if (size := size + len(content)) >= max_bytes:
            yield _addressed(batch)
            batch, size = [], 0
    if batch:
        yield _addressed(batch)


def _addressed(batch: list[tuple[int, int, bytes]]) -> Pieces:
    readers, offsets, contents = zip(*sorted(batch), strict=True)
    splits = lengths_to_splits(np.array(list(map(len, contents))))
    content = np.frombuffer(b"".join(contents), np.uint8)
    rows = assemble(content, [splits], {"offset": np.array(offsets)})
    return Pieces(rows, np.searchsorted(readers, range(readers[0], readers[-1] + 2)), readers[0])


def _by_place(paths: Sequence[Path], *received: Chunk) -> Excerpts:
    excerpts = {}
    for path, rows in zip(paths, received, strict=True):
        splits = rows.ragged_shape.row_splits(1).tolist()
        for at, offset in enumerate(rows.row_attrs["offset"].tolist()):
            excerpts[path, offset] = rows.values.data[splits[at] : splits[at + 1]]
    return excerpts
