"""Removing old versions, and the files that nothing needs.

No clock is trusted. The parts are listed first, then the records, and then the manifests are read.
A writer makes its record before its parts, and removes it after its manifest. So each listed part
that a writer may still publish shows in one of the other two.
"""

from __future__ import annotations

import contextlib
import errno
import posixpath
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from distrag.store import json_files, write_records
from distrag.store.errors import CorruptStoreError, ExpiredVersionError, NoVersionError
from distrag.store.folders.base import Folder, Upload, random_id
from distrag.store.initialize import begin_backups, claim, require_no_stray_parts
from distrag.store.manifest import EMPTY, Header, Manifest, now
from distrag.store.versions import (
    back_up,
    backup_node,
    backup_numbers,
    latest_version,
    publish,
    read_header,
    read_latest,
    read_manifest,
    require_store,
    version_node,
)
from distrag.store.write_records import UNKNOWN, VACUUM, Record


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


def vacuum(
    folder: Folder, *, keep: int, abandon: bool, dry_run: bool, is_single_writer: bool = False
) -> Vacuumed:
    """Expire all but the last `keep` versions. With `abandon`, end unfinished writes too."""
    require_store(folder)
    _latest(folder)  # a damaged store is left as it is
    require_no_stray_parts(folder)
    # Whose a temporary file is cannot be told, so it stays unless all writes are to end.
    temporaries = folder.temporaries() if abandon else []
    uploads, refusal = _uploads(folder)
    groups, writes = write_records.part_groups(folder), write_records.write_ids(folder)
    running = {write for write in writes if _may_be_published(folder, write)}
    ended, spared = (running, set[str]()) if abandon else (set[str](), running)
    closed = [write for write in writes if write not in running and _is_abandoned(folder, write)]
    if not dry_run and (ended or closed):
        _making_room(
            lambda: _abandon(folder, ended, is_single_writer),
            by=lambda: _drop_receipts(folder, ended),
        )

    kept, old, needed = _sorted_out(folder, keep)
    garbage = [key for key, write in groups.items() if write not in spared and key not in needed]
    sizes = [size for size in map(folder.size, garbage) if size]  # some servers keep empty folders
    if not dry_run:
        # If the parts must go first, readers of the old versions find them damaged for a moment.
        _making_room(lambda: _expire(folder, old), by=lambda: _delete(folder, garbage))
        _delete(folder, [*garbage, *temporaries])
        with contextlib.suppress(OSError):  # the disk may still be full
            _complete_backups(folder, kept)
        _delete(folder, (f"writes/{write}" for write in writes if write not in spared))
        for upload in uploads:
            # An upload that is no part's is a manifest's, and may be any writer's.
            if (write := write_records.write_of(upload.key)) not in spared and (write or abandon):
                with _explaining_refusal(f"abort the upload of {folder}/{upload.key}"):
                    folder.abort(upload)
    if refusal and abandon:
        with _explaining_refusal(f"list the unfinished multipart uploads under {folder}"):
            raise refusal
    return Vacuumed(
        versions=tuple(sorted(header.version for header in old)),
        parts=len(sizes),
        nbytes=sum(sizes),
        abandoned=len(ended),
        spared=len(spared),
    )


def _latest(folder: Folder) -> Manifest | None:
    """Read the latest manifest, or return None if no write has finished."""
    with contextlib.suppress(NoVersionError):
        if latest := latest_version(folder):
            return read_latest(folder, latest)
    return None


def _uploads(folder: Folder) -> tuple[list[Upload], PermissionError | None]:
    """Return this store's unfinished uploads, and any refusal to list them."""
    try:
        uploads = folder.uploads()
    except PermissionError as error:
        return [], error
    # Another store may lie below this one.
    manifests = (
        f"{node(version)}/{json_files.METADATA}"
        for version in range(1, latest_version(folder) + 2)
        for node in (version_node, backup_node)
    )
    keys = set(manifests) if uploads else set()
    return [own for own in uploads if write_records.write_of(own.key) or own.key in keys], None


