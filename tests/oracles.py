"""Slow, obvious versions of what distrag computes. They share no code with it."""

import math
from fractions import Fraction

import numba
import numpy as np


def local_costs(a, b, metric):
    a, b = (np.asarray(s, np.float64).reshape(len(s), -1) for s in (a, b))
    if metric == "cosine":
        a_norms, b_norms = (np.linalg.norm(s, axis=1) for s in (a, b))
        norms = np.outer(a_norms, b_norms)
        costs = np.clip(1 - a @ b.T / np.where(norms == 0, 1, norms), 0, 2)
        costs[np.outer(a_norms == 0, b_norms == 0)] = 0
        return costs
    differences = a[:, None] - b[None]
    if metric == "cityblock":
        return np.abs(differences).sum(axis=2)
    squares = (differences**2).sum(axis=2)
    return {"sqeuclidean": squares, "euclidean": np.sqrt(squares)}[metric]


@numba.njit
def least_path(costs, radius):
    n, m = costs.shape
    table = np.full((n + 1, m + 1), np.inf)
    table[0, 0] = 0
    for i in range(n):
        for j in range(m):
            if -radius - max(0, n - m) <= j - i <= radius + max(0, m - n):
                table[i + 1, j + 1] = costs[i, j] + min(
                    table[i, j], table[i, j + 1], table[i + 1, j]
                )
    return table[n, m]


def dtw(a, b, metric="sqeuclidean", window=None, root=False):
    if np.isnan(a).any() or np.isnan(b).any():
        return math.nan
    if len(a) == len(b) == 0:
        return 0.0
    if len(a) == 0 or len(b) == 0 or np.isinf(a).any() or np.isinf(b).any():
        return math.inf
    longer = max(len(a), len(b))
    if isinstance(window, float):
        window = math.ceil(Fraction(str(window)) * longer)
    value = least_path(local_costs(a, b, metric), longer if window is None else window)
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
