"""The command line's subcommands, options, errors and signals."""

import csv
import io
import signal
import subprocess
import sys
from pathlib import Path

import dask
import numba
import numpy as np
import pytest

import distrag as dr
from tests.samples import assert_same, keyed


def labelled():
    rows = keyed(0, 9, frame=(3,))
    rows = rows[rows.lengths() > 0].with_row_attrs(number=None)
    return rows.with_row_attrs(key=[f"k{n}" for n in range(len(rows))])


def test_rows_pass_through_every_format(run, device):
    pytest.importorskip("pyarrow")
    dr.write_kaldi(rows := labelled(), "a.ark")
    Path("utt2label").write_text("".join(f"k{n} c{n % 2}\n" for n in range(9)))
    assert run("convert ark:a.ark b.zarr --codec zstd").out == f"b.zarr has {len(rows)} rows\n"
    run("convert b.zarr c.parquet")
    run("convert c.parquet d.ark --scp d.scp --text")
    run("convert d.scp e.ts --table label=utt2label")
    run("convert e.ts e.ts f")
    labels = [f"c{n % 2}" for n in range(len(rows))]
    rows = rows.with_row_attrs(key=None, label=labels)
    assert_same(dr.from_zarr("f").compute(), dr.concatenate([rows, rows]))


def test_a_matrix_passes_through_every_format(run, device):
    pytest.importorskip("anndata")
    dr.write_npz(m := dr.CSR.random((9, 5), 0.4, seed=0), "a.npz")
    run("convert a.npz b.mtx.gz --transpose")
    run("convert b.mtx.gz c.h5ad --transpose --dtype float32")
    run("convert c.h5ad d.zarr --to anndata")
    run("convert d.zarr e.zarr")
    stored = dr.from_zarr("e.zarr").compute()
    assert stored.dtype == np.float32
    np.testing.assert_array_equal(stored.toarray(), m.toarray())


def test_kind_also_says_what_to_write(run):
    dr.from_csr(dr.CSR.from_dense([[0.0, 1.0]]).with_row_attrs(key=["a"])).to_zarr("m")
    assert "Kaldi has matrix for" in run("convert m a.ark --kind matrix", status=1).err
    run("convert m a.ark --kind sparse --text")
    assert Path("a.ark").read_text().startswith("a rows=1")


def test_info_and_verify(run, device):
    Path("a.csv").write_text("x,1\nx,1,2\ny,3,4\n")
    run("convert a.csv x.zarr --codec int8")
    run("convert a.csv x.zarr --mode a")
    lines = [" ".join(line.split()) for line in run("info x.zarr").out.splitlines()]
    assert {"shape (6, ragged)", "row_attrs label (string)", "items 10"} < set(lines)
    assert lines[-6].endswith("created 3 1 FixedRange('int8', range=4.0, truncate=True)")
    assert "appended 6 2" in lines[-5]
    assert lines[-3:] == ["lengths from 1 to 2, median 2", "1 2 " + "#" * 20, "2 4 " + "#" * 40]
    assert "(3, ragged)" in run("info x.zarr --version 1").out

    assert "2 partition(s) verified" in run("verify x.zarr").out
    for path in (damaged := list(Path("x.zarr").glob("parts/*/row_attr_0/c.0"))):
        path.write_bytes(path.read_bytes().replace(b"y", b"z"))
    error = run("verify x.zarr", status=1).err
    assert "2 damaged" in error
    assert all(str(path) in error for path in damaged)


def test_spoken_digits(run, real_data, device):
    for name in ("train", "test"):
        lines = (real_data / "fsdd" / f"{name}.scp").read_text().splitlines()
        Path("digits").write_text("".join(f"{line.split()[0]} {line[0]}\n" for line in lines))
        run(f"convert {real_data}/fsdd/{name}.ark {name} --codec kaldi --table digit=digits")
    output = run("knn test train -k 2 --label digit")
    assert output.err == "3 of 300 wrong (1.00%)\n"
    table = list(csv.DictReader(io.StringIO(output.out)))
    nearest = sum(float(row["distance"]) for row in table if row["rank"] == "1")
    assert (len(table), nearest) == (600, pytest.approx(11844469.588, rel=1e-5))


