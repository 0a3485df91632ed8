"""Products of two sparse matrices, against SciPy, and each row's top k, against plain Python."""

import math

import numpy as np
import pytest
import scipy.sparse as sp

import distrag as dr
from distrag.arrays.steps.sparse import sparse_product
from distrag.kernels.csr.sparse_product import SparseProduct
from tests.matrices import SHAPES, check_sparse, computed, labelled, matrix

WIDE = 2**40


@pytest.mark.parametrize("shape", SHAPES)
def test_a_product_with_a_transpose(sample, form, shape):
    (m, a), b = sample(shape), matrix(shape, seed=1)
    check_sparse(m @ form(b).T, a @ b.T)
    check_sparse(m @ form(b.T), a @ b.T)


@pytest.mark.parametrize("shape", ["plain", "no rows", "no columns", "no entries"])
def test_a_transpose_on_the_left(sample, form, shape):
    (m, a), b = sample(shape), matrix(shape, seed=1)
    check_sparse(m.T @ m, a.T @ a)
    check_sparse(m.T @ form(b.T).T, a.T @ b)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("bool", "bool"),
        ("bool", "float32"),
        ("int8", "int8"),
        ("uint8", "int8"),
        ("uint16", "uint16"),
        ("int32", "float32"),
        ("uint64", "uint8"),
        ("uint64", "int64"),
        ("float32", "float64"),
    ],
)
def test_a_product_has_scipys_type(form, ours, theirs):
    a, b = matrix(dtype=ours), matrix(dtype=theirs, seed=1).T
    check_sparse(form(a) @ form(b), a @ b)


def test_sums_that_vanish_are_dropped_but_true_never_wraps(device):
    for dtype, count in ("bool", 1), ("uint8", 0):
        m = dr.CSR.from_dense(np.ones((1, 256), dtype)).to(device)
        assert (m @ m.T).data.tolist() == [True] * count
    a, b = sp.csr_array([[1.0, -1], [np.inf, 0], [np.nan, 1]]), sp.csr_array([[2.0, 0], [2, 0]])
    check_sparse(labelled(a).to(device) @ labelled(b).to(device), a @ b)


def test_a_product_is_lazy_if_either_side_is(sample, form, device):
    (m, s), t = sample(), matrix(seed=1)
    ours, turned = labelled(t).to(device), labelled(t.T).to(device)
    for result, expected in [
        (m.dot(turned), s @ t.T),
        (np.matmul(m, ours.T), s @ t.T),
        (ours @ m.T, t @ s.T),
        (ours.T @ m, t.T @ s),
    ]:
        assert isinstance(result, dr.CSRCollection) == form.is_lazy
        check_sparse(result, expected)


def test_a_product_has_the_outer_labels(sample, form):
    m, s = sample()
    check_sparse(m @ form(s.T[:, :7]), s @ s.T[:, :7], labels=(range(23), range(7)))
    for result in (product := m[:5] @ m.T, computed(product)):
        assert result.row_attrs["key"].tolist() == [f"cell {i}" for i in range(5)]
        assert result.col_attrs["key"].tolist() == [f"cell {i}" for i in range(23)]


@pytest.mark.parametrize(("shape", "size"), [("plain", 1), ("plain", 300), ("uneven", 40_000)])
def test_many_runs_give_the_same_rows(sample, set_working_bytes, shape, size):
    m, s = sample(shape)
    set_working_bytes(size)
    check_sparse(m @ m.T, s @ s.T)
    check_sparse(m.topk(2), top(s, 2))


