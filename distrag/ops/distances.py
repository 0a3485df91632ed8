"""Distances and neighbours under any measure."""

# A Dask array is also array-like, so the overloads for lazy batches overlap the last, and win.
# mypy: disable-error-code="overload-overlap"

from __future__ import annotations

from typing import Any, Generic, NamedTuple, TypeAlias, TypedDict, TypeVar, Unpack, overload

from numpy.typing import NDArray

from distrag import pairwise
from distrag.arrays import CSR
from distrag.arrays.methods.backend import run
from distrag.arrays.steps import Effect, Step
from distrag.graph import CSRCollection, DenseCollection
from distrag.metrics import Levenshtein, Measure, inputs
from distrag.metrics.levenshtein import count_errors
from distrag.metrics.names import as_measure
from distrag.pairwise.arguments import Wanted
from distrag.pairwise.top_k import KNNResult

InMemory: TypeAlias = inputs.InMemory | CSR
Lazy: TypeAlias = inputs.Lazy | CSRCollection
Batch: TypeAlias = InMemory | Lazy
Metric: TypeAlias = str | Measure

_Counts = TypeVar("_Counts")


class _KNNArgs(TypedDict, total=False):
    k: int
    metric: Metric
    exclude_self: bool
    exclude_same: str | None


class ErrorCounts(NamedTuple, Generic[_Counts]):
    """The results of `error_counts`: int64 arrays or lazy collections, of the shape (rows,)."""

    substitutions: _Counts
    deletions: _Counts
    insertions: _Counts


@overload
def cdist(x: Lazy, y: Batch | None = None, *, metric: Metric = ...) -> DenseCollection: ...
@overload
def cdist(x: Batch, y: Lazy, *, metric: Metric = ...) -> DenseCollection: ...
@overload
def cdist(x: InMemory, y: InMemory | None = None, *, metric: Metric = ...) -> NDArray[Any]: ...
def cdist(x: Batch, y: Batch | None = None, *, metric: Metric = "euclidean") -> Any:
    """Return the distance of every row of `x` from every row of `y`: shape (len(x), len(y)).

    With no `y`, `x` is compared with itself, in about half the time. If either batch is lazy, so is
    the result.

    `metric` is ``"euclidean"``, ``"sqeuclidean"`` or ``"cosine"`` for dense and sparse rows, and a
    measure from `distrag.metrics` for sequences and tokens.

    Examples
    --------
    >>> cdist([[0, 0], [3, 4]]).tolist()
    [[0.0, 5.0], [5.0, 0.0]]
    """
    return pairwise.cdist(x, y, as_measure(metric))


@overload
def pairs(x: Lazy, y: Batch, *, metric: Metric = ...) -> DenseCollection: ...
@overload
def pairs(x: Batch, y: Lazy, *, metric: Metric = ...) -> DenseCollection: ...
@overload
def pairs(x: InMemory, y: InMemory, *, metric: Metric = ...) -> NDArray[Any]: ...
def pairs(x: Batch, y: Batch, *, metric: Metric = "euclidean") -> Any:
    """Return the distance of each row of `x` from the same row of `y`. See `cdist` for `metric`."""
    return pairwise.pairs(x, y, as_measure(metric))


@overload
def knn(queries: Lazy, corpus: Batch, **kw: Unpack[_KNNArgs]) -> KNNResult[DenseCollection]: ...
@overload
def knn(queries: Batch, corpus: Lazy, **kw: Unpack[_KNNArgs]) -> KNNResult[DenseCollection]: ...
@overload
def knn(queries: InMemory, corpus: InMemory, **kw: Unpack[_KNNArgs]) -> KNNResult[NDArray[Any]]: ...
def knn(
    queries: Batch,
    corpus: Batch,
    *,
    k: int = 1,
    metric: Metric = "euclidean",
    exclude_self: bool = False,
    exclude_same: str | None = None,
) -> KNNResult[Any]:
    """Return each query's `k` nearest rows of `corpus`, as the named tuple (distances, indices).

    Both have the shape (queries, k), nearest first, and ties go to the lower row. If they are lazy,
    pass both to one ``dask.compute``, so that they share the work. See `cdist` for `metric`.

    With `exclude_self`, the queries must be the corpus, and query i is not matched with row i. With
    `exclude_same`, the name of a row attribute, a query is not matched with rows that have the same
    value of that attribute.

    If fewer than `k` rows are at a finite distance from a query, the remaining indices are
    ``len(corpus)``, as in SciPy's ``KDTree``, and their distances are infinity or NaN.

    Examples
    --------
    >>> points = [[0, 0], [3, 4], [3, 5]]
    >>> distances, indices = knn(points, points, exclude_self=True)
    >>> distances.tolist(), indices.tolist()
    ([[5.0], [1.0], [1.0]], [[1], [2], [1]])
    """
    wanted = Wanted(k, exclude_self, exclude_same)
    return KNNResult(*pairwise.nearest(queries, corpus, as_measure(metric), wanted))


@overload
def radius_neighbors(
    queries: Lazy, corpus: Batch, radius: float, *, metric: Metric = ...
) -> CSRCollection: ...
@overload
def radius_neighbors(
    queries: Batch, corpus: Lazy, radius: float, *, metric: Metric = ...
) -> CSRCollection: ...
@overload
def radius_neighbors(
    queries: InMemory, corpus: InMemory, radius: float, *, metric: Metric = ...
) -> CSR: ...
def radius_neighbors(
    queries: Batch, corpus: Batch, radius: float, *, metric: Metric = "euclidean"
) -> Any:
    """Return the entries of `cdist` that are at most `radius`, as a `CSR` or a `CSRCollection`.

    Distances of 0 are stored explicitly, so scikit-learn accepts the result's ``to_scipy()`` as a
    precomputed neighbours graph.
    """
    return pairwise.within(queries, corpus, as_measure(metric), radius)


@overload
def error_counts(reference: Lazy, hypothesis: Batch) -> ErrorCounts[DenseCollection]: ...
@overload
def error_counts(reference: Batch, hypothesis: Lazy) -> ErrorCounts[DenseCollection]: ...
@overload
def error_counts(reference: InMemory, hypothesis: InMemory) -> ErrorCounts[NDArray[Any]]: ...
def error_counts(reference: Batch, hypothesis: Batch) -> ErrorCounts[Any]:
    """Return the named tuple (substitutions, deletions, insertions) of each pair of rows of tokens.

    They add up to the Levenshtein distance, and are split as in Kaldi's ``compute-wer``. Rows are
    paired by position. If both sides have keys, and those differ, it raises `ValueError`; `align`
    pairs rows by key.

    Examples
    --------
    >>> [count.tolist() for count in error_counts([[1, 2, 3], [4]], [[1, 9], [4, 4]])]
    [[1, 0], [1, 0], [0, 1]]
    """
    x, y = Levenshtein()._rows(reference, hypothesis)
    if not (x._is_lazy or y._is_lazy) and len(x) != len(y):
        raise ValueError(
            f"Expected equally many rows on both sides, got {len(x)} and {len(y)}. Give a missing "
            "hypothesis as an empty text, so that it counts as deletions."
        )
    counts = run(Step(Effect.SUMMARY, count_errors, is_shared=True), x, y)
    return ErrorCounts(*(counts[:, kind] for kind in range(3)))
