"""Making a folder ready to be written to."""

from __future__ import annotations

import contextlib

from distrag.store import json_files
from distrag.store.errors import CorruptStoreError
from distrag.store.folders.base import Folder
from distrag.store.versions import (
    ROOT,
    back_up,
    is_blank,
    is_store,
    read_header,
    version_numbers,
)
from distrag.store.write_records import part_groups, write_ids

_BACKUPS_BEGUN = f"backups/{json_files.METADATA}"
_MOST_WRITES_SHOWN = 10


def claim(folder: Folder, *, is_single_writer: bool) -> None:
    """Make `folder` a store that can be written to, or raise and leave it as it is."""
    # Listed before the check: a writer racing with us makes the root's metadata first.
    is_new = is_blank(folder)
    if not is_new and not is_store(folder):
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
        folder.replace(json_files.METADATA, json_files.canonical(ROOT))
    for group in ("versions", "parts", "writes"):
        if not folder.exists(key := f"{group}/{json_files.METADATA}"):
            folder.replace(key, json_files.canonical(json_files.group()))
    begin_backups(folder)


def begin_backups(folder: Folder) -> None:
    """Note that from now on a lost version shows by its backup, unless one may be lost already."""
    if not folder.exists(_BACKUPS_BEGUN) and not _unknown_writes(folder):
        for latest in version_numbers(folder)[-1:]:
            with contextlib.suppress(CorruptStoreError):  # a write may be about to replace it
                back_up(folder, latest)
        folder.replace(_BACKUPS_BEGUN, json_files.canonical(json_files.group()))


def require_no_stray_parts(folder: Folder) -> None:
    """Raise if a store without backups has parts that may be all that is left of a version.

    Such a store was written by an earlier release, or is an incomplete copy.
    """
    if folder.exists(_BACKUPS_BEGUN) or not (writes := _unknown_writes(folder)):
        return
    shown = ", ".join(f"parts/{write}-*" for write in writes[:_MOST_WRITES_SHOWN])
    raise CorruptStoreError(
        f"{folder} has the parts of {len(writes):,} write(s) that no version or record mentions: "
        f"{shown}. Its latest versions may be lost: if so, restore its folder 'versions' from a "
        "copy. A write that failed with ConflictError leaves such parts too. If the store has all "
        "its rows, delete those folders."
    )


def _unknown_writes(folder: Folder) -> list[str]:
    """Return the ids of the writes that have parts, but neither a record nor a version."""
    # In the order in which a writer makes and removes them, so that no live write is missed.
    if not (groups := part_groups(folder)):
        return []
    known = set(write_ids(folder))
    for version in version_numbers(folder):
        try:
            header = read_header(folder, version)
        except CorruptStoreError:
            return []  # they may be this version's, whose damage is reported in any case
        known.add(header.write)
    # A vacuum may have emptied a group since it was listed.
    return sorted({own for key, own in groups.items() if own not in known and folder.size(key)})
