"""Measures for sequences and tokens, to pass as ``metric=`` to `distrag.knn` and its kin.

Each takes batches as `distrag.dtw` does. All but `Levenshtein` take any number of channels, and a
`window`: the radius of a Sakoe-Chiba band, as `distrag.dtw` describes it.

>>> import distrag as dr
>>> dr.pairs([[1, 3, 4, 2]], [[2, 5, 1]], metric=dr.metrics.MSM(c=1.0)).tolist()
[5.0]
"""

from distrag.metrics.elastic import DTW, MSM, TWE, SoftDTW
from distrag.metrics.levenshtein import Levenshtein
from distrag.pairwise.measure import Measure

__all__ = ["DTW", "MSM", "TWE", "Levenshtein", "Measure", "SoftDTW"]
