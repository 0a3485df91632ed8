"""Telling a store from anything else, and finding and publishing its versions.

Each manifest has a backup, which is written only after the version is published. So a backup
without its version means a loss, and never a writer that is slow or was killed.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from numbers import Integral
from typing import Any

from distrag.store import json_files
from distrag.store.errors import (
    CorruptStoreError,
    ExpiredVersionError,
    NewerFormatError,
    NoVersionError,
)
from distrag.store.folders.base import ADVICE_ON_DAMAGE, TEMPORARY_PREFIX, Folder
from distrag.store.manifest import EMPTY, FORMAT_VERSION, MALFORMED, Header, Manifest

ROOT = json_files.group(distrag="store")


def version_node(version: int) -> str:
    """Return the group whose attributes are a version's manifest."""
    return f"versions/{version:010d}"


def backup_node(version: int) -> str:
    """Return the group whose attributes are the backup of a version's manifest."""
    return f"backups/{version:010d}"  # which sorts first, so a copy that breaks off early has it


def is_blank(folder: Folder) -> bool:
    """Tell whether a folder is missing, or holds nothing but temporary files."""
    return all(name.startswith(TEMPORARY_PREFIX) for name in folder.names())


def is_store(folder: Folder) -> bool:
    """Tell whether distrag made this folder, even if no write to it has finished."""
    try:
        root = json_files.read(folder, "")
    except CorruptStoreError:
        root = None
    match root:
        case {"zarr_format": 3, "node_type": "group", "attributes": {"distrag": "store"}}:
            return True
    if folder.exists(version_node(1)) or folder.exists(backup_node(1)):
        raise folder.damaged(json_files.METADATA, "is missing or changed")
    return False


def require_store(folder: Folder) -> None:
    """Raise unless this is a store, or what is left of a first write that got nowhere."""
    if not (folder.exists() and is_blank(folder)):
        _require_root(folder)


def version_numbers(folder: Folder) -> list[int]:
    """Return those that are taken, in order. A lost version's is among them if it has a backup."""
    return sorted({*backup_numbers(folder), *_numbers_in(folder, "versions")} - {0})


def backup_numbers(folder: Folder) -> list[int]:
    """Return the versions that have a backup."""
    return _numbers_in(folder, "backups")


def latest_version(folder: Folder) -> int:
    """Return the highest version number, or 0 if there is none."""
    return max(version_numbers(folder), default=0)


def checked_latest(folder: Folder) -> int:
    """Return the highest version number of what must be a store with a version."""
    _require_root(folder)
    if not (latest := latest_version(folder)):
        raise _no_version(folder)
    return latest


def open_version(folder: Folder, version: int | None = None) -> Manifest:
    """Read the manifest of a version, by default the latest."""
    latest = checked_latest(folder)
    if version is None:
        return read_latest(folder, latest)
    if not (isinstance(version, Integral) and 1 <= version <= latest):
        raise ValueError(f"Expected a version of {folder} from 1 to {latest}, got {version!r}.")
    return read_manifest(folder, version)


def read_latest(folder: Folder, latest: int) -> Manifest:
    """Read the version that was just the latest; if it has expired since, the one that is now."""
    try:
        return read_manifest(folder, latest)
    except ExpiredVersionError:
        if (now := latest_version(folder)) != latest:
            return read_latest(folder, now)
        if read_header(folder, latest).mode == EMPTY:
            raise _no_version(folder) from None
        raise


def read_manifest(folder: Folder, version: int) -> Manifest:
    """Read the manifest of a version that was published."""
    with _content_of(folder, version) as content:
        if Header.from_json(content).is_expired:
            raise _expired(folder, version)
        return Manifest.from_json(content)


def read_header(folder: Folder, version: int, *, from_backup: bool = False) -> Header:
    """Read what a version tells even once it has expired."""
    with _content_of(folder, version, from_backup) as content:
        return Header.from_json(content)


