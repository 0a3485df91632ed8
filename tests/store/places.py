"""Run one test body on stores in several file systems, and interrupt a job at any step."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import dask
import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

import distrag as dr
from distrag.store import folder_at
from distrag.store.folders import remote


class LookingFirst(LocalFileSystem):
    """A file system like SFTP: it has real folders, and cannot create a file atomically."""

    protocol = "looking"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("looking://"))


fsspec.register_implementation("looking", LookingFirst, clobber=True)


def at(*kinds):
    """Give a test a `place` of each kind: local, looking, memory, moto or seaweedfs."""
    return pytest.mark.parametrize("place", kinds, indirect=True)


def keys_of(*pieces):
    return [key for rows in pieces for key in rows.row_attrs["key"].tolist()]


def write_parts(delayed):
    """Run the tasks of a ``to_zarr(compute=False)``, and return the function that commits it."""
    tasks = [key for key in delayed.dask if key != delayed.key]
    parts = dict(zip(tasks, dask.get(delayed.dask, tasks), strict=True))
    return lambda: delayed.dask[delayed.key](parts)


def wrap_requests(patch, wrap):
    """Wrap the calls of fsspec's methods, as ``wrap(original)(connection, method, path, ...)``."""
    for name in ("call", "call_all"):
        patch.setattr(remote._Connection, name, wrap(getattr(remote._Connection, name)))


class Place(NamedTuple):
    """The URL of a store and its options, with shortcuts to use the store and its raw files."""

    url: str
    options: dict

    def write(self, rows, mode="a", npartitions=1, **options):
        collection = dr.from_ragged(rows, npartitions=npartitions)
        return collection.to_zarr(self.url, mode=mode, storage_options=self.options, **options)

    def open(self, version=None):
        return dr.from_zarr(self.url, version=version, storage_options=self.options)

    def keys(self):
        return keys_of(self.open().compute())

    def beside(self, name):
        return self._replace(url=f"{self.url.rpartition('/')[0]}/{name}")

    @property
    def store(self):
        return dr.Store(self.url, storage_options=self.options)

    @property
    def folder(self):
        return folder_at(self.url, self.options)

    @property
    def fs(self):
        return fsspec.url_to_fs(self.url, use_listings_cache=False, **self.options)[0]

    @property
    def root(self):
        return self.fs._strip_protocol(self.url)

    def files(self, key=""):
        """Return the content of each file, by its path below `key`."""
        fs, top = self.fs, f"{self.root}/{key}".rstrip("/")
        return {path.removeprefix(f"{top}/"): fs.cat_file(path) for path in fs.find(top)}

    def put(self, files, key=""):
        fs, top = self.fs, f"{self.root}/{key}".rstrip("/")
        for name, content in files.items():
            if isinstance(fs, LocalFileSystem):
                Path(top, name).parent.mkdir(parents=True, exist_ok=True)
            fs.pipe_file(f"{top}/{name}", content)

    def lose(self, key):
        """Delete a file or a folder, as a user would."""
        if isinstance(self.fs, LocalFileSystem) and Path(self.root, key).is_dir():
            shutil.rmtree(Path(self.root, key))
        for path in self.fs.find(f"{self.root}/{key}"):
            self.fs.rm_file(path)


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_at(step):
    """Let only the first `step` changes to files succeed. As after SIGKILL, no clean-up runs.

    Yields a list, which is empty afterwards if the block got to its end first.
    """
    kills, steps = [], iter(range(step))

    def guarded(original, changes=lambda *_: True):
        def operation(*arguments, **options):
            if changes(*arguments) and next(steps, None) is None:
                kills.append(step)
                raise Killed
            return original(*arguments, **options)

        return operation

    def is_a_change(connection, method, *_):
        return method in ("pipe_file", "rm_file", "mv")

    with pytest.MonkeyPatch.context() as patch, dask.config.set(scheduler="sync"):
        for name in ("mkdir", "pwritev", "rename", "unlink", "rmdir"):
            patch.setattr(os, name, guarded(getattr(os, name)))
        wrap_requests(patch, lambda original: guarded(original, is_a_change))
        with contextlib.suppress(Killed):
            yield kills
