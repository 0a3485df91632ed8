"""Finding what an earlier process did of the same write."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator

from distrag.store.errors import ConflictError, CorruptStoreError
from distrag.store.folders.base import Folder
from distrag.store.manifest import Header
from distrag.store.versions import is_store, latest_version, read_header
from distrag.store.write_records import CREATE, REPLACE, UNKNOWN, Record, write_ids


def unfinished(folder: Folder) -> Iterator[Record]:
    """Yield the records of writes that may yet be published."""
    for write in write_ids(folder):
        with contextlib.suppress(CorruptStoreError):
            record = Record.read(folder, write)
            if record and record.may_be_published:
                yield record


def earlier_attempt(folder: Folder, token: str, resume: bool | str) -> tuple[Record | None, int]:
    """Return the furthest record that this write may take over, or else the version that it made.

    The one that there is not is None or 0.
    """
    if not is_store(folder):
        return None, 0
    # Records come first, since a writer that is still alive removes its own once it has published.
    name = resume if isinstance(resume, str) else None
    records = [r for r in unfinished(folder) if (r.token, r.name) == (token, name)]
    if version := published_as(folder, token, resume):
        records = [r for r in records if r.base_version >= version and not r.resume]  # on purpose
    if records:
        return max(records, key=lambda record: len(record.finished())), 0
    return None, version


def published_as(folder: Folder, token: str, resume: bool | str, after: int = 0) -> int:
    """Return the version in effect that settles a write, or 0."""
    damaged = rewritten = 0
    for header in in_effect(folder, after):
        if header.mode == UNKNOWN:
            damaged = header.version
        if header.settles(token, resume):
            break
        if header.mode == REPLACE:
            rewritten = header.version
    else:
        return 0
    found = f"Version {header.version} of {folder} was this write"
    advice = "If the store lacks its rows, write them under a new name."
    if damaged:
        raise ConflictError(f"{found}, but version {damaged} was damaged. {advice}")
    if rewritten and resume is True and header.mode == REPLACE:
        return 0  # it reads nothing of the store, so it can do no harm by running again
    if rewritten:
        warnings.warn(
            f"{found}, which still counts as published after the rewrite in version {rewritten}. "
            f"{advice}",
            stacklevel=5,
        )
    return header.version


def in_effect(folder: Folder, after: int = 0) -> Iterator[Header]:
    """Yield the latest version and those that its rows may come from, back to `after`."""
    wanted = {latest := latest_version(folder)}
    for version in range(latest, after, -1):
        if version in wanted:
            yield (header := read_header(folder, version))
            wanted.update(header.made_from if header.mode in (CREATE, REPLACE) else [version - 1])
