"""What each version of a store holds, and checking it."""

from __future__ import annotations

import datetime
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from distrag.device import Device
from distrag.store.codecs import Codec
from distrag.store.errors import CorruptStoreError, ExpiredVersionError
from distrag.store.folder import Folder
from distrag.store.manifest import Manifest, Part
from distrag.store.partition import Depth, read_partition
from distrag.store.versions import checked_latest, read_manifest


@dataclass(frozen=True)
class Version:
    """One version of a store."""

    number: int
    mode: str
    """That of the write which published it."""
    published: datetime.datetime | None
    rows: int
    partitions: int
    codecs: tuple[Codec, ...]
    """Each that some partition has."""

    @classmethod
    def of(cls, manifest: Manifest) -> Version:
        """Summarise a manifest."""
        parts = manifest.parts
        rows, codecs = sum(p.sizes[0] for p in parts), tuple(dict.fromkeys(p.codec for p in parts))
        return cls(manifest.version, manifest.mode, manifest.published, rows, len(parts), codecs)


def manifests(folder: Folder, problems: list[str] | None = None) -> Iterator[Manifest]:
    """Yield those that have not expired, oldest first. Damage is an error, or joins `problems`."""
    for version in range(1, checked_latest(folder) + 1):
        try:
            yield read_manifest(folder, version)
        except ExpiredVersionError:
            continue
        except CorruptStoreError as error:
            if problems is None:
                raise
            problems.append(str(error))


def problems_of(read: Callable[..., object], *arguments: Any) -> list[str]:
    """Return the damage that a read meets, if any."""
    try:
        read(*arguments)
    except CorruptStoreError as error:
        return [str(error)]
    return []


def check_part(folder: Folder, part: Part, device: Device) -> list[str]:
    """Read all of a part, and return its first damage, if any."""
    rows = range(part.sizes[0])
    return problems_of(read_partition, folder, part, rows, Depth.VALUES, part.row_attrs, device)