def test_a_very_wide_matrix_takes_no_room_for_its_columns(device):
    def widened(s):
        indices = s.indices.astype(np.int64) * (WIDE // 11)
        return sp.csr_array((s.data, indices, s.indptr), shape=(s.shape[0], WIDE))

    a, b = matrix(), matrix(seed=1)[:3]
    square = a @ a.T
    for wrap in (lambda m: m.to(device), lambda m: dr.from_csr(m, npartitions=2)):
        left, right, mix = (wrap(dr.CSR.from_scipy(s)) for s in (widened(a), widened(b), square))
        check_sparse(left @ right.T, a @ b.T)
        check_sparse(mix @ left, widened(square @ a))
        check_sparse(left.topk(2), widened(top(a, 2)))


def test_inner_sizes_must_match(sample):
    m, _ = sample()
    for function in (lambda: m @ m, lambda: m @ m[:, 1:].T, lambda: m.T @ m[1:], lambda: m.T @ m.T):
        with pytest.raises(ValueError, match="inner size"):
            computed(function())


@pytest.mark.parametrize("name", ["key", "var_names"])
def test_inner_keys_must_match(sample, form, name):
    (m, s), words = sample(), np.array(list("abcdefghijk"))
    a, b = m.with_col_attrs(**{name: words}), form(s.T).with_row_attrs(**{name: words})
    check_sparse(a @ b, s @ s.T)
    for right in (b[::-1], a[:, ::-1].T):
        with pytest.raises(ValueError, match=rf"{name}'\] in the same order, but 'a' .* with 'k'"):
            a @ right
    check_sparse(a @ b[::-1].select(a.col_attrs[name], by=name), s @ s.T)
    check_sparse(a @ b[::-1].with_row_attrs(**{name: None}), s @ s.T.tocsr()[::-1])


@pytest.mark.gpu
def test_both_sides_must_be_on_one_device():
    m = labelled(matrix())
    with pytest.raises(ValueError, match="one device"):
        m.to("cuda") @ m.T


def test_a_product_that_cannot_fit_is_refused_at_once(device, monkeypatch):
    monkeypatch.setattr(sparse_product, "SAMPLED_ROWS", 2)
    m = dr.CSR.from_indices(np.zeros(10**6, int), 1).to(device)
    with pytest.raises(MemoryError, match=r"\(1000000, 1000000\).* 7,450\.58 GiB.*distrag\.knn"):
        m @ m.T


def test_a_product_is_judged_by_its_entries_and_not_by_its_terms(device, monkeypatch):
    s = sp.block_diag([sp.coo_array(np.ones((10, 30), "f4"))] * 20, format="csr")
    m, size = labelled(s).to(device), 8 * (s @ s.T).nnz
    monkeypatch.setattr(sparse_product, "memory_bytes", lambda device: 4 * size)
    check_sparse(m @ m.T, s @ s.T)
    monkeypatch.setattr(sparse_product, "memory_bytes", lambda device: 2 * size)
    monkeypatch.setattr(SparseProduct, "estimate_entries", lambda *_: 0)
    with pytest.raises(MemoryError, match="sparse product"):
        m @ m.T


def top(s, k, largest=True):
    def rank(at):
        value = s.data[at].item()
        return (True, 0) if math.isnan(value) else (False, -value if largest else value)

    rows = [sorted(sorted(range(*s.indptr[i : i + 2]), key=rank)[:k]) for i in range(s.shape[0])]
    kept, splits = [at for row in rows for at in row], np.cumsum([0, *map(len, rows)])
    return sp.csr_array((s.data[kept], s.indices[kept], splits), shape=s.shape)


@pytest.mark.parametrize("shape", SHAPES)
def test_topk_keeps_the_best_entries_in_their_columns(sample, shape):
    m, s = sample(shape)
    check_sparse(m.topk(3), top(s, 3), labels=map(range, s.shape))
    check_sparse(m.topk(0), top(s, 0))
    check_sparse(m.topk(2**70), s)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float64"])
def test_topk_of_any_type(sample, dtype, largest):
    m, s = sample(dtype=dtype)
    check_sparse(m.topk(2, largest=largest), top(s, 2, largest))
    check_sparse(m.T.topk(2, largest=largest), top(s.T.tocsr(), 2, largest))


@pytest.mark.parametrize("largest", [True, False])
def test_topk_chooses_nan_last(form, largest):
    s = sp.csr_array([[np.nan, -np.inf, 1, np.inf], [np.nan, np.nan, 0, 2], [np.nan, 0, 0, 0]])
    check_sparse(form(s).topk(2, largest=largest), top(s, 2, largest))


@pytest.mark.parametrize("k", [-1, 1.5, None])
def test_topk_refuses_what_ragged_rows_refuse(sample, k):
    with pytest.raises((TypeError, ValueError)) as expected:
        dr.Ragged.from_nested([[1]]).topk(k)
    with pytest.raises(expected.type) as found:
        sample()[0].topk(k)
    assert str(found.value) == str(expected.value)
