"""Temporary files through which tasks pass rows to each other."""

from __future__ import annotations

import contextlib
import posixpath
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from distributed.client import default_client

from distrag.arrays import Chunk
from distrag.device import Device
from distrag.graph.runtime import config
from distrag.store import (
    Depth,
    Folder,
    Part,
    folder_at,
    json_files,
    read_partition,
    write_partition,
)
from distrag.store.folders.base import random_id
from distrag.store.folders.local import LocalFolder

_SIGN = "in-use"
_PRIVATE = 0o700


@dataclass(frozen=True)
class ScratchChunk:
    """A chunk in a scratch folder."""

    folder: Folder
    part: Part

    def read(self, rows: range | None = None, device: Device = "cpu") -> Chunk:
        """Read some of its rows, or all."""
        rows = range(self.part.sizes[0]) if rows is None else rows
        return read_partition(
            self.folder, self.part, rows, Depth.VALUES, self.part.row_attrs, device
        )


@dataclass(frozen=True)
class Scratch:
    """A new folder under ``distrag.scratch``, as the first argument of calls.

    A job that distrag runs itself replaces it by one that is `in_use` for just that job. Where Dask
    runs the graph, there is no telling when the job ends, so the folder lasts as long as the
    object that the client made, and then as long as any client that may still be running it.
    """

    folder: Folder
    name: str
    is_lasting: bool
    """Whether this is the client's own object for a lasting folder, which is made at first use."""

    @classmethod
    def lasting(cls) -> Scratch:
        """Name a folder, which goes when the process ends, if not before."""
        scratch = cls._new(is_lasting=True)
        weakref.finalize(scratch, _remove_after_client, scratch.folder)
        return scratch

    @classmethod
    @contextlib.contextmanager
    def in_use(cls) -> Iterator[Scratch]:
        """Make a folder, and remove it afterwards."""
        scratch = cls._new(is_lasting=False)
        try:
            scratch._create()
            yield scratch
        finally:
            scratch.folder.remove(_SIGN)  # first, for tasks that are still running to see
            scratch.folder.remove("")

    def keep(self, name: str, chunk: Chunk) -> ScratchChunk:
        """Write a chunk, unless an earlier run of the same task has."""
        if self.is_lasting:
            self._create()
        elif not self._exists():
            raise FileNotFoundError(
                f"This worker cannot see the scratch folder {self.folder}. Set distrag.scratch to "
                "a path or a URL that the client and all workers share."
            )
        folder, receipt = self.folder, f"receipts/{name}"
        try:
            if not folder.exists(f"{receipt}/{json_files.METADATA}"):
                part = write_partition(folder, f"parts/{random_id()}", chunk, None)
                json_files.publish(folder, receipt, part.to_json(), "receipts")
            return ScratchChunk(
                folder, Part.from_json(json_files.read_sealed(folder, receipt), chunk.schema)
            )
        finally:
            if not self._exists():  # the job has failed meanwhile
                folder.remove("")

    def keep_once(self, chunk: Chunk) -> ScratchChunk:
        """Write a chunk under a name of its own."""
        return self.keep(random_id(), chunk)

    def discard(self, kept: ScratchChunk) -> None:
        """Remove a chunk that is no longer needed."""
        self.folder.remove(posixpath.dirname(kept.part.values.path))

    def __reduce__(self) -> tuple[Any, ...]:
        # A job is pickled when it is submitted. Only the client makes the folder, so that a worker
        # can tell when it does not share it.
        if self.is_lasting:
            self._create()
        return Scratch, (self.folder, self.name, False)

    @classmethod
    def _new(cls, *, is_lasting: bool) -> Scratch:
        name = f"distrag-scratch-{random_id()}"
        folder = folder_at(posixpath.join(config.scratch(), name), is_durable=False)
        return cls(folder, name, is_lasting)

    def _create(self) -> None:
        if self._exists():
            return
        if isinstance(self.folder, LocalFolder):  # the system's temporary folder is open to all
            self.folder.root.mkdir(_PRIVATE, parents=True, exist_ok=True)
        self.folder.write(f"{_SIGN}/{_SIGN}", b"")

    def _exists(self) -> bool:
        return self.folder.exists(f"{_SIGN}/{_SIGN}")


def _remove_after_client(folder: Folder) -> None:
    try:
        weakref.finalize(default_client(), folder.remove, "")
    except ValueError:  # there is none
        folder.remove("")
