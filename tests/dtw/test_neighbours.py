import dask
import numpy as np
import pytest
from sklearn.cluster import DBSCAN

import distrag as dr
from distrag.kernels import dtw as kernels
from distrag.metrics import pruning
from tests import oracles
from tests.dtw.expected import computed, nearest
from tests.samples import attrs_of, keyed, series, with_ties


@pytest.fixture
def computed_pairs(monkeypatch):
    """Prune however small the job is, and count the pairs that the kernels get."""
    for limits in (pruning._MIN_CELLS, pruning._MIN_CELLS_PER_PAIR):
        for device in limits:
            monkeypatch.setitem(limits, device, 0)
    counts, listed, every = [], kernels.listed_pairs, kernels.all_pairs

    def count_listed(x, y, partners, out):
        counts.append(int((partners >= 0).sum()))
        listed(x, y, partners, out)

    def count_all(x, y, out):
        counts.append(out.size)
        every(x, y, out)

    monkeypatch.setattr(kernels, "listed_pairs", count_listed)
    monkeypatch.setattr(kernels, "all_pairs", count_all)
    return counts


def walks(seed, rows, frame=(), dtype="float32"):
    """Return walks of whole steps from far apart, some of them equal, and some not finite."""
    rng = np.random.default_rng(seed)
    values = rng.integers(-1, 2, (rows, 24, *frame)).cumsum(axis=1) + rng.integers(
        0, 40, (rows, 1, *frame)
    )
    values = values[rng.integers(0, rows, rows)].astype(dtype)
    values[3, 5], values[-2, 0] = np.nan, np.inf
    return dr.Ragged.from_rows(values, row_attrs={"speaker": rng.choice(["a", "b", "c"], rows)})


def check_knn(found, matrix, k, is_left_out=False):
    distances, indices = computed(*found)
    for row, values in enumerate(matrix):
        allowed = np.flatnonzero(~np.broadcast_to(is_left_out, matrix.shape)[row])
        best, columns = oracles.nearest(values[None, allowed], min(k, len(allowed)))
        lacking = k - best.size
        np.testing.assert_array_equal(distances[row], [*best[0], *[np.inf] * lacking])
        rows = np.where(np.isfinite(best[0]), allowed[columns[0]], len(values))
        assert indices[row].tolist() == [*rows, *[len(values)] * lacking]


@pytest.mark.parametrize("k", [1, 5, 20])
def test_a_query_may_leave_out_itself_and_its_group(form, k):
    rows = with_ties(0, np.random.default_rng(0).integers(0, 4, 30))
    rows[7] = np.float32([np.nan])
    speakers = np.array(["a"] * 18 + ["b", "c"] * 6)
    x = dr.Ragged.from_rows(rows, row_attrs={"speaker": speakers})
    matrix, is_same = oracles.cdist(rows, rows), speakers[:, None] == speakers
    check_knn(dr.dtw.knn(form(x), form(x), k=k, exclude_self=True), matrix, k, np.eye(30) > 0)
    for also_self in (False, True):
        found = dr.dtw.knn(form(x), x, k=k, exclude_same="speaker", exclude_self=also_self)
        check_knn(found, matrix, k, is_same)


@pytest.mark.parametrize("find", [dr.dtw.knn, dr.dtw.search])
def test_a_missing_neighbour_has_an_index_past_the_corpus(form, find):
    rows = [[np.nan, np.nan], [], [1, 2], [np.inf], [5]]
    corpus = dr.Ragged.from_rows(rows, row_attrs={"take": [0, 0, 0, 0, 1]})
    queries = form(corpus[[0, 4]])
    distances, indices, *_ = computed(*find(queries, form(corpus), k=3))
    assert indices.tolist() == [[5, 5, 5], [4, 2, 5]]
    assert np.isnan(distances[0]).all()
    assert distances[1, 2] == np.inf
    _, indices, *_ = computed(*find(queries, form(corpus), k=5, exclude_same="take"))
    assert indices.tolist() == [[5] * 5, [2, 5, 5, 5, 5]]


@pytest.mark.parametrize("find", [dr.dtw.knn, dr.dtw.search])
@pytest.mark.parametrize("lengths", [[6] * 30, range(1, 31)], ids=["equal", "unequal"])
def test_exclude_self_refuses_other_rows(form, find, lengths):
    x = dr.Ragged.from_rows(series(0, lengths))
    for others, row in ((x[::-1], r"\d+"), (x + 1e-3, r"\d+"), (x[[*range(28), 29, 28]], "2[89]")):
        with pytest.raises(ValueError, match=f"query {row} differs from row .*exclude_same"):
            computed(*find(form(others), form(x), exclude_self=True))


