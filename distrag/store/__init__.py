"""The Zarr store: its versions, and reading and writing one partition. Nothing here uses Dask.

``manifest.py`` and ``part.py`` describe what a version consists of, ``partition.py`` reads and
writes its parts, and ``write.py`` explains how a new version is published safely.
``docs/format.md`` specifies the files.
"""

from distrag.store.codecs import Codec
from distrag.store.errors import (
    ClampingWarning,
    ConflictError,
    CorruptStoreError,
    ExpiredVersionError,
)
from distrag.store.folders.base import Folder
from distrag.store.folders.locations import address_of, folder_at
from distrag.store.history import Version
from distrag.store.manifest import Manifest
from distrag.store.pages import parts_of
from distrag.store.part import Part
from distrag.store.partition import (
    Depth,
    read_partition,
    read_row_splits,
    with_col_attrs,
)
from distrag.store.vacuum import Vacuumed
from distrag.store.versions import open_version
from distrag.store.write import Write

__all__ = [
    "ClampingWarning",
    "Codec",
    "ConflictError",
    "CorruptStoreError",
    "Depth",
    "ExpiredVersionError",
    "Folder",
    "Manifest",
    "Part",
    "Vacuumed",
    "Version",
    "Write",
    "address_of",
    "folder_at",
    "open_version",
    "parts_of",
    "read_partition",
    "read_row_splits",
    "with_col_attrs",
]
