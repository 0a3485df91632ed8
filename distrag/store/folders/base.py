"""The few file operations that a store needs, each durable once it returns."""

from __future__ import annotations

import abc
import contextlib
import uuid
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from distrag.store.errors import CorruptStoreError

TEMPORARY_PREFIX = ".distrag-"
ADVICE_ON_DAMAGE = "Restore it from a copy, or open an earlier version."

Transfer: TypeAlias = Callable[[int, Sequence[Any]], None]
"""Moves a file's bytes from an offset on, to or from arrays of bytes. Any thread may call it."""


class OpenFile(NamedTuple):
    """A file to read."""

    size: int
    read_into: Transfer
    local_path: Path | None = None


class Upload(NamedTuple):
    """An unfinished multipart upload. It takes up room on S3, but shows in no listing of files."""

    key: str
    id: str


def random_id() -> str:
    """Return a name that no other writer will choose."""
    return uuid.uuid4().hex


class Folder(abc.ABC):
    """A store's root. Keys are paths below it."""

    def damaged(self, key: str, problem: str) -> CorruptStoreError:
        """Make the error for a file that is not as it was written."""
        return CorruptStoreError(f"{self}/{key} {problem}. {ADVICE_ON_DAMAGE}")

    @abc.abstractmethod
    def exists(self, key: str = "") -> bool:
        """Tell whether there is a file or a folder at `key`."""

    @abc.abstractmethod
    def names(self, key: str = "") -> list[str]:
        """List a folder. A missing one is empty, and a file lists itself."""

    @abc.abstractmethod
    def size(self, key: str) -> int:
        """Return the bytes in all files under a folder."""

    @abc.abstractmethod
    def read(self, key: str) -> bytes:
        """Read a file that must exist."""

    @abc.abstractmethod
    def open(self, key: str) -> AbstractContextManager[OpenFile]:
        """Open a file that must exist."""

    @abc.abstractmethod
    def create(self, key: str, size: int) -> AbstractContextManager[Transfer]:
        """Write, in any order, a file that no reader knows of yet."""

    @abc.abstractmethod
    def write(self, key: str, content: bytes) -> None:
        """Write a file that no reader knows of yet."""

    @abc.abstractmethod
    def replace(self, key: str, content: bytes) -> None:
        """Write a file so that readers see all of it or none."""

    @abc.abstractmethod
    def create_if_absent(self, key: str, content: bytes, *, staging: str) -> bool:
        """Publish a file in a new folder, unless another writer has.

        The folder outlasts the file, and so shows if it is lost, unless it is under `staging`, the
        folder for temporary files.
        """

    @abc.abstractmethod
    def creates_atomically(self) -> bool:
        """Tell whether `create_if_absent` lets only one of several racing writers succeed."""

    @abc.abstractmethod
    def delete(self, key: str) -> None:
        """Delete a file or a folder, if it is there. What a writer adds meanwhile may stay."""

    def remove(self, key: str) -> None:
        """Delete as much as possible and ignore errors, to tidy up."""
        with contextlib.suppress(Exception):  # each file system's client has errors of its own
            self.delete(key)

    @abc.abstractmethod
    def temporaries(self) -> list[str]:
        """Return the keys of the temporary files and folders, in use or left over."""

    def uploads(self) -> list[Upload]:
        """Return the unfinished uploads below the root."""
        return []

    def abort(self, upload: Upload) -> None:
        """End one of `uploads`, and free its room."""
        raise NotImplementedError
