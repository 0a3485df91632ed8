"""Reductions of sparse matrices, against NumPy on the dense matrix."""

import warnings

import numpy as np
import pytest
import scipy.sparse as sp

import distrag as dr
from distrag.device import to_host
from tests.matrices import (
    DTYPES,
    SHAPES,
    check_all_dense,
    check_dense,
    computed,
    dense,
    kinds,
    labelled,
    matrix,
)


def oracles(source):
    """Return each statistic as a function of rows and an axis, in NumPy's arithmetic."""
    dtype, stored = source.dtype, source.copy()
    stored.data = np.ones(source.nnz, np.int8)
    full, is_stored = source.toarray(), stored.toarray()
    wide, inexact = full.astype(np.float64), dtype if dtype.kind == "f" else np.float64
    lowest, highest = (-np.inf, np.inf) if dtype.kind == "f" else _limits(dtype)
    total = dtype if dtype.kind == "f" or dtype == np.uint64 else np.int64
    return {
        "sum": lambda rows, axis: wide[rows].sum(axis).astype(total),
        "mean": lambda rows, axis: wide[rows].mean(axis).astype(inexact),
        "var": lambda rows, axis: wide[rows].var(axis, ddof=1).astype(inexact),
        "std": lambda rows, axis: wide[rows].std(axis, ddof=1).astype(inexact),
        "max": lambda rows, axis: full[rows].max(axis, initial=lowest),
        "min": lambda rows, axis: full[rows].min(axis, initial=highest),
        "getnnz": lambda rows, axis: is_stored[rows].sum(axis),
        "count_nonzero": lambda rows, axis: (full[rows] != 0).sum(axis),
        "norm": lambda rows, axis: np.linalg.norm(wide[rows], axis=axis).astype(inexact),
        "any": lambda rows, axis: full[rows].any(axis),
        "all": lambda rows, axis: full[rows].all(axis),
    }


def _limits(dtype):
    return (False, True) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def expect(oracle, rows, axis):
    with warnings.catch_warnings(action="ignore"):
        return oracle(rows, axis)


def options(name):
    return {"ddof": 1} if name in ("var", "std") else {}


def check_all(m, source):
    checks = [
        (getattr(m, name)(axis, **options(name)), expect(oracle, ..., axis))
        for name, oracle in oracles(source).items()
        for axis in (None, 0, 1)
    ]
    check_all_dense(*checks)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_statistic_counts_the_zeros(sample, shape, dtype):
    check_all(*sample(shape, dtype))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "uint64"])
def test_other_types(device, dtype):
    check_all(labelled(s := matrix(dtype=dtype)).to(device), s)


def test_full_rows_and_columns_have_no_zeros_to_count(form):
    check_all(form(s := sp.csr_array([[-1.0, -2.0], [-3.0, 0.0], [-5.0, 6.0], [-1.0, 2.0]])), s)


def test_nan_and_infinity_stay_in_their_rows_and_columns(form):
    s = matrix()
    s.data[[1, 20, 40]] = np.nan, np.inf, -np.inf
    check_all(form(s), s)


def test_threads_share_the_rows():
    rows = 150_000  # with enough entries for several threads
    m = dr.CSR.from_scipy(s := sp.csr_array(dense((rows, 8))))
    check_all(m, s)
    check_dense(m.T @ dense((rows, 2)), s.T @ dense((rows, 2)))
    check_dense(m[:, [3, 1, 1] * 2] @ dense(6), s[:, [3, 1, 1] * 2] @ dense(6))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_offset_costs_a_variance_no_precision(form, dtype):
    full = dense((40, 30), dtype) + (1e6 if dtype == "float32" else 1e9)
    m = form(sp.csr_array(full))
    for axis in (None, 0, 1):
        expected = dense((40, 30), "float64").var(axis)
        np.testing.assert_allclose(to_host(m.var(axis)), expected, rtol=1e-6)


def test_sums_of_counts_do_not_wrap_or_stall(form):
    m = form(sp.csr_array(np.full((3, 3), 2**31 - 1, np.int32)))
    check_dense(m.sum(axis=0), [3 * (2**31 - 1)] * 3)
    m = form(sp.csr_array(np.full((3, 3), 2**62)))
    check_dense(m.mean(axis=0), [2.0**62] * 3)
    m = form(sp.csr_array(np.array([[2**24]] + [[1]] * 8, np.float32)))
    check_dense(m.sum(axis=0, dtype="float64"), [2.0**24 + 8])


@pytest.mark.parametrize("axis", [None, 0, 1, -1, (0, 1)])
@pytest.mark.parametrize("name", ["sum", "getnnz"])
def test_kept_axes_and_the_transpose(sample, axis, name):
    m, s = sample()
    if name == "getnnz":
        s.data = np.ones(s.nnz, np.int64)
    checks = [
        (getattr(ours, name)(axis, keepdims=keepdims), full.sum(axis, keepdims=keepdims))
        for ours, full in ((m, s.toarray()), (m.T, s.toarray().T))
        for keepdims in (False, True)
    ]
    check_all_dense(*checks)


@pytest.mark.parametrize("shape", ["plain", "uneven", "no rows", "no entries"])
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_groups_of_rows(sample, shape, dtype):
    m, s = sample(shape, dtype)
    groups, kind = m.groupby("kind"), kinds(s.shape[0])
    keys, sizes = np.unique(kind, return_counts=True)
    assert computed(groups.keys).tolist() == keys.tolist()
    checks = [(groups.size(), sizes)]
    for name, oracle in list(oracles(s).items())[:8]:
        expected = np.array(
            [expect(oracle, kind == key, 0) for key in keys], expect(oracle, ..., 0).dtype
        )
        result = getattr(groups, name)(**options(name))
        checks.append((result, expected.reshape(len(keys), s.shape[1])))
    check_all_dense(*checks)


def test_bad_axes_and_groups_are_refused(sample):
    m, _ = sample()
    with pytest.raises(np.exceptions.AxisError):
        m.sum(axis=2)
    with pytest.raises(ValueError, match="one or both axes"):
        m.sum(axis=())
    with pytest.raises(KeyError, match="row_attrs"):
        m.groupby("gene")
