import datetime
from pathlib import Path

import awkward as ak
import dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distrag as dr
from tests.samples import assert_same, attrs_of, keyed, ragged

LAYOUTS = [(1, ()), (1, (3,)), (2, ()), (3, (2, 2))]


@pytest.mark.parametrize("dtype", ["float32", "float16", "int16", "uint64", "bool"])
@pytest.mark.parametrize(("axes", "frame"), LAYOUTS)
def test_arrow_and_awkward_see_the_same_lists(axes, frame, dtype):
    rows = ragged(0, axes, frame, dtype)
    table = dr.to_arrow(rows, "x")
    table.validate(full=True)
    assert table.to_pydict() == {"x": rows.tolist(), **attrs_of(rows)}
    assert_same(dr.from_arrow(table, "x"), rows)
    assert_same(dr.from_arrow(pa.concat_tables([table[:2], table[2:]])[1:-1], "x"), rows[1:-1])
    assert dr.to_awkward(rows).tolist() == rows.tolist()
    assert_same(dr.from_awkward(dr.to_awkward(rows, "x")[::-2], "x"), rows[::-2])


def test_values_are_shared_where_they_can_be():
    rows = keyed(0, 9, (2,))
    assert np.shares_memory(dr.from_arrow(dr.to_arrow(rows), "values").values, rows.values)
    assert str(dr.to_awkward(rows).type) == "9 * var * 2 * float32"
    assert dr.from_awkward(ak.Array([[1.5], []])).tolist() == [[1.5], []]


@pytest.mark.parametrize(
    ("lists", "kind", "shape"),
    [
        ([[1], [2, 3]], pa.list_(pa.int8()), (2, None)),
        ([[1], [2, 3]], pa.list_view(pa.int8()), (2, None)),
        ([[1, 2], [3, 4]], pa.list_(pa.int8(), 2), (2, 2)),
        ([[[1], []], [[2], [3]]], pa.list_(pa.list_(pa.int8()), 2), (2, None, None)),
        ([[], []], None, (2, None)),
        ([1, 2], None, (2,)),
    ],
)
def test_each_kind_of_list(lists, kind, shape):
    rows = dr.from_arrow(pa.array(lists, kind))
    assert (rows.tolist(), rows.shape) == (lists, shape)


def test_a_null_is_the_blank_of_its_type():
    frames = pa.array([[[1, None], None], None], pa.list_(pa.list_(pa.float32(), 2)))
    attrs = {
        "text": pa.array(["a", None]).dictionary_encode(),
        "score": [None, 0.5],
        "day": [datetime.date(2020, 1, 2), None],
        "others": [[1], [2]],
    }
    rows = dr.from_arrow(pa.table({"x": frames, **attrs}), "x")
    assert str(rows.tolist()) == "[[[1.0, nan], [nan, nan]], []]"
    assert (
        str(list(attrs_of(rows).values()))
        == "[['a', ''], [nan, 0.5], [datetime.date(2020, 1, 2), None]]"
    )


@pytest.mark.parametrize(
    ("columns", "options", "error", "message"),
    [
        ({"x": [[1, None]]}, {}, ValueError, "no null among the integers or booleans of 'x'"),
        # pyarrow 25 itself refuses to read this one back.
        ({"x": pa.array([None], pa.list_(pa.int8(), 2))}, {}, ValueError, "(no null|size=2)"),
        ({"x": [[1], [2]], "n": [None, 2**53 + 1]}, {}, ValueError, "'n' has to become.*row_attrs"),
        ({"x": [["a"]]}, {}, TypeError, "numbers or lists of them in 'x', got string"),
        ({"x": [[{"a": 1}]]}, {}, TypeError, "got struct"),
        ({"y": [[1]]}, {}, KeyError, r"columns \[.?'y.?'\], got .?'x"),
        ({"x": [[1]], "y": [[1]]}, {"row_attrs": ["y"]}, TypeError, "'y' is list"),
    ],
)
def test_what_cannot_be_converted_is_named(columns, options, error, message):
    with pytest.raises(error, match=message):
        dr.from_arrow(table := pa.table(columns), "x", **options)
    pq.write_table(table, "bad.parquet")
    with pytest.raises(error, match=rf"bad\.parquet.*{message}"):
        dr.read_parquet("bad.parquet", "x", **options).compute()


@pytest.mark.parametrize(("axes", "frame"), LAYOUTS)
def test_parquet_both_ways(axes, frame):
    rows = ragged(0, axes, frame)
    dr.write_parquet(dr.from_ragged(rows, divisions=[0, 0, 4, 9]), "x.parquet", compression="zstd")
    assert pq.read_table("x.parquet").to_pydict() == {"values": rows.tolist(), **attrs_of(rows)}
    x = dr.read_parquet("x.parquet", "values", partition_size=1)
    assert x.divisions == tuple(range(10))
    assert_same(x.to_zarr("x.zarr").compute(), rows)
    assert list(dr.read_parquet("x.parquet", "values", row_attrs=["key"]).row_attrs) == ["key"]


def test_dense_rows_and_no_rows_keep_their_attributes():
    x = dr.from_ragged(rows := keyed(0, 9, (2,)), npartitions=2)
    dr.write_parquet(x.sum(axis=1), "sums.parquet")
    sums = dr.read_parquet("sums.parquet", "values")
    assert (sums.compute().tolist(), attrs_of(sums)) == (rows.sum(axis=1).tolist(), attrs_of(rows))
    dr.write_parquet(x[:0], "none.parquet")
    assert_same(dr.read_parquet("none.parquet", "values").compute(), rows[:0])


