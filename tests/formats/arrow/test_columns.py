"""Frames, struct fields, nulls and times, from Arrow in memory and from Parquet alike."""

import datetime
import decimal
import uuid
from pathlib import Path

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distrag as dr
from tests.samples import attrs_of, nested, series

pytestmark = pytest.mark.filterwarnings("ignore:The columns .* are left out")


@pytest.fixture(params=["memory", "file", "file in pieces"])
def read(request):
    """Convert a table, or write it in small row groups and read that."""

    def read(table, column, **options):
        table = pa.table(table)
        if request.param == "memory":
            return dr.from_arrow(table, column, **options)
        pq.write_table(table, "x.parquet", row_group_size=3)
        size = None if request.param == "file" else 1
        return dr.read_parquet("x.parquet", column, partition_size=size, **options).compute()

    return read


def tensors(array, permutation=None):
    kind = pa.fixed_shape_tensor(
        pa.from_numpy_dtype(array.dtype), array.shape[1:], permutation=permutation
    )
    storage = pa.FixedSizeListArray.from_arrays(array.ravel(), array[0].size)
    return pa.ExtensionArray.from_storage(kind, storage)


def distance(a, b):
    costs = np.full((len(a) + 1, len(b) + 1), np.inf)
    costs[0, 0] = 0
    for i, j in np.ndindex(len(a), len(b)):
        before = min(costs[i, j], costs[i, j + 1], costs[i + 1, j])
        costs[i + 1, j + 1] = before + np.sum((a[i] - b[j]) ** 2)
    return costs[-1, -1]


@pytest.mark.parametrize("layout", ["lists", "large lists", "tensor", "field", "field in lists"])
def test_frames_in_any_layout_reach_dtw(layout, read, device):
    rows = series(0, [2] * 4 if layout == "tensor" else [3, 1, 5, 2], (3,), "float64")
    lists = [row.tolist() for row in rows]
    column, array = {
        "lists": lambda: ("x", lists),
        "large lists": lambda: ("x", pa.array(lists, pa.large_list(pa.large_list(pa.float64())))),
        "tensor": lambda: ("x", tensors(np.stack(rows))),
        "field": lambda: ("x.array", [{"rate": 8000, "array": row} for row in lists]),
        "field in lists": lambda: ("x.at", [[{"t": 0, "at": f} for f in row] for row in lists]),
    }[layout]()
    x = read({"x": array}, column, frame_shape=(3,))
    assert (x.shape, x.tolist()) == ((4, None, 3), lists)
    found = dr.dtw.cdist(x.to(device), x.to(device))
    np.testing.assert_allclose(found.tolist(), [[distance(a, b) for b in rows] for a in rows])


@pytest.mark.parametrize(
    ("frame_shape", "shape"),
    [((), (2, None, None)), (2, (2, None, 2)), ([1, 2], (2, 1, 2))],
)
def test_frame_shape_gives_the_dense_axes(frame_shape, shape, read):
    rows = read({"x": (lists := [[[1, 2]], [[3, 4]]])}, "x", frame_shape=frame_shape)
    assert (rows.shape, rows.tolist()) == (shape, lists)
    assert dr.from_awkward(ak.Array(lists), frame_shape=frame_shape).shape == shape


@pytest.mark.parametrize("odd", [[], [1.0], [1.0, 2.0, 3.0]])
def test_a_frame_of_another_size_names_its_row(odd, read):
    frame = [0.0, 0.0]
    lists = [[frame] * 3, None, [], [None, frame], [frame], [frame, odd], [frame]]
    with pytest.raises(ValueError, match=f"row 5 has a list of {len(odd)} instead of 2"):
        read({"x": lists}, "x", frame_shape=(2,))
    assert str(read({"x": lists[1:4]}, "x", frame_shape=2).tolist()) == (
        "[[], [], [[nan, nan], [0.0, 0.0]]]"
    )


def test_rows_without_frames_have_the_frame_shape(read):
    rows = read({"x": [[], []]}, "x", frame_shape=(3, 2))
    assert (rows.shape, rows.tolist()) == ((2, None, 3, 2), [[], []])


def test_a_frame_shape_that_cannot_fit_is_refused(read):
    with pytest.raises(ValueError, match="no more axes than 'x' has levels of lists, 1"):
        read({"x": [[1.0]]}, "x", frame_shape=(1, 1))
    with pytest.raises(TypeError, match="frame_shape to be an integer"):
        read({"x": [[1.0]]}, "x", frame_shape=(None,))
    with pytest.raises(ValueError, match="row 0 has a list of 3 instead of 2"):
        read({"x": tensors(np.zeros((1, 2, 3)))}, "x", frame_shape=(2,))


@pytest.mark.parametrize("order", [[0, 1, 2], [1, 2, 0], [0, 2, 1]])
def test_a_tensor_has_its_logical_axes(order, read):
    stored = np.arange(5 * 24, dtype=np.float32).reshape(5, 2, 3, 4)
    array = tensors(stored, order)
    found = read({"x": pa.chunked_array([array[1:2], array[2:]])}, "x")
    np.testing.assert_array_equal(found, stored[1:].transpose(0, *np.add(order, 1)), strict=True)


