"""The public functions on pairs of rows. Each checks its arguments, and runs now or plans."""

from __future__ import annotations

from typing import Any

from numpy.typing import ArrayLike

from distrag.arrays import Ragged
from distrag.dtw import alignment, blocks, neighbours, symmetric, tiles
from distrag.dtw.arguments import Options, Wanted, check_radius, check_same_rows
from distrag.dtw.exclude_self import require_own_rows
from distrag.dtw.inputs import Batch, batches, single_rows


def distance(
    a: ArrayLike,
    b: ArrayLike,
    *,
    metric: str = "sqeuclidean",
    window: float | None = None,
    root: bool = False,
    normalize: bool = False,
) -> float:
    """Return the value of two sequences.

    See `distrag.dtw` for the kinds of input, and for the options that the functions share.

    Examples
    --------
    >>> distance([9, 0, 3, 1, 4], [1, 0, 2, 7, 4, 4], metric="cityblock")
    13.0
    """
    options = Options(metric, window, root, normalize)
    return float(blocks.pairs(*single_rows(a, b), options)[0])


def pairs(
    x: Batch,
    y: Batch,
    *,
    metric: str = "sqeuclidean",
    window: float | None = None,
    root: bool = False,
    normalize: bool = False,
) -> Any:
    """Return the value of each row of `x` against the same row of `y`: shape (rows,).

    See `distrag.dtw` for the kinds of input, and for the options that the functions share.
    """
    options = Options(metric, window, root, normalize)
    x, y = batches(x, y)
    check_same_rows(x, y)
    return (blocks if isinstance(x, Ragged) else tiles).pairs(x, y, options)


def paths(x: Batch, y: Batch, *, metric: str = "sqeuclidean", window: float | None = None) -> Any:
    """Return the best path of each row of `x` against the same row of `y`, as ragged (i, j) steps.

    Traced back from its end, a path takes the diagonal in a tie, and then ``i - 1``, as in tslearn.
    A pair whose value is not finite has an empty path.

    See `distrag.dtw` for the kinds of input, and for the options that the functions share.

    Examples
    --------
    >>> paths([[0, 1, 0]], [[1, 0, 1]]).tolist()
    [[[0, 0], [0, 1], [1, 2], [2, 2]]]
    """
    options = Options(metric, window)
    x, y = batches(x, y)
    check_same_rows(x, y)
    return (alignment if isinstance(x, Ragged) else tiles).paths(x, y, options)


def cdist(
    x: Batch,
    y: Batch | None = None,
    *,
    metric: str = "sqeuclidean",
    window: float | None = None,
    root: bool = False,
    normalize: bool = False,
) -> Any:
    """Return the value of every row of `x` against every row of `y`: shape (len(x), len(y)).

    With no `y`, it is `x` against itself, and each pair is computed once.

    See `distrag.dtw` for the kinds of input, and for the options that the functions share.

    Examples
    --------
    >>> cdist([[0, 1, 2], [1]], [[1, 3], [1, 1, 1]]).tolist()
    [[2.0, 2.0], [4.0, 0.0]]
    """
    options = Options(metric, window, root, normalize)
    left, right = batches(x, x if y is None else y)
    if y is not None or not len(left):
        return (blocks if isinstance(left, Ragged) else tiles).cdist(left, right, options)
    if isinstance(left, Ragged):
        return blocks.self_cdist(left, options)
    return symmetric.cdist(left, options)


def knn(
    queries: Batch,
    corpus: Batch,
    *,
    k: int = 1,
    metric: str = "sqeuclidean",
    window: float | None = None,
    root: bool = False,
    normalize: bool = False,
    exclude_self: bool = False,
    exclude_same: str | None = None,
) -> tuple[Any, ...]:
    """Return the distances to each query's `k` nearest rows of `corpus`, and those rows' indices.

    Both have the shape (queries, k), nearest first, and ties go to the lower row. Pass lazy results
    to one ``dask.compute``, so that they share the work.

    With `exclude_self`, the queries must be the corpus, and query i is not matched with row i. With
    `exclude_same`, the name of an attribute, a query is not matched with rows that share its value.

    If fewer than `k` rows are at a finite distance from a query, the remaining indices are
    ``len(corpus)``, as in SciPy's ``KDTree``, and their distances are infinity or NaN.

    See `distrag.dtw` for the kinds of input, and for the options that the functions share.

    Examples
    --------
    >>> distances, indices = knn([[0, 1, 2]], [[5, 5], [0, 0, 1, 2], [1, 3]], k=2)
    >>> distances.tolist(), indices.tolist()
    ([[0.0, 2.0]], [[1, 2]])
    """
    options = Options(metric, window, root, normalize)
    return _nearest(queries, corpus, options, Wanted(k, exclude_self, exclude_same))


def search(
    queries: Batch,
    corpus: Batch,
    *,
    k: int = 1,
    metric: str = "sqeuclidean",
    root: bool = False,
    normalize: bool = False,
    exclude_self: bool = False,
    exclude_same: str | None = None,
) -> tuple[Any, ...]:
    """Find each query's best match inside each row of `corpus`, and return the `k` best rows.

    The results are the distances, the indices, the starts and the stops, and are as those of `knn`.
    A match is ``corpus[index][start:stop]``, of any length; in a tie, it is the one that stops
    first. Where the distance is not finite, the span is empty.

    See `distrag.dtw` for the kinds of input, and for the options that the functions share.

    Examples
    --------
    >>> [found.tolist() for found in search([[1, 2]], [[5, 5], [0, 1, 2, 2, 0]])]
    [[[0.0]], [[1]], [[1]], [[3]]]
    """
    wanted = Wanted(k, exclude_self, exclude_same, spans=True)
    return _nearest(queries, corpus, Options(metric, None, root, normalize), wanted)


def radius_neighbors(
    queries: Batch,
    corpus: Batch,
    radius: float,
    *,
    metric: str = "sqeuclidean",
    window: float | None = None,
    root: bool = False,
    normalize: bool = False,
) -> Any:
    """Return the entries of `cdist` that are at most `radius`, as a `CSR` or a `CSRCollection`.

    A distance of 0 is stored. scikit-learn takes ``to_scipy()`` as a precomputed graph.

    See `distrag.dtw` for the kinds of input, and for the options that the functions share.

    Examples
    --------
    >>> graph = radius_neighbors([[0, 1]], [[0, 0, 1], [9], [0, 2]], 1.0)
    >>> graph.indices.tolist(), graph.data.tolist()
    ([0, 2], [0.0, 1.0])
    """
    options, radius = Options(metric, window, root, normalize), check_radius(radius)
    queries, corpus = batches(queries, corpus)
    return (neighbours if isinstance(queries, Ragged) else tiles).within(
        queries, corpus, options, radius
    )


def _nearest(queries: Batch, corpus: Batch, options: Options, wanted: Wanted) -> tuple[Any, ...]:
    x, y = batches(queries, corpus)
    wanted.check(x, y)
    if isinstance(x, Ragged):
        if wanted.exclude_self:
            require_own_rows(x, y)
        return neighbours.nearest(x, y, options, wanted).results(wanted)
    return tiles.nearest(x, y, options, wanted)
