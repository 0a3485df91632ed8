"""Soft-DTW and its gradients on the CPU, with a core for each pair."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.kernels import jit
from distrag.kernels.host import read_only, share_rows
from distrag.kernels.soft_dtw import Allocate, Problem

_Array = NDArray[Any]

_CELL_COST = 32  # in the time of a channel
_LEAST_EXPONENT = -40.0  # A smaller weight adds nothing to 1 in float64.
_LEAST_SHARE = 1e-30  # Smaller ones would become subnormal, which is slow.


def values_and_gradients(
    x: _Array,
    y: _Array,
    lengths: _Array | None,
    problem: Problem,
    results: tuple[_Array, _Array, _Array],
    allocate: Allocate,
) -> None:
    """Fill the results."""
    x, y, (values, x_gradients, y_gradients) = read_only(x), read_only(y), results
    lengths = np.tile([x.shape[1], y.shape[1]], (len(x), 1)) if lengths is None else lengths
    table = problem.band * x.shape[1] if x_gradients.size or y_gradients.size else 0

    def run(first: int, stop: int) -> None:
        weights = allocate(2 * table * x.itemsize).view(x.dtype).reshape(-1, problem.band, 2)
        _pairs(x, y, lengths, problem, weights, values, x_gradients, y_gradients, first, stop)

    x_gradients[...] = y_gradients[...] = 0
    share_rows(run, np.arange(len(x) + 1), problem.band * x.shape[1] * (x.shape[2] + _CELL_COST))


@jit.kernel()
def _pairs(
    x: _Array,
    y: _Array,
    lengths: _Array,
    problem: Problem,
    weights: _Array,
    values: _Array,
    x_gradients: _Array,
    y_gradients: _Array,
    first: int,
    stop: int,
) -> None:
    for pair in range(first, stop):
        n, m = lengths[pair, 0], lengths[pair, 1]
        if not (0 < n <= x.shape[1] and 0 < m <= y.shape[1]):
            is_valid = 0 <= n <= x.shape[1] and 0 <= m <= y.shape[1]
            values[pair] = np.nan if not is_valid else np.inf if n + m else 0
            continue
        radius = problem.radius + math.ceil(problem.fraction * max(n, m))
        a, b, band = x[pair, :n], y[pair, :m], (radius + max(n - m, 0), radius + max(m - n, 0))
        values[pair] = _forward(a, b, band, problem.gamma, weights)
        if len(weights):
            gradients = x_gradients[pair : pair + 1], y_gradients[pair : pair + 1]
            _backward(a, b, band, weights, *gradients)


@jit.kernel(error_model="numpy")
def _forward(a: _Array, b: _Array, band: tuple[int, int], gamma: float, weights: _Array) -> Any:
    """Return the value. Unless `weights` is empty, it gets those of the cells above and left."""
    cells, scale = np.full(len(b) + 1, np.inf), min(1 / gamma, 1e308)  # Entry j + 1 is column j.
    cells[0] = 0
    for i in range(len(a)):
        first = max(i - band[0], 0)
        diagonal, left, cells[first] = cells[first], np.inf, np.inf
        for j in range(first, min(i + band[1] + 1, len(b))):
            up = cells[j + 1]
            lowest = min(up, left, diagonal)
            base = min(lowest, 1e308)  # Infinity minus infinity would be NaN.
            of_up, of_left = _exp((base - up) * scale), _exp((base - left) * scale)
            total = _exp((base - diagonal) * scale) + (of_up + of_left)
            total = 1.0 if total < 1 else total  # It is 0 where there is no path.
            softening = 0.0 if total == 1 else gamma * np.log(total)
            diagonal, left = up, lowest + (_cost(a[i], b[j]) - softening)
            cells[j + 1] = left
            if len(weights):
                weights[i, j - first, 0], weights[i, j - first, 1] = of_up / total, of_left / total
    return cells[-1]


@jit.kernel(_nrt=False)
def _exp(exponent: float) -> Any:
    return 0.0 if exponent < _LEAST_EXPONENT else 1.0 if exponent == 0 else np.exp(exponent)


@jit.kernel(_nrt=False, fastmath={"reassoc", "contract"})
def _cost(a: _Array, b: _Array) -> Any:
    total = a.dtype.type(0)
    for c in range(len(a)):
        total += (a[c] - b[c]) * (a[c] - b[c])
    return total


@jit.kernel()
def _backward(
    a: _Array, b: _Array, band: tuple[int, int], weights: _Array, of_a: _Array, of_b: _Array
) -> None:
    """Add the gradients to ``of_a[0]`` and ``of_b[0]``, where there are such."""
    shares = np.zeros(len(b) + 1)  # what the row below has handed up. Entry j + 1 is column j.
    shares[-1] = 1
    for i in range(len(a) - 1, -1, -1):
        first, leftward, diagonally = max(i - band[0], 0), 0.0, 0.0
        for j in range(min(i + band[1], len(b) - 1), first - 1, -1):
            share = shares[j + 1] + leftward
            share = 0.0 if abs(share) < _LEAST_SHARE else share
            of_up, of_left = weights[i, j - first, 0], weights[i, j - first, 1]
            shares[j + 1], leftward = share * of_up + diagonally, share * of_left
            diagonally = share * (1.0 - of_up - of_left)
            if share != 0 and len(of_a):
                _add_scaled(of_a[0, i], a[i], b[j], a.dtype.type(2 * share))
            if share != 0 and len(of_b):
                _add_scaled(of_b[0, j], b[j], a[i], a.dtype.type(2 * share))
        shares[first] = diagonally


@jit.kernel(_nrt=False, fastmath={"contract"})
def _add_scaled(out: _Array, own: _Array, other: _Array, factor: Any) -> None:
    for c in range(len(out)):
        out[c] += factor * (own[c] - other[c])
