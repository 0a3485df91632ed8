"""The public DTW functions, apart from clustering.

`pairs`, `cdist`, `knn` and `radius_neighbors` are those of `distrag.pairwise`, under `DTW`.
"""

# A Dask array is also array-like, so the overloads for lazy batches overlap the last, and win.
# mypy: disable-error-code="overload-overlap"

from __future__ import annotations

from typing import Any, TypedDict, Unpack, overload

from numpy.typing import ArrayLike, NDArray

from distrag import pairwise
from distrag.arrays import CSR, Ragged
from distrag.device import device_of, using_device_of
from distrag.dtw import alignment, occurrences, tiles
from distrag.dtw.spans import WantedSpans
from distrag.dtw.subsequence import SearchResult, SubsequenceDTW
from distrag.graph import CSRCollection, DenseCollection, RaggedCollection
from distrag.metrics import DTW
from distrag.metrics.inputs import Batch, InMemory, Lazy, single_rows
from distrag.pairwise.arguments import Wanted, require_equal_row_counts
from distrag.pairwise.exclude_self import require_same_rows
from distrag.pairwise.job import home_of
from distrag.pairwise.top_k import KNNResult


# The keyword arguments that the overloads accept. Their defaults are in the implementations.
class _PathArgs(TypedDict, total=False):
    metric: str
    window: float | None


class _ValueArgs(_PathArgs, total=False):
    penalty: float
    root: bool
    normalize: bool


class _RankingArgs(TypedDict, total=False):
    metric: str
    root: bool
    normalize: bool
    exclude_self: bool
    exclude_same: str | None


class _KNNArgs(_RankingArgs, total=False):
    k: int
    window: float | None
    penalty: float


class _SearchArgs(_RankingArgs, total=False):
    k: int
    limit_slope: bool


class _MatchesArgs(_RankingArgs, total=False):
    k: int | None
    max_distance: float | None
    limit_slope: bool
    standardize: bool
    window: float | None


def distance(
    a: ArrayLike,
    b: ArrayLike,
    *,
    metric: str = "sqeuclidean",
    window: float | None = None,
    penalty: float = 0.0,
    root: bool = False,
    normalize: bool = False,
) -> float:
    """Return the DTW value of two sequences in memory.

    See `distrag.dtw` for the kinds of input, and for the options that the functions share.

    Examples
    --------
    >>> distance([9, 0, 3, 1, 4], [1, 0, 2, 7, 4, 4], metric="cityblock")
    13.0
    """
    measure = DTW(metric, window, penalty, root=root, normalize=normalize)
    return float(pairwise.pairs(*single_rows(a, b), measure)[0])


@overload
def pairs(x: Lazy, y: Batch, **kw: Unpack[_ValueArgs]) -> DenseCollection: ...
@overload
def pairs(x: Batch, y: Lazy, **kw: Unpack[_ValueArgs]) -> DenseCollection: ...
@overload
def pairs(x: InMemory, y: InMemory, **kw: Unpack[_ValueArgs]) -> NDArray[Any]: ...
def pairs(
    x: Batch,
    y: Batch,
    *,
    metric: str = "sqeuclidean",
    window: float | None = None,
    penalty: float = 0.0,
    root: bool = False,
    normalize: bool = False,
) -> Any:
    """Return the DTW value of each row of `x` against the same row of `y`: shape (rows,).

    See `distrag.dtw` for the kinds of input, and for the options that the functions share.
    """
    measure = DTW(metric, window, penalty, root=root, normalize=normalize)
    return pairwise.pairs(x, y, measure)


@overload
def paths(x: Lazy, y: Batch, **kw: Unpack[_PathArgs]) -> RaggedCollection: ...
@overload
def paths(x: Batch, y: Lazy, **kw: Unpack[_PathArgs]) -> RaggedCollection: ...
@overload
def paths(x: InMemory, y: InMemory, **kw: Unpack[_PathArgs]) -> Ragged: ...
def paths(x: Batch, y: Batch, *, metric: str = "sqeuclidean", window: float | None = None) -> Any:
    """Return the best path of each row of `x` against the same row of `y`, as ragged (i, j) steps.

    Ties are broken as in tslearn: traced back from its end, a path prefers the diagonal, and then
    ``i - 1``. A pair whose value is not finite has an empty path.

    See `distrag.dtw` for the kinds of input, and for the options that the functions share.

    Examples
    --------
    >>> paths([[0, 1, 0]], [[1, 0, 1]]).tolist()
    [[[0, 0], [0, 1], [1, 2], [2, 2]]]
    """
    x, y = pairwise.batches(x, y, measure := DTW(metric, window))
    require_equal_row_counts(x, y)
    return (alignment if isinstance(x, Ragged) else tiles).paths(x, y, measure)


