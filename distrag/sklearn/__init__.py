"""Estimators for scikit-learn's pipelines and searches. Imports scikit-learn.

Their ``X`` is a `distrag.Ragged`, a collection, a list of sequences, or an array. An array may be
(rows, time); (rows, time, channels), padded with NaN, as in tslearn; or (rows, channels, time), as
in aeon. Where the shapes allow both of the last two, and the first would have several frames but
fewer than channels, say which it is with the parameter ``channels_first``.

A collection stays lazy, and is read by each call. Results are NumPy's and SciPy's arrays.
"""

from distrag.formats.extras import required

required("sklearn")

from distrag.sklearn.clustering import TimeSeriesKMeans  # noqa: E402
from distrag.sklearn.neighbors import (  # noqa: E402
    KNeighborsClassifier,
    KNeighborsRegressor,
    KNeighborsTransformer,
)

__all__ = [
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "KNeighborsTransformer",
    "TimeSeriesKMeans",
]
