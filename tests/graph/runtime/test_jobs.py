"""What a job copies, keeps, and takes from the caller's settings."""

import contextlib
import gc
import stat
import subprocess
import sys
import threading
import tracemalloc
import types
from pathlib import Path

import dask
import numpy as np
import pytest
import scipy.sparse

import distrag as dr
from distrag.device import concurrency, placement
from distrag.graph.runtime import config
from tests.samples import assert_same, keyed

R = keyed(0, 20)


def test_a_collection_keeps_the_values_that_it_was_given(device):
    rows = dr.Ragged(np.ones(3), splits := np.array([0, 1, 3]), row_attrs={"n": (n := np.ones(2))})
    rows, genes = rows.to(device), np.array(["a", "b"])
    matrix = scipy.sparse.csr_array(np.eye(2))
    x, shared = dr.from_ragged(rows), dr.from_ragged(rows, copy=False)
    m = dr.from_scipy(matrix, col_attrs={"gene": genes})
    rows.values[:], splits[1], n[:], genes[:] = 7, 2, 7, "z"
    matrix.data[:], matrix.indices[:] = 7, 0
    assert_same(x.compute(), dr.Ragged(np.ones(3), [0, 1, 3], row_attrs={"n": [1.0, 1.0]}))
    assert m.compute().toarray().tolist() == [[1, 0], [0, 1]]
    assert m.col_attrs["gene"].tolist() == ["a", "b"]
    assert shared.compute().values.tolist() == [7] * 3


@pytest.mark.parametrize(
    "made_from",
    [
        lambda x, other: other - x.mean().persist(),
        lambda x, other: other - dask.persist(x.to_dask_array())[0].mean(),
        lambda x, other: dr.from_delayed(x.to_delayed()),
        lambda x, other: dr.from_delayed([dask.delayed(abs)(x[:2].to_delayed()[0])]),
    ],
)
def test_rows_made_from_a_store_do_not_drop_a_later_append(made_from):
    other = dr.from_ragged(R)
    y = made_from(other.to_zarr("x.zarr"), other)
    other.to_zarr("x.zarr", mode="a")
    with pytest.raises(dr.ConflictError, match="would replace what version 2"):
        y.to_zarr("x.zarr", mode="w")
    assert len(dr.from_zarr("x.zarr")) == 2 * len(R)


def test_nor_do_rows_that_have_been_through_memory():
    y = dr.from_ragged(dr.from_ragged(R).to_zarr("x.zarr").compute() * 2)
    y.to_zarr("x.zarr", mode="a")  # the program knows of its own writes
    append = "import distrag as dr; dr.from_zarr('x.zarr')[:1].to_zarr('x.zarr', mode='a')"
    subprocess.run([sys.executable, "-c", append], check=True)
    dr.from_zarr("x.zarr", version=1)  # which shows nothing of the append
    with pytest.raises(dr.ConflictError, match=r"read version 1 .* written version 3"):
        y.to_zarr("x.zarr", mode="w")
    assert len(dr.from_zarr("x.zarr")) == 2 * len(R) + 1
    assert_same(y.to_zarr("x.zarr", mode="w").compute(), R * 2)


def test_a_collection_keeps_nothing_of_the_jobs_that_it_has_run():
    x = dr.from_ragged(dr.Ragged(np.ones(40_000), np.arange(40_001)), npartitions=2).to_zarr("x")
    x.sample(frac=0.5).compute()
    tracemalloc.start()
    try:
        for _ in range(5):
            x.sample(frac=0.5).compute()
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 100_000  # one sample's row numbers take more
    finally:
        tracemalloc.stop()


def test_the_garbage_collector_is_left_alone(monkeypatch):
    monkeypatch.setattr(gc, "disable", lambda: pytest.fail("the collector was turned off"))
    assert len(list(dr.from_ragged(R, npartitions=3).to_zarr("x.zarr"))) == len(R)


def test_row_splits_that_cannot_fit_are_refused_at_once():
    with pytest.raises(MemoryError, match=r"at least 7\.28 TiB"):
        dr.CSRCollection.random((10**12, 3), 0.0, npartitions=2).compute()


def test_looking_at_a_transpose_runs_no_job(device):
    m = dr.CSR.random((30, 20), 0.3, seed=0).with_col_attrs(gene=np.arange(20))
    lazy = dr.from_csr(m, npartitions=3)
    with dask.config.set({"distrag.partition-size": 600}):
        turned = lazy.T
        with dask.config.set(scheduler=lambda *_, **__: pytest.fail("a job ran")):
            assert dask.is_dask_collection(turned)
            count, _ = (
                turned.npartitions,
                (turned.name, turned.divisions, dask.tokenize.tokenize(turned)),
            )
        assert turned.tocsr().npartitions == count > 2
    persisted = dask.persist(turned)[0], turned.persist()
    for found in dask.compute(turned, lazy.T, *persisted):
        assert found.toarray().tolist() == m.toarray().T.tolist()
        assert found.row_attrs["gene"].tolist() == list(range(20))


