"""The record of a write under way, and the receipts of its finished partitions."""

from __future__ import annotations

import contextlib
import datetime
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from distrag.arrays import Schema
from distrag.store import json_files
from distrag.store.errors import CorruptStoreError
from distrag.store.folders.base import Folder, random_id
from distrag.store.manifest import EMPTY, FORMAT_VERSION, MALFORMED, Header, Part, now
from distrag.store.stored_array import read_array
from distrag.store.versions import latest_version, read_header, version_node

CREATE, REPLACE, APPEND, COMPACT, VACUUM = "w-", "w", "a", "compact", "vacuum"
UNKNOWN = "unknown"  # the mode of a version that was damaged when it expired

_WRITE_ID = re.compile("[0-9a-f]{32}")
_IN_A_PART = re.compile(f"parts/({_WRITE_ID.pattern})-")

# For each mode, those of the versions that others may publish while such a write runs.
CAN_FOLLOW = {
    CREATE: (EMPTY,),
    REPLACE: (COMPACT, VACUUM, EMPTY),
    APPEND: (APPEND, COMPACT, VACUUM, EMPTY),
    COMPACT: (VACUUM,),
    VACUUM: (CREATE, REPLACE, APPEND, COMPACT, VACUUM, UNKNOWN),
}
_READS_AT_ONCE = 16


@dataclass(frozen=True)
class Record:
    """A write that has begun. While its file is there, a vacuum spares the parts with its id."""

    folder: Folder
    id: str
    token: str
    """It identifies what is written, and how it is cut and coded."""
    mode: str
    base_version: int
    """The latest version when the write began; 0 for none."""
    partitions: int
    started: datetime.datetime
    resume: bool | str
    """What it began with. If false, it may repeat an earlier write on purpose."""

    @classmethod
    def create(
        cls,
        folder: Folder,
        token: str,
        mode: str,
        base_version: int,
        partitions: int,
        resume: bool | str = False,
    ) -> Record:
        """Record a new write."""
        record = cls(folder, random_id(), token, mode, base_version, partitions, now(), resume)
        fields = {"token": token, "resume": resume, "mode": mode, "base_version": base_version}
        fields |= {"partitions": partitions, "started": record.started.isoformat()}
        json_files.publish(folder, record.node, {"format": FORMAT_VERSION, **fields}, "writes")
        return record

    @classmethod
    def read(cls, folder: Folder, write: str) -> Record | None:
        """Return a record, or None if it is gone or abandoned."""
        node = f"writes/{write}"
        try:
            content = json_files.read_sealed(folder, node)
        except CorruptStoreError:
            if folder.exists(f"{node}/{json_files.METADATA}"):
                raise
            return None
        match content:
            case {"abandoned": True}:
                return None
            case {
                "format": 1,
                "token": str(token),
                "mode": str(mode),
                "base_version": int(base),
                "partitions": int(count),
                "started": str(time),
                "resume": bool(resume) | str(resume),
            } if mode in CAN_FOLLOW and min(base, count) >= 0:
                with contextlib.suppress(ValueError):
                    started = datetime.datetime.fromisoformat(time)
                    return cls(folder, write, token, mode, base, count, started, resume)
        raise folder.damaged(
            f"{node}/{json_files.METADATA}", "is no record that this distrag knows"
        )

    @property
    def node(self) -> str:
        """Its group."""
        return f"writes/{self.id}"

    @property
    def name(self) -> str | None:
        """What the user calls the write, if anything."""
        return self.resume if isinstance(self.resume, str) else None

    @property
    def is_open(self) -> bool:
        """Whether it has been neither removed nor abandoned."""
        return Record.read(self.folder, self.id) is not None

    def later_versions(self, after: int = 0) -> Iterator[Header]:
        """Yield those that have been published since the write began, and since `after`."""
        numbers = range(max(after, self.base_version) + 1, latest_version(self.folder) + 1)
        return (read_header(self.folder, number) for number in numbers)

    def can_follow(self, other: Header) -> bool:
        """Tell whether the write can still be published after a later version."""
        return other.write != self.id and other.mode in CAN_FOLLOW[self.mode]

    @property
    def may_be_published(self) -> bool:
        """Whether no later version is its own, or in conflict with it."""
        if self.base_version > latest_version(self.folder):
            raise self.folder.damaged(version_node(self.base_version), "is missing")
        return all(map(self.can_follow, self.later_versions()))

    def leave_receipt(self, index: int, part: Part | None) -> None:
        """Note a partition that is on the disk. The first receipt stands."""
        content = {"part": part and part.to_json()}
        json_files.publish(self.folder, f"{self.node}/{index}", content, self.node)

    def finished(self) -> list[int]:
        """Return the partitions that have receipts."""
        indices = (int(name) for name in self.folder.names(self.node) if name.isdecimal())
        return [index for index in indices if index < self.partitions]

    def receipts(self, schema: Schema) -> dict[int, Part | None]:
        """Read the receipts, and pass over any that is damaged or whose files are gone or cut."""
        parts: dict[int, Part | None] = {}

        def read(index: int) -> None:
            with contextlib.suppress(CorruptStoreError, *MALFORMED):
                entry = json_files.read_sealed(self.folder, f"{self.node}/{index}")["part"]
                part = None if entry is None else Part.from_json(entry, schema)
                for array in part.arrays if part else ():
                    read_array(self.folder, array, max(array.shape[0] - 1, 0), array.shape[0])
                parts[index] = part

        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            list(pool.map(read, self.finished()))
        return parts


def write_ids(folder: Folder) -> list[str]:
    """Return the ids of all records, and of what is left of any."""
    return list(filter(_WRITE_ID.fullmatch, folder.names("writes")))


def write_of(key: str) -> str | None:
    """Return the id of the write that made a part or a file in it; for any other key, None."""
    return found[1] if (found := _IN_A_PART.match(key)) else None


def part_groups(folder: Folder) -> dict[str, str]:
    """Return the key of every part, with the id of the write that made it."""
    keys = (f"parts/{name}" for name in folder.names("parts"))
    return {key: write for key in keys if (write := write_of(key))}


def drop_receipts(folder: Folder, write: str) -> None:
    """Remove a record's receipts, which only a resume needs."""
    for name in filter(str.isdecimal, folder.names(f"writes/{write}")):
        folder.remove(f"writes/{write}/{name}")


def abandon(folder: Folder, write: str) -> None:
    """Close a record, so that a writer who looks at it gives up."""
    content = json_files.sealed({"format": FORMAT_VERSION, "abandoned": True})
    folder.replace(f"writes/{write}/{json_files.METADATA}", json_files.canonical(content))
