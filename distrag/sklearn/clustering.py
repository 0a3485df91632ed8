"""k-means under DTW, as an estimator."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.utils import check_random_state

from distrag import dtw
from distrag.arrays.core.validation import at_least, first_true
from distrag.graph.plans.results import host_arrays
from distrag.metrics import DTW
from distrag.sklearn.samples import RowEstimator


class TimeSeriesKMeans(
    ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, RowEstimator
):
    """Run `distrag.dtw.kmeans` from `n_init` starts, and keep the result of the least inertia.

    `random_state` seeds the starts. See `distrag.sklearn` for `channels_first`, and
    `distrag.dtw.kmeans` for the other parameters.

    Fitting sets ``cluster_centers_``, a `Ragged`; ``labels_``; ``n_iter_``; and ``inertia_``, the
    mean of the squared distances from the centres, as in tslearn.
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        n_init: int = 4,
        window: float | None = None,
        max_iter: int = 30,
        tol: float = 1e-5,
        random_state: Any = 0,
        channels_first: bool | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.n_init = n_init
        self.window = window
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.channels_first = channels_first

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the centres."""
        rows, starts = self._sequences(X, reset=True), at_least(1, self.n_init, "n_init")
        seeds = check_random_state(self.random_state).randint(2**31 - 1, size=starts).tolist()
        options: Any = {"window": self.window, "max_iter": self.max_iter, "tol": self.tol}
        runs = (dtw.kmeans(rows, self.n_clusters, seed=seed, **options) for seed in seeds)
        best = min(runs, key=lambda run: run.inertia)
        self.cluster_centers_, self.inertia_ = best.centres, best.inertia
        self.n_iter_, self._n_features_out = best.iterations, self.n_clusters
        (self.labels_,) = host_arrays(best.labels)
        return self

    def transform(self, X: Any) -> NDArray[Any]:
        """Return each row's distance from each centre: the root of the DTW value."""
        rows = self._sequences(X, reset=False)
        (distances,) = host_arrays(
            dtw.cdist(rows, self.cluster_centers_, window=self.window, root=True)
        )
        return distances

    def predict(self, X: Any) -> NDArray[np.int64]:
        """Return each row's nearest centre."""
        return self._nearest(X)[1]

    def score(self, X: Any, y: Any = None) -> float:
        """Return the negative of the rows' inertia."""
        return -float(self._nearest(X)[0].mean(dtype=float))

    def _nearest(self, X: Any) -> tuple[NDArray[Any], NDArray[np.int64]]:
        rows = self._sequences(X, reset=False)
        values, labels = host_arrays(*dtw.knn(rows, self.cluster_centers_, window=self.window))
        return values[:, 0], labels[:, 0]

    def _sequences(self, X: Any, *, reset: bool) -> Any:
        rows = self._samples(X, DTW(), reset=reset)
        if (row := first_true(host_arrays(rows.lengths())[0] == 0)) is not None:
            raise ValueError(f"Expected rows that have frames, but row {row} is empty.")
        return rows

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags
