"""The commands knn and search."""

import csv
import io
from pathlib import Path

import pytest

from distrag.cli import main


def table_of(text, *columns):
    return [[row[name] for name in columns] for row in csv.DictReader(io.StringIO(text))]


def test_search_gives_spans_and_leaves_a_missing_match_blank(capsys, device):
    Path("words.csv").write_text("up,1,2,3\n")
    Path("talks.csv").write_text("up,1,2,3\nmixed,9,1,2,2,3,9\nlow,1,3,0\n")
    assert main(["search", "words.csv", "talks.csv", "-k", "3", "--exclude-same", "label"]) == 0
    columns = ("neighbour", "neighbour_label", "start", "stop", "distance")
    assert table_of(capsys.readouterr().out, *columns) == [
        ["1", "mixed", "1", "5", "0.0"],
        ["2", "low", "0", "2", "1.0"],
        ["", "", "0", "0", "inf"],
    ]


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
