"""Tables and metadata, through Arrow, Awkward and Parquet alike."""

import awkward as ak
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distrag as dr
from tests.samples import attrs_of, keyed, ragged

COLUMNS = {
    "key": ["a", "b", "c"],
    "mfcc": [[[1.0, 2.0], [3.0, 4.0]], [], [[5.0, 6.0]]],
    "tokens": [[7], [8, 9], []],
    "age": [30, 40, 50],
}


def content(table):
    columns = [(name, table[name].shape, table[name].tolist()) for name in table.columns]
    metadata = [schema.metadata for _, schema in table.schema.fields]
    return columns, attrs_of(table), table.schema, metadata


def corpus():
    feats = keyed(0, 9, (2,)).with_metadata(frame_shift=0.01)
    nested = ragged(1, 2, dtype="int16").with_row_attrs(key=None).with_metadata(unit=["é"])
    columns = {"weight": np.arange(9) / 2, "feats": feats, "values": nested, "ivector": np.eye(9)}
    return dr.table(columns, on=None).with_metadata(corpus="ami")


def through_parquet(rows, column=None, **options):
    dr.write_parquet(rows, "x.parquet")
    return dr.read_parquet("x.parquet", column, **options).compute()


@pytest.fixture(params=["arrow", "awkward", "parquet", "parquet in pieces"])
def round_trip(request):
    def from_awkward(rows, *column, **options):
        return dr.from_awkward(dr.to_awkward(rows)[:], *column, **options)

    return {
        "arrow": lambda rows, *a, **k: dr.from_arrow(dr.to_arrow(rows), *a, **k),
        "awkward": from_awkward,
        "parquet": through_parquet,
        "parquet in pieces": lambda *a, **k: through_parquet(*a, **k, partition_size=500),
    }[request.param]


@pytest.fixture(params=["arrow", "awkward", "pyarrow's file", "pandas' file", "awkward's file"])
def read(request):
    def read(columns, *column, **options):
        if request.param == "arrow":
            return dr.from_arrow(pa.table(columns), *column, **options)
        if request.param == "awkward":
            return dr.from_awkward(ak.Array(columns), *column, **options)
        {
            "pyarrow's file": lambda path: pq.write_table(pa.table(columns), path),
            "pandas' file": pd.DataFrame(columns).to_parquet,
            "awkward's file": lambda path: ak.to_parquet(ak.Array(columns), path),
        }[request.param]("x.parquet")
        return dr.read_parquet("x.parquet", *column, **options).compute()

    return read


@pytest.mark.parametrize("rows", [slice(None), slice(0)])
def test_a_table_comes_back_the_same(round_trip, rows):
    table = corpus()[rows]
    assert content(round_trip(table)) == content(table)


def test_a_table_of_one_plain_column_stays_a_table(round_trip):
    assert round_trip(dr.table({"values": [1, 2]}))["values"].tolist() == [1, 2]


def test_columns_that_are_not_picked_do_not_become_attributes(round_trip):
    table = corpus()
    names = ["ivector", "feats"]
    assert content(round_trip(table, names)) == content(table[names])
    feats = round_trip(table, "feats")
    assert (feats.metadata, attrs_of(feats)) == (table["feats"].metadata, attrs_of(table))
    moved = round_trip(table, row_attrs=["weight"])
    assert (moved.columns, list(moved.row_attrs)) == (table.columns[1:], ["weight"])


def test_an_array_keeps_its_metadata(round_trip):
    rows = round_trip(keyed(0, 5).with_metadata(rate=16000, mic={"gain": 0.5}))
    assert (type(rows), rows.metadata) == (dr.Ragged, {"rate": 16000, "mic": {"gain": 0.5}})


def test_a_column_taken_from_records_is_an_array():
    feats = dr.from_awkward(dr.to_awkward(corpus())["feats"])
    assert (feats.shape, feats.metadata["frame_shift"]) == ((9, None, 2), 0.01)


