"""Choosing a device, launching kernels, and moving arrays."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import dask
import google_crc32c
import numpy as np
import pytest

import distrag as dr
from distrag.device import cores, placement, resolve_device, staging, to_device, to_host
from distrag.kernels.checksum import crc32c
from distrag.kernels.gather import cuda
from tests.samples import keyed


@pytest.fixture
def broken_gpu(monkeypatch):
    """Pretend that the machine has a GPU which cannot be used."""
    monkeypatch.setattr(placement, "_gpu_is_visible", lambda: True)
    monkeypatch.setattr(placement, "gpu_problem", lambda: "it is on fire")


def test_a_gpu_that_cannot_be_used_is_reported(broken_gpu):
    with pytest.warns(RuntimeWarning, match="has a GPU, but it is on fire"):
        assert resolve_device("auto") == "cpu"
    with pytest.raises(RuntimeError, match="'cuda' was asked for, but it is on fire"):
        resolve_device("cuda")
    assert resolve_device("cpu") == "cpu"


def test_an_unknown_device_is_refused_on_the_client():
    x = dr.from_ragged(keyed(0, 3))
    with dask.config.set({"distrag.device": "gpu"}), pytest.raises(ValueError, match="got 'gpu'"):
        x.__dask_graph__()


def test_kernels_keep_to_one_core_inside_a_task():
    threads = set()

    def spread(part):
        threads.add(threading.get_ident())
        cores.on_all_cores(lambda job: threads.add(threading.get_ident()), range(8))
        return part

    dr.from_ragged(keyed(0, 3)).map_partitions(spread, meta=keyed(0, 3)).compute()
    assert len(threads) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("starts", lambda good: good.astype("int32"), TypeError, "must be int64"),
        ("splits", lambda good: good[::-1], TypeError, "C-contiguous"),
        ("starts", lambda good: good.get(), TypeError, "CuPy array"),
        ("span", lambda good: np.int64(2**31), OverflowError, "int32"),
    ],
)
def test_the_launcher_checks_arguments_against_the_source(name, value, error, message):
    starts, splits, out = (to_device(np.array(a), "cuda") for a in ([7], [0, 2], [0, 0]))
    arguments = {"starts": starts, "splits": splits, "out": out}
    arguments |= {"runs": 1, "step": 1, "items": 2, "span": 32}
    with pytest.raises(error, match=message):
        cuda._POSITIONS.launch(1, 32, **{**arguments, name: value(arguments[name])})


def test_checksums_of_every_length_and_alignment(device):
    content = np.random.default_rng(0).integers(0, 256, 30_000, np.uint8)
    there = to_device(content, device)
    for size in (*range(1, 10), 1020, 1023, 1024, 1025, 1028, 2051, 9001):
        for start in range(4):
            rows = np.s_[start : start + 3 * size]
            expected = [google_crc32c.value(bytes(row)) for row in content[rows].reshape(3, size)]
            assert crc32c(there[rows].reshape(3, size)).tolist() == expected


@pytest.mark.gpu
def test_large_arrays_move_through_a_few_pinned_buffers_after_their_kernels():
    import cupy

    slowly = cupy.ElementwiseKernel(
        "T x", "T y", "for (auto t = clock64(); !i && clock64() - t < 1e8;); y = 2 * x"
    )

    def round_trip(seed):
        values = np.random.default_rng(seed).random((1_000_001, 5))
        return np.array_equal(to_host(slowly(to_device(values, "cuda"))), 2 * values)

    staging._idle_buffers.clear()
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(round_trip, range(6)))
    (buffers,) = staging._idle_buffers.values()
    assert 0 < len(buffers) <= staging.MAX_THREADS


def test_no_piece_outlives_a_transfer_that_is_interrupted(set_piece_bytes):
    set_piece_bytes(1)
    begun, ended = [], []

    def visit(first, piece):
        if first == 0:
            raise KeyboardInterrupt
        begun.append(first)
        time.sleep(0.05)
        ended.append(first)

    with pytest.raises(KeyboardInterrupt):
        staging.drain(np.zeros((200, 1), np.uint8), visit)
    ended_in_time = sorted(ended)
    time.sleep(0.1)
    assert sorted(begun) == ended_in_time
