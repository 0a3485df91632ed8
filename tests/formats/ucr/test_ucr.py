"""Time series in delimited text and in ``.ts`` files."""

import re
from pathlib import Path

import dask
import numpy as np
import pytest

import distrag as dr
from distrag.formats import lines as text_lines
from distrag.formats.ucr import bulk
from tests.formats.mutants import read_mutants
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
        TSV.replace("NaN", "NULL"),
        TSV.replace("\t", "|"),
        TSV.replace("\n", "\n# a note, or 2\n#\n"),
        TSV.replace("b c", '"b c"').replace("NaN\t4\tNaN", "\t4\t").replace("\t", " "),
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
        ("a.tsv", TSV + "2\t1e999\n", "line 5: value 1, 1e999, is too large"),
        ("a.tsv", TSV + "2\t1\tx\n", "line 5: .*got 'x'. Write numbers as"),
        ("a.csv", "a;0,5;2,5\nb;1,5;3\n", "line 1: .*decimal point"),
        ("a.csv", "id,0,1\na,5,3\nid,0,1\nb,4,2\n", "line 3: the header repeats"),
        ("a.tsv", '"' + TSV, "line 1: expected quotes around single fields"),
        ("a.txt", "1 .5. 2\n2 1 3\n1 2\t3\n", r"line 1: .*got '\.5\.'"),
        ("a.csv", "1;0,5;2,5\n", "line 1: .*decimal point"),
        ("a.tsv", TSV.encode("utf-16"), "line 1: .*UTF-8"),
        ("a.tsv", (TSV + "é\t1\n").encode("latin-1"), "line 5: .*UTF-8"),
        ("a.tsv", "\n", "is empty"),
        ("a.txt", "1  0.5 0.7\n2  0.15 0.2\n", "padding or enclose a missing value"),
        ("a.tsv", TSV + "#2\t0.1\t0.2\n", "line 5: only some lines begin with #"),
        ("a.txt", "1 5 3\n# 2 4 8\n1 7 2\n", "line 2: only some lines begin with #"),
        ("a.csv", "#2,5,3\n" * 40 + "2,5,3\n", "line 41: only some lines begin with #"),
        ("a.tsv", TSV + "\t0.1\t0.2\n", "line 5: expected a label in column 1, but it is empty"),
        ("a.txt", "1 0.5  0.7\n2  0.1 0.2\n", "padding or enclose a missing value"),
        ("a.xlsx", TSV, "ending in .tsv"),
        ("a.ts", TS + "1,2:3,4\n", "line 11: expected 2 channel.*cut short"),
        ("a.ts", TS + "1,2:3:up\n", r"line 11: .*one length, got \[1, 2\]"),
        ("a.ts", TS + "1:3:Do\n", "line 11: .*listed under @classLabel"),
        ("a.ts", TS.replace("Stamps false", "Stamps true"), "line 9: expected pairs"),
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


@pytest.mark.parametrize(
    "top",
    [
        "id,0,1,2",
        "country,2001,2002,2003",
        "label,t1,t2,t3",
        "label,0.0,0.1,0.2",
        ",0,1,2",
        "0,1,2,3",
        '"Site","2020-01-01","2020-01-02","2020-01-03"',
        "# written by NumPy",
        "Export 2024",
        "Made,by,Ada,in,May\nid,0,1,2",
        "Export,,,\n\nMade by,Ada\nclass,1,2,3",
    ],
)
@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_a_header_or_title_changes_no_row(top, delimiter):
    content = f"{top}\n0,0.5,7.0,1.5\n1,4.0,2.5,\n0,1.0,2.0,3.0\n".replace(",", delimiter)
    r = read(content, "a.csv", npartitions=2).compute()
    assert r.tolist() == [[0.5, 7, 1.5], [4, 2.5], [1, 2, 3]]
    assert attrs_of(r) == {"label": ["0", "1", "0"]}


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("place", [0, 3, None])
@pytest.mark.parametrize("labels", [["a", "b", "a"], [2, 1, 2]])
@pytest.mark.parametrize("columns", [None, ["t1", "t2", "t3"]])
def test_frames_as_pandas_writes_them(index, place, labels, columns):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(values := np.random.default_rng(0).random((3, 3)), columns=columns)
    if place is not None:
        frame.insert(place, "label", labels)
    frame.to_csv("a.csv", index=index)
    r = dr.read_ucr("a.csv", labels=place is not None, dtype="float64").compute()
    assert r.tolist() == values.tolist()
    assert attrs_of(r) == ({} if place is None else {"label": list(map(str, labels))})


