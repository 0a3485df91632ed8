"""Distance profiles: for each frame of a corpus, the best match of a query that ends there.

The corpus's rows are taken as one sequence, with *walls* that no match crosses; see
`Sequences.walls`. Frames are numbered through all rows. Where no match ends, the value is infinity.

The work is cut into *pieces*, each with a run-up of earlier frames. A run-up as long as the longest
match makes all values exact. Under a free slope no run-up is sure to be, so a match that began
before it is let in at no cost, at any frame of the query. If such a match wins, and is near enough
to matter, its piece runs again with a longer run-up.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distrag.device import (
    Array,
    Device,
    device_of,
    is_small,
    namespace,
    to_device,
    to_host,
    working_bytes,
)
from distrag.kernels import twin_for
from distrag.kernels.dtw import fix_special_rows
from distrag.kernels.dtw.matching import typical_match_length
from distrag.kernels.dtw.sequences import Sequences
from distrag.kernels.profiles.pieces import LEAST_PEAK, pieces_of

_MIN_STRETCH = {"cpu": 1 << 16, "cuda": 1 << 20}
_LONG_STRETCH = 1 << 18  # The run-ups of its pieces are then a small part of the work.
_RUN_UPS_PER_PIECE = 4
_ATTEMPTS_SIDE_BY_SIDE = 2
_MAX_PART = 1 << 12  # One warp takes a part's minimum.


class Warping(enum.Enum):
    """The ways in which a query of m frames may be laid over a span."""

    FREE = enum.auto()
    """The steps (1, 0), (0, 1) and (1, 1). A span has any length."""
    LIMITED = enum.auto()
    """Slopes from 1/2 to 2. A span has from m // 2 + 1 to 2m - 1 frames."""
    STANDARDIZED = enum.auto()
    """A span has m frames, and is z-normalised. The steps are free, within the query's window."""


class Matches(NamedTuple):
    """Some matches, as arrays on the host."""

    queries: NDArray[np.int64]
    sums: NDArray[Any]
    starts: NDArray[np.int64]
    stops: NDArray[np.int64]


