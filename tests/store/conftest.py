"""Fixtures for the store's tests."""

import os
import tempfile
import uuid
from pathlib import Path

import dask
import pytest

from distrag.store.folders import remote
from tests.store.places import Place


@pytest.fixture(autouse=True)
def _no_retry_delay(monkeypatch):
    monkeypatch.setattr(remote, "_MAX_RETRY_DELAY_SECONDS", 0)


@pytest.fixture
def ram_disk(tmp_path, monkeypatch):
    """Run a test in a folder in memory, if there is one, where many small files cost less."""
    parent = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        monkeypatch.chdir(folder)
        yield Path.cwd()


@pytest.fixture
def place(request, ram_disk):
    """Return the `Place` for a new store, on the file system that `tests.store.places.at` names."""
    if request.param == "local":
        yield Place(str(ram_disk / "s.zarr"), {})
    elif request.param == "looking":
        with dask.config.set({"distrag.single-writer": True}):
            yield Place(f"looking://{ram_disk}/s.zarr", {})
    elif request.param == "memory":
        yield Place(f"memory://{uuid.uuid4().hex}/s.zarr", {})
    else:
        fixture = {"moto": "bucket", "seaweedfs": "real_bucket"}[request.param]
        yield Place(*request.getfixturevalue(fixture))