@pytest.mark.parametrize(
    ("count", "start", "options"),
    [
        (2, 0, {}),
        (5, 7, {}),
        (5, 0, {"sep": " "}),
        (5, 1, {"index_label": False}),
        (5, 7, {"index_label": False}),
        (3, 0, {"header": False}),
        (6, 1, {"header": False}),
        (50, 0, {"header": False}),
    ],
)
@pytest.mark.parametrize("labels", [True, "targets"])
def test_row_numbers_do_not_become_labels(count, start, options, labels):
    pd = pytest.importorskip("pandas")
    table = np.c_[np.arange(count) % 2 + 1, np.random.default_rng(0).random((count, 3))]
    pd.DataFrame(table, range(start, start + count)).to_csv("a.csv", **options)
    with pytest.raises(ValueError, match=r"a.csv, line \d: .*row numbers.*index=False"):
        dr.read_ucr("a.csv", labels=labels)


@pytest.mark.parametrize(
    ("index", "header", "skipped"),
    [
        ([0, 1, 2, 0, 1, 2], True, 0),
        ([*range(15), *range(15)], True, 1),
        ([*range(15), *range(15)], False, 0),
        ([22, 20, 25, 4, 10, 15], False, 0),
    ],
)
def test_the_index_of_joined_or_shuffled_frames_does_not_become_labels(index, header, skipped):
    pd = pytest.importorskip("pandas")
    table = np.c_[np.arange(len(index)) % 2 + 1, np.random.default_rng(1).random((len(index), 3))]
    pd.DataFrame(table[:, skipped:], index).to_csv("a.csv", header=header)
    for option in None, header:
        with pytest.raises(ValueError, match="row numbers"):
            dr.read_ucr("a.csv", header=option)


def test_a_header_that_is_one_field_short_is_above_row_names():
    r = read('"label" "V1" "V2"\n"3" 1 5 3\n"6" 2 4 8\n"7" 1 9 2\n', "a.txt").compute()
    assert (r.tolist(), attrs_of(r)) == ([[5, 3], [4, 8], [9, 2]], {"label": ["1", "2", "1"]})


def test_row_names_before_series_that_are_all_padded_do_not_become_labels():
    content = "".join(f"{at},{at % 2},0.5,\n" for at in range(1, 40))
    with pytest.raises(ValueError, match="row numbers"):
        read(f"label,V1,V2\n{content}40,0,0.5,0.25\n")


def test_targets_that_count_the_rows_need_a_heading():
    content = "".join(f"{at},{at}.5,0.25\n" for at in range(40))
    for header in None, False:
        with pytest.raises(ValueError, match=r"row numbers.*head the labels 'label'"):
            read(content, labels="targets", header=header)
    r = read(f"label,t1,t2\n{content}", labels="targets").compute()
    assert attrs_of(r) == {"label": list(range(40))}


@pytest.mark.parametrize(
    ("top", "labels"),
    [
        ("", range(2)),
        ("", range(1, 19)),
        ("", [*range(50), 0]),
        ("label,t1,t2\n", range(50)),
        ("", ["#1", "#2"]),
    ],
)
def test_labels_that_resemble_row_numbers_or_comments(top, labels):
    content = top + "".join(f"{label},{at}.5,0.25\n" for at, label in enumerate(labels))
    assert attrs_of(read(content, "a.csv").compute()) == {"label": list(map(str, labels))}


