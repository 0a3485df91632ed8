"""The commands knn and search."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest

import distrag as dr
from distrag.cli import main


def table_of(text, *columns):
    return [[row[name] for name in columns] for row in csv.DictReader(io.StringIO(text))]


def test_search_once_per_row_gives_spans_and_leaves_a_missing_match_blank(capsys, device):
    Path("words.csv").write_text("up,1,2,3\n")
    Path("talks.csv").write_text("up,1,2,3\nmixed,9,1,2,2,3,9\nlow,1,3,0\n")
    options = ["-k", "3", "--exclude-same", "label", "--once-per-row", "--free-slope"]
    assert main(["search", "words.csv", "talks.csv", *options]) == 0
    columns = ("neighbour", "neighbour_label", "start", "stop", "distance")
    assert table_of(capsys.readouterr().out, *columns) == [
        ["1", "mixed", "1", "5", "0.0"],
        ["2", "low", "0", "2", "1.0"],
        ["", "", "0", "0", "inf"],
    ]


@pytest.mark.parametrize(("extra", "shift"), [([], 0.1), (["--frame-shift", "2"], 2)])
def test_search_writes_all_hits_with_their_seconds(capsys, device, extra, shift):
    Path("words.csv").write_text("up,1,2,3\nnone,7,7,7\n")
    talks = dr.Ragged.from_rows([[0], [9, 1, 3, 3, 9, 1, 2, 3]], row_attrs={"label": ["a", "up"]})
    dr.from_ragged(talks.with_metadata(frame_shift=0.1)).to_zarr("talks.zarr")
    assert main(["search", "words.csv", "talks.zarr", "--max-distance", "1", *extra]) == 0
    output = capsys.readouterr()
    columns = ("query", "rank", "neighbour", "start", "stop", "distance")
    assert table_of(output.out, *columns) == [
        ["0", "1", "1", "5", "8", "0.0"],
        ["0", "2", "1", "1", "3", "1.0"],
    ]
    seconds = np.float64(table_of(output.out, "start_seconds", "stop_seconds"))
    np.testing.assert_allclose(seconds, np.array([[5, 8], [1, 3]]) * shift)
    assert output.err.startswith(
        "no hit for 1 of 2 queries, for want of a span that near\n1 of 2 wrong"
    )


def test_search_tells_of_different_frame_shifts(capsys):
    for name, shift in ("a.zarr", 0.01), ("b.zarr", 0.02):
        rows = dr.Ragged.from_rows([[1.0, 2.0]]).with_metadata(frame_shift=shift)
        dr.from_ragged(rows).to_zarr(name)
    assert main(["search", "a.zarr", "b.zarr"]) == 0
    assert "frame shift is 0.01 s, and the corpus's 0.02 s" in capsys.readouterr().err


def test_search_finds_a_rescaled_pattern(capsys, device):
    Path("a.csv").write_text("up,1,2,4\n")
    Path("b.csv").write_text("up,1,2,3,110,120,140,0\n")
    assert main(["search", "a.csv", "b.csv", "--standardize-spans", "--window", "0"]) == 0
    output = capsys.readouterr().out
    assert table_of(output, "start", "stop") == [["3", "6"]]
    assert "seconds" not in output


def test_a_query_with_nan_has_no_neighbour_and_counts_as_wrong(capsys, device):
    Path("test.csv").write_text("up,1,NaN,3\nup,1,2,3\n")
    Path("train.csv").write_text("up,1,2,4\ndown,3,2,1\n")
    assert main(["knn", "test.csv", "train.csv"]) == 0
    output = capsys.readouterr()
    assert table_of(output.out, "neighbour", "neighbour_label") == [["", ""], ["0", "up"]]
    assert output.err == "1 of 2 wrong (50.00%), 1 of them for want of a finite distance\n"


@pytest.mark.parametrize("extra", [[], ["--standardize"]])
def test_exclude_self_takes_a_file_twice_but_not_its_shuffle(capsys, device, extra):
    lines = ["up,1,2,3\n", "down,3,2,1\n", "up,1,2,4\n", "down,4,2,1\n"]
    for name, own in (("a.csv", lines), ("copy.csv", lines), ("shuffled.csv", lines[::-1])):
        Path(name).write_text("".join(own))
    for name in ("a.csv", "copy.csv"):
        assert main(["knn", name, "a.csv", "--exclude-self", *extra]) == 0
        assert table_of(capsys.readouterr().out, "neighbour") == [["2"], ["3"], ["0"], ["1"]]
    assert main(["knn", "shuffled.csv", "a.csv", "--exclude-self", *extra]) == 1
    assert "Expected the queries to be the corpus" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "distance"),
    [
        (["--metric", "msm"], 5),
        (["--metric", "twe:nu=0.001,lam=1", "--window", "3"], 8.003),
        (["--metric", "cityblock:penalty=1"], 5),
        (["--metric", "soft-dtw:gamma=0,divergence=true"], 4),
        (["--metric", "levenshtein", "--dtype", "int64"], 4),
    ],
)
def test_knn_takes_measures_by_name(capsys, device, options, distance):
    Path("a.csv").write_text("up,1,3,4,2\n")
    Path("b.csv").write_text("up,2,5,1\n")
    assert main(["knn", "a.csv", "b.csv", *options]) == 0
    assert float(table_of(capsys.readouterr().out, "distance")[0][0]) == pytest.approx(distance)


def test_knn_tells_what_a_name_means_for_the_rows(capsys):
    Path("a.csv").write_text("up,1,3,4,2\n")
    assert main(["knn", "a.csv", "a.csv", "--metric", "euclidean"]) == 0
    assert "DTW with the cost euclidean" in capsys.readouterr().err
    assert main(["knn", "a.csv", "a.csv", "--metric", "dtw:window=0", "--window", "5"]) == 1
    assert "got both" in capsys.readouterr().err
    dr.from_ragged(dr.tokenize(["a b c", "a b b b c"]).tokens).to_zarr("t.zarr")
    assert main(["knn", "t.zarr", "t.zarr", "--exclude-self"]) == 0
    assert table_of(capsys.readouterr().out, "distance") == [["2.0"], ["2.0"]]


def test_knn_of_sparse_rows(capsys, device):
    dr.write_npz(dr.CSR.from_dense([[3.0, 0], [0, 4], [9, 0]]), "m.npz")
    command = ["knn", "m.npz", "m.npz", "--exclude-self"]
    for options, first in ([], ["1", "5.0"]), (["--metric", "cosine"], ["2", "0.0"]):
        assert main([*command, *options]) == 0
        assert table_of(capsys.readouterr().out, "neighbour", "distance")[0] == first
    for options, message in (["--root"], "takes no root"), (["--metric", "msm"], "does not fit"):
        assert main([*command, *options]) == 1
        assert message in capsys.readouterr().err
