"""Making a CSR, and converting it to and from SciPy."""

import functools
import pickle

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
import scipy.stats

import distrag as dr
from distrag.device import to_device, to_host
from tests.matrices import (
    DTYPES,
    SHAPES,
    check_all_dense,
    check_dense,
    check_labels,
    check_sparse,
    computed,
    dense,
    labelled,
    matrix,
)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_matrix_keeps_its_entries_and_labels(form, shape, dtype):
    m = form(s := matrix(shape, dtype))
    check_sparse(m, s, labels=map(range, s.shape))
    check_all_dense((m.data, s.data), (m.toarray(), s.toarray()))
    check_dense(m.T.toarray("float64"), s.T.toarray().astype("float64"))


@pytest.mark.parametrize("dtype", [*DTYPES, "int8", "uint64", "bool"])
def test_unsorted_and_repeated_columns_are_as_in_scipy_and_the_input_stays(device, dtype):
    rng = np.random.default_rng(0)
    indptr = np.cumsum([0, 0, 3000, *rng.integers(0, 9, 200)], dtype=np.int32)
    arrays = dense(indptr[-1], dtype), rng.integers(0, 12, indptr[-1], np.int32), indptr
    given = [to_device(array.copy(), device) for array in arrays]
    check_sparse(dr.CSR(*given, shape=(202, 12)), sp.csr_array(arrays, shape=(202, 12)))
    assert all(np.array_equal(to_host(a), b) for a, b in zip(given, arrays, strict=True))


@pytest.mark.parametrize("longest", [2, 256, 257])
@pytest.mark.parametrize("repeat", [False, True])
def test_shuffled_rows_of_every_length_are_sorted(device, longest, repeat):
    rng = np.random.default_rng(0)
    indices = np.concatenate([rng.permutation(300)[:length] for length in range(longest + 1)])
    indices[-1] = indices[-2 if repeat else -1]
    arrays = dense(len(indices), "float64"), indices, np.cumsum([0, *range(longest + 1)])
    shape = (longest + 1, 300)
    m = dr.CSR(*(to_device(array.copy(), device) for array in arrays), shape=shape)
    check_sparse(m, sp.csr_array(arrays, shape=shape))


def test_a_repeat_is_found_though_the_row_is_sorted(device):
    m = dr.CSR(to_device(np.array([1, 2, 4]), device), [1, 1, 1], [0, 2, 3], shape=(2, 2))
    assert (m.nnz, m.toarray().tolist()) == (2, [[0, 3], [0, 4]])


@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "bsr", "dia", "dok", "lil"])
def test_any_of_scipys_formats_converts(kind):
    s = sp.csr_matrix(matrix().toarray()).asformat(kind)
    check_dense(dr.from_scipy(s, npartitions=3).toarray(), s.toarray())


def test_a_change_in_scipy_leaves_the_matrix_as_it_was():
    source = sp.csr_array([[1.0, 2.0], [0.0, 3.0]])
    m = dr.CSR.from_scipy(source)
    for theirs in (source, m.to_scipy(), m[:1].to_scipy()):
        theirs.data[0] = 0
        theirs.eliminate_zeros()
        assert m.toarray().tolist() == [[1, 2], [0, 3]]


def test_conversion_shares_memory_if_it_is_asked_to(device):
    def address(array):
        return array.ctypes.data if device == "cpu" else array.data.ptr

    m = labelled(s := matrix()).to(device)
    theirs = m.to_scipy(copy=False) if device == "cpu" else m.to_cupyx(copy=False)
    assert np.array_equal(to_host(theirs.toarray()), s.toarray())
    check_sparse(back := dr.CSR.from_scipy(theirs, copy=False), s)
    for name in ("data", "indices"):
        assert len({address(getattr(x, name)) for x in (m, theirs, back)}) == 1
    check_sparse(dr.CSR.from_scipy(theirs.T), s.T)
    assert (m.to_scipy() != s).nnz == 0


@pytest.mark.parametrize("turn", [False, True])
def test_a_matrix_survives_pickling(device, turn):
    m = labelled(s := matrix()).to(device)
    copy = pickle.loads(pickle.dumps(m.T if turn else m))
    check_sparse(copy, s.T if turn else s)
    check_labels(copy.T if turn else copy, *map(range, s.shape))


