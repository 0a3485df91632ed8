import importlib
import json
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import dask
import numpy as np
import pytest

import distrag as dr
from distrag.dtw import blocks, neighbours
from distrag.graph.runtime import workers
from distrag.store import Write, folder_at, json_files, open_version
from tests.samples import assert_same, keyed

OLD, NEW = keyed(0, 6), keyed(1, 12)

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture
def written(monkeypatch):
    """List the partitions that are written. One in `written.failing` raises instead."""

    class Written(list):
        failing = ()

    def add(write, index, *arguments):
        if index in indices.failing:
            raise ZeroDivisionError
        indices.append(index)
        return original(write, index, *arguments)

    indices, original = Written(), Write._add
    monkeypatch.setattr(Write, "_add", add)
    with dask.config.set(scheduler="sync"):
        yield indices


def crash(written, x, at=(2,), url="s.zarr", **options):
    """Write all partitions but some, and return those."""
    written.failing = at
    delayed = x.to_zarr(url, compute=False, **options)
    (commit,) = [task for key, task in delayed.dask.items() if key == delayed.key]
    for key in commit.dependencies:
        if key[1] not in at:
            dask.get(delayed.dask, key)
    with pytest.raises(ZeroDivisionError):
        dask.get(delayed.dask, next(k for k in commit.dependencies if k[1] in at))
    written.failing = ()
    written.clear()
    return sorted(at)


def new(npartitions=4):
    return dr.from_ragged(NEW, npartitions=npartitions)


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


@pytest.mark.parametrize(
    "random",
    [
        lambda part: part + np.float32(np.random.default_rng().normal()),
        lambda part: part[np.random.default_rng().permutation(len(part))],
    ],
)
def test_a_random_append_is_not_doubled(random):
    x = dr.from_ragged(rows := keyed(2, 40))
    x.map_partitions(random).to_zarr("s.zarr", mode="a", resume=True)
    with pytest.raises(dr.ConflictError, match=r"differ from run to run.*name the write"):
        x.map_partitions(random).to_zarr("s.zarr", mode="a", resume=True)
    assert len(dr.from_zarr("s.zarr")) == len(rows)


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


def test_a_named_append_lands_once_whatever_changes(written):
    crash(written, new(), mode="a", resume="first")
    assert len(new().to_zarr("s.zarr", mode="a", resume="first")) == len(NEW)
    assert written == [2]
    assert len((new(3) * 2).to_zarr("s.zarr", mode="a", resume="first")) == len(NEW)
    assert len(new().to_zarr("s.zarr", mode="a", resume="second")) == 2 * len(NEW)
    for bad in ("", 17):
        with pytest.raises(TypeError, match="True, False or a name"):
            new().to_zarr("s.zarr", mode="a", resume=bad)


def test_an_append_whose_values_drift_a_little_is_not_doubled(monkeypatch):
    def append(gain):
        monkeypatch.setenv("GAIN", gain)  # as a model's results differ on another GPU
        scaled = x.map_partitions(lambda part: part * float(os.environ["GAIN"]))
        return scaled.to_zarr("s.zarr", mode="a", resume=True)

    x = dr.from_ragged(keyed(2, 40)).astype("float32")
    append("1")
    with pytest.raises(dr.ConflictError, match="name the write"):
        append("1.0005")
    assert len(append("2")) == 2 * len(x)


def test_a_name_goes_on_from_its_own_attempt_after_another_has_landed(written):
    crash(written, new(), mode="a", resume="monday")
    with pytest.warns(UserWarning, match="another name"):
        new().to_zarr("s.zarr", mode="a", resume="tuesday")
    assert len(written) == 4
    assert len(new().to_zarr("s.zarr", mode="a", resume="monday")) == 2 * len(NEW)
    assert written[4:] == [2]


@pytest.mark.filterwarnings("ignore:.*starts afresh")
def test_the_same_rows_land_once_for_each_name():
    dask.compute([new().to_zarr("s.zarr", mode="a", resume=n, compute=False) for n in "ab"])
    assert len(dr.from_zarr("s.zarr")) == 2 * len(NEW)


@pytest.mark.parametrize(("first", "second"), [("a", "b"), (False, "b"), (True, "b"), ("a", True)])
def test_a_write_takes_nothing_from_an_attempt_of_another_name(written, first, second):
    crash(written, new(), mode="a", resume=first)
    with pytest.warns(UserWarning, match="another name"):
        assert len(new().to_zarr("s.zarr", mode="a", resume=second)) == len(NEW)
    assert len(written) == 4