@pytest.mark.parametrize("labels", [range(4), range(1, 41), [7, 3, 9], ["1", "#1", "#"]])
@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_such_labels_read_back_from_the_writer(labels, name):
    labels = list(map(str, labels))
    r = dr.Ragged.from_rows([[1, 0.5]] * len(labels), row_attrs={"label": labels})
    for _ in range(2):
        dr.write_ucr(dr.from_ragged(r, npartitions=3), name)
    back = dr.read_ucr(name).compute()
    assert (back.tolist(), attrs_of(back)) == (r.tolist(), {"label": labels})


@pytest.mark.parametrize("least_bytes", [0, np.inf])
@pytest.mark.parametrize(
    ("content", "last"),
    [
        ("1 0.1 0.2 0.3\n" * 40 + "1 0.5  0.7", [0.5, np.nan, 0.7]),
        ("A title\nlabel t1 t2 t3\n1 0.5  0.7", [0.5, np.nan, 0.7]),
        ("1 0.1  \n2  0.5 0.7\n# end", [np.nan, 0.5, 0.7]),
        ("1 0.1 0.2\n" * 40 + "1 0.5  0.7", [0.5, 0.7]),
        ("1  0.1  0.2\n2  0.5  0.7", [0.5, 0.7]),
        ("1  0.1 -0.2\n2 -0.5  0.7", [-0.5, 0.7]),
        ("   1.0000000e+00  -1.0e-01   2.0e-01\n   2.0000000e+00   5.0e-01  -7.0e-01", [0.5, -0.7]),
        ("1  0.15 -0.2\n2 -0.5  0.7", [-0.5, 0.7]),
        ("a|b 0.1 0.2\nc|d 0.5 0.7", [0.5, 0.7]),
    ],
)
def test_spaces_pad_fields_or_enclose_empty_ones(content, last, least_bytes, monkeypatch):
    monkeypatch.setattr(bulk, "_LEAST_BYTES", least_bytes)
    np.testing.assert_equal(read(content, "a.txt", dtype="float64").compute().tolist()[-1], last)


@pytest.mark.parametrize("content", ["a   1 2 3\nbbb 1 2 3 4 5\n", " 9 1 2 3\n10 1 2 3 4\n"])
def test_aligned_rows_of_different_lengths_are_padded(content):
    assert read(content, "a.txt").compute().tolist()[0] == [1, 2, 3]


@pytest.mark.parametrize(
    "content",
    [
        "1 0.500  0.700\n2 0.100  0.300\n",
        "1  0.500 0.700\n2  0.100 0.300\n",
        "1  0.5 0.25\n2  0.125 0.3\n",
    ],
)
def test_one_wide_gap_in_every_line_may_be_an_empty_column(content):
    with pytest.raises(ValueError, match=r"If they are padding, remove one.*NaN"):
        read(content, "a.txt")


def test_names_before_the_labels_are_kept_as_keys():
    r = read("id,label,t1,t2\nu1,a,5,3\nu2,b,4,8\n", "a.csv").compute()
    assert r.tolist() == [[5, 3], [4, 8]]
    assert attrs_of(r) == {"key": ["u1", "u2"], "label": ["a", "b"]}


@pytest.mark.parametrize(
    "first",
    [
        "0,1,2,3",
        "Wales,2001,2002,2003",
        "depth,1,2,3",
        "Experiment,2",
        "city,1,2,3",
        "Nation,1990,2000,2005",
        "c,0,2,8,24",
        "user,1,2,3,4,5,6",
        "id,0,1",
        "q,1,x,y",
        "k,5kg,6kg",
        "Export,,,",
    ],
)
def test_a_first_line_that_may_be_either_is_the_users_to_name(first):
    content = f"{first}\na,5,9,6\nb,7,2,8\n"
    with pytest.raises(ValueError, match=r"a.csv, line 1: .*header=True.*header=False"):
        read(content, "a.csv")
    assert read(content, "a.csv", header=True).compute().tolist() == [[5, 9, 6], [7, 2, 8]]
    if first[0] not in "qk" and first[-1] != ",":
        assert read(content, "a.csv", header=False).row_attrs["label"][0] == first.split(",")[0]


