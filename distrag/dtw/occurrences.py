"""`matches` for batches in memory.

Every frame of the corpus offers the best span that ends there. Spans are taken by rising distance,
and one is kept if it shares no frame with a kept one. Holding all spans would take memory in
proportion to the corpus, and finding their starts would double the work. So there are two passes:

1. Compute the profiles, a stretch at a time, and note only the least value in each *chunk* of
   frames. Keep the chunks that can matter: those up to `max_distance`, and with `k` the best few.
2. Compute those chunks again with their starts, and choose among their spans.

The spans that rank before the worst kept chunk are all in kept chunks, so the choice among them is
the same as among all spans. Under a free slope, long spans may leave fewer than `k`. Both passes
then run again with more chunks.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Ragged
from distrag.device import Array, namespace, to_host, using_device_of
from distrag.dtw import precision
from distrag.dtw.arguments import Options, WantedSpans
from distrag.dtw.job import Job, even_runs, home_of
from distrag.dtw.spans import Spans, best, last_of_full, records_of
from distrag.kernels.gather import lengths_to_splits, splits_to_ids
from distrag.kernels.profiles import Profiles, Warping, least_in_parts
from distrag.kernels.profiles.disjoint import disjoint

_CHUNK = 128
# A band has so few queries that a stretch can have this many frames, which dwarfs its run-ups.
_STRETCH_FRAMES = 1 << 18
_ENDS_PER_BATCH = 1 << 20


def find(
    queries: Ragged, corpus: Ragged, options: Options, wanted: WantedSpans, *first_rows: int
) -> Spans:
    """Return the queries' matches in `corpus`.

    If both are parts of larger batches, `first_rows` are the row numbers at which they start.
    """
    with using_device_of(home_of(queries, corpus)):
        job = Job(queries, corpus, options)
        labels = [job.labels(name) for name in filter(None, [wanted.exclude_same])]
        if wanted.exclude_self:
            sides = zip(first_rows or (0, 0), (queries, corpus), strict=True)
            labels.append([first + np.arange(len(side)) for first, side in sides])
        height = job.max_values // int(np.clip(job.y_splits[-1], 1, _STRETCH_FRAMES))
        records, ends, ceiling = (
            [_nothing(job, 0).records],
            np.zeros(len(queries), np.int64),
            np.inf,
        )
        for rows in job.cut(job.x_splits, height):
            band = _find_for_band(job, rows, wanted, labels)
            band.records["query"] += rows.start
            records.append(band.records)
            ends[rows], ceiling = band.ends, min(ceiling, band.ceiling)
        return Spans(np.concatenate(records), ends, len(corpus), ceiling)


def _find_for_band(job: Job, rows: slice, wanted: WantedSpans, labels: list[Any]) -> Spans:
    """Search the corpus for a band of queries, a block of rows at a time."""
    x, parts = job.x_rows(rows), [_nothing(job, rows.stop - rows.start)]
    limits = np.full(len(x), min(wanted.max_distance, float(np.finfo(job.dtype).max)), job.dtype)
    ends = np.zeros(len(x), np.int64)
    for columns in job.cut(job.y_splits, len(job.y)):
        profiles = Profiles.of(x, job.y_rows(columns).as_corpus(), job.options.warping)
        own_labels = [(mine[rows], theirs[columns]) for mine, theirs in labels]
        parts.append(_Block(job, profiles, wanted, limits, own_labels).spans())
        wanted.require_selective((ends := ends + parts[-1].ends).max())
        if wanted.k is not None:
            parts = [Spans.merge(wanted, *parts)]
            worst = last_of_full(parts[0].records, wanted.k)
            limits[worst["query"]] = worst["distance"]
    return Spans.merge(wanted, *parts)


def _nothing(job: Job, queries: int) -> Spans:
    records = records_of(np.empty(0, job.dtype), query=0, row=0, start=0, stop=0)
    return Spans(records, np.zeros(queries, np.int64), 0)


@dataclass(frozen=True)
class _Block:
    """A band of queries against some rows. A chunk is a record of `query`, `number`, `distance`."""

    job: Job
    profiles: Profiles
    wanted: WantedSpans
    limits: NDArray[Any]
    """For each query, the greatest distance that is of interest."""
    labels: list[tuple[NDArray[np.int64], NDArray[np.int64]]]
    """For each exclusion, a number for each query and each row. Equal ones are not matched."""

    def spans(self) -> Spans:
        """Return the matches."""
        x, y, k = self.profiles.x, self.profiles.y, self.wanted.k
        ceiling = precision.ceiling_of_profiles(self.job, x, y)
        # A kept span rules out the ends within a run-up of its own, on either side.
        count = k and k * (2 * int(self.profiles.run_ups.max()) // _CHUNK + 2)
        while True:
            chunks = self._promising_chunks(count)
            records, ends = self._choose(chunks, worst := last_of_full(chunks, count))
            if (np.bincount(records["query"], minlength=len(x))[worst["query"]] >= (k or 0)).all():
                break
            count = count and 4 * count
        records = best(records, k)
        if self.profiles.warping is not Warping.STANDARDIZED:
            fields = (records[name] for name in ("distance", "row", "start", "stop"))
            precision.refuse_underflow(self.job, x, y, *fields, rows=records["query"])
        return Spans(records, np.where(x.penalties == 0, 0 if k else ends, -1), len(y), ceiling)

    def _promising_chunks(self, count: int | None) -> NDArray[Any]:
        """Return each query's best `count` chunks up to its limit, as `best` orders them."""
        found = [records_of(self.limits[:0], query=0, number=0)]
        limits, totals = self.limits.copy(), np.zeros(len(self.limits), np.int64)
        alarm = self.wanted.max_ends
        for stretch in self.profiles.stretches(_CHUNK):
            minima = self._minima(stretch, limits)
            xp = namespace(minima)
            places = xp.nonzero(minima <= xp.asarray(limits)[:, None])
            distances, queries, numbers = map(to_host, (minima[places], *places))
            found.append(
                records_of(distances, query=queries, number=numbers + stretch[0] // _CHUNK)
            )
            if count is not None:
                found = [best(np.concatenate(found), count)]
                worst = last_of_full(found[0], count)
                limits[worst["query"]] = worst["distance"]
                continue
            totals += np.bincount(queries, minlength=len(totals))
            if totals.max() * _CHUNK > alarm:  # Count exactly, to refuse a loose threshold early.
                chunks, alarm = np.concatenate(found), 2 * totals.max() * _CHUNK
                self._choose(chunks[chunks["query"] == totals.argmax()], chunks[:0])
        return np.concatenate(found)

    def _minima(self, stretch: range, limits: NDArray[Any]) -> Array:
        """Return the least distance in each chunk of a stretch, for each query."""
        x, y = self.profiles.x, self.profiles.y
        sums = self.profiles.sums(stretch, self.job.sums_up_to(limits, x.lengths))
        xp = namespace(sums)
        if self.labels:
            splits = xp.asarray(y.row_splits.clip(stretch.start, stretch.stop) - stretch.start)
            rows = splits_to_ids(splits, len(stretch))
            for mine, theirs in self.labels:
                sums[xp.asarray(mine)[:, None] == xp.asarray(theirs)[rows]] = np.inf
        minima, _ = least_in_parts(sums, np.arange(0, len(stretch), _CHUNK))
        return self.job.finish(minima, x.lengths[:, None])

    def _choose(self, chunks: NDArray[Any], worst: NDArray[Any]) -> tuple[NDArray[Any], Any]:
        """Return the disjoint matches in some chunks, and each query's number of ends.

        Spans that rank after their query's `worst` chunk, if it has one, are left out.
        """
        x, y = self.profiles.x, self.profiles.y
        found, ends = [_nothing(self.job, 0).records], np.zeros(len(x), np.int64)
        for queries, distances, starts, stops in self._candidates(chunks, worst):
            rows = np.searchsorted(y.row_splits, stops) - 1
            is_allowed = np.ones(len(rows), bool)
            for mine, theirs in self.labels:
                is_allowed &= mine[queries] != theirs[rows]
            allowed = np.flatnonzero(is_allowed)
            ends += np.bincount(queries[allowed], minlength=len(x))
            if self.wanted.k is None:
                self.wanted.require_selective(ends.max())
            # Each query gets a range of positions of its own, so that all are chosen at once.
            bounds = ((at + queries * len(y.frames))[allowed] for at in (starts, stops))
            kept = allowed[disjoint(distances[allowed], *bounds)]
            rows = rows[kept]
            start, stop = (at[kept] - y.row_splits[rows] for at in (starts, stops))
            found.append(
                records_of(distances[kept], query=queries[kept], row=rows, start=start, stop=stop)
            )
        return np.concatenate(found), ends

    def _candidates(self, chunks: NDArray[Any], worst: NDArray[Any]) -> Iterator[tuple[Any, ...]]:
        """Yield the spans' queries, distances, starts and stops, for some queries at a time."""
        x, y = self.profiles.x, self.profiles.y
        limits, last_chunks = self.limits.copy(), np.full(len(x), len(y.frames))
        limits[worst["query"]], last_chunks[worst["query"]] = worst["distance"], worst["number"]
        chunks = chunks[np.lexsort((chunks["number"], chunks["query"]))]
        splits = lengths_to_splits(np.bincount(chunks["query"], minlength=len(x)))
        for batch in even_runs(splits * _CHUNK, _ENDS_PER_BATCH):
            own = chunks[splits[batch.start] : splits[batch.stop]]
            cuts = own["number"] * _CHUNK
            queries, sums, starts, stops = self.profiles.matches(
                own["query"],
                cuts,
                np.minimum(cuts + _CHUNK, len(y.frames)),
                self.job.sums_up_to(limits, x.lengths),
            )
            distances = self.job.finish(sums, x.lengths[queries])
            is_early = (stops - 1) // _CHUNK <= last_chunks[queries]
            kept = (distances < limits[queries]) | ((distances == limits[queries]) & is_early)
            yield queries[kept], distances[kept], starts[kept], stops[kept]
