"""Read and write a store's JSON files, each of which is the ``zarr.json`` of a Zarr node.

A *node* is a Zarr group or array, named by its path below the store's root. Manifests, write
records and receipts are *sealed* groups, whose attributes are ``{"distrag": content, "crc32c": n}``
with the content's checksum as ``n``.
"""

from __future__ import annotations

import json
import re
from typing import Any

import google_crc32c

from distrag.store.folders.base import Folder

METADATA = "zarr.json"

# What surrounds the content of a sealed group, when it is written in the canonical form.
_SEAL = re.compile(rb'\{"attributes":\{"crc32c":([1-9][0-9]{0,9}),"distrag":')
_END_OF_SEAL = b'},"node_type":"group","zarr_format":3}'


def key_of(node: str) -> str:
    """Return the key of a node's ``zarr.json``. The root's path is the empty string."""
    return f"{node}/{METADATA}" if node else METADATA


def canonical(document: Any) -> bytes:
    """Serialise JSON in the form that checksums are computed on: ASCII, sorted keys, no spaces."""
    text = json.dumps(document, sort_keys=True, separators=(",", ":"), check_circular=False)
    return text.encode("ascii")


def group(**attributes: Any) -> dict[str, Any]:
    """Return the metadata of a Zarr group."""
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}


def sealed(content: Any) -> dict[str, Any]:
    """Return the metadata of a group whose attributes hold `content` and its checksum."""
    return group(distrag=content, crc32c=google_crc32c.value(canonical(content)))


def write(folder: Folder, node: str, document: Any) -> None:
    """Write the metadata of a node that no reader knows of yet."""
    folder.write(key_of(node), canonical(document))


def replace(folder: Folder, node: str, document: Any) -> None:
    """Write or overwrite a node's metadata, so that readers see all of the change or none."""
    folder.replace(key_of(node), canonical(document))


def publish(folder: Folder, node: str, content: Any, staging: str) -> bool:
    """Atomically create a sealed group. Return False if another writer has created it first."""
    return folder.create_if_absent(key_of(node), canonical(sealed(content)), staging=staging)


def read(folder: Folder, node: str) -> Any:
    """Return a node's metadata. Raises `CorruptStoreError` if it is missing or is not JSON."""
    return _parsed(folder, node, folder.read(key_of(node)))


def read_sealed(folder: Folder, node: str) -> Any:
    """Return the content of a sealed group. Raises `CorruptStoreError` if its checksum is wrong."""
    text = folder.read(key_of(node))
    if (seal := _SEAL.match(text)) and text.endswith(_END_OF_SEAL):
        content = text[seal.end() : -len(_END_OF_SEAL)]
        if google_crc32c.value(content) == int(seal[1]):
            return _parsed(folder, node, content)
    # Another program may have laid the same JSON out differently.
    match document := _parsed(folder, node, text):
        case {"attributes": {"distrag": content}} if document == sealed(content):
            return content
    raise folder.damaged(key_of(node), "fails its checksum")


def require(folder: Folder, node: str, expected: Any) -> None:
    """Raise `CorruptStoreError` unless a node's metadata is as expected.

    distrag derives this metadata from the manifest, but other Zarr readers depend on the file.
    """
    if read(folder, node) != expected:
        raise folder.damaged(key_of(node), "does not match the manifest")


def _parsed(folder: Folder, node: str, text: bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise folder.damaged(key_of(node), "is not valid JSON") from None
