"""A store at an fsspec URL, through Zarr's store interface."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import posixpath
import random
import re
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

import fsspec.asyn
import numpy as np
from zarr.abc.store import RangeByteRequest
from zarr.buffer import default_buffer_prototype
from zarr.buffer.cpu import Buffer
from zarr.storage import FsspecStore

from distrag.store import documents
from distrag.store.folder import Folder, OpenFile, Transfer

_MOST_SECONDS_BEFORE_A_RETRY = 0.5
_MOST_BYTES_TO_FETCH_WHOLE = 1 << 19  # in one request, where the label, index and data take three


class RemoteFolder(Folder):
    """A URL and its options. Each process makes its own connection."""

    def __init__(self, url: str, storage_options: Mapping[str, Any]) -> None:
        self._url, self._options = url.rstrip("/"), pickle.dumps(dict(storage_options))

    def __str__(self) -> str:
        return re.sub(r"(://[^/:@]*):[^/]*@", r"\1@", self._url)  # less any password

    def exists(self, key: str = "") -> bool:
        return bool(_wait_for(self._store.exists, key))

    def names(self, key: str = "") -> list[str]:
        async def listed() -> list[str]:
            return [name async for name in self._store.list_dir(key)]

        # Some tools make a folder as an empty object, which is listed with no name.
        names = [posixpath.basename(name.rstrip("/")) for name in _wait_for(listed)]
        if not any(names) and _wait_for(
            self._store.fs._isfile, path := self._path(key).rstrip("/")
        ):
            return [posixpath.basename(path)]
        return list(filter(None, names))

    def size(self, key: str) -> int:
        files = _wait_for(self._store.fs._find, self._path(key), detail=True)
        return sum(file["size"] for file in files.values())

    def read(self, key: str) -> bytes:
        return self._get(key).tobytes()  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def open(self, key: str) -> Iterator[OpenFile]:
        def read_into(offset: int, buffers: Sequence[Any]) -> None:
            end = offset + sum(map(len, buffers))
            if whole is None:
                content = self._get(key, RangeByteRequest(offset, end))
            else:
                content = whole[offset:end]
            if len(content) < end - offset:
                raise self.damaged(key, "is cut short")
            if len(content) > end - offset:
                raise OSError(f"The server of {self} does not honour requests for byte ranges.")
            for buffer in buffers:
                buffer[:], content = content[: len(buffer)], content[len(buffer) :]

        try:
            size = _wait_for(self._store.getsize, key)
        except FileNotFoundError:
            raise self.damaged(key, "is missing") from None
        whole: Any = self._get(key) if size <= _MOST_BYTES_TO_FETCH_WHOLE else None
        yield OpenFile(size, read_into)

    @contextlib.contextmanager
    def create(self, key: str, size: int) -> Iterator[Transfer]:
        def write_at(offset: int, buffers: Sequence[Any]) -> None:
            for buffer in buffers:
                content[offset : (offset := offset + len(buffer))] = np.frombuffer(buffer, np.uint8)

        content = np.empty(size, np.uint8)
        yield write_at
        self.write(key, content.data)

    def write(self, key: str, content: bytes | memoryview) -> None:
        if "cache::" in self._url:  # which might hold a manifest of an earlier store at this URL
            raise ValueError(f"Expected a URL with no cache in it to write to, got {self}.")
        self._make_folder_for(key)
        _wait_for(self._store.set, key, Buffer.from_bytes(content))

    def replace(self, key: str, content: bytes) -> None:
        self.write(key, content)

    def create_if_absent(self, key: str, content: bytes, *, staging: str) -> bool:
        self._make_folder_for(key)
        is_ours = self._create(key, content)
        # An object store has no empty folders. The file is published, so nothing may fail now.
        if not key.startswith(staging):
            with contextlib.suppress(Exception):
                witness = f"{posixpath.dirname(key)}/published/{documents.METADATA}"
                self.write(witness, documents.canonical(documents.group()))
        return is_ours

    def remove(self, key: str) -> None:
        with contextlib.suppress(Exception):  # each file system's client has errors of its own
            _wait_for(self._store.delete_dir, key)

    def _create(self, key: str, content: bytes, retries: int = 5) -> bool:
        # Zarr's set_if_not_exists looks and then writes. This is one conditional request.
        try:
            _wait_for(self._store.fs._pipe_file, self._path(key), content, mode="create")
        except FileExistsError:
            return False
        except Exception as error:
            # S3 may fail requests that overlap, a reply may be lost, and not all servers say that
            # the file exists.
            with contextlib.suppress(Exception):
                if self.exists(key):
                    return False
            if not retries or isinstance(error, PermissionError):
                raise
            time.sleep(random.uniform(0, _MOST_SECONDS_BEFORE_A_RETRY))
            return self._create(key, content, retries - 1)
        return True

    @property
    def _store(self) -> FsspecStore:
        return _connect(self._url, self._options)

    def _path(self, key: str) -> str:
        return posixpath.join(self._store.path, key)

    def _get(self, key: str, part: RangeByteRequest | None = None) -> Any:
        if (content := _wait_for(self._store.get, key, default_buffer_prototype(), part)) is None:
            raise self.damaged(key, "is missing")
        return content.as_numpy_array().view(np.uint8)

    def _make_folder_for(self, key: str) -> None:
        # Blocking file systems, such as SFTP, have real folders. On S3, this would make a bucket.
        if blocking := getattr(self._store.fs, "sync_fs", None):
            blocking.makedirs(posixpath.dirname(self._path(key)), exist_ok=True)


@functools.lru_cache
def _connect(url: str, options: bytes) -> FsspecStore:
    # A remembered listing would hide other writers, and Zarr's own instance has another event loop.
    fresh = {"use_listings_cache": False, "skip_instance_cache": True}
    given = pickle.loads(options)
    for link in url.split("::")[1:]:  # such as S3 behind a cache
        protocol = link.partition("://")[0]
        given[protocol] = given.get(protocol, {}) | fresh
    return FsspecStore.from_url(url, storage_options=given | fresh)


def _wait_for(request: Callable[..., Awaitable[Any]], *arguments: Any, **options: Any) -> Any:
    return fsspec.asyn.sync(fsspec.asyn.get_loop(), request, *arguments, **options)


os.register_at_fork(after_in_child=_connect.cache_clear)
