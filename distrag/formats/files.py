"""What readers and writers share: optional packages, files that must not change, safe writes."""

from __future__ import annotations

import contextlib
import gzip
import importlib
import io
import os
import shutil
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeAlias

import fsspec
from fsspec.implementations.local import LocalFileSystem

from distrag.store.folder import TEMPORARY_PREFIX, random_id
from distrag.store.local import sync

Location: TypeAlias = str | os.PathLike[str]

GZIP_ERRORS = EOFError, gzip.BadGzipFile, zlib.error

_EXTRAS = {"pyarrow": "arrow", "h5py": "anndata", "pandas": "anndata"}
_GZIP_LEVEL = 6


def required(module: str) -> Any:
    """Import from an optional package."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        extra = _EXTRAS.get(package, package)
        raise ImportError(f"This needs {package}. Install distrag's extra {extra!r}.") from error


def local_path(path: Location) -> Path:
    """Return a path that means the same in a worker's working directory."""
    if "://" in os.fspath(path):
        raise ValueError(f"Expected a path, got the URL {path}. Only stores and Parquet take URLs.")
    return Path(path).expanduser().absolute()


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
def naming(path: object) -> Iterator[None]:
    """Put a file's name before what a library says of it."""
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # each decompressor has errors of its own
        kind = next((k for k in (KeyError, OSError, TypeError) if isinstance(error, k)), ValueError)
        raise kind(f"{path}: {error.args[0] if kind is KeyError else error}") from error


@contextlib.contextmanager
def replacing(path: Location) -> Iterator[Path]:
    """Yield where to make a file or a folder, which takes the place of `path` once it is whole."""
    target = local_path(path).resolve()
    if local_path(path).exists() and not target.is_file():
        raise FileExistsError(f"Expected a new path or a plain file to replace, got {target}.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Expected a folder at {target.parent} to write {target.name} in.")
    temporary = target.with_name(TEMPORARY_PREFIX + random_id())
    try:
        yield temporary
        for made in (*temporary.rglob("*"), temporary):
            sync(made)
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
        sync(target.parent)
    finally:
        shutil.rmtree(temporary) if temporary.is_dir() else temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def writing(path: Location) -> Iterator[Any]:
    """Yield a binary file by way of `replacing`. It is gzipped if its name says so."""
    with replacing(path) as temporary, temporary.open("wb") as file:
        if not is_gzipped(path):
            yield file
            return
        with gzip.GzipFile(Path(path).name, "wb", _GZIP_LEVEL, file) as packed:
            yield packed


@contextlib.contextmanager
def writing_at_url(url: Location, storage_options: Mapping[str, Any]) -> Iterator[Any]:
    """Do as `writing` does, at a path or an fsspec URL."""
    system, target = fsspec.url_to_fs(os.fspath(url), **storage_options)
    if isinstance(system, LocalFileSystem):
        with writing(target) as file:
            yield file
        return
    if system.isdir(target):
        raise FileExistsError(f"Expected a new URL or a file to replace, got the folder {target}.")
    temporary = f"{system._parent(target)}/{TEMPORARY_PREFIX}{random_id()}"
    try:
        with system.open(temporary, "wb") as file:
            yield file
        system.mv(temporary, target)
    finally:
        if system.exists(temporary):
            system.rm_file(temporary)
