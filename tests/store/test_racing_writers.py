"""Writers that race all land, or are refused where the file system cannot keep them apart."""

import multiprocessing
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import dask
import pytest

import distrag as dr
from distrag.store import Write, json_files
from tests.s3_servers import refusal
from tests.samples import keyed
from tests.store.places import Place, at, keys_of

A, B = keyed(0, 3), keyed(1, 2)
ONE_WRITER = {"distrag.single-writer": True}


@pytest.fixture
def hasty_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@at("local", "memory", "seaweedfs")
def test_appends_from_threads_all_land_beside_a_vacuum(place):
    pieces, ready = [keyed(seed, 2) for seed in range(4)], threading.Barrier(5)

    def append(rows):
        write = Write.begin(place.folder, "a", rows.schema, token="", partitions=1)
        part = write.add(0, rows)
        ready.wait(120)
        write.commit([part])

    with ThreadPoolExecutor(4) as pool:
        appends = [pool.submit(append, rows) for rows in pieces]
        ready.wait(120)
        while not all(each.done() for each in appends):
            place.store.vacuum()
    for each in appends:
        each.result()
    assert sorted(place.keys()) == keys_of(*pieces)


@pytest.mark.cluster
@at("local", "seaweedfs")
def test_appends_from_processes_all_land(place):
    pieces = [keyed(seed, 2) for seed in range(6)]
    context = multiprocessing.get_context("forkserver")  # to import only once
    context.set_forkserver_preload(["distrag", "distributed.worker", "s3fs"])
    writes = [Write.begin(place.folder, "a", A.schema, token="", partitions=1) for _ in pieces]
    parts = [[write.add(0, rows)] for write, rows in zip(writes, pieces, strict=True)]
    ready = context.Barrier(3)
    with ProcessPoolExecutor(3, context, initializer=ready.wait) as pool:
        versions = [manifest.version for manifest in pool.map(Write.commit, writes, parts)]
    assert sorted(versions) == [1, 2, 3, 4, 5, 6]
    assert sorted(place.keys()) == keys_of(*pieces)


@pytest.mark.usefixtures("hasty_threads")
@at("memory", "seaweedfs")
def test_one_of_many_threads_creates_a_file(place):
    def create(attempt):
        ready.wait(120)
        return json_files.publish(place.folder, f"writes/{attempt // threads}", attempt, "writes")

    # SeaweedFS makes each rival wait for a second.
    threads, rounds = (3, 2) if place.options else (8, 40)
    ready = threading.Barrier(threads)
    with ThreadPoolExecutor(threads) as pool:
        assert sum(pool.map(create, range(threads * rounds))) == rounds


@pytest.fixture(params=["ignores the condition", "rejects the condition", "has no condition"])
def unsafe(request, tmp_path):
    def fault(request, serve):
        if request.environ.pop("HTTP_IF_NONE_MATCH", None) and rejects:
            request.get_data()
            return refusal(501, "NotImplemented")
        return None

    if request.param == "has no condition":
        return Place(f"looking://{tmp_path}/s.zarr", {})
    rejects = request.param == "rejects the condition"
    request.getfixturevalue("s3_faults").append(fault)
    return Place(*request.getfixturevalue("bucket"))


def test_nothing_is_published_where_a_race_could_lose_rows_unless_there_is_one_writer(unsafe):
    def assert_refused(*jobs):
        before = unsafe.files()
        for job in jobs:
            with pytest.raises(OSError, match=r"distrag\.single-writer"):
                job()
        assert unsafe.files() == before

    assert_refused(lambda: unsafe.write(A))
    with dask.config.set(ONE_WRITER):
        unsafe.write(A, npartitions=2), unsafe.write(B, compute=False)
    assert_refused(
        lambda: unsafe.write(B),
        lambda: unsafe.write(B, "w"),
        lambda: unsafe.write(B, resume=True),
        unsafe.store.compact,
        lambda: unsafe.store.vacuum(abandon=True),
    )
    with dask.config.set(ONE_WRITER):
        unsafe.write(B, resume=True), unsafe.store.compact()
    assert unsafe.store.vacuum().parts == 3
    assert unsafe.keys() == keys_of(A, B)


def test_the_setting_is_true_or_false():
    with dask.config.set({"distrag.single-writer": "no"}), pytest.raises(ValueError, match="'no'"):
        dr.from_ragged(A).to_zarr("s.zarr")
