"""Creating, appending and replacing: each write is one new version, or leaves no trace."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import zarr

import distrag as dr
from distrag.store import Write, folder_at, json_files, limits
from tests.samples import assert_same, keyed

OLD, NEW, OTHER = keyed(0, 6), keyed(1, 5), keyed(2, 4)


def write(r, mode, **options):
    return dr.from_ragged(r, npartitions=2).to_zarr("s.zarr", mode=mode, **options)


def latest():
    return dr.from_zarr("s.zarr").compute()


def test_create_append_and_replace():
    reader = write(OLD, "w-")
    with pytest.raises(FileExistsError, match="mode 'w' to replace"):
        write(NEW, "w-")
    assert_same(write(NEW, "a").compute(), dr.concatenate([OLD, NEW]))
    assert_same(write(OTHER.astype("int8"), "w").compute(), OTHER.astype("int8"))
    assert_same(reader.compute(), OLD)
    assert len(dr.from_zarr("s.zarr", version=2)) == 11
    with pytest.raises(ValueError, match="from 1 to 3, got 4"):
        dr.from_zarr("s.zarr", version=4)


def test_a_store_can_be_rewritten_from_itself():
    assert_same(write(OLD, "w")[::-1].to_zarr("s.zarr", mode="w").compute(), OLD[::-1])


def test_an_append_must_match_the_schema():
    write(OLD, "a")
    with pytest.raises(ValueError, match=r"float32, but the appended data has float64.*astype"):
        write(NEW.astype("float64"), "a")
    assert_same(latest(), OLD)


@pytest.mark.parametrize("mode", ["w", "a"])
def test_a_failed_write_leaves_the_last_version(mode):
    def fail_late(part):
        if part.row_attrs["number"][0] > 2:
            raise ZeroDivisionError
        return part

    failing = dr.from_ragged(NEW, npartitions=5).map_partitions(fail_late)
    with pytest.raises(ZeroDivisionError):
        failing.to_zarr("s.zarr")
    with pytest.raises(FileNotFoundError, match="no write to it has finished"):
        latest()
    write(OLD, "w-")
    with pytest.raises(ZeroDivisionError):
        failing.to_zarr("s.zarr", mode=mode)
    assert_same(latest(), OLD)


def test_a_full_disk_at_any_sync_fails_a_write_only_if_it_is_not_published(monkeypatch):
    versions = []
    for allowed in range(200):
        path, syncs = f"{allowed}.zarr", iter(range(allowed))
        monkeypatch.setattr(os, "fsync", lambda descriptor: None)
        dr.from_ragged(OLD).to_zarr(path)

        def fail_eventually(descriptor, syncs=syncs):
            if next(syncs, None) is None:
                raise OSError("No space left on device")

        monkeypatch.setattr(os, "fsync", fail_eventually)
        try:
            dr.from_ragged(NEW).to_zarr(path, mode="a")
            break
        except OSError:
            versions.append(dr.from_zarr(path).compute().tolist())
    assert len(versions) > 10
    assert versions == [OLD.tolist()] * len(versions)
    assert dr.from_zarr(path).compute().tolist() == OLD.tolist() + NEW.tolist()


def test_a_delayed_write_happens_once():
    write(OLD, "w")
    delayed = write(NEW, "a", compute=False)
    assert_same(latest(), OLD)
    for _ in range(2):
        assert_same(delayed.compute().compute(), dr.concatenate([OLD, NEW]))
    assert_same(latest(), dr.concatenate([OLD, NEW]))
    assert [path.name for path in Path("s.zarr/writes").iterdir()] == ["zarr.json"]


def test_racing_appends_all_land():
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda seed: write(keyed(seed, 3), "a"), range(6)))
    expected = [key for seed in range(6) for key in keyed(seed, 3).row_attrs["key"]]
    assert sorted(latest().row_attrs["key"]) == expected


@pytest.mark.parametrize(("winner", "loser"), [("w", "w"), ("w", "a"), ("a", "w"), ("w-", "w-")])
def test_other_races_have_a_loser(winner, loser):
    slow = write(NEW, loser, compute=False)
    write(OTHER, winner)
    with pytest.raises(dr.ConflictError, match="version 1"):
        slow.compute()
    assert_same(latest(), OTHER)


def test_a_write_to_a_store_that_was_removed_publishes_nothing():
    under_way = Write.begin(folder_at("s.zarr"), "a", NEW.schema, token="plan", partitions=1)
    part = under_way.add(0, NEW)
    shutil.rmtree("s.zarr")
    write(OLD, "a")
    with pytest.raises(FileNotFoundError, match="Nothing was published"):
        under_way.commit([part])
    assert_same(latest(), OLD)


def test_a_retry_writes_elsewhere_and_the_first_receipt_stands():
    under_way = Write.begin(folder_at("s.zarr"), "w", OLD.schema, token="plan", partitions=1)
    first, second = under_way.add(0, OLD), under_way.add(0, OLD)
    assert first.values.path != second.values.path
    record = zarr.open_group("s.zarr", mode="r")[f"writes/{under_way.record.id}"]
    assert record.attrs["distrag"]["token"] == "plan"
    assert record["0"].attrs["distrag"]["part"]["arrays"]["values"]["path"] == first.values.path


@pytest.mark.parametrize("mode", ["w-", "w", "a"])
@pytest.mark.parametrize("kind", ["file", "folder", "zarr"])
def test_nothing_but_a_store_is_touched(kind, mode):
    path = Path("s.zarr")
    if kind == "zarr":
        zarr.create_group(path).create_array("x", shape=(1,), dtype="int8")
    elif kind == "folder":
        path.mkdir()
        (path / "thesis.tex").write_text("precious")
    else:
        path.write_text("precious")

    def snapshot():
        return {file: file.is_file() and file.read_bytes() for file in Path().rglob("*")}

    before = snapshot()
    with pytest.raises(FileExistsError, match="not a distrag store"):
        write(OLD, mode)
    with pytest.raises(ValueError, match="Expected a distrag store"):
        latest()
    assert snapshot() == before


def test_bad_paths_and_modes():
    with pytest.raises(FileNotFoundError, match="nothing is there"):
        latest()
    with pytest.raises(ValueError, match="got 'r'"):
        write(OLD, "r")
    with pytest.raises(ValueError, match="with storage_options, got the path"):
        write(OLD, "w", storage_options={"anon": True})
    with pytest.raises(ValueError, match=r"None, 'zstd', KaldiCodec.* got 'gzip'"):
        write(OLD, "w", codec="gzip")
    assert not list(Path().iterdir())


@pytest.fixture
def set_limit(monkeypatch):
    """Return a function that lowers one of the store's limits to what a test can reach."""
    return lambda name, value: monkeypatch.setattr(limits, name, value)


def test_what_could_not_be_opened_is_not_written(set_limit):
    with pytest.raises(ValueError, match="at most 32 axes in a store, got 33"):
        write(dr.Ragged(np.ones([1] * 32), [0, 1]), "w")
    write(OLD, "w")
    set_limit("MAX_PARTITIONS", 3)
    with pytest.raises(ValueError, match=r"at most 3 partitions .*compact.* got 4"):
        write(NEW, "a")
    set_limit("MAX_BYTES_IN_AN_ARRAY", 1000)
    with pytest.raises(ValueError, match=r"at most 1,000 bytes .* in a row, got 2,400"):
        write(dr.Ragged(np.ones(300), [0, 300]), "w")
    assert_same(latest(), OLD)


def test_unknown_keys_in_a_manifest_are_ignored():
    dr.from_ragged(OLD).to_zarr("s.zarr")
    file = Path("s.zarr/versions/0000000001/zarr.json")
    content = json.loads(file.read_text())["attributes"]["distrag"]
    part = content["parts"][0]
    for level in (content, content["schema"], part, part["arrays"]["values"]):
        level["note"] = "later"
    file.write_bytes(json_files.canonical(json_files.sealed(content)))
    assert_same(dr.from_zarr("s.zarr").compute(), OLD)
