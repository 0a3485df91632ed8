"""What a NumPy user tries first gives a result, or an error with a way out that works."""

import numpy as np
import pytest

import distrag as dr
from tests.checks import at_depth, check, computed
from tests.samples import attrs_of, ragged


@pytest.mark.parametrize(("depth", "frame"), [(1, (2,)), (2, ())])
def test_a_slice_may_have_bounds_for_each_row(form, depth, frame):
    r = ragged(0, depth, frame)
    x, rows, bounds = form(r), r.tolist(), np.arange(len(r)) - 4
    check(x[:, : x.lengths() // 2], [row[: len(row) // 2] for row in rows], attrs_of(r))
    for index, own in (
        (np.s_[:, bounds:], lambda n: np.s_[n:]),
        (np.s_[:, 1 : bounds.tolist() : 2], lambda n: np.s_[1:n:2]),
        (np.s_[:, bounds : bounds - 3 : -1], lambda n: np.s_[n : n - 3 : -1]),
    ):
        expected = [row[own(n)] for row, n in zip(rows, bounds, strict=True)]
        assert computed(x[index]).tolist() == expected
    both = [[item[:1] for item in row[n:]] for row, n in zip(rows, bounds, strict=True)]
    assert computed(x[:, bounds:, :1]).tolist() == both


def test_bounds_for_each_row_are_refused_where_they_have_no_clear_meaning(form):
    x = form(ragged(0, 1, (2,)))
    for index in (np.s_[: x.lengths()], np.s_[::-1, : x.lengths()], np.s_[..., : x.lengths()]):
        with pytest.raises(IndexError, match=r"as in x\[:, starts:stops\]"):
            x[index]
    with pytest.raises(TypeError, match="Divide with //"):
        x[:, : x.lengths() / 2]
    with pytest.raises(ValueError, match="equally many rows"):
        x[:, : np.arange(2)]


@pytest.mark.parametrize(("depth", "frame"), [(1, ()), (1, (3,)), (2, (2,))])
def test_numpys_functions_act_on_each_list(form, depth, frame):
    r = ragged(1, depth, frame, "float64")
    r = dr.where(r == 1, np.nan, r)
    x = form(r)
    for function in (
        lambda a, axis: np.sort(a),
        lambda a, axis: np.argsort(a, axis=axis, kind="stable"),
        lambda a, axis: np.cumsum(a, axis),
        lambda a, axis: np.round(np.nan_to_num(a, nan=7.26), 1),
        lambda a, axis: np.take_along_axis(a, np.argsort(-a, axis=axis), axis),
        lambda a, axis: np.take_along_axis(a, np.argsort(-a), -1),
    ):
        result = function(x, depth)
        assert type(result) is type(x)
        expected = at_depth(
            depth, lambda own, f=function: f(np.reshape(own, (-1, *frame)), 0).tolist(), r.tolist()
        )
        np.testing.assert_equal(computed(result).tolist(), expected)


def test_one_position_for_each_row_picks_a_frame(form):
    r = ragged(2, 1, (3,)).drop_empty()
    x, rows = form(r), list(r)
    best = np.take_along_axis(x, x.argmax(axis=1, keepdims=True), axis=1)
    check(best, [row.max(axis=0, keepdims=True).tolist() for row in rows], attrs_of(r))
    ends = np.take_along_axis(x, np.tile([[0], [-1]], (len(r), 1, 1)), axis=1)
    check(ends, [row[[0, -1]].tolist() for row in rows])
    with pytest.raises(IndexError, match="keepdims=True"):
        np.take_along_axis(x, x.argmax(axis=1), axis=1)
    with pytest.raises(IndexError, match=r"np.take_along_axis\(x, positions"):
        x[:, x.lengths() - 1]
    with pytest.raises(IndexError, match="out of range for axis 2"):
        computed(np.take_along_axis(x, x.argsort(axis=2) + 1, axis=2))


def test_a_mask_with_channels_names_the_reduction_that_works(form):
    x = form(dr.Ragged.from_rows([[[1, 2], [np.nan, 3]], [[4, 5]]]))
    with pytest.raises(IndexError, match=r"x\[mask.all\(axis=-1\)\]"):
        x[(mask := ~np.isnan(x))]
    check(x[mask.all(axis=-1)], [[[1, 2]], [[4, 5]]])


@pytest.mark.parametrize(
    ("call", "way_out"),
    [
        (lambda x: np.array_equal(x, x), "equals"),
        (lambda x: np.concatenate([x, x]), "distrag's concatenate"),
        (lambda x: np.percentile(x, 5), "x.quantile"),
        (np.prod, "to_padded"),
        (np.ptp, "to_padded"),
        (np.asarray, "to_padded"),
        (np.cumsum, "axis=1"),
        (lambda x: np.where(x > 0), r"x\[mask\]"),
        (lambda x: np.nan_to_num(x, copy=False), "copy=True"),
    ],
)
def test_other_functions_name_a_way_out_and_compute_nothing(call, way_out):
    r = ragged(0)
    for x in (r, dr.from_map(lambda item: 1 / 0, range(3), meta=r, npartitions=1)):
        with pytest.raises((TypeError, ValueError), match=way_out):
            call(x)


def test_numpys_functions_on_a_sparse_matrix(device):
    m = dr.CSR.from_dense([[np.nan, 0], [0, 1.26]])
    for own in (m.to(device), dr.from_csr(m)):
        assert computed(np.round(np.nan_to_num(own), 1).toarray()).tolist() == [[0, 0], [0, 1.3]]
        with pytest.raises(IndexError, match="only along a ragged axis"):
            own[:, : own.getnnz(axis=1)]
        with pytest.raises(TypeError, match=r"array_equal does not take a sparse.*toarray"):
            np.array_equal(own, own)


def test_the_results_of_a_collection_convert_as_those_in_memory_do(form):
    x = form(dr.Ragged.from_nested([[1, 2], [9], [6]], row_attrs={"speaker": ["b", "a", "b"]}))
    groups = x.groupby("speaker")
    assert groups.keys.tolist() == list(groups.keys) == ["a", "b"]
    assert dict(zip(groups.keys, map(float, groups.mean()), strict=True)) == {"a": 9, "b": 3}
    assert x.sum().item() == 18
