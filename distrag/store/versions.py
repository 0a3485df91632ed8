"""Telling a store from anything else, and finding its versions."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from numbers import Integral
from typing import Any

from distrag.store import documents
from distrag.store.errors import CorruptStoreError, ExpiredVersionError, NewerFormatError
from distrag.store.folder import TEMPORARY_PREFIX, Folder
from distrag.store.manifest import FORMAT_VERSION, Heading, Manifest

ROOT = documents.group(distrag="store")


def version_node(version: int) -> str:
    """Return the group whose attributes are a version's manifest."""
    return f"versions/{version:010d}"


def is_store(folder: Folder) -> bool:
    """Tell whether distrag made this folder, even if no write to it has finished."""
    try:
        root = documents.read(folder, "")
    except CorruptStoreError:
        root = None
    match root:
        case {"zarr_format": 3, "node_type": "group", "attributes": {"distrag": "store"}}:
            return True
    if folder.exists(version_node(1)):
        raise folder.damaged(documents.METADATA, "is missing or changed")
    return False


def claim(folder: Folder, *, is_single_writer: bool) -> None:
    """Make `folder` a store that can be written to, or raise and leave it as it is."""
    # Listed before the check: a writer racing with us makes the root's metadata first.
    is_new = all(name.startswith(TEMPORARY_PREFIX) for name in folder.names())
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
        folder.replace(documents.METADATA, documents.canonical(ROOT))
    for group in ("versions", "parts", "writes"):
        if not folder.exists(key := f"{group}/{documents.METADATA}"):
            folder.replace(key, documents.canonical(documents.group()))


def version_numbers(folder: Folder) -> list[int]:
    """Return those that are taken, in order."""
    return sorted(int(name) for name in folder.names("versions") if name.isdecimal())


def latest_version(folder: Folder) -> int:
    """Return the highest version number, or 0 if there is none."""
    return max(version_numbers(folder), default=0)


def checked_latest(folder: Folder) -> int:
    """Return the highest version number of what must be a store with a version."""
    if not folder.exists():
        raise FileNotFoundError(f"Expected a distrag store at {folder}, but nothing is there.")
    if not is_store(folder):
        raise ValueError(
            f"Expected a distrag store at {folder}, but it is some other file or folder. Stores "
            "are made by to_zarr."
        )
    latest = latest_version(folder)
    if not latest:
        raise FileNotFoundError(
            f"The store {folder} has no version, since no write to it has finished. "
            "Run to_zarr again, with resume=True to keep what was written; or delete the folder."
        )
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
        if (now := latest_version(folder)) == latest:
            raise
        return read_latest(folder, now)


def read_manifest(folder: Folder, version: int) -> Manifest:
    """Read the manifest of a version that was published."""
    with _content_of(folder, version) as content:
        if Heading.from_json(content).is_expired:
            raise _expired(folder, version)
        return Manifest.from_json(content)


def read_heading(folder: Folder, version: int) -> Heading:
    """Read what a version tells even once it has expired."""
    with _content_of(folder, version) as content:
        return Heading.from_json(content)


@contextlib.contextmanager
def reading_version(folder: Folder, version: int) -> Iterator[None]:
    """Put a failure in the block down to a vacuum, if the version has expired."""
    try:
        yield
    except OSError as error:
        if not folder.exists(documents.METADATA):
            raise FileNotFoundError(
                f"This worker cannot see the store {folder}. Every worker needs it at the same "
                "path, on a shared file system, or on a server; or else it has been removed."
            ) from error
        with contextlib.suppress(CorruptStoreError):
            if read_heading(folder, version).is_expired:
                raise _expired(folder, version) from None
        raise


def _expired(folder: Folder, version: int) -> ExpiredVersionError:
    return ExpiredVersionError(
        f"Version {version} of {folder} has expired: a vacuum removed it. Open a later one."
    )


@contextlib.contextmanager
def _content_of(folder: Folder, version: int) -> Iterator[Any]:
    """Yield a manifest's JSON, and name its file in what goes wrong with it."""
    key = f"{version_node(version)}/{documents.METADATA}"
    content = documents.read_sealed(folder, version_node(version))
    try:
        if (found := Heading.from_json(content).version) != version:
            raise folder.damaged(key, f"is the manifest of version {found}")
        yield content
    except NewerFormatError as error:
        raise ValueError(
            f"{folder}/{key} uses {error}, which this distrag (format version "
            f"{FORMAT_VERSION}) cannot read. Upgrade distrag."
        ) from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise folder.damaged(key, f"is no valid manifest ({error})") from None
