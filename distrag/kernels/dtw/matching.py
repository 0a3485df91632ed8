"""Subsequence search that cuts long rows of the corpus into pieces, which run in parallel.

A match may begin before the *cut* at which its piece begins, so each piece is searched together
with some frames before the cut, its *run-up*. A match can be of any length, so no run-up is sure to
be enough. It is checked afterwards: at the cut, the run-up must give the same column of the DTW
table as the previous piece does.

A piece that fails this check is searched again with a longer run-up. If it fails again, the
previous piece absorbs the pieces after it until it is twice as long. Doubling keeps the total work
linear.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from distrag.device import Array, device_of, namespace, to_host, working_bytes
from distrag.kernels import segments
from distrag.kernels.dtw.sequences import Sequences
from distrag.kernels.gather import lengths_to_splits, splits_to_ids

_RUN_UPS_PER_PIECE = 4


def typical_match_length(query_lengths: Any) -> Any:
    """Return a length that few matches of such queries exceed."""
    return 2 * query_lengths + 16


def best_matches(twin: Any, x: Sequences, y: Sequences) -> tuple[Array, Array]:
    """Return the value and the stop of the best match of each row of `x` in each row of `y`.

    `twin` is the module `cpu` or `cuda`.
    """
    xp, run_up = namespace(x.frames), typical_match_length(int(x.lengths.max()))
    max_pieces = working_bytes(device_of(x.frames)) // max(len(x.frames) * x.frames.itemsize, 1)
    length = max(twin.piece_length(x, y), _RUN_UPS_PER_PIECE * run_up)
    # The table columns that are kept for all pieces must fit the working memory.
    length = max(length, 4 * len(y.frames) // max(max_pieces, 1))
    is_long = y.lengths >= 2 * length
    if not is_long.any():
        return _search_whole(twin, x, y)[:2]
    values, stops = (xp.zeros((len(x), len(y)), dtype) for dtype in (x.frames.dtype, np.int32))
    if len(rows := np.flatnonzero(~is_long)):
        values[:, xp.asarray(rows)], stops[:, xp.asarray(rows)], _ = _search_whole(
            twin, x, y.take(rows)
        )
    if len(rows := np.flatnonzero(is_long & (y.penalties == 0))):
        columns = xp.asarray(rows)
        values[:, columns], stops[:, columns] = _search_in_pieces(twin, x, y, rows, length, run_up)
    return values, stops


def _search_whole(
    twin: Any, x: Sequences, y: Sequences, with_ends: bool = False
) -> tuple[Array, Array, Array]:
    """Search the rows of `y` uncut. Return the values, the stops and, if asked for, the ends.

    The *ends* are the last column of each pair's table, as a (rows of y, frames of x) matrix.
    """
    xp, dtype, shape = namespace(x.frames), x.frames.dtype, (len(x), len(y))
    ends = xp.zeros((len(y), len(x.frames)), dtype) if with_ends else None
    results = xp.zeros(shape, dtype), xp.zeros(shape, np.int32), ends
    twin.matches(x, y, *results)
    return results


def _search_in_pieces(
    twin: Any, x: Sequences, y: Sequences, rows: Array, length: int, run_up: int
) -> tuple[Array, Array]:
    """Search some `rows` of `y` in pieces of about `length` frames. Return values and stops."""
    xp, dtype, counts = namespace(x.frames), x.frames.dtype, y.lengths[rows] // length
    splits = lengths_to_splits(counts)
    piece_rows = splits_to_ids(splits, pieces := int(splits[-1]))
    numbers, sizes = np.arange(pieces) - splits[piece_rows], y.lengths[rows][piece_rows]
    cuts, stops = (sizes * (numbers + edge) // counts[piece_rows] for edge in (0, 1))
    first_stops = stops.copy()
    queries = xp.asarray(splits_to_ids(x.row_splits, len(x.frames)))

    values, match_stops = xp.empty((pieces, len(x)), dtype), xp.empty((pieces, len(x)), np.int32)
    # Each piece's table column at its stop, and the column that its run-up gives at its cut.
    at_stop, at_cut = xp.empty((2, pieces, len(x.frames)), dtype)
    # A piece is no longer a head once an earlier piece has absorbed it.
    run_ups, is_head = np.full(pieces, run_up), np.ones(pieces, bool)
    pending = np.arange(pieces)
    while len(pending):
        # Each piece runs twice: up to its stop, and up to its cut, which is the run-up alone.
        twice, at, count = np.tile(pending, 2), xp.asarray(pending), len(pending)
        starts, edges = np.maximum(cuts - run_ups, 0), np.append(stops[pending], cuts[pending])
        spans = y.take(rows[piece_rows[twice]], starts[twice], edges)
        sums, span_stops, ends = _search_whole(twin, x, spans, with_ends=True)
        values[at], at_stop[at], at_cut[at] = sums.T[:count], ends[:count], ends[count:]
        match_stops[at] = span_stops.T[:count] + xp.asarray(starts[pending, None], np.int32)
        bests, winners = segments.extreme_at(values, xp.asarray(splits), largest=False)

        # Check each cut: the piece before it must have found no cheaper cell than the run-up did.
        befores, afters = (heads := np.flatnonzero(is_head))[:-1], heads[1:]
        exact = at_stop[xp.asarray(befores)]
        # A path that already costs more than the row's best match need not be right.
        matters = exact <= bests[xp.asarray(piece_rows[afters])][:, queries]
        fails = to_host((matters & (exact < at_cut[xp.asarray(afters)])).any(axis=1))
        fails, is_pending = fails & (starts[afters] > 0), np.zeros(pieces, bool)
        for before, after in zip(befores[fails], afters[fails], strict=True):
            if run_ups[after] == run_up:
                run_ups[after], is_pending[after] = _RUN_UPS_PER_PIECE * run_up, True
            else:
                is_head[after : min(2 * after - before, splits[piece_rows[after] + 1])] = False
        heads = np.flatnonzero(is_head)
        new_stops = first_stops[np.append(heads[1:], pieces) - 1]
        pending = heads[is_pending[heads] | (new_stops != stops[heads])]
        stops[heads] = new_stops
    return bests.T, xp.take_along_axis(match_stops, winners + xp.asarray(splits[:-1, None]), 0).T
