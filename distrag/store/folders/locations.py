"""Turn a store's path or URL into a `Folder`, and a `Folder` into a canonical address."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from distrag.store.folders.base import Folder
from distrag.store.folders.local import LocalFolder

_ALIASES = {"s3a": "s3", "gcs": "gs", "az": "abfs", "ssh": "sftp"}


def folder_at(
    url: str | os.PathLike[str],
    storage_options: Mapping[str, Any] | None = None,
    *,
    is_durable: bool = True,
) -> Folder:
    """Return the folder at a local path, or at an fsspec URL with its options. Nothing is read."""
    path = re.sub("^(file|local)://", "", os.fspath(url))
    if "://" in path:
        from distrag.store.folders.remote import RemoteFolder  # fsspec is slow to import

        return RemoteFolder(path, storage_options or {})
    if storage_options:
        raise ValueError(
            f"Expected a URL such as 's3://bucket/x.zarr' with storage_options, got the path "
            f"{path!r}."
        )
    return LocalFolder(Path(path).expanduser().resolve(), is_durable)


def address_of(folder: Folder) -> str:
    """Return a string that is equal for different spellings of one store's location.

    It leaves out an fsspec cache prefix, and uses one name for each protocol (``s3`` for ``s3a``).
    """
    plain = str(folder_at(re.sub(r"^\w*cache::", "", str(folder))))
    protocol, is_url, path = plain.partition("://")
    return f"{_ALIASES.get(protocol, protocol)}://{path.lstrip('/')}" if is_url else plain