@dataclass(frozen=True)
class Profiles:
    """The profiles of the queries `x` in the corpus `y`. They are computed on request."""

    x: Sequences
    y: Sequences
    warping: Warping

    @classmethod
    def of(cls, x: Sequences, y: Sequences, warping: Warping) -> Profiles:
        """Prepare a search. The queries are z-normalised if the spans are."""
        return cls(_standardized(x) if warping is Warping.STANDARDIZED else x, y, warping)

    @property
    def run_ups(self) -> NDArray[np.int64]:
        """For each query, the most frames that a match has. With a free slope, it may have more."""
        if self.warping is Warping.FREE:
            return np.asarray(typical_match_length(self.x.lengths))
        return self.x.lengths * (2 if self.warping is Warping.LIMITED else 1)

    def stretches(self, multiple: int = 1) -> list[range]:
        """Cut the frames into ranges whose profiles fit the working memory.

        They start short and double, so that early matches can set limits for the rest. Each starts
        at a multiple of `multiple`, a small power of two.
        """
        values = working_bytes(device := device_of(self.x.frames)) // self.x.frames.itemsize
        longest, total = max(values // len(self.x) // multiple, 1) * multiple, len(self.y.frames)
        ranges, first, shortest = [], 0, -(-_MIN_STRETCH[device] // multiple) * multiple
        while first < total:
            ranges.append(range(first, min(first + min(max(first, shortest), longest), total)))
            first = ranges[-1].stop
        return ranges

    def sums(self, stretch: range, limits: NDArray[Any]) -> Array:
        """Return the profiles of some frames as a matrix, with a row for each query.

        Sums over their query's limit, which must be finite, are not exact, but still over it.
        """
        xp, is_usable = namespace(self.x.frames), self.x.penalties == 0
        sums = xp.empty((len(self.x), len(stretch)), self.x.frames.dtype)
        if not is_usable.all():
            sums[xp.asarray(np.flatnonzero(~is_usable))] = np.inf
        if len(queries := np.flatnonzero(is_usable)[:, None]):
            run_up, is_warped = int(self.run_ups.max()), self.warping is not Warping.STANDARDIZED
            with twin_for(sums, __name__) as twin:
                count = twin.piece_count(self.x, len(stretch), run_up, is_warped)
            edges = np.unique(np.arange(count + 1) * len(stretch) // count)
            cuts, stops = stretch.start + edges[:-1], stretch.start + edges[1:]
            firsts, offsets = cuts - self.run_ups[queries], queries * len(stretch) + edges[:-1]
            pieces = pieces_of(query=queries, first=firsts, cut=cuts, stop=stops, offset=offsets)
            starts = xp.zeros(sums.size, np.int32) if self.warping is Warping.FREE else None
            self._run(pieces, limits, sums.reshape(-1), starts)
        return sums

    def matches(self, queries: Array, cuts: Array, width: int, limits: NDArray[Any]) -> Matches:
        """Return the matches that end in some ranges of frames, up to their query's limit.

        Range i is for `queries[i]`, and has `width` frames from `cuts[i]` on, or as many as there
        are. The matches are in the order of the ranges, and then of their stops.
        """
        xp, dtype, size = namespace(self.x.frames), self.x.frames.dtype, len(cuts) * width
        sums, starts = xp.zeros(size, dtype), xp.zeros(size, np.int32)
        self._run(self._pieces(queries, cuts, width), limits, sums, starts)
        if is_small(size // 4, device_of(sums)):
            xp, sums, starts = np, to_host(sums), to_host(starts)
        places = xp.flatnonzero(sums.reshape(-1, width) <= xp.asarray(limits[queries, None]))
        sums, starts, places = map(to_host, (sums[places], starts[places], places))
        queries, stops = queries[places // width], cuts[places // width] + places % width + 1
        if self.warping is Warping.STANDARDIZED:
            starts = stops - self.x.lengths[queries]
        exists = stops <= len(self.y.frames)
        return Matches(
            queries[exists], sums[exists], starts[exists].astype(np.int64), stops[exists]
        )

    def best_in_rows(self, device: Device) -> tuple[Array, Array]:
        """Return each query's least sum in each row, and where in the row that match stops.

        Both are (len(x), len(y)) matrices on `device`. The first of equal sums wins.
        """
        x, y = self.x, self.y
        if len(x) > (height := band_height(device_of(x.frames), x.frames.dtype, len(y.frames))):
            bands = np.array_split(np.arange(len(x)), -(-len(x) // height))
            found = [replace(self, x=x.take(rows)).best_in_rows(device) for rows in bands]
            best, stops = (_joined(field, axis=0) for field in zip(*found, strict=True))
            return best, stops
        if not len(y.frames):
            best = to_device(np.full((len(x), len(y)), np.inf, x.frames.dtype), device)
            fix_special_rows(x, y, best)
            return best, namespace(best).zeros(best.shape, np.int64)
        # Rows are cut into parts that lie in one stretch each. Then each row's best part wins.
        found, parts = [], []
        for stretch in self.stretches():
            inside = y.row_splits[
                slice(*np.searchsorted(y.row_splits, [stretch.start, stretch.stop]))
            ]
            cuts = np.union1d(inside, np.arange(stretch.start, stretch.stop, _MAX_PART))
            found.append(least_in_parts(self.sums(stretch, self._no_limits), cuts - stretch.start))
            parts.append((cuts, np.full(len(cuts), stretch.start)))
        sums, columns = (_joined(field, axis=1) for field in zip(*found, strict=True))
        cuts, origins = map(np.concatenate, zip(*parts, strict=True))
        best, winners = least_in_parts(sums, np.searchsorted(cuts, y.row_splits[:-1]))
        best, winners, columns = (to_device(array, device) for array in (best, winners, columns))
        xp = namespace(best)
        fix_special_rows(x, y, best)
        ends = columns + xp.asarray(origins + 1)
        stops = xp.take_along_axis(ends, winners.clip(0, len(cuts) - 1), axis=1)
        return best, stops - xp.asarray(y.row_splits[:-1])

    def starts_in_rows(self, rows: NDArray[np.int64], stops: NDArray[np.int64]) -> Array:
        """Return the starts of matches, given matrices of their rows and stops, on the host.

        The matrices have a row for each query. A stop of 0 stands for no match.
        """
        starts, places = np.zeros_like(stops), np.nonzero(stops)
        if len(places[0]):
            row_starts = self.y.row_splits[rows[places]]
            ends = row_starts + stops[places]
            found = self.matches(places[0], ends - 1, 1, self._no_limits)
            starts[places] = found.starts - row_starts
        return starts

    @property
    def _no_limits(self) -> NDArray[Any]:
        return np.full(len(self.x), np.finfo(self.x.frames.dtype).max)

    def _pieces(self, queries: Array, cuts: Array, width: int) -> NDArray[Any]:
        """Return the pieces for `matches`. Ranges that follow each other share a piece's run-up.

        Under a limited slope they are cut every few run-ups, so that more run side by side.
        """
        stops, run_ups = np.minimum(cuts + width, len(self.y.frames)), self.run_ups[queries]
        offsets = np.arange(len(cuts)) * width
        pieces = pieces_of(
            query=queries, first=cuts - run_ups, cut=cuts, stop=stops, offset=offsets
        )
        is_inside = np.diff(cuts // (_RUN_UPS_PER_PIECE * run_ups)) == 0
        return _merged(pieces, is_inside | (self.warping is Warping.FREE))[0]

    def _run(self, pieces: NDArray[Any], limits: Array, sums: Array, starts: Any) -> None:
        """Fill `sums`, and `starts` unless it is None. The pieces' offsets must be ascending."""
        pieces["first"] = np.maximum(pieces["first"], 0)
        with twin_for(sums, __name__) as twin:
            if self.warping is Warping.STANDARDIZED:
                twin.standardized(self.x, self.y, pieces, limits, sums)
                return
            twin.warped(self.x, self.y, pieces, self.warping is Warping.LIMITED, sums, starts)
            for attempt in itertools.count() if self.warping is Warping.FREE else ():
                doubtful, _ = least_in_parts(sums[None], pieces["offset"], starts[None])
                is_pending = to_host(doubtful)[0] <= limits[pieces["query"]]
                if not is_pending.any():
                    return
                # In a long silence, every piece would need a run-up from where the silence starts.
                if attempt >= _ATTEMPTS_SIDE_BY_SIDE:
                    pieces, is_head = _merged(pieces, is_pending[:-1] & is_pending[1:])
                    is_pending = is_pending[is_head]
                # Doubling the length of a piece keeps its total work linear.
                longer = np.maximum(2 * pieces["first"] - pieces["stop"], 0)
                pieces["first"][is_pending] = longer[is_pending]
                twin.warped(self.x, self.y, pieces[is_pending], False, sums, starts)


def _merged(pieces: NDArray[Any], may_join: NDArray[np.bool_]) -> tuple[NDArray[Any], Any]:
    """Join each piece to the next if it `may_join`, and that one continues it.

    Also returns a mask of the pieces with which the results begin.
    """
    before, after = pieces[:-1], pieces[1:]
    continues = (before["query"] == after["query"]) & (before["stop"] == after["cut"])
    is_head = np.append(True, ~(continues & may_join))
    merged = pieces[is_head]
    merged["stop"] = pieces["stop"][np.roll(is_head, -1)]
    return merged, is_head


def band_height(device: Device, dtype: np.dtype[Any], frames: int) -> int:
    """Return the most queries that still leave room for long stretches of a corpus's `frames`."""
    return max(working_bytes(device) // dtype.itemsize // min(max(frames, 1), _LONG_STRETCH), 1)


def least_in_parts(
    matrix: Array, cuts: NDArray[np.int64], starts: Array | None = None
) -> tuple[Array, Array]:
    """Cut each row at the same columns. Return each part's minimum, and its first column.

    With `starts`, only the entries whose start is `BEFORE_THE_PIECE` count. Where the minimum is
    infinity, as in an empty part, the column means nothing.
    """
    with twin_for(matrix, __name__) as twin:
        minima, columns = twin.minima(matrix, np.append(cuts, matrix.shape[1]), starts)
        return minima, columns


def _joined(matrices: Sequence[Array], axis: int) -> Array:
    """Concatenate, which a single matrix does not need."""
    return matrices[0] if len(matrices) == 1 else namespace(matrices[0]).concatenate(matrices, axis)


def _standardized(x: Sequences) -> Sequences:
    """Z-normalise each channel of each row.

    The kernels' arithmetic is followed to the order of its sums, so a copy is at a distance of 0.
    """
    frames = to_host(x.frames).astype(np.float64)
    for row in np.flatnonzero(x.penalties == 0):
        values = frames[x.row_splits[row] : x.row_splits[row + 1]]
        values -= values[0].copy()
        if x.frames.dtype == np.float64:
            values *= 1 / np.maximum(abs(values).max(axis=0), LEAST_PEAK)
        mean = values.cumsum(axis=0)[-1] / len(values)
        variance = (values * values).cumsum(axis=0)[-1] / len(values) - mean * mean
        values -= mean
        values *= 1 / np.sqrt(np.where(variance > 0, variance, np.inf))
    return replace(x, frames=to_device(frames.astype(x.frames.dtype), device_of(x.frames)))
