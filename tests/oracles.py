"""Slow, obvious versions of what distrag computes. They share no code with it."""

import math
from fractions import Fraction

import numba
import numpy as np
import scipy.spatial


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
        return np.sqrt((a**2).sum(axis=1)[:, None] + (b**2).sum(axis=1))
    return scipy.spatial.distance.cdist(a, b, metric)


@numba.njit(cache=True)
def table_of(costs, radius):
    """Return the DTW table of least path costs, with a border in row 0 and column 0."""
    n, m = costs.shape
    table = np.full((n + 1, m + 1), np.inf)
    table[0, 0] = 0
    for i in range(n):
        for j in range(m):
            if -radius - max(0, n - m) <= j - i <= radius + max(0, m - n):
                table[i + 1, j + 1] = costs[i, j] + min(
                    table[i, j], table[i, j + 1], table[i + 1, j]
                )
    return table


def traced(table, j):
    """Follow a table back from column j of its last row: diagonal first, then up, then left."""
    path = [(len(table) - 1, j)]
    while path[-1][0] > 1 or path[-1][1] > 1:
        i, j = path[-1]
        path.append(min([(i - 1, j - 1), (i - 1, j), (i, j - 1)], key=table.__getitem__))
    return [[i - 1, j - 1] for i, j in reversed(path)]


def path(a, b, metric="sqeuclidean", window=None):
    """Return the best warping path, as pairs of frame numbers."""
    if not len(a) or not np.isfinite(dtw(a, b, metric, window)):
        return []
    return traced(table_of(local_costs(a, b, metric), radius_of(a, b, window)), len(b))


def best_match(query, row, metric="sqeuclidean", limit_slope=False):
    """Return the cost, start and stop of the span of `row` that best matches `query`."""
    if not finite_runs(row):
        return dtw(query, row), 0, 0
    if np.isnan(query).any():
        return math.nan, 0, 0
    spans = best_spans(query, row, metric=metric, limit_slope=limit_slope)
    return min(spans, key=lambda span: span[0], default=(math.inf, 0, 0))


def finite_runs(row):
    """Return the start and stop of each run of finite frames."""
    is_finite = [np.isfinite(frame).all() for frame in row]
    return np.flatnonzero(np.diff([False, *is_finite, False])).reshape(-1, 2).tolist()


def best_spans(query, row, metric="sqeuclidean", limit_slope=True, standardize=False, window=None):
    """Return (cost, start, stop) of the best span that ends at each frame, where there is one."""
    spans, m = [], len(query)
    for first, stop in finite_runs(row) if m and np.isfinite(query).all() else []:
        if standardize:
            for start in range(first, stop - m + 1):
                pair = z_scores(query), z_scores(row[start : start + m])
                spans.append((dtw(*pair, metric, window), start, start + m))
            continue
        costs = local_costs(query, row[first:stop], metric)
        ends = zip(*last_row(costs, limit_slope), range(first + 1, stop + 1), strict=True)
        spans += [(cost, first + start, end) for cost, start, end in ends if cost < math.inf]
    return spans


@numba.njit(cache=True)
def last_row(costs, limit_slope):
    """Return the last row of a subsequence table, and the start of each of its paths."""
    n, m = costs.shape
    table, starts = np.full((n, m), np.inf), np.zeros((n, m), np.int64)
    for j in range(m):  # Numba takes seconds to compile an assignment of arrays.
        table[0, j], starts[0, j] = costs[0, j], j
    steps = ((1, 1), (1, 2), (2, 1)) if limit_slope else ((1, 1), (1, 0), (0, 1))
    for i in range(1, n):
        for j in range(m):
            best = np.inf
            for down, across in steps:
                if down <= i and across <= j:
                    cost = table[i - down, j - across] + (costs[i - 1, j] if down == 2 else 0)
                    if cost < best:
                        best, starts[i, j] = cost, starts[i - down, j - across]
            table[i, j] = best + costs[i, j]
    return table[-1], starts[-1]


def z_scores(frames):
    frames = np.asarray(frames, np.float64)
    is_flat = np.ptp(frames, axis=0) == 0
    return np.where(is_flat, 0, frames - frames.mean(0)) / np.where(is_flat, 1, frames.std(0))


def matches(query, rows, k=None, max_distance=math.inf, left_out=(), **options):
    """Return (cost, row, start, stop) of the best spans that share no frame, best first."""
    offers = [
        (cost, number, stop, start)
        for number, row in enumerate(rows)
        for cost, start, stop in best_spans(query, row, **options)
        if cost <= max_distance and number not in left_out
    ]
    kept, is_taken = [], [np.zeros(len(row), bool) for row in rows]
    for cost, number, stop, start in sorted(offers):
        if not is_taken[number][start:stop].any():
            is_taken[number][start:stop] = True
            kept.append((cost, number, start, stop))
    return kept[:k]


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
    columns = np.argsort(matrix, axis=1, kind="stable")[:, :k].reshape(len(matrix), k)
    return np.take_along_axis(matrix, columns, axis=1), columns


def standardize(row):
    row = np.asarray(row, np.float64)
    if len(row) == 0:
        return row
    is_constant = (row == row[0]).all(axis=0)
    deviation = np.where(is_constant, 1, row.std(axis=0))
    return np.where(is_constant, 0, (row - row.mean(axis=0)) / deviation)


