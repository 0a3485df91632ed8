"""Slow, obvious versions of what distrag computes. They share no code with it."""

import math
from fractions import Fraction

import numba
import numpy as np


def local_costs(a, b, metric):
    """Return the cost of pairing each frame of `a` with each frame of `b`."""
    a, b = (np.asarray(s, np.float64).reshape(len(s), -1) for s in (a, b))
    if metric == "cosine":
        a_norms, b_norms = (np.linalg.norm(s, axis=1) for s in (a, b))
        norms = np.outer(a_norms, b_norms)
        costs = np.clip(1 - a @ b.T / np.where(norms == 0, 1, norms), 0, 2)
        costs[np.outer(a_norms == 0, b_norms == 0)] = 0
        return costs
    if metric == "hypot":
        return np.sqrt((a[:, None] ** 2 + b[None] ** 2).sum(axis=2))
    differences = a[:, None] - b[None]
    if metric == "cityblock":
        return np.abs(differences).sum(axis=2)
    squares = (differences**2).sum(axis=2)
    return {"sqeuclidean": squares, "euclidean": np.sqrt(squares)}[metric]


@numba.njit(cache=True)
def table_of(costs, radius, starts_anywhere=False):
    """Return the DTW table of least path costs, with a border in row 0 and column 0."""
    n, m = costs.shape
    table = np.full((n + 1, m + 1), np.inf)
    table[0, : m + 1 if starts_anywhere else 1] = 0
    for i in range(n):
        for j in range(m):
            if -radius - max(0, n - m) <= j - i <= radius + max(0, m - n):
                table[i + 1, j + 1] = costs[i, j] + min(
                    table[i, j], table[i, j + 1], table[i + 1, j]
                )
    return table


def traced(table, j, starts_anywhere=False):
    """Follow a table back from column j of its last row: diagonal first, then up, then left."""
    path = [(len(table) - 1, j)]
    while path[-1][0] > 1 or not (starts_anywhere or path[-1][1] == 1):
        i, j = path[-1]
        path.append(min([(i - 1, j - 1), (i - 1, j), (i, j - 1)], key=table.__getitem__))
    return [[i - 1, j - 1] for i, j in reversed(path)]


def path(a, b, metric="sqeuclidean", window=None):
    """Return the best warping path, as pairs of frame numbers."""
    if not len(a) or not np.isfinite(dtw(a, b, metric, window)):
        return []
    return traced(table_of(local_costs(a, b, metric), radius_of(a, b, window)), len(b))


def best_match(query, row, metric="sqeuclidean"):
    """Return the cost, start and stop of the span of `row` that best matches `query`."""
    if not (len(query) and len(row) and np.isfinite(query).all() and np.isfinite(row).all()):
        return dtw(query, row), 0, 0
    table = table_of(local_costs(query, row, metric), len(query) + len(row), True)
    stop = int(table[-1].argmin())
    return table[-1, stop], traced(table, stop, True)[0][1], stop


def radius_of(a, b, window):
    """Return a window in frames. A float is a fraction of the longer sequence."""
    longer = max(len(a), len(b))
    if isinstance(window, float):
        return math.ceil(Fraction(str(window)) * longer)
    return longer if window is None else window


def dtw(a, b, metric="sqeuclidean", window=None, root=False, normalize=False):
    if np.isnan(a).any() or np.isnan(b).any():
        return math.nan
    if len(a) == len(b) == 0:
        return 0.0
    if len(a) == 0 or len(b) == 0 or np.isinf(a).any() or np.isinf(b).any():
        return math.inf
    value = table_of(local_costs(a, b, metric), radius_of(a, b, window))[-1, -1]
    value = value / (len(a) + len(b)) if normalize else value
    return math.sqrt(value) if root else value


def cdist(x, y, **options):
    return np.array([[dtw(a, b, **options) for b in y] for a in x]).reshape(len(x), len(y))


def nearest(matrix, k):
    """Return each row's k smallest entries and their columns: ties to the left, NaN last."""

    def rank(row):
        return sorted(range(len(row)), key=lambda j: (np.isnan(row[j]), np.fmin(row[j], np.inf), j))

    columns = np.array([rank(row)[:k] for row in matrix], np.int64).reshape(len(matrix), k)
    return np.take_along_axis(matrix, columns, axis=1), columns


def standardize(row):
    row = np.asarray(row, np.float64)
    if len(row) == 0:
        return row
    is_constant = (row == row[0]).all(axis=0)
    deviation = np.where(is_constant, 1, row.std(axis=0))
    return np.where(is_constant, 0, (row - row.mean(axis=0)) / deviation)
