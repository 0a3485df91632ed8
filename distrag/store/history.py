"""What each version of a store holds, and checking it."""

from __future__ import annotations

import contextlib
import datetime
from collections.abc import Iterator
from dataclasses import dataclass

from distrag.device import Device
from distrag.store.codecs import Codec
from distrag.store.errors import CorruptStoreError, ExpiredVersionError
from distrag.store.folder import Folder
from distrag.store.manifest import Manifest, Part
from distrag.store.partition import Depth, read_partition
from distrag.store.versions import read_latest, read_manifest, reading_version, version_numbers


@dataclass(frozen=True)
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
    def of(cls, manifest: Manifest) -> Version:
        """Summarise a manifest."""
        parts = manifest.parts
        rows, codecs = sum(p.sizes[0] for p in parts), tuple(dict.fromkeys(p.codec for p in parts))
        return cls(manifest.version, manifest.mode, manifest.published, rows, len(parts), codecs)


def manifests(folder: Folder, problems: list[str] | None = None) -> Iterator[Manifest]:
    """Yield those that have not expired, oldest first. Damage is an error, or joins `problems`."""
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


def check_part(folder: Folder, version: int, part: Part, device: Device) -> list[str]:
    """Read all of a part, and return its first damage, if any."""
    problems: list[str] = []
    with noting_damage(problems), reading_version(folder, version):
        read_partition(folder, part, range(part.sizes[0]), Depth.VALUES, part.row_attrs, device)
    return problems
