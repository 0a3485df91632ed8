"""Local costs of frames with many channels on the CPU, in cache-sized tiles of a matrix product.

The squared distance of two frames is ``|a|^2 + |b|^2 - 2 a.b``, which takes half the arithmetic of
summing squared differences. That form cancels where frames are close, compared with their lengths,
so those cells are computed again from the differences.

BLAS is not used, since how it rounds an entry depends on the shapes of the matrices. Here a cost
depends on its two frames alone, in either order, and the product is no slower.

A *side* is what `side_of` returns. A *panel* has 16 frames of y, with a vector for each channel,
and a last one for their squared lengths.
"""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.kernels import jit
from distrag.kernels.dtw.cpu_costs import finish_cost
from distrag.kernels.dtw.sequences import Sequences
from distrag.kernels.host import read_only
from distrag.kernels.jit import helper
from distrag.kernels.lanes import LANES, all_lanes, load, multiply_add, splat, store

_Array = NDArray[Any]

TILE_ROWS = 6  # With AVX2, their sums take 12 of the 16 registers.
# With fewer channels, differences are summed throughout. The product would gain little, and cells
# that have to be computed again would cost several times as much.
_MIN_PRODUCT_CHANNELS = 192
# Channels are summed in blocks, which keeps the rounding errors small.
_BLOCK_CHANNELS = 32
_RUN_CHANNELS = 1024  # the same for one cell, whose sum is spread over the SIMD lanes
# A cell is computed again unless it is over this share of the two squared lengths. A block's
# sum may be off by 2e-6 of them, and a cost by 1e-5.
_MIN_SHARE = 1 / 5
# Unit vectors in float32 are too coarse for a squared distance below this.
_MIN_UNIT_DISTANCE = 1e-3

_sides = weakref.WeakKeyDictionary[Sequences, tuple[_Array, ...]]()


def side_of(batch: Sequences) -> tuple[_Array, ...]:
    """Return a wide batch's frames and any `originals`, each with their squared lengths."""
    if not batch.is_wide:
        return ()
    if batch not in _sides:
        originals = batch.frames[:0] if batch.originals is None else batch.originals
        frames, originals = read_only(batch.frames), read_only(originals)
        squares = [read_only(_squared_lengths(array)) for array in (frames, originals)]
        _sides[batch] = frames, squares[0], originals, squares[1]
    return _sides[batch]


@jit.kernel(_nrt=False)
def pack(y: Any, positions: _Array, panel: _Array) -> None:
    """Copy the frames of y at 16 positions to a panel."""
    frames, squares = y[0], y[1]
    for first in range(0, frames.shape[1], LANES):  # A block of the panel stays in the L1 cache.
        for lane in range(LANES):
            frame = frames[positions[lane]]
            for c in range(first, min(first + LANES, len(frame))):
                panel[np.uintp(c), lane] = frame[np.uintp(c)]
    for lane in range(LANES):
        panel[frames.shape[1], lane] = squares[positions[lane]]


@jit.kernel(_nrt=False)
def panel_costs(
    metric: int,
    x: Any,
    first: int,
    stop: int,
    y: Any,
    positions: _Array,
    panel: _Array,
    out: _Array,
) -> None:
    """Store the costs of x's frames from `first` to `stop` against a panel, a vector for each.

    `out` needs room for `TILE_ROWS` more vectors than that.
    """
    is_product = x[0].shape[1] >= _MIN_PRODUCT_CHANNELS
    for top in range(first, stop, TILE_ROWS):
        if is_product:  # Each branch inlines a loop of its own.
            _sum_tile(True, x[0][top:stop], panel, out[top - first :])
        else:
            _sum_tile(False, x[0][top:stop], panel, out[top - first :])
    for row, i in enumerate(range(first, stop)):
        floors = splat(_MIN_UNIT_DISTANCE if len(x[2]) else -1, out)
        if is_product:
            squares = splat(x[1][i], out) + load(panel, len(panel) - 1)
            store(out, row, multiply_add(splat(-2, out), load(out, row), squares))
            floors = splat(_MIN_SHARE, out) * squares
        if not all_lanes(load(out, row) > floors):  # which also catches an overflow
            store(out, stop - first, floors)
            for lane in range(LANES):
                if not out[row, lane] > out[stop - first, lane]:
                    out[row, lane] = _from_differences(x, i, y, positions[lane], out[row, lane])
        store(out, row, finish_cost(metric, load(out, row)))


