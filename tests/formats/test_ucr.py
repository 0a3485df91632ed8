from pathlib import Path

import numpy as np
import pytest

import distrag as dr
from tests.samples import assert_same, attrs_of

TSV = "1\t0.5\t-2\t3e2\nb c\t1.5\tNaN\tNaN\n1\tNaN\t4\tNaN\n-1\tNaN\tNaN\tNaN\n"
TS = """# A comment
@problemName Sample
@timeStamps false
@univariate false
@dimensions 2
@equalLength false
@classLabel true up Down
@data
1,2,3:4,5,6:up
7,?,?:?,8,?:Down
"""


def read(content, name="data.tsv", **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return dr.read_ucr(name, **options)


def quoted(text):
    return "".join('"' + line.replace("\t", '","') + '"\n' for line in text.splitlines())


@pytest.mark.parametrize("npartitions", [1, 3, 6])
@pytest.mark.parametrize(
    "content",
    [
        TSV,
        TSV.rstrip(),
        "\ufeff" + TSV.replace("\n", "\r\n"),
        TSV.replace("\n", "\r"),
        "\n" + TSV.replace("\n", "\n\t\t\t\n \n"),
        TSV.replace("\t", ","),
        TSV.replace("\t", "; "),
        TSV.replace("NaN", "?"),
        TSV.replace("\tNaN\tNaN\n1", "\n1"),
        TSV.replace("NaN\t4\tNaN", "\t4\t"),
        quoted(TSV),
        TSV.replace("b c", '"b c"').replace("\t", "   "),
    ],
)
def test_delimited_files_as_people_save_them(content, npartitions):
    x = read(content, npartitions=npartitions)
    r = x.compute()
    assert (len(x), x.npartitions, r.shape, r.dtype) == (4, npartitions, (4, None), np.float32)
    np.testing.assert_equal(r.tolist(), [[0.5, -2, 300], [1.5], [np.nan, 4], []])
    assert attrs_of(r) == {"label": ["1", "b c", "1", "-1"]}


@pytest.mark.parametrize(
    "content",
    [TS, TS.replace("\n", "\r\n\r\n"), TS.replace("@data", "@DATA"), TS.replace("@dim", "#")],
)
def test_ts_files(content):
    r = read(content, "data.ts", dtype="float64", npartitions=2).compute()
    np.testing.assert_equal(r.tolist(), [[[1, 4], [2, 5], [3, 6]], [[7, np.nan], [np.nan, 8]]])
    assert (r.dtype, attrs_of(r)) == (np.float64, {"label": ["up", "Down"]})


def test_ts_file_with_one_channel_and_no_labels():
    r = read("@classLabel false\n@data\n1,2\n3\n", "data.ts").compute()
    assert (r.tolist(), attrs_of(r)) == ([[1, 2], [3]], {})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", TSV + "\n2\t1\t1.2.3\n", r"a.tsv, line 6: .* value 2, got '1.2.3'"),
        ("a.tsv", TSV + "2\t1_0\n", "line 5: .*got '1_0'"),
        ("a.tsv", TSV + "2\t1e39\n", "line 5: 1e.39 is too large for float32"),
        ("a.tsv", "label\tt0\tt1\n" + TSV, "line 1: .*Remove any header"),
        ("a.csv", "label,0,1\n1,5,6\n", "line 1: .*Remove the header"),
        ("a.csv", "label,0.0,0.1,0.2\n1,5,6\n", "line 1: .*Remove the header"),
        ("a.tsv", TSV + "2\t1e999\n", "line 5: value 1, 1e999, is too large"),
        ("a.tsv", TSV + "2\t1\tx\n", "line 5: .*got 'x'. Write numbers as"),
        ("a.csv", "0,1,2,3,4,5,6,7,8\n1,5,6\n", "line 1: .*Remove the header"),
        ("a.tsv", "Export 2024\n" + TSV, "line 1: .*Remove any title"),
        ("a.tsv", "Export\t\t\t\n" + TSV, "line 1: .*Remove any title"),
        ("a.csv", "1;0,5;2,5\n", "line 1: .*decimal point"),
        ("a.tsv", TSV.encode("utf-16"), "line 1: .*UTF-8"),
        ("a.tsv", (TSV + "é\t1\n").encode("latin-1"), "line 5: .*UTF-8"),
        ("a.tsv", "\n", "is empty"),
        ("a.xlsx", TSV, "ending in .tsv"),
        ("a.ts", TS + "1,2:3,4\n", "line 11: expected 2 channel.*cut short"),
        ("a.ts", TS + "1,2:3:up\n", r"line 11: .*one length, got \[1, 2\]"),
        ("a.ts", TS + "1:3:Do\n", "line 11: .*listed under @classLabel"),
        ("a.ts", TS.replace("Stamps false", "Stamps true"), "line 3: time stamps"),
        ("a.ts", TS.replace("Length false", "Length true\n@seriesLength 4"), "expected 4 values"),
        ("a.ts", TS.replace("@data\n", ""), "line 8: expected an @ tag or @data"),
    ],
)
def test_bad_files_name_the_line_and_the_cause(name, content, message):
    with pytest.raises(ValueError, match=message):
        read(content, name, npartitions=2).compute()