def test_all_lists_are_columns_and_the_rest_attributes(read):
    table = read(COLUMNS, frame_shape={"mfcc": 2})
    assert content(table)[:2] == (
        [("mfcc", (3, None, 2), COLUMNS["mfcc"]), ("tokens", (3, None), COLUMNS["tokens"])],
        {"key": COLUMNS["key"], "age": COLUMNS["age"]},
    )
    named = read(COLUMNS, ["age", "tokens"])
    assert (named.columns, list(named.row_attrs)) == (["age", "tokens"], ["key"])
    assert named["age"].tolist() == COLUMNS["age"]


def test_lists_of_a_fixed_size_and_in_structs_are_columns():
    audio = [{"array": [0.5], "rate": 8000}, {"array": [], "rate": 1}]
    table = pa.table({"audio": audio, "e": pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2))})
    pq.write_table(table, "x.parquet")
    for found in (dr.from_arrow(table), dr.read_parquet("x.parquet").compute()):
        assert content(found)[:2] == (
            [("audio.array", (2, None), [[0.5], []]), ("e", (2, 2), [[1, 2], [3, 4]])],
            {"audio.rate": [8000, 1]},
        )


def test_a_column_named_values_is_the_default_and_the_warning_names_the_others(read):
    columns = {"tokens": [[1]], "values": [[0.5]]}
    with pytest.warns(UserWarning, match=r"\['tokens'\].*column=\['values', 'tokens'\]") as seen:
        assert read(columns).tolist() == [[0.5]]
    assert seen[0].filename == __file__
    assert read(columns, "values").tolist() == [[0.5]]


def test_lists_of_text_are_left_out_with_a_warning(read):
    with pytest.warns(UserWarning, match=r"\['words'\] are left out"):
        assert read({"words": [["a"]], "tokens": [[1]]}).columns == ["tokens"]


def test_complex_lists_are_left_out_with_a_warning():
    with pytest.warns(UserWarning, match=r"\['z'\] are left out"):
        assert dr.from_awkward(ak.Array({"z": [[1j]], "x": [[1]]})).columns == ["x"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"frame_shape": 2}, ValueError, r"frame_shape=\{'mfcc': 2\}"),
        ({"frame_shape": {"feats": 2}}, KeyError, "got 'feats'"),
        ({"column": []}, TypeError, "a list of some"),
        ({"column": ["mfcc", "key"]}, TypeError, "in 'key', got"),
        ({"column": ["age"], "row_attrs": ["age"]}, ValueError, "only one of"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        dr.from_arrow(pa.table(COLUMNS), **options)


def test_data_without_lists_names_its_columns(read):
    with pytest.raises(KeyError, match=r"\['age'\]. Choose with column="):
        read({"age": [1]})


@pytest.mark.parametrize("write", [dr.to_arrow, dr.to_awkward, through_parquet])
def test_what_a_table_cannot_be_written_with_is_named(write):
    table = dr.table({"x": [1.0], "counts": dr.CSR.from_dense([[1.0]])})
    with pytest.raises(TypeError, match=r"sparse matrix as 'counts'.*drop"):
        write(table)
    with pytest.raises(ValueError, match=r"with_row_attrs\(x=None\)"):
        write(table[["x"]].with_row_attrs(x=[2]))


def test_a_table_takes_no_column_name():
    with pytest.raises(ValueError, match="no column name for a table"):
        dr.to_arrow(corpus(), "feats")


def test_a_lazy_table_is_written_as_other_programs_read_it(device):
    table = corpus()
    lazy = table.assign(feats=dr.from_ragged(table["feats"], npartitions=3))
    dr.write_parquet(lazy[lazy["weight"] > 1], "x.parquet")
    assert content(dr.read_parquet("x.parquet", npartitions=2).compute()) == content(table[3:])
    columns = {name: table[name][3:].tolist() for name in table.columns}
    assert pq.read_table("x.parquet").to_pydict() == {**columns, **attrs_of(table[3:])}
