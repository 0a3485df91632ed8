"""The measure of `search` and `matches`, which lays a query over any span of a row."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from distrag.arrays import Ragged
from distrag.device import Array, namespace, to_device, to_host
from distrag.dtw import alignment
from distrag.kernels import dtw as kernels
from distrag.kernels.dtw.sequences import PLAIN, Sequences
from distrag.kernels.profiles import Profiles, Warping
from distrag.metrics import DTW, precision
from distrag.metrics.sequence_jobs import SequenceJob
from distrag.pairwise.arguments import require_flags
from distrag.pairwise.job import Labels
from distrag.pairwise.top_k import Neighbours

_Matrix = TypeVar("_Matrix")


class SearchResult(NamedTuple, Generic[_Matrix]):
    """The results of `search`, of the shape (queries, k), or the ragged results of `matches`."""

    distances: _Matrix
    indices: _Matrix
    starts: _Matrix
    stops: _Matrix


@dataclass(frozen=True, eq=False, kw_only=True)
class SubsequenceDTW(DTW):
    """DTW between a query and the span of a row that it matches best."""

    limit_slope: bool = False
    standardize: bool = False

    _neighbour_fields = SearchResult._fields

    def __post_init__(self) -> None:
        super().__post_init__()
        require_flags(limit_slope=self.limit_slope, standardize=self.standardize)
        if self.standardize and self.cost == "cosine":
            raise ValueError(
                "Expected a metric other than 'cosine' with standardize=True. For frames whose "
                "scale should not count, 'cosine' needs no standardising."
            )
        if self.window is not None and not self.standardize:
            raise ValueError(
                "Expected a window only with standardize=True, where a match has the query's "
                "length. Otherwise limit_slope bounds the warping."
            )

    def _job(self, x: Ragged, y: Ragged) -> SearchJob:
        return SearchJob(x, y, self)


class SearchJob(SequenceJob):
    """Finds each query's best match in each row, and where it starts and stops."""

    def __init__(self, x: Ragged, y: Ragged, measure: SubsequenceDTW) -> None:
        finishing = {"root": measure.root, "normalize": measure.normalize}
        super().__init__(x, y, measure, measure.cost, measure.window, PLAIN, **finishing)
        self.warping = Warping.LIMITED if measure.limit_slope else Warping.FREE
        if measure.standardize:
            self.warping = Warping.STANDARDIZED

    def nearest(
        self, x: Sequences, y: Sequences, k: int, labels: Labels, so_far: Array | None
    ) -> Neighbours:
        y, has_profiles = y.as_corpus(), self.warping is Warping.LIMITED or x.on_tensor_cores
        profiles = Profiles.of(x, y, self.warping) if has_profiles else None
        matrices = profiles.best_in_rows(self.ranker) if profiles else kernels.matches(x, y)
        sums, all_stops = (to_device(matrix, self.ranker) for matrix in matrices)
        values, ceiling = self.finish(sums, x.lengths[:, None]), precision.ceiling_of(self, x, y)
        precision.cap(x, y, values, ceiling)
        best, xp = self.best_in(values, k, self.skipped(labels)), namespace(values)
        distances, rows = best.fields
        has_match = (distances < ceiling) & xp.asarray(x.lengths[:, None] > 0)
        stops = xp.where(has_match, xp.take_along_axis(all_stops, rows, axis=1), 0).astype(np.int64)
        if profiles:
            starts = xp.asarray(profiles.starts_in_rows(to_host(rows), to_host(stops)))
        else:
            starts = alignment.starts_of(self, x, y, rows, stops, distances)
        return self.checked_neighbours(x, y, replace(best, fields=(distances, rows, starts, stops)))
