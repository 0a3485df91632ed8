"""An index of the names of writes, so that finding one reads no old manifests.

Just before a named write tries to publish version n, it creates the empty group
``names/<hash of the name>/<n>``. That is only a hint, since the write may then lose the number or
die, and the header of version n decides. But a version that has a name always has its hint.

The index is complete once ``names/zarr.json`` exists. Without that file, all headers are searched.
"""

from __future__ import annotations

import contextlib
import hashlib

from distrag.store import json_files, versions
from distrag.store.errors import CorruptStoreError
from distrag.store.folders.base import Folder

_IS_COMPLETE = json_files.key_of("names")


def candidates(folder: Folder, name: str) -> list[int] | None:
    """Return the versions that may have a name, or None if any may."""
    return versions.numbers_in(folder, _node(name)) if folder.exists(_IS_COMPLETE) else None


def add(folder: Folder, name: str, version: int) -> None:
    """Note that a version may have a name."""
    json_files.replace(folder, _node(name), json_files.group())
    json_files.publish(folder, f"{_node(name)}/{version:010d}", {}, staging="writes")


def complete(folder: Folder) -> None:
    """Build the index, unless it is complete already, or a damaged manifest hides a name."""
    if not folder.exists(_IS_COMPLETE):
        with contextlib.suppress(CorruptStoreError):
            for version in versions.version_numbers(folder):
                if (name := versions.read_header(folder, version).name) is not None:
                    add(folder, name, version)
            json_files.replace(folder, "names", json_files.group())


def _node(name: str) -> str:
    return f"names/{hashlib.sha256(name.encode(errors='surrogatepass')).hexdigest()[:32]}"