@pytest.mark.parametrize("shape", ["plain", "no rows", "no columns"])
def test_from_dense_keeps_what_is_not_zero(form, shape):
    m = form(s := matrix(shape))
    check_sparse(type(m).from_dense(m.toarray()), sp.csr_array(s.toarray()))


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("weights", [None, [0.5, 9, 0, 2, 3]])
def test_from_indices_gives_each_row_an_entry_unless_its_index_is_negative(
    form, weights, transpose
):
    holder = form(sp.csr_array([[2], [-1], [0], [2], [-5]]))
    m = type(holder).from_indices(holder[:, 0], 4, weights=weights, transpose=transpose)
    values = np.ones(3, "float32") if weights is None else [0.5, 0, 2]
    expected = sp.csr_array((values, [2, 0, 2], [0, 1, 1, 2, 3, 3]), shape=(5, 4))
    check_sparse(m, expected.T if transpose else expected)


def test_a_random_matrix_is_normal_in_evenly_chosen_cells():
    s = dr.CSR.random((4000, 500), 0.3, seed=0).to_scipy()
    assert s.has_canonical_format
    assert s.dtype == np.float32
    assert scipy.stats.binomtest(s.nnz, 4000 * 500, 0.3).pvalue > 1e-3
    assert scipy.stats.kstest(s.data, "norm").pvalue > 1e-3
    for axis, trials in enumerate(s.shape):
        assert s.count_nonzero(axis).var() == pytest.approx(trials * 0.3 * 0.7, rel=0.2)
    assert len({row.tobytes() for row in s.toarray()}) == 4000


def test_a_random_matrix_depends_on_its_seed_and_not_on_its_partitions(device):
    def make(seed):
        return dr.CSR.random((3000, 400), 0.5, dtype="float64", seed=seed).to_scipy()

    lazy = dr.CSRCollection.random((3000, 400), 0.5, dtype="float64", seed=7, npartitions=7)
    check_sparse(lazy, make(7))
    check_dense(lazy.sum(axis=0), make(7).sum(axis=0))
    assert (make(7) != make(8)).nnz
    assert (make(None) != make(None)).nnz


@pytest.mark.parametrize(
    ("shape", "density", "least", "most"),
    [
        ((5, 7), 1, 35, 35),
        ((5, 7), 0, 0, 0),
        ((0, 7), 0.5, 0, 0),
        ((5, 0), 0.5, 0, 0),
        ((5, 7), 1e-320, 0, 0),
        ((100_000, 10**12), 1e-14, 850, 1150),  # 10^17 cells
    ],
)
def test_a_random_matrix_at_the_extremes(shape, density, least, most):
    m = dr.CSR.random(shape, density, seed=0)
    assert m.shape == shape
    assert least <= m.nnz <= most
    m.to_scipy().check_format()


def test_more_columns_than_int32_holds(form):
    wide, columns = 2**40, [5, 2**31, 2**40 - 1]
    s = sp.csr_array(([1.0, 2.0, 4.0], columns, [0, 2, 2, 3]), shape=(3, wide))
    m = dr.CSR.from_scipy(s)
    m = (
        dr.from_csr(m, npartitions=2).to_zarr("wide")
        if form.is_lazy
        else m.to(form(s[:, :1]).device)
    )
    check_sparse(m[::-1] * 2, s[::-1] * 2)
    check_dense(m.mean(), 7 / (3 * wide))
    check_dense(m[:, [-1, 5, 6, 2**31, 5]].toarray(), [[0, 1.0, 0, 2, 1], [0] * 5, [4, 0, 0, 0, 0]])
    with pytest.raises(MemoryError, match=r"8,192\.0 GiB"):
        m.sum(axis=0)


@functools.cache
def read_with_statistics(path):
    """Return a matrix, and NumPy's results on its dense form, which take long to compute."""
    s = sp.csr_array(scipy.io.mmread(path, spmatrix=False))
    full = s.toarray()
    by_axis = [(full.sum(axis), full.var(axis, ddof=1), full.max(axis)) for axis in (0, 1)]
    return s, np.linalg.norm(full), (full * full).sum(), by_axis


