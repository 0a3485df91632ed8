"""A user's program whose types mypy checks: neighbours under any measure, and error rates."""

from typing import Any, assert_type

from numpy.typing import NDArray

import distrag as dr


def in_memory(r: dr.Ragged, m: dr.CSR, array: NDArray[Any]) -> None:
    assert_type(dr.cdist(r, metric=dr.metrics.MSM(c=0.5, window=3)), NDArray[Any])
    assert_type(dr.pairs(array, m, metric="cosine"), NDArray[Any])
    assert_type(dr.knn(m, m, k=3, exclude_self=True).indices, NDArray[Any])
    assert_type(dr.radius_neighbors(m, m, 1.0), dr.CSR)
    tokens, vocabulary = dr.tokenize(["a b"])
    assert_type(vocabulary, list[str])
    assert_type(dr.error_counts(tokens, r).deletions, NDArray[Any])


def lazy(r: dr.Ragged, x: dr.RaggedCollection, m: dr.CSRCollection) -> None:
    assert_type(dr.cdist(m), dr.DenseCollection)
    assert_type(dr.pairs(r, x, metric=dr.metrics.Levenshtein()), dr.DenseCollection)
    assert_type(dr.knn(m, m).distances, dr.DenseCollection)
    assert_type(dr.radius_neighbors(r, x, 1.0, metric="twe"), dr.CSRCollection)
    assert_type(dr.tokenize(x, attr="words").tokens, dr.RaggedCollection)
    assert_type(dr.error_counts(r, x).insertions, dr.DenseCollection)
