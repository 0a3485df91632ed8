"""Atomic output: a file appears under its name only once it is complete and on the disk.

A local file is written inside a hidden folder next to its target, and then renamed. Only the owner
may enter that folder, so nobody else can read the unfinished file, although the file itself is
created with the usual permissions.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from distrag.formats.compression import compressing
from distrag.formats.files import Location, local_path
from distrag.store.folders.base import TEMPORARY_PREFIX, random_id
from distrag.store.folders.local import failing_unless, sync

_may_replace = ContextVar("may_replace", default=True)


@contextlib.contextmanager
def only_new_files() -> Iterator[None]:
    """Make writers in the block raise FileExistsError if the target exists or appears meanwhile."""
    token = _may_replace.set(False)
    try:
        yield
    finally:
        _may_replace.reset(token)


def name_is_taken(name: object) -> FileExistsError:
    """Return the error for a target that exists under `only_new_files`."""
    return FileExistsError(f"{name} exists already. Pass --mode w to replace it.")


@contextlib.contextmanager
def replacing(path: Location) -> Iterator[Path]:
    """Yield a temporary path at which to create a file or a folder; then rename it to `path`.

    If the block raises, the temporary is removed and `path` is left as it was. Raises
    FileExistsError if `path` exists and is not a regular file.
    """
    with _Draft(path) as draft:
        yield draft.path
        draft.finish()
        draft.publish(may_replace=_may_replace.get())


@contextlib.contextmanager
def writing(path: Location) -> Iterator[Any]:
    """Yield a binary file that atomically replaces `path`, compressed if the name calls for it."""
    with replacing(path) as temporary, _compressed(temporary, path) as file:
        yield file


@contextlib.contextmanager
def writing_with_index(path: Location, index_path: Location) -> Iterator[tuple[Any, Any]]:
    """Yield two files like that of `writing`: one for data, and one for offsets into the data.

    Both are on the disk before either is renamed. The old index is removed first and the new index
    is renamed last, so even a killed process leaves no index that points into the wrong data. After
    an error, both old files are restored.
    """
    with _Draft(path) as data, _Draft(index_path) as index:
        with _compressed(data.path, path) as file, _compressed(index.path, index_path) as offsets:
            yield file, offsets
        data.finish()
        index.finish()
        try:
            if _may_replace.get():
                index.move_old_aside()
                data.link_old_aside()
            data.publish(may_replace=_may_replace.get())
            index.publish(may_replace=False)  # if one exists now, it is another writer's
        except BaseException:
            try:
                if not index.is_published:
                    data.restore_old()
                    index.restore_old()
            except OSError as error:
                error.add_note(f"Any old files are kept at {data.keep()} and {index.keep()}.")
                raise
            raise


@contextlib.contextmanager
def writing_at_url(url: Location, storage_options: Mapping[str, Any]) -> Iterator[Any]:
    """Yield a binary file that replaces a path or an fsspec URL once it is complete.

    Unlike `writing`, this never compresses.
    """
    system, target = fsspec.url_to_fs(os.fspath(url), **storage_options)
    if isinstance(system, LocalFileSystem):
        with replacing(target) as draft, draft.open("wb") as file:
            yield file
        return
    if system.isdir(target):
        raise FileExistsError(f"Expected a new URL or a file to replace, got the folder {target}.")
    temporary = f"{system._parent(target)}/{TEMPORARY_PREFIX}{random_id()}"
    try:
        with system.open(temporary, "wb") as file:
            yield file
        with contextlib.nullcontext() if _may_replace.get() else _reserving(system, target):
            try:
                system.cp_file(temporary, target)  # fsspec's generic mv expands [1], * and ?
            except NotImplementedError:  # as on SFTP and FTP, whose mv is a plain rename
                system.mv(temporary, target)
    finally:
        if system.exists(temporary):
            system.rm_file(temporary)


class _Draft:
    """A file or folder being written at `path`, inside a hidden folder next to its target.

    The hidden folder can also hold the target's old file. It is removed when the block ends.
    """

    def __init__(self, path: Location) -> None:
        self._target = target = local_path(path).resolve()
        if local_path(path).exists() and not target.is_file():
            raise FileExistsError(f"Expected a new path or a plain file to replace, got {target}.")
        if not (parent := target.parent).is_dir():
            raise FileNotFoundError(f"Expected a folder at {parent} to write {target.name} in.")
        self._folder = target.with_name(TEMPORARY_PREFIX + random_id())
        self.path, self._old = self._folder / "new", self._folder / "old"
        self._status: os.stat_result | None = None
        self._is_kept = False

    def __enter__(self) -> _Draft:
        self._folder.mkdir(mode=0o700)
        return self

    def __exit__(self, *_: object) -> None:
        if not self._is_kept:
            shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def is_published(self) -> bool:
        """Whether the new file now has the target's name."""
        return self._status is not None and _is_same_file(self._target, self._status)

    def finish(self) -> None:
        """Flush the draft to the disk, and give it the group and permissions of any old file."""
        for path in (*self.path.rglob("*"), self.path):
            sync(path)
        self._status = self.path.stat()
        if self._target.is_file():
            old = self._target.stat()
            mode = stat.S_IMODE(old.st_mode)
            if old.st_gid != self._status.st_gid:
                try:
                    os.chown(self.path, -1, old.st_gid)
                except OSError:  # the new group gets no more rights than all other users had
                    mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
            self.path.chmod(mode)

    def publish(self, *, may_replace: bool) -> None:
        """Give the draft the target's name. Raise FileExistsError if it may not replace a file."""
        if self.path.is_dir():
            try:
                _rename(self.path, self._target)  # fails if the target is a non-empty folder
            except OSError as error:
                if self._target.exists():
                    raise FileExistsError(f"{self._target} exists already.") from error
                raise
        elif may_replace:
            _rename(self.path, self._target)
        else:
            try:
                _rename_or_link(os.link, self.path, self._target)
            except FileExistsError:
                raise name_is_taken(self._target) from None
            except OSError:  # a file system without hard links
                with _reserving(LocalFileSystem(), str(self._target)):
                    _rename(self.path, self._target)

    def move_old_aside(self) -> None:
        """Move any old file into the hidden folder, from where `restore_old` can bring it back."""
        with contextlib.suppress(FileNotFoundError):
            _rename(self._target, self._old)

    def link_old_aside(self) -> None:
        """Like `move_old_aside`, but leave the old file in place too, if hard links allow it."""
        try:
            os.link(self._target, self._old)
        except OSError:
            self.move_old_aside()

    def restore_old(self) -> None:
        """Undo `publish`, and put back the file that was set aside."""
        if self._old.exists() and (self.is_published or not self._target.exists()):
            _rename(self._old, self._target)
        elif self.is_published:
            self._target.unlink()

    def keep(self) -> Path:
        """Stop the old file from being removed with the hidden folder, and return its path."""
        self._is_kept = self._old.exists()
        return self._old