@pytest.mark.parametrize(
    "content",
    [
        "up,1,2,3\ndown,3,2,1\n",
        "s1,0,1,2\ns2,0.5,0.1,0.7\n",
        "1,2,3\n2,5,4\n",
        "a,1,2,3\nb,5,1,4\n",
        "item,1,2\nother,5,1,4,3\n",
        "series,2,4,6\nother,5,1,4,3\n",
        "Kansas City,3,5\nBoston,4,1,2\n",
        "1.0000000e+00,5,3\n2.0000000e+00,4,8\n",
        "#,0.5,-2,4\nb,1,2,2\n",
        "target,4,1,3\nb,1,2,2\n",
    ],
)
def test_a_first_series_that_rises_is_still_a_series(content):
    assert len(read(content, "a.csv")) == 2


def test_a_heading_may_be_the_stem_of_the_labels():
    assert len(read("id,0,1\nid1,5,3\nid2,4,8\n", "a.csv")) == 2


def test_whole_numbers_above_decimals_may_be_headings():
    with pytest.raises(ValueError, match="header=True"):
        read("gene,0,2,8,24\nTP53,0.5,1.5,2.5,3.0\nMYC,3.5,2.5,7.5,0.2\n", "a.csv")


@pytest.mark.parametrize(
    ("content", "labels", "attrs"),
    [
        (",id,t1,t2\n0,7,5,3\n1,9,4,8\n", True, {"label": ["7", "9"]}),
        ("t0,t1,y\n5,3,7\n4,8,9\n", True, {"label": ["7", "9"]}),
        ("id,t0,t1,y\n1,5,3,7\n2,4,8,9\n", True, {"key": ["1", "2"], "label": ["7", "9"]}),
        ("id,t0,t1\n7,5,3\n9,4,8\n", False, {"key": ["7", "9"]}),
        ("t0,t1\n5,3\n4,8\n", False, {}),
    ],
)
def test_columns_whose_headings_share_a_stem_are_the_values(content, labels, attrs):
    r = read(content, "a.csv", labels=labels).compute()
    assert (r.tolist(), attrs_of(r)) == ([[5, 3], [4, 8]], attrs)


@pytest.mark.parametrize(
    ("content", "labels", "message"),
    [
        ("t0,t1,t2\n0,5,2\n0,1,7\n3,1,1\n", True, "labels=False"),
        ("label,age,t1,t2\na,33,5,3\n", True, "line 1: the column 'age'"),
        ("t0,t1,y\n5,3,7\n", False, "line 1: the column 'y'"),
    ],
)
def test_no_column_under_a_header_takes_the_wrong_part(content, labels, message):
    with pytest.raises(ValueError, match=message):
        read(content, "a.csv", labels=labels)


@pytest.mark.parametrize(("rows", "high"), [(5, 10**6), (50, 100)])
def test_counts_that_numpy_saved_as_floats_are_not_classes(rows, high):
    table = np.random.default_rng(0).integers(0, high, (rows, 3))
    np.savetxt("a.txt", table)
    with pytest.raises(ValueError, match="labels=False"):
        dr.read_ucr("a.txt")
    table[:, 0] %= 3
    np.savetxt("a.txt", table)
    assert dr.read_ucr("a.txt").compute().tolist() == table[:, 1:].tolist()


@pytest.mark.parametrize("mark", [",", " "])
def test_the_header_that_numpy_writes_as_a_comment_names_the_labels(mark):
    header = mark.join(["t0", "t1", "label"])
    np.savetxt("a.txt", [[0.5, 1.5, 7], [2.5, 3.5, 8]], "%g", delimiter=mark, header=header)
    r = dr.read_ucr("a.txt").compute()
    assert (r.tolist(), attrs_of(r)) == ([[0.5, 1.5], [2.5, 3.5]], {"label": ["7", "8"]})


