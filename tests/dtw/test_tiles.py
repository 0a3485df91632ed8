"""DTW on collections, which must equal DTW in memory to the bit however the work is cut."""

import pickle

import dask
import numpy as np
import pytest

import distrag as dr
from distrag.graph.runtime import calls, workers
from distrag.pairwise import tiles, tiling
from tests import oracles
from tests.dtw.expected import nearest
from tests.samples import assert_close, attrs_of, keyed, series


@pytest.fixture(params=[1, 7, 60])
def tile_count(request, set_tile_count, monkeypatch):
    monkeypatch.setattr(calls, "MERGE_FAN_IN", 3)
    set_tile_count(request.param)


SOURCES = {
    "in memory": lambda r, path: r,
    "empty partitions": lambda r, path: dr.from_ragged(
        r, divisions=[0, 0, 4, 4, 5, len(r), len(r)]
    ),
    "stored": lambda r, path: dr.from_ragged(r, npartitions=3).to_zarr(path),
    "reversed": lambda r, path: dr.from_ragged(r[::-1], npartitions=2).to_zarr(path)[::-1],
    "unknown sizes": lambda r, path: dr.from_ragged(r, npartitions=4).map_partitions(lambda p: p),
}


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("in memory", "stored"),
        ("stored", "in memory"),
        ("empty partitions", "empty partitions"),
        ("reversed", "unknown sizes"),
        ("unknown sizes", "reversed"),
    ],
)
def test_lazy_equals_in_memory(device, tile_count, left, right):
    a, b = keyed(0, 21, (2,)), keyed(1, 21, (2,))
    x, y = SOURCES[left](a, "x.zarr"), SOURCES[right](b, "y.zarr")
    options = {"metric": "cityblock", "window": 2, "root": True}
    matrix = dr.dtw.cdist(a, b, **options)
    assert_close(matrix, oracles.cdist(list(a), list(b), **options))

    lazy = dr.dtw.cdist(x, y, **options), dr.dtw.pairs(x, y, **options)
    lazy += dr.dtw.knn(x, y, k=5, **options)
    expected = matrix, matrix.diagonal(), *nearest(matrix, 5)
    for result, computed, array in zip(lazy, dask.compute(*lazy), expected, strict=True):
        np.testing.assert_array_equal(computed, array, strict=True)
        assert (result.shape, result.dtype) == (array.shape, array.dtype)
    assert attrs_of(lazy[0]) == attrs_of(lazy[3]) == attrs_of(a)


def test_sides_with_no_rows(device):
    x = dr.from_ragged(keyed(2, 4))
    assert dr.dtw.cdist(x, x[:0]).compute().shape == (4, 0)
    assert dr.dtw.cdist(x[:0], x).compute().shape == (0, 4)
    assert dr.dtw.knn(x[:0], x, k=2)[1].compute().shape == (0, 2)
    assert dr.dtw.pairs(x[:0], x[:0]).compute().shape == (0,)


def test_a_distance_matrix_is_partitioned_by_its_own_size(device):
    r = keyed(3, 50)
    with dask.config.set({"distrag.partition-size": 2000}):
        matrix = dr.dtw.cdist(dr.from_ragged(r, npartitions=1), r)
    assert np.diff(matrix.divisions).max() * 50 * 4 <= 2000
    np.testing.assert_array_equal(matrix.to_zarr("d.zarr").compute(), dr.dtw.cdist(r, r))


def test_a_costly_side_is_made_once(tile_count):
    rows, loaded = series(4, [9] * 12), []

    def load(index):
        loaded.append(index)
        return rows[index]

    x = dr.from_map(load, range(12), npartitions=3, meta=dr.Ragged.from_rows(rows))
    results = dr.dtw.knn(x, x.standardize(), k=2)
    assert loaded == []
    dask.compute(*results)
    assert sorted(loaded) == list(range(12))


def test_a_results_attributes_take_no_tile(read):
    r = dr.Ragged.from_rows(series(4, [9] * 12), row_attrs={"n": np.arange(12)})
    x, dtw = dr.from_ragged(r, npartitions=3).to_zarr("x.zarr"), dr.dtw
    results = [*dtw.knn(x, x), dtw.cdist(x), dtw.cdist(x, x), dtw.pairs(x, x), dtw.paths(x, x)]
    results.append(dtw.radius_neighbors(x, x, 1))

    def check_attributes():
        for result in results:
            assert result[2:].row_attrs["n"].tolist() == list(range(2, 12))

    assert set(read(check_attributes)) == {"row_attr"}


