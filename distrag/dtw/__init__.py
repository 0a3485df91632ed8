"""Dynamic time warping between ragged batches of sequences, in memory or lazily.

The value of a pair is the least sum of local costs over paths with the steps (1, 0), (0, 1) and
(1, 1). A sequence is (time,) or (time, channels). The work runs on the device that the setting
``distrag.device`` names, in float64 if either side is float64 and else in float32.

A batch is a `Ragged`, a `RaggedCollection`, a list of sequences, or an array of sequences of equal
length. If either batch is lazy the result is lazy, and unknown sizes are resolved first. Otherwise
it is an array: on the GPU if either batch is, and else on the host.

Every function takes these options:

metric
    The local cost, under SciPy's name: ``"sqeuclidean"``, ``"euclidean"``, ``"cityblock"`` or
    ``"cosine"``.
window
    The radius of a band around the diagonal, widened by the difference in length. An int is cells,
    and a float is that fraction of the pair's longer length, rounded up.
root
    Whether to take the square root of the value, as tslearn and dtaidistance do.
"""

from __future__ import annotations

from typing import Any

from numpy.typing import ArrayLike

from distrag.arrays import Ragged
from distrag.dtw import blocks, tiles
from distrag.dtw.arguments import Batch, Options, batches, check_k, check_same_rows, check_sequence

__all__ = ["cdist", "distance", "knn", "pairs"]


def distance(
    a: ArrayLike,
    b: ArrayLike,
    *,
    metric: str = "sqeuclidean",
    window: float | None = None,
    root: bool = False,
) -> float:
    """Return the value of two sequences.

    Examples
    --------
    >>> distance([9, 0, 3, 1, 4], [1, 0, 2, 7, 4, 4], metric="cityblock")
    13.0
    """
    check_sequence(a)
    check_sequence(b)
    return float(pairs([a], [b], metric=metric, window=window, root=root)[0])


def pairs(
    x: Batch,
    y: Batch,
    *,
    metric: str = "sqeuclidean",
    window: float | None = None,
    root: bool = False,
) -> Any:
    """Return the value of each row of `x` against the same row of `y`: shape (rows,)."""
    options = Options(metric, window, root)
    x, y = batches(x, y)
    check_same_rows(x, y)
    return (blocks if isinstance(x, Ragged) else tiles).pairs(x, y, options)


def cdist(
    x: Batch,
    y: Batch,
    *,
    metric: str = "sqeuclidean",
    window: float | None = None,
    root: bool = False,
) -> Any:
    """Return the value of every row of `x` against every row of `y`: shape (len(x), len(y)).

    Examples
    --------
    >>> cdist([[0, 1, 2], [1]], [[1, 3], [1, 1, 1]]).tolist()
    [[2.0, 2.0], [4.0, 0.0]]
    """
    options = Options(metric, window, root)
    x, y = batches(x, y)
    return (blocks if isinstance(x, Ragged) else tiles).cdist(x, y, options)


def knn(
    queries: Batch,
    corpus: Batch,
    *,
    k: int = 1,
    metric: str = "sqeuclidean",
    window: float | None = None,
    root: bool = False,
) -> tuple[Any, Any]:
    """Return the distances to each query's `k` nearest rows of `corpus`, and those rows' indices.

    Both have the shape (queries, k), nearest first. Ties go to the lower row, and NaN ranks last.
    Pass lazy results to one ``dask.compute``, so that they share the work.

    Examples
    --------
    >>> distances, indices = knn([[0, 1, 2]], [[5, 5], [0, 0, 1, 2], [1, 3]], k=2)
    >>> distances.tolist(), indices.tolist()
    ([[0.0, 2.0]], [[1, 2]])
    """
    options = Options(metric, window, root)
    queries, corpus = batches(queries, corpus)
    k = check_k(k, len(corpus))
    if isinstance(queries, Ragged):
        nearest = blocks.knn(queries, corpus, k, options)
        return nearest.distances, nearest.indices
    return tiles.knn(queries, corpus, k, options)
