"""An append, and the read of a row, cost no more in a store with a long history."""

import shutil
from pathlib import Path

import dask
import numpy as np
import pytest
import zarr

import distrag as dr
from distrag.store.folders.local import LocalFolder
from tests.store.places import at


def append(number, url="s.zarr", **options):
    rows = dr.from_ragged(dr.Ragged.from_nested([[number]]))
    return rows.to_zarr(url, mode="a", **{"resume": f"batch {number}", **options})


def numbers(version=None):
    return dr.from_zarr("s.zarr", version=version).compute().values.tolist()


@pytest.fixture(autouse=True)
def _one_thread():
    with dask.config.set(scheduler="sync"):
        yield


def test_a_named_append_reads_and_writes_no_more_after_many(monkeypatch, set_page_size):
    def cost(numbers):
        read.clear()
        size = dr.Store("s.zarr").nbytes
        for number in numbers:
            append(number)
        return len(read), dr.Store("s.zarr").nbytes - size

    read, original = [], LocalFolder.read
    monkeypatch.setattr(LocalFolder, "read", lambda *args: read.append(args) or original(*args))
    set_page_size(4)
    for number in range(8):
        append(number)
    (early_reads, early_bytes), early_repeat = cost(range(8, 24)), cost([2])
    cost(range(24, 72))
    late_reads, late_bytes = cost(range(72, 88))
    assert late_reads <= early_reads
    assert late_bytes < 1.1 * early_bytes
    assert cost([2]) == early_repeat
    assert numbers() == list(range(88))


@pytest.fixture
def paged(set_page_size):
    set_page_size(2)
    for number in range(14):
        append(number)
    return dr.Store("s.zarr")


def test_every_version_opens_whole_through_its_pages(paged):
    assert [version.rows for version in paged.versions()] == list(range(1, 15))
    assert all(numbers(version) == list(range(version)) for version in range(1, 15))
    assert paged.verify() == 14
    assert paged.vacuum(keep=3).parts == 0
    assert (numbers(12), paged.verify()) == (list(range(12)), 14)
    assert paged.compact().npartitions == 1
    assert paged.vacuum().parts == 14
    assert len(list(Path("s.zarr/parts").glob("*/"))) == 1
    assert len(append(3)) == 14


def test_zarr_alone_follows_the_pages(paged):
    def parts(entries):
        for entry in entries:
            is_page = "page" in entry
            yield from parts(root[entry["page"]].attrs["distrag"]["parts"]) if is_page else [entry]

    root = zarr.open_group("s.zarr", mode="r")
    entries = root["versions/0000000014"].attrs["distrag"]["parts"]
    assert [root[p["arrays"]["values"]["path"]][0] for p in parts(entries)] == list(range(14))


def test_a_lost_page_is_named_and_can_be_restored(paged):
    paged.vacuum()
    for page in list(Path("s.zarr").glob("parts/*-pages/*s/zarr.json")):
        page.unlink()
        for job in numbers, paged.vacuum, paged.verify:
            with pytest.raises(dr.CorruptStoreError, match=f"{page} is missing. To restore it"):
                job()
        shutil.copy(f"{page.parent}_backup/zarr.json", page)
    assert numbers() == list(range(14))
    Path(f"{page.parent}_backup/zarr.json").unlink()
    with pytest.raises(dr.CorruptStoreError, match="_backup"):
        paged.verify()


def test_names_hold_without_their_index(paged):
    shutil.rmtree("s.zarr/names")
    for number in 3, 14, 5, 14:
        append(number)
    assert numbers() == list(range(15))
    assert Path("s.zarr/names/zarr.json").exists()


def test_a_store_of_format_1_takes_appends(set_page_size):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format-1-names.zarr", "s.zarr")
    set_page_size(2)
    for number in 4, 5, 4:
        append(number)
    append(9, resume="día 2")
    assert numbers() == [1, 2, 3, 4, 5]


@at("moto")
def test_one_row_from_s3_takes_few_requests(place, s3_faults):
    rows = dr.Ragged(np.arange(400_000.0), np.arange(2001) * 200)
    place.write(rows.with_row_attrs(key=np.arange(2000).astype(str)), "w-")
    requests = []
    s3_faults.append(lambda *arguments: requests.append(arguments))
    x = place.open()
    assert x[777].compute().tolist() == rows[777].tolist()
    assert len(requests) <= 6
