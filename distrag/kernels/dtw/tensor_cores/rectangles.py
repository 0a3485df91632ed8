"""Cut the work of tables.cu into rectangles.

With each side's rows end to end, the DTW tables of all pairs form one large table with no padding.
A *rectangle* is a part of it that depends on no other: a *run* of whole rows of x, against a run of
y or a piece of a profile. It is computed in *strips* of `WIDTH` frames of y. A strip's *depth* is
its number in its rectangle.

Blocks that run at the same time should share frames, which then come from the L2 cache. So both
sides are cut, and rectangles with the same frames of y are neighbours. A large x goes a
*panel* of a few runs at a time, which stays in that cache.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.kernels.gather import lengths_to_splits

# These three lines repeat products.cuh, sides.cuh and strip.cuh. tables.cu has the rectangle.
HEIGHT, WIDTH = 256, 128  # of a tile, in frames of x and of y
BUNDLE = 8  # A tile starts at a multiple of this many frames.
EDGE_BYTES = 16

_FIELDS = "x_first", "x_stop", "y_first", "y_cut", "y_stop", "first_offset"
_RECTANGLE: Any = np.dtype([*((name, np.int32) for name in _FIELDS), ("first_edge", np.int64)])
_MIN_RUN_FRAMES = 4 * HEIGHT  # A run's last tile is partly empty.
_X_RUNS = 8
_PANEL_BYTES = 12 << 20
_MIN_PANEL_WORK = 1 << 37  # in cells times channels; a millisecond or two

_Splits = NDArray[np.int64]


def of_row_pairs(x_splits: _Splits, y_splits: _Splits) -> NDArray[Any]:
    """Return a rectangle for each row of x and the same row of y."""
    return _rectangles(x_splits[:-1], x_splits[1:], y_splits[:-1], y_splits[:-1], y_splits[1:])


def of_all_pairs(
    x_splits: _Splits, y_splits: _Splits, channels: int, wanted: int
) -> Iterator[NDArray[Any]]:
    """Cover all pairs, a panel at a time, with about `wanted` rectangles each."""
    work = int(x_splits[-1]) * int(y_splits[-1]) * channels
    count = min(4 * channels * int(x_splits[-1]) // _PANEL_BYTES, work // _MIN_PANEL_WORK)
    y_runs = len(_runs(y_splits, wanted)) - 1
    for first, stop in itertools.pairwise(np.searchsorted(x_splits, _runs(x_splits, count))):
        xs = _runs(x_splits[first : stop + 1], max(_X_RUNS, wanted // y_runs))
        ys = _runs(y_splits, min(y_runs, -(-wanted // (len(xs) - 1))))[:, None]
        yield _rectangles(xs[:-1], xs[1:], ys[:-1], ys[:-1], ys[1:])


def of_pieces(x_splits: _Splits, pieces: NDArray[Any]) -> tuple[NDArray[Any], _Splits]:
    """Join the pieces of consecutive queries over the same frames, with their longest run-up.

    Also returns the pieces' offsets. That of query i is at its rectangle's `first_offset` plus i.
    """
    pieces = pieces[np.argsort(pieces["cut"], kind="stable")]
    queries, cuts, stops = pieces["query"], pieces["cut"], pieces["stop"]
    runs = np.searchsorted(_runs(x_splits, _X_RUNS), x_splits[:-1], side="right")[queries]
    is_apart = (np.diff(queries) - 1) | np.diff(runs) | np.diff(cuts) | np.diff(stops)
    heads = np.append(0, np.flatnonzero(is_apart) + 1)
    lasts = np.append(heads[1:], len(pieces)) - 1
    xs = x_splits[queries[heads]], x_splits[queries[lasts] + 1]
    ys = np.minimum.reduceat(pieces["first"], heads), cuts[heads], stops[heads]
    return _rectangles(*xs, *ys, heads - queries[heads]), pieces["offset"].copy()


def in_batches(rectangles: NDArray[Any], max_bytes: int) -> list[NDArray[Any]]:
    """Cut the rectangles into batches whose edges take about `max_bytes` at most."""
    sizes = lengths_to_splits(rectangles["x_stop"] - rectangles["x_first"])[:-1] * EDGE_BYTES
    return np.split(rectangles, np.flatnonzero(np.diff(sizes // max_bytes)) + 1)


def in_order(rectangles: NDArray[Any]) -> tuple[NDArray[Any], _Splits, int]:
    """Sort the rectangles that have cells, most strips first, and give each room for its edges.

    Also returns the splits of all strips by their depth, and the number of edges.
    """
    heights = rectangles["x_stop"] - rectangles["x_first"]
    has_cells = (heights > 0) & (rectangles["y_stop"] > rectangles["y_cut"])
    rectangles["y_first"] -= rectangles["y_first"] % BUNDLE
    strips = np.where(has_cells, -((rectangles["y_first"] - rectangles["y_stop"]) // WIDTH), 0)
    order = np.argsort(-strips, kind="stable")[: np.count_nonzero(strips)]
    rectangles, edge_splits = rectangles[order], lengths_to_splits(heights[order])
    rectangles["first_edge"] = edge_splits[:-1] - rectangles["x_first"]
    deeper = len(strips) - np.cumsum(np.bincount(strips))[:-1]
    return rectangles, lengths_to_splits(deeper), int(edge_splits[-1])


def count_x_runs(x_splits: _Splits) -> int:
    """Return the number of rectangles that `of_pieces` makes of one piece of every query."""
    return len(_runs(x_splits, _X_RUNS)) - 1


def _runs(splits: _Splits, most: int) -> _Splits:
    """Cut rows into about equal runs. Return each one's first frame, and where the last stops."""
    frames = splits[-1] - splits[0]
    count = max(min(most, frames // _MIN_RUN_FRAMES), 1)
    marks = splits[0] + np.arange(count) * frames // count
    firsts = splits[np.searchsorted(splits, marks, side="right") - 1]
    return np.append(np.unique(firsts), splits[-1])


def _rectangles(*bounds: Any) -> NDArray[Any]:
    """Return a flat array from values for the first fields, which are broadcast."""
    rectangles = np.zeros(np.broadcast(*bounds).shape, _RECTANGLE)
    for name, values in zip(_FIELDS, bounds, strict=False):
        rectangles[name] = values
    return rectangles.ravel()
