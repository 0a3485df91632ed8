"""Matrix Market and ``.npz`` files."""

import codecs
import gzip
import io
import zipfile
from pathlib import Path

import dask
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

import distrag as dr
from distrag.formats import mtx, npz
from tests import matrices
from tests.formats.mutants import read_mutants

CLEAN = (
    b"%%MatrixMarket matrix coordinate real general\n% a note\n3 2 3\n3 1 1.5\n1 2 -2e3\n2 1 4\n"
)


@pytest.fixture
def set_block_sizes(monkeypatch):
    """Return a function that shrinks the blocks in which files are read and written."""

    def set_block_sizes(mtx_bytes=30_011):
        monkeypatch.setattr(mtx, "_BLOCK_BYTES", mtx_bytes)
        monkeypatch.setattr(mtx, "_LINES_PER_WRITE", 1000)
        monkeypatch.setattr(npz, "_ENTRIES_PER_BLOCK", 2003)

    return set_block_sizes


@pytest.fixture(params=["in memory", "through scratch"])
def route(request, set_block_sizes, tmp_path):
    """Run a test on one block, and on many that pass through files."""
    if request.param == "in memory":
        yield
        return
    set_block_sizes()
    with dask.config.set(
        {"distrag.partition-size": 40_000, "distrag.scratch": tmp_path / "scratch"}
    ):
        yield
    assert not list((tmp_path / "scratch").glob("*"))


def check(ours, theirs):
    ours, theirs = ours.compute().to_scipy(), sp.csr_array(theirs)
    theirs.sum_duplicates()
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    for name in ("indptr", "indices", "data"):
        np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name))


def test_real_matrices_are_as_scipy_reads_them(real_data, route, device):
    paths = [*real_data.glob("mtx/*.mtx"), *real_data.glob("10x/*/*.mtx.gz")]
    assert len(paths) == 11
    for path in paths:
        if (theirs := scipy.io.mmread(path, spmatrix=False)).dtype.kind == "c":
            with pytest.raises(TypeError, match=f"{path.name}.*complex"):
                dr.read_mtx(path)
        else:
            check(dr.read_mtx(path).to_zarr(path.name), theirs)
            check(dr.read_mtx(path, transpose=True, npartitions=3), theirs.T)


@pytest.mark.parametrize("block", range(1, 24, 2))
def test_blocks_may_end_anywhere(set_block_sizes, block):
    set_block_sizes(mtx_bytes=block)
    Path("m.mtx").write_bytes(CLEAN)
    check(dr.read_mtx("m.mtx"), scipy.io.mmread("m.mtx", spmatrix=False))


@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric"])
def test_dense_files(symmetry, set_block_sizes):
    set_block_sizes(mtx_bytes=17)
    half = np.random.default_rng(0).integers(-2, 3, (7, 7))
    full = {"general": half[:5], "symmetric": half + half.T}.get(symmetry, half - half.T)
    scipy.io.mmwrite("m.mtx", full, symmetry=symmetry)
    check(dr.read_mtx("m.mtx", npartitions=2), full)


def test_partitions_are_even_however_the_entries_are_spread():
    heavy = sp.vstack([sp.csr_array(np.ones((40, 50))), sp.csr_array((1000, 50))])
    scipy.io.mmwrite("m.mtx", heavy.tocsc())
    assert max(part.nnz for part in dr.read_mtx("m.mtx", npartitions=8).iter_partitions()) < 450


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace(b"\n", b"\r\n"),
        codecs.BOM_UTF8 + CLEAN,
        b"\n" + CLEAN.replace(b"\n", b" \n\n"),
        CLEAN.replace(b" ", b"\t"),
        CLEAN.upper(),
        CLEAN[:-1] + b" ",
        CLEAN.replace(b"\n1 2", b"\n% caf\xe9\n+1 2"),
    ],
)
def test_text_as_people_save_it(saved):
    Path("m.mtx").write_bytes(saved)
    check(dr.read_mtx("m.mtx"), scipy.io.mmread(io.BytesIO(CLEAN), spmatrix=False))


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (CLEAN.replace(b"1.5", b"1,5"), "offset 61.*3 1 1,5"),
        (CLEAN.replace(b"1.5", b"?"), r"offset 61.*3 1 \?"),
        (CLEAN.replace(b"1.5", b"1e999"), "1e999.* is too large"),
        (CLEAN.replace(b"-2e3", b"2D3"), "offset 69.*2D3"),
        (CLEAN.replace(b"real", b"integer"), "one integer value.*1.5"),
        (CLEAN.replace(b"real", b"pattern"), "nothing else.*1.5"),
        (CLEAN.replace(b"2 1 4", b"2;1;4"), "only spaces.*2;1;4"),
        (CLEAN.replace(b"2 1 4", b"0 1 4"), "row from 1 to 3.*0 1 4"),
        (CLEAN.replace(b"2 1 4", b"2 3 4"), "column from 1 to 2.*2 3 4"),
        (CLEAN.replace(b"2 1 4\n", b""), "declares 3 entries and has 2"),
        (CLEAN.replace(b"3 2 3", b"3 2 2"), "declares 2 entries and has 3"),
        (CLEAN.replace(b"3 2 3", b"3,2,3"), "rows, columns and entries.*3,2,3"),
        (CLEAN.replace(b"general", b"symmetric"), "no matrix of 3 by 2"),
        (b"My matrix\n" + CLEAN, "first line.*My matrix"),
        (CLEAN.decode().encode("utf-16"), "UTF-8"),
        (b"", "first line"),
    ],
)
def test_text_that_would_be_misread_is_refused(saved, message):
    Path("m.mtx").write_bytes(saved)
    with pytest.raises(ValueError, match=rf"m\.mtx.*{message}"):
        dr.read_mtx("m.mtx")