def test_every_real_matrix_of_the_collection_agrees_with_scipy(real_data, form):
    paths = sorted((real_data / "mtx").glob("*.mtx"))
    assert len(paths) > 5
    for path in paths:
        s, norm, squares, by_axis = read_with_statistics(path)
        if s.dtype.kind == "c":
            with pytest.raises(TypeError, match="complex"):
                form(s)
            continue
        m = form(s)
        x, y = (dense((size, 3), "float64") for size in s.shape[::-1])
        check_sparse(m.T, s.T)
        check_sparse(m[::-2, 1::3], s[::-2, 1::3])
        check_dense(dr.trace(s.toarray(), m.T), squares)
        checks = [(m @ x, s @ x), (m.T @ y, s.T @ y), (m.norm(), norm)]
        for axis, expected in enumerate(by_axis):
            checks += zip((m.sum(axis), m.var(axis, ddof=1), m.max(axis)), expected, strict=True)
            checks.append((m.getnnz(axis), sp.csr_matrix(s).getnnz(axis), "int64"))
        check_all_dense(*checks)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"indices": [0, 3, 1]}, IndexError, "columns from 0 to 2, but row 0 has the column 3"),
        ({"indices": [0, 1, -1]}, IndexError, "row 2 has the column -1"),
        ({"indices": [0, 1, 2**32]}, IndexError, "row 2 has the column 4294967296"),
        ({"indices": [0.0, 1, 1]}, TypeError, "integers in indices"),
        ({"indices": [0, 1]}, ValueError, r"as long as indptr says, 3, got .*\(2,\)"),
        ({"indptr": [0, 3, 2, 3]}, ValueError, "indptr never to decrease.* position 2"),
        ({"indptr": [1, 2, 2, 3]}, ValueError, "indptr to start at 0"),
        ({"indptr": [0, 2, 3]}, ValueError, "4 entries in indptr"),
        ({"data": [1j, 2, 3]}, TypeError, "complex"),
        ({"data": np.ones(3, "float16")}, TypeError, "float16"),
        ({"shape": (3,)}, ValueError, r"\(rows, columns\)"),
        ({"shape": (3, -1)}, ValueError, "at least 0"),
        ({"col_attrs": {"gene": ["a"]}}, ValueError, r"col_attrs\['gene'\] .* per column"),
    ],
)
def test_bad_arrays_are_refused_by_name(device, changes, error, message):
    given = {"data": [1, 2, 3], "indices": [0, 2, 1], "indptr": [0, 2, 2, 3], "shape": (3, 3)}
    given |= changes
    with pytest.raises(error, match=message):
        dr.CSR(**given | {"data": to_device(np.array(given["data"]), device)})


@pytest.mark.parametrize("kind", ["csr", "csc"])
def test_a_broken_scipy_matrix_is_refused(kind):
    s = matrix().asformat(kind)
    s.indices[3] = 10**9
    with pytest.raises(IndexError, match="1000000000"):
        dr.from_scipy(s)


def test_bad_options_are_refused(form):
    holder = form(sp.csr_array([[2], [4]]))
    with pytest.raises(IndexError, match=r"below the 4 columns, but row .* has 4"):
        computed(type(holder).from_indices(holder[:, 0], 4))
    with pytest.raises(ValueError, match="equally many rows"):
        type(holder).from_indices(holder[:, 0], 5, weights=[1.0])
    with pytest.raises(ValueError, match="density"):
        type(holder).random((2, 2), 1.5)
    with pytest.raises(TypeError, match="from_dense"):
        dr.from_scipy(np.eye(2))


def test_dense_arrays_and_indices_take_attributes():
    attrs = {"row_attrs": {"key": ["a", "b"]}, "col_attrs": {"gene": [7, 8, 9]}}
    for m in (
        dr.CSR.from_dense([[0, 1, 0], [0, 0, 1]], **attrs),
        dr.CSR.from_indices([1, 2], 3, **attrs),
        dr.CSR.from_indices([-1, 0, 1], 2, transpose=True, **attrs),
    ):
        assert m.select(["b"]).select([9, 8], by="gene", axis=1).toarray().tolist() == [[1, 0]]
