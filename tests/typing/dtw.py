"""A user's program whose types mypy checks: DTW on batches in memory and on collections."""

from typing import Any, assert_type

import dask.array as da
from numpy.typing import NDArray

import distrag as dr


def in_memory(r: dr.Ragged, array: NDArray[Any]) -> None:
    assert_type(dr.dtw.distance([1, 2], [1, 3]), float)
    assert_type(dr.dtw.cdist(r), NDArray[Any])
    assert_type(dr.dtw.cdist([[0, 1], [2]], r, window=0.1), NDArray[Any])
    assert_type(dr.dtw.pairs(array, r, root=True), NDArray[Any])
    assert_type(dr.dtw.paths(r, r), dr.Ragged)
    assert_type(dr.dtw.radius_neighbors(r, r, 1.0), dr.CSR)
    _, indices = dr.dtw.knn(array, r, k=3)
    assert_type(indices, NDArray[Any])
    assert_type(dr.dtw.search(r, r).stops, NDArray[Any])
    assert_type(dr.dtw.matches(r, r, max_distance=1).stops, dr.Ragged)
    assert_type(dr.dtw.kmeans(r, 2).centres, dr.Ragged)


def lazy(r: dr.Ragged, x: dr.RaggedCollection, array: da.Array) -> None:
    assert_type(dr.dtw.cdist(x), dr.DenseCollection)
    assert_type(dr.dtw.cdist(array, r), dr.DenseCollection)
    assert_type(dr.dtw.pairs(r, x), dr.DenseCollection)
    assert_type(dr.dtw.paths(x, r), dr.RaggedCollection)
    assert_type(dr.dtw.radius_neighbors(r, x, radius=1.0), dr.CSRCollection)
    assert_type(dr.dtw.knn(queries=[[0, 1]], corpus=x, k=3).distances, dr.DenseCollection)
    *_, stops = dr.dtw.search(x, x, exclude_self=True)
    assert_type(stops, dr.DenseCollection)
    assert_type(dr.dtw.matches(r, x, k=3).starts, dr.RaggedCollection)


def mistakes(r: dr.Ragged) -> None:
    dr.dtw.search(r, r, window=3)  # type: ignore[call-overload]