def test_a_likely_repeat_is_seen_past_a_damaged_version():
    new(4).to_zarr("s.zarr", mode="a", resume=True)
    for _ in range(2):
        dr.from_ragged(OLD).to_zarr("s.zarr", mode="a")
    Path("s.zarr/versions/0000000002/zarr.json").write_text("{")
    dr.Store("s.zarr").vacuum()
    with pytest.raises(dr.ConflictError, match="seems to have appended"):
        new(3).to_zarr("s.zarr", mode="a", resume=True)


def test_a_name_before_a_damaged_version_is_neither_doubled_nor_dropped():
    def append(name):
        return len(new().to_zarr("s.zarr", mode="a", resume=name)) // len(NEW)

    assert list(map(append, "abc")) == [1, 2, 3]
    Path("s.zarr/versions/0000000002/zarr.json").write_text("{")
    dr.Store("s.zarr").vacuum()
    for name in "ab":
        with pytest.raises(dr.ConflictError, match="version 2 was damaged"):
            append(name)
    assert list(map(append, "cd")) == [3, 4]


def test_the_names_in_a_store_of_format_1_hold():
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format-1-names.zarr", "s.zarr")
    x = dr.from_ragged(dr.Ragged.from_nested([[9]]))
    for name in ("expired", "día 2", "new"):
        stored = x.to_zarr("s.zarr", mode="a", resume=name)
    assert stored.compute().tolist() == [[1, 2], [3], [9]]


def test_a_rewrite_in_a_store_of_format_1_keeps_its_names():
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format-1-rewritten.zarr", "s.zarr")
    x = dr.from_ragged(dr.Ragged.from_nested([[9]]))
    with pytest.warns(UserWarning, match="Version 1 .* rewrite in version 2"):
        assert x.to_zarr("s.zarr", mode="a", resume="first").compute().tolist() == [[11, 21]]


def test_rows_that_differ_only_in_their_columns_or_lists_are_no_repeat():
    for url, pair in {
        "sparse.zarr": [dr.from_csr(dr.CSR.from_indices(np.array([c]), 9)) for c in (2, 7)],
        "nested.zarr": [
            dr.from_ragged(dr.Ragged.from_nested([row])) for row in ([[1], []], [[], [1]])
        ],
    }.items():
        assert [len(x.to_zarr(url, mode="a", resume=True)) for x in pair] == [1, 2]


@pytest.mark.parametrize("codec", [None, dr.FixedRange("int16", 8.0)])
def test_an_append_that_is_cut_differently_is_not_doubled(written, codec):
    def append(x, resume=True):
        return len((x - x.mean()).to_zarr("s.zarr", mode="a", codec=codec, resume=resume))

    append(dr.from_ragged(OLD)), append(new(4))
    dr.Store("s.zarr").compact(), dr.Store("s.zarr").vacuum()
    with pytest.raises(dr.ConflictError, match=r"Version 2 .* seems to have appended"):
        append(new(3))
    assert dr.Store("s.zarr").vacuum().parts == 3
    assert append(new(3), "again") == len(OLD) + 2 * len(NEW)
    assert append(new() * 2) == len(OLD) + 3 * len(NEW)  # the same sizes, but other values


def test_a_write_from_its_own_store_needs_a_name():
    new().to_zarr("s.zarr")
    for x in (dr.from_zarr("s.zarr"), (dr.from_zarr("s.zarr").persist() + 1).persist()):
        with pytest.raises(ValueError, match=r"made from .* itself"):
            (x * 2).to_zarr("s.zarr", mode="w", resume=True)
    for _ in range(2):
        stored = (dr.from_zarr("s.zarr") * 2).to_zarr("s.zarr", mode="w", resume="doubled")
        assert_same(stored.compute(), NEW * 2)


def test_a_program_that_rewrites_its_store_can_be_run_again():
    def program():
        new().to_zarr("s.zarr", mode="a", resume=True)
        dr.from_ragged(OLD).to_zarr("s.zarr", mode="a", resume="old")
        (dr.from_zarr("s.zarr") * 2).to_zarr("s.zarr", mode="w", resume="doubled")
        (dr.from_zarr("s.zarr") + 1).to_zarr("s.zarr", mode="w", resume="shifted")
        dr.Store("s.zarr").vacuum()
        assert_same(dr.from_zarr("s.zarr").compute(), dr.concatenate([NEW, OLD]) * 2 + 1)

    program()
    with pytest.warns(UserWarning, match="still counts as published") as caught:
        program()
    assert [warning.filename for warning in caught] == [__file__] * 3


