"""Temporary folders under ``distrag.scratch``, through which tasks pass chunks to each other."""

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

# A folder is in use while this file exists.
_MARKER = "in-use/in-use"
_PRIVATE = 0o700


@dataclass(frozen=True)
class ScratchChunk:
    """A handle to a chunk in a scratch folder. It is small enough to send between tasks."""

    folder: Folder
    part: Part

    def read(self, rows: range | None = None, device: Device = "cpu") -> Chunk:
        """Read a range of rows, or by default all rows."""
        rows = range(self.part.sizes[0]) if rows is None else rows
        return read_partition(
            self.folder, self.part, rows, Depth.VALUES, self.part.row_attrs, device
        )


@dataclass(frozen=True)
class Scratch:
    """A scratch folder. A call that writes to it must take it as its first argument.

    A plan holds a `lasting` folder. When distrag runs a job itself, `lowering.job_scratch` swaps
    that for a `temporary` one, which is removed when the job ends. When Dask runs the graph, the
    end of the job cannot be seen, so the lasting folder is used.
    """

    folder: Folder
    name: str
    is_lasting: bool
    """True for the client's original of a `lasting` folder, and false for copies on workers."""

    @classmethod
    def lasting(cls) -> Scratch:
        """Name a folder, which is created at first use and removed with this object."""
        scratch = cls._new(is_lasting=True)
        weakref.finalize(scratch, _remove_after_client, scratch.folder)
        return scratch

    @classmethod
    @contextlib.contextmanager
    def temporary(cls) -> Iterator[Scratch]:
        """Create a folder, and remove it when the block ends."""
        scratch = cls._new(is_lasting=False)
        try:
            scratch._create()
            yield scratch
        finally:
            # The marker goes first, so that any task that is still running cleans up after itself.
            scratch.folder.remove(posixpath.dirname(_MARKER))
            scratch.folder.remove("")

    def keep(self, name: str, chunk: Chunk) -> ScratchChunk:
        """Write a chunk under `name`. If a retried task has written it already, return that one."""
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
            if not self._exists():  # The job has ended meanwhile, and removed the folder.
                folder.remove("")

    def keep_once(self, chunk: Chunk) -> ScratchChunk:
        """Write a chunk under a new, random name."""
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
        if isinstance(self.folder, LocalFolder):  # Other users can read the temporary directory.
            self.folder.root.mkdir(_PRIVATE, parents=True, exist_ok=True)
        self.folder.write(_MARKER, b"")

    def _exists(self) -> bool:
        return self.folder.exists(_MARKER)


def _remove_after_client(folder: Folder) -> None:
    """Remove a folder once the client, which may still be running tasks that use it, is gone."""
    try:
        weakref.finalize(default_client(), folder.remove, "")
    except ValueError:  # There is no client.
        folder.remove("")
