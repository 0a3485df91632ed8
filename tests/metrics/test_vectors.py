"""Distances and neighbours of dense and sparse rows."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from distributed import system
from scipy.spatial.distance import cdist
from sklearn.metrics import pairwise_distances

import distrag as dr
from distrag.device import placement
from distrag.kernels import sparse_vectors
from distrag.metrics import vectors
from tests import oracles
from tests.dtw.expected import computed, nearest
from tests.metrics.agreement import assert_all_agree

METRICS = "euclidean", "sqeuclidean", "cosine"


@pytest.fixture(params=[np.asarray, scipy.sparse.csr_array], ids=["dense", "sparse"])
def kind(request):
    return request.param


def points(seed, rows, columns=9, dtype="f4", density=0.5):
    rng = np.random.default_rng(seed)
    values = rng.standard_normal((rows, columns)) * (rng.random((rows, columns)) < density)
    return values.astype(dtype)


@pytest.mark.parametrize("metric", METRICS)
def test_every_function_under_any_partitioning(form, kind, metric):
    x, y = points(0, 45), points(1, 70)
    x[3], y[[5, 60]], y[[9, 30, 66]] = 0, 0, x[8]
    x[20, 2], y[11, 0], x[21, 1], y[40, 1] = np.nan, np.nan, np.inf, np.inf
    expected = oracles.vector_distances(x, y, metric)
    matrix = assert_all_agree(
        form(kind(x)), form(kind(y)), metric, expected, rtol=2e-6, atol=2e-7, k=69
    )
    assert not matrix[8, [9, 30, 66]].any()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("queries", "k"), [(1, 1), (77, 15), (9, 256), (3, 1025)])
def test_many_tiles_and_slabs(device, kind, metric, dtype, queries, k):
    x, y = points(0, queries, 50, dtype, 0.8), points(1, 9001, 50, dtype, 0.8)
    y[::1500] = x[0]
    tolerances = {"rtol": 3e-6, "atol": 1e-12} if dtype == "f4" else {"rtol": 1e-12, "atol": 1e-15}
    assert_all_agree(kind(x), kind(y), metric, cdist(x, y, metric), k=k, **tolerances)


def test_ties_go_to_the_lower_row(form, kind):
    x, y = (np.random.default_rng(n).integers(0, 2, (n, 4)) for n in (20, 700))
    found = computed(*dr.knn(form(kind(x)), form(kind(y)), k=60))
    np.testing.assert_array_equal(found, nearest(cdist(x, y), 60))


@pytest.mark.parametrize(("dtype", "offset"), [("f4", 1e5), ("f8", 1e12)])
def test_points_far_from_the_origin_keep_their_neighbours(device, kind, dtype, offset):
    x = (points(0, 300, density=1, dtype="f8") + offset).astype(dtype)
    expected = nearest(cdist(x, x) + np.diag([np.inf] * 300), 5)
    distances, indices = dr.knn(kind(x), kind(x), k=5, exclude_self=True)
    np.testing.assert_array_equal(indices, expected[1])
    np.testing.assert_allclose(distances, expected[0], rtol=1e-6)


@pytest.mark.parametrize("k", [4, 139])
def test_exclusions(form, kind, k):
    values, groups = points(0, 140, density=0.9), np.arange(140) % 3
    matrix = computed(dr.cdist(form(kind(values))))[0]
    np.testing.assert_allclose(matrix, cdist(values, values), rtol=2e-6)
    x, y = (form(kind(values), group=groups) for _ in range(2))
    for options, is_left_out in [
        ({"exclude_self": True}, np.eye(140, dtype=bool)),
        ({"exclude_same": "group"}, groups[:, None] == groups),
        ({"exclude_same": "group", "exclude_self": True}, groups[:, None] == groups),
    ]:
        found = computed(*dr.knn(x, y, k=k, **options))
        np.testing.assert_array_equal(found, nearest(np.where(is_left_out, np.inf, matrix), k))


def test_a_list_is_left_short_by_exclusions(form, kind):
    x = form(kind(np.float32([[1], [2], [4]])), group=["a", "a", "b"])
    distances, indices = computed(*dr.knn(x, x, k=2, exclude_same="group"))
    assert indices.tolist() == [[2, 3], [2, 3], [1, 0]]
    assert distances.tolist() == [[3, np.inf], [2, np.inf], [2, 3]]


def test_exclude_self_checks_the_rows(form, kind):
    x, y = np.eye(3), np.eye(3)[[0, 2, 1]]
    with pytest.raises(ValueError, match=r"query ([12]) differs from row \1"):
        computed(*dr.knn(form(kind(x)), form(kind(y)), exclude_self=True))


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        lambda x: x.astype("f2"),
        lambda x: x.astype("u1"),
        lambda x: da.from_array(x, chunks=(4, 2)),
        scipy.sparse.coo_matrix,
        lambda x: dr.CSR.from_dense(x.T).T,
        lambda x: dr.from_scipy(scipy.sparse.csr_array(x.T)).T,
    ],
)
def test_kinds_of_input_mix(device, kind, convert):
    x, y = (np.random.default_rng(n).integers(0, 4, (n, 5)) for n in (7, 11))
    (matrix,) = computed(dr.cdist(convert(x), kind(y), metric="sqeuclidean"))
    np.testing.assert_array_equal(matrix, cdist(x, y, "sqeuclidean"))


@pytest.mark.parametrize("metric", METRICS)
def test_hashed_columns(form, metric):
    x, y = points(0, 12, 40, density=0.1), points(1, 30, 40, density=0.1)
    y[:, ::7] = 0

    def spread(rows):
        data = scipy.sparse.csr_array(rows)
        return dr.CSR(
            data.data, data.indices.astype("i8") << 34, data.indptr, shape=(len(rows), 2**40)
        )

    expected = oracles.vector_distances(x, y, metric)
    assert_all_agree(form(spread(x)), form(spread(y)), metric, expected, rtol=2e-6)


@pytest.mark.parametrize("metric", METRICS)
def test_no_rows_and_no_entries(device, kind, metric):
    none, zeros = kind(np.zeros((0, 3), "f4")), kind(np.zeros((2, 3), "f4"))
    assert dr.cdist(none, zeros, metric=metric).shape == (0, 2)
    assert dr.radius_neighbors(zeros, none, 1, metric=metric).shape == (2, 0)
    assert dr.knn(none, zeros, metric=metric).indices.shape == (0, 1)
    assert [a.tolist() for a in dr.knn(zeros, zeros, metric=metric)] == [[[0], [0]], [[0], [0]]]


@pytest.mark.parametrize(("scale", "problem"), [(1e25, "overflow"), (1e-30, "underflow")])
def test_distances_out_of_range_are_errors(device, kind, scale, problem):
    x = kind(points(0, 5, density=1) * np.float32(scale))
    for call in dr.cdist, lambda *sides, **metric: dr.knn(*sides, k=2, **metric):
        with pytest.raises(ValueError, match=f"{problem} float32"):
            call(x, x, metric="sqeuclidean")
    expected = cdist(*[points(0, 5, density=1)] * 2, "cosine")
    np.testing.assert_allclose(dr.cdist(x, metric="cosine"), expected, atol=1e-6)


def test_integers_are_not_rounded(kind):
    with pytest.raises(ValueError, match="float64 holds exactly"):
        dr.cdist([[2**53 + 1]], kind(np.array([[2**53]])))


def test_columns_must_match():
    m = dr.CSR.from_dense(np.eye(2)).with_col_attrs(var_names=["a", "b"])
    with pytest.raises(ValueError, match="equally many columns on both sides, got 2 and 3"):
        dr.cdist(m, np.eye(3))
    with pytest.raises(ValueError, match=r"col_attrs\['var_names'\]"):
        dr.knn(m, m[:, ::-1])


@pytest.mark.parametrize("compare", [dr.cdist, lambda a, b: (a @ b.T).toarray()])
def test_any_text_names_the_columns_unless_they_have_keys(compare):
    m = dr.CSR.from_dense(np.eye(2)).with_col_attrs(term=["pie", "zebra"], idf=[1, 2])
    other_terms, other_numbers = m.with_col_attrs(term=["pie", "cat"]), m.with_col_attrs(idf=[3, 4])
    with pytest.raises(ValueError, match=r"\['term'\].* 'zebra' would be paired with 'cat'"):
        compare(m, other_terms)
    keyed = (side.with_col_attrs(key=[7, 8]) for side in (m, other_terms))
    for sides in keyed, (m, other_numbers), (m, other_terms.with_col_attrs(term=None)):
        np.testing.assert_array_equal(compare(*sides), compare(m, m))


def test_text_of_rows_may_differ_in_a_product():
    rna, atac = (dr.CSR.from_dense(np.eye(2)).with_row_attrs(assay=a) for a in ("rna", "atac"))
    np.testing.assert_array_equal((rna.T @ atac).toarray(), np.eye(2))


@pytest.mark.parametrize("metric", METRICS)
def test_a_large_corpus_in_which_few_rows_share_a_column(device, metric):
    y = scipy.sparse.random_array((70_000, 900), density=0.003, format="csr", rng=0)
    x = y[::2500]
    expected = pairwise_distances(x, y, metric=metric.removeprefix("sq")) ** (1 + ("sq" in metric))
    expected[np.ix_(*(np.diff(side.indptr) == 0 for side in (x, y)))] = 0
    assert_all_agree(x, y, metric, expected, rtol=1e-9, atol=1e-7, k=7)


def test_more_cores_take_more_rows_at_a_time_within_the_memory_limit(monkeypatch):
    x = scipy.sparse.random_array((300, 50), density=0.2, format="csr", rng=0)
    monkeypatch.setattr(placement, "_HOST_WORKING_BYTES", 8000)
    blocks, nearest_in = [], sparse_vectors.nearest
    monkeypatch.setattr(sparse_vectors, "nearest", lambda *a: blocks.append(a) or nearest_in(*a))

    def count_blocks(cores, memory):
        blocks.clear()
        monkeypatch.setattr(vectors, "core_count", lambda: cores)
        monkeypatch.setattr(system, "MEMORY_LIMIT", memory)
        with dask.config.set({"distrag.device": "cpu"}):
            assert dr.knn(x, x).indices.ravel().tolist() == list(range(300))
        return len(blocks)

    assert count_blocks(1, 1 << 30) == count_blocks(16, 64 * 8000) > 16 * count_blocks(16, 1 << 30)
