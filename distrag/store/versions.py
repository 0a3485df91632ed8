"""Telling a store from anything else, and finding its versions."""

from __future__ import annotations

from numbers import Integral

from distrag.store import documents
from distrag.store.errors import CorruptStoreError, ExpiredVersionError, NewerFormatError
from distrag.store.folder import Folder
from distrag.store.manifest import FORMAT_VERSION, Manifest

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


def latest_version(folder: Folder) -> int:
    """Return the highest version number, or 0 if there is none."""
    return max((int(name) for name in folder.names("versions") if name.isdecimal()), default=0)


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
            "Run to_zarr again."
        )
    return latest


def open_version(folder: Folder, version: int | None = None) -> Manifest:
    """Read the manifest of a version, by default the latest."""
    latest = checked_latest(folder)
    if version is not None and not (isinstance(version, Integral) and 1 <= version <= latest):
        raise ValueError(f"Expected a version of {folder} from 1 to {latest}, got {version!r}.")
    return read_manifest(folder, latest if version is None else version)


def read_manifest(folder: Folder, version: int) -> Manifest:
    """Read the manifest of a version that was published."""
    key = f"{version_node(version)}/{documents.METADATA}"
    content = documents.read_sealed(folder, version_node(version))
    if isinstance(content, dict) and content.get("expired"):
        raise ExpiredVersionError(f"Version {version} of {folder} has expired. Open a later one.")
    try:
        manifest = Manifest.from_json(content)
    except NewerFormatError as error:
        raise ValueError(
            f"{folder}/{key} uses {error}, which this distrag (format version "
            f"{FORMAT_VERSION}) cannot read. Upgrade distrag."
        ) from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise folder.damaged(key, f"is no valid manifest ({error})") from None
    if manifest.version != version:
        raise folder.damaged(key, f"is the manifest of version {manifest.version}")
    return manifest
