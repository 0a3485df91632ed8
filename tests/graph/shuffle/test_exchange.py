"""What an exchange reads, where it may keep its files, and damage to those."""

import hashlib
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest

import distrag as dr
from distrag.device import to_device, to_host
from distrag.graph.runtime import scratch as scratch_files
from distrag.kernels.sha256 import sha256
from distrag.store.folders.local import LocalFolder
from tests.graph.shuffle.frames import check_rows, rows_of
from tests.samples import assert_same, keyed

R = keyed(0, 200, (16,), longest=30)


@pytest.fixture
def x(device, scratch):
    with dask.config.set({"distrag.partition-size": R.nbytes // 8, "scheduler": "sync"}):
        yield dr.from_ragged(R).to_zarr("x.zarr")


@pytest.mark.parametrize(
    "job", [lambda x: x.shuffle(0), lambda x: x.sort_by("key"), lambda x: x[::-1].sort_by("number")]
)
def test_each_row_is_read_once_from_the_store_and_once_from_scratch(x, job, read, monkeypatch):
    def counted(folder, ranges):
        ranges = list(ranges)
        sizes.extend(len(buffer) for *_, buffer in ranges)
        original(folder, ranges)

    sizes, original = [], LocalFolder.read_ranges
    monkeypatch.setattr(LocalFolder, "read_ranges", counted)
    assert read(lambda: job(x).compute())["values"] == read(x.compute)["values"]
    assert R.values.nbytes < sum(sizes) < 1.4 * R.values.nbytes


def test_building_a_sort_or_a_shuffle_reads_nothing(x, read):
    assert not read(lambda: len(x.sort_by(x.sum(axis=(1, 2)))))
    assert not read(lambda: len(x.shuffle(0)))
    assert not read(lambda: x.unique(return_inverse=True))


def test_sides_in_about_one_order_need_no_files(x, monkeypatch):
    monkeypatch.setattr(scratch_files, "write_pieces", None)
    kept = x[np.arange(200) % 5 > 0].to_zarr("kept.zarr")
    with dask.config.set({"distrag.partition-size": R.nbytes // 3}):
        assert_same(dr.align(kept, x, join="inner")[1].compute(), R[np.arange(200) % 5 > 0])


def test_a_few_rows_need_no_files(x, monkeypatch):
    shuffled = x.shuffle(0)
    aligned = dr.align(shuffled.to_zarr("shuffled.zarr"), x)[1]
    monkeypatch.setattr(scratch_files, "write_pieces", None)
    for result in shuffled, aligned:
        assert_same(result[3:90:7].compute(), R.shuffle(0)[3:90:7])


def test_sources_on_two_devices(device):
    x = dr.from_ragged(R, npartitions=2)
    both = dr.concatenate([x.persist(), x.to_zarr("x.zarr")]).shuffle(0)
    assert both.lengths().compute().tolist() == dr.concatenate([R, R]).shuffle(0).lengths().tolist()


def test_large_arrays_pass_in_several_blocks(x, set_piece_bytes):
    set_piece_bytes(1000)
    assert_same(x.shuffle(0).compute(), R.shuffle(0))


def test_an_iteration_runs_the_exchange_once(x, read):
    assert read(lambda: list(x.shuffle(0).iter_partitions())) == read(x.shuffle(0).compute)


def test_random_keys_give_one_order_for_all_columns(x):
    noise = x.map_partitions(lambda part: np.random.default_rng().random(len(part)), same_rows=True)
    t = dr.table({"x": x, "noise": noise}).sort_by(noise).compute()
    assert (np.diff(t["noise"]) >= 0).all()
    assert_same(t["x"].sort_by("number"), R)


@pytest.mark.parametrize("damage", ["flip", "zero", "cut", "lose"])
def test_a_damaged_file_is_an_error(x, monkeypatch, damage):
    def write_badly(folder, key, pieces):
        written, path = original(folder, key, pieces), Path(folder.root, key)
        if pieces.rows.ragged_axes:
            content = bytearray(path.read_bytes())
            content[-9] ^= 1
            changed = {"flip": content, "zero": bytes(len(content)), "cut": content[:-1]}
            path.unlink() if damage == "lose" else path.write_bytes(changed[damage])
        return written

    original = scratch_files.write_pieces
    monkeypatch.setattr(scratch_files, "write_pieces", write_badly)
    with pytest.raises(OSError, match=r"The scratch file .*/pieces/.* Run the job again"):
        x.shuffle(0).compute()


def test_the_scratch_folder_may_be_a_url(device):
    with dask.config.set({"distrag.scratch": "memory://scratch", "distrag.partition-size": 400}):
        x = dr.from_ragged(rows_of("nested", range(40))).sort_by("number", descending=True)
        check_rows(x, "nested", pd.DataFrame({"number": np.arange(40)[::-1]}))


def test_digests_are_sha256(device):
    splits = np.cumsum([0, *range(200), 5000])
    words = np.random.default_rng(0).integers(0, 256, (splits[-1], 1), np.uint8)
    digests = to_host(sha256(to_device(words, device), to_device(splits, device)))
    for digest, row in zip(digests, np.split(words, splits[1:-1]), strict=True):
        assert digest.tobytes() == hashlib.sha256(row.tobytes()).digest()
