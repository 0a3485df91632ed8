"""List the versions of a store, and check their files for damage."""

from __future__ import annotations

import contextlib
import datetime
import math
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from distrag.device import Device, memory_bytes
from distrag.store import json_files, versions
from distrag.store.codecs import Codec
from distrag.store.errors import CorruptStoreError, ExpiredVersionError
from distrag.store.folders.base import Folder
from distrag.store.manifest import Manifest
from distrag.store.part import Part
from distrag.store.partition import read_partition
from distrag.store.stored_array import read_array


@dataclass(frozen=True, kw_only=True)
class Version:
    """A summary of one version of a store, as `Store.versions` returns it."""

    number: int
    """The number to pass as ``version=``. Versions count from 1."""
    mode: str
    """The ``mode`` of the write that published it, or ``"compact"`` or ``"vacuum"``."""
    published: datetime.datetime | None
    """When it was published, by the writer's clock; None if the store does not say."""
    rows: int
    partitions: int
    codecs: tuple[Codec, ...]
    """The distinct codecs of its partitions."""


def summarize(manifest: Manifest) -> Version:
    """Return the summary of a version that users see."""
    totals = manifest.totals
    return Version(
        number=manifest.version,
        mode=manifest.mode,
        published=manifest.published,
        rows=totals.rows,
        partitions=totals.parts,
        codecs=totals.codecs,
    )


def manifests(folder: Folder, problems: list[str] | None = None) -> Iterator[Manifest]:
    """Yield the manifests of the versions that have not expired, newest first.

    A damaged or missing one raises `CorruptStoreError`, unless there is a list of `problems` to
    which its message can be added.
    """
    versions.require_store(folder)
    versions.checked_latest(folder)
    numbers = versions.version_numbers(folder)
    # Numbers have no gaps, so also try the first of any gap, which reports it as missing.
    successors = {number + 1 for number in [0, *numbers[:-1]]}
    for version in sorted({*numbers, *successors}, reverse=True):
        read = versions.read_latest if version == numbers[-1] else versions.read_manifest
        with collect_damage(problems):
            yield read(folder, version)


@contextlib.contextmanager
def collect_damage(problems: list[str] | None) -> Iterator[None]:
    """Catch a `CorruptStoreError` and add its message to `problems`; with None, re-raise it.

    An `ExpiredVersionError` is no damage, and just ends the block.
    """
    try:
        yield
    except ExpiredVersionError:
        pass
    except CorruptStoreError as error:
        if problems is None:
            raise
        problems.append(str(error))


def check_backup(folder: Folder, version: int) -> list[str]:
    """Return a message if a version's backup is damaged, and else an empty list.

    A missing backup is no damage, since a writer may be killed just after it publishes.
    """
    key = json_files.key_of(versions.backup_node(version))
    if folder.exists(key) and not versions.read_backup_header(folder, version):
        return [f"{folder}/{key} is damaged. It is a backup, which a vacuum writes again."]
    return []


def check_part(folder: Folder, version: int, part: Part, device: Device) -> list[str]:
    """Read all of a part. Return a message about its first damaged file, or an empty list."""
    problems: list[str] = []
    with collect_damage(problems), versions.reading_version(folder, version):
        for group in {posixpath.dirname(array.path) for array in part.arrays}:
            json_files.require(folder, group, json_files.group())
        for column in (part, *part.fields.values()):
            _read_all(folder, column, device)
    return problems


def _read_all(folder: Folder, part: Part, device: Device) -> None:
    max_bytes, values = memory_bytes(device) // 8, part.values
    frame_bytes = math.prod(values.shape[1:]) * np.dtype(values.dtype).itemsize if values else 0
    if not values or values.shape[0] * frame_bytes <= max_bytes:
        read_partition(folder, part, device=device)
        return
    # Pieces verify every checksum too, but not that row splits and indices are in range.
    step = max(max_bytes // max(frame_bytes, 8), 1)
    for array in part.arrays:
        for start in range(0, size := array.shape[0], step):
            read_array(folder, array, start, min(start + step, size))
