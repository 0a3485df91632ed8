"""Workers that die, that are small, or that lack something."""

import importlib
import os
import signal
import sys
from pathlib import Path

import dask
import numpy as np
import pytest
from distributed import Client, wait

import distrag as dr
from distrag import device as devices
from distrag.graph.runtime import config, fused_task, runs, workers
from tests import matrices
from tests.samples import assert_same, keyed

pytestmark = pytest.mark.cluster

GPU_LIMIT = 64 << 20


@pytest.fixture(scope="module")
def cluster_options(module_device):
    return {"memory_limit": "4GiB"} | (
        {"device_memory_limit": GPU_LIMIT} if module_device == "cuda" else {}
    )


def once(mark):
    """Tell whether this is the first call in any process."""
    try:
        Path(mark).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def die_after(module, name, mark):
    """On a worker, make the first call of a function kill the process just before it returns."""

    def deadly(*arguments, **options):
        result = original(*arguments, **options)
        if once(mark):
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    original = getattr(importlib.import_module(module), name)
    setattr(sys.modules[module], name, deadly)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("distrag.store.partition", "read_array"),
        ("distrag.kernels.csr", "transpose"),
        ("distrag.graph.runtime.scratch", "read_pieces"),
        ("distrag.store.partition", "write_array"),
    ],
)
def test_a_worker_that_is_killed_costs_only_time(client, module, name, tmp_path):
    s = matrices.matrix("uneven")
    m = dr.from_scipy(s, npartitions=4).to_zarr("m.zarr")
    client.run(die_after, module, name, tmp_path / "died")
    with dask.config.set({"distrag.scratch": tmp_path, "distrag.partition-size": 20_000}):
        turned = m.T.to_zarr("turned.zarr")
    assert (tmp_path / "died").exists()
    matrices.check_sparse(turned, s.T)


@pytest.mark.parametrize("name", ["write_pieces", "read_pieces"])
def test_a_sort_and_a_join_outlive_a_killed_worker(client, name, scratch, tmp_path):
    x = dr.from_ragged(r := keyed(0, 60, (3,)), npartitions=4).to_zarr("r.zarr")
    with dask.config.set({"distrag.partition-size": 1500}):
        t = dr.table({"a": x, "b": x.shuffle(0).to_zarr("y.zarr") * 2})
        client.run(die_after, "distrag.graph.runtime.scratch", name, tmp_path / "died")
        result = t.sort_by(t["a"].lengths()).to_zarr("t.zarr").compute()
    assert (tmp_path / "died").exists()
    expected = r[np.argsort(r.lengths(), kind="stable")]
    assert_same(result["a"], expected)
    assert_same(result["b"], expected * 2)
    assert not list(scratch.iterdir())


def test_a_table_of_two_stores_is_paired_by_position(client):
    r = keyed(0, 20, (3,))
    a, b = (dr.from_ragged(r, npartitions=count).to_zarr(f"{count}.zarr") for count in (2, 3))
    assert_same(dr.table({"a": a, "b": b}, on=None)["b"].compute(), r)


def fault_once(part, mark):
    if not once(mark):
        return part
    if part.device == "cpu":  # there is no context to poison, so its check is told so
        fused_task.gpu_fault = lambda: "cudaErrorIllegalAddress"
        raise RuntimeError("cudaErrorIllegalAddress")
    import cupy

    cupy.RawKernel('extern "C" __global__ void f(int* p) { *p = 1; }', "f")(
        (1,), (1,), (np.uintp(8),)
    )
    return part


@pytest.mark.filterwarnings("ignore:distrag. the worker")
def test_a_poisoned_worker_is_replaced(client, device, tmp_path):
    x, before = dr.from_ragged(r := keyed(0, 12), npartitions=4), client.run(os.getpid)
    with dask.config.set({"distrag.device": "auto"}):
        assert_same(x.map_partitions(fault_once, tmp_path / "mark", meta=r).compute(), r)
    client.wait_for_workers(2, timeout=120)
    assert len(set(client.run(os.getpid).values()) - set(before.values())) == 1
    assert "CUDA fault: cudaErrorIllegalAddress" in client.get_events("warn")[-1][1]
    assert_same((x * 2).compute(), r * 2)


