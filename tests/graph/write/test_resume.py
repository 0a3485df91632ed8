"""A resumed write computes only the partitions that are missing, and is published once."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import dask
import numpy as np
import pytest

import distrag as dr
from distrag.pairwise import blocks, neighbours
from distrag.store import Write, folder_at, json_files, open_version
from tests.graph.write.attempts import NEW, OLD, crash, new
from tests.samples import assert_same
from tests.store.places import Killed

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("mode", ["w-", "w", "a"])
def test_only_what_is_missing_is_computed_and_nothing_lands_twice(written, mode):
    if mode != "w-":
        dr.from_ragged(OLD).to_zarr("s.zarr")
    expected = dr.concatenate([OLD, NEW]) if mode == "a" else NEW
    crash(written, new(), at=(0, 2), mode=mode)
    for _ in range(2):
        assert_same(new().to_zarr("s.zarr", mode=mode, resume=True).compute(), expected)
        assert sorted(written) == [0, 2]
    assert len(dr.Store("s.zarr").versions()) == 1 + (mode != "w-")


def test_an_append_is_not_repeated_after_other_writes_and_a_vacuum(written):
    crash(written, new(), mode="a")
    new().to_zarr("s.zarr", mode="a")  # the same job again, from the start
    dr.from_ragged(OLD).to_zarr("s.zarr", mode="a")
    dr.Store("s.zarr").compact()
    dr.Store("s.zarr").vacuum()
    assert_same(
        new().to_zarr("s.zarr", mode="a", resume=True).compute(), dr.concatenate([NEW, OLD])
    )
    dr.from_ragged(OLD).to_zarr("s.zarr", mode="w")
    assert_same(
        new().to_zarr("s.zarr", mode="a", resume=True).compute(), dr.concatenate([OLD, NEW])
    )


def test_a_deliberate_second_append_is_resumed_too(written):
    new().to_zarr("s.zarr")
    new().to_zarr("s.zarr", mode="a")
    crash(written, new(), mode="a")
    assert len(new().to_zarr("s.zarr", mode="a", resume=True)) == 3 * len(NEW)
    assert written == [2]


def test_two_that_resume_at_once_append_once():
    dr.from_ragged(OLD).to_zarr("s.zarr")
    for delayed in [
        new().to_zarr("s.zarr", mode="a", resume=True, compute=False) for _ in range(2)
    ]:
        assert_same(delayed.compute().compute(), dr.concatenate([OLD, NEW]))


@pytest.mark.parametrize(
    ("changed", "options"),
    [
        (lambda: new() * 2, {}),
        (lambda: new(3), {}),
        (lambda: dr.from_ragged(NEW + 1, npartitions=4), {}),
        (new, {"codec": "zstd"}),
    ],
)
def test_another_plan_starts_afresh(written, changed, options):
    crash(written, new())
    with pytest.warns(UserWarning, match="starts afresh"):
        stored = changed().to_zarr("s.zarr", resume=True, **options)
    assert sorted(written) == list(range(changed().npartitions))
    assert_same(stored.compute(), changed().compute())


def test_an_unnamed_replacement_runs_again_after_a_rewrite():
    (new().to_zarr("s.zarr", mode="w", resume=True) * 2).to_zarr("s.zarr", mode="w")
    new().to_zarr("s.zarr", mode="w", resume=True)
    assert_same(dr.from_zarr("s.zarr").compute(), NEW)


def test_the_record_of_a_concurrent_run_that_died_is_no_second_append():
    new().to_zarr("s.zarr", mode="a", resume=True)
    token = open_version(folder := folder_at("s.zarr")).token
    Write.begin(folder, "a", NEW.schema, token=token, partitions=4, resume=True)
    assert len(new().to_zarr("s.zarr", mode="a", resume=True)) == len(NEW)


def test_a_concurrent_run_may_publish_while_a_receipt_is_staged(written, monkeypatch):
    def rename(*arguments):
        monkeypatch.setattr(Path, "rename", original)
        new().to_zarr("s.zarr", mode="a", resume=True)
        return original(*arguments)

    slow, original = new().to_zarr("s.zarr", mode="a", resume=True, compute=False), Path.rename
    monkeypatch.setattr(Path, "rename", rename)
    assert_same(slow.compute().compute(), NEW)


@pytest.mark.parametrize("spoil", [Path.unlink, lambda file: os.truncate(file, 99)])
def test_a_part_that_was_deleted_or_cut_is_computed_again(written, spoil):
    crash(written, new())
    spoil(next(Path("s.zarr/parts").glob("*/values/c.0")))
    assert_same(new().to_zarr("s.zarr", resume=True).compute(), NEW)
    assert len(written) == 2


def test_a_record_with_another_number_of_partitions_is_not_taken_up(written):
    crash(written, new())
    (file,) = Path("s.zarr/writes").glob("*/zarr.json")
    content = json.loads(file.read_text())["attributes"]["distrag"] | {"partitions": 2}
    file.write_bytes(json_files.canonical(json_files.sealed(content)))
    with pytest.warns(UserWarning, match="starts afresh"):
        assert_same(new().to_zarr("s.zarr", resume=True).compute(), NEW)


def test_a_damaged_receipt_is_computed_again(written):
    m = dr.CSR.random((12, 3), 0.5, seed=0).with_col_attrs(gene=list("abc"))
    crash(written, dr.from_csr(m, npartitions=4))
    next(Path("s.zarr/writes").glob("*/0/zarr.json")).write_text("{")
    stored = dr.from_csr(m, npartitions=4).to_zarr("s.zarr", resume=True)
    assert sorted(written) == [0, 2]
    np.testing.assert_array_equal(stored.compute().toarray(), m.toarray())
    assert stored.col_attrs["gene"].tolist() == list("abc")


@pytest.fixture
def compared_rows(monkeypatch):
    """List the number of rows on the first side of each DTW computation."""

    def counted(function):
        def compute(x, *others):
            rows.append(len(x))
            return function(x, *others)

        return compute

    rows = []
    for module, name in ((blocks, "cdist"), (blocks, "pairs"), (neighbours, "nearest")):
        monkeypatch.setattr(module, name, counted(getattr(module, name)))
    return rows


@pytest.mark.parametrize(
    "job",
    [
        lambda x: dr.dtw.cdist(x, x[::2]),
        lambda x: dr.dtw.cdist(x) * 2,
        lambda x: dr.dtw.knn(x, x, k=2)[1],
        lambda x: dr.dtw.pairs(x, x[::-1]),
    ],
)
def test_dtw_resumes_on_another_number_of_workers(written, compared_rows, job):
    r = dr.Ragged.from_rows(np.random.default_rng(0).random((48, 80), "float32"))
    x = dr.from_ragged(r, npartitions=4).to_zarr("x.zarr")
    with dask.config.set(num_workers=1):
        crash(written, job(x), at=(3,))
    with dask.config.set(num_workers=64):
        compared_rows.clear()
        job(x).compute()
        all_rows = sum(compared_rows)
        compared_rows.clear()
        stored = job(x).to_zarr("s.zarr", resume=True)
    assert written == [3]
    assert 0 < sum(compared_rows) < 0.85 * all_rows
    np.testing.assert_array_equal(stored.compute(), job(r))


JOB = """
import sys, dask, distrag as dr

