"""Hold all four functions of a measure to one matrix."""

import dask
import numpy as np

import distrag as dr
from tests.dtw.expected import computed, nearest


def assert_all_agree(x, y, metric, expected, *, rtol, atol=0.0, k=3):
    """Check `cdist` against an oracle's matrix, and the other functions against `cdist`."""
    (matrix,) = computed(dr.cdist(x, y, metric=metric))
    np.testing.assert_allclose(matrix, expected, rtol=rtol, atol=atol)
    rows, radius = min(matrix.shape), np.median(matrix[np.isfinite(matrix)])
    diagonal, *found = computed(
        dr.pairs(y[:rows], x[:rows], metric=metric), *dr.knn(x, y, k=k, metric=metric)
    )
    np.testing.assert_array_equal(diagonal, matrix.diagonal())
    np.testing.assert_array_equal(found, nearest(matrix, k))
    (graph,) = dask.compute(dr.radius_neighbors(x, y, radius, metric=metric))
    graph = graph.to("cpu").to_scipy().tocoo()
    np.testing.assert_array_equal(graph.coords, np.nonzero(matrix <= radius))
    np.testing.assert_array_equal(graph.data, matrix[matrix <= radius])
    return matrix
