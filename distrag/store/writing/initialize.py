"""Prepare a folder for writing: create a new store's groups, and turn on backups in an old one.

A write first creates a *record* of itself, then a *part* for each partition, and last a version.

In a store with backups, a lost manifest is noticed because its backup remains. A store from an
earlier release, or an incomplete copy, may have no backups. There, the only sign of a lost version
is *stray* parts, whose write has neither a record nor a version, and a vacuum must not delete them.
The file ``backups/zarr.json`` is written once a store is found to have no stray parts. From then
on, stray parts can only be the leftovers of a failed write.
"""

from __future__ import annotations

import contextlib

from distrag.store import json_files, versions
from distrag.store.errors import CorruptStoreError
from distrag.store.folders.base import Folder
from distrag.store.writing.write_records import part_groups, write_ids

_BACKUPS_ENABLED = json_files.key_of("backups")
_MAX_WRITES_SHOWN = 10


def prepare_store(folder: Folder, *, is_single_writer: bool) -> None:
    """Make sure that `folder` is a store that can be written to, creating it if it is new.

    Raises, and changes nothing, if the folder holds something else, or if its file system is unsafe
    for concurrent writers and `is_single_writer` is false.
    """
    # List first and read the root second. A concurrent writer creates the root's metadata before
    # any other file, so in this order its new store is never mistaken for a foreign folder.
    is_new = versions.is_blank(folder)
    if not is_new and not versions.is_store(folder):
        raise FileExistsError(
            f"{folder} exists and is not a distrag store, so it was left as it is. "
            "Choose a new path or an empty folder."
        )
    if not is_single_writer and not folder.creates_atomically():
        raise OSError(
            f"The file system of {folder} has no conditional write, or ignores the condition, so "
            "two writers at once could lose each other's rows. Nothing was written. If only one "
            "write, compaction or vacuum runs on this store at a time, say so with "
            "dask.config.set({'distrag.single-writer': True}) or DASK_DISTRAG__SINGLE_WRITER=True."
        )
    if is_new:
        json_files.replace(folder, "", json_files.group(distrag="store"))
    for node in ("versions", "parts", "writes"):
        if not folder.exists(json_files.key_of(node)):
            json_files.replace(folder, node, json_files.group())
    enable_backups(folder)


def enable_backups(folder: Folder) -> None:
    """Back up the latest version and write ``backups/zarr.json``, unless there are stray parts."""
    if not folder.exists(_BACKUPS_ENABLED) and not _stray_writes(folder):
        if latest := versions.latest_version(folder):
            with contextlib.suppress(CorruptStoreError):  # mode="w" may replace a damaged version
                versions.back_up(folder, latest)
        json_files.replace(folder, "backups", json_files.group())


def require_no_stray_parts(folder: Folder) -> None:
    """Raise `CorruptStoreError` if a store without backups has stray parts."""
    if folder.exists(_BACKUPS_ENABLED) or not (strays := _stray_writes(folder)):
        return
    shown = ", ".join(f"parts/{write_id}-*" for write_id in strays[:_MAX_WRITES_SHOWN])
    raise CorruptStoreError(
        f"{folder} has the parts of {len(strays):,} write(s) that no version or record mentions: "
        f"{shown}. Its latest versions may be lost: if so, restore its folder 'versions' from a "
        "copy. A write that failed with ConflictError leaves such parts too. If the store has all "
        "its rows, delete those folders."
    )


def _stray_writes(folder: Folder) -> list[str]:
    """Return the ids of the writes that have parts, but neither a record nor a version."""
    # A write has its record before its parts, and keeps it until it has a version. So listing the
    # parts first and the versions last cannot make a running write look stray.
    if not (groups := part_groups(folder)):
        return []
    known = set(write_ids(folder))
    for version in versions.version_numbers(folder):
        try:
            known.add(versions.read_header(folder, version).write)
        except CorruptStoreError:
            return []  # the parts may belong to this version, whose damage is reported elsewhere
    # Check the size, because a vacuum may have emptied a group since it was listed.
    return sorted({groups[key] for key in groups if groups[key] not in known and folder.size(key)})
