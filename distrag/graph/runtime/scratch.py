"""Temporary folders under ``distrag.scratch``, through which tasks pass rows to each other."""

from __future__ import annotations

import contextlib
import posixpath
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from distributed.client import default_client

from distrag.device import Device
from distrag.graph.runtime import config
from distrag.graph.runtime.piece_files import Layout, PieceFile, Pieces, read_pieces, write_pieces
from distrag.store import CorruptStoreError, Folder, folder_at, json_files
from distrag.store.folders.base import ADVICE_ON_DAMAGE, random_id
from distrag.store.folders.local import LocalFolder

# A folder is in use while this file exists.
_MARKER = "in-use/in-use"
_PRIVATE = 0o700


class Spilled(NamedTuple):
    """A handle to some files in a scratch folder. It is small enough to send between tasks."""

    folder: Folder
    layout: Layout | None
    """None if there are no files."""
    files: Sequence[PieceFile]

    @classmethod
    def merge(cls, handles: Sequence[Spilled]) -> Spilled:
        """Return one handle to the files of several, in order."""
        layout = next(filter(None, (handle.layout for handle in handles)), None)
        return cls(handles[0].folder, layout, [file for each in handles for file in each.files])

    def read(self, destination: int = 0, device: Device = "cpu") -> Any:
        """Return the rows that the files hold for a destination."""
        assert self.layout is not None
        try:
            return read_pieces(self.folder, self.layout, self.files, destination, device)
        except CorruptStoreError as error:
            if not self.folder.exists(_MARKER):
                raise _not_shared(self.folder) from None
            problem = str(error).removesuffix(ADVICE_ON_DAMAGE)
            raise OSError(f"The scratch file {problem}Run the job again.") from None

    def discard(self) -> None:
        """Remove the files."""
        for file in self.files:
            self.folder.remove(file.key)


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

    def keep(self, name: str, every: Iterable[Pieces]) -> Spilled:
        """Write a file for each of some pieces, under `name`.

        If another attempt at the same task has finished first, return its files instead. So all
        readers see the same rows, even if the attempts computed different ones.
        """
        if self.is_lasting:
            self._create()
        elif not self._exists():
            raise _not_shared(self.folder)
        folder, receipt, layout, files = self.folder, f"receipts/{name}", None, []
        try:
            for pieces in every:
                layout, file = write_pieces(folder, f"pieces/{random_id()}", pieces.trimmed())
                files.append(file)
            if not json_files.publish(folder, receipt, files, "receipts"):
                Spilled(folder, layout, files).discard()
                files = [PieceFile(*entry) for entry in json_files.read_sealed(folder, receipt)]
            return Spilled(folder, layout, files)
        finally:
            if not self._exists():  # The job has ended meanwhile, and removed the folder.
                folder.remove("")

    def keep_whole(self, rows: Any) -> Spilled:
        """Write a chunk or a table as one piece, under a new, random name."""
        return self.keep(random_id(), [Pieces.whole(rows)])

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


def _not_shared(folder: Folder) -> FileNotFoundError:
    return FileNotFoundError(
        f"This worker cannot see the scratch folder {folder}. Set distrag.scratch to a path or a "
        "URL that the client and all workers share."
    )


def _remove_after_client(folder: Folder) -> None:
    """Remove a folder once the client, which may still be running tasks that use it, is gone."""
    try:
        weakref.finalize(default_client(), folder.remove, "")
    except ValueError:  # There is no client.
        folder.remove("")