def ctc_path(log_probs, tokens, blank=0):
    """Return the states of the best CTC path, or None if there is none, and its score."""
    classes = np.full(2 * len(tokens) + 1, blank)
    classes[1::2] = tokens
    may_skip = np.append([False, False], classes[2:] != classes[:-2])[: len(classes)]
    scores, moves = np.append(0, np.full(len(classes) - 1, -np.inf)), []
    for frame in np.asarray(log_probs, np.float64):
        padded = np.append([-np.inf, -np.inf], scores)
        stay, step, skip = scores, padded[1:-1], np.where(may_skip, padded[:-2], -np.inf)
        best = np.maximum(np.maximum(stay, step), skip)
        moves.append(np.where(stay == best, 0, np.where(step == best, 1, 2)).astype(np.int8))
        scores = best + frame[classes]
    state = max(len(classes) - 2, 0) + int(scores[-2:].argmax())
    score, states = scores[state], []
    for move in reversed(moves):
        states.append(state)
        state -= int(move[state])
    return states[::-1] if score > -np.inf else None, score


def vector_distances(x, y, metric):
    """Return the distances of dense rows, with the rule for rows that are not finite."""
    x, y = (np.asarray(side, np.float64) for side in (x, y))
    with np.errstate(invalid="ignore"):
        matrix = local_costs(x, y, metric)
    for test, value in (np.isinf, np.inf), (np.isnan, np.nan):
        matrix[test(x).any(axis=1)[:, None] | test(y).any(axis=1)] = value
    return matrix


def elastic(a, b, name, window=None, cost="sqeuclidean", divergence=False, **parameters):
    """Return "dtw" with a penalty, "soft-dtw", "msm" or "twe", from their published recurrences."""
    if not (len(a) and len(b) and np.isfinite(a).all() and np.isfinite(b).all()):
        return dtw(a, b)
    if divergence:
        across, *own = (elastic(*p, name, window, **parameters) for p in ((a, b), (a, a), (b, b)))
        return across - sum(own) / 2
    a, b = (np.asarray(s, np.float64).reshape(len(s), -1) for s in (a, b))
    if name == "msm" and a.shape[1] > 1:
        return sum(
            elastic(*pair, name, window, **parameters) for pair in zip(a.T, b.T, strict=True)
        )
    costs = local_costs(a, b, "euclidean" if name in ("msm", "twe") else cost)
    x, y = (np.vstack([np.zeros_like(s[:1]), s]) for s in (a, b))
    first, second = (*map(float, parameters.values()), 0.0)[:2]
    return elastic_table(name, x, y, costs, radius_of(a, b, window), first, second)


@numba.njit(cache=True)
def elastic_table(name, x, y, costs, radius, first, second):
    def split_or_merge(new, a, b):
        return first + (0 if min(a, b) <= new <= max(a, b) else min(abs(new - a), abs(new - b)))

    def norm(vector):
        return np.sqrt((vector**2).sum())

    n, m = costs.shape
    table = np.full((n + 1, m + 1), np.inf)
    table[0, 0] = 0
    for i in range(1, n + 1):
        for j in range(1, m + 1):
            if not -radius - max(0, n - m) <= j - i <= radius + max(0, m - n):
                continue
            cost = costs[i - 1, j - 1]
            d, up, left = table[i - 1, j - 1], table[i - 1, j], table[i, j - 1]
            if name == "dtw":
                table[i, j] = cost + min(d, up + first, left + first)
            elif name == "soft-dtw":
                total = np.logaddexp(-d / first, np.logaddexp(-up / first, -left / first))
                table[i, j] = cost - first * total
            elif name == "msm":
                up += split_or_merge(x[i, 0], x[i - 1, 0], y[j, 0])
                left += split_or_merge(y[j, 0], y[j - 1, 0], x[i, 0])
                table[i, j] = min(d + cost, up, left)
            else:
                d += cost + norm(x[i - 1] - y[j - 1]) + 2 * first * abs(i - j)
                up += norm(x[i] - x[i - 1]) + first + second
                left += norm(y[j] - y[j - 1]) + first + second
                table[i, j] = min(d, up, left)
    return table[n, m]


def soft_dtw_gradients(a, b, gamma, window=None):
    """Return one pair's value and gradients, with the alignment from a table in each direction."""
    costs, radius = local_costs(a, b, "sqeuclidean"), radius_of(a, b, window)
    before = soft_table(costs, radius, gamma)
    after = soft_table(costs[::-1, ::-1].copy(), radius, gamma)[::-1, ::-1]
    alignment = np.exp((before[-1, -1] + costs - before - after) / gamma)
    a, b = (np.float64(side).reshape(len(side), -1) for side in (a, b))
    of_a = 2 * (alignment.sum(axis=1)[:, None] * a - alignment @ b)
    return before[-1, -1], of_a, 2 * (alignment.sum(axis=0)[:, None] * b - alignment.T @ a)


@numba.njit(cache=True)
def soft_table(costs, radius, gamma):
    """Return soft-DTW's table, with no border."""
    n, m = costs.shape
    table = np.full((n + 1, m + 1), np.inf)
    table[0, 0] = 0
    for i in range(n):
        for j in range(m):
            if -radius - max(0, n - m) <= j - i <= radius + max(0, m - n):
                sideways = np.logaddexp(-table[i, j + 1] / gamma, -table[i + 1, j] / gamma)
                total = np.logaddexp(-table[i, j] / gamma, sideways)
                table[i + 1, j + 1] = costs[i, j] - gamma * total
    return table[1:, 1:]
