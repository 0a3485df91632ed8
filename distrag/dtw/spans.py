"""The matches that `matches` finds in part of a corpus, the merging of parts, and the results."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Ragged
from distrag.dtw.arguments import WantedSpans
from distrag.dtw.precision import range_error
from distrag.kernels.gather import lengths_to_splits

_FIELDS = "distance", "row", "start", "stop"  # in the order of `SearchResult`


@dataclass(frozen=True)
class Spans:
    """Some queries' matches in consecutive rows of a corpus, numbered from 0, on the host."""

    records: NDArray[Any]
    """One for each match, as `records_of` makes them. A query's equal distances are in the order of
    their rows and stops."""
    ends: NDArray[np.int64]
    """For each query, the number of frames at which a match up to `max_distance` ends. It is 0 if
    there is a `k`, and -1 for a query that is empty or not finite."""
    corpus_rows: int
    ceiling: float = np.inf
    """A distance that is this large may have overflowed."""

    @classmethod
    def merge(cls, wanted: WantedSpans, *parts: Spans) -> Spans:
        """Merge the same queries' matches in consecutive parts of a corpus."""
        offsets = lengths_to_splits([part.corpus_rows for part in parts])
        records = np.concatenate([part.records for part in parts])
        records["row"] += offsets[:-1].repeat([len(part.records) for part in parts])
        ends = np.maximum(sum(part.ends for part in parts), -1)
        wanted.require_selective(ends.max(initial=0))
        ceiling = min(part.ceiling for part in parts)
        return cls(best(records, wanted.k), ends, int(offsets[-1]), ceiling)

    def result(self, field: int, wanted: WantedSpans) -> Ragged:
        """Return one field of `SearchResult`. The part must be the whole corpus.

        Raises `ValueError` if a match may be missing because its distance has overflowed.
        """
        records = best(self.records, wanted.k)
        if self.ceiling < np.inf and self.ceiling <= wanted.max_distance:
            trusted = records["query"][records["distance"] < self.ceiling]
            is_short = np.bincount(trusted, minlength=len(self.ends)) < (wanted.k or np.inf)
            if (is_short & (self.ends >= 0)).any():
                raise range_error("overflow", records.dtype["distance"])
        splits = np.searchsorted(records["query"], np.arange(len(self.ends) + 1))
        return Ragged(records[_FIELDS[field]].copy(), splits)

    def __sizeof__(self) -> int:
        return self.records.nbytes + self.ends.nbytes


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
