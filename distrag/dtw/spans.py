"""The matches that `matches` finds in part of a corpus, the merging of parts, and the results."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Ragged
from distrag.arrays.core.validation import at_least
from distrag.kernels.gather import lengths_to_splits
from distrag.pairwise.arguments import check_exclusions, check_radius
from distrag.pairwise.range_errors import range_error

_FIELDS = "distance", "row", "start", "stop"  # in the order of `SearchResult`
_OFFERS_ALWAYS_ALLOWED, _MAX_OFFERS = 1 << 16, 1 << 22
_TELLING_FRAMES, _TELLING_QUERIES = 1 << 13, 8
_MAX_K = 1 << 40  # A larger k changes nothing, and could overflow.


@dataclass(frozen=True)
class WantedSpans:
    """The options of `matches` that say which matches are wanted."""

    k: int | None
    max_distance: float
    exclude_self: bool
    exclude_same: str | None
    corpus_frames: int | None
    """The number of frames in the whole corpus, if it is known in advance."""

    @classmethod
    def checked(
        cls,
        queries: Any,
        corpus: Any,
        *,
        k: int | None,
        max_distance: float | None,
        exclude_self: bool,
        exclude_same: str | None,
    ) -> WantedSpans:
        """Check the user's options against the batches."""
        if k is None and max_distance is None:
            raise TypeError("Expected k, max_distance or both, to say which matches are wanted.")
        if k is not None:
            at_least(1, k, "k")
            k = min(int(k), _MAX_K)
        limit = np.inf if max_distance is None else check_radius(max_distance, "max_distance")
        check_exclusions(queries, corpus, exclude_self, exclude_same)
        if isinstance(corpus, Ragged):
            return cls(k, limit, exclude_self, exclude_same, len(corpus.values))
        sizes = corpus._plan.sizes
        frames = int(sizes.items.sum()) if sizes.total_is_exact else None
        return cls(k, limit, exclude_self, exclude_same, frames)


@dataclass(frozen=True)
class Spans:
    """Some queries' matches in consecutive rows of a corpus, numbered from 0, on the host."""

    records: NDArray[Any]
    """One for each match, as `records_of` makes them. They are in the order of their queries,
    distances, rows and stops."""
    offers: NDArray[np.int64]
    """For each query, the number of frames at which a span of interest ends."""
    is_searched: NDArray[np.bool_]
    """False for a query that is empty or not finite, and for all if there are no rows."""
    corpus_rows: int = 0
    corpus_frames: int = 0
    ceiling: float = np.inf
    """A distance that is this large may have overflowed."""

    @classmethod
    def none(cls, queries: int, dtype: np.dtype[Any]) -> Spans:
        """Return the matches of some queries in no rows."""
        records = records_of(np.empty(0, dtype), query=0, row=0, start=0, stop=0)
        return cls(records, np.zeros(queries, np.int64), np.zeros(queries, bool))

    @classmethod
    def merge(cls, wanted: WantedSpans, *parts: Spans) -> Spans:
        """Merge the same queries' matches in consecutive parts of a corpus."""
        offsets = lengths_to_splits([part.corpus_rows for part in parts])
        records = np.concatenate([part.records for part in parts])
        records["row"] += offsets[:-1].repeat([len(part.records) for part in parts])
        offers = np.sum([part.offers for part in parts], axis=0)
        require_selective(wanted, offers)
        return cls(
            best(records, wanted.k),
            offers,
            np.any([part.is_searched for part in parts], axis=0),
            int(offsets[-1]),
            sum(part.corpus_frames for part in parts),
            min(part.ceiling for part in parts),
        )

    @classmethod
    def stack(cls, *bands: Spans) -> Spans:
        """Join the matches of consecutive bands of queries in the same rows."""
        offsets = lengths_to_splits([len(band.offers) for band in bands])
        records = np.concatenate([band.records for band in bands])
        records["query"] += offsets[:-1].repeat([len(band.records) for band in bands])
        return replace(
            bands[-1],
            records=records,
            offers=np.concatenate([band.offers for band in bands]),
            is_searched=np.concatenate([band.is_searched for band in bands]),
            ceiling=min(band.ceiling for band in bands),
        )

    def result(self, field: int, wanted: WantedSpans) -> Ragged:
        """Return one field of `SearchResult`. The part must be the whole corpus.

        Raises `ValueError` if a match may be missing because its distance has overflowed.
        """
        require_selective(replace(wanted, corpus_frames=self.corpus_frames), self.offers)
        records, queries = self.records, len(self.offers)
        if self.ceiling < np.inf and self.ceiling <= wanted.max_distance:
            trusted = records["query"][records["distance"] < self.ceiling]
            is_short = np.bincount(trusted, minlength=queries) < (wanted.k or np.inf)
            if (is_short & self.is_searched).any():
                raise range_error("overflow", records.dtype["distance"])
        splits = np.searchsorted(records["query"], np.arange(queries + 1))
        return Ragged(records[_FIELDS[field]].copy(), splits)

    def __sizeof__(self) -> int:
        return self.records.nbytes + self.offers.nbytes


def max_offers(wanted: WantedSpans) -> int:
    """Return the most offers that one query may have under a threshold."""
    if wanted.corpus_frames is None:
        return _MAX_OFFERS
    return min(max(wanted.corpus_frames // 2, _OFFERS_ALWAYS_ALLOWED), _MAX_OFFERS)


def require_selective(wanted: WantedSpans, offers: NDArray[np.int64], frames: int = 0) -> None:
    """Raise `ValueError` if there is no `k`, and the threshold matches nearly everything.

    A task may see too little of the corpus for any query to pass `max_offers`. If it gives its
    `frames`, several queries that match nearly all of them are enough.
    """
    if wanted.k is not None:
        return
    is_large = (
        frames >= _TELLING_FRAMES and (wanted.corpus_frames or np.inf) > _OFFERS_ALWAYS_ALLOWED
    )
    is_telling = is_large and np.count_nonzero(offers > 0.9 * frames) >= _TELLING_QUERIES
    if is_telling or offers.max(initial=0) > max_offers(wanted):
        raise ValueError(
            f"max_distance={wanted.max_distance:g} matches nearly everything: one query alone is "
            f"that near to the spans that end at {offers.max():,} frames or more. Ask for the best "
            "few with k. Their distances show what a real match costs."
        )


def records_of(distance: NDArray[Any], **integers: Any) -> NDArray[Any]:
    """Return a structured array with a distance and some int64 fields, among them `query`."""
    fields = [("distance", distance.dtype), *((name, np.int64) for name in integers)]
    records = np.empty(len(distance), fields)
    for name, values in {"distance": distance, **integers}.items():
        records[name] = values
    return records


def best(records: NDArray[Any], count: int | None) -> NDArray[Any]:
    """Order records by query and distance, and keep at most `count` of each query. It is stable."""
    records = records[np.lexsort((records["distance"], records["query"]))]
    return records if count is None else records[_ranks(records) < count]


def last_of_full(records: NDArray[Any], count: int | None) -> NDArray[Any]:
    """Given the result of `best`, return the worst record of each query that has `count`."""
    return records[:0] if count is None else records[_ranks(records) == count - 1]


def _ranks(records: NDArray[Any]) -> NDArray[np.int64]:
    queries = np.ascontiguousarray(records["query"])
    return np.arange(len(records)) - np.searchsorted(queries, queries)
