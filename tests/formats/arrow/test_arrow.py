"""Converting rows in memory to and from Arrow and Awkward."""

import datetime

import awkward as ak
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