def test_a_file_that_changes_is_not_read_by_old_offsets():
    before = read(TSV)
    after = read(TSV + "2\t1\n")
    assert before.name != after.name
    with pytest.raises(OSError, match="changed since it was opened"):
        before.compute()


@pytest.mark.parametrize("name", ["GunPoint", "ItalyPowerDemand", "PickupGestureWiimoteZ"])
def test_both_formats_of_the_archive_agree(real_data, name):
    path = real_data / "ucr" / name / f"{name}_TRAIN.tsv"
    tsv, ts = (dr.read_ucr(path.with_suffix(suffix)).compute() for suffix in (".tsv", ".ts"))
    assert_same(ts, tsv)


def test_nan_inside_the_archives_series_is_kept(real_data):
    path = real_data / "ucr" / "DodgerLoopDay" / "DodgerLoopDay_TRAIN.tsv"
    table = np.loadtxt(path, dtype=np.float32)[:, 1:]
    r = dr.read_ucr(path, npartitions=4).compute()
    assert np.isnan(r.values).any()
    for row, padded in zip(r, table, strict=True):
        np.testing.assert_array_equal(row, padded[: len(row)])
        assert np.isnan(padded[len(row) :]).all()
        assert not np.isnan(row[-1])


@pytest.mark.parametrize(("name", "frame"), [("x.csv", ()), ("x.tsv", ()), ("x.ts", (2,))])
def test_what_is_written_reads_back(name, frame):
    rows = [np.full((n, *frame), 1 / 3, "float32") for n in (2, 0, 1)]
    r = dr.Ragged.from_rows(rows, row_attrs={"label": ["-1", "é", "B"]})
    dr.write_ucr(dr.from_ragged(r, npartitions=2), name)
    for label in ("=cmd", "a,b"):
        with pytest.raises(ValueError, match=label):
            dr.write_ucr(r.with_row_attrs(label=[label] * 3), name)
    assert (back := dr.read_ucr(name).compute()).equals(r)
    assert back.row_attrs["label"].tolist() == ["-1", "é", "B"]


@pytest.mark.parametrize("content", ["0,1,2\n1,5.5,6.5\n", "Experiment 2\na 5 6 7\n"])
def test_short_headings_are_refused(content):
    Path("x.txt").write_text(content)
    with pytest.raises(ValueError, match=r"line 1: .*header or title"):
        dr.read_ucr("x.txt")


@pytest.mark.parametrize("name", ["x.tsv", "x.ts", "x.scp"])
def test_mutated_lines_give_rows_or_an_error_that_names_a_file(name):
    rows = dr.Ragged.from_rows(
        [[1.5, 2], [3], [4, 5]], row_attrs={"label": [*"aba"], "key": [*"klm"]}
    )
    dr.write_kaldi(rows, "x.ark", name) if name == "x.scp" else dr.write_ucr(rows, name)
    content, rng, errors = Path(name).read_bytes(), np.random.default_rng(0), []
    for _ in range(100):
        at, new = rng.integers(len(content)), rng.choice([*b'9\t\n,:"[', rng.integers(256)])
        Path(name).write_bytes(content[:at] + bytes([new]) + content[at + rng.integers(3) :])
        try:
            (dr.read_kaldi if name == "x.scp" else dr.read_ucr)(name).compute()
        except ValueError as error:
            errors.append(str(error))
    assert len(errors) > 10
    assert [error for error in errors if name not in error and "x.ark" not in error] == []
