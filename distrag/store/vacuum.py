"""Vacuum a store: expire old versions, and delete the files that nothing needs.

A vacuum never judges a file by its age, since a write may take any time. It is safe beside running
writers because of the order of its steps, which the docstring of ``write.py`` explains.

To *expire* a version is to replace its manifest by a *tombstone*. That keeps the version's number
taken and says which write it was, but lists no parts.
"""

from __future__ import annotations

import contextlib
import errno
import posixpath
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from distrag.store import json_files, pages, versions, write_records
from distrag.store.errors import CorruptStoreError, ExpiredVersionError, NoVersionError
from distrag.store.folders.base import Folder, Upload, random_id
from distrag.store.initialize import enable_backups, prepare_store, require_no_stray_parts
from distrag.store.manifest import EMPTY, UNKNOWN, VACUUM, Header, Manifest, now
from distrag.store.part import PATH_IN_PARTS
from distrag.store.write_records import Record, is_abandoned, write_id_of

_THREADS = 16


@dataclass(frozen=True, kw_only=True)
class Vacuumed:
    """What `Store.vacuum` removed or, in a dry run, would remove."""

    versions: tuple[int, ...]
    """The numbers of the versions that were removed."""
    parts: int
    """The number of stored partitions that were deleted because no remaining version has them."""
    nbytes: int
    """The size of those partitions, and of any columns and attributes deleted from others."""
    abandoned: int
    """The number of unfinished writes that were ended."""
    spared: int
    """The number of unfinished writes that were left to continue or to be resumed."""


def vacuum(
    folder: Folder, *, keep: int, abandon: bool, dry_run: bool, is_single_writer: bool = False
) -> Vacuumed:
    """Expire all but the last `keep` versions, and delete the parts that nothing needs any more.

    With `abandon`, also end unfinished writes. Raises `CorruptStoreError`, before it deletes any
    part, if the manifest of a version that should stay is damaged or lost.
    """
    versions.require_store(folder)
    _latest_manifest(folder)  # raises if it is damaged, before anything is changed
    require_no_stray_parts(folder)

    # List the candidates for deletion first, and the records second. A temporary file does not say
    # which write it belongs to, so it can go only if all writes are ended.
    temporaries = folder.temporaries() if abandon else []
    uploads, listing_error = _uploads(folder)
    groups = write_records.part_groups(folder)
    writes = write_records.write_ids(folder)
    running = {write for write in writes if _may_be_published(folder, write)}
    ended, spared = (running, set[str]()) if abandon else (set[str](), running)
    # An earlier vacuum may have marked these and then died, before it took a version number.
    marked = [write for write in writes if write not in running and is_abandoned(folder, write)]
    if not dry_run and (ended or marked):
        _retry_if_full(
            lambda: _abandon(folder, ended, is_single_writer),
            free_space=lambda: write_records.drop_receipts(folder, *ended),
        )

    # Read the manifests last, so that they include any write whose record was gone above.
    kept, old, needed = _split_versions(folder, keep)
    garbage = _unneeded(
        folder, [key for key, write in groups.items() if write not in spared], needed
    )
    sizes = {key: folder.size(key) for key in garbage}
    # Some servers keep empty folders.
    parts = [k for k in garbage if sizes[k] and k in groups and not k.endswith(pages.GROUP_SUFFIX)]
    if not dry_run:
        # On a full disk the parts go first, so old versions briefly look damaged, not expired.
        _retry_if_full(lambda: _expire(folder, old), free_space=lambda: _delete(folder, garbage))
        _delete(folder, [*garbage, *temporaries])
        with contextlib.suppress(OSError):  # the disk may still be full
            _repair_backups(folder, kept)
        _delete(folder, (f"writes/{write}" for write in writes if write not in spared))
        for key, abort in uploads:
            # The upload of a manifest has no write id in its key, so it is like a temporary file.
            if (write := write_id_of(key)) not in spared and (write or abandon):
                with _explain_if_denied(f"abort the upload of {folder}/{key}"):
                    abort()
    if listing_error and abandon:
        with _explain_if_denied(f"list the unfinished multipart uploads under {folder}"):
            raise listing_error
    return Vacuumed(
        versions=tuple(sorted(header.version for header in old)),
        parts=len(parts),
        nbytes=sum(sizes.values()),
        abandoned=len(ended),
        spared=len(spared),
    )


def _latest_manifest(folder: Folder) -> Manifest | None:
    """Read the latest manifest, or return None if no write has finished."""
    with contextlib.suppress(NoVersionError):
        if latest := versions.latest_version(folder):
            return versions.read_latest(folder, latest)
    return None


def _uploads(folder: Folder) -> tuple[list[Upload], PermissionError | None]:
    """Return this store's unfinished uploads, and the error if listing them is not permitted."""
    try:
        uploads = folder.uploads()
    except PermissionError as error:
        return [], error
    # Take only the uploads of parts and manifests, since another store may be nested in this one.
    numbers = range(1, versions.latest_version(folder) + 2)
    nodes = (node(n) for n in numbers for node in (versions.version_node, versions.backup_node))
    manifests = set(map(json_files.key_of, nodes)) if uploads else set()
    return [(key, abort) for key, abort in uploads if write_id_of(key) or key in manifests], None