@overload
def cdist(x: Lazy, y: Batch | None = None, **kw: Unpack[_ValueArgs]) -> DenseCollection: ...
@overload
def cdist(x: Batch, y: Lazy, **kw: Unpack[_ValueArgs]) -> DenseCollection: ...
@overload
def cdist(x: InMemory, y: InMemory | None = None, **kw: Unpack[_ValueArgs]) -> NDArray[Any]: ...
def cdist(
    x: Batch,
    y: Batch | None = None,
    *,
    metric: str = "sqeuclidean",
    window: float | None = None,
    penalty: float = 0.0,
    root: bool = False,
    normalize: bool = False,
) -> Any:
    """Return the DTW value of every row of `x` against every row of `y`: shape (len(x), len(y)).

    With no `y`, `x` is compared with itself, and each pair is computed once.

    See `distrag.dtw` for the kinds of input, and for the options that the functions share.

    Examples
    --------
    >>> cdist([[0, 1, 2], [1]], [[1, 3], [1, 1, 1]]).tolist()
    [[2.0, 2.0], [4.0, 0.0]]
    """
    measure = DTW(metric, window, penalty, root=root, normalize=normalize)
    return pairwise.cdist(x, y, measure)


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
    metric: str = "sqeuclidean",
    window: float | None = None,
    penalty: float = 0.0,
    root: bool = False,
    normalize: bool = False,
    exclude_self: bool = False,
    exclude_same: str | None = None,
) -> KNNResult[Any]:
    """Return each query's `k` nearest rows of `corpus`, as the named tuple (distances, indices).

    This is `distrag.knn` under DTW, which describes the result and the options to exclude rows. See
    `distrag.dtw` for the kinds of input, and for the options that the functions share.

    Examples
    --------
    >>> distances, indices = knn([[0, 1, 2]], [[5, 5], [0, 0, 1, 2], [1, 3]], k=2)
    >>> distances.tolist(), indices.tolist()
    ([[0.0, 2.0]], [[1, 2]])
    """
    measure = DTW(metric, window, penalty, root=root, normalize=normalize)
    wanted = Wanted(k, exclude_self, exclude_same)
    return KNNResult(*pairwise.nearest(queries, corpus, measure, wanted))


@overload
def search(
    queries: Lazy, corpus: Batch, **kw: Unpack[_SearchArgs]
) -> SearchResult[DenseCollection]: ...
@overload
def search(
    queries: Batch, corpus: Lazy, **kw: Unpack[_SearchArgs]
) -> SearchResult[DenseCollection]: ...
@overload
def search(
    queries: InMemory, corpus: InMemory, **kw: Unpack[_SearchArgs]
) -> SearchResult[NDArray[Any]]: ...
def search(
    queries: Batch,
    corpus: Batch,
    *,
    k: int = 1,
    metric: str = "sqeuclidean",
    limit_slope: bool = False,
    root: bool = False,
    normalize: bool = False,
    exclude_self: bool = False,
    exclude_same: str | None = None,
) -> SearchResult[Any]:
    """Find each query's best match inside each row of `corpus`, and return the `k` best rows.

    The result is the named tuple (distances, indices, starts, stops). Shapes, order, missing
    neighbours and the options to exclude rows are as in `knn`. A match is
    ``corpus[index][start:stop]``. It may have any length, unless `limit_slope` bounds it as in
    `matches`. It holds no frame with a NaN or an infinity. Of equally good matches in a row, the
    one that stops first is chosen. Where the distance is not finite, the span is empty.

    See `distrag.dtw` for the kinds of input, and for the options that the functions share.

    Examples
    --------
    >>> found = search([[1, 2]], [[5, 5], [0, 1, 2, 2, 0]])
    >>> found.indices.tolist(), found.starts.tolist(), found.stops.tolist()
    ([[1]], [[1]], [[3]])
    """
    wanted = Wanted(k, exclude_self, exclude_same)
    measure = SubsequenceDTW(metric, root=root, normalize=normalize, limit_slope=limit_slope)
    return SearchResult(*pairwise.nearest(queries, corpus, measure, wanted))