@pytest.mark.parametrize("compute", [lambda own: own.compute(), dask.compute])
def test_scratch_folders_are_private(tmp_path, compute):
    def modes(part):
        return np.array([[stat.S_IMODE(own.stat().st_mode) for own in Path().iterdir()]])

    with dask.config.set({"distrag.scratch": tmp_path, "distrag.partition-size": 8}):
        turned = dr.from_csr(dr.CSR.from_dense([[1.0]])).T.tocsr()
        assert np.ravel(compute(turned.map_partitions(modes, meta=np.ones((1, 1), int)))) == 0o700


def setting_in_task(part):
    return np.full(len(part), config.device() == "cpu")


def check_the_device_is_read_at_submission():
    with dask.config.set({"distrag.device": "auto"}):
        y = dr.from_ragged(R).map_partitions(setting_in_task, meta=np.ones(1, bool))
        total, block, part = y.all(), y.to_dask_array(), y.to_delayed()[0]
    for setting in ("cpu", "auto"):
        with dask.config.set({"distrag.device": setting}):
            found = total.compute(), (total | False).compute(), *dask.compute(total, block, part)
        assert {bool(np.all(own)) for own in found} == {setting == "cpu"}


def test_the_device_is_read_at_submission():
    check_the_device_is_read_at_submission()


def annotations_of(collection):
    (layer,) = collection.__dask_graph__().layers.values()
    return [
        {name: own(key) for name, own in layer.annotations.items() if own(key) is not None}
        for key in layer
    ]


def test_annotations_stay_with_their_steps():
    x = dr.from_ragged(R)
    with dask.annotate(retries=3, resources={"disk": 1}):
        y = x * 2
    with dask.annotate(retries=1, resources={"GPU": 1}):
        z = y + 1
    assert annotations_of(z[:5] - 1) == [{"retries": 3, "resources": {"disk": 1, "GPU": 1}}]
    assert annotations_of(dr.concatenate([dr.from_ragged(R + 1), y])) == [
        {},
        {"retries": 3, "resources": {"disk": 1}},
    ]


@pytest.fixture
def fake_gpus(monkeypatch):
    """Stand in for CuPy on a host with four cards of 12 GiB. Each thread has a current one."""
    state = threading.local()

    @contextlib.contextmanager
    def using(gpu):
        before = current()
        state.gpu = before if gpu is None else gpu
        yield types.SimpleNamespace(id=state.gpu)
        state.gpu = before

    def current():
        return getattr(state, "gpu", 0)

    driver = types.SimpleNamespace(ctxGetCurrent=lambda: hasattr(state, "gpu"))
    runtime = types.SimpleNamespace(getDevice=current)
    cuda = types.SimpleNamespace(Device=using, driver=driver, runtime=runtime)
    monkeypatch.setitem(sys.modules, "cupy", types.SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(placement, "gpu_problem", lambda: None)
    monkeypatch.setattr(placement, "memory_bytes", lambda device: 12 << 30)
    monkeypatch.setattr(concurrency, "_semaphores", {})
    with dask.config.set({"distrag.device": "cuda"}):
        yield cuda


def loaded_by(load, count):
    return dr.from_map(load, range(count), meta=dr.Ragged.from_nested([[0]]), npartitions=count)


def test_threads_take_turns_on_a_gpu(fake_gpus):
    parsing, on_gpu = threading.Barrier(12, timeout=60), threading.Barrier(3, timeout=60)
    running = []

    def load(item):
        parsing.wait()  # all threads run until they need the GPU
        placement.resolve_device("cuda")
        running.append(item)
        on_gpu.wait()
        count = len(running)
        on_gpu.wait()
        running.remove(item)
        return [count]

    assert loaded_by(load, 12).compute(num_workers=12).values.tolist() == [3] * 12


def test_a_job_inside_a_task_shares_its_turn_and_its_gpu(fake_gpus, monkeypatch):
    monkeypatch.setattr(placement, "memory_bytes", lambda device: 1)  # room for one task

    def inner(item):
        placement.resolve_device("cuda")
        return [fake_gpus.runtime.getDevice()]

    def outer(item):
        placement.resolve_device("cuda")
        return loaded_by(inner, 3).compute().values

    with fake_gpus.Device(3):
        assert loaded_by(outer, 2).compute().tolist() == [[3, 3, 3]] * 2


def test_threads_use_the_callers_gpu(fake_gpus):
    def load(item):
        placement.resolve_device("cuda")
        return [fake_gpus.runtime.getDevice()]

    x = loaded_by(load, 2)
    with fake_gpus.Device(3):
        results = x.compute(), *dask.compute(x), *x.iter_partitions()
    assert {gpu for rows in results for gpu in rows.values} == {3}