def test_a_structs_other_fields_are_attributes(read):
    audio = [{"array": [0.5], "rate": 8000, "bytes": b""}, None, {"array": [1.0, 2.0], "rate": 1}]
    table = {"audio": audio, "meta": [{"who": "a"}] * 3, "n": [1, 2, 3]}
    rows = read(table, "audio.array")
    assert rows.tolist() == [[0.5], [], [1.0, 2.0]]
    assert str(attrs_of(rows)) == "{'audio.rate': [8000.0, nan, 1.0], 'n': [1, 2, 3]}"
    assert dr.from_ragged(rows).to_zarr("x.zarr").row_attrs["audio.rate"][0] == 8000
    assert attrs_of(read(table, "audio.array", row_attrs="meta.who")) == {"meta.who": ["a"] * 3}
    with pytest.raises(TypeError, match=r"Name one of .*audio\.array"):
        read(table, "audio")
    assert read({**table, "audio.array": [[7]] * 3}, "audio.array").tolist() == [[7]] * 3


@pytest.mark.parametrize("row_attrs", [None, ["key"]])
def test_unused_columns_never_matter(row_attrs, read):
    unused = [
        tensors(np.zeros((1, 2, 2))),
        pa.array([decimal.Decimal("1.5")]),
        pa.array(
            [[("a", {"b": 1, "c": [2]})]], pa.map_(pa.string(), pa.infer_type([{"b": 1, "c": [2]}]))
        ),
        pa.array([datetime.time(1)]),
        pa.array([[{"a": b""}]]),
    ]
    if hasattr(pa, "json_"):
        unused += [pa.array([uuid.UUID(int=1).bytes], pa.uuid()), pa.array(["{}"], pa.json_())]
    names = [*map(str, range(len(unused))), "twice", "x", "twice", "key"]
    table = pa.table([*unused, [1], [[1.5, 2.5]], ["b"], ["a"]], names)
    rows = read(table, "x", row_attrs=row_attrs)
    assert (rows.tolist(), attrs_of(rows)) == ([[1.5, 2.5]], {"key": ["a"]})
    with pytest.raises(KeyError, match=r"one column named .?'twice.?', got 2"):
        read(table, "x", row_attrs=["twice"])
    with pytest.raises(TypeError, match="got map"):
        read(table, "2.value.c")


def test_an_unused_awkward_field_never_matters():
    records = ak.Array([{"x": [1], "z": 1j, "either": 1}, {"x": [], "z": 2j, "either": [1]}])
    rows = dr.from_awkward(records, "x")
    assert (rows.tolist(), attrs_of(rows)) == ([[1], []], {})


def test_awkwards_own_parquet_is_read():
    records = [{"x": [1.5], "n": 1, "s": {"y": [2], "k": "a"}}, {"x": [], "n": None, "s": None}]
    ak.to_parquet(ak.Array(records), "x.parquet")
    for column, lists in (("x", [[1.5], []]), ("s.y", [[2], []])):
        rows = dr.read_parquet("x.parquet", column).compute()
        assert (rows.tolist(), str(attrs_of(rows)["n"])) == (lists, "[1.0, nan]")


@pytest.mark.parametrize("kind", [pa.int8(), pa.uint64(), pa.bool_(), "categories"])
def test_integers_or_booleans_with_a_late_null_become_floats(kind, read):
    numbers = pa.array([1, 0, 1, 1, 0, 1, None])
    late = numbers.dictionary_encode() if kind == "categories" else numbers.cast(kind)
    attrs = read({"x": [[1]] * 7, "late": late, "whole": range(7)}, "x").row_attrs
    np.testing.assert_array_equal(attrs["late"], [1, 0, 1, 1, 0, 1, np.nan], strict=True)
    np.testing.assert_array_equal(attrs["whole"], range(7), strict=True)


def test_a_null_is_found_without_statistics():
    table = pa.table({"x": [[1]] * 3, "late": [1, 2, None], "whole": [1, 2, 3]})
    pq.write_table(table, "x.parquet", row_group_size=1, write_statistics=False)
    stored = dr.read_parquet("x.parquet", "x", partition_size=1).to_zarr("x.zarr")
    assert str(attrs_of(stored)) == "{'late': [1.0, 2.0, nan], 'whole': [1, 2, 3]}"


def without_nulls(lists, depth):
    return lists if depth == 0 else [without_nulls(own, depth - 1) for own in lists or []]