def test_sizes_follow_the_workers_memory(client, device):
    def room(part):
        return np.full(len(part), devices.working_bytes(part.device))

    sizes = (8 << 20, 1 << 20) if device == "cuda" else (128 << 20, 32 << 20)
    x = dr.from_ragged(keyed(0, 1))
    assert (config.partition_bytes(), x.map_partitions(room).compute()[0]) == sizes
    rooms = [({"cuda": 64 << 30}, 2), ({"cuda": 16 << 30}, 2), ({"cpu": 10**9}, 4), ({}, 1)]
    sizes = [workers.WorkerLimits(*room).partition_bytes("auto") >> 20 for room in rooms]
    assert sizes == [512, 128, 32, 128]


def test_persisted_partitions_spill_and_come_back(client, device):
    def spilled(dask_worker):
        data = dask_worker.data
        if device == "cuda":
            return len(data.device_keys) - len(data.device)
        while data.fast:  # as Dask does at its own limit, which would take gigabytes to reach
            data.evict()
        return len(data.slow)

    rows = 40 * GPU_LIMIT // 2**22 if device == "cuda" else 40
    r = dr.Ragged.from_rows(np.random.default_rng(0).random((rows, 2**18), "float32"))
    with dask.config.set(scheduler="threads"):
        stored = dr.from_ragged(r, npartitions=40).to_zarr("x.zarr")
    wait(x := stored.persist())
    assert sum(client.run(spilled).values()) >= 30
    np.testing.assert_array_equal(x.max(axis=1).compute(), r.max(axis=1))


@pytest.fixture
def limit_memory(device, monkeypatch):
    """Return a function that makes local tasks believe that they run on a tiny worker."""

    def limit(size):
        monkeypatch.setattr(workers, "this_worker", object)
        monkeypatch.setattr(workers, "limits_of", lambda worker: {device: size})

    return limit


def test_a_row_that_cannot_fit_is_refused(device, limit_memory):
    r = dr.Ragged.from_rows([np.ones(n, "float32") for n in (9, 9, 200, 200, 300)])
    x = dr.from_ragged(r, divisions=[0, 2, 5]).to_zarr("x.zarr", codec=dr.FixedRange("int8", 1.0))
    limit_memory(1000)
    with pytest.raises(MemoryError, match="row 4 takes 1,200 bytes, and this worker has 1,000"):
        x.sum().compute(scheduler="sync")
    with dask.config.set(scheduler="sync"):
        assert x[:4].repartition(partition_size=900).sum().compute() == 418
        if device == "cpu":
            with pytest.raises(MemoryError, match=r"one takes 1,600 bytes.*repartition"):
                x[:4].sum().compute()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("sys.modules['distrag'] = None", r"worker tcp://.* lacks distrag"),
        ("distrag.__version__ = '0.0.1'", r"worker tcp://.* has distrag 0\.0\.1, and the client"),
        ("distrag._version.__version__ = '0.0.1'", r"This worker has distrag 0\.0\.1"),
    ],
)
def test_a_worker_with_the_wrong_software_is_named(client, change, message):
    def spoil(dask_worker):
        import distrag

        dask_worker.own_distrag = distrag, distrag.__version__
        exec(change, {"sys": sys, "distrag": distrag})

    def mend(dask_worker):
        distrag, version = dask_worker.own_distrag
        sys.modules["distrag"], distrag.__version__, distrag._version.__version__ = (
            distrag,
            version,
            version,
        )

    x = dr.from_ragged(keyed(0, 4))
    client.run(spoil)
    try:
        # A new client, since each checks a worker only once.
        with Client(client.scheduler.address), pytest.raises(RuntimeError, match=message):
            x.compute()
    finally:
        client.run(mend)


def test_a_worker_that_cannot_see_the_store_says_so(client, unshared_folder):
    x, path = dr.from_ragged(keyed(0, 4)), f"{unshared_folder}/x.zarr"
    with dask.config.set(scheduler="sync"):
        stored = x.to_zarr(path)
    with pytest.raises(FileNotFoundError, match="This worker cannot see the store"):
        stored.compute()
    with pytest.raises(FileNotFoundError, match="this worker cannot see the store"):
        x.to_zarr(path, mode="a")


def test_a_run_whose_worker_dies_is_repeated_and_counts_once(client, tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "_MIN_RUNS", 1)
    monkeypatch.setattr(runs, "_MIN_RUNS_PER_THREAD", 2)
    rows = dr.Ragged(np.arange(80), np.arange(0, 81, 2))
    x = dr.from_ragged(rows, npartitions=40).to_zarr(tmp_path / "x.zarr")
    client.run(die_after, "distrag.graph.runtime.runs", "run_steps", tmp_path / "died")
    assert (x * 2).sum().compute() == 2 * sum(range(80))
    assert (tmp_path / "died").exists()
    assert x.max(axis=1).compute().tolist() == list(range(1, 80, 2))