def _abandon(folder: Folder, writes: Iterable[str], is_single_writer: bool) -> None:
    """Make sure that these writes, and any that were abandoned before, are never published."""
    claim(folder, is_single_writer=is_single_writer)
    for write in writes:
        write_records.abandon(folder, write)
    # A writer may be just past its last look at its record, so the next number is taken from it.
    # If anyone else takes that number first, that serves as well.
    number, latest = latest_version(folder) + 1, _latest(folder)
    if latest is None:
        content = Header(number, random_id(), EMPTY, "", now()).tombstone()
    else:
        header = latest.version + 1, random_id(), VACUUM, "", now()
        content = Manifest(*header, latest.schema, latest.parts, latest.col_attrs).to_json()
    publish(folder, content, staging="writes")


def _drop_receipts(folder: Folder, writes: Iterable[str]) -> None:
    for write in writes:
        write_records.drop_receipts(folder, write)


def _expire(folder: Folder, versions: Iterable[Header]) -> None:
    for header in versions:
        tombstone = json_files.canonical(json_files.sealed(header.tombstone()))
        # The backup comes first: if this is killed between the two, the next vacuum does both.
        for node in (backup_node, version_node):
            folder.replace(f"{node(header.version)}/{json_files.METADATA}", tombstone)


def _complete_backups(folder: Folder, kept: list[int]) -> None:
    """Write the backups that are missing, and renew those of the versions that stay."""
    missing = set(range(1, max(kept, default=0))) - set(backup_numbers(folder))
    for version in sorted({*missing, *kept}, reverse=True):
        back_up(folder, version)
    if kept:
        begin_backups(folder)


def _delete(folder: Folder, keys: Iterable[str]) -> None:
    for key in keys:
        with _explaining_refusal(f"delete {folder}/{key}"):
            folder.delete(key)


@contextlib.contextmanager
def _explaining_refusal(action: str) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise PermissionError(
            f"The vacuum is not allowed to {action} ({error}). The versions that it keeps are "
            "whole. Run it again with that permission."
        ) from error


def _making_room(step: Callable[[], None], by: Callable[[], None]) -> None:
    """Run a step. If the disk is full, free some of it and run the step again."""
    try:
        step()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        by()
        step()


def _may_be_published(folder: Folder, write: str) -> bool:
    try:
        record = Record.read(folder, write)
        return record is not None and record.may_be_published
    except CorruptStoreError:
        return True


def _is_abandoned(folder: Folder, write: str) -> bool:
    """Tell whether an earlier vacuum closed this record, and perhaps got no further."""
    with contextlib.suppress(CorruptStoreError):
        match json_files.read_sealed(folder, f"writes/{write}"):
            case {"abandoned": True}:
                return True
    return False


def _sorted_out(folder: Folder, keep: int) -> tuple[list[int], list[Header], set[str]]:
    """Return the versions to keep, those to expire, and the groups that the kept ones need."""
    # Another vacuum may expire any version meanwhile. Later ones then hold what remains of it.
    if (latest := _latest(folder)) is None:
        return [], [], set()
    kept, old, needed = [latest.version], [], set(_groups_of(latest))
    if latest.mode != VACUUM:  # which only repeats the version before it
        keep -= 1
    for version in range(latest.version - 1, 0, -1):
        if keep > 0:
            with contextlib.suppress(ExpiredVersionError):
                needed.update(_groups_of(manifest := read_manifest(folder, version)))
                kept.append(version)
                if manifest.mode != VACUUM:
                    keep -= 1
        elif not (header := _header_or_guess(folder, version)).is_expired:
            old.append(header)
    return kept, old, needed


def _header_or_guess(folder: Folder, version: int) -> Header:
    """Read a header. If it is damaged, keep what its backup tells, such as the write's name."""
    with contextlib.suppress(CorruptStoreError):
        return read_header(folder, version)
    with contextlib.suppress(CorruptStoreError):
        backup = read_header(folder, version, from_backup=True)
        return replace(backup, mode=UNKNOWN, is_expired=False)
    return Header(version, "", UNKNOWN, "", None)


def _groups_of(manifest: Manifest) -> Iterator[str]:
    arrays = (array for part in manifest.parts for array in part.arrays)
    return (posixpath.dirname(array.path) for array in (*arrays, *manifest.col_attrs.values()))
