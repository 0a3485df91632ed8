"""What each version of a store holds, and checking it."""

from __future__ import annotations

import contextlib
import datetime
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from distrag.device import Device, memory_bytes
from distrag.store import json_files
from distrag.store.codecs import Codec
from distrag.store.errors import CorruptStoreError, ExpiredVersionError
from distrag.store.folders.base import Folder
from distrag.store.manifest import Manifest, Part
from distrag.store.partition import Depth, read_partition
from distrag.store.stored_array import read_array
from distrag.store.versions import (
    backup_node,
    checked_latest,
    read_header,
    read_latest,
    read_manifest,
    reading_version,
    version_numbers,
)


@dataclass(frozen=True, kw_only=True)
class Version:
    """One version of a store."""

    number: int
    mode: str
    """That of the write which published it, or ``"compact"`` or ``"vacuum"``."""
    published: datetime.datetime | None
    rows: int
    partitions: int
    codecs: tuple[Codec, ...]
    """Each that some partition has."""

    @classmethod
    def _of(cls, manifest: Manifest) -> Version:
        """Summarise a manifest."""
        parts = manifest.parts
        rows, codecs = sum(p.sizes[0] for p in parts), tuple(dict.fromkeys(p.codec for p in parts))
        return cls(
            number=manifest.version,
            mode=manifest.mode,
            published=manifest.published,
            rows=rows,
            partitions=len(parts),
            codecs=codecs,
        )


def manifests(folder: Folder, problems: list[str] | None = None) -> Iterator[Manifest]:
    """Yield those that have not expired, oldest first. Damage is an error, or joins `problems`."""
    checked_latest(folder)
    numbers = version_numbers(folder)
    after_gaps = {number + 1 for number in [0, *numbers[:-1]]}  # which are missing, if not listed
    for version in sorted({*numbers, *after_gaps}):
        with noting_damage(problems):
            yield (read_latest if version == numbers[-1] else read_manifest)(folder, version)


@contextlib.contextmanager
def noting_damage(problems: list[str] | None) -> Iterator[None]:
    """End the block at damage, which is noted if there is a list, or at a version that is gone."""
    try:
        yield
    except ExpiredVersionError:
        pass
    except CorruptStoreError as error:
        if problems is None:
            raise
        problems.append(str(error))


def check_backup(folder: Folder, version: int) -> list[str]:
    """Return the damage to a version's backup, if any. A killed writer may have left none."""
    if folder.exists(key := f"{backup_node(version)}/{json_files.METADATA}"):
        try:
            read_header(folder, version, from_backup=True)
        except CorruptStoreError:
            return [f"{folder}/{key} is damaged. It is a backup, which a vacuum writes again."]
    return []


def check_part(folder: Folder, version: int, part: Part, device: Device) -> list[str]:
    """Read all of a part, and return its first damage, if any."""
    problems: list[str] = []
    with noting_damage(problems), reading_version(folder, version):
        rows, most = range(part.sizes[0]), memory_bytes(device) // 8
        frame_bytes = math.prod(part.values.shape[1:]) * np.dtype(part.values.dtype).itemsize
        if part.values.shape[0] * frame_bytes <= most:
            read_partition(folder, part, rows, Depth.VALUES, part.row_attrs, device)
        else:  # which tells as much of the files, if less of what they mean
            step = max(most // max(frame_bytes, 8), 1)
            for array in part.arrays:
                for start in range(0, size := array.shape[0], step):
                    read_array(folder, array, start, min(start + step, size))
    return problems
