"""Seeded SciPy matrices, and holding results to them."""

import dask
import numpy as np
import scipy.sparse as sp

import distrag as dr
from distrag.device import to_host
from tests.samples import uneven_lengths

DTYPES = ["float32", "float64", "int32"]
SHAPES = ["plain", "uneven", "no rows", "no columns", "no entries", "one dense row"]


def matrix(shape="plain", dtype="float32", seed=0):
    """Return a canonical matrix. Its values are quarters or counts, and some are stored zeros."""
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
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)


def labelled(source):
    rows, columns = source.shape
    return dr.CSR.from_scipy(
        source,
        row_attrs={"key": np.array([f"cell {i}" for i in range(rows)], str), "kind": kinds(rows)},
        col_attrs={"gene": np.array([f"gène {j}" for j in range(columns)], str)},
    )


def kinds(rows):
    return np.arange(rows) ** 2 % 7


def computed(result):
    return result.compute() if dask.is_dask_collection(result) else result


def check_dense(result, expected, dtype=None):
    actual, expected = to_host(computed(result)), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, dtype or expected.dtype)
    assert result.dtype == actual.dtype
    if actual.dtype.kind == "f":
        rtol = 2e-5 if actual.dtype == np.float32 else 1e-11
        scale = abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(actual, expected, rtol=rtol, atol=scale * rtol / 20)
    else:
        np.testing.assert_array_equal(actual, expected)


def check_sparse(result, expected):
    """Compare the three arrays, and so the stored zeros and the order too."""
    expected = expected.tocsr(copy=True)
    expected.sum_duplicates()
    actual = computed(result)
    assert isinstance(actual, dr.CSR)
    assert (actual.shape, result.nnz) == (expected.shape, expected.nnz)
    assert all(size in (own, None) for size, own in zip(result.shape, actual.shape, strict=True))
    check_dense(actual.data, expected.data)
    check_dense(actual.indices, expected.indices, "int32" if actual.shape[1] < 2**31 else "int64")
    check_dense(actual.indptr, expected.indptr, "int64")
    assert result.dtype == actual.dtype


def check_labels(result, rows, columns):
    """Hold the attributes of `labelled` to the rows and columns that they should have followed."""
    for form in (result, computed(result)):
        assert form.row_attrs["key"].tolist() == [f"cell {i}" for i in rows]
        assert form.col_attrs["gene"].tolist() == [f"gène {j}" for j in columns]
