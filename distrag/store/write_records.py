"""Records and receipts: the files that track a write until it is published.

A *record*, at ``writes/<id>``, says that a write has begun. A *receipt*, at
``writes/<id>/<partition>``, says that one of its partitions is safely stored. The name of each part
begins with the id of its write. ``write.py`` explains the protocol.
"""

from __future__ import annotations

import contextlib
import datetime
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Self

from distrag.arrays import Schema
from distrag.store import json_files, versions
from distrag.store.errors import CorruptStoreError
from distrag.store.folders.base import Folder, random_id
from distrag.store.manifest import (
    APPEND,
    COMPACT,
    CREATE,
    EMPTY,
    FORMAT_VERSION,
    REPLACE,
    UNKNOWN,
    VACUUM,
    Header,
    now,
)
from distrag.store.part import MALFORMED, Part
from distrag.store.stored_array import read_array

# For a write of each mode: the modes of the versions that may be published while it runs. A version
# of any other mode is a conflict.
CAN_FOLLOW = {
    CREATE: (EMPTY,),
    REPLACE: (COMPACT, VACUUM, EMPTY),
    APPEND: (APPEND, COMPACT, VACUUM, EMPTY),
    COMPACT: (VACUUM,),
    VACUUM: (CREATE, REPLACE, APPEND, COMPACT, VACUUM, UNKNOWN),
}

_WRITE_ID = re.compile("[0-9a-f]{32}")
_PART_PREFIX = re.compile(f"parts/({_WRITE_ID.pattern})-")
_RECEIPT_THREADS = 16


@dataclass(frozen=True)
class Record:
    """The record of a write. A vacuum keeps the write's parts while it can be published."""

    folder: Folder
    token: str
    """A hash of the input, steps, partitioning, mode and codec, by which a resume finds it."""
    mode: str
    base_version: int
    """The latest version when the write began; 0 for none."""
    partitions: int
    resume: bool | str = False
    """The ``resume`` option of the call that created the record.

    If it is false, the write may be a deliberate repeat of an earlier one with the same token.
    """
    id: str = field(default_factory=random_id)
    started: datetime.datetime = field(default_factory=now)

    def save(self) -> Self:
        """Create the record's file, and return the record."""
        names = "token", "resume", "mode", "base_version", "partitions"
        content = {name: getattr(self, name) for name in names}
        content |= {"format": FORMAT_VERSION, "started": self.started.isoformat()}
        json_files.publish(self.folder, self.node, content, staging="writes")
        return self

    @classmethod
    def read(cls, folder: Folder, write_id: str) -> Record | None:
        """Return a write's record, or None if it has been removed or abandoned.

        Raises `CorruptStoreError` if the file is there but damaged.
        """
        key = json_files.key_of(node := f"writes/{write_id}")
        try:
            content = json_files.read_sealed(folder, node)
        except CorruptStoreError:
            if folder.exists(key):
                raise
            return None
        match content:
            case {"abandoned": True}:
                return None
            case {
                "format": 1 | 2,
                "token": str(token),
                "mode": str(mode),
                "base_version": int(base),
                "partitions": int(count),
                "started": str(time),
                "resume": bool(resume) | str(resume),
            } if mode in CAN_FOLLOW and min(base, count) >= 0:
                with contextlib.suppress(ValueError):
                    started = datetime.datetime.fromisoformat(time)
                    return cls(folder, token, mode, base, count, resume, write_id, started)
        raise folder.damaged(key, "is not a write record that this release of distrag can read")

    @property
    def node(self) -> str:
        """The path of the record's Zarr group, which also holds the receipts."""
        return f"writes/{self.id}"

    @property
    def name(self) -> str | None:
        """The name that the user gave the write, as in ``resume="batch-17"``, or None."""
        return self.resume if isinstance(self.resume, str) else None

    @property
    def is_open(self) -> bool:
        """Whether the record is still in the store and not abandoned. This reads its file."""
        return Record.read(self.folder, self.id) is not None

    def later_versions(self, after: int = 0) -> Iterator[Header]:
        """Yield the versions that are later than both `base_version` and `after`, oldest first."""
        seen = max(after, self.base_version)
        later = range(seen + 1, versions.latest_version(self.folder, seen) + 1)
        return (versions.read_header(self.folder, number) for number in later)

    def can_follow(self, other: Header) -> bool:
        """Return whether a later version neither is this write nor conflicts with it."""
        return other.write != self.id and other.mode in CAN_FOLLOW[self.mode]

    @property
    def may_be_published(self) -> bool:
        """Whether the write can follow all later versions. Raises if its base version is lost."""
        if self.base_version > versions.latest_version(self.folder):
            raise self.folder.damaged(versions.version_node(self.base_version), "is missing")
        return all(map(self.can_follow, self.later_versions()))

    def leave_receipt(self, index: int, part: Part | None) -> None:
        """Note that partition `index` is stored as `part`, or is empty. The first receipt wins."""
        content = {"part": part and part.to_json()}
        json_files.publish(self.folder, f"{self.node}/{index}", content, staging=self.node)

    def finished(self) -> list[int]:
        """Return the numbers of the partitions that have receipts."""
        indices = (int(name) for name in self.folder.names(self.node) if name.isdecimal())
        return [index for index in indices if index < self.partitions]

    def receipts(self, schema: Schema) -> dict[int, Part | None]:
        """Return the finished parts by partition number, with None for an empty partition.

        A partition is left out if its receipt is damaged, or its files are missing or truncated.
        """
        parts: dict[int, Part | None] = {}

        def read(index: int) -> None:
            with contextlib.suppress(CorruptStoreError, *MALFORMED):
                entry = json_files.read_sealed(self.folder, f"{self.node}/{index}")["part"]
                part = None if entry is None else Part.from_json(entry, schema)
                # Reading an array's last item checks its metadata, shard index and last chunk.
                for array in part.arrays if part else ():
                    read_array(self.folder, array, max(array.shape[0] - 1, 0), array.shape[0])
                parts[index] = part

        with ThreadPoolExecutor(_RECEIPT_THREADS) as pool:
            list(pool.map(read, self.finished()))
        return parts


