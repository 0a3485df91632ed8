"""Looking after a store."""

from __future__ import annotations

import os
import uuid
from collections.abc import Mapping
from typing import Any

from distrag.device import resolve_device
from distrag.graph import calls, settings
from distrag.graph.calls import Call
from distrag.graph.collection import collection_of
from distrag.graph.stored import Stored
from distrag.store import (
    CorruptStoreError,
    Folder,
    Part,
    Version,
    col_attrs_in,
    folder_at,
    history,
    open_version,
)
from distrag.store.versions import checked_latest

_MOST_PROBLEMS_SHOWN = 20


class Store:
    """A store with all its versions, by its path, or by its URL and options."""

    def __init__(
        self, url: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        self._folder = folder_at(url, storage_options)
        checked_latest(self._folder)

    def __repr__(self) -> str:
        return f"<Store {self._folder}>"

    @property
    def nbytes(self) -> int:
        """The size of all its files."""
        return self._folder.size("")

    def versions(self) -> list[Version]:
        """Describe those that can be opened, oldest first."""
        return list(map(Version.of, history.manifests(self._folder)))

    def open(self, version: int | None = None) -> Any:
        """Return a version's collection; by default, the latest's."""
        return collection_of(Stored(self._folder, open_version(self._folder, version)))

    def verify(self, version: int | None = None) -> int:
        """Read every byte of one version, or of all, on the workers. Return the partitions read.

        `CorruptStoreError` names the first damaged file of each partition.
        """
        folder, problems = self._folder, list[str]()
        parts, columns = dict[str, Part](), dict[str, Any]()
        one = None if version is None else [open_version(folder, version)]
        for manifest in one or history.manifests(folder, problems):
            parts |= {repr(part): part for part in manifest.parts}
            columns |= {array.path: array for array in manifest.col_attrs.values()}
        for path in (attrs := col_attrs_in(folder, columns)):
            problems += history.problems_of(attrs.__getitem__, path)
        token = uuid.uuid4().hex  # no earlier result will do
        checks = [
            Call(("verify", token, index), _check, (folder, part))
            for index, part in enumerate(parts.values())
        ]
        problems += [problem for own in calls.run(checks) for problem in own]
        if problems:
            shown = "\n".join(problems[:_MOST_PROBLEMS_SHOWN])
            raise CorruptStoreError(f"{len(problems):,} damaged file(s):\n{shown}")
        return len(parts)


def _check(folder: Folder, part: Part) -> list[str]:
    return history.check_part(folder, part, resolve_device(settings.device()))
