"""Removing old versions, and the files that nothing needs.

No clock is trusted. The parts are listed first, then the records, and then the manifests are read.
A writer makes its record before its parts, and removes it after its manifest. So each listed part
that a writer may still publish shows in one of the other two.
"""

from __future__ import annotations

import contextlib
import errno
import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from distrag.store import documents, records
from distrag.store.errors import CorruptStoreError, ExpiredVersionError
from distrag.store.folder import Folder
from distrag.store.manifest import Heading, Manifest
from distrag.store.records import UNKNOWN, VACUUM, WRITE_ID, Record
from distrag.store.versions import (
    open_version,
    read_heading,
    read_latest,
    read_manifest,
    version_node,
    version_numbers,
)
from distrag.store.write import Write


@dataclass(frozen=True, kw_only=True)
class Vacuumed:
    """What a vacuum removed, or in a dry run would."""

    versions: tuple[int, ...]
    parts: int
    """The groups of files that no remaining version needs."""
    nbytes: int
    """Their size."""
    abandoned: int
    """The unfinished writes that were ended."""
    spared: int
    """Those that were left to go on or to be resumed."""


def vacuum(folder: Folder, *, keep: int, abandon: bool, dry_run: bool) -> Vacuumed:
    """Expire all but the last `keep` versions. With `abandon`, end unfinished writes too."""
    latest = open_version(folder)  # a damaged store is left as it is
    groups = [name for name in folder.names("parts") if WRITE_ID.fullmatch(name.partition("-")[0])]
    writes = records.write_ids(folder)
    running = set(filter(lambda write: _may_be_published(folder, write), writes))
    ended, spared = (running, set[str]()) if abandon else (set[str](), running)
    closed = [w for w in writes if w not in running and _is_abandoned(folder, w)]
    if not dry_run and (ended or closed):
        try:
            _abandon(folder, ended, latest)
        except OSError as error:
            _require_full_disk(error)
            for write in ended:
                records.drop_receipts(folder, write)
            _abandon(folder, ended, latest)

    old, needed = _sorted_out(folder, keep)
    garbage = [f"parts/{name}" for name in groups if name.partition("-")[0] not in spared]
    garbage = [group for group in garbage if group not in needed]
    size = sum(map(folder.size, garbage))
    if not dry_run:
        try:
            _expire(folder, old)
        except OSError as error:  # so for a moment, their readers find them damaged
            _require_full_disk(error)
            for group in garbage:
                folder.remove(group)
            _expire(folder, old)
        for key in [*(f"writes/{write}" for write in writes if write not in spared), *garbage]:
            folder.remove(key)
        size -= sum(map(folder.size, garbage))  # what may not be removed is not reported
    return Vacuumed(
        versions=tuple(sorted(heading.version for heading in old)),
        parts=len(garbage),
        nbytes=size,
        abandoned=len(ended),
        spared=len(spared),
    )


def _abandon(folder: Folder, writes: Iterable[str], latest: Manifest) -> None:
    for write in writes:
        records.abandon(folder, write)
    # A writer may be just past its last look at its record, so its number is taken from it.
    Write(Record.create(folder, "", VACUUM, latest.version, 0), latest.schema).commit([])


def _expire(folder: Folder, versions: Iterable[Heading]) -> None:
    for heading in versions:
        key = f"{version_node(heading.version)}/{documents.METADATA}"
        folder.replace(key, documents.canonical(documents.sealed(heading.tombstone())))


def _require_full_disk(error: OSError) -> None:
    if error.errno not in (errno.ENOSPC, errno.EDQUOT):
        raise error


def _may_be_published(folder: Folder, write: str) -> bool:
    try:
        record = Record.read(folder, write)
        return record is not None and record.may_be_published
    except CorruptStoreError:
        return True


def _is_abandoned(folder: Folder, write: str) -> bool:
    """Tell whether an earlier vacuum closed this record, and perhaps got no further."""
    with contextlib.suppress(CorruptStoreError):
        return "abandoned" in documents.read_sealed(folder, f"writes/{write}")
    return False


def _sorted_out(folder: Folder, keep: int) -> tuple[list[Heading], set[str]]:
    """Return the versions to expire, and the groups that the others need."""
    *earlier, last = version_numbers(folder)
    # Another vacuum may expire any version meanwhile. Later ones then hold what remains of it.
    latest, old = read_latest(folder, last), []
    needed, keep = set(_groups_of(latest)), keep - (latest.mode != VACUUM)
    for version in reversed(earlier):
        if keep > 0:
            with contextlib.suppress(ExpiredVersionError):
                needed.update(_groups_of(manifest := read_manifest(folder, version)))
                keep -= manifest.mode != VACUUM
        elif not (heading := _heading_or_guess(folder, version)).is_expired:
            old.append(heading)
    return old, needed


def _heading_or_guess(folder: Folder, version: int) -> Heading:
    try:
        return read_heading(folder, version)
    except CorruptStoreError:
        return Heading(version, "", UNKNOWN, "", None)


def _groups_of(manifest: Manifest) -> Iterator[str]:
    arrays = (array for part in manifest.parts for array in part.arrays)
    return (posixpath.dirname(array.path) for array in (*arrays, *manifest.col_attrs.values()))
