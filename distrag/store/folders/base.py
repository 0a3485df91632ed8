"""`Folder`: the file operations that a store needs from a file system."""

from __future__ import annotations

import abc
import contextlib
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple, TypeAlias

from distrag.store.errors import CorruptStoreError

TEMPORARY_PREFIX = ".distrag-"
ADVICE_ON_DAMAGE = "Restore it from a copy, or open an earlier version."

Transfer: TypeAlias = Callable[[int, Sequence[Any]], None]
"""``transfer(offset, buffers)`` reads or writes like ``preadv`` or ``pwritev``, but in full.

Any thread may call it.
"""

Upload: TypeAlias = tuple[str, Callable[[], None]]
"""The key of an unfinished multipart upload, and a function that aborts it.

Such an upload takes up space on S3, but appears in no listing of files.
"""


class OpenFile(NamedTuple):
    """A file that is open for reading."""

    size: int
    read_into: Transfer
    local_path: str | None = None
    """Its path if it is on a mounted file system, so that KvikIO can read it to a GPU."""


def random_id() -> str:
    """Return 32 random hex digits, as a name that no other process will choose."""
    return uuid.uuid4().hex


class Folder(abc.ABC):
    """The root folder of a store. A *key* is a path relative to it, with ``/`` as the separator.

    Every write is durable once it returns, and creates any missing parent folders.
    """

    is_remote: ClassVar[bool] = False
    """Whether each request is a round trip to a server, so that few should be made."""

    def damaged(self, key: str, problem: str) -> CorruptStoreError:
        """Return the error for a damaged file. `problem` is a phrase such as ``"is missing"``."""
        return CorruptStoreError(f"{self}/{key} {problem}. {ADVICE_ON_DAMAGE}")

    @abc.abstractmethod
    def exists(self, key: str = "") -> bool:
        """Return whether there is a file or a folder at `key`."""

    @abc.abstractmethod
    def names(self, key: str = "") -> list[str]:
        """Return the names in a folder: none if it is missing, and for a file its own name."""

    @abc.abstractmethod
    def size(self, key: str) -> int:
        """Return the total size of all files under a folder, in bytes."""

    @abc.abstractmethod
    def read(self, key: str) -> bytes:
        """Return a file's content. Raises `CorruptStoreError` if it is missing."""

    @abc.abstractmethod
    def open(self, key: str, size: int = 0) -> AbstractContextManager[OpenFile]:
        """Open a file for ranged reads. Raises `CorruptStoreError` if it is missing.

        `size`, if it is not 0, is the size that the file should have. It spares a request.
        """

    @abc.abstractmethod
    def read_ranges(self, ranges: Iterable[tuple[str, int, Any]]) -> None:
        """Fill the buffer of each (key, offset, buffer), with one request each.

        Raises `CorruptStoreError` if a file is missing or too short.
        """

    @abc.abstractmethod
    def create(self, key: str, size: int) -> AbstractContextManager[Transfer]:
        """Like `write`, but yield a function that writes the file's `size` bytes in any order."""

    @abc.abstractmethod
    def write(self, key: str, content: bytes) -> None:
        """Write a file that no reader knows of yet. This need not be atomic."""

    @abc.abstractmethod
    def replace(self, key: str, content: bytes) -> None:
        """Write or overwrite a file, so that readers see all of the new content or none."""

    @abc.abstractmethod
    def create_if_absent(self, key: str, content: bytes, *, staging: str) -> bool:
        """Atomically create a new folder with the one file `key` in it.

        Returns False if another writer has created it first. `staging` is the key of a folder for
        temporary files. Unless the new folder is inside `staging`, it stays listed even if the file
        is later lost, so that the loss is noticed.
        """

    @abc.abstractmethod
    def creates_atomically(self) -> bool:
        """Return whether `create_if_absent` lets only one of several racing writers succeed."""

    @abc.abstractmethod
    def delete(self, key: str) -> None:
        """Delete a file or a folder, if it exists. Files that are added meanwhile may stay."""

    def remove(self, key: str) -> None:
        """Like `delete`, but ignore all errors. This is for clean-up that must not fail."""
        with contextlib.suppress(Exception):  # fsspec's clients raise more than OSError
            self.delete(key)

    @abc.abstractmethod
    def temporaries(self) -> list[str]:
        """Return the keys of distrag's temporary files and folders, even those still in use."""

    def uploads(self) -> list[Upload]:
        """Return the unfinished multipart uploads below the root. Only S3 has any."""
        return []