@pytest.mark.parametrize("axes", [1, 2])
def test_sliced_masked_and_chunked_arrays_keep_their_rows(axes):
    whole, mask = pa.array(nested(0, axes, 12)), np.arange(12) % 3 == 1
    # Its null lists still span values, and its first offset is not 0.
    hiding = pa.ListArray.from_arrays(
        whole.offsets.to_pylist()[1:], whole.values, mask=pa.array(mask[1:])
    )
    for array in (
        whole[5:],
        hiding,
        hiding[2:9],
        pa.chunked_array([hiding[4:], whole[:0], whole[3:7]]),
    ):
        assert dr.from_arrow(array).tolist() == without_nulls(array.to_pylist(), axes + 1)
    structs = pa.StructArray.from_arrays([whole], ["x"], mask=pa.array(mask))[1:]
    expected = without_nulls([own and own["x"] for own in structs.to_pylist()], axes + 1)
    assert dr.from_arrow(structs, "x").tolist() == expected
    assert dr.from_arrow(pa.table({"s": structs}), "s.x").tolist() == expected


def test_sliced_frames_with_nulls_keep_their_rows():
    values, mask = pa.array(np.arange(12.0))[2:], pa.array([False, False, True, False, False])
    frames = pa.FixedSizeListArray.from_arrays(values, 2, mask=mask)[1:]
    expected = [[4, 5], [np.nan] * 2, [8, 9], [10, 11]]
    np.testing.assert_array_equal(dr.from_arrow(frames), expected)
    kind = pa.fixed_shape_tensor(pa.float64(), [2])
    np.testing.assert_array_equal(
        dr.from_arrow(pa.ExtensionArray.from_storage(kind, frames)), expected
    )


@pytest.mark.parametrize("axes", [1, 2])
def test_a_masked_slice_of_an_awkward_array_keeps_its_rows(axes):
    lists, keep = ak.Array(nested(1, axes, 9)), np.arange(8) % 3 != 1
    expected = without_nulls(ak.mask(lists[1:], keep).tolist(), axes + 1)
    assert dr.from_awkward(ak.mask(lists[1:], keep)).tolist() == expected
    records = ak.zip({"x": lists, "n": np.arange(9)}, depth_limit=1)
    rows = dr.from_awkward(ak.mask(records[1:], keep), "x")
    assert rows.tolist() == expected
    np.testing.assert_array_equal(rows.row_attrs["n"], np.where(keep, np.arange(1, 9), np.nan))


def test_times_keep_their_instants(read):
    noon = datetime.datetime(2020, 6, 1, 12, tzinfo=datetime.timezone(datetime.timedelta(hours=9)))
    table = {
        "x": [[1], [2]],
        "zoned": pa.array([noon, None], pa.timestamp("us", "Asia/Tokyo")),
        "day": [datetime.date(9999, 12, 31), None],
        "span": [datetime.timedelta(days=1), None],
    }
    assert attrs_of(read(table, "x")) == {
        "zoned": [datetime.datetime(2020, 6, 1, 3), None],
        "day": table["day"],
        "span": table["span"],
    }


@pytest.mark.parametrize("time", ["9999-12-31T00:00:00.000001", "2020-01-01T00:00:00.000000001"])
def test_times_as_spark_and_hive_store_them_are_exact(time):
    times = np.array([time, "NaT"], "datetime64")
    table = pa.table({"x": [[1], [2]], "t": times})
    pq.write_table(table, "x.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert dr.read_parquet("x.parquet", "x").row_attrs["t"].astype(str).tolist() == [time, "NaT"]


@pytest.mark.parametrize(
    "dtype", ["M8[Y]", "M8[D]", "M8[h]", "M8[10s]", "M8[ns]", "m8[D]", "m8[15m]", "m8[ms]"]
)
def test_times_in_any_unit_are_written_exactly(dtype):
    times = np.array([3, "NaT"], dtype)
    dr.write_parquet(dr.Ragged.from_nested([[1], [2]]).with_row_attrs(t=times), "x.parquet")
    np.testing.assert_array_equal(dr.read_parquet("x.parquet").row_attrs["t"], times)


@pytest.mark.parametrize("dtype", ["m8[M]", "M8[ps]"])
def test_times_that_arrow_cannot_hold_are_refused(dtype):
    rows = dr.Ragged.from_nested([[1]]).with_row_attrs(t=np.array([1], dtype))
    with pytest.raises(TypeError, match=r"row_attrs\['t'\].*astype"):
        dr.write_parquet(rows, "x.parquet")
    assert not list(Path().iterdir())


@pytest.mark.parametrize("index", [range(100, 112, 2), [5, 3, 9, 1, 0, 2], list("abcdef")])
def test_pandas_indices_and_categories_come_as_their_values(index):
    pd = pytest.importorskip("pandas")
    columns = {
        "x": [[1.0]] * 6,
        "kind": pd.Categorical(["b", None, "a"] * 2, ["c", "b", "a"]),
        "batch": pd.Categorical([7, 3] * 3),
        "month": pd.period_range("2020", periods=6, freq="M"),  # stored as a count of months
    }
    pd.DataFrame(columns, pd.Index(index, name="id")).to_parquet("x.parquet", row_group_size=4)
    assert attrs_of(dr.read_parquet("x.parquet", "x", partition_size=1).compute()) == {
        "id": list(index),
        "kind": ["b", "", "a"] * 2,
        "batch": [7, 3] * 3,
    }