@pytest.mark.parametrize("name", ["m.mtx", "m.mtx.gz", "m.npz"])
@pytest.mark.parametrize("dtype", ["float32", "int16", "uint64"])
def test_scipy_reads_what_is_written(name, dtype, device, set_block_sizes):
    set_block_sizes()
    theirs, is_npz = abs(matrices.matrix("uneven") * 10 / 3).astype(dtype), name == "m.npz"
    m = dr.from_scipy(theirs, npartitions=3)
    (dr.write_npz if is_npz else dr.write_mtx)(m[m.getnnz(axis=1) >= 0], name)
    read = sp.load_npz(name) if is_npz else scipy.io.mmread(name, spmatrix=False)
    np.testing.assert_array_equal(read.toarray(), theirs.toarray())


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
@pytest.mark.parametrize("compressed", [False, True])
def test_npz(layout, compressed, route):
    for theirs in (matrices.matrix("uneven"), sp.csr_array((3, 0)), sp.csr_array((0, 3))):
        sp.save_npz("m.npz", theirs.asformat(layout), compressed=compressed)
        check(dr.read_npz("m.npz"), theirs)


def test_other_npz_files_are_refused():
    good = {"format": "csr", "shape": (1, 2), "data": [1.0], "indices": [1], "indptr": [0, 1]}
    for arrays, message in (
        ({"x": [1]}, "what save_npz writes"),
        (good | {"format": "dia"}, "Save its tocsr"),
        (good | {"data": np.array([{}])}, "pickled"),
        (good | {"indices": [2]}, "from 0 to 1 in 'indices'"),
        (good | {"indptr": [0, 2]}, "to end at 1"),
    ):
        np.savez("m.npz", **arrays)
        with pytest.raises(ValueError, match=rf"m\.npz.*{message}"):
            dr.read_npz("m.npz").compute()


@pytest.mark.parametrize("rows", [2 * 10**9, 10**12, 9 * 10**15])
def test_a_vast_shape_is_refused_before_anything_is_allocated(rows):
    Path("m.mtx").write_bytes(CLEAN.replace(b"3 2 3", b"%d 2 3" % rows))
    sp.save_npz("m.npz", sp.coo_array(([1.0], ([0], [0])), shape=(rows, 2)))
    for read, name in ((dr.read_mtx, "m.mtx"), (dr.read_npz, "m.npz")):
        with pytest.raises(ValueError, match=f"{name}.*got {rows:,} rows for"):
            read(name)
    assert dr.read_mtx("m.mtx", transpose=True).compute().shape == (2, rows)


def test_what_an_old_file_holds_beside_its_matrix_is_not_lost():
    Path("m.mtx").write_bytes(CLEAN)
    dr.write_mtx(m := dr.read_mtx("m.mtx").compute(), "m.mtx")
    assert Path("m.mtx").read_text().splitlines()[1:3] == ["% a note", "3 2 3"]
    for _ in range(2):
        dr.write_npz(m, "m.npz")
    with np.load("m.npz") as arrays:
        np.savez("named.npz", **arrays, genes=["a", "b"])
    with pytest.raises(FileExistsError, match=r"genes.*would lack"):
        dr.write_npz(dr.read_npz("named.npz") * 2, "named.npz")


@pytest.mark.parametrize("name", ["m.mtx", "dense.mtx", "m.mtx.gz", "m.npz"])
def test_mutated_files_give_a_matrix_or_an_error_that_names_them(name):
    rng, small = np.random.default_rng(0), sp.csr_array(np.arange(12.0).reshape(3, 4))
    read = dr.read_npz if name == "m.npz" else dr.read_mtx
    scipy.io.mmwrite(text := io.BytesIO(), small.toarray() if "dense" in name else small)
    sp.save_npz(packed := io.BytesIO(), small, compressed=False)
    members = {own: zipfile.ZipFile(packed).read(own) for own in zipfile.ZipFile(packed).namelist()}

    def mutated(content):
        at, new = rng.integers(len(content)), rng.choice([b"", b"9", b" ", b"\n", rng.bytes(2)])
        return content[:at] + bytes(new) + content[at + rng.choice([0, 1, 1, 1, 999]) :]

    def mutant():
        if name != "m.npz":
            content = text.getvalue()
            return mutated(gzip.compress(content, mtime=0) if ".gz" in name else content)
        victim = rng.choice(list(members))  # inside the archive, past its checksums
        with zipfile.ZipFile(repacked := io.BytesIO(), "w") as archive:
            for member, content in members.items():
                archive.writestr(member, mutated(content) if member == victim else content)
        return repacked.getvalue()

    mutants = [mutant() for _ in range(150)]
    errors = read_mutants(read, name, mutants, (OSError, TypeError, ValueError), 100 << 20)
    assert len(errors) > 50
    assert [error for error in errors if name not in error] == []


def test_carriage_returns_alone_are_named():
    Path("a.mtx").write_bytes(b"%%MatrixMarket matrix coordinate real general\r1 1 1\r1 1 2\r")
    with pytest.raises(ValueError, match="end in carriage returns"):
        dr.read_mtx("a.mtx")
