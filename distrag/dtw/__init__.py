"""Dynamic time warping between ragged batches of sequences, in memory or lazily.

The value of a pair is the least sum of local costs over paths with the steps (1, 0), (0, 1) and
(1, 1). A sequence is (time,) or (time, channels). The work runs on the device that the setting
``distrag.device`` names. Its type is NumPy's promotion of both sides with float32, except that
integers in memory beside float32 stay in float32 if it holds them exactly. No integer is rounded,
and a value that overflows or underflows the type is an error.

A batch is a `Ragged`, a `RaggedCollection`, a list of sequences, or an array of the shape
(rows, time, ...), in memory or lazy. In an array, or a list of sequences of one length, NaN frames
at the end of a row are padding. If either batch is lazy the result is lazy, and unknown sizes are
resolved first. Otherwise it is an array: on the GPU if either batch is, and else on the host.

The functions share these options:

metric
    The local cost, under SciPy's name: ``"sqeuclidean"``, ``"euclidean"``, ``"cityblock"`` or
    ``"cosine"``; or ``"hypot"``, which is no distance.
window
    The radius of a band around the diagonal, widened by the difference in length. An int is cells,
    and a float is that fraction of the pair's longer length, rounded up.
normalize
    Whether to divide the sum by the two lengths together; in `search`, by the query's.
root
    Whether then to take the square root of the value, as tslearn and dtaidistance do.
"""

from distrag.dtw.clustering import KMeans, barycenter, kmeans
from distrag.dtw.functions import cdist, distance, knn, pairs, paths, radius_neighbors, search

__all__ = [
    "KMeans",
    "barycenter",
    "cdist",
    "distance",
    "kmeans",
    "knn",
    "pairs",
    "paths",
    "radius_neighbors",
    "search",
]
