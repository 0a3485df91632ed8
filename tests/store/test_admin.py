"""`Store`: listing, verifying, compacting and vacuuming versions."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import distrag as dr
from distrag.store import history
from tests.samples import assert_same, keyed
from tests.store.places import write_parts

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
        write_parts(delayed := write(B, mode, compute=False))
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
    write_parts(write(keyed(0, 40), npartitions=20, compute=False))
    full, original = (store := dr.Store("s.zarr")).nbytes, os.pwritev
    monkeypatch.setattr(os, "pwritev", limited)
    with pytest.raises(OSError, match=r"No space.*s\.zarr"):
        write(B)
    assert store.vacuum(abandon=abandon).versions == (1,)
    assert store.nbytes < full
    store.verify()
    assert_same(store.open().compute(), A)


@pytest.fixture
def little_memory(monkeypatch):
    """Leave `verify` a megabyte of memory, and make it fail if it reads a whole partition."""
    monkeypatch.setattr(history, "memory_bytes", lambda device: 10**6)
    monkeypatch.setattr(history, "read_partition", None)


def test_a_partition_beyond_memory_is_verified_in_pieces(little_memory, device):
    dr.from_ragged(dr.Ragged.from_rows([np.arange(200_000)])).to_zarr("s.zarr")
    assert dr.Store("s.zarr").verify() == 1
    with next(Path("s.zarr/parts").glob("*/values/c.0")).open("r+b") as file:
        file.seek(1_590_000), file.write(b"damage")
    with pytest.raises(dr.CorruptStoreError, match="values"):
        dr.Store("s.zarr").verify()


def test_the_oldest_format_can_be_looked_after():
    for fixture in Path(__file__).parent.parent.glob("fixtures/format-1-*/versions"):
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


def test_a_task_whose_files_a_vacuum_removes_says_so(monkeypatch):
    def vacuum_first(*arguments):
        monkeypatch.setattr(os, "pwritev", pwritev)
        dr.Store("s.zarr").vacuum(abandon=True)
        return pwritev(*arguments)

    write(A)
    append, pwritev = write(B, npartitions=1, compute=False), os.pwritev
    monkeypatch.setattr(os, "pwritev", vacuum_first)
    with pytest.raises(FileNotFoundError, match="abandons"):
        write_parts(append)
    assert_same(dr.from_zarr("s.zarr").compute(), A)
