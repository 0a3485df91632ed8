"""`matches` for batches in memory.

Every frame of the corpus *offers* the best span that ends there. Offers are taken best first, and
one is kept if it shares no frame with a kept one. Holding all offers would take memory in
proportion to the corpus, and finding their starts would double the work. So there are two passes:

1. Compute the profiles, a stretch at a time, and note only the least value in each *chunk* of
   frames. Keep the chunks that can matter: those up to `max_distance`, and with `k` the best few.
2. Compute those chunks again with their starts, and choose among their spans.

The spans that rank before the worst kept chunk are all in kept chunks, so the choice among them is
the same as among all spans. Under a free slope, long spans may leave fewer than `k`. Both passes
then run again with more chunks.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Ragged
from distrag.device import Array, namespace, to_host, using_device_of
from distrag.dtw.spans import (
    Spans,
    WantedSpans,
    best,
    last_of_full,
    max_offers,
    records_of,
    require_selective,
)
from distrag.dtw.subsequence import SearchJob, SubsequenceDTW
from distrag.kernels.gather import lengths_to_splits, splits_to_ids
from distrag.kernels.profiles import Profiles, Warping, band_height, least_in_parts
from distrag.kernels.profiles.disjoint import disjoint
from distrag.metrics import precision
from distrag.pairwise.job import even_runs, home_of
from distrag.pairwise.range_errors import range_error

_MIN_CHUNK, _MAX_CHUNK = 128, 4096
_OFFERS_PER_BATCH = 1 << 22

_Labels = list[tuple[NDArray[np.int64], NDArray[np.int64]]]


def find(
    queries: Ragged,
    corpus: Ragged,
    measure: SubsequenceDTW,
    wanted: WantedSpans,
    first_query: int = 0,
    first_row: int = 0,
) -> Spans:
    """Return the queries' matches in `corpus`.

    Both may be parts of larger batches, which start at the rows `first_query` and `first_row`.
    """
    with using_device_of(home_of(queries, corpus)):
        job, labels = measure._job(queries, corpus), _Labels()
        if wanted.exclude_same is not None:
            labels.append(job.labels(wanted.exclude_same))
        if wanted.exclude_self:
            labels.append(
                (first_query + np.arange(len(queries)), first_row + np.arange(len(corpus)))
            )
        height = band_height(job.device, job.dtype, len(corpus.values))
        bands = [
            _find_for_band(job, rows, wanted, labels) for rows in job.cut(job.x_splits, height)
        ]
        return Spans.stack(Spans.none(0, job.dtype), *bands)


def _find_for_band(job: SearchJob, rows: slice, wanted: WantedSpans, labels: _Labels) -> Spans:
    """Search the corpus for a band of queries, a block of rows at a time."""
    x = job.x_rows(rows)
    parts, offers = [Spans.none(len(x), job.dtype)], np.zeros(len(x), np.int64)
    limits = np.full(len(x), min(wanted.max_distance, float(np.finfo(job.dtype).max)), job.dtype)
    for columns in job.cut(job.y_splits, len(job.y)):
        profiles = Profiles.of(x, job.y_rows(columns).as_corpus(), job.warping)
        own_labels = [(mine[rows], theirs[columns]) for mine, theirs in labels]
        parts.append(_Block(job, profiles, wanted, limits, own_labels).spans())
        offers += parts[-1].offers
        require_selective(wanted, offers)
        if wanted.k is not None:
            parts = [Spans.merge(wanted, *parts)]
            limits = _lowered(limits, last_of_full(parts[0].records, wanted.k))
    return Spans.merge(wanted, *parts)


def _lowered(limits: NDArray[Any], records: NDArray[Any]) -> NDArray[Any]:
    """Return each query's limit, or the distance of its record if it has one."""
    limits = limits.copy()
    limits[records["query"]] = records["distance"]
    return limits


