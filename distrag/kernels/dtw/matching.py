"""Subsequence search in rows that are too long to be one piece of work.

A long row is cut into pieces, each of which begins a *run-up* early. A match may be of any length,
so no run-up is known to be enough. It has been enough if, at the cut, it leaves the same cells as
the piece before it does. Where it does not, the piece is done again with a longer one.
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
    is_long = (y.lengths >= 2 * length) & (y.penalties == 0)
    if not is_long.any():
        return _whole(twin, x, y)[:2]
    values, stops = (xp.empty((len(x), len(y)), dtype) for dtype in (x.frames.dtype, np.int32))
    if len(rows := np.flatnonzero(~is_long)):
        values[:, xp.asarray(rows)], stops[:, xp.asarray(rows)], _ = _whole(twin, x, y.take(rows))
    rows = np.flatnonzero(is_long)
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
    queries = xp.asarray(splits_to_ids(x.row_splits, len(x.frames)))

    values, found = xp.empty((pieces, len(x)), dtype), xp.empty((pieces, len(x)), np.int32)
    at_stop, at_cut = xp.empty((2, pieces, len(x.frames)), dtype)
    run_ups, pending = np.full(pieces, run_up), np.arange(pieces)
    while len(pending):
        starts = np.maximum(cuts - run_ups, 0)
        # Run-ups that have grown overlap, so the copies are made a row's worth at a time.
        batches = np.cumsum((stops + cuts - 2 * starts)[pending]) // (
            2 * sizes.max() + len(y.frames)
        )
        for batch in np.split(pending, np.flatnonzero(np.diff(batches)) + 1):
            twice, own, count = np.tile(batch, 2), xp.asarray(batch), len(batch)
            spans = y.take(rows[owners[twice]], starts[twice], np.append(stops[batch], cuts[batch]))
            least, where, ends = _whole(twin, x, spans, with_ends=True)
            values[own], at_stop[own], at_cut[own] = least.T[:count], ends[:count], ends[count:]
            found[own] = where.T[:count] + xp.asarray(starts[batch, None], np.int32)
        bests, winners = segments.extreme_at(values, xp.asarray(splits), largest=False)
        # A path that costs more than the row's best match cannot become it.
        matters = at_stop[:-1] <= bests[xp.asarray(owners[1:])][:, queries]
        differs = to_host((matters & (at_stop[:-1] < at_cut[1:])).any(axis=1))
        pending = np.flatnonzero(differs & (starts[1:] > 0)) + 1
        run_ups[pending] *= _RUN_UPS_PER_PIECE
    return bests.T, xp.take_along_axis(found, winners + xp.asarray(splits[:-1, None]), 0).T