def halved(part):
    return part / 2

x = dr.from_zarr("x.zarr").map_partitions(halved, same_rows=True)
nearest = dr.dtw.knn(x - x.mean(), x - x.mean())[0]
with dask.config.set({"scheduler": "sync", "distrag.device": sys.argv[1]}):
    nearest.to_zarr("s.zarr", mode="a", resume=True)
"""


def test_a_new_process_goes_on(written, device, monkeypatch):
    def parts():
        return len(list(Path("s.zarr/parts").glob("*/values")))

    def die_after_three(source, target):
        rename(source, target)
        if len(written) == 3:
            raise Killed

    new().to_zarr("x.zarr"), written.clear()
    Path("job.py").write_text(JOB)
    monkeypatch.setattr(sys, "argv", ["job.py", device])
    with monkeypatch.context() as patch:
        rename = os.rename
        patch.setattr(os, "rename", die_after_three)
        with pytest.raises(Killed):
            runpy.run_path("job.py", run_name="__main__")
    assert parts() == 3
    subprocess.run([sys.executable, *sys.argv], check=True)
    assert parts() == 4
    runpy.run_path("job.py", run_name="__main__")  # and this process knows the other's write
    assert parts() == 4
    assert dr.from_zarr("s.zarr").compute().tolist() == [[0]] * len(NEW)
