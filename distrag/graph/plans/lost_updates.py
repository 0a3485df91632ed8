"""Keeping a rewrite of a store from dropping rows that were written after it was read.

Lazy rows know the versions that they are made from. Rows that have been through memory or through
a file do not, so this process also remembers the version of each store that it last read.
"""

from __future__ import annotations

from collections.abc import Sequence

from distrag.graph.plans.provenance import Origin
from distrag.store import ConflictError, Folder, address_of
from distrag.store.versions import latest_version, read_header
from distrag.store.write_records import CAN_FOLLOW, REPLACE

_last_read: dict[str, tuple[int, str]] = {}  # by store: a version, and the id of its write
_own_writes: set[str] = set()


def note_read(origin: Origin, write_id: str) -> None:
    """Remember that a job reads a version, unless that was asked for by its number."""
    if not origin.is_pinned:
        _last_read[origin.store] = origin.version, write_id


def note_opened(folder: Folder) -> None:
    """Forget any earlier read, since the program now knows what the store holds."""
    _last_read.pop(address_of(folder), None)


def note_own_write(write_id: str) -> None:
    """Remember a write of this process, whose rows the program knows of."""
    _own_writes.add(write_id)


def version_to_replace(folder: Folder, origins: Sequence[Origin]) -> int | None:
    """Return the version after which no rows may have been written, if a rewrite must heed one.

    `origins` are the versions of this store that the new rows are made from.
    """
    versions = [origin.version for origin in origins if not origin.is_pinned]
    if not origins and (read := _last_read.get(address_of(folder))):
        return _without_others_rows(folder, *read)
    return min(versions, default=None)


def _without_others_rows(folder: Folder, read: int, write_id: str) -> int | None:
    """Return the latest version, unless another process has written rows since version `read`."""
    latest = latest_version(folder)
    if latest <= read or read_header(folder, read).write != write_id:  # or it is a new store
        return read if latest == read else None
    for version in range(read + 1, latest + 1):
        header = read_header(folder, version)
        if header.write in _own_writes and header.mode == REPLACE:
            return None
        if header.write not in _own_writes and header.mode not in CAN_FOLLOW[REPLACE]:
            raise ConflictError(
                f"This process read version {read} of {folder}, and another has since written "
                f"version {version}, whose rows this write would drop. Open the store again with "
                "from_zarr, and then write again if they should go."
            )
    return latest
