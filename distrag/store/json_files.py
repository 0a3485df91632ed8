"""The store's JSON files. Each is the ``zarr.json`` of a group or an array."""

from __future__ import annotations

import json
import posixpath
from typing import Any

import google_crc32c

from distrag.store.folders.base import Folder

METADATA = "zarr.json"


def canonical(document: Any) -> bytes:
    """Serialise a document in the one way that its checksum is defined on."""
    return json.dumps(document, sort_keys=True, separators=(",", ":")).encode("ascii")


def group(**attributes: Any) -> dict[str, Any]:
    """Return the metadata of a Zarr group."""
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}


def sealed(content: Any) -> dict[str, Any]:
    """Return the metadata of a group that carries `content` and its checksum."""
    return group(distrag=content, crc32c=google_crc32c.value(canonical(content)))


def publish(folder: Folder, node: str, content: Any, staging: str) -> bool:
    """Make a sealed group at one stroke, unless another writer has."""
    return folder.create_if_absent(
        f"{node}/{METADATA}", canonical(sealed(content)), staging=staging
    )


def read(folder: Folder, node: str) -> Any:
    """Read the metadata of a group or an array."""
    content = folder.read(key := posixpath.join(node, METADATA))
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        raise folder.damaged(key, "is not valid JSON") from None


def read_sealed(folder: Folder, node: str) -> Any:
    """Read what `sealed` wrapped."""
    match document := read(folder, node):
        case {"attributes": {"distrag": content}} if document == sealed(content):
            return content
    raise folder.damaged(f"{node}/{METADATA}", "fails its checksum")


def require(folder: Folder, node: str, expected: Any) -> None:
    """Check metadata that distrag can derive, but on which other Zarr readers depend."""
    if read(folder, node) != expected:
        raise folder.damaged(f"{node}/{METADATA}", "does not match the manifest")