@pytest.mark.parametrize("top", ["A title\n# t0,t1,label", "t0,t1,label\n# a, b, c, d"])
def test_comments_around_a_header(top):
    r = read(f"{top}\n0.5,1.5,7\n# class 8\n2.5,3.5,8\n# end\n", "a.csv").compute()
    assert (r.tolist(), attrs_of(r)) == ([[0.5, 1.5], [2.5, 3.5]], {"label": ["7", "8"]})


@pytest.mark.parametrize(
    ("top", "mark", "header", "column"),
    [
        ("# first column: class label", ",", None, 0),
        ("# first column: class label", ",", True, 0),
        ("# day 1,day 2,day 3,label", ",", None, 3),
        ("# t1 t2 t3 label", ",", None, 3),
        ("# t1,t2,t3,label", " ", None, 3),
        ("#t1,t2,t3,label", ",", None, 3),
        ("# class x y z", " ", None, 0),
        ("# x y z label", " ", True, 3),
        ("# rows have label first", " ", False, 0),
        ("# my data", ",", False, 0),
        ("# my data", ",", True, 0),
        ("# 3 4", " ", None, 0),
        ("#,,,\n# 0,1,2,3", ",", None, 0),
        pytest.param("# a note\n" * 50, ",", None, 0, id="long"),
    ],
)
def test_a_comment_is_a_header_only_if_it_names_the_columns(top, mark, header, column):
    table = np.array([[1, 5, 3, 7], [2, 4, 9, 8], [1, 6, 2, 7]])
    np.savetxt("a.txt", table, "%d", mark, header=top, comments="")
    r = dr.read_ucr("a.txt", header=header).compute()
    assert r.tolist() == np.delete(table, column, 1).tolist()
    assert attrs_of(r) == {"label": list(map(str, table[:, column]))}


@pytest.mark.parametrize("top", ["# rows have label first", "# the label the values"])
def test_words_in_a_comment_may_be_a_sentence_or_headings(top):
    with pytest.raises(ValueError, match=r"line 1: .*header=True.*header=False"):
        read(f"{top}\n1 5 3 7\n2 4 9 8\n", "a.txt")


@pytest.mark.parametrize("label", ['"#"', "#"])
@pytest.mark.parametrize("mark", [",", "\t"])
def test_a_first_series_with_the_label_hash_is_not_a_comment(label, mark):
    content = f"{label},0.5,0.25,0.1\nb,0.3,0.9,0.2\nb,0.7,0.1,0.4\n".replace(",", mark)
    assert attrs_of(read(content).compute()) == {"label": ["#", "b", "b"]}


def test_a_first_label_hash_reads_back_from_the_writer():
    r = dr.Ragged.from_rows([[3, 2, 1], [3, 9, 2], [7, 1, 4]], row_attrs={"label": [*"#bb"]})
    dr.write_ucr(r, "a.csv")
    assert attrs_of(dr.read_ucr("a.csv").compute()) == {"label": [*"#bb"]}


def test_a_ts_file_is_not_replaced_by_one_that_lacks_its_classes():
    with pytest.raises(FileExistsError, match="holds labels"):
        dr.write_ucr(read(TS, "a.ts", labels=False) * 2, "a.ts")
    assert Path("a.ts").read_text() == TS


@pytest.mark.parametrize("shape", [(1, 4), (5, 4), (400, 4)])
@pytest.mark.parametrize("options", [{}, {"fmt": "%.2f", "delimiter": ",", "header": "a,b,c,d"}])
def test_series_with_no_labels(shape, options):
    np.savetxt("a.txt", np.random.default_rng(0).normal(size=shape), **options)
    table = np.loadtxt("a.txt", "float32", delimiter=options.get("delimiter"), ndmin=2)
    with pytest.raises(ValueError, match=r"a\.txt.*labels=False"):
        dr.read_ucr("a.txt")
    r = dr.read_ucr("a.txt", labels=False).compute()
    assert (r.tolist(), attrs_of(r)) == (table.tolist(), {})
    r = dr.read_ucr("a.txt", labels="targets").compute()
    np.testing.assert_allclose(r.row_attrs["label"], table[:, 0], rtol=1e-6)
    assert r.tolist() == table[:, 1:].tolist()


