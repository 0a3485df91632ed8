"""Data sets of several Parquet files, and replacing a file."""

import datetime
import itertools
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distrag as dr
from tests.samples import assert_same, attrs_of, keyed


def shards(*tables, folder="set"):
    Path(folder).mkdir(exist_ok=True)
    for number, table in enumerate(tables):
        pq.write_table(pa.table(table), f"{folder}/part.{number}.parquet")
    return folder


def stored(path, **options):
    """Pass through a store, which refuses partitions whose types differ."""
    return dr.read_parquet(path, "x", **options).to_zarr("x.zarr", mode="w").compute()


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("kind", [pa.null(), pa.float64(), pa.int32(), pa.string()])
def test_a_shard_of_nulls_gives_blanks_of_the_other_shards_type(kind, step):
    day = datetime.date(2020, 1, 2)
    full = {"text": ["a"], "count": [3], "score": pa.array([0.5], "float32"), "day": [day]}
    frames = pa.array([[[1, 2]]], pa.list_(pa.list_(pa.float32(), 2)))
    blank = {name: pa.nulls(1, kind) for name in full}
    tables = [
        {"x": frames, **full},
        {"x": pa.array([[]], pa.list_(kind)), **blank},
        {"x": pa.nulls(1, kind), **blank},
    ]
    rows = stored(shards(*tables[::step]))[::step]
    assert (rows.tolist(), rows.shape, rows.dtype) == ([[[1, 2]], [], []], (3, None, 2), "float32")
    assert rows.row_attrs["text"].tolist() == ["a", "", ""]
    assert rows.row_attrs["day"].tolist() == [day, None, None]
    np.testing.assert_array_equal(rows.row_attrs["count"], [3, np.nan, np.nan], strict=True)
    assert str(rows.row_attrs["score"]) == str(np.float32([0.5, np.nan, np.nan]))


def test_shards_that_differ_harmlessly_are_read_in_any_order():
    def at(second, unit, zone):
        return pa.array([second], pa.timestamp("s", zone)).cast(pa.timestamp(unit, zone))

    tables = [
        {
            "x": pa.array([[1]], pa.list_(pa.int32())),
            "key": ["a"],
            "n": pa.array([1], "int32"),
            "age": [1],
            "t": at(1, "ms", "UTC"),
        },
        {
            "t": at(2, "ns", "Asia/Tokyo"),
            "age": [np.nan],
            "n": [2**60 + 1],
            "key": pa.array(["b"], pa.large_string()),
            "x": pa.array([[2**60 + 1]], pa.large_list(pa.int64())),
        },
        {
            "x": pa.array([[3, 4]], pa.list_(pa.uint8(), 2)),
            "key": pa.array(["c"]).dictionary_encode(),
            "n": pa.array([3], "uint64"),
            "age": [3],
            "t": at(3, "us", "UTC"),
        },
    ]
    empty = {"key": pa.array([], "float64")}
    for order in itertools.permutations(range(3)):
        rows = stored(shards(empty, *(tables[at] for at in order)))[np.argsort(order)]
        assert (rows.tolist(), rows.dtype) == ([[1], [2**60 + 1], [3, 4]], "int64")
        assert str(attrs_of(rows)) == str(
            {
                "age": [1.0, np.nan, 3.0],
                "key": ["a", "b", "c"],
                "n": [1, 2**60 + 1, 3],
                "t": [10**9, 2 * 10**9, 3 * 10**9],
            }
        )


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"n": [2**53 + 1]}, {"n": [None]}),
        ({"n": [2**53 + 1]}, {"n": [0.5]}),
        ({"n": pa.array([2**63], "uint64")}, {"n": [-1]}),
        ({"n": [datetime.datetime(9999, 1, 1)]}, {"n": pa.array([1], pa.timestamp("ns"))}),
        ({"x": [[2**53 + 1]]}, {"x": [[0.5]]}),
    ],
)
def test_no_value_is_changed_to_fit_the_other_shards(first, second):
    with pytest.raises(ValueError, match=r"part\.0\.parquet: .*would change a value"):
        stored(shards({"x": [[1]], **first}, {"x": [[1]], **second}))


