"""Looking after a store."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from distrag.arrays import join
from distrag.arrays.core.validation import at_least
from distrag.device import resolve_device
from distrag.graph.collections.base import collection_of
from distrag.graph.plans.read_store import Stored
from distrag.graph.runtime import config, lowering
from distrag.graph.runtime.calls import Call
from distrag.store import (
    CorruptStoreError,
    Depth,
    Folder,
    Manifest,
    Part,
    Vacuumed,
    Version,
    Write,
    col_attrs_in,
    folder_at,
    history,
    open_version,
    read_partition,
)
from distrag.store.folders.base import random_id
from distrag.store.initialize import claim, require_no_stray_parts
from distrag.store.vacuum import vacuum
from distrag.store.versions import reading_version, require_store
from distrag.store.write_records import COMPACT, Record

_MOST_PROBLEMS_SHOWN = 20


class Store:
    """A store with all its versions, by its path, or by its URL and fsspec's options for it."""

    def __init__(
        self, url: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        self._folder = folder_at(url, storage_options)
        require_store(self._folder)

    def __repr__(self) -> str:
        return f"<Store {self._folder}>"

    @property
    def nbytes(self) -> int:
        """The size of all its files."""
        return self._folder.size("")

    def versions(self) -> list[Version]:
        """Describe those that can be opened, oldest first."""
        return list(map(Version._of, history.manifests(self._folder)))

    def open(self, version: int | None = None) -> Any:
        """Return a version's collection; by default, the latest's."""
        return collection_of(Stored.open(self._folder, version))

    def verify(self, version: int | None = None) -> int:
        """Read every byte of one version, or of all, on the workers. Return the partitions read.

        `CorruptStoreError` names the first damaged file of each partition.
        """
        folder, problems = self._folder, list[str]()
        one = None if version is None else [open_version(folder, version)]
        # Each goes with the last version that has it, which a vacuum removes last.
        parts, columns = dict[str, tuple[int, Part]](), dict[str, Any]()
        for manifest in one or history.manifests(folder, problems):
            parts |= {repr(part): (manifest.version, part) for part in manifest.parts}
            arrays = {array.path: array for array in manifest.col_attrs.values()}
            columns |= col_attrs_in(folder, arrays, manifest.version).sources
            problems += history.check_backup(folder, manifest.version)
        if version is None:
            with history.noting_damage(problems):
                require_no_stray_parts(folder)
        for read in columns.values():
            with history.noting_damage(problems):
                read()
        token = random_id()  # no earlier result will do
        checks = [
            Call(("verify", token, index), _check, (folder, *own))
            for index, own in enumerate(parts.values())
        ]
        problems += [problem for own in lowering.run(checks, action="verify") for problem in own]
        if problems:
            shown = "\n".join(problems[:_MOST_PROBLEMS_SHOWN])
            raise CorruptStoreError(f"{len(problems):,} damaged file(s):\n{shown}")
        return len(parts)

    def compact(self, *, partition_size: int | str | None = None) -> Any:
        """Join small neighbouring partitions in a new version, and return its collection.

        Partitions with one codec are joined up to `partition_size`, with their codes unchanged.
        Others are not copied, and if none can be joined, nothing is published. Appends may run
        meanwhile, but one that is published first makes this raise `ConflictError`.
        """
        folder, old = self._folder, open_version(self._folder)
        groups = _runs(old, config.partition_bytes(partition_size))
        if len(groups) == len(old.parts):
            return collection_of(Stored(folder, old))
        claim(folder, is_single_writer=config.single_writer())
        record = Record.create(folder, "", COMPACT, old.version, len(groups))
        write = Write(record, old.schema, col_attrs=old.col_attrs)
        joins = [
            Call(("compact", record.id, index), _join, (write, index, group))
            for index, group in enumerate(groups)
            if len(group) > 1
        ]
        joined = iter(lowering.run(joins, action="compact"))
        parts = [next(joined) if len(group) > 1 else group[0] for group in groups]
        return collection_of(Stored(folder, write.commit(parts)))

    def vacuum(self, *, keep: int = 1, abandon: bool = False, dry_run: bool = False) -> Vacuumed:
        """Remove old versions for good, and all files that nothing needs.

        It is safe beside any writer. A reader that needs a removed file gets `ExpiredVersionError`.

        Parameters
        ----------
        keep
            How many of the latest versions stay.
        abandon
            Whether to end unfinished writes too, which are else left to go on or to be resumed.
            One that is still running then fails, and publishes nothing. Their temporary files and
            open uploads go too. This also works in a store whose first write never finished.
        dry_run
            Only report what would go.
        """
        return vacuum(
            self._folder,
            keep=at_least(1, keep, "keep"),
            abandon=abandon,
            dry_run=dry_run,
            is_single_writer=config.single_writer(),
        )


def _check(folder: Folder, version: int, part: Part) -> list[str]:
    return history.check_part(folder, version, part, resolve_device(config.device()))


def _runs(manifest: Manifest, most_bytes: int) -> list[list[Part]]:
    """Group neighbours that have one codec, and that fit in a partition once they are decoded."""
    groups, held = list[list[Part]](), 0
    for part in manifest.parts:
        size = manifest.schema.nbytes(part.sizes[0], part.sizes[-1])
        if not groups or held + size > most_bytes or part.codec != groups[-1][0].codec:
            groups.append([])
            held = 0
        groups[-1].append(part)
        held += size
    return groups


def _join(write: Write, index: int, parts: list[Part]) -> Part | None:
    with reading_version(folder := write.folder, write.record.base_version):
        chunks = [
            read_partition(folder, part, range(part.sizes[0]), Depth.VALUES, part.row_attrs)
            for part in parts
        ]
    joined = replace(write, codec=parts[0].codec).add_codes(index, join(chunks))
    return joined and replace(joined, clamped=sum(part.clamped for part in parts))
