"""A cluster of two worker processes, which the tests of a module share."""

from pathlib import Path

import pytest

import distrag as dr
from tests.cluster.forking import quick_workers


@pytest.fixture(scope="module")
def cluster_options():
    return {}


@pytest.fixture(scope="module")
def two_workers(module_device, cluster_options):
    """Start two worker processes, which share the GPU if there is only one."""
    options = {"n_workers": 2, "threads_per_worker": 1} | cluster_options
    with quick_workers(module_device), dr.local_cluster(**options) as client:
        yield client


@pytest.fixture
def client(two_workers, device):
    two_workers.wait_for_workers(2, timeout=120)
    return two_workers


@pytest.fixture
def unshared_folder(monkeypatch):
    """Return a path that leads each process to a different folder: its working directory."""
    monkeypatch.setattr(Path, "resolve", lambda path: path)
    return "/proc/self/cwd"
