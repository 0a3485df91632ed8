"""Reading and writing Parquet files."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distrag as dr
from tests.samples import assert_same, attrs_of, keyed, ragged


@pytest.mark.parametrize(("axes", "frame"), [(1, ()), (1, (3,)), (2, ()), (3, (2, 2))])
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
    with ThreadPoolExecutor(1) as pool:  # this scheduler pickles every task, whatever the pool
        assert_same(remote.compute(scheduler="processes", pool=pool), dr.concatenate(parts))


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
    x = dr.read_parquet("x.parquet", "values", partition_size=rows.nbytes // 5)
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
