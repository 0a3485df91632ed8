"""Prevent lost updates: ``to_zarr(mode="w")`` dropping rows written after the store was read.

A lazy collection knows which versions of a store it reads (its `Origin`s). Rows that have been
computed into memory or written to a file no longer do, so this module also remembers, for each
store, the version that this process last read.
"""

from __future__ import annotations

from collections.abc import Sequence

from distrag.graph.plans.provenance import Origin
from distrag.graph.runtime.runs import follows_a_template
from distrag.store import ConflictError, Folder, address_of
from distrag.store.manifest import REPLACE
from distrag.store.versions import latest_version, read_header
from distrag.store.writing.write_records import CAN_FOLLOW

# By a store's address: the version last read, and the id of the write that published it.
_last_read: dict[str, tuple[int, str]] = {}
# The ids of the writes that this process has begun or resumed.
_own_writes: set[str] = set()


def note_read(origin: Origin, write_id: str) -> None:
    """Remember that a job reads a version, unless the user chose it with ``version=``."""
    if not origin.is_pinned and not follows_a_template.get():
        _last_read[origin.store] = origin.version, write_id


def note_opened(folder: Folder) -> None:
    """Forget the last read of a store, because the program has now opened its latest version."""
    _last_read.pop(address_of(folder), None)


def note_own_write(write_id: str) -> None:
    """Remember a write by this process. The program knows of those rows, and may replace them."""
    _own_writes.add(write_id)


def version_to_replace(folder: Folder, origins: Sequence[Origin]) -> int | None:
    """Return the version that a write in the mode ``"w"`` expects to replace, or None for any.

    The caller must refuse the write if a later version has changed the rows. `origins` are the
    versions of this store that the new rows are computed from. If there are none, this goes by what
    the process last read, and raises `ConflictError` if another process has written rows since.
    """
    versions = [origin.version for origin in origins if not origin.is_pinned]
    if not origins and (read := _last_read.get(address_of(folder))):
        return _check_since_read(folder, *read)
    return min(versions, default=None)


def _check_since_read(folder: Folder, read: int, write_id: str) -> int | None:
    """Return the latest version, or raise if another process has written rows since `read`.

    Returns None if that read no longer matters, because the store has been deleted and created
    again, or because this process has replaced its rows since.
    """
    latest = latest_version(folder)
    if latest == read:
        return latest
    if latest < read or read_header(folder, read).write != write_id:
        return None
    for version in range(read + 1, latest + 1):
        header = read_header(folder, version)
        if header.write in _own_writes and header.mode == REPLACE:
            return None
        if header.write not in _own_writes and header.mode not in CAN_FOLLOW[REPLACE]:
            raise ConflictError(
                f"This process read version {read} of {folder}, and another has since written "
                f"version {version}, whose rows this write would drop. Open the store again with "
                "from_zarr, and write again if you mean to drop them."
            )
    return latest
