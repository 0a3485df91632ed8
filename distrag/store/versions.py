"""Recognise a store, and list, read and publish its versions.

Version n is the manifest at ``versions/<n>``. Its backup, at ``backups/<n>``, is written only after
the version is published. A backup without its version therefore always means that the version has
been lost, and never that a writer is slow or was killed.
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
from distrag.store.manifest import EMPTY, FORMAT_VERSION, Header, Manifest
from distrag.store.part import MALFORMED

_NUMBER = re.compile("[0-9]{10}")


def version_node(version: int) -> str:
    """Return the path of the Zarr group whose attributes hold a version's manifest."""
    return f"versions/{version:010d}"


def backup_node(version: int) -> str:
    """Return the path of the Zarr group whose attributes hold the backup of a manifest."""
    # "backups" sorts before "parts" and "versions", so an interrupted copy of a store tends to have
    # the backups, which reveal what it lacks.
    return f"backups/{version:010d}"


def is_blank(folder: Folder) -> bool:
    """Return whether a folder is missing, empty, or holds only distrag's temporary files."""
    return all(name.startswith(TEMPORARY_PREFIX) for name in folder.names())


def is_store(folder: Folder) -> bool:
    """Return whether a folder is a distrag store, even one to which no write has finished.

    Raises `CorruptStoreError` if it has a version 1 but its root metadata is missing or changed.
    """
    with contextlib.suppress(CorruptStoreError):
        match json_files.read(folder, ""):
            case {"zarr_format": 3, "node_type": "group", "attributes": {"distrag": "store"}}:
                return True
    if folder.exists(version_node(1)) or folder.exists(backup_node(1)):
        raise folder.damaged(json_files.METADATA, "is missing or changed")
    return False


def require_store(folder: Folder) -> None:
    """Raise unless a folder is a store, or is blank, as a first write that died early leaves it."""
    if not (folder.exists() and is_blank(folder)):
        _require_root(folder)


def numbers_in(folder: Folder, group: str) -> list[int]:
    """Return the version numbers in a group, such as ``"versions"``, in any order."""
    return list(map(int, filter(_NUMBER.fullmatch, folder.names(group))))


def version_numbers(folder: Folder) -> list[int]:
    """Return the numbers in use, sorted. They include expired versions, and lost ones' backups."""
    return sorted({*numbers_in(folder, "backups"), *numbers_in(folder, "versions")} - {0})


def latest_version(folder: Folder, known: int = 0) -> int:
    """Return the highest version number, or 0 if there is none.

    If the caller has seen the version `known`, only the numbers after it are tried. Unlike a
    listing, that takes no longer in a store with many versions.
    """
    if not known:
        return max([0, *numbers_in(folder, "backups"), *numbers_in(folder, "versions")])
    while folder.exists(version_node(known + 1)) or folder.exists(backup_node(known + 1)):
        known += 1
    return known


def checked_latest(folder: Folder) -> int:
    """Return the highest version number. Raise if the folder is not a store or has no version."""
    if not folder.is_remote:  # At a URL, a sealed manifest is proof enough, and saves a request.
        _require_root(folder)
    if not (latest := latest_version(folder)):
        _require_root(folder)
        raise _no_version_error(folder)
    return latest


def open_version(folder: Folder, version: int | None = None) -> Manifest:
    """Check that a folder is a store, and read the manifest of a version, by default the latest."""
    latest = checked_latest(folder)
    if version is None:
        return read_latest(folder, latest)
    if not (isinstance(version, Integral) and 1 <= version <= latest):
        raise ValueError(f"Expected a version of {folder} from 1 to {latest}, got {version!r}.")
    return read_manifest(folder, version)


def read_latest(folder: Folder, latest: int) -> Manifest:
    """Read the manifest of version `latest` or, if a vacuum has expired it, of the new latest.

    Raises `NoVersionError` if the latest is the placeholder that a vacuum puts in an empty store.
    """
    try:
        return read_manifest(folder, latest)
    except ExpiredVersionError:
        if (current := latest_version(folder)) != latest:
            return read_latest(folder, current)
        if read_header(folder, latest).mode == EMPTY:
            raise _no_version_error(folder) from None
        raise


def read_manifest(folder: Folder, version: int) -> Manifest:
    """Read a version's manifest, or raise `ExpiredVersionError` or `CorruptStoreError`."""
    with _manifest_json(folder, version) as content:
        if Header.from_json(content).is_expired:
            raise _expired_error(folder, version)
        return Manifest.from_json(content)


def read_header(folder: Folder, version: int) -> Header:
    """Read the header of a version's manifest. This works for an expired version too."""
    with _manifest_json(folder, version) as content:
        return Header.from_json(content)


def read_backup_header(folder: Folder, version: int) -> Header | None:
    """Read the header of a version's backup, or return None if that is missing or damaged."""
    try:
        with _manifest_json(folder, version, from_backup=True) as content:
            return Header.from_json(content)
    except CorruptStoreError:
        return None


def publish(folder: Folder, content: dict[str, Any], staging: str) -> bool:
    """Atomically create the version with this manifest. Return False if its number is taken.

    `staging` is the folder in which the file may be prepared.
    """
    try:
        return json_files.publish(folder, version_node(content["version"]), content, staging)
    except Exception:
        # The version may exist despite the error, and raising would make the user write it twice.
        with contextlib.suppress(Exception):
            if read_header(folder, content["version"]).write == content["write"]:
                return True
        raise


def back_up(folder: Folder, version: int) -> None:
    """Copy a version's manifest, or its tombstone if it has expired, to ``backups/``."""
    content = folder.read(json_files.key_of(version_node(version)))
    folder.replace(json_files.key_of(backup_node(version)), content)


@contextlib.contextmanager
def reading_version(folder: Folder, version: int) -> Iterator[None]:
    """Wrap reads of a version's parts, and replace an `OSError` by its real cause, if known.

    That is `FileNotFoundError` if this process cannot see the store at all, and
    `ExpiredVersionError` if a vacuum has expired the version.
    """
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
                raise _expired_error(folder, version) from None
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


def _no_version_error(folder: Folder) -> NoVersionError:
    return NoVersionError(
        f"The store {folder} has no version, since no write to it has finished. Run to_zarr "
        "again, with resume=True to keep what was written; or free the space with "
        "vacuum(abandon=True)."
    )


def _expired_error(folder: Folder, version: int) -> ExpiredVersionError:
    return ExpiredVersionError(
        f"Version {version} of {folder} has expired: a vacuum removed it. Open a later one."
    )


@contextlib.contextmanager
def _manifest_json(folder: Folder, version: int, from_backup: bool = False) -> Iterator[Any]:
    """Yield a manifest's JSON, and add the file's name to parsing errors in the block."""
    key = json_files.key_of(node := backup_node(version) if from_backup else version_node(version))
    try:
        content = json_files.read_sealed(folder, node)
    except CorruptStoreError as error:
        if from_backup or not read_backup_header(folder, version):
            raise
        raise CorruptStoreError(
            f"{str(error).removesuffix(ADVICE_ON_DAMAGE)}To restore it, copy the folder "
            f"{backup_node(version)} into the store's folder 'versions', and likewise for any "
            "other version that is lost. If the store is an interrupted copy, copy it again. To "
            "give the version up, open an earlier one with version=, write that back with "
            "mode='w', and vacuum."
        ) from None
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
        raise folder.damaged(key, f"is not a valid manifest ({error})") from None
