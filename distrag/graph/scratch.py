"""Temporary files through which tasks pass rows to each other."""

from __future__ import annotations

import contextlib
import posixpath
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

from distributed.client import default_client

from distrag.arrays import Chunk
from distrag.device import Device
from distrag.graph import settings
from distrag.store import Depth, Folder, Part, documents, folder_at, read_partition, write_partition
from distrag.store.folder import random_id

_SIGN = "in-use"


@dataclass(frozen=True)
class Kept:
    """A chunk in a scratch folder."""

    folder: Folder
    part: Part

    def read(self, rows: range, device: Device = "cpu") -> Chunk:
        """Read some of its rows."""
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
    has_sign: bool

    @classmethod
    def lasting(cls) -> Scratch:
        """Name a folder, which goes when the process ends, if not before."""
        scratch = cls._new(has_sign=False)
        weakref.finalize(scratch, _remove_after_client, scratch.folder)
        return scratch

    @classmethod
    @contextlib.contextmanager
    def in_use(cls) -> Iterator[Scratch]:
        """Make a folder, and remove it afterwards."""
        scratch = cls._new(has_sign=True)
        try:
            scratch.folder.write(f"{_SIGN}/{_SIGN}", b"")
            yield scratch
        finally:
            scratch.folder.remove(_SIGN)  # first, for tasks that are still running to see
            scratch.folder.remove("")

    def keep(self, name: str, chunk: Chunk) -> Kept:
        """Write a chunk, unless an earlier run of the same task has."""
        if self._is_gone:
            raise FileNotFoundError(
                f"This worker cannot see the scratch folder {self.folder}. Set distrag.scratch to "
                "a path or a URL that the client and all workers share."
            )
        folder, receipt = self.folder, f"receipts/{name}"
        try:
            if not folder.exists(f"{receipt}/{documents.METADATA}"):
                part = write_partition(folder, f"parts/{random_id()}", chunk, None)
                documents.publish(folder, receipt, part.to_json(), "receipts")
            return Kept(
                folder, Part.from_json(documents.read_sealed(folder, receipt), chunk.schema)
            )
        finally:
            if self._is_gone:  # the job has failed meanwhile
                folder.remove("")

    @classmethod
    def _new(cls, has_sign: bool) -> Scratch:
        name = f"distrag-scratch-{random_id()}"
        folder = folder_at(posixpath.join(settings.scratch(), name), is_durable=False)
        return cls(folder, name, has_sign)

    @property
    def _is_gone(self) -> bool:
        return self.has_sign and not self.folder.exists(f"{_SIGN}/{_SIGN}")


def _remove_after_client(folder: Folder) -> None:
    try:
        weakref.finalize(default_client(), folder.remove, "")
    except ValueError:  # there is none
        folder.remove("")
