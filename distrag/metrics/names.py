"""The measures by name."""

from __future__ import annotations

from distrag.metrics.elastic import DTW, MSM, TWE, SoftDTW
from distrag.metrics.levenshtein import Levenshtein
from distrag.metrics.vectors import Cosine, Euclidean, SquaredEuclidean
from distrag.pairwise.measure import Measure

MEASURES: dict[str, type[Measure]] = {
    kind._name: kind
    for kind in (Euclidean, SquaredEuclidean, Cosine, DTW, SoftDTW, MSM, TWE, Levenshtein)
}


def as_measure(metric: str | Measure) -> Measure:
    """Return a measure as it is, or the one with this name and its default parameters."""
    if isinstance(metric, Measure):
        return metric
    if isinstance(metric, str) and metric in MEASURES:
        return MEASURES[metric]()
    raise (ValueError if isinstance(metric, str) else TypeError)(
        f"Expected a metric among {', '.join(MEASURES)}, or a measure such as "
        f"distrag.metrics.MSM(c=0.5), got {metric!r:.200}."
    )
