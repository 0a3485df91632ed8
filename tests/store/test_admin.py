import errno
import itertools
import os
import shutil
from pathlib import Path

import dask
import numpy as np
import pytest

import distrag as dr
from distrag.store import folder_at, history
from distrag.store.folders.local import LocalFolder
from tests.samples import assert_same, keyed

A, B, C = keyed(0, 6), keyed(1, 4), keyed(2, 3)


def write(r, mode="a", url="s.zarr", npartitions=2, **options):
    return dr.from_ragged(r, npartitions=npartitions).to_zarr(url, mode=mode, **options)


def files():
    return {path: path.stat().st_size for path in Path("s.zarr").rglob("*") if path.is_file()}


def groups():
    return len(list(Path("s.zarr/parts").glob("*/")))


def test_versions_are_listed_opened_and_verified(device):
    write(A, "w-"), write(B, codec="zstd"), write(C, "w")
    store = dr.Store("s.zarr")
    assert [(v.number, v.mode, v.rows, v.partitions, v.codecs) for v in store.versions()] == [
        (1, "w-", 6, 2, (None,)),
        (2, "a", 10, 4, (None, "zstd")),
        (3, "w", 3, 2, (None,)),
    ]
    assert_same(store.open(2).compute(), dr.concatenate([A, B]))
    assert (store.verify(), store.verify(1), store.nbytes) == (6, 2, sum(files().values()))
    shutil.rmtree("s.zarr/versions/0000000002")
    with pytest.raises(dr.CorruptStoreError, match=r"0000000002/zarr\.json is missing"):
        store.verify()


@pytest.mark.parametrize("codec", [None, "zstd", dr.KaldiCodec(5), dr.FixedRange("int8", 9.0)])
def test_compacting_changes_no_value_and_copies_no_large_partition(codec, device):
    write(keyed(9, 200, (3,)), npartitions=1, codec=codec)
    for seed in range(6):
        before = write(keyed(seed, 4, (3,)), codec=codec if seed < 4 else None)
    count, after = groups(), dr.Store("s.zarr").compact(partition_size=8000)
    assert after.npartitions == (3 if codec else 2) == 1 + groups() - count
    assert_same(after.compute(), before.compute())
    assert dr.Store("s.zarr").compact(partition_size=8000).name == after.name


def test_a_matrix_keeps_its_columns_through_compacting_and_vacuuming(device):
    m = dr.CSR.random((9, 3), 0.5, seed=0).with_col_attrs(gene=list("abc"))
    for _ in range(2):
        dr.from_csr(m, npartitions=3).to_zarr("s.zarr", mode="a")
    (store := dr.Store("s.zarr")).compact()
    store.vacuum()
    assert (groups(), store.open().col_attrs["gene"].tolist()) == (2, list("abc"))
    np.testing.assert_array_equal(store.open().compute().toarray(), np.tile(m.toarray(), (2, 1)))


def test_a_vacuum_removes_what_its_dry_run_says_and_tells_readers(device):
    first, _, _ = write(A), write(B, "w"), write(C)
    Path("s.zarr/parts/notes.txt").write_text("not distrag's")
    store, before = dr.Store("s.zarr"), files()
    planned = store.vacuum(keep=2, dry_run=True)
    assert files() == before
    assert store.vacuum(keep=2) == planned
    gone = sum(size for path, size in before.items() if not path.exists())
    assert planned == dr.Vacuumed(versions=(1,), parts=2, nbytes=gone, abandoned=0, spared=0)
    assert store.vacuum() == dr.Vacuumed(versions=(2,), parts=0, nbytes=0, abandoned=0, spared=0)
    for read in (first.compute, lambda: first.row_attrs["key"], lambda: store.open(2)):
        with pytest.raises(dr.ExpiredVersionError, match="a vacuum removed it"):
            read()
    assert_same(store.open().compute(), dr.concatenate([B, C]))
    assert Path("s.zarr/parts/notes.txt").exists()


def test_unfinished_writes_are_spared_until_they_are_abandoned_or_have_lost():
    def half_done(mode):
        delayed = write(B, mode, compute=False)
        dask.get(delayed.dask, [key for key in delayed.dask if key != delayed.key])
        return delayed

    write(A)
    store, append, replacement = dr.Store("s.zarr"), half_done("a"), half_done("w")
    assert store.vacuum() == dr.Vacuumed(versions=(), parts=0, nbytes=0, abandoned=0, spared=2)
    write(C)
    assert (store.vacuum().parts, store.vacuum(abandon=True).abandoned, groups()) == (2, 1, 4)
    with pytest.raises(dr.ConflictError):
        replacement.compute()
    with pytest.raises(FileNotFoundError, match="abandons unfinished writes"):
        append.compute()
    assert_same(store.open().compute(), dr.concatenate([A, C]))


@pytest.mark.parametrize("abandon", [False, True])
def test_a_vacuum_frees_a_full_disk(monkeypatch, abandon):
    def limited(*arguments):
        if store.nbytes + 400 > full:
            raise OSError(errno.ENOSPC, "No space left on device")
        return original(*arguments)

    write(C), write(A, "w")
    job = dr.graph.write.to_zarr.WriteJob.start(
        dr.from_ragged(keyed(0, 40), npartitions=20)._plan,
        folder_at("s.zarr"),
        "a",
        None,
        resume=False,
    )
    dr.graph.runtime.lowering.run(job.calls)
    full, original = (store := dr.Store("s.zarr")).nbytes, os.pwritev
    monkeypatch.setattr(os, "pwritev", limited)
    with pytest.raises(OSError, match=r"No space.*s\.zarr"):
        write(B)
    assert store.vacuum(abandon=abandon).versions == (1,)
    assert store.nbytes < full
    assert keys_now() == keys_after()