def test_keys_stay_text_in_a_spreadsheet(run):
    keys = ["=1+1", " @x", "-a", "'b", "007", "1e5", "3-4", 'c,"d"\ne', "é", "12"]
    rows = dr.Ragged.from_rows([[n] for n in range(10)], row_attrs={"key": keys})
    dr.from_ragged(rows).to_zarr("x")
    run("knn x x -o out.csv")
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        found = [row["neighbour_key"] for row in csv.DictReader(file)]
    assert found == [f"'{key}" for key in keys[:7]] + keys[7:]


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("convert missing.ark x.zarr", 1, "missing.ark"),
        ("convert a.csv b.csv", 1, "b.csv exists already"),
        ("convert a.csv x.xlsx", 1, "--to"),
        ("convert a.csv x.ts --codec zstd", 1, "--codec does not apply"),
        ("convert a.csv x.zarr --layer counts", 1, "--layer does not apply"),
        ("convert a.csv x.zarr --kind matrix", 1, "--kind does not apply"),
        ("convert a.csv x.zarr --kind bogus", 2, "posterior"),
        ("convert a.csv x.zarr --frame-shift 5", 1, "without --segments"),
        ("convert a.csv x.zarr --cod zstd", 2, "--cod zstd"),
        ("convert a.csv x.zarr --codec lz4", 2, "lz4"),
        ("convert b.csv x.ts", 1, "b.csv, line 2"),
        ("convert a.csv x.zarr --header", 1, "--header or --no-header"),
        ("knn a.csv a.csv -o b.csv", 1, "b.csv exists already"),
        ("knn a.csv a.csv --window 10%", 2, "or a fraction"),
        ("search a.csv a.csv --window 3", 1, "--standardize-spans"),
        ("search a.csv a.csv --once-per-row --max-distance 0", 1, "does not go with"),
        ("search a.csv a.csv --frame-shift 0", 1, "seconds above 0"),
        ("knn a.csv a.csv -k 5 -o b.csv --mode w", 1, "got 5"),
        ("knn a.csv a.csv --label speaker", 1, "speaker"),
        ("info nothing.zarr", 1, "nothing is there"),
        ("verify a.csv", 1, "some other file"),
        ("verify", 2, "store"),
    ],
)
def test_an_error_is_one_line_and_changes_no_file(run, line, status, message):
    Path("a.csv").write_text("x,1,2\n")
    Path("b.csv").write_text("x,1,2\nx,1,two\n")
    output = run(line, status)
    assert message in output.err
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert sorted(path.name for path in Path().iterdir()) == ["a.csv", "b.csv"]
    assert Path("b.csv").read_text() == "x,1,2\nx,1,two\n"


def test_a_repeated_write_reports_the_rows_that_the_store_has_now(run):
    Path("a.csv").write_text("x,1,2\n")
    said = [run(f"convert a.csv x.zarr --mode a --resume-as {name}").out for name in "aba"]
    assert said == [f"x.zarr has {rows} rows\n" for rows in (1, 2, 2)]


def test_looking_after_a_store(run):
    Path("a.csv").write_text("x,1,2\n")
    for resume in ("", "", "--resume"):
        run(f"convert a.csv x.zarr --mode a {resume}")
    assert run("compact x.zarr").out == "x.zarr had 2 partition(s), and has 1\n"
    assert run("vacuum x.zarr --dry-run").out.startswith(
        "would remove 2 version(s) (1 to 2), 0 unf"
    )
    assert len(run("versions x.zarr").out.splitlines()) == 4
    assert run("vacuum x.zarr").out.startswith("removed 2 version(s)")
    assert "vacuum removed it" in run("info x.zarr --version 1", status=1).err


def test_a_file_at_a_url_is_replaced_only_when_that_is_asked_for(run):
    pytest.importorskip("pyarrow")
    dr.from_ragged(rows := labelled()).to_zarr("a.zarr")
    (file := Path("b.parquet").absolute()).write_text("precious")
    assert "exists already" in run(f"convert a.zarr {file.as_uri()}", 1).err
    assert file.read_text() == "precious"
    run(f"convert a.zarr {file.as_uri()} --mode w")
    assert_same(dr.read_parquet(file).compute(), rows)