def test_large_rows_in_memory_go_in_row_groups_that_are_joined_again():
    rows = keyed(0, 300, (4,))
    with dask.config.set({"distrag.partition-size": 2000}):
        dr.write_parquet(rows, "x.parquet")
    counts = [
        dr.read_parquet("x.parquet", "values", partition_size=n).npartitions
        for n in (1, 9000, 10**6)
    ]
    assert counts[0] > 10 > counts[1] > counts[2] == 1


def test_folders_globs_lists_and_urls(bucket):
    parts, (url, options) = [keyed(seed, 5) for seed in range(3)], bucket
    Path("set [1]").mkdir()
    for number, part in enumerate(parts):
        dr.write_parquet(part, f"set [1]/{number}.parquet")
        dr.write_parquet(part, f"{url}/{number}.parquet", storage_options=options)
    Path("set [1]/_SUCCESS").touch()
    for path in ("set [1]", "*/*.parquet", [Path(f"set [1]/{n}.parquet") for n in range(3)]):
        assert_same(dr.read_parquet(path, "values").compute(), dr.concatenate(parts))
    remote = dr.read_parquet(f"{url}/*.parquet", "values", storage_options=options)
    assert_same(remote.compute(), dr.concatenate(parts))
    assert_same(remote.compute(scheduler="processes", num_workers=1), dr.concatenate(parts))


def test_files_that_are_missing_unlike_changed_or_damaged_are_named():
    for name, dtype in (("a", "float32"), ("b", "float64")):
        dr.write_parquet(keyed(0, 50, dtype=dtype), f"{name}.parquet")
    with pytest.raises(FileNotFoundError, match=r"c\.parquet"):
        dr.read_parquet(["a.parquet", "c.parquet"], "values")
    with pytest.raises(ValueError, match=r"b\.parquet: Expected the dtype of .*a\.parquet"):
        dr.read_parquet("*.parquet", "values")
    x, content = dr.read_parquet("a.parquet", "values"), bytearray(Path("a.parquet").read_bytes())
    Path("a.parquet").write_bytes(content[:-9])
    with pytest.raises(OSError, match=r"a\.parquet has changed"):
        x.compute()
    with pytest.raises(ValueError, match=r"a\.parquet: Parquet magic bytes"):
        dr.read_parquet("a.parquet", "values")
    content[200] ^= 1
    Path("a.parquet").write_bytes(content)
    with pytest.raises(OSError, match=r"a\.parquet: .*CRC"):
        dr.read_parquet("a.parquet", "values").compute()


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else():
    def fail_late(part):
        if part.row_attrs["number"][0] > 1:
            raise RuntimeError("late")
        return part

    dr.write_parquet(rows := keyed(0, 9), "x.parquet")
    with pytest.raises(RuntimeError, match="late"):
        dr.write_parquet(dr.from_ragged(rows, npartitions=3).map_partitions(fail_late), "x.parquet")
    assert [path.name for path in Path().iterdir()] == ["x.parquet"]
    dr.write_parquet(dr.read_parquet("x.parquet", "values")[::-1], "x.parquet")
    assert_same(dr.read_parquet("x.parquet", "values").compute(), rows[::-1])


def test_one_large_row_group_is_streamed_in_pieces(device):
    pq.write_table(dr.to_arrow(rows := keyed(0, 300, (4,))), "x.parquet")
    x = dr.read_parquet("x.parquet", "values", partition_size=rows.values.nbytes // 5)
    assert 5 <= x.npartitions <= 7
    assert_same(x.to_zarr("x.zarr").compute(), rows)
    assert_same(dr.concatenate(list(x[::-1].iter_partitions())), rows[::-1])


def test_a_folder_is_read_as_pyarrow_reads_it():
    table = pa.table({"x": [[1], [2, 3], []], "who": ["a b", "c/d", None], "raw": [b""] * 3})
    pq.write_to_dataset(table, "set", partition_cols=["who"], basename_template="{i}")
    pq.write_to_dataset(table, "set/_temporary")
    with pytest.warns(UserWarning, match=r"\['raw'\] are left out"):
        rows = dr.read_parquet("set", "x").compute()
    assert dict(zip(rows.row_attrs["who"], rows.tolist(), strict=True)) == {
        "a b": [1],
        "c/d": [2, 3],
        "": [],
    }


def test_the_default_column_is_the_same_both_ways():
    rows = keyed(0, 5)
    assert_same(dr.from_arrow(dr.to_arrow(rows)), rows)
    assert_same(dr.from_awkward(dr.to_awkward(rows, "values")), rows)


def test_columns_to_keep_are_no_mapping():
    dr.write_parquet(rows := keyed(0, 2), "a.parquet")
    for read, source in [
        (dr.from_arrow, dr.to_arrow(rows)),
        (dr.from_awkward, dr.to_awkward(rows, "values")),
        (dr.read_parquet, "a.parquet"),
    ]:
        with pytest.raises(TypeError, match="with_row_attrs"):
            read(source, "values", row_attrs={"key": ["a", "b"]})


@pytest.mark.parametrize("npartitions", [1, 5])
def test_parquet_in_a_number_of_partitions(npartitions):
    dr.write_parquet(dr.from_ragged(rows := keyed(0, 20), npartitions=2), "a.parquet")
    x = dr.read_parquet(["a.parquet"] * 2, "values", npartitions=npartitions)
    assert x.npartitions == npartitions
    assert_same(x.compute(), dr.concatenate([rows, rows]))
    with pytest.raises(ValueError, match="only one of"):
        dr.read_parquet("a.parquet", "values", npartitions=npartitions, partition_size=99)


def test_a_list_is_not_written():
    with pytest.raises(TypeError, match=r"got list.*from_nested"):
        dr.write_parquet([1, 2], "a.parquet")
