import dask
import pytest

import distrag as dr


@pytest.fixture(scope="module")
def cluster_options():
    return {}


@pytest.fixture(scope="module")
def two_workers(module_device, cluster_options):
    """Start two worker processes, which share the GPU if there is only one."""
    with dask.config.set({"distrag.device": module_device}):
        client = dr.local_cluster(**{"n_workers": 2, "threads_per_worker": 1} | cluster_options)
    with client:
        yield client


@pytest.fixture
def client(two_workers, device):
    two_workers.wait_for_workers(2, timeout=120)
    return two_workers