@overload
def matches(
    queries: Lazy, corpus: Batch, **kw: Unpack[_MatchesArgs]
) -> SearchResult[RaggedCollection]: ...
@overload
def matches(
    queries: Batch, corpus: Lazy, **kw: Unpack[_MatchesArgs]
) -> SearchResult[RaggedCollection]: ...
@overload
def matches(
    queries: InMemory, corpus: InMemory, **kw: Unpack[_MatchesArgs]
) -> SearchResult[Ragged]: ...
def matches(
    queries: Batch,
    corpus: Batch,
    *,
    k: int | None = None,
    max_distance: float | None = None,
    metric: str = "sqeuclidean",
    limit_slope: bool = True,
    standardize: bool = False,
    window: float | None = None,
    root: bool = False,
    normalize: bool = False,
    exclude_self: bool = False,
    exclude_same: str | None = None,
) -> SearchResult[Any]:
    """Find every occurrence of each query in the rows of `corpus`, any number to a row.

    The result is the named tuple (distances, indices, starts, stops). Each is ragged, with a row
    for each query, best match first. A match is ``corpus[index][start:stop]``. One query's matches
    share no frame, and hold no frame with a NaN or an infinity.

    Parameters
    ----------
    k, max_distance
        Keep the `k` best matches, those up to `max_distance`, or the `k` best of those. Without
        `k`, a `max_distance` that matches nearly everything raises `ValueError`.
    limit_slope
        Whether a match must have from half to twice the query's length, and keep near its pace
        throughout. Otherwise it may have any length, even a single frame.
    standardize
        Whether to compare spans of exactly the query's length, after giving each channel of the
        query and of each span mean 0 and variance 1. `limit_slope` then has no effect.
    window
        With `standardize`, the band within which a span may be warped.
    exclude_self, exclude_same
        As in `knn`.

    Notes
    -----
    See `distrag.dtw` for the kinds of input, and for the options that the functions share.

    Examples
    --------
    >>> found = matches([[1, 4, 7]], [[1, 4, 7, 9, 1, 5, 7], [9, 9]], max_distance=2)
    >>> [field.tolist() for field in found]
    [[[0.0, 1.0]], [[0, 0]], [[0, 4]], [[3, 7]]]
    """
    measure = SubsequenceDTW(
        metric,
        window,
        limit_slope=limit_slope,
        standardize=standardize,
        root=root,
        normalize=normalize,
    )
    x, y = pairwise.batches(queries, corpus, measure)
    wanted = WantedSpans.checked(
        x, y, k=k, max_distance=max_distance, exclude_self=exclude_self, exclude_same=exclude_same
    )
    if not isinstance(x, Ragged):
        return SearchResult(*tiles.matches(x, y, measure, wanted))
    if exclude_self:
        require_same_rows(x, y)
    found, fields = occurrences.find(x, y, measure, wanted), range(len(SearchResult._fields))
    results = (found.result(field, wanted)._labelled(x.row_attrs) for field in fields)
    with using_device_of(home := home_of(x, y)):
        return SearchResult(*(result.to(device_of(home)) for result in results))


@overload
def radius_neighbors(
    queries: Lazy, corpus: Batch, radius: float, **kw: Unpack[_ValueArgs]
) -> CSRCollection: ...
@overload
def radius_neighbors(
    queries: Batch, corpus: Lazy, radius: float, **kw: Unpack[_ValueArgs]
) -> CSRCollection: ...
@overload
def radius_neighbors(
    queries: InMemory, corpus: InMemory, radius: float, **kw: Unpack[_ValueArgs]
) -> CSR: ...
def radius_neighbors(
    queries: Batch,
    corpus: Batch,
    radius: float,
    *,
    metric: str = "sqeuclidean",
    window: float | None = None,
    penalty: float = 0.0,
    root: bool = False,
    normalize: bool = False,
) -> Any:
    """Return the entries of `cdist` that are at most `radius`, as a `CSR` or a `CSRCollection`.

    Distances of 0 are stored explicitly, so scikit-learn accepts the result's ``to_scipy()`` as a
    precomputed neighbours graph.

    See `distrag.dtw` for the kinds of input, and for the options that the functions share.

    Examples
    --------
    >>> graph = radius_neighbors([[0, 1]], [[0, 0, 1], [9], [0, 2]], 1.0)
    >>> graph.indices.tolist(), graph.data.tolist()
    ([0, 2], [0.0, 1.0])
    """
    measure = DTW(metric, window, penalty, root=root, normalize=normalize)
    return pairwise.within(queries, corpus, measure, radius)
