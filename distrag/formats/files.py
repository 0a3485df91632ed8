"""Local files, which must not change while they are read, and their names in errors."""

from __future__ import annotations

import contextlib
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeAlias

Location: TypeAlias = str | os.PathLike[str]

GZIP_ERRORS = EOFError, gzip.BadGzipFile, zlib.error


def local_path(path: Location) -> Path:
    """Return a path that means the same in a worker's working directory."""
    if isinstance(path, list | tuple):
        raise TypeError("Expected one path, got several. Read each, and concatenate the results.")
    if "://" in os.fspath(path):
        raise ValueError(f"Expected a path, got the URL {path}. Only stores and Parquet take URLs.")
    return Path(path).expanduser().absolute()


def natural_order(names: Iterable[str]) -> list[str]:
    """Sort names with their numbers compared by value, so that ``part.2`` precedes ``part.10``."""

    def key(name: str) -> tuple[list[str | int], str]:
        pieces = re.split(r"([0-9]+)", name)  # text and numbers in turn
        return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], name

    return sorted(names, key=key)


def is_gzipped(path: Location) -> bool:
    """Tell whether a name ends in ``.gz``."""
    return Path(path).suffix.lower() == ".gz"


@dataclass(frozen=True)
class File:
    """A local file as it was when it was opened."""

    path: Path
    size: int
    modified_ns: int

    @classmethod
    def at(cls, path: Location, **fields: Any) -> Self:
        """Locate a file."""
        status = (located := local_path(path)).stat()
        return cls(located, status.st_size, status.st_mtime_ns, **fields)

    def require_unchanged(self) -> None:
        """Refuse a file whose size or time is not what it was."""
        status = self.path.stat()
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified_ns):
            raise OSError(f"{self.path} has changed since it was opened. Open it again.")

    def open(self) -> io.BufferedReader[Any]:
        """Open it for its bytes, which are unpacked if it is gzipped."""
        self.require_unchanged()
        if is_gzipped(self.path):
            return io.BufferedReader(gzip.GzipFile(self.path))
        return self.path.open("rb")


@contextlib.contextmanager
def naming_file(path: object) -> Iterator[None]:
    """Put a file's name before what a library says of it."""
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # each decompressor has errors of its own
        kind = next((k for k in (KeyError, OSError, TypeError) if isinstance(error, k)), ValueError)
        raise kind(f"{path}: {error.args[0] if kind is KeyError else error}") from error
