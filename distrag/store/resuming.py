"""Finding what an earlier process did of the same write."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from distrag.store.errors import CorruptStoreError
from distrag.store.folder import Folder
from distrag.store.manifest import Heading, Manifest
from distrag.store.records import CREATE, REPLACE, Record, write_ids
from distrag.store.versions import is_store, latest_version, read_heading, read_latest


def unfinished(folder: Folder) -> Iterator[Record]:
    """Yield the records of writes that may yet be published."""
    for write in write_ids(folder):
        with contextlib.suppress(CorruptStoreError):
            record = Record.read(folder, write)
            if record and record.may_be_published:
                yield record


def earlier_attempt(folder: Folder, token: str, identity: str) -> Manifest | Record | None:
    """Return the store as a write of this identity left it; or else the furthest record of a token.

    A write's identity is its name, or else its token.
    """
    if not is_store(folder):
        return None
    # Records come first, since a writer that is still alive removes its own once it has published.
    records = [record for record in unfinished(folder) if record.token == token]
    if version := next((h.version for h in in_effect(folder) if h.token == identity), 0):
        on_purpose = (r for r in records if r.base_version >= version and not r.is_once)
        records = list(on_purpose) if identity == token else []
    if records:
        return max(records, key=lambda record: len(record.finished()))
    return read_latest(folder, version) if version else None


def in_effect(folder: Folder, after: int = 0) -> Iterator[Heading]:
    """Yield the versions whose rows have not been replaced, from the latest back to `after`."""
    for version in range(latest_version(folder), after, -1):
        yield (heading := read_heading(folder, version))
        if heading.mode in (CREATE, REPLACE):
            return