def _may_be_published(folder: Folder, write_id: str) -> bool:
    """Return whether a write can still be published. If damage hides the answer, assume so."""
    try:
        record = Record.read(folder, write_id)
        return record is not None and record.may_be_published
    except CorruptStoreError:
        return True


def _abandon(folder: Folder, write_ids: Iterable[str], is_single_writer: bool) -> None:
    """Make sure that these writes, and any marked as abandoned before, cannot publish later."""
    prepare_store(folder, is_single_writer=is_single_writer)
    for write_id in write_ids:
        write_records.mark_abandoned(folder, write_id)
    # A writer may have checked its record just before the mark, and be about to publish. Take the
    # number that it would use, with a copy of the latest manifest. It does not matter who wins that
    # number: once it is taken, any other writer must check its record again.
    number, latest = versions.latest_version(folder) + 1, _latest_manifest(folder)
    if latest is None:
        content = Header(number, random_id(), EMPTY, "", now()).tombstone()
    else:
        header = latest.followed_by(random_id(), VACUUM)
        content = header.with_contents(latest.schema, latest.entries, latest.col_attrs).to_json()
    versions.publish(folder, content, staging="writes")


def _split_versions(folder: Folder, keep: int) -> tuple[list[int], list[Header], set[str]]:
    """Return the versions to keep, the versions to expire, and the nodes that the kept ones use.

    A version that a vacuum published only copies the one before, and does not count towards `keep`.
    """
    if (latest := _latest_manifest(folder)) is None:
        return [], [], set()
    kept, old, seen_pages = [latest.version], [], set[str]()
    try:
        needed = _arrays_of(folder, latest, seen_pages)
    except ExpiredVersionError:  # there is a newer version, and another vacuum has expired this one
        return _split_versions(folder, keep)
    if latest.mode != VACUUM:
        keep -= 1
    for version in range(latest.version - 1, 0, -1):
        if keep > 0:
            # If another vacuum has expired it, later versions list any of its parts still in use.
            with contextlib.suppress(ExpiredVersionError):
                manifest = versions.read_manifest(folder, version)
                needed |= _arrays_of(folder, manifest, seen_pages)
                kept.append(version)
                if manifest.mode != VACUUM:
                    keep -= 1
        elif not (header := _header_for_tombstone(folder, version)).is_expired:
            old.append(header)
    return kept, old, needed.union(*map(pages.nodes_of, seen_pages))


def _arrays_of(folder: Folder, manifest: Manifest, seen_pages: set[str]) -> set[str]:
    """Return the paths of a version's arrays, but for those behind a page that has been seen."""
    arrays = [a for part in pages.parts_of(folder, manifest, seen_pages) for a in part.arrays]
    arrays += (array for attrs in manifest.col_attrs.values() for array in attrs.values())
    return {array.path for array in arrays}


def _unneeded(folder: Folder, groups: list[str], needed: set[str]) -> list[str]:
    """Return the groups in which no node is needed, and the unneeded nodes in the other groups.

    There are such nodes if a later version shares only some of a part's columns and attributes.
    """
    in_use = set(map(posixpath.dirname, needed)).intersection(groups)
    with ThreadPoolExecutor(_THREADS if folder.is_remote else 1) as pool:
        listings = dict(zip(in_use, pool.map(folder.names, in_use), strict=True))
    nodes = (f"{group}/{name}" for group, names in listings.items() for name in names)
    unused = [node for node in nodes if node not in needed and PATH_IN_PARTS.fullmatch(node)]
    return [group for group in groups if group not in in_use] + unused


def _header_for_tombstone(folder: Folder, version: int) -> Header:
    """Read a version's header. If it is damaged, return one with the mode `UNKNOWN`.

    Its other fields, such as the write's name, then come from the backup if that can be read.
    """
    with contextlib.suppress(CorruptStoreError):
        return versions.read_header(folder, version)
    if backup := versions.read_backup_header(folder, version):
        return replace(backup, mode=UNKNOWN, is_expired=False)
    return Header(version, "", UNKNOWN, "", None)


def _expire(folder: Folder, headers: Iterable[Header]) -> None:
    """Replace the backups and the manifests of some versions by tombstones."""
    for header in headers:
        # The backup first: after a crash between the two, the next vacuum sees a version that has
        # not expired, and replaces both.
        for node in (versions.backup_node, versions.version_node):
            json_files.replace(folder, node(header.version), json_files.sealed(header.tombstone()))


def _repair_backups(folder: Folder, kept: list[int]) -> None:
    """Write missing backups, and rewrite those of the kept versions in case they are damaged."""
    missing = set(range(1, max(kept, default=0))) - set(versions.numbers_in(folder, "backups"))
    for version in sorted({*missing, *kept}, reverse=True):
        versions.back_up(folder, version)
    if kept:
        enable_backups(folder)


def _delete(folder: Folder, keys: Iterable[str]) -> None:
    for key in keys:
        with _explain_if_denied(f"delete {folder}/{key}"):
            folder.delete(key)


@contextlib.contextmanager
def _explain_if_denied(action: str) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise PermissionError(
            f"The vacuum is not allowed to {action} ({error}). The versions that it keeps are "
            "intact. Run it again with that permission."
        ) from error


def _retry_if_full(step: Callable[[], None], free_space: Callable[[], None]) -> None:
    """Run `step`. If the disk or the quota is full, call `free_space` and run `step` again."""
    try:
        step()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        free_space()
        step()