@pytest.mark.parametrize(
    "other", [{"t": ["a"]}, {"t": [[1]]}, {"t": pa.array([1], pa.timestamp("s", "UTC"))}, {}]
)
def test_a_column_on_which_shards_disagree_matters_only_if_it_is_named(other):
    path = shards({"x": [[1]], "t": pa.array([1], pa.timestamp("s"))}, {"x": [[2]], **other})
    with pytest.warns(UserWarning, match=r"\['t'\] are left out"):
        assert attrs_of(stored(path)) == {}
    assert stored(path, row_attrs=[]).tolist() == [[1], [2]]
    with pytest.raises((KeyError, TypeError, ValueError), match=r"part\.1\.parquet: .*'t"):
        dr.read_parquet(path, "x", row_attrs=["t"])


def test_shards_with_other_axes_are_named():
    def frames(size):
        return {"x": pa.array([[[1] * size]], pa.list_(pa.list_(pa.int8(), size)))}

    for other, what in ((frames(3), "dense axes"), ({"x": [[1]]}, "levels of lists")):
        with pytest.raises(
            ValueError, match=rf"part\.1\.parquet: Expected the {what} of .*part\.0"
        ):
            dr.read_parquet(shards(frames(2), other), "x")


def test_shards_come_in_the_order_of_their_numbers():
    tables = [{"x": [[number]]} for number in range(12)]
    shards(*tables)
    for number, table in enumerate(tables):
        Path("hive").mkdir(exist_ok=True)
        shards(table, folder=f"hive/day={number}")
    pq.write_metadata(pa.table(tables[0]).schema, "set/_metadata")
    for name in ("_SUCCESS", ".part.0.parquet.crc"):
        Path("set", name).touch()
    for path in ("set", "set/*", "set/part.*.parquet", "hive", "hive/*/*.parquet", "hive/day=*"):
        assert dr.read_parquet(path, "x").compute().values.tolist() == list(range(12))


def test_a_table_that_keeps_its_old_files_is_not_read_as_a_folder():
    Path(shards({"x": [[0]]}), "_delta_log").mkdir()
    Path("set/_delta_log/0.json").touch()
    with pytest.raises(ValueError, match=r"Delta Lake.*current files"):
        dr.read_parquet("set", "x")


@pytest.fixture(params=["local", "s3"])
def place(request):
    """Return a folder's URL, its options and its file system."""
    url, options = request.getfixturevalue("bucket") if request.param == "s3" else (Path.cwd(), {})
    return str(url), {"storage_options": options}, fsspec.url_to_fs(str(url), **options)[0]


def put(system, url, table):
    if not url.startswith("s3:"):
        Path(url).parent.mkdir(exist_ok=True)
    with system.open(url, "wb") as file:
        pq.write_table(pa.table(table), file)


@pytest.mark.parametrize("name", ["x[1]", "x*", "x?"])
def test_a_path_that_looks_like_a_pattern_is_literal(name, place):
    url, options, system = place
    for own, value in (("x1", 0), (name, 1)):
        put(system, f"{url}/{own}/a.parquet", {"values": [[value]]})
        put(system, f"{url}/{own}.parquet", {"values": [[value]]})
    for path in (name, f"{name}.parquet", f"{name}/a.parquet", f"{name}/*.parquet"):
        assert dr.read_parquet(f"{url}/{path}", **options).compute().tolist() == [[1]]
    dr.write_parquet(dr.Ragged.from_nested([[2]]), f"{url}/{name}.parquet", **options)
    for own, value in (("x1", 0), (name, 2)):
        assert dr.read_parquet(f"{url}/{own}.parquet", **options).compute().tolist() == [[value]]
    put(system, f"{url}/x1/b.parquet", {"values": [[0]]})
    with pytest.raises(FileNotFoundError, match=r"b\.parquet"):
        dr.read_parquet(f"{url}/{name}/b.parquet", **options)