def test_exclude_self_takes_the_same_rows_by_any_route(device, set_tile_count):
    set_tile_count(12)
    x = dr.Ragged.from_rows([*series(0, range(20), dtype="float64"), [np.nan, 1], [np.inf, 0]])
    matrix = oracles.cdist(list(x), list(x))
    expected = nearest(np.where(np.eye(22), np.nan, matrix), 2)[1]
    stored = dr.from_ragged(x, npartitions=2).to_zarr("x")
    rounded = dr.Ragged(
        np.nextafter(x.values, 0, where=np.isfinite(x.values), out=x.values.copy()), x.ragged_shape
    )
    routes = [x, list(x), dr.from_zarr("x"), stored.repartition(npartitions=5), stored[::-1][::-1]]
    for queries in (*routes, x.astype("float32"), rounded):
        for corpus in (x.to(device), stored):
            _, indices = computed(*dr.dtw.knn(queries, corpus, k=2, exclude_self=True))
            assert indices.tolist() == expected.tolist()


def test_exclude_self_reads_no_more_than_the_job_does(read, set_tile_count):
    set_tile_count(4)
    x = dr.from_ragged(dr.Ragged.from_rows(series(0, [9] * 40)), npartitions=2)
    a, b = x.to_zarr("a"), x.to_zarr("b")
    plain, checked = (
        read(lambda flag=flag: computed(*dr.dtw.knn(a, b, exclude_self=flag)))["values"]
        for flag in (False, True)
    )
    assert checked == plain > 0


@pytest.mark.parametrize("k", [1, 11])
@pytest.mark.parametrize(
    ("frame", "dtype", "options"),
    [
        ((), "float32", {"window": 3}),
        ((), "float32", {"window": 0, "root": True, "normalize": True}),
        ((2,), "float64", {"window": 0.2, "metric": "cityblock"}),
    ],
)
def test_pruning_changes_no_result(form, computed_pairs, k, frame, dtype, options):
    x, y = walks(0, 20, frame, dtype), walks(1, 400, frame, dtype)
    matrix = dr.dtw.cdist(x, y, **options)
    is_same = x.row_attrs["speaker"][:, None] == y.row_attrs["speaker"]
    for name, is_left_out in ((None, False), ("speaker", is_same)):
        found = dr.dtw.knn(form(x), form(y), k=k, exclude_same=name, **options)
        check_knn(found, matrix, k, is_left_out)
    radius = float(np.sort(matrix[0])[9])
    check_graph(dr.dtw.radius_neighbors(form(x), form(y), radius, **options), matrix, radius)


def test_pruning_spares_most_pairs_and_gives_up_on_noise(device, computed_pairs):
    dr.dtw.knn(walks(0, 50)[4:-2], walks(1, 600), window=2)
    assert sum(computed_pairs) < 44 * 600 / 4
    computed_pairs.clear()
    x, y = np.random.default_rng(0).standard_normal((2, 300, 40), np.float32)
    found = dr.dtw.knn(x, y, window=9)
    assert computed_pairs[-1] == 300 * 300
    check_knn(found, dr.dtw.cdist(x, y, window=9), 1)


def test_a_bound_that_is_tight_survives_rounding(device, computed_pairs):
    # With no window to speak of, a bound is the value itself, summed in another order.
    rng = np.random.default_rng(0)
    x, y = np.zeros((1, 200)), np.array([rng.permutation(np.arange(200) / 7) for _ in range(99)])
    y[50:] += 1000
    x, y = x.astype("f4"), np.vstack([y, y[50:]]).astype("f4")
    check_knn(dr.dtw.knn(x, y, k=3, window=0), dr.dtw.cdist(x, y, window=0), 3)


def check_graph(graph, matrix, radius):
    (graph,) = dask.compute(graph)
    rows, columns = np.nonzero(matrix <= np.float64(radius))
    assert (graph.shape, graph.dtype) == (matrix.shape, matrix.dtype)
    assert graph.indices.tolist() == columns.tolist()
    assert graph.indptr.tolist() == np.searchsorted(rows, np.arange(len(matrix) + 1)).tolist()
    assert graph.data.tolist() == matrix[rows, columns].tolist()


@pytest.mark.parametrize("radius", [0, 6.5, 1e300, np.inf])
@pytest.mark.parametrize("rows", [(30, 41), (0, 5), (5, 0)])
def test_a_radius_gives_the_near_entries_of_the_matrix(form, radius, rows):
    x, y = keyed(0, 30)[: rows[0]], keyed(0, 41)[: rows[1]]
    graph = dr.dtw.radius_neighbors(form(x), form(y), radius)
    check_graph(graph, dr.dtw.cdist(x, y), radius)
    assert attrs_of(graph) == attrs_of(x)


