"""The commands on tables."""

import csv
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distrag as dr

FEATS = [[[1.0, 2.0], [3.0, 4.0]], [[5.0, 6.0]], [[1.0, 2.0], [3.0, 5.0]]]
CORPUS = {"feats": FEATS, "tokens": [[7], [8, 9], []], "key": ["a", "b", "c"]}


@pytest.fixture(autouse=True)
def corpus_file():
    pq.write_table(pa.table(CORPUS), "a.parquet")


def test_a_table_passes_through_a_store(run, device):
    assert run("convert a.parquet b.zarr").out == "b.zarr has 3 rows\n"
    run("convert b.zarr b.zarr c.parquet")
    assert pq.read_table("c.parquet").to_pydict() == {name: 2 * c for name, c in CORPUS.items()}


def test_columns_are_picked_from_a_file_or_a_store(run):
    run("convert a.parquet b.zarr --columns tokens,feats --frame-shape feats=2")
    t = dr.from_zarr("b.zarr")
    assert (t.columns, t["feats"].shape) == (["tokens", "feats"], (3, None, 2))
    run("convert b.zarr c.parquet --columns tokens")
    assert dr.read_parquet("c.parquet").columns == ["tokens"]
    run("convert b.zarr d.ark --column feats")
    assert dr.read_kaldi("d.ark").compute().tolist() == FEATS


def test_each_column_has_its_own_codec(run):
    run("convert a.parquet b.zarr --frame-shape feats=2 --codec feats=int8 --codec zstd")
    assert set(dr.Store("b.zarr").versions()[-1].codecs) == {dr.FixedRange("int8", 6.0), "zstd"}
    t = dr.from_zarr("b.zarr").compute()
    assert t["tokens"].tolist() == CORPUS["tokens"]
    np.testing.assert_allclose(t["feats"].values, np.concatenate(FEATS), atol=0.05)


@pytest.mark.parametrize("source", ["b.parquet", "b.zarr"])
def test_info_shows_columns_and_metadata(run, source):
    t = dr.read_parquet("a.parquet", frame_shape={"feats": 2})
    dr.write_parquet(t.assign(feats=t["feats"].with_metadata(frame_shift=0.01)), "b.parquet")
    run("convert b.parquet b.zarr")

    def lines(options=""):
        return {" ".join(line.split()) for line in run(f"info {source} {options}").out.splitlines()}

    assert lines() > {
        "kind table",
        "rows 3",
        "row_attrs key (string)",
        'feats float64[ragged, 2] {"frame_shift": 0.01}',
        "tokens int64[ragged]",
    }
    assert lines("--column feats") > {'metadata {"frame_shift": 0.01}', "items 5"}


@pytest.mark.parametrize("command", ["knn", "search"])
def test_neighbours_are_found_in_one_column(run, command):
    run("convert a.parquet b.zarr --frame-shape feats=2")
    dr.write_kaldi(dr.from_zarr("b.zarr")["feats"][::-1], "q.ark")
    found = csv.DictReader(io.StringIO(run(f"{command} q.ark b.zarr --column feats").out))
    assert [row["neighbour_key"] for row in found] == ["c", "b", "a"]


@pytest.mark.filterwarnings("default:The columns")
def test_a_warning_names_the_flag_for_the_other_columns(run):
    pq.write_table(pa.table({"values": [[1]], "tokens": [[2]]}), "b.parquet")
    assert "--columns A,B" in run("convert b.parquet c.zarr").err
    assert dr.from_zarr("c.zarr").compute().tolist() == [[1]]


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("convert a.parquet x.ark", 1, "['feats', 'tokens'] with --column"),
        ("knn a.parquet a.parquet", 1, "['feats', 'tokens'] with --column"),
        ("convert a.parquet x --dtype float32", 1, "--dtype takes one array"),
        ("convert a.parquet x --segments s", 1, "--segments takes one array"),
        ("convert a.parquet x --codec kaldi", 1, "--codec feats=kaldi"),
        ("convert a.parquet x --codec mfcc=zstd", 1, "got 'mfcc'"),
        ("convert a.parquet x --column tokens --codec tokens=zstd", 1, "no table"),
        ("convert a.parquet x --frame-shape 2", 1, "--frame-shape [COLUMN=]N"),
        ("convert a.parquet x --frame-shape 2 --frame-shape feats=2", 1, "in each --frame-shape"),
        ("convert a.parquet x --column feats --columns tokens", 2, "not allowed"),
        ("convert a.parquet plain x", 1, "table"),
        ("info plain --column tokens", 1, "--column does not apply"),
    ],
)
def test_what_does_not_suit_a_table_is_an_error(run, line, status, message):
    run("convert a.parquet plain --column tokens")
    assert message in run(line, status).err
