"""Subsequence search in rows that are too long to be one piece of work.

A long row is cut into pieces, each of which begins a *run-up* early. A match may be of any length,
so no run-up is known to be enough. It has been enough if, at the cut, it leaves the same cells as
the piece before it does. Where it does not, the piece is done again with a longer one. If that is
not enough either, the piece before it grows to twice its length, so the work stays linear.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from distrag.device import Array, device_of, namespace, to_host, working_bytes
from distrag.kernels import segments
from distrag.kernels.dtw.sequences import Sequences
from distrag.kernels.gather import lengths_to_splits, splits_to_ids

_RUN_UPS_PER_PIECE = 4


def usual_reach(query_lengths: Any) -> Any:
    """Return a length that few matches exceed."""
    return 2 * query_lengths + 16


def best_matches(twin: Any, x: Sequences, y: Sequences) -> tuple[Array, Array]:
    """Return the values and the stops of each row of `x` inside each row of `y`."""
    xp, run_up = namespace(x.frames), usual_reach(int(x.lengths.max()))
    most_pieces = working_bytes(device_of(x.frames)) // max(len(x.frames) * x.frames.itemsize, 1)
    length = max(twin.piece_length(x, y), _RUN_UPS_PER_PIECE * run_up)
    length = max(length, 4 * len(y.frames) // max(most_pieces, 1))
    is_long = y.lengths >= 2 * length
    if not is_long.any():
        return _whole(twin, x, y)[:2]
    values, stops = (xp.zeros((len(x), len(y)), dtype) for dtype in (x.frames.dtype, np.int32))
    if len(rows := np.flatnonzero(~is_long)):
        values[:, xp.asarray(rows)], stops[:, xp.asarray(rows)], _ = _whole(twin, x, y.take(rows))
    if len(rows := np.flatnonzero(is_long & (y.penalties == 0))):
        columns = xp.asarray(rows)
        values[:, columns], stops[:, columns] = _in_pieces(twin, x, y, rows, length, run_up)
    return values, stops


def _whole(
    twin: Any, x: Sequences, y: Sequences, with_ends: bool = False
) -> tuple[Array, Array, Array]:
    xp, dtype, shape = namespace(x.frames), x.frames.dtype, (len(x), len(y))
    ends = xp.zeros((len(y), len(x.frames)), dtype) if with_ends else None
    results = xp.zeros(shape, dtype), xp.zeros(shape, np.int32), ends
    twin.matches(x, y, *results)
    return results


def _in_pieces(
    twin: Any, x: Sequences, y: Sequences, rows: Array, length: int, run_up: int
) -> tuple[Array, Array]:
    xp, dtype, counts = namespace(x.frames), x.frames.dtype, y.lengths[rows] // length
    splits = lengths_to_splits(counts)
    owners = splits_to_ids(splits, pieces := int(splits[-1]))
    numbers, sizes = np.arange(pieces) - splits[owners], y.lengths[rows][owners]
    cuts, stops = (sizes * (numbers + edge) // counts[owners] for edge in (0, 1))
    first_stops = stops.copy()
    queries = xp.asarray(splits_to_ids(x.row_splits, len(x.frames)))

    values, found = xp.empty((pieces, len(x)), dtype), xp.empty((pieces, len(x)), np.int32)
    at_stop, at_cut = xp.empty((2, pieces, len(x.frames)), dtype)
    run_ups, is_own = np.full(pieces, run_up), np.ones(pieces, bool)  # or part of the one before
    pending = np.arange(pieces)
    while len(pending):
        twice, own, count = np.tile(pending, 2), xp.asarray(pending), len(pending)
        starts, edges = np.maximum(cuts - run_ups, 0), np.append(stops[pending], cuts[pending])
        spans = y.take(rows[owners[twice]], starts[twice], edges)
        least, where, ends = _whole(twin, x, spans, with_ends=True)
        values[own], at_stop[own], at_cut[own] = least.T[:count], ends[:count], ends[count:]
        found[own] = where.T[:count] + xp.asarray(starts[pending, None], np.int32)
        bests, winners = segments.extreme_at(values, xp.asarray(splits), largest=False)

        befores, afters = (heads := np.flatnonzero(is_own))[:-1], heads[1:]
        true = at_stop[xp.asarray(befores)]
        # A path that costs more than the row's best match cannot become it.
        matters = true <= bests[xp.asarray(owners[afters])][:, queries]
        fails = to_host((matters & (true < at_cut[xp.asarray(afters)])).any(axis=1))
        fails, is_pending = fails & (starts[afters] > 0), np.zeros(pieces, bool)
        for before, after in zip(befores[fails], afters[fails], strict=True):
            if run_ups[after] == run_up:
                run_ups[after], is_pending[after] = _RUN_UPS_PER_PIECE * run_up, True
            else:
                is_own[after : min(2 * after - before, splits[owners[after] + 1])] = False
        heads = np.flatnonzero(is_own)
        new_stops = first_stops[np.append(heads[1:], pieces) - 1]
        pending = heads[is_pending[heads] | (new_stops != stops[heads])]
        stops[heads] = new_stops
    return bests.T, xp.take_along_axis(found, winners + xp.asarray(splits[:-1, None]), 0).T