def test_a_missing_file_with_brackets_is_not_taken_for_another():
    shards({"x": [[0]]}, {"x": [[1]]}, {"x": [[2]]})
    with pytest.raises(FileNotFoundError, match=r"There is no .*part\.\[1\]"):
        dr.read_parquet("set/part.[1].parquet", "x")
    assert dr.read_parquet("set/part.[12].parquet", "x").compute().tolist() == [[1], [2]]


@pytest.mark.filterwarnings("ignore:The columns .* are left out")
@pytest.mark.parametrize(
    ("others", "column", "lost"),
    [
        ({"tokens": [[1, 2]]}, "values", "column 'tokens'"),
        ({"raw": [b"abc"]}, "values", "column 'raw'"),
        ({"label": ["a"]}, "values", "column 'label'"),
        ({"s": [{"array": [1.0], "raw": b""}]}, "s.array", "column 's.raw'"),
        ({"t": pa.array([1], pa.timestamp("s", "Asia/Tokyo"))}, "values", "time zone of 't'"),
    ],
)
def test_a_file_that_holds_more_than_the_rows_is_not_replaced(others, column, lost, place):
    url, options, system = place
    put(system, path := f"{url}/x.parquet", {"values": [[1.0]], **others})
    before = system.cat_file(path)
    x = dr.read_parquet(path, column, row_attrs=[] if "label" in others else None, **options) * 2
    for rows in (x, x.compute()):
        with pytest.raises(FileExistsError, match=f"{lost}.*another path"):
            dr.write_parquet(rows, path, **options)
    assert system.cat_file(path) == before


def test_a_file_is_replaced_by_one_that_holds_as_much(place):
    (url, options, _), rows = place, keyed(0, 5)
    for _ in range(2):
        dr.write_parquet(rows, path := f"{url}/x.parquet", "steps", **options)
    x = dr.read_parquet(path, "steps", **options)
    dr.write_parquet((x * 2).with_row_attrs(n=x.lengths()), path, **options)
    expected = (rows * 2).with_row_attrs(n=rows.lengths())
    assert_same(dr.read_parquet(path, **options).compute(), expected)


def test_a_shard_is_not_replaced_by_the_rows_of_its_whole_folder(place):
    url, options, system = place
    paths = [f"{url}/set/{number}.parquet" for number in range(2)]
    for number, path in enumerate(paths):
        put(system, path, {"values": [[number]]})
    for source in (f"{url}/set", f"{url}/set/*.parquet"):
        with pytest.raises(FileExistsError, match="one of several files"):
            dr.write_parquet(dr.read_parquet(source, **options)[1:] * 2, paths[0], **options)
    for path in paths:
        dr.write_parquet(dr.read_parquet(path, **options) + 1, path, **options)
    assert dr.read_parquet(f"{url}/set", **options).compute().tolist() == [[1], [2]]


def test_a_name_that_tells_of_the_pages_compression_gives_a_plain_parquet_file(place):
    (url, options, system), rows = place, keyed(0, 5)
    dr.write_parquet(rows, path := f"{url}/x.parquet.gz", compression="gzip", **options)
    assert system.cat_file(path).startswith(b"PAR1")
    assert_same(dr.read_parquet(path, **options).compute(), rows)


def test_a_file_is_not_replaced_by_one_that_lacks_the_users_metadata():
    table = pa.table({"values": [[1.0], [2.0]]})
    with_unit = pa.schema([table.field(0).with_metadata({"unit": "mV"})])
    for key, old in (
        ("sample_rate", table.replace_schema_metadata({"sample_rate": "16000"})),
        ("unit", table.cast(with_unit)),
    ):
        pq.write_table(old, "a.parquet")
        with pytest.raises(FileExistsError, match=f"the metadata '{key}'"):
            dr.write_parquet(dr.read_parquet("a.parquet") * 2, "a.parquet")
    pytest.importorskip("pandas").DataFrame(table.to_pydict()).to_parquet("a.parquet")
    dr.write_parquet(dr.read_parquet("a.parquet") * 2, "a.parquet")
    assert pq.read_table("a.parquet").to_pydict() == {"values": [[2], [4]]}