@pytest.mark.parametrize(
    ("tags", "lines", "expected"),
    [
        ("@univariate true\n@targetlabel false", "1.0,2.0:\n3.0:", [[1, 2], [3]]),
        ("@univariate false\n@classLabel false", "1,2:3,4:\n5:6:", [[[1, 3], [2, 4]], [[5, 6]]]),
        ("@timeStamps true", "(0,1.5),(1,2.5)\n(10,4), (9,3)", [[1.5, 2.5], [3, 4]]),
        (
            "@timeStamps True\n@classLabel true a",
            "(2007-01-01 00:00:00,-1e2),(2007-01-01 00:01:00,2):(2007-01-01 00:01:00,7):a",
            [[[-100, np.nan], [2, 7]]],
        ),
    ],
)
def test_ts_files_as_aeon_and_sktime_have_them(tags, lines, expected):
    np.testing.assert_equal(read(f"{tags}\n@data\n{lines}\n", "a.ts").compute().tolist(), expected)


def test_a_regression_file_stays_one():
    x = read("@targetLabel true\n@data\n1,2:3\n4:-0.25\n5:1700000001\n", "a.ts")
    dr.write_ucr(x.to_zarr("store"), "b.ts")
    assert "@targetLabel true" in Path("b.ts").read_text()
    assert "@classLabel" not in Path("b.ts").read_text()
    assert attrs_of(dr.read_ucr("b.ts").compute()) == {"label": [3, -0.25, 1700000001]}


def test_a_rewritten_ts_file_keeps_its_name_and_comments():
    dr.write_ucr(read(TS, "a.ts") * 2, "a.ts")
    assert Path("a.ts").read_text().startswith("# A comment\n@problemName Sample\n@time")


@pytest.mark.parametrize(
    ("name", "content", "lost"),
    [
        ("a.ts", "@timeStamps true\n@data\n(5,1),(8,2)\n", "time stamps"),
        ("a.csv", "city,1,2,3\nvillage,5,1,4\n", "may be a header"),
        ("a.csv", "country,2001,2002\nChad,5,3\n", "a header"),
    ],
)
def test_a_file_is_not_replaced_by_one_that_lacks_its_times(name, content, lost):
    with pytest.raises(FileExistsError, match=f"{lost}.*another path"):
        dr.write_ucr(read(content, name, header=True) * 2, name)
    assert Path(name).read_text() == content


@pytest.mark.parametrize("name", ["x.tsv", "x.ts", "x.scp"])
def test_mutated_lines_give_rows_or_an_error_that_names_a_file(name):
    rows = dr.Ragged.from_rows(
        [[1.5, 2], [3], [4, 5]], row_attrs={"label": [*"aba"], "key": [*"klm"]}
    )
    dr.write_kaldi(rows, "x.ark", name) if name == "x.scp" else dr.write_ucr(rows, name)
    content, rng = Path(name).read_bytes(), np.random.default_rng(0)

    def mutant():
        at, new = rng.integers(len(content)), rng.choice([*b'9\t\n,:"[', rng.integers(256)])
        return content[:at] + bytes([new]) + content[at + rng.integers(3) :]

    reader = dr.read_kaldi if name == "x.scp" else dr.read_ucr
    errors = read_mutants(reader, name, [mutant() for _ in range(100)])
    assert len(errors) > 10
    assert [error for error in errors if name not in error and "x.ark" not in error] == []


