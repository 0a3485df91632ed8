"""`RemoteFolder`: a store at an fsspec URL, such as on S3.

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
from collections.abc import Iterable, Iterator, Mapping, Sequence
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

_MAX_RETRY_DELAY_SECONDS = 0.5
# A smaller shard is fetched whole, in one request. Its label, index and data would take three.
_MAX_BYTES_TO_FETCH_WHOLE = 1 << 19
_REQUESTS_AT_ONCE = 64
_MISSING = FileNotFoundError, IsADirectoryError, NotADirectoryError
_RANGE_PAST_THE_END = 416  # an HTTP status

# For mode="create", these clients send a conditional request, which is atomic. Other clients check
# whether the file exists and then write it, which is not.
_CONDITIONAL_PROTOCOLS = {"s3", "gs", "abfs"}

# These clients are not thread-safe, so one lock serialises all calls to them.
_SERIAL_PROTOCOLS = {"memory", "sftp", "ftp", "tar"}
_serial_lock = threading.Lock()


class RemoteFolder(Folder):
    """A folder at a URL. It holds only the URL and options, and each process connects itself."""

    is_remote = True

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
        # Some tools mark a folder with an empty object named "<folder>/". Leave that marker out.
        names = (entry["name"] for entry in entries if entry["name"] != f"{path}/")
        return [posixpath.basename(name.rstrip("/")) for name in names]

    def size(self, key: str) -> int:
        files = self._server.call("find", self._path(key), detail=True)
        return sum(file.get("size") or 0 for file in files.values())

    def read(self, key: str) -> bytes:
        # To fetch a file in several ranges at once, s3fs would first ask for its size.
        options = {"max_concurrency": 1} if "s3" in self._source_of(key).protocols else {}
        return bytes(self._fetch("cat_file", key, **options))

    @contextlib.contextmanager
    def open(self, key: str, size: int = 0) -> Iterator[OpenFile]:
        def read_into(offset: int, buffers: Sequence[Any]) -> None:
            end = offset + sum(map(len, buffers))
            if whole is None:
                content = memoryview(self._fetch("cat_file", key, start=offset, end=end))
            else:
                content = memoryview(whole)[offset:end]
            if len(content) < end - offset:
                raise self.damaged(key, "is truncated")
            if len(content) > end - offset:
                raise OSError(f"The server of {self} does not honour requests for byte ranges.")
            for buffer in buffers:
                buffer[:], content = content[: len(buffer)], content[len(buffer) :]

        size = size or self._fetch("info", key).get("size") or 0  # not every server reports it
        whole = self.read(key) if size <= _MAX_BYTES_TO_FETCH_WHOLE else None
        yield OpenFile(size if whole is None else len(whole), read_into)

    def read_ranges(self, ranges: Iterable[tuple[str, int, Any]]) -> None:
        wanted = list(ranges)
        requests = [
            (self._path(key), {"start": offset, "end": offset + len(buffer)})
            for key, offset, buffer in wanted
        ]
        replies = self._source_of(wanted[0][0]).call_all("cat_file", requests) if wanted else ()
        for (key, _, buffer), reply in zip(wanted, replies, strict=True):
            if isinstance(reply, _MISSING):
                raise self.damaged(key, "is missing")
            if isinstance(reply, BaseException) and _http_status(reply) != _RANGE_PAST_THE_END:
                raise reply
            if isinstance(reply, BaseException) or len(reply) < len(buffer):
                raise self.damaged(key, "is truncated")
            if len(reply) > len(buffer):
                raise OSError(f"The server of {self} does not honour requests for byte ranges.")
            buffer[:] = np.frombuffer(reply, np.uint8)

    @contextlib.contextmanager
    def create(self, key: str, size: int) -> Iterator[Transfer]:
        def write_at(offset: int, buffers: Sequence[Any]) -> None:
            for buffer in buffers:
                content[offset : offset + len(buffer)] = np.frombuffer(buffer, np.uint8)
                offset += len(buffer)

        content = np.empty(size, np.uint8)
        yield write_at
        self.write(key, content.tobytes())

    def write(self, key: str, content: bytes) -> None:
        self._prepare_to_write(key)
        self._server.call("pipe_file", self._path(key), content)

    def replace(self, key: str, content: bytes) -> None:
        self.write(key, content)  # on an object store, every upload is atomic

    def create_if_absent(self, key: str, content: bytes, *, staging: str) -> bool:
        if self._server.can_rename:
            return self._create_by_renaming(key, content, staging)
        self._prepare_to_write(key)
        # After a lost reply, the retry fails on the file that the first request made, so compare.
        is_ours = self._create(key, content) or self._has_content(key, content)
        # An object store has no empty folders, so a second file keeps this one listed if the first
        # is lost. The first is already published, so an error here must not be raised.
        if not key.startswith(staging):
            with contextlib.suppress(Exception):
                json_files.write(self, f"{posixpath.dirname(key)}/published", json_files.group())
        return is_ours

    def creates_atomically(self) -> bool:
        self._require_no_cache()
        if "memory" in self._server.protocols:
            return True
        if not self._server.protocols & _CONDITIONAL_PROTOCOLS:
            return False
        # Some servers accept the condition and ignore it. Test it by creating one file twice.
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
        files = [(path, dict[str, Any]()) for path in entries if path not in folders]
        for reply in server.call_all("rm_file", files):
            if isinstance(reply, BaseException) and not isinstance(reply, FileNotFoundError):
                raise reply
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
            for upload in page.get("Uploads", ()):
                if (path := upload["Key"]).startswith(prefix):
                    abort = functools.partial(self._abort_upload, bucket, path, upload["UploadId"])
                    uploads.append((path.removeprefix(prefix), abort))
            if not page.get("IsTruncated"):
                return uploads
            position = {name: page[f"Next{name}"] for name in ("KeyMarker", "UploadIdMarker")}

    def _abort_upload(self, bucket: str, path: str, upload_id: str) -> None:
        self._require_no_cache()
        with contextlib.suppress(FileNotFoundError):
            self._server.call(
                "call_s3", "abort_multipart_upload", Bucket=bucket, Key=path, UploadId=upload_id
            )

    def _create_by_renaming(self, key: str, content: bytes, staging: str) -> bool:
        """Fill a temporary folder and rename it, so that the new folder is never seen empty."""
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

    def _has_content(self, key: str, content: bytes) -> bool:
        try:
            return self.read(key) == content
        except CorruptStoreError:  # it has been removed since
            return False

    def _create(self, key: str, content: bytes) -> bool:
        """Create a file, atomically if the server can. Return False if it exists."""
        try:
            return self._create_conditionally(key, content)
        except NotImplementedError:  # the user has promised that there is a single writer
            if self.exists(key):
                return False
            self.write(key, content)
            return True

    def _create_conditionally(self, key: str, content: bytes, retries: int = 5) -> bool:
        """Create a file with a conditional request. Return False if it exists.

        It may exist because an earlier try of this same call succeeded and its reply was lost.
        Raises `NotImplementedError` if the server rejects conditional requests.
        """
        try:
            self._server.call("pipe_file", self._path(key), content, mode="create")
        except FileExistsError:
            return False
        except Exception as error:
            if getattr(error, "errno", None) == errno.ENOSYS:
                raise NotImplementedError(f"{self} does not support conditional writes.") from error
            if _http_status(error) == 412:  # Precondition Failed: s3fs knows only Amazon's text
                return False
            if not retries or isinstance(error, PermissionError | FileNotFoundError):
                raise
            # S3 may fail requests that overlap, and a reply may be lost.
            time.sleep(random.uniform(0, _MAX_RETRY_DELAY_SECONDS))
            return self._create_conditionally(key, content, retries - 1)
        return True

    @property
    def _server(self) -> _Connection:
        """The connection to the file system itself, bypassing any cache in the URL."""
        return _connect(self._url, self._options).uncached

    def _path(self, key: str) -> str:
        return posixpath.join(self._server.root, key).rstrip("/")

    def _fetch(self, method: str, key: str, **options: Any) -> Any:
        """Call a method that reads a file. Raises `CorruptStoreError` if the file is missing."""
        try:
            return self._source_of(key).call(method, self._path(key), **options)
        except _MISSING:
            raise self.damaged(key, "is missing") from None
        except OSError as error:
            if _http_status(error) == _RANGE_PAST_THE_END:
                raise self.damaged(key, "is truncated") from None
            raise

    def _source_of(self, key: str) -> _Connection:
        # Only parts may come from a cache, because they have random names and never change.
        return _connect(self._url, self._options) if key.startswith("parts/") else self._server

    def _prepare_to_write(self, key: str) -> None:
        self._require_no_cache()
        if self._server.has_folders:  # on S3, makedirs would create a bucket
            parent = posixpath.dirname(self._path(key))
            for _ in parent.split("/"):  # it fails whenever another task wins the race for a level
                with contextlib.suppress(OSError):
                    self._server.call("makedirs", parent, exist_ok=True)
                    break

    def _require_no_cache(self) -> None:
        if "cache::" in self._url:
            raise ValueError(f"Expected a URL with no cache in it to write to, got {self}.")


class _Connection:
    """An fsspec file system, whose methods are called on fsspec's event loop."""

    def __init__(self, fs: Any, root: str) -> None:
        self.root = root
        self.protocols = {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)
        self.has_folders = not fs.async_impl and "memory" not in self.protocols
        """Whether folders must be created, as on SFTP. The async clients are object stores."""
        self.can_rename = self.has_folders and type(fs).mv is not fsspec.AbstractFileSystem.mv
        """Whether ``mv`` is a real rename. The default in fsspec copies and then deletes."""
        self.uncached: _Connection = self
        if isinstance(fs, CachingFileSystem):
            self.uncached = _Connection(fs.fs, root).uncached
        else:
            fs.dircache.use_listings_cache = False  # a cached listing would hide other writers
        self._fs = fs if fs.async_impl else AsyncFileSystemWrapper(fs, asynchronous=True)
        is_serial = bool(self.uncached.protocols & _SERIAL_PROTOCOLS)
        self._lock = _serial_lock if is_serial else contextlib.nullcontext()
        self._at_once = 1 if is_serial else _REQUESTS_AT_ONCE

    def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Call a method of the file system, and wait for its result."""
        request = getattr(self._fs, f"_{method}")
        with self._lock:
            return fsspec.asyn.sync(fsspec.asyn.get_loop(), request, *arguments, **options)

    def call_all(self, method: str, requests: Sequence[tuple[str, Any]]) -> Iterator[Any]:
        """Call a method with each (path, options), in batches. Yield each result or exception."""
        request = getattr(self._fs, f"_{method}")

        async def call_batch(batch: Sequence[tuple[str, Any]]) -> list[Any]:
            calls = (request(path, **options) for path, options in batch)
            return await asyncio.gather(*calls, return_exceptions=True)

        for first in range(0, len(requests), self._at_once):
            with self._lock:
                batch = requests[first : first + self._at_once]
                results = fsspec.asyn.sync(fsspec.asyn.get_loop(), call_batch, batch)
            yield from results


@functools.lru_cache
def _connect(url: str, options: bytes) -> _Connection:
    """Return this process's connection for a URL and its pickled storage options."""
    # Bypass fsspec's instance cache: other code may use a shared instance on another event loop.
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
            f"fsspec reads what follows {_without_password(url).partition('?')[0]}? as a query, "
            "and would use another path. Choose a name without '?', and pass any options as "
            "storage_options."
        )
    return _Connection(fs, root)


def _without_password(url: str) -> str:
    return re.sub(r"(://[^/:@]*):[^/]*@", r"\1@", url)


def _http_status(error: BaseException) -> int | None:
    """Return the HTTP status of the botocore error behind an error from s3fs, if there is one."""
    match getattr(error.__cause__, "response", None):
        case {"ResponseMetadata": {"HTTPStatusCode": int(status)}}:
            return status
    return None


# A forked child must neither share its parent's connections nor inherit a lock that is held.
os.register_at_fork(after_in_child=_connect.cache_clear)
os.register_at_fork(
    before=_serial_lock.acquire,
    after_in_parent=_serial_lock.release,
    after_in_child=_serial_lock.release,
)
