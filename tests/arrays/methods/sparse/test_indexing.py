"""Picking, transposing and stacking the rows and columns of sparse matrices."""

import numpy as np
import pytest
import scipy.sparse as sp

import distrag as dr
from distrag.device import to_device
from tests.matrices import (
    DTYPES,
    SHAPES,
    check_dense,
    check_labels,
    check_sparse,
    computed,
    labelled,
    matrix,
)


def indices_into(size):
    rng = np.random.default_rng(size)
    picks = rng.integers(-size, max(size, 1), size + 3 if size else 0)
    return [
        np.s_[1:-1],
        np.s_[::-2],
        np.s_[3:3],
        picks,
        np.unique(picks % max(size, 1)),
        rng.random(size) < 0.4,
    ]


@pytest.mark.parametrize("shape", SHAPES)
def test_rows_and_columns_are_picked_with_their_labels(sample, shape):
    m, s = sample(shape)
    rows, columns = map(np.arange, s.shape)
    for index in indices_into(len(rows)):
        check_sparse(m[index], s[rows[index]], labels=(rows[index], columns))
    for index in indices_into(len(columns)):
        check_sparse(m[1:, index], s[1:][:, columns[index]], labels=(rows[1:], columns[index]))


def test_an_index_may_be_on_the_device(device):
    m, index = labelled(s := matrix()).to(device), to_device(np.array([3, 0, 3]), device)
    check_sparse(m[index][:, index], s[[3, 0, 3]][:, [3, 0, 3]])


def test_a_mask_may_come_from_the_matrix(sample):
    m, s = sample()
    for ours, theirs in (
        (m.sum(axis=1) > 0, s.sum(axis=1) > 0),
        (m.getnnz(1) > 2, np.diff(s.indptr) > 2),
    ):
        check_sparse(m[ours], s[theirs])
        check_labels(m[ours, 2:], np.flatnonzero(theirs), range(2, 11))
        check_dense(m[ours].getnnz(axis=1), np.diff(s[theirs].indptr), "int64")


def test_a_mask_may_come_from_the_columns(form):
    m, is_kept = form(s := matrix()), matrix().sum(axis=0) > 0
    check_sparse(m[:, m.sum(axis=0) > 0], s[:, is_kept])
    check_sparse(m.T[m.T.sum(axis=1) > 0], s[:, is_kept].T)


def test_an_integer_gives_a_dense_result(form):
    m, full = form(matrix()), matrix().toarray()
    for index in (
        0,
        -2,
        np.s_[0, 1:4],
        np.s_[:, -1],
        np.s_[[1, 0], 3],
        np.s_[0, 3],
        np.s_[0, [3, 1]],
    ):
        assert computed(m[index]).tolist() == full[index].tolist()
    assert [row.tolist() for row in m] == full.tolist()


def test_keys_fills_and_heads(sample):
    m, s = sample()
    check_labels(
        m.select(["cell 4", "cell 1"]).select(["gène 9", "gène 0"], by="gene", axis=1),
        [4, 1],
        [9, 0],
    )
    check_dense(
        m.take([1, -1], allow_fill=True).toarray(), s.toarray()[[1, 0]] * np.float32([[1], [0]])
    )
    check_sparse(m.head(3), s[:3], labels=(range(3), range(11)))
    renamed = m.with_col_attrs(gene=None, number=np.arange(11))[:, 9:]
    assert {name: a.tolist() for name, a in computed(renamed).col_attrs.items()} == {
        "number": [9, 10]
    }


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [*DTYPES, "bool"])
def test_the_transpose_swaps_entries_and_labels(sample, shape, dtype):
    m, s = sample(shape, dtype)
    check_sparse(turned := m.T.tocsr(), s.T)
    check_labels(back := turned.T, *map(range, s.shape))
    check_sparse(back.tocsr(), s)
    check_sparse(m.T[1::2], s.T.tocsr()[1::2])
    assert m.T.T is m


@pytest.mark.parametrize("columns", [1, 2, 256, 257, 30_000, 70_000, 2**24 + 1])
@pytest.mark.parametrize("entries", [1, 4096, 4097, 50_000])
def test_the_transpose_of_many_entries_among_empty_rows(device, columns, entries):
    rng = np.random.default_rng(entries)
    places = rng.zipf(1.2, entries) % 200_000, (columns - rng.zipf(1.1, entries)) % columns
    s = sp.csr_array((rng.random(entries), places), shape=(200_000, columns))
    turned, expected = dr.CSR.from_scipy(s).to(device).T.tocsr().to("cpu"), s.tocsc()
    for name in ("data", "indices", "indptr"):
        assert np.array_equal(getattr(turned, name), getattr(expected, name)), name


def test_the_transpose_moves_any_bits(device):
    s = sp.csr_array(np.array([[2**62 + 1, 0], [1, -(2**53) - 1]]))
    check_sparse(dr.CSR.from_scipy(s).to(device).T, s.T)


def test_matrices_stack_by_rows(form):
    sources = [matrix(seed=seed)[:rows] for seed, rows in enumerate([23, 0, 5])]
    forms = [form(source) for source in sources]
    result = dr.concatenate([*forms[:2], computed(forms[2])])
    check_sparse(result, sp.vstack(sources), labels=([*range(23), *range(5)], range(11)))
    check_sparse(dr.concatenate([forms[0].T, forms[0].T]).T, sp.hstack([sources[0]] * 2))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda m: m[[0, 23]], IndexError, "Row 23 is out of range"),
        (lambda m: m[:, [0, 11]], IndexError, "Column 11 is out of range for 11"),
        (lambda m: m[:, -12], IndexError, "Column -12 is out of range"),
        (lambda m: m[:, [True]], IndexError, "mask of 11 columns"),
        (lambda m: m[[0], [0]], IndexError, r"m\[rows\]\[:, columns\]"),
        (lambda m: m[:, None], IndexError, "two axes"),
        (lambda m: m[m > 0], IndexError, "one value per row"),
        (lambda m: m[:, ["gène 1"]], TypeError, "select"),
        (lambda m: m.select(["x"], by="gene", axis=1), KeyError, r"col_attrs.*1 missing"),
        (lambda m: m.select(["gène 1"], by="gene"), KeyError, r"'gene'.*\], pass axis=1"),
        (lambda m: m.with_col_attrs(other=None), KeyError, "col_attrs"),
        (lambda m: dr.concatenate([m, m[:, 1:]]), ValueError, "columns of source 0, 11, but"),
        (lambda m: dr.concatenate([m, m[:, ::-1]]), ValueError, "'gène 10' in source 1"),
        (lambda m: dr.concatenate([m, m.with_col_attrs(gene=None)]), ValueError, "col_attrs of"),
        (lambda m: dr.concatenate([m, m.astype("int8")]), ValueError, "dtype"),
        (lambda m: dr.concatenate([m, m], axis=1), ValueError, "by rows"),
        (lambda m: dr.stack([m, m]), ValueError, "concatenate"),
        (
            lambda m: dr.concatenate([dr.Ragged.from_nested([[1.0]]), m]),
            (TypeError, ValueError),
            "CSR|csr",
        ),
    ],
)
def test_bad_indices_and_sources_are_refused(sample, function, error, message):
    m, _ = sample()
    with pytest.raises(error, match=message):
        function(m)
