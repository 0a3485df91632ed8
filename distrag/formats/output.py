"""Writing a file so that it takes the place of an old one only once it is whole."""

from __future__ import annotations

import contextlib
import gzip
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from distrag.formats.files import Location, is_gzipped, local_path
from distrag.store.folder import TEMPORARY_PREFIX, random_id
from distrag.store.local import sync

_GZIP_LEVEL = 6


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