@pytest.mark.parametrize(
    ("line", "taken"),
    [
        ("convert a.ark b.ts", "b.ts"),
        ("convert a.ark b.ark --scp b.scp", "b.ark"),
        ("convert a.ark b.ark --scp b.scp", "b.scp"),
        ("convert a.ark b.parquet", "b.parquet"),
        ("knn a.ark a.ark -o b.csv", "b.csv"),
    ],
)
def test_a_file_that_appears_meanwhile_is_not_replaced(run, line, taken):
    pytest.importorskip("pyarrow")
    dr.write_kaldi(labelled(), "a.ark")

    def scheduler(*arguments, **options):
        Path(taken).write_text("the other command's")
        return dask.get(*arguments, **options)

    with dask.config.set(scheduler=scheduler):
        assert f"{taken} exists already" in run(line, status=1).err
    assert sorted(path.name for path in Path().iterdir()) == ["a.ark", taken]
    assert Path(taken).read_text() == "the other command's"


TERMINATED_WHILE_WRITING = """
import contextlib, os, signal, sys
from pathlib import Path
import dask
from distrag.cli import main

signals = [signal.SIGTERM]

def scheduler(*arguments, **options):
    result = dask.get(*arguments, **options)
    if any(Path("scratch").iterdir()) and any(Path().glob(".distrag-*")):
        with contextlib.suppress(IndexError):
            os.kill(os.getpid(), signals.pop())
    return result

dask.config.set(scheduler=scheduler)
sys.exit(main("convert a.mtx b.mtx --partition-size 1kB --device cpu".split()))
"""


def test_a_terminated_command_leaves_no_file(monkeypatch):
    dr.write_mtx(dr.CSR.random((50, 50), 0.2, seed=0), "a.mtx")
    Path("scratch").mkdir()
    monkeypatch.setenv("DASK_DISTRAG__SCRATCH", str(Path("scratch").absolute()))
    ended = subprocess.run([sys.executable, "-c", TERMINATED_WHILE_WRITING], capture_output=True)
    assert (ended.returncode, ended.stderr) == (-signal.SIGTERM, b"")
    assert sorted(map(str, Path().rglob("*"))) == ["a.mtx", "scratch"]


def test_options_for_headers_labels_and_targets(run):
    Path("a.csv").write_text("0.5,1,2\n1.25,3,4\n")
    assert "--no-labels; --targets" in run("convert a.csv b", status=1).err
    run("convert a.csv b --no-labels --header")
    assert dr.from_zarr("b").compute().tolist() == [[1.25, 3, 4]]
    run("convert a.csv c.ts.bz2 --targets")
    run("convert c.ts.bz2 d")
    run("convert d e.ts")
    assert "@targetLabel true\n@data\n1.0,2.0:0.5\n" in Path("e.ts").read_text()


def test_an_attribute_that_was_asked_for_is_not_left_out(run):
    Path("a.ark").write_text("k 1 2\n")
    Path("utt2spk").write_text("k s\n")
    assert "['speaker']" in run("convert a.ark b.ark --table speaker=utt2spk", status=1).err
    assert "no place for the attributes ['key']" in run("convert a.ark b.ts").err


def test_a_file_may_be_converted_onto_itself(run):
    dr.write_kaldi(rows := labelled(), "a.ark", "a.scp")
    assert "a.scp points into" in run("convert a.scp a.ark --text --mode w", status=1).err
    run("convert a.scp a.ark --scp a.scp --text --mode w")
    assert_same(dr.read_kaldi("a.scp").compute(), rows)


def test_frame_shape_makes_inner_lists_dense(run):
    pytest.importorskip("pyarrow")
    dr.write_parquet(dr.Ragged.from_nested([[[1.0, 2.0], [3.0, 4.0]], [[5.0, 6.0]]]), "a.parquet")
    run("convert a.parquet b --frame-shape 2")
    assert dr.from_zarr("b").shape == (2, None, 2)


def test_warmup_compiles_what_a_first_search_needs(run):
    assert "ready" in run("warmup --device cpu").out
    with numba.core.event.install_recorder("numba:compile") as compiles:
        dr.dtw.knn(np.ones((3, 9, 2), np.float32), np.ones((40, 8, 2), np.float32), window=3)
    assert not compiles.buffer