def publish(folder: Folder, content: dict[str, Any], staging: str) -> bool:
    """Make a manifest its version, and return False if that number is taken."""
    try:
        return json_files.publish(folder, version_node(content["version"]), content, staging)
    except Exception:
        # The failure may have come after the deciding step. Raising then would invite a repeat.
        with contextlib.suppress(Exception):
            if read_header(folder, content["version"]).write == content["write"]:
                return True
        raise


def back_up(folder: Folder, version: int) -> None:
    """Copy a published manifest, or its tombstone, to its backup."""
    content = folder.read(f"{version_node(version)}/{json_files.METADATA}")
    folder.replace(f"{backup_node(version)}/{json_files.METADATA}", content)


@contextlib.contextmanager
def reading_version(folder: Folder, version: int) -> Iterator[None]:
    """Put a failure in the block down to a vacuum, if the version has expired."""
    try:
        yield
    except OSError as error:
        if not folder.exists(json_files.METADATA):
            raise FileNotFoundError(
                f"This worker cannot see the store {folder}. Every worker needs it at the same "
                "path, on a shared file system, or on a server; or else it has been removed."
            ) from error
        with contextlib.suppress(CorruptStoreError):
            if read_header(folder, version).is_expired:
                raise _expired(folder, version) from None
        raise


def _require_root(folder: Folder) -> None:
    if is_store(folder):
        return
    if not folder.exists():
        raise FileNotFoundError(f"Expected a distrag store at {folder}, but nothing is there.")
    raise ValueError(
        f"Expected a distrag store at {folder}, but it is some other file or folder. Stores "
        "are made by to_zarr."
    )


def _numbers_in(folder: Folder, group: str) -> list[int]:
    return [int(name) for name in folder.names(group) if re.fullmatch("[0-9]{10}", name)]


def _no_version(folder: Folder) -> NoVersionError:
    return NoVersionError(
        f"The store {folder} has no version, since no write to it has finished. Run to_zarr "
        "again, with resume=True to keep what was written; or free the room with "
        "vacuum(abandon=True)."
    )


def _expired(folder: Folder, version: int) -> ExpiredVersionError:
    return ExpiredVersionError(
        f"Version {version} of {folder} has expired: a vacuum removed it. Open a later one."
    )


@contextlib.contextmanager
def _content_of(folder: Folder, version: int, from_backup: bool = False) -> Iterator[Any]:
    """Yield a manifest's JSON, and name its file in what goes wrong with it."""
    node = backup_node(version) if from_backup else version_node(version)
    key = f"{node}/{json_files.METADATA}"
    try:
        content = json_files.read_sealed(folder, node)
    except CorruptStoreError as error:
        if from_backup or not _has_backup(folder, version):
            raise
        raise _recoverable(folder, version, error) from None
    try:
        if (found := Header.from_json(content).version) != version:
            raise folder.damaged(key, f"is the manifest of version {found}")
        yield content
    except NewerFormatError as error:
        raise ValueError(
            f"{folder}/{key} uses {error}, which this distrag (format version "
            f"{FORMAT_VERSION}) cannot read. Upgrade distrag."
        ) from None
    except MALFORMED as error:
        raise folder.damaged(key, f"is no valid manifest ({error})") from None


def _has_backup(folder: Folder, version: int) -> bool:
    with contextlib.suppress(CorruptStoreError):
        read_header(folder, version, from_backup=True)
        return True
    return False


def _recoverable(folder: Folder, version: int, damage: CorruptStoreError) -> CorruptStoreError:
    return CorruptStoreError(
        f"{str(damage).removesuffix(ADVICE_ON_DAMAGE)}To restore it, copy the folder "
        f"{backup_node(version)} into the store's folder 'versions', and likewise for any "
        "other version that is lost. If the store is a copy that broke off, copy it again. To give "
        "the version up, open an earlier one with version=, write that back with mode='w', and "
        "vacuum."
    )
