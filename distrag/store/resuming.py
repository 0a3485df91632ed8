"""Finding what an earlier process did of the same write."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from distrag.store.errors import CorruptStoreError
from distrag.store.folder import Folder
from distrag.store.manifest import Manifest
from distrag.store.records import CREATE, REPLACE, Record, write_ids
from distrag.store.versions import is_store, latest_version, read_heading, read_latest


def unfinished(folder: Folder) -> Iterator[Record]:
    """Yield the records of writes that may yet be published."""
    for write in write_ids(folder):
        with contextlib.suppress(CorruptStoreError):
            record = Record.read(folder, write)
            if record and all(map(record.can_follow, record.later_versions())):
                yield record


def earlier_attempt(folder: Folder, token: str) -> Manifest | Record | None:
    """Return the store as such a write left it; or else the furthest that one has come."""
    if not is_store(folder):
        return None
    # Records come first, since a writer that is still alive removes its own once it has published.
    records = [record for record in unfinished(folder) if record.token == token]
    version = published(folder, token)
    # One that began after that version repeats it on purpose.
    records = [record for record in records if record.base_version >= version]
    if records:
        return max(records, key=lambda record: len(record.finished()))
    return read_latest(folder, version) if version else None


def published(folder: Folder, token: str) -> int:
    """Return the last version with this token, unless its rows have been replaced since; or 0."""
    for version in range(latest_version(folder), 0, -1):
        if (heading := read_heading(folder, version)).token == token:
            return version
        if heading.mode in (CREATE, REPLACE):
            break
    return 0
