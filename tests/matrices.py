"""Seeded SciPy matrices, and assertions that compare distrag's results with SciPy's."""

import functools

import dask
import numpy as np
import scipy.sparse as sp

import distrag as dr
from distrag.device import to_host
from tests.checks import computed
from tests.samples import uneven_lengths

DTYPES = ["float32", "float64", "int32"]
SHAPES = ["plain", "uneven", "no rows", "no columns", "no entries", "one dense row"]


def matrix(shape="plain", dtype="float32", seed=0):
    """Return a canonical matrix. Its values are quarters or counts, and some are stored zeros."""
    return _matrix(shape, dtype, seed).copy()


@functools.cache
def _matrix(shape, dtype, seed):
    rng = np.random.default_rng(seed)
    lengths, columns = {
        "plain": (rng.integers(-2, 8, 23).clip(0), 11),
        "uneven": (uneven_lengths(rng), 1600),
        "no rows": ([], 5),
        "no columns": ([0] * 4, 0),
        "no entries": ([0] * 6, 5),
        "one dense row": ([0] * 40 + [5000] + [0] * 9, 5000),
    }[shape]
    indices = np.concatenate([[], *(np.sort(rng.choice(columns, n, False)) for n in lengths)])
    values = rng.integers(-20, 20, len(indices)) / (4 if np.dtype(dtype).kind == "f" else 1)
    values = abs(values) if np.dtype(dtype).kind == "u" else values
    arrays = values.astype(dtype), indices.astype(np.int32), np.cumsum([0, *lengths], dtype="i4")
    return sp.csr_array(arrays, shape=(len(lengths), columns))


def dense(shape, dtype="float32", seed=1):
    """Return an array of small whole numbers."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)


def labelled(source):
    """Return a SciPy matrix as a CSR, with attributes that tell each row's and column's number."""
    rows, columns = source.shape
    return dr.CSR.from_scipy(
        source,
        row_attrs={"key": np.array([f"cell {i}" for i in range(rows)], str), "kind": kinds(rows)},
        col_attrs={"gene": np.array([f"gène {j}" for j in range(columns)], str)},
    )


def kinds(rows):
    """Return the attribute "kind" of `labelled`, which divides the rows into uneven groups."""
    return np.arange(rows) ** 2 % 7


def check_dense(result, expected, dtype=None):
    """Compare an array, lazy or not, in shape, dtype and values."""
    _check_computed(result, computed(result), expected, dtype)


def check_all_dense(*checks):
    """Do `check_dense(*check)` for each check, but compute all lazy results in one job."""
    actuals = dask.compute(*(result for result, *_ in checks))
    for (result, *expected), actual in zip(checks, actuals, strict=True):
        _check_computed(result, actual, *expected)


def _check_computed(result, actual, expected, dtype=None):
    actual, expected = to_host(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, dtype or expected.dtype)
    assert result.dtype == actual.dtype
    if np.array_equal(actual, expected):  # much faster than the assertions below
        return
    if actual.dtype.kind == "f":
        rtol = 2e-5 if actual.dtype == np.float32 else 1e-11
        scale = abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(actual, expected, rtol=rtol, atol=scale * rtol / 20)
    else:
        np.testing.assert_array_equal(actual, expected)


def check_sparse(result, expected, labels=None):
    """Compare the three arrays, and so the stored zeros and their order too.

    `labels` are the arguments `rows` and `columns` of `check_labels`.
    """
    expected = expected.tocsr(copy=True)
    expected.sum_duplicates()
    actual = computed(result)
    assert isinstance(actual, dr.CSR)
    assert (actual.shape, result.nnz) == (expected.shape, expected.nnz)
    assert all(size in (n, None) for size, n in zip(result.shape, actual.shape, strict=True))
    check_dense(actual.data, expected.data)
    check_dense(actual.indices, expected.indices, "int32" if actual.shape[1] < 2**31 else "int64")
    check_dense(actual.indptr, expected.indptr, "int64")
    assert result.dtype == actual.dtype
    if labels is not None:
        _check_labels([result, actual], *labels)


def check_labels(result, rows, columns):
    """Check that the attributes of `labelled` are those of the given rows and columns."""
    _check_labels([result, computed(result)], rows, columns)


def _check_labels(forms, rows, columns):
    for form in forms:
        assert form.row_attrs["key"].tolist() == [f"cell {i}" for i in rows]
        assert form.col_attrs["gene"].tolist() == [f"gène {j}" for j in columns]