def write_ids(folder: Folder) -> list[str]:
    """Return the ids of all records, including abandoned and partly removed ones."""
    return list(filter(_WRITE_ID.fullmatch, folder.names("writes")))


def write_id_of(key: str) -> str | None:
    """Return the id of the write that made a part or a file in a part; None for any other key."""
    return found[1] if (found := _PART_PREFIX.match(key)) else None


def part_groups(folder: Folder) -> dict[str, str]:
    """Map the key of each part's group to the id of the write that made it."""
    keys = (f"parts/{name}" for name in folder.names("parts"))
    return {key: write_id for key in keys if (write_id := write_id_of(key))}


def drop_receipts(folder: Folder, *write_ids: str) -> None:
    """Remove the receipts of some writes. They can still commit, but a resume starts over."""
    for write_id in write_ids:
        for name in filter(str.isdecimal, folder.names(f"writes/{write_id}")):
            folder.remove(f"writes/{write_id}/{name}")


def mark_abandoned(folder: Folder, write_id: str) -> None:
    """Overwrite a record, so that its writer fails the next time it checks `Record.is_open`."""
    mark = json_files.sealed({"format": FORMAT_VERSION, "abandoned": True})
    json_files.replace(folder, f"writes/{write_id}", mark)


def is_abandoned(folder: Folder, write_id: str) -> bool:
    """Return whether a record has the mark that `mark_abandoned` writes."""
    with contextlib.suppress(CorruptStoreError):
        match json_files.read_sealed(folder, f"writes/{write_id}"):
            case {"abandoned": True}:
                return True
    return False
