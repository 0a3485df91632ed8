"""How writers put a new file in its place, and how readers notice."""

import bz2
import errno
import gzip
import lzma
import os
import stat
import uuid
from pathlib import Path

import fsspec
import numpy as np
import pytest

import distrag as dr
from distrag.formats import atomic_output
from tests.samples import assert_same

KEYS = [f"u{number:02}" for number in range(9)]
OLD = dr.Ragged.from_rows(
    np.arange(18, dtype="float32").reshape(9, 2), row_attrs={"key": KEYS, "label": KEYS}
)
NEW = OLD[::-1]


def files():
    return sorted(path.name for path in Path().iterdir())


def by_key(rows):
    return dict(zip(rows.row_attrs["key"].tolist(), rows.tolist(), strict=True))


@pytest.mark.parametrize("call", ["fsync", "replace", "link"])
def test_an_ark_and_its_scp_agree_whichever_step_fails(call, monkeypatch):
    original, outcomes = getattr(os, call), []
    for failing in range(1, 9):
        dr.write_kaldi(OLD, "x.ark", "x.scp")
        calls = iter(range(1, 99))

        def fail_once(*arguments, calls=calls, failing=failing):
            if Path("x.scp").exists():  # what a kill at this point would leave
                assert by_key(dr.read_kaldi("x.scp").compute()) == by_key(OLD)
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            return original(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(os, call, fail_once)
            try:
                dr.write_kaldi(NEW, "x.ark", "x.scp")
            except OSError:
                outcomes.append(dr.read_kaldi("x.ark").row_attrs["key"].tolist())
        assert files() == ["x.ark", "x.scp"]
        assert by_key(dr.read_kaldi("x.scp").compute()) == by_key(OLD)
    # Only the very last sync fails with the new files in place, and a link has a substitute.
    assert outcomes.count(KEYS) >= max(len(outcomes) - 1, call != "link")


def test_old_files_that_cannot_be_put_back_are_kept(monkeypatch):
    dr.write_kaldi(OLD, "x.ark", "x.scp")
    script, replace = Path("x.scp").read_bytes(), os.replace

    def only_once(*arguments):
        monkeypatch.setattr(os, "replace", lambda *_: os.stat("gone"))  # noqa: PTH116
        replace(*arguments)

    monkeypatch.setattr(os, "replace", only_once)
    with pytest.raises(OSError, match="old files are kept at"):
        dr.write_kaldi(NEW, "x.ark", "x.scp")
    assert script in [path.read_bytes() for path in Path().glob(".*/old")]


@pytest.mark.parametrize("call", ["replace", "link"])
def test_a_rename_that_succeeds_and_reports_failure_counts(call, monkeypatch):
    original = getattr(os, call)

    def as_on_nfs(*arguments):
        original(*arguments)
        raise OSError(errno.ENOENT if call == "replace" else errno.EEXIST, "a repeated request")

    monkeypatch.setattr(os, call, as_on_nfs)
    for rows in (OLD, NEW):
        dr.write_kaldi(rows, "x.ark", "x.scp")
        assert_same(dr.read_kaldi("x.scp").compute(), rows.with_row_attrs(label=None))


@pytest.fixture(params=["local", "no links", "memory", "s3"])
def place(request, monkeypatch):
    """Return the URL of an empty folder, and its options."""
    if request.param == "s3":
        return request.getfixturevalue("bucket")
    if request.param == "no links":
        monkeypatch.setattr(os, "link", lambda *_: os.close(-1))
    return f"memory://{uuid.uuid4().hex}" if request.param == "memory" else str(Path.cwd()), {}


def contents(place):
    system, folder = fsspec.url_to_fs(place[0], **place[1])
    system.invalidate_cache()
    return {name.split("/")[-1]: system.cat_file(name) for name in system.find(folder)}


def test_the_second_of_two_writers_of_a_new_file_fails(place):
    url, options = f"{place[0]}/a", place[1]

    def race():
        with atomic_output.writing_at_url(url, options) as slow:
            slow.write(b"slow")
            with atomic_output.writing_at_url(url, options) as quick:
                quick.write(b"quick")

    with atomic_output.only_new_files(), pytest.raises(FileExistsError, match="exists already"):
        race()
    assert contents(place) == {"a": b"quick"}


def test_the_second_of_two_writers_of_a_folder_fails():
    def race():
        with atomic_output.replacing("a.zarr") as slow, atomic_output.replacing("a.zarr") as quick:
            for folder, name in ((slow, "slow"), (quick, "quick")):
                (folder / name).mkdir(parents=True)

    with pytest.raises(FileExistsError, match="exists already"):
        race()
    assert (files(), [path.name for path in Path("a.zarr").iterdir()]) == (["a.zarr"], ["quick"])


def test_a_path_is_never_a_pattern(place):
    folder = place[0] + ("/x[1]" if "://" in place[0] else "")
    for name in ("a1", "a[1]", "a*", "a[1]"):
        with atomic_output.writing_at_url(f"{folder}/{name}", place[1]) as file:
            file.write(name.encode())
    assert contents(place) == {name: name.encode() for name in ("a1", "a[1]", "a*")}


def test_a_private_file_is_private_while_it_is_rewritten():
    umask = os.umask(0o022)
    try:
        with atomic_output.writing("a") as file:
            file.write(b"old")
        assert stat.S_IMODE(Path("a").stat().st_mode) == 0o644
        Path("a").chmod(0o600)
        with atomic_output.writing("a"):
            assert [path.stat().st_mode & 0o077 for path in Path().iterdir()] == [0, 0]
        assert stat.S_IMODE(Path("a").stat().st_mode) == 0o600
    finally:
        os.umask(umask)


@pytest.mark.parametrize(("ending", "module"), [(".gz", gzip), (".bz2", bz2), (".xz", lzma)])
def test_compressed_text_and_archives_both_ways(ending, module):
    matrix = dr.CSR.from_dense(OLD.values.reshape(9, 2) + 1)
    for name, write, read, rows in (
        ("a[1].mtx", dr.write_mtx, dr.read_mtx, matrix),
        ("a.csv", dr.write_ucr, dr.read_ucr, OLD),
        ("a.ts", dr.write_ucr, dr.read_ucr, OLD),
        ("a.ark", dr.write_kaldi, dr.read_kaldi, OLD),
    ):
        write(rows, name)
        write(rows, packed := Path(name + ending))
        assert module.decompress(packed.read_bytes()) == Path(name).read_bytes()
        assert list(map(list, read(packed, npartitions=3).compute())) == list(map(list, rows))
        packed.write_bytes(packed.read_bytes()[:-20])
        with pytest.raises(ValueError, match=rf"\{ending}.*end-of-stream"):
            read(packed).compute()
    dr.write_kaldi(OLD, "b.ark", f"b.scp{ending}")
    Path(f"text{ending}").write_bytes(module.compress("".join(f"{k} {k}\n" for k in KEYS).encode()))
    assert_same(
        dr.with_tables(dr.read_kaldi(f"b.scp{ending}"), label=f"text{ending}").compute(), OLD
    )
    with pytest.raises(ValueError, match="Other compressions"):
        dr.write_mtx(matrix, "a.mtx.zst")


def test_a_change_that_keeps_the_size_and_the_time_is_noticed():
    Path("a.csv").write_text("a,1,2\n")
    before, status = dr.read_ucr("a.csv"), Path("a.csv").stat()
    Path("a.csv").write_text("a,3,4\n")
    os.utime("a.csv", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (after := dr.read_ucr("a.csv")).name != before.name
    with pytest.raises(OSError, match="changed since it was opened"):
        before.compute()
    Path("a.csv").chmod(0o400)
    assert after.compute().tolist() == [[3, 4]]
