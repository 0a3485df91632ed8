"""Making a Ragged and a RaggedShape, and converting them."""

import pickle

import numpy as np
import pytest

import distrag as dr
from distrag.device import device_of, to_device, to_host
from tests.samples import (
    assert_same,
    attrs_of,
    keyed,
    nested,
)


def test_structure_of_three_axes(device):
    r = dr.Ragged.from_nested([[[1, 2], []], [], [[3]]]).to(device)
    assert (len(r), r.shape, r.ndim, r.device) == (3, (3, None, None), 3, device)
    assert [r.tot_size(axis) for axis in range(3)] == [3, 3, 3]
    assert r.row_splits(1).tolist() == r.row_splits(2).tolist() == [0, 2, 2, 3]
    assert r.row_ids(1).tolist() == r.row_ids(2).tolist() == [0, 0, 2]
    assert r.lengths().tolist() == [2, 0, 1]
    assert device_of(r.row_ids(1)) == device


def test_dense_axes_and_splits_follow_the_values(device):
    values = to_device(np.arange(12).reshape(6, 2), device)
    r = dr.Ragged(values, np.array([0, 1, 6], np.uint8))
    assert r.values is values
    assert r.shape == (2, None, 2)
    assert (device_of(r.row_splits()), r.row_splits().dtype) == (device, np.int64)
    assert r[0].tolist() == [[0, 1]]
    assert [len(row) for row in r] == [1, 5]


@pytest.mark.parametrize("ragged_axes", [1, 2, 4])
def test_indexing_agrees_with_lists(device, ragged_axes):
    lists = nested(ragged_axes, ragged_axes, rows=9)
    keys = list("abcdefghi")
    r = dr.Ragged.from_nested(lists, row_attrs={"key": keys}).to(device)
    for row in range(-9, 9):
        assert r[row].tolist() == lists[row]
    ends = [None, -20, -3, 0, 4, 20]
    for index in (slice(a, b, step) for a in ends for b in ends for step in (1, 2, -1, -3)):
        assert r[index].tolist() == lists[index]
        assert attrs_of(r[index]) == {"key": keys[index]}


def test_empty_lists_take_their_type_from_the_other_rows():
    r = dr.Ragged.from_rows([[], np.ones((2, 3), np.float32), []])
    assert (r.shape, r.dtype, r.lengths().tolist()) == ((3, None, 3), np.float32, [0, 2, 0])
    assert dr.Ragged.from_rows([]).shape == dr.Ragged.from_nested([]).shape == (0, None)


def test_astype_and_pickle_keep_everything_else(device):
    r = keyed(0, 7, frame=(2,)).to(device)
    assert_same(pickle.loads(pickle.dumps(r)), r)
    converted = r.astype("int16")
    assert converted.values.tolist() == to_host(r.values).astype("int16").tolist()
    assert (converted.device, attrs_of(converted)) == (device, attrs_of(r))


def test_big_endian_values_and_object_attributes_are_converted():
    r = dr.Ragged(np.array([1, 2], ">f4"), [0, 2], row_attrs={"key": np.array(["a"], object)})
    assert (r.dtype, r.tolist(), r.row_attrs["key"].dtype) == (np.float32, [[1, 2]], "U1")


def test_row_ids_and_lengths_make_shapes(device):
    shape = dr.RaggedShape.from_row_ids(to_device(np.array([0, 0, 2]), device), rows=5)
    assert (shape.row_splits().tolist(), shape.device) == ([0, 2, 2, 3, 3, 3], device)
    assert shape == dr.RaggedShape.from_lengths([2, 0, 1, 0, 0])
    assert shape != dr.RaggedShape.from_lengths([2, 1, 0, 0, 0])
    assert (shape.row_ids().tolist(), shape.max_size()) == ([0, 0, 2], 2)
    assert dr.RaggedShape.from_row_ids([]).sizes == (0, 0)
    nested = shape.compose(dr.RaggedShape.from_lengths([4, 0, 1]))
    assert [nested.remove_axis(axis).lengths().tolist() for axis in range(3)] == [
        [4, 0, 1],
        [4, 0, 1, 0, 0],
        [2, 0, 1, 0, 0],
    ]