@contextlib.contextmanager
def _compressed(temporary: Path, name: Location) -> Iterator[Any]:
    """Open `temporary` for writing, with the compression that its final `name` calls for."""
    with temporary.open("wb") as raw, compressing(raw, name) as file:
        yield file


@contextlib.contextmanager
def _reserving(system: Any, path: str) -> Iterator[None]:
    """Claim a new name by creating an empty file, which the block then replaces."""
    system.invalidate_cache(path)
    try:
        if system.exists(path):  # some servers ignore mode="create"
            raise FileExistsError
        if isinstance(system, LocalFileSystem):
            Path(path).touch(exist_ok=False)
        else:
            system.pipe_file(path, b"", mode="create")
    except FileExistsError:
        raise name_is_taken(path) from None
    try:
        yield
    except BaseException:
        system.rm_file(path)
        raise


def _rename(source: Path, target: Path) -> None:
    _rename_or_link(os.replace, source, target)


def _rename_or_link(call: Callable[[Path, Path], None], source: Path, target: Path) -> None:
    """Call ``os.replace`` or ``os.link``, and flush the target's folder to the disk."""
    status = source.stat()
    with failing_unless(lambda: _is_same_file(target, status)):
        call(source, target)
    sync(target.parent)


def _is_same_file(path: Path, status: os.stat_result) -> bool:
    return path.exists() and os.path.samestat(path.stat(), status)
