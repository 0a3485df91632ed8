"""Tables in Parquet files: what a job reads, partitions, several files, and replacing a file."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distrag as dr
from distrag.arrays.core.attrs.text import attr_bytes
from tests.samples import attrs_of, keyed


@pytest.fixture
def columns_read(monkeypatch):
    """Return a function that gives the columns that were asked of pyarrow since its last call."""
    asked = set()

    def watch(name):
        method = getattr(pq.ParquetFile, name)

        def watched(*arguments):
            asked.update(path.partition(".")[0] for path in arguments[-1])
            return method(*arguments)

        monkeypatch.setattr(pq.ParquetFile, name, watched)

    for name in ("read", "read_row_groups", "iter_batches"):
        watch(name)
    return lambda: sorted(asked.pop() for _ in range(len(asked)))


def speech():
    tokens = dr.Ragged.from_nested([[row] * (row % 3) for row in range(20)])
    return dr.table({"feats": keyed(0, 20, (4,)), "tokens": tokens}, on=None)


@pytest.mark.parametrize("size", [None, 1000])
def test_a_job_reads_only_the_columns_that_it_uses(size, columns_read):
    dr.write_parquet(table := speech(), "x.parquet")
    t = dr.read_parquet("x.parquet", partition_size=size)
    assert (len(t), t.npartitions > 1, columns_read()) == (20, bool(size), [])
    assert t["tokens"].sum().compute() == table["tokens"].sum()
    assert columns_read() == ["tokens"]
    assert (t.row_attrs["number"].tolist(), columns_read()) == (list(range(20)), ["number"])
    assert t[5:9]["tokens"].compute().tolist() == table[5:9]["tokens"].tolist()
    assert columns_read() == ["key", "number", "tokens"]
    feats = dr.read_parquet("x.parquet", "feats", partition_size=size)
    assert (attrs_of(feats), columns_read()) == (attrs_of(table), ["key", "number"])


@pytest.mark.parametrize("size", [None, 20])
def test_columns_that_are_not_stored_have_their_rows(size):
    table = pa.table({"x": [[1], [2, 3], [4], []], "y": [[0.5]] * 4, "who": list("aaab")})
    pq.write_to_dataset(table, "set", partition_cols=["who"])
    t = dr.read_parquet("set", partition_size=size)
    assert attrs_of(t) == attrs_of(t.compute()) == {"who": list("aaab")}
    bare = dr.read_parquet("set", row_attrs=[], partition_size=size)[::-1].compute()
    assert bare["x"].tolist() == [[], [4], [2, 3], [1]]


@pytest.mark.parametrize("is_repeated", [False, True])
def test_text_counts_toward_the_size_of_partitions(is_repeated):
    texts = [f"{0 if is_repeated else row:04}" * 250 for row in range(200)]
    pq.write_table(pa.table({"x": [[1]] * 200, "text": texts}), "x.parquet", row_group_size=10)
    for column in ("x", None):
        rows = dr.read_parquet("x.parquet", column, partition_size=100_000)
        assert rows._plan.text_bytes["text"] == pytest.approx(4000, rel=0.25)
        sizes = [attr_bytes(part.row_attrs["text"]) for part in rows.iter_partitions()]
        assert 50_000 < max(sizes) <= 120_000


def test_one_long_text_does_not_widen_the_others():
    pq.write_table(pa.table({"x": [[1]] * 500, "text": ["a"] * 499 + ["b" * 10**4]}), "x.parquet")
    assert attr_bytes(dr.read_parquet("x.parquet").compute().row_attrs["text"]) < 10**5


def test_files_give_the_columns_that_all_have():
    pq.write_table(pa.table({"other": pa.array([], pa.list_(pa.int8()))}), "0.parquet")
    pq.write_table(pa.table({"y": [None], "x": [[1]], "z": [[1]]}), "1.parquet")
    pq.write_table(pa.table({"x": [[2]], "y": [[0.5]]}), "2.parquet")
    with pytest.warns(UserWarning, match=r"\['z'\] are left out"):
        t = dr.read_parquet("*.parquet").compute()
    assert (t.columns, t["y"].tolist(), t["x"].tolist()) == (["y", "x"], [[], [0.5]], [[1], [2]])
    with pytest.raises(KeyError, match=r"2\.parquet: .*'z"):
        dr.read_parquet("*.parquet", ["x", "z"])


@pytest.mark.parametrize("rate", [8000, None])
def test_files_whose_metadata_disagree_are_not_joined(rate):
    dr.write_parquet(speech().with_metadata(rate=16000), "a.parquet")
    dr.write_parquet(speech().with_metadata(rate=rate), "b.parquet")
    for column in (None, "tokens"):
        with pytest.raises(ValueError, match=r"'rate'.*a\.parquet has 16000.*b\.parquet has"):
            dr.read_parquet("*.parquet", column)
    assert dr.read_parquet(["a.parquet"] * 2).metadata == {"rate": 16000}


def test_metadata_that_is_no_json_object_names_its_file():
    field = pa.field("x", pa.list_(pa.int8()), metadata={"distrag.metadata": "[1]"})
    pq.write_table(pa.table([[[1]]], pa.schema([field])), "x.parquet")
    with pytest.raises(ValueError, match=r"x\.parquet: Expected a JSON object"):
        dr.read_parquet("x.parquet")


@pytest.mark.parametrize(
    ("change", "lost"),
    [
        (lambda t: t.drop("tokens"), "column 'tokens'"),
        (lambda t: t.drop("weight"), "column 'weight'"),
        (lambda t: t["feats"], "column 'feats'"),
        (lambda t: t.drop("tokens").with_row_attrs(tokens=np.arange(20)), "column 'tokens'"),
        (lambda t: t.with_row_attrs(key=None), "column 'key'"),
        (lambda t: t.with_metadata(rate=None), "metadata 'rate' of 'feats'"),
    ],
)
def test_a_table_is_replaced_only_by_one_that_holds_as_much(change, lost):
    dr.write_parquet(speech().assign(weight=np.ones(20)).with_metadata(rate=1), "x.parquet")
    t, before = dr.read_parquet("x.parquet"), Path("x.parquet").read_bytes()
    with pytest.raises(FileExistsError, match=lost):
        dr.write_parquet(change(t), "x.parquet")
    assert Path("x.parquet").read_bytes() == before
    dr.write_parquet(t.assign(n=t["tokens"].lengths()).with_metadata(rate=2), "x.parquet")
    t = dr.read_parquet("x.parquet")
    assert (t["n"].compute()[:4].tolist(), t.metadata) == ([0, 1, 2, 0], {"rate": 2})


def test_a_table_does_not_rename_a_files_only_column():
    dr.write_parquet(speech()["feats"], "x.parquet")
    with pytest.raises(FileExistsError, match="column 'values'"):
        dr.write_parquet(speech(), "x.parquet")


def test_a_file_is_not_replaced_by_the_table_of_its_folder():
    for name in "ab":
        dr.write_parquet(speech(), f"{name}.parquet")
    with pytest.raises(FileExistsError, match="one of several files"):
        dr.write_parquet(dr.read_parquet("*.parquet")[1:], "a.parquet")
