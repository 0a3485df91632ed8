"""Estimators for scikit-learn's pipelines and searches. Imports scikit-learn.

Their ``X`` is a `distrag.Ragged`, a collection, a list of sequences, or an array. An array may be
(rows, time); (rows, time, channels), padded with NaN, as in tslearn; or (rows, channels, time), as
in aeon. The parameter ``channels_first`` tells the last two apart. It is not needed for one
channel, for a list of unequal lengths, or for tslearn's with twice as many frames as channels.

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