def test_dbscan_takes_the_graph(device):
    x = walks(0, 200)[4:-2]
    graph = dr.dtw.radius_neighbors(x, x, 4.0, root=True).to_scipy()
    scan = DBSCAN(eps=4.0, min_samples=3, metric="precomputed")
    labels = scan.fit_predict(graph)
    assert labels.max() > 1
    assert labels.tolist() == scan.fit_predict(dr.dtw.cdist(x, root=True)).tolist()


@pytest.mark.parametrize("partition_size", ["1 MB", 1000])
def test_a_collection_against_itself_computes_each_pair_once(
    device, computed_pairs, set_tile_count, tmp_path, partition_size
):
    set_tile_count(8)
    x, scratch = keyed(0, 70), tmp_path / "scratch"
    with dask.config.set({"distrag.partition-size": partition_size, "distrag.scratch": scratch}):
        lazy = dr.dtw.cdist(dr.from_ragged(x, divisions=[0, 0, 9, 70]), window=2)
        stored = lazy.to_zarr("matrix")
    assert sum(computed_pairs) == 70 * 71 // 2
    assert scratch.exists() == (partition_size == 1000)
    assert not list(scratch.glob("*"))
    assert np.diff(stored.divisions).max() * 70 * 4 <= dask.utils.parse_bytes(partition_size)
    np.testing.assert_array_equal(stored.compute(), dr.dtw.cdist(x, x, window=2), strict=True)
    assert attrs_of(stored) == attrs_of(x)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: dr.dtw.knn(x, x, k=5, exclude_self=True), ValueError, "5 rows, less one"),
        (lambda x: dr.dtw.knn(x[1:], x, exclude_self=True), ValueError, "use exclude_same"),
        (lambda x: dr.dtw.knn(x, x, exclude_same="speaker"), KeyError, "row_attrs"),
        (
            lambda x: dr.dtw.knn(x, x.with_row_attrs(key=range(5)), exclude_same="key"),
            TypeError,
            "one kind",
        ),
        (lambda x: dr.dtw.radius_neighbors(x, x, -1), ValueError, "radius of 0 or more"),
        (lambda x: dr.dtw.radius_neighbors(x, x, np.nan), ValueError, "radius of 0 or more"),
        (lambda x: dr.dtw.knn(x, x, exclude_self="key"), TypeError, "True or False"),
        (lambda x: dr.dtw.search([1, 2], x), TypeError, "Put one sequence in a list"),
        (lambda x: dr.dtw.matches(dask.delayed(list)(), x), TypeError, r"use x\[i : i \+ 1\]"),
        (lambda x: dr.dtw.paths(x, x, window=-1), ValueError, "window"),
    ],
)
def test_bad_options_are_refused(form, call, error, message):
    with pytest.raises(error, match=message):
        call(form(keyed(0, 5)))


def test_a_matrix_too_large_for_memory_says_its_size(device):
    with pytest.raises(MemoryError, match=r"store.* 3,725\.3 GiB"):
        dr.dtw.cdist(np.zeros((10**6, 1), np.float32))


@pytest.mark.gpu
def test_more_pairs_than_int32_counts():
    import cupy

    pool, rng = cupy.get_default_memory_pool(), np.random.default_rng(0)
    corpus, order = rng.standard_normal((100_000, 16), np.float32), rng.permutation(100_000)
    with dask.config.set({"distrag.device": "cuda"}):
        pool.free_all_blocks()
        before = pool.total_bytes()
        distances, indices = dr.dtw.knn(corpus[order], corpus, k=2)
        assert pool.total_bytes() - before < cupy.cuda.Device().mem_info[1] / 10
        assert np.array_equal(indices[:, 0], order)
        assert np.array_equal(distances[:, 1], dr.dtw.pairs(corpus[order], corpus[indices[:, 1]]))
        for window in (None, 2):
            matrix = dr.dtw.cdist(cupy.asarray(corpus[:47_000]), window=window)
            expected = oracles.cdist(corpus[46_990:47_000], corpus[:5], window=window)
            np.testing.assert_allclose(matrix[-10:, :5].get(), expected, rtol=1e-5)


def test_a_buffer_of_queries_may_be_filled_again_before_the_jobs_run(device):
    corpus = dr.from_ragged(dr.Ragged.from_rows([[0.0], [5.0], [9.0]]))
    queries, jobs = np.empty((1, 2)), []
    for queries[:] in (0, 5, 9):
        jobs.append(dr.dtw.knn(queries, corpus)[1])
    assert [job.compute().item() for job in jobs] == [0, 1, 2]