def test_going_back_forgets_later_names_and_other_rows_forget_all():
    def append(name):
        new().to_zarr("s.zarr", mode="a", resume=name)
        return len(dr.from_zarr("s.zarr")) // len(NEW)

    assert list(map(append, "ab")) == [1, 2]
    dr.from_zarr("s.zarr", version=1).to_zarr("s.zarr", mode="w")
    with pytest.warns(UserWarning, match="rewrite in version 3"):
        assert list(map(append, "ab")) == [1, 2]
    new().to_zarr("s.zarr", mode="w")
    assert list(map(append, "ab")) == [2, 3]


def test_an_unnamed_replacement_runs_again_after_a_rewrite():
    (new().to_zarr("s.zarr", mode="w", resume=True) * 2).to_zarr("s.zarr", mode="w")
    new().to_zarr("s.zarr", mode="w", resume=True)
    assert_same(dr.from_zarr("s.zarr").compute(), NEW)


def test_the_record_of_a_twin_that_died_is_no_second_append():
    new().to_zarr("s.zarr", mode="a", resume=True)
    token = open_version(folder := folder_at("s.zarr")).token
    Write.begin(folder, "a", NEW.schema, token=token, partitions=4, resume=True)
    assert len(new().to_zarr("s.zarr", mode="a", resume=True)) == len(NEW)


def test_a_twin_may_publish_while_a_receipt_is_staged(written, monkeypatch):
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


@pytest.mark.parametrize(
    "job",
    [
        lambda x: dr.dtw.cdist(x, x[::2]),
        lambda x: dr.dtw.cdist(x) * 2,
        lambda x: dr.dtw.knn(x, x, k=2)[1],
        lambda x: dr.dtw.pairs(x, x[::-1]),
    ],
)
def test_dtw_resumes_on_another_number_of_workers(written, monkeypatch, job):
    def counted(function):
        return lambda x, *others: (rows.append(len(x)), function(x, *others))[1]

    r, rows = dr.Ragged.from_rows(np.random.default_rng(0).random((48, 80), "float32")), []
    x = dr.from_ragged(r, npartitions=4).to_zarr("x.zarr")
    monkeypatch.setattr(workers, "thread_count", lambda: 1)
    crash(written, job(x), at=(3,))
    monkeypatch.setattr(workers, "thread_count", lambda: 64)
    for module, name in ((blocks, "cdist"), (blocks, "pairs"), (neighbours, "nearest")):
        monkeypatch.setattr(module, name, counted(getattr(module, name)))
    job(x).compute()
    all_rows, rows[:] = sum(rows), []
    stored = job(x).to_zarr("s.zarr", resume=True)
    assert written == [3]
    assert 0 < sum(rows) < 0.85 * all_rows
    np.testing.assert_array_equal(stored.compute(), job(r))


JOB = """
import os, sys, dask, distrag as dr
from distrag.store.write_records import Record

def halved(part):
    return part / 2

def leave_receipt(record, index, part, leave=Record.leave_receipt):
    leave(record, index, part)
    print(index, flush=True)
    if len(record.finished()) == int(sys.argv[1]):
        os._exit(9)

Record.leave_receipt = leave_receipt
x = dr.from_zarr("x.zarr").map_partitions(halved, same_rows=True)
with dask.config.set({"scheduler": "sync", "distrag.device": sys.argv[2]}):
    dr.dtw.knn(x - x.mean(), x - x.mean())[0].to_zarr("s.zarr", mode="a", resume=True)
"""


def test_a_new_process_goes_on(device):
    dr.from_ragged(NEW, npartitions=4).to_zarr("x.zarr")
    Path("job.py").write_text(JOB)
    command = [sys.executable, "job.py"]
    runs = [
        subprocess.run([*command, stop, device], capture_output=True, text=True) for stop in "399"
    ]
    assert [run.returncode for run in runs] == [9, 0, 0], runs
    assert [len(run.stdout.split()) for run in runs] == [3, 1, 0]
    assert dr.from_zarr("s.zarr").compute().tolist() == [[0]] * len(NEW)