def test_a_partition_beyond_memory_is_verified_in_pieces(monkeypatch, device):
    dr.from_ragged(dr.Ragged.from_rows([np.arange(200_000)])).to_zarr("s.zarr")
    monkeypatch.setattr(history, "memory_bytes", lambda device: 10**6)
    monkeypatch.setattr(history, "read_partition", None)
    assert dr.Store("s.zarr").verify() == 1
    with next(Path("s.zarr/parts").glob("*/values/c.0")).open("r+b") as file:
        file.seek(1_590_000), file.write(b"damage")
    with pytest.raises(dr.CorruptStoreError, match="values"):
        dr.Store("s.zarr").verify()


def test_the_oldest_format_can_be_looked_after():
    for fixture in Path(__file__).parent.parent.glob("fixtures/**/versions"):
        store = dr.Store(shutil.copytree(fixture.parent, fixture.parent.name))
        before = store.open().sum().compute()
        store.compact(), store.vacuum(), store.verify()
        np.testing.assert_allclose(store.open().sum().compute(), before)
    assert list(Path().iterdir())


def test_a_store_at_a_url(bucket):
    url, options = bucket
    write(A, url=url, storage_options=options), write(B, url=url, storage_options=options)
    write(C, url=url, storage_options=options, compute=False)
    store = dr.Store(url, storage_options=options)
    store.compact()
    size, gone = store.nbytes, store.vacuum(abandon=True)
    assert (gone.versions, gone.parts, gone.abandoned, store.verify()) == ((1, 2), 4, 1, 1)
    assert store.nbytes < size - gone.nbytes / 2
    assert_same(store.open().compute(), dr.concatenate([A, B]))


class Killed(BaseException):
    pass


def kill():
    raise Killed


def vacuum(**options):
    return lambda: dr.Store("s.zarr").vacuum(**options)


# Each job, and what it makes of the rows.
JOBS = {
    "append": (lambda: write(B, npartitions=1, resume=True), lambda rows: [*rows, B]),
    "append-other": (lambda: (write(C, npartitions=1), vacuum()()), lambda rows: [*rows, C]),
    "replace": (lambda: (write(C, "w", npartitions=1), vacuum()()), lambda rows: [C]),
    "compact": (lambda: (dr.Store("s.zarr").compact(), vacuum()()), list),
    "vacuum": (vacuum(), list),
    "abandon": (vacuum(abandon=True), list),
}


@pytest.fixture
def at_every_step(monkeypatch):
    """Run a job many times, with an intruder before its first file operation, its second, ..."""
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    write(C), write(A, "w")
    shutil.copytree("s.zarr", "start")
    countdown, intruders = [-1], []

    def watched(original):
        def operation(*arguments, **options):
            countdown[0] -= 1
            if not countdown[0]:
                intruders[-1]()
            return original(*arguments, **options)

        return operation

    for name in ("names", "read", "replace", "create_if_absent", "remove"):
        monkeypatch.setattr(LocalFolder, name, watched(getattr(LocalFolder, name)))

    def outcomes(job, intruder):
        intruders.append(intruder)
        for step in itertools.count(1):
            shutil.rmtree("s.zarr")
            shutil.copytree("start", "s.zarr")
            countdown[0], error = step, None
            try:
                job()
            except (Killed, dr.ConflictError, FileNotFoundError) as raised:
                error = raised
            if countdown[0] > 0:
                assert step > 5
                return
            yield error

    with dask.config.set(scheduler="sync"):
        yield outcomes


def keys_now():
    dr.Store("s.zarr").verify()
    return dr.from_zarr("s.zarr").row_attrs["key"].tolist()


def keys_after(*names):
    rows = [A]
    for name in names:
        rows = JOBS[name][1](rows)
    return [key for own in rows for key in own.row_attrs["key"].tolist()]


@pytest.mark.parametrize("name", ["append", "replace", "compact", "abandon"])
def test_a_kill_at_any_step_leaves_the_old_or_the_new_and_the_job_can_be_repeated(
    at_every_step, name
):
    for _ in at_every_step(job := JOBS[name][0], kill):
        assert keys_now() in (keys_after(), keys_after(name))
        job()
        assert keys_now() == keys_after(name)


@pytest.mark.parametrize(
    ("slow", "quick"),
    [
        *(("append", name) for name in JOBS),
        *(("vacuum", name) for name in ("append-other", "replace", "compact")),
        ("abandon", "append-other"),
        ("abandon", "abandon"),
        ("vacuum", "vacuum"),
        ("replace", "abandon"),
        ("compact", "append-other"),
    ],
)
def test_a_job_that_pauses_at_any_step_loses_nothing_to_another(at_every_step, slow, quick):
    may_lose = quick in ("replace", "abandon") or slow == "compact"
    for error in at_every_step(JOBS[slow][0], JOBS[quick][0]):
        if error:
            assert may_lose and slow != "vacuum", error  # noqa: PT018
            assert keys_now() == keys_after(quick)
        elif slow == quick:
            assert keys_now() == keys_after(slow)
        else:
            assert keys_now() in (keys_after(slow, quick), keys_after(quick, slow))


def test_a_task_whose_files_a_vacuum_removes_says_so(monkeypatch):
    def cut_off(*arguments, **options):
        dr.Store("s.zarr").vacuum(abandon=True)
        raise FileNotFoundError

    write(A)
    monkeypatch.setattr("distrag.store.write.write_partition", cut_off)
    with dask.config.set(scheduler="sync"), pytest.raises(FileNotFoundError, match="abandons"):
        write(B)
    assert_same(dr.from_zarr("s.zarr").compute(), A)