@dataclass(frozen=True)
class _Block:
    """A band of queries against some rows. A chunk is a record of `distance`, `query`, `number`."""

    job: SearchJob
    profiles: Profiles
    wanted: WantedSpans
    limits: NDArray[Any]
    """For each query, the greatest distance that is of interest."""
    labels: _Labels
    """For each exclusion, a number for each query and each row. Equal ones are not matched."""

    def spans(self) -> Spans:
        """Return the matches."""
        x, y, k = self.profiles.x, self.profiles.y, self.wanted.k
        ceiling = self._ceiling()
        records, offers = self._all_matches() if k is None else self._best_matches(k)
        if self.profiles.warping is not Warping.STANDARDIZED:
            fields = (records[name] for name in ("distance", "row", "start", "stop"))
            precision.refuse_underflow(self.job, x, y, *fields, rows=records["query"])
        return Spans(records, offers, x.penalties == 0, len(y), len(y.frames), ceiling)

    def _ceiling(self) -> float:
        """Return `precision.ceiling_of` the block.

        In standardised spans only differences can overflow, in float64. That is refused at once.
        """
        x, y = self.profiles.x, self.profiles.y
        if self.profiles.warping is not Warping.STANDARDIZED:
            return precision.ceiling_of(self.job, x, y)
        if max(x.magnitudes.largest, y.magnitudes.largest) > np.finfo(np.float64).max / 8:
            raise range_error("overflow", self.job.dtype)
        return np.inf

    @functools.cached_property
    def _chunk(self) -> int:
        """The frames in a chunk: a power of two, and about half as many as a match may have."""
        run_up = int(self.profiles.run_ups.max())
        return min(max(1 << (run_up // 2).bit_length(), _MIN_CHUNK), _MAX_CHUNK)

    def _all_matches(self) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """Return the matches up to the limits, and each query's number of offers."""
        found, counts = [self._no_chunks], np.zeros(len(self.limits), np.int64)
        alarm = max_offers(self.wanted) // self._chunk
        for stretch in self.profiles.stretches(self._chunk):
            minima = self._distances(self._least_sums(stretch, self.limits))
            found.append(self._chunks(stretch, minima, minima <= self.limits[:, None]))
            counts += np.bincount(found[-1]["query"], minlength=len(counts))
            if counts.max() > alarm:  # Count that query's offers, to refuse a threshold early.
                chunks, alarm = np.concatenate(found), 2 * counts.max()
                offers = self._offers(chunks[chunks["query"] == counts.argmax()], self._no_chunks)
                require_selective(self.wanted, np.array([len(batch) for batch in offers]))
        return self._choose(np.concatenate(found), self._no_chunks)

    def _best_matches(self, k: int) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """Return the best `k` matches up to the limits, and each query's number of offers."""
        # A kept span rules out the offers within a run-up of its stop, on either side.
        count = k * (2 * int(self.profiles.run_ups.max()) // self._chunk + 2)
        while True:
            chunks = self._best_chunks(count)
            for tried in sorted({min(2 * k, count), count}):  # Fewer are often enough.
                worst = last_of_full(own := best(chunks, tried), tried)
                records, offers = self._choose(own, worst)
                found = np.bincount(records["query"], minlength=len(offers))
                if (found[worst["query"]] >= k).all():
                    return best(records, k), offers
            count *= 4

    def _best_chunks(self, count: int) -> NDArray[Any]:
        """Return each query's best `count` chunks up to its limit, in the order of `best`."""
        chunks, least = self._no_chunks, np.empty((len(self.limits), 0), self.job.dtype)
        worst = np.full_like(self.limits, np.inf)  # each query's last of the `count` least so far
        for stretch, minima in self._minima(limits := self.limits.copy()):
            is_wanted = minima < worst[:, None]  # In a tie, an earlier chunk wins.
            if (least := np.hstack([least, minima])).shape[1] >= count:
                least = np.partition(least, count - 1, axis=1)[:, :count]
                worst = least[:, -1]
            is_wanted &= minima <= np.minimum(limits, worst, out=limits)[:, None]
            chunks = chunks[chunks["distance"] <= worst[chunks["query"]]]
            chunks = np.concatenate([chunks, self._chunks(stretch, minima, is_wanted)])
        return best(chunks, count)

    @property
    def _no_chunks(self) -> NDArray[Any]:
        return records_of(self.limits[:0], query=0, number=0)

    def _minima(self, limits: NDArray[Any]) -> Iterator[tuple[range, NDArray[Any]]]:
        """Yield each stretch, with each query's least distance in each of its chunks.

        They are exact up to the `limits`, which the caller may lower meanwhile. A GPU works on the
        next stretch while the caller has this one.
        """
        ready: list[tuple[range, NDArray[Any]]] = []
        for stretch in self.profiles.stretches(self._chunk):
            sums = self._least_sums(stretch, limits)
            yield from ready
            ready = [(stretch, self._distances(sums))]
        yield from ready

    def _distances(self, sums: Array) -> NDArray[Any]:
        """Bring a matrix of sums, with a row for each query, to the host as distances."""
        return np.asarray(self.job.finish(to_host(sums), self.profiles.x.lengths[:, None]))

    def _least_sums(self, stretch: range, limits: NDArray[Any]) -> Array:
        """Return each query's least sum in each chunk of a stretch, on the device."""
        x, y = self.profiles.x, self.profiles.y
        sums = self.profiles.sums(stretch, self.job.sums_up_to(limits, x.lengths))
        if self.labels:
            xp = namespace(sums)
            splits = xp.asarray(y.row_splits.clip(stretch.start, stretch.stop) - stretch.start)
            rows = splits_to_ids(splits, len(stretch))
            for mine, theirs in self.labels:
                sums[xp.asarray(mine)[:, None] == xp.asarray(theirs)[rows]] = np.inf
        return least_in_parts(sums, np.arange(0, len(stretch), self._chunk))[0]

    def _chunks(self, stretch: range, minima: NDArray[Any], mask: NDArray[Any]) -> NDArray[Any]:
        """Return the records of the chunks under a mask."""
        queries, numbers = np.divmod(places := np.flatnonzero(mask), mask.shape[1])
        numbers += stretch.start // self._chunk
        return records_of(minima.ravel()[places], query=queries, number=numbers)

    def _choose(self, chunks: NDArray[Any], worst: NDArray[Any]) -> tuple[NDArray[Any], Any]:
        """Return the matches among some `_offers`, and each query's number of offers."""
        y, none = self.profiles.y, Spans.none(len(self.limits), self.job.dtype)
        found, counts = [none.records], none.offers
        for offers in self._offers(chunks, worst):
            counts += np.bincount(offers["query"], minlength=len(counts))
            require_selective(self.wanted, counts, len(y.frames))
            # Each query and row gets positions of its own, so that all are chosen at once.
            origins = offers["query"] * len(y.frames) + y.row_splits[offers["row"]]
            bounds = origins + offers["start"], origins + offers["stop"]
            found.append(offers[disjoint(offers["distance"], *bounds)])
        return np.concatenate(found), counts

    def _offers(self, chunks: NDArray[Any], worst: NDArray[Any]) -> Iterator[NDArray[Any]]:
        """Yield the records of the spans that end in some chunks, for some queries at a time.

        Spans that rank after their query's `worst` chunk, if it has one, are left out.
        """
        x, y = self.profiles.x, self.profiles.y
        limits, last_chunks = _lowered(self.limits, worst), np.full(len(x), len(y.frames))
        last_chunks[worst["query"]] = worst["number"]
        chunks = chunks[np.lexsort((chunks["number"], chunks["query"]))]
        splits = lengths_to_splits(np.bincount(chunks["query"], minlength=len(x)))
        for batch in even_runs(splits * self._chunk, _OFFERS_PER_BATCH):
            own = chunks[splits[batch.start] : splits[batch.stop]]
            queries, sums, starts, stops = self.profiles.matches(
                own["query"],
                own["number"] * self._chunk,
                self._chunk,
                self.job.sums_up_to(limits, x.lengths),
            )
            distances = self.job.finish(sums, x.lengths[queries])
            is_early = (stops - 1) // self._chunk <= last_chunks[queries]
            kept = (distances < limits[queries]) | ((distances == limits[queries]) & is_early)
            rows = np.searchsorted(y.row_splits, stops) - 1
            for mine, theirs in self.labels:
                kept &= mine[queries] != theirs[rows]
            start, stop = starts - y.row_splits[rows], stops - y.row_splits[rows]
            yield records_of(distances, query=queries, row=rows, start=start, stop=stop)[kept]
