"""The few file operations that a store needs, each durable once it returns."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from distrag.store.errors import CorruptStoreError

TEMPORARY_PREFIX = ".distrag-"


def random_id() -> str:
    """Return a name that no other writer will choose."""
    return uuid.uuid4().hex


@dataclass(frozen=True)
class Folder:
    """A store's root on a file system. Keys are paths below it."""

    root: Path

    @classmethod
    def at(cls, url: str | os.PathLike[str]) -> Folder:
        """Locate a store, by a path that means the same in a worker's working directory."""
        path = os.fspath(url).removeprefix("file://")
        if "://" in path:
            raise ValueError(
                f"Expected a path on a local or shared file system, got the URL {path!r}."
            )
        return cls(Path(path).expanduser().resolve())

    def __str__(self) -> str:
        return str(self.root)

    def damaged(self, key: str, problem: str) -> CorruptStoreError:
        """Make the error for a file that is not as it was written."""
        return CorruptStoreError(
            f"{self.root / key} {problem}. Restore it from a copy, or open an earlier version."
        )

    def exists(self, key: str = "") -> bool:
        """Tell whether there is a file or a folder at `key`."""
        return (self.root / key).exists()

    def names(self, key: str = "") -> list[str]:
        """List a folder; a missing one is empty."""
        try:
            return [path.name for path in (self.root / key).iterdir()]
        except FileNotFoundError:
            return []

    @contextlib.contextmanager
    def open(self, key: str) -> Iterator[BinaryIO]:
        """Open a file that must exist."""
        try:
            with (self.root / key).open("rb") as file:
                yield file
        except (FileNotFoundError, NotADirectoryError):
            raise self.damaged(key, "is missing") from None

    def write(self, key: str, pieces: Iterable[Any]) -> None:
        """Write buffers to a file that no reader knows of yet."""
        path = self.root / key
        _make_folder(path.parent)
        with path.open("wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        _sync_folder(path.parent)

    def replace(self, key: str, content: bytes) -> None:
        """Write a file so that readers see all of it or none."""
        path = self.root / key
        temporary = path.with_name(TEMPORARY_PREFIX + random_id())
        self.write(str(temporary), [content])
        temporary.replace(path)
        _sync_folder(path.parent)

    def create_if_absent(self, key: str, content: bytes, *, staging: str) -> bool:
        """Publish a file together with its own new folder, unless another writer has.

        Renaming a folder is atomic and fails if the target holds anything. A folder that is later
        found empty shows that its file was lost.
        """
        path = self.root / key
        staged = self.root / staging / (TEMPORARY_PREFIX + random_id())
        self.write(str(staged / path.name), [content])
        try:
            staged.rename(path.parent)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            shutil.rmtree(staged)
            return False
        _sync_folder(path.parent.parent)
        return True

    def remove(self, key: str) -> None:
        """Remove a folder that nothing refers to, as far as that is possible."""
        shutil.rmtree(self.root / key, ignore_errors=True)


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        _make_folder(path.parent)
        path.mkdir(exist_ok=True)
        _sync_folder(path.parent)


def _sync_folder(path: Path) -> None:
    if os.name == "posix":  # Windows cannot open a folder, and journals its entries itself
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