@pytest.mark.parametrize("block_bytes", [1, 5, 1000])
def test_blocks_hold_the_same_lines_as_a_plain_loop(block_bytes, monkeypatch):
    monkeypatch.setattr(text_lines, "_BLOCK_BYTES", block_bytes)
    signs = ["\n", "\r", "\r\n", " ", "\v", ",", "#", "\ufeff", "a", "12"]
    Path("a.ts").write_bytes("".join(np.random.default_rng(0).choice(signs, 1500)).encode())
    file = text_lines.TextFile.at("a.ts", comment_marks=(b"#",))
    expected = list(file.lines())
    for first, last in (0, -1), (3, 40):
        span = expected[first].start, expected[last].stop, expected[first].number
        blocks = file.map_blocks(lambda block: range(len(block.starts)), *span)
        found = [block.line(at, number) for block, number, indices in blocks for at in indices]
        assert found == [*expected[first:last], expected[last]]


def test_the_scan_of_a_block_misses_no_large_number():
    signs = ["0", "0000", "123", "4", "5", "e", "E", "+", "-", ".", ",", "\n"]
    Path("a.csv").write_text("".join(np.random.default_rng(0).choice(signs, 30_000)) + "\n")
    ((block, _, marks),) = text_lines.TextFile.at("a.csv").map_blocks(bulk.may_be_large, 0, None, 1)
    large = re.compile(rb"(?<![\d.])\d{8}|[eE]\+?0*([5-9]|1[0-5])(?!\d)")
    contents = [block.line(at, 1).content for at in np.flatnonzero(~marks)]
    assert len(contents) > len(marks) / 3
    assert not any(map(large.search, contents))


ODD_FIELDS = [
    *("", " ", "?", " NA", "nan", "-NaN", "nan(1)", "inf", "1e999", "1e-999", "+.5", "5.", "1_0"),
    *("0x10", "1d3", "1,5", '"2"', "16777217", "1e39", "é", "\0", "\xa07", "1\x1c2", "\u0663"),
    *("NULL", "#2", "#N/A", "#"),
]


@pytest.mark.parametrize(
    ("header", "line", "delimiter", "options"),
    [
        ("", "a {} {} {}", "\t", {}),
        ("", " 1 {}  {} {} ", " ", {"dtype": "float64"}),
        ("", "a {} {} {}", " ", {}),
        ("", "{} {} {}", ";", {"labels": False}),
        ("", "{} {} {}", ",", {"labels": "targets"}),
        ("id label t1 t2 t3\n", "k b {} {} {}", ",", {}),
        ("label t1 t2\n", "{} {} {}", ",", {}),
        ("id t1 t2 label\n", "k {} {} {}", "\t", {}),
    ],
)
def test_parsing_in_bulk_gives_what_single_lines_do(header, line, delimiter, options, monkeypatch):
    pytest.importorskip("pyarrow")
    rng, in_bulk, parsed = np.random.default_rng(0), [], bulk.parsed
    monkeypatch.setattr(bulk, "parsed", lambda *a: in_bulk.append(parsed(*a)) or in_bulk[-1])
    plain = header + "".join(f"{line}\n".format(*row) for row in rng.normal(size=(31, 3)))
    for number, odd in enumerate(ODD_FIELDS):
        odd = odd.replace(" ", "_SPACE_")
        fields = [(1, 2, odd), (odd, 2, odd), (odd, odd, odd)][rng.integers(3)]
        text = f"{plain}{line}\n{line}".format(*fields, 4, 5, 6).replace(" ", delimiter)
        Path(f"{number}.txt").write_bytes(text.replace("_SPACE_", " ").encode())

    def outcome(path, least_bytes):
        monkeypatch.setattr(bulk, "_LEAST_BYTES", least_bytes)
        try:
            rows = dr.read_ucr(path, **options).compute()
        except ValueError as error:
            return str(error)
        return rows.dtype, rows.tolist(), attrs_of(rows)

    with dask.config.set(scheduler="sync"):
        for path in Path().glob("*.txt"):
            np.testing.assert_equal(outcome(path, 0), outcome(path, np.inf))
    assert sum(len(series.lengths) > 1 for series in in_bulk if series) >= 4