def test_equals_compares_lists_and_values(device):
    r = dr.Ragged.from_nested([[1.0, np.nan], []]).to(device)
    assert r.equals(r.to("cpu"))
    assert not any(map(r.equals, [r + 1, r[::-1], r[..., None], r.tolist()]))


@pytest.mark.parametrize(
    ("splits", "error", "message"),
    [
        ([0, 3, 2, 4], ValueError, "falls from 3 to 2 at position 2"),
        ([0, 3], ValueError, "end at the number of values, 4, got 3"),
        ([1, 3], ValueError, "start at 0, got 1. If these are lengths"),
        ([], ValueError, "one entry more than there are rows"),
        ([0.0, 4.0], TypeError, "Expected integers"),
        ([[0, 1], [0, 2, 4]], ValueError, "needs 2 entries, but it has 3"),
    ],
)
def test_bad_splits(device, splits, error, message):
    with pytest.raises(error, match=message):
        dr.Ragged(to_device(np.arange(4), device), splits)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: dr.Ragged(["a"], [0, 1]), TypeError, "Text belongs in row_attrs"),
        (lambda: dr.Ragged(np.ma.array([1], mask=[1]), [0, 1]), TypeError, "masked"),
        (lambda: dr.Ragged([1], [0, 1], row_attrs={"k": [1, 2]}), ValueError, "one value per row"),
        (lambda: dr.Ragged([1], [0, 1], row_attrs={"k": [None]}), TypeError, "all strings"),
        (lambda: dr.Ragged.from_nested([[1, [2]]]), ValueError, "same depth"),
        (lambda: dr.Ragged.from_rows([np.ones((3, 5)), np.ones((3, 6))]), ValueError, "Transpose"),
        (lambda: dr.RaggedShape.from_row_ids([0, 2, 1]), ValueError, "entry 2 is 1, below 2"),
        (lambda: dr.RaggedShape.from_row_ids([-1]), ValueError, "rise from 0"),
        (lambda: dr.RaggedShape.from_row_ids([3], rows=2), ValueError, "at least 4, got 2"),
        (lambda: dr.RaggedShape.from_lengths([1, -1]), ValueError, "row 1 has -1"),
        (lambda: keyed(0, 3)[3], IndexError, "out of range for 3 rows"),
        (lambda: keyed(0, 3)["a"], TypeError, "integer or a slice"),
        (lambda: keyed(0, 3, (2,)).row_splits(2), ValueError, "Expected axis 1, got 2"),
        (lambda: keyed(0, 3).row_splits(2), ValueError, "axis 2 is out of bounds"),
        (lambda: keyed(0, 3).to("gpu"), ValueError, "'cuda' or 'cpu', got 'gpu'"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_rows_go_straight_into_the_dtype(device):
    rows = [np.array([2**60 + 1], "uint64"), np.array([-1], "int64"), np.array([2.5])]
    r = dr.Ragged.from_rows([to_device(row, device) for row in rows], dtype="int64")
    assert r.tolist() == [[2**60 + 1], [-1], [2]]


def test_axes_count_from_the_end_and_are_no_booleans():
    x = dr.from_ragged(r := dr.Ragged.from_nested([[[1, 2], []], [[3, 4, 5]]]), npartitions=2)
    for method in (r.row_splits, r.row_ids, r.tot_size, x.tot_size, x.meta_row_splits):
        assert np.array_equal(method(-1), method(2))
        with pytest.raises(TypeError, match="axis to be an integer"):
            method(True)


@pytest.mark.parametrize("odd", [np.nan, None, 1, b"b"])
def test_text_with_anything_else_in_it_is_refused(odd):
    with pytest.raises(TypeError, match="all strings"):
        dr.Ragged.from_nested([[1], [2]], row_attrs={"key": ["a", odd]})
