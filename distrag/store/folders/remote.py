"""A store at an fsspec URL.

fsspec's bulk methods (``rm``, ``cat``, ``pipe``, ``copy``) read a path as a glob pattern, and could
touch another store's files. Only methods that take one literal path are used here.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import functools
import os
import pickle
import posixpath
import random
import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import fsspec.asyn
import numpy as np
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from fsspec.implementations.cached import CachingFileSystem

from distrag.store import json_files
from distrag.store.errors import CorruptStoreError
from distrag.store.folders.base import (
    TEMPORARY_PREFIX,
    Folder,
    OpenFile,
    Transfer,
    Upload,
    random_id,
)

_MOST_SECONDS_BEFORE_A_RETRY = 0.5
_MOST_BYTES_TO_FETCH_WHOLE = 1 << 19  # in one request, where the label, index and data take three
_REQUESTS_AT_ONCE = 64

# Their clients send a conditional request for mode="create". Others look, and then write.
_CONDITIONAL_PROTOCOLS = {"s3", "gs", "abfs"}

# These are not safe for threads, so calls to them take turns.
_SERIAL_PROTOCOLS = {"memory", "sftp", "ftp", "tar"}
_turn = threading.Lock()


class RemoteFolder(Folder):
    """A URL and its options. Each process makes its own connection."""

    def __init__(self, url: str, storage_options: Mapping[str, Any]) -> None:
        self._url, self._options = url.rstrip("/"), pickle.dumps(dict(storage_options))

    def __str__(self) -> str:
        return _without_password(self._url)

    def __repr__(self) -> str:
        return f"RemoteFolder({str(self)!r})"  # the options may hold credentials

    def exists(self, key: str = "") -> bool:
        return bool(self._server.call("exists", self._path(key)))

    def names(self, key: str = "") -> list[str]:
        path = self._path(key)
        try:
            entries = self._server.call("ls", path, detail=True)
        except FileNotFoundError:
            return []
        # Some tools make a folder as an empty object, whose name is the folder's and a slash.
        names = (entry["name"] for entry in entries if entry["name"] != f"{path}/")
        return [posixpath.basename(name.rstrip("/")) for name in names]

    def size(self, key: str) -> int:
        files = self._server.call("find", self._path(key), detail=True)
        return sum(file.get("size") or 0 for file in files.values())

    def read(self, key: str) -> bytes:
        return bytes(self._fetch("cat_file", key))

    @contextlib.contextmanager
    def open(self, key: str) -> Iterator[OpenFile]:
        def read_into(offset: int, buffers: Sequence[Any]) -> None:
            end = offset + sum(map(len, buffers))
            if whole is None:
                content = memoryview(self._fetch("cat_file", key, start=offset, end=end))
            else:
                content = memoryview(whole)[offset:end]
            if len(content) < end - offset:
                raise self.damaged(key, "is cut short")
            if len(content) > end - offset:
                raise OSError(f"The server of {self} does not honour requests for byte ranges.")
            for buffer in buffers:
                buffer[:], content = content[: len(buffer)], content[len(buffer) :]

        size = self._fetch("info", key).get("size")  # which not every server tells
        whole = self.read(key) if size is None or size <= _MOST_BYTES_TO_FETCH_WHOLE else None
        yield OpenFile(size if whole is None else len(whole), read_into)

    @contextlib.contextmanager
    def create(self, key: str, size: int) -> Iterator[Transfer]:
        def write_at(offset: int, buffers: Sequence[Any]) -> None:
            for buffer in buffers:
                content[offset : (offset := offset + len(buffer))] = np.frombuffer(buffer, np.uint8)

        content = np.empty(size, np.uint8)
        yield write_at
        self.write(key, content.tobytes())

    def write(self, key: str, content: bytes) -> None:
        self._prepare_to_write(key)
        self._server.call("pipe_file", self._path(key), content)

    def replace(self, key: str, content: bytes) -> None:
        self.write(key, content)

    def create_if_absent(self, key: str, content: bytes, *, staging: str) -> bool:
        if self._server.can_rename:
            return self._create_by_renaming(key, content, staging)
        self._prepare_to_write(key)
        # If a reply is lost, the repeated request finds the file that the first one made.
        is_ours = self._create(key, content) or self._holds(key, content)
        # An object store has no empty folders. The file is published, so nothing may fail now.
        if not key.startswith(staging):
            with contextlib.suppress(Exception):
                witness = f"{posixpath.dirname(key)}/published/{json_files.METADATA}"
                self.write(witness, json_files.canonical(json_files.group()))
        return is_ours

    def creates_atomically(self) -> bool:
        self._require_no_cache()
        if "memory" in self._server.protocols:
            return True
        if not self._server.protocols & _CONDITIONAL_PROTOCOLS:
            return False
        # Some servers accept the condition and ignore it. Only a try can tell.
        key = TEMPORARY_PREFIX + random_id()
        try:
            self._create_conditionally(key, b"first")
            return not self._create_conditionally(key, b"second")
        except NotImplementedError:
            return False
        finally:
            with contextlib.suppress(Exception):
                self._server.call("rm_file", self._path(key))

    def delete(self, key: str) -> None:
        self._require_no_cache()
        server = self._server
        entries = server.call("find", self._path(key), withdirs=server.has_folders, detail=True)
        folders = {path for path, entry in entries.items() if entry.get("type") == "directory"}
        # One request for each file: s3fs drops the errors of a bulk delete.
        files = [path for path in entries if path not in folders]
        for error in server.failures("rm_file", files):
            if not isinstance(error, FileNotFoundError):
                raise error
        for path in sorted(folders, reverse=True):
            with contextlib.suppress(OSError):  # it is gone, or a writer has added to it
                server.call("rmdir", path)

    def temporaries(self) -> list[str]:
        keys = [*self.names(), *(f"writes/{name}" for name in self.names("writes"))]
        return [key for key in keys if posixpath.basename(key).startswith(TEMPORARY_PREFIX)]

    def uploads(self) -> list[Upload]:
        if "s3" not in self._server.protocols:
            return []
        bucket, _, root = self._path("").partition("/")
        prefix, uploads, position = posixpath.join(root, ""), list[Upload](), dict[str, str]()
        while True:
            page = self._server.call(
                "call_s3", "list_multipart_uploads", Bucket=bucket, Prefix=prefix, **position
            )
            uploads += [
                Upload(upload["Key"].removeprefix(prefix), upload["UploadId"])
                for upload in page.get("Uploads", ())
                if upload["Key"].startswith(prefix)
            ]
            if not page.get("IsTruncated"):
                return uploads
            position = {name: page[f"Next{name}"] for name in ("KeyMarker", "UploadIdMarker")}

    def abort(self, upload: Upload) -> None:
        self._require_no_cache()
        bucket, _, key = self._path(upload.key).partition("/")
        with contextlib.suppress(FileNotFoundError):
            self._server.call(
                "call_s3", "abort_multipart_upload", Bucket=bucket, Key=key, UploadId=upload.id
            )

    def _create_by_renaming(self, key: str, content: bytes, staging: str) -> bool:
        """Let no reader, and no crash, come between making a folder and filling it."""
        node, name = posixpath.split(key)
        staged = f"{staging}/{TEMPORARY_PREFIX}{random_id()}"
        try:
            self.write(f"{staged}/{name}", content)
            if self.exists(node):
                return False
            self._server.call("mv", self._path(staged), self._path(node))
            return True
        finally:
            self.remove(staged)

    def _holds(self, key: str, content: bytes) -> bool:
        try:
            return self.read(key) == content
        except CorruptStoreError:  # it has been removed since
            return False

    def _create(self, key: str, content: bytes) -> bool:
        try:
            return self._create_conditionally(key, content)
        except NotImplementedError:  # so `creates_atomically` is false
            if self.exists(key):
                return False
            self.write(key, content)
            return True

    def _create_conditionally(self, key: str, content: bytes, retries: int = 5) -> bool:
        """Return False if the file exists, which may be after a try whose reply was lost."""
        try:
            self._server.call("pipe_file", self._path(key), content, mode="create")
        except FileExistsError:
            return False
        except Exception as error:
            if getattr(error, "errno", None) == errno.ENOSYS:
                raise NotImplementedError(f"{self} takes no conditional writes.") from error
            if _http_status(error) == 412:  # s3fs knows only Amazon's wording of this
                return False
            if not retries or isinstance(error, PermissionError | FileNotFoundError):
                raise
            # S3 may fail requests that overlap, and a reply may be lost.
            time.sleep(random.uniform(0, _MOST_SECONDS_BEFORE_A_RETRY))
            return self._create_conditionally(key, content, retries - 1)
        return True

    @property
    def _server(self) -> _Connection:
        return _connect(self._url, self._options).uncached

    def _path(self, key: str) -> str:
        return posixpath.join(self._server.root, key).rstrip("/")

    def _fetch(self, method: str, key: str, **options: Any) -> Any:
        # Parts have random names and never change, so they alone are safe to take from a cache.
        source = _connect(self._url, self._options) if key.startswith("parts/") else self._server
        try:
            return source.call(method, self._path(key), **options)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            raise self.damaged(key, "is missing") from None

    def _prepare_to_write(self, key: str) -> None:
        self._require_no_cache()
        if self._server.has_folders:  # on S3, this would make a bucket
            parent = posixpath.dirname(self._path(key))
            for _ in parent.split("/"):  # another task may be first to make each level
                with contextlib.suppress(OSError):
                    self._server.call("makedirs", parent, exist_ok=True)
                    break

    def _require_no_cache(self) -> None:
        if "cache::" in self._url:
            raise ValueError(f"Expected a URL with no cache in it to write to, got {self}.")


class _Connection:
    """A file system, whose methods are run on fsspec's event loop."""

    def __init__(self, fs: Any, root: str) -> None:
        self.root = root
        self.protocols = {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)
        self.has_folders = not fs.async_impl and "memory" not in self.protocols
        """Blocking file systems, such as SFTP, have real folders. Object stores need none."""
        self.can_rename = self.has_folders and type(fs).mv is not fsspec.AbstractFileSystem.mv
        """fsspec's own ``mv`` only copies and deletes."""
        self.uncached: _Connection = self
        if isinstance(fs, CachingFileSystem):
            self.uncached = _Connection(fs.fs, root).uncached
        else:
            fs.dircache.use_listings_cache = False  # a remembered listing would hide other writers
        self._fs = fs if fs.async_impl else AsyncFileSystemWrapper(fs, asynchronous=True)
        is_serial = bool(self.uncached.protocols & _SERIAL_PROTOCOLS)
        self._lock = _turn if is_serial else contextlib.nullcontext()
        self._at_once = 1 if is_serial else _REQUESTS_AT_ONCE

    def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Call a method of the file system, and wait for its result."""
        request = getattr(self._fs, f"_{method}")
        with self._lock:
            return fsspec.asyn.sync(fsspec.asyn.get_loop(), request, *arguments, **options)

    def failures(self, method: str, paths: Sequence[str]) -> Iterator[BaseException]:
        """Call a method for each path, for several at a time, and yield the errors."""

        async def call_all(batch: Sequence[str]) -> list[Any]:
            requests = map(getattr(self._fs, f"_{method}"), batch)
            return await asyncio.gather(*requests, return_exceptions=True)

        for first in range(0, len(paths), self._at_once):
            with self._lock:
                batch = paths[first : first + self._at_once]
                results = fsspec.asyn.sync(fsspec.asyn.get_loop(), call_all, batch)
            yield from (result for result in results if isinstance(result, BaseException))


@functools.lru_cache
def _connect(url: str, options: bytes) -> _Connection:
    # Other code may share a cached instance, and run it on another event loop.
    fresh = {"skip_instance_cache": True}
    given = pickle.loads(options) | fresh
    first, *others = (link.partition("://")[0] for link in url.split("::"))
    for protocol in others:  # such as S3 behind a cache
        given[protocol] = given.get(protocol, {}) | fresh
    if fsspec.get_filesystem_class(first).async_impl:
        given["asynchronous"] = True
    fs, root = fsspec.url_to_fs(url, **given)
    if "?versionId=" in url or ("?" in url and "?" not in root):
        raise ValueError(
            f"fsspec takes what follows {_without_password(url).partition('?')[0]}? for a query, "
            "and would use another path. Choose a name without '?', and pass any options as "
            "storage_options."
        )
    return _Connection(fs, root)


def _without_password(url: str) -> str:
    return re.sub(r"(://[^/:@]*):[^/]*@", r"\1@", url)


def _http_status(error: Exception) -> int | None:
    match getattr(error.__cause__, "response", None):
        case {"ResponseMetadata": {"HTTPStatusCode": int(status)}}:
            return status
    return None


os.register_at_fork(after_in_child=_connect.cache_clear)
os.register_at_fork(
    before=_turn.acquire,
    after_in_parent=_turn.release,
    after_in_child=_turn.release,
)
