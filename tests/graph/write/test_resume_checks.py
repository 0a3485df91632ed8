"""A resumed write keeps stored partitions only if the user's functions still compute the same."""

import importlib
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import distrag as dr
from tests.graph.write.attempts import NEW, OLD, crash, new
from tests.samples import assert_same

pytestmark = pytest.mark.usefixtures("device")


def signature(x):
    return x._plan.provenance.signature


@pytest.mark.parametrize("item", [str, lambda path: (path, "label"), lambda path: {"wav": [path]}])
def test_a_changed_file_among_the_items_starts_afresh(written, item):
    def job():
        return dr.from_map(lambda item: [1], [item(f"{n}.txt") for n in range(4)], npartitions=4)

    for number in range(4):
        Path(f"{number}.txt").write_text("a")
    crash(written, job())
    assert signature(job()) == signature(job())
    Path("3.txt").write_text("changed")
    with pytest.warns(UserWarning, match="starts afresh"):
        job().to_zarr("s.zarr", resume=True)
    assert len(written) == 4


def scaled_by_file(part):
    return part * float(Path("gain.txt").read_text())


def scaled_by_module(part):
    import gains

    return part * gains.GAIN


@pytest.fixture(params=[scaled_by_file, scaled_by_module])
def gained(request, monkeypatch):
    """Return a function that sets a gain where no signature sees it, and plans NEW times that."""

    def plan(gain, **options):
        Path("gain.txt").write_text(str(gain))
        monkeypatch.setitem(sys.modules, "gains", types.SimpleNamespace(GAIN=gain))
        return new().map_partitions(request.param, **options)

    return plan


@pytest.mark.parametrize("codec", [None, dr.KaldiCodec(), dr.FixedRange("int16", 16.0)])
@pytest.mark.parametrize("resume", [True, "name"])
def test_finished_partitions_are_kept_only_if_they_come_out_the_same(
    written, gained, codec, resume
):
    options = {"codec": codec, "resume": resume}
    crash(written, gained(1), url="same.zarr", **options)
    gained(1).to_zarr("same.zarr", **options)
    assert written == [2]
    crash(written, gained(1), **options)
    with pytest.warns(UserWarning, match="starts afresh"):
        stored = gained(2).to_zarr("s.zarr", **options)
    assert sorted(written) == [0, 1, 2, 3]
    np.testing.assert_allclose(stored.compute().values, NEW.values * 2, atol=0.05)


def test_each_function_of_a_plan_is_checked(written, gained):
    def job(gain):
        return dr.concatenate([new().map_partitions(abs), gained(gain)])

    crash(written, job(1))
    with pytest.warns(UserWarning, match="starts afresh"):
        assert_same(job(2).to_zarr("s.zarr", resume=True)[len(NEW) :].compute(), NEW * 2)


@pytest.mark.parametrize("tidy", [False, True])
def test_a_finished_write_is_checked_too(written, gained, tidy):
    def write(gain, mode):
        rows = gained(gain).to_zarr(f"{mode}.zarr", mode=mode, resume=True).compute()
        if tidy:
            dr.Store(f"{mode}.zarr").compact(), dr.Store(f"{mode}.zarr").vacuum()
        return rows

    dr.from_ragged(OLD).to_zarr("a.zarr")
    for gain, appended in (1, [NEW]), (2, [NEW, NEW * 2]):
        for _ in range(2):
            assert_same(write(gain, "w"), NEW * gain)
            assert_same(write(gain, "a"), dr.concatenate([OLD, *appended]))
    assert_same(write(1, "w-"), write(1, "w-"))
    with pytest.raises(FileExistsError):
        write(2, "w-")


def test_a_changed_function_starts_afresh(written, monkeypatch):
    def job():
        loader = importlib.reload(importlib.import_module("loader"))
        return dr.from_map(loader.load, range(3), npartitions=3)

    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "loader", raising=False)
    Path("loader.py").write_text("def load(item): return [min(item, 5)]\n")
    crash(written, job())
    # The first partition comes out as before, so only the function's code shows this.
    Path("loader.py").write_text("def load(item): return [min(item, 0)]  # changed\n")
    with pytest.warns(UserWarning, match="starts afresh"):
        job().to_zarr("s.zarr", resume=True)
    assert len(written) == 3


def test_a_module_that_was_edited_but_not_reloaded_is_not_mixed_in(written, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "stale", raising=False)
    Path("stale.py").write_text("K = 1\ndef k(): return K\ndef load(item): return [k()]\n")
    module = importlib.import_module("stale")
    Path("stale.py").write_text("K = 222\ndef k(): return K\ndef load(item): return [k()]\n")
    crash(written, dr.from_map(module.load, range(3), npartitions=3))
    x = dr.from_map(importlib.reload(module).load, range(3), npartitions=3)
    with pytest.warns(UserWarning, match="starts afresh"):
        assert x.to_zarr("s.zarr", resume=True).compute().tolist() == [[222]] * 3