ALL_PAIRS = {
    "self": dr.dtw.cdist,
    "cdist": lambda x: dr.dtw.cdist(x, x),
    "knn": lambda x: dr.dtw.knn(x, x).indices,
    "radius": lambda x: dr.dtw.radius_neighbors(x, x, 1),
}


@pytest.mark.parametrize("function", ALL_PAIRS.values(), ids=ALL_PAIRS)
def test_tiles_are_made_only_for_the_partitions_that_are_asked_for(function, monkeypatch):
    r = dr.Ragged.from_rows(series(9, [50] * 400), row_attrs={"n": np.arange(400)})
    x, made, init = dr.from_ragged(r, npartitions=100), [], calls.Call.__init__
    monkeypatch.setattr(calls.Call, "__init__", lambda *a, **k: made.append(1) or init(*a, **k))
    with dask.config.set({"distrag.partition-size": 900}):
        result = function(x)
    assert len(result) == len(r)
    assert len(made) < 2 * x.npartitions + 10  # Two for each partition find its rows' lengths.
    assert result.row_attrs["n"].tolist() == list(range(len(r)))
    assert len(result[:1].compute()) == 1
    assert len(made) < 10 * len(r)


@pytest.mark.parametrize("function", ALL_PAIRS.values(), ids=ALL_PAIRS)
def test_tiles_keep_the_annotations_of_the_call_and_survive_pickling(function, set_tile_count):
    set_tile_count(4)
    x = dr.from_ragged(dr.Ragged.from_rows(series(9, [5] * 8)), npartitions=2)
    with dask.annotate(retries=3):
        result = function(x)
    assert len(pickle.loads(pickle.dumps(result)).compute()) == 8
    every = calls.inputs_first([result._plan.call(0)])
    of_tiles = [call for call in every if call.key[0].endswith("-dtw")]
    assert of_tiles
    assert all(call.annotations == {"retries": 3} for call in of_tiles)


def cells_of_tiles(monkeypatch, x, y):
    cells, knn = [], tiles.in_memory.nearest

    def counted(queries, corpus, *options):
        cells.append(len(queries.values) * len(corpus.values))
        return knn(queries, corpus, *options)

    monkeypatch.setattr(tiles.in_memory, "nearest", counted)
    dask.compute(*dr.dtw.knn(x, y))
    return cells


def test_tiles_are_even_although_partitions_are_not(monkeypatch, set_tile_count):
    set_tile_count(16)
    corpus = dr.Ragged.from_rows(series(5, [5] * 400 + [100] * 200))
    stored = dr.from_ragged(corpus, divisions=[*range(0, 400, 10), 400, 600]).to_zarr("c.zarr")
    queries = dr.Ragged.from_rows(series(6, [30] * 50))
    cells = cells_of_tiles(monkeypatch, queries, stored)
    assert sum(cells) == len(queries.values) * len(corpus.values)
    assert 12 <= len(cells) <= 24
    assert max(cells) < 1.5 * np.mean(cells)


def test_one_small_partition_gives_every_thread_a_tile(monkeypatch):
    x = dr.from_ragged(dr.Ragged.from_rows(series(7, [100] * 60)), npartitions=1)
    with dask.config.set(num_workers=8):
        assert len(cells_of_tiles(monkeypatch, x, x)) >= 8


def test_partitions_of_guessed_size_are_not_joined(monkeypatch):
    x = dr.from_map(np.ones, [3] * 12, meta=dr.Ragged.from_rows([[1.0]]), npartitions=6)
    assert len(cells_of_tiles(monkeypatch, [[1.0]], x)) >= 6


def test_pairs_are_cut_by_their_cells(set_tile_count):
    set_tile_count(8)
    r = dr.Ragged.from_rows(series(8, [5] * 500 + [200] * 40))
    x = dr.from_ragged(r).to_zarr("x.zarr")
    cells = np.add.reduceat(r.lengths() ** 2, dr.dtw.pairs(x, x).divisions[:-1])
    assert cells.max() < 1.5 * cells.mean()


@pytest.mark.parametrize(
    ("on_gpus", "channels", "expected"), [(False, 768, 16), (True, 13, 16), (True, 768, 4)]
)
def test_only_wide_frames_on_gpus_get_fewer_tiles(monkeypatch, on_gpus, channels, expected):
    monkeypatch.setattr(workers, "all_use_gpus", lambda device: on_gpus)
    with dask.config.set(num_workers=2):
        assert tiling.tile_count(1 << 36, channels) == expected
