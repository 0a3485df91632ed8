"""`Store`: list, verify, compact and vacuum the versions of a store."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

from distrag.arrays import Schema
from distrag.arrays.core.validation import at_least
from distrag.device import resolve_device
from distrag.graph.collections.protocol import collection_of
from distrag.graph.plans.read_store import open_store, stored_plan
from distrag.graph.runtime import config, lowering
from distrag.graph.runtime.calls import Call
from distrag.store import (
    CorruptStoreError,
    Folder,
    Part,
    Vacuumed,
    Version,
    Write,
    folder_at,
    history,
    open_version,
    pages,
    parts_of,
)
from distrag.store.folders.base import random_id
from distrag.store.manifest import COMPACT
from distrag.store.partition import joined_contents, read_attr
from distrag.store.versions import reading_version, require_store
from distrag.store.writing.initialize import prepare_store, require_no_stray_parts
from distrag.store.writing.vacuum import vacuum
from distrag.store.writing.write_records import Record

_MAX_PROBLEMS_SHOWN = 20


class Store:
    """A store that ``to_zarr`` has written, with methods to inspect and maintain its versions.

    `url` is a path, or an fsspec URL with its `storage_options`. Raises `FileNotFoundError` if
    nothing is there, and `ValueError` if it is not a store.
    """

    def __init__(
        self, url: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        self._folder = folder_at(url, storage_options)
        require_store(self._folder)

    def __repr__(self) -> str:
        return f"<Store {self._folder}>"

    @property
    def nbytes(self) -> int:
        """The total size of the store's files, including old versions and unfinished writes."""
        return self._folder.size("")

    def versions(self) -> list[Version]:
        """Return a summary of each version that a vacuum has not removed, oldest first."""
        return list(map(history.summarize, history.manifests(self._folder)))[::-1]

    def open(self, version: int | None = None) -> Any:
        """Return a version as a lazy collection, as `from_zarr` does. The default is the latest."""
        return collection_of(open_store(self._folder, version))

    def verify(self, version: int | None = None) -> int:
        """Read and check every byte of one version, or of all versions, on the workers.

        Returns the number of stored partitions that were read. If anything is damaged, raises
        `CorruptStoreError`, which names the first damaged file of each partition (up to 20).
        """
        folder, problems = self._folder, list[str]()
        chosen = None if version is None else [open_version(folder, version)]
        # Pair each part with the last version that has it. If its files vanish during the check,
        # a vacuum can be the cause only if that version has expired.
        parts, others = dict[str, tuple[int, Part]](), dict[str, Callable[[], Any]]()
        seen_pages = set[str]()
        for manifest in chosen or history.manifests(folder, problems):
            number = manifest.version
            with history.collect_damage(problems):
                for part in parts_of(folder, manifest, seen_pages):
                    parts.setdefault(repr(part), (number, part))
            for array in (a for attrs in manifest.col_attrs.values() for a in attrs.values()):
                others.setdefault(array.path, functools.partial(read_attr, folder, array, number))
            for path in seen_pages - others.keys():
                others[path] = functools.partial(pages.check_backup, folder, path, number)
            problems += history.check_backup(folder, number)
        if version is None:
            others[""] = functools.partial(require_no_stray_parts, folder)
        for check in others.values():
            with history.collect_damage(problems):
                check()
        token = random_id()  # new task keys, so that Dask reuses no earlier result
        checks = [
            Call(("verify", token, index), _check, (folder, number, part))
            for index, (number, part) in enumerate(parts.values())
        ]
        for found in lowering.run(checks, action="verify"):
            problems += found
        if problems:
            shown = "\n".join(problems[:_MAX_PROBLEMS_SHOWN])
            raise CorruptStoreError(f"{len(problems):,} damaged file(s):\n{shown}")
        return len(parts)

    def compact(self, *, partition_size: int | str | None = None) -> Any:
        """Join small neighbouring partitions in a new version, and return its collection.

        Neighbours with the same codec are joined up to `partition_size` (a number of bytes, or a
        string such as ``"64 MiB"``). Lossy codes are copied as they are, so no value changes.
        The other partitions are not copied, and if none can be joined, no version is published.

        Appends may run at the same time. If one of them is published first, this raises
        `ConflictError`, and can be run again.
        """
        folder, old = self._folder, open_version(self._folder)
        groups = _groups_to_join(
            parts_of(folder, old), old.schema, config.partition_bytes(partition_size)
        )
        if len(groups) == old.totals.parts:
            return collection_of(stored_plan(folder, old))
        prepare_store(folder, is_single_writer=config.single_writer())
        record = Record(folder, "", COMPACT, old.version, len(groups)).save()
        write = Write(record, old.schema, col_attrs=old.col_attrs)
        joins = [
            Call(("compact", record.id, index), _join, (write, index, group))
            for index, group in enumerate(groups)
            if len(group) > 1
        ]
        joined = iter(lowering.run(joins, action="compact"))
        parts = [next(joined) if len(group) > 1 else group[0] for group in groups]
        return collection_of(stored_plan(folder, write.commit(parts)))

    def vacuum(self, *, keep: int = 1, abandon: bool = False, dry_run: bool = False) -> Vacuumed:
        """Permanently remove old versions and all files that nothing needs, and report on them.

        It is safe to run while others write to the store. A reader that still needs a removed file
        gets `ExpiredVersionError`.

        Parameters
        ----------
        keep
            How many of the latest versions to keep.
        abandon
            Whether to also end unfinished writes, and remove their partitions, temporary files and
            multipart uploads. A write that is still running then fails and publishes nothing. This
            also works in a store whose first write never finished. By default, unfinished writes
            are left to continue or to be resumed.
        dry_run
            Whether to only report what would be removed.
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


def _groups_to_join(parts: list[Part], schema: Schema, max_bytes: int) -> list[list[Part]]:
    """Group neighbouring parts that have the same codecs and, decoded, fit in `max_bytes`."""
    groups, held, codecs = list[list[Part]](), 0, None
    for part in parts:
        columns = [(column, part.columns[name]) for name, column in schema.by_column.items()]
        size = sum(column.nbytes(own.sizes[0], own.sizes[-1]) for column, own in columns)
        size += sum(attr.text_bytes for attr in part.row_attrs.values())
        before, codecs = codecs, [own.codec for _, own in columns]
        if held + size > max_bytes or codecs != before:
            groups.append([])
            held = 0
        groups[-1].append(part)
        held += size
    return groups


def _join(write: Write, index: int, parts: list[Part]) -> Part | None:
    """Read some parts, and write them as partition `index` of a compaction, without decoding."""
    with reading_version(write.folder, write.record.base_version):
        contents = joined_contents(write.folder, parts)
    return write.add_columns(index, *contents)