@helper
def _sum_tile(is_product: bool, frames: _Array, panel: _Array, out: _Array) -> None:
    """Store the dot products, or the squared distances, of the first six frames with a panel."""
    last, channels = len(frames) - 1, frames.shape[1]
    x0, x1, x2 = frames[0], frames[min(1, last)], frames[min(2, last)]
    x3, x4, x5 = frames[min(3, last)], frames[min(4, last)], frames[min(5, last)]
    for row in range(TILE_ROWS):
        store(out, row, splat(0, out))
    sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = splat(0, out)
    for first in range(0, channels, _BLOCK_CHANNELS):
        for channel in range(first, min(first + _BLOCK_CHANNELS, channels)):
            c, y = np.uintp(channel), load(panel, channel)
            sum0 = _add(is_product, sum0, splat(x0[c], y), y)
            sum1 = _add(is_product, sum1, splat(x1[c], y), y)
            sum2 = _add(is_product, sum2, splat(x2[c], y), y)
            sum3 = _add(is_product, sum3, splat(x3[c], y), y)
            sum4 = _add(is_product, sum4, splat(x4[c], y), y)
            sum5 = _add(is_product, sum5, splat(x5[c], y), y)
        sum0, sum1, sum2 = _settle(out, 0, sum0), _settle(out, 1, sum1), _settle(out, 2, sum2)
        sum3, sum4, sum5 = _settle(out, 3, sum3), _settle(out, 4, sum4), _settle(out, 5, sum5)


@helper
def _settle(totals: _Array, row: int, block: Any) -> Any:
    """Add a block's sum to its total. Return what rounding lost, for the next block to carry."""
    before = load(totals, row)
    after = before + block
    store(totals, row, after)
    return block - (after - before)


@helper
def _add(is_product: bool, total: Any, a: Any, b: Any) -> Any:
    return multiply_add(a, b, total) if is_product else multiply_add(a - b, a - b, total)


@helper
def _from_differences(x: Any, i: int, y: Any, j: int, estimate: float) -> Any:
    """Return the squared distance of frame i of x and frame j of y."""
    if len(x[2]) and estimate < _MIN_UNIT_DISTANCE and x[3][i] > 0:
        return _unit_distance(x[2][i], 1 / np.sqrt(x[3][i]), y[2][j], 1 / np.sqrt(y[3][j]))
    return _squared_distance(x[0][i], y[0][j])


@jit.kernel(_nrt=False, fastmath={"reassoc"})
def _squared_distance(a: _Array, b: _Array) -> float:
    total = 0.0
    for first in range(0, len(a), _RUN_CHANNELS):
        run = a.dtype.type(0)
        for c in range(np.uintp(first), np.uintp(min(first + _RUN_CHANNELS, len(a)))):
            run += (a[c] - b[c]) * (a[c] - b[c])
        total += run
    return total


@jit.kernel(_nrt=False, fastmath={"reassoc"})
def _unit_distance(a: _Array, a_scale: float, b: _Array, b_scale: float) -> float:
    total = 0.0
    for c in range(len(a)):
        difference = a[c] * a_scale - b[c] * b_scale
        total += difference * difference
    return total


@jit.kernel(fastmath={"reassoc"})
def _squared_lengths(frames: _Array) -> _Array:
    """Return each frame's sum of squares, in float64."""
    totals = np.empty(len(frames))
    for i, frame in enumerate(frames):
        total = 0.0
        for c in range(len(frame)):
            total += np.float64(frame[c]) * frame[c]
        totals[i] = total
    return totals
