"""Dynamic time warping (DTW) between batches of sequences, in memory or lazily.

A sequence has the shape (time,) or (time, channels), and one time step is a *frame*. The *value* of
a pair of sequences is the least sum of local costs over warping paths with the steps (1, 0), (0, 1)
and (1, 1).

A *batch* is a `Ragged`, a `RaggedCollection`, a list of sequences, or an array of the shape
(rows, time, ...), in memory or lazy. In an array, or in a list of equally long sequences, NaN
frames at the end of a row are padding.

If either batch is lazy, the result is a lazy collection, and any unknown partition sizes are
computed first. Otherwise the result is in memory: on the GPU if either batch is, and else on the
host. In both cases the work runs on the device that the setting ``distrag.device`` names.

The work is done in the dtype to which NumPy promotes both batches and float32. As an exception,
integers in memory that are compared with float32 are converted to float32, if that is exact.
Integers are never rounded, and a value that overflows or underflows raises `ValueError`.

The functions share these options:

metric
    The local cost of two frames, under SciPy's name: ``"sqeuclidean"``, ``"euclidean"``,
    ``"cityblock"`` or ``"cosine"``. There is also ``"hypot"``, ``sqrt(a**2 + b**2)``, which is not
    a distance.
window
    The radius of a Sakoe-Chiba band around the diagonal, which is widened by the difference between
    the two lengths. An int is a number of frames. A float is a fraction of the longer length,
    rounded up.
penalty
    Is added to the sum for each step off the diagonal.
normalize
    Whether to divide the value by the sum of the two lengths; in `search` and `matches`, by the
    query's length.
root
    Whether to take the square root of the value, after normalising, as tslearn and dtaidistance do.
"""

from distrag.dtw.clustering import KMeans, barycenter, kmeans
from distrag.dtw.functions import (
    cdist,
    distance,
    knn,
    matches,
    pairs,
    paths,
    radius_neighbors,
    search,
)
from distrag.dtw.subsequence import SearchResult
from distrag.pairwise.top_k import KNNResult

__all__ = [
    "KMeans",
    "KNNResult",
    "SearchResult",
    "barycenter",
    "cdist",
    "distance",
    "kmeans",
    "knn",
    "matches",
    "pairs",
    "paths",
    "radius_neighbors",
    "search",
]
