"""A job unpacks a compressed file once, however many partitions read it."""

import bz2
import gzip
import lzma
from pathlib import Path

import dask
import numpy as np
import pytest
import scipy.sparse as sp

import distrag as dr
from distrag.graph.runtime.scratch import Scratch
from tests.samples import assert_same, series

ROWS = 200
KEYS = [f"u{number}" for number in range(ROWS)]
R = dr.Ragged.from_rows(series(0, [90, 110] * (ROWS // 2), (4,)), row_attrs={"key": KEYS})


@pytest.fixture
def passes(monkeypatch):
    """Return a function that runs `work`, and counts how many times it unpacks `size` bytes."""
    counts, read = [], gzip._GzipReader.read

    def counted(*arguments):
        counts.append(len(content := read(*arguments)))
        return content

    def measure(work, size):
        counts.clear()
        return work(), sum(counts) / size

    monkeypatch.setattr(gzip._GzipReader, "read", counted)
    return measure


@pytest.fixture(params=[20_000, "64 MB"], ids=["through scratch", "in memory"])
def partition_size(request):
    with dask.config.set({"distrag.partition-size": request.param}):
        yield


def packed(name, ending=".gz"):
    """Compress a file, and return its size before that."""
    content = Path(name).read_bytes()
    Path(name + ending).write_bytes(
        {".gz": gzip, ".bz2": bz2, ".xz": lzma}[ending].compress(content)
    )
    return len(content)


def script_lines():
    dr.write_kaldi(R, "a.ark", scp="a.scp")
    return Path("a.scp").read_text().replace("a.ark", "a.ark.gz").splitlines()


def test_an_archive_is_unpacked_once(device, passes, partition_size):
    dr.write_kaldi(R, "a.ark")
    size, x = packed("a.ark"), dr.read_kaldi("a.ark.gz", npartitions=20)
    for work, expected in (
        (x.compute, R),
        (x[::-7].compute, R[::-7]),
        (x.repartition(npartitions=33).compute, R),
        (lambda: dr.concatenate(list(x.iter_partitions())), R),
    ):
        rows, count = passes(work, size)
        assert_same(rows, expected)
        assert count < 1.2
    assert passes(lambda: (x.lengths().compute(), x.row_attrs["key"]), size)[1] == 0


@pytest.mark.parametrize("ending", [".bz2", ".xz"])
def test_other_compressions_of_text(ending, partition_size):
    dr.write_kaldi(R[:40], "a.ark", text=True)
    packed("a.ark", ending)
    assert_same(dr.read_kaldi(f"a.ark{ending}", npartitions=7).compute(), R[:40])


def test_a_script_in_any_order_with_repeats_and_ranges(passes, partition_size):
    lines, order = script_lines(), np.random.default_rng(0).integers(ROWS, size=ROWS)
    Path("b.scp").write_text("".join(f"{lines[row]}[2:50]\n" for row in order))
    size = packed("a.ark")
    x, count = passes(lambda: dr.read_kaldi("b.scp", npartitions=20), size)
    assert count < 1.1
    rows, count = passes(x.compute, size)
    assert_same(rows, R[order][:, 2:51])
    assert count < 2.1  # The first partition reads for itself, and its rows may be anywhere.


def test_files_of_both_kinds_in_one_partition(partition_size):
    lines = script_lines()
    packed("a.ark")
    Path("b.ark.gz").write_bytes(Path("a.ark.gz").read_bytes())
    names = ["a.ark", "a.ark.gz", "b.ark.gz"]
    mixed = [line.replace("a.ark.gz", names[at % 3]) for at, line in enumerate(lines)]
    Path("b.scp").write_text("\n".join(mixed))
    assert_same(dr.read_kaldi("b.scp", npartitions=9).compute(), R)


@pytest.mark.parametrize("text", [False, True])
def test_posteriors(passes, partition_size, text):
    matrix = sp.random_array((20 * ROWS, 9), density=0.3, format="csr", dtype="float32", rng=0)
    m = dr.CSR.from_scipy(matrix).with_row_attrs(key=np.repeat(KEYS, 20))
    dr.write_kaldi(m, "a.ark", kind="posterior", text=text)
    size, x = packed("a.ark"), dr.read_kaldi("a.ark.gz", kind="posterior", npartitions=20)
    rows, count = passes(x.compute, size)
    assert (rows.to_scipy() != m.to_scipy()).nnz == 0
    assert count < 1.3


def test_codes_are_passed_through(partition_size):
    dr.write_kaldi(R, "a.ark", compression=2)
    packed("a.ark")
    dr.write_kaldi(dr.read_kaldi("a.ark.gz", npartitions=9), "b.ark", compression=2)
    assert Path("b.ark").read_bytes() == Path("a.ark").read_bytes()


@pytest.mark.parametrize(
    ("change", "problem"), [("[500:600]", "the range in the scp"), ("0", "the file ends before")]
)
def test_an_error_names_the_record(partition_size, change, problem):
    lines = script_lines()
    offset = lines[150].rpartition(":")[2]
    lines[150] += change
    Path("b.scp").write_text("\n".join(lines))
    packed("a.ark")
    with pytest.raises(ValueError, match=rf"a\.ark\.gz, key 'u150', offset {offset}0?: {problem}"):
        dr.read_kaldi("b.scp", npartitions=9).compute()


def test_a_small_archive_and_a_head_need_no_scratch(passes, monkeypatch):
    dr.write_kaldi(R, "a.ark")
    size = packed("a.ark")
    monkeypatch.setattr(Scratch, "_create", lambda _: pytest.fail("A scratch folder was made."))
    assert_same(dr.read_kaldi("a.ark.gz", npartitions=20).compute(), R)
    with dask.config.set({"distrag.partition-size": 5000}):
        rows, count = passes(dr.read_kaldi("a.ark.gz").head, size)
    assert_same(rows, R[:5])
    assert count < 0.2


def test_series_are_unpacked_once(passes, partition_size):
    r = R[..., 0].with_row_attrs(key=None, label=KEYS)
    dr.write_ucr(r, "a.tsv")
    size, x = packed("a.tsv"), dr.read_ucr("a.tsv.gz", npartitions=20)
    rows, count = passes(x.compute, size)
    assert_same(rows, r)
    assert count < 1.2
    Path("a.tsv").write_text(Path("a.tsv").read_text().replace("u150\t", "u150\tx"))
    packed("a.tsv")
    with pytest.raises(ValueError, match=r"a\.tsv\.gz, line 151: "):
        dr.read_ucr("a.tsv.gz", npartitions=20).compute()


def test_a_matrix_is_unpacked_once(passes, partition_size):
    m = dr.CSR.random((400, 100), 0.2, dtype="float64", seed=0)
    dr.write_mtx(m, "a.mtx")
    size, x = packed("a.mtx"), dr.read_mtx("a.mtx.gz", npartitions=20)
    rows, count = passes(x.compute, size)
    assert (rows.to_scipy() != m.to_scipy()).nnz == 0
    assert count < 1.2
