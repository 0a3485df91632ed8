"""Nearest-neighbour estimators under any measure."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_matrix
from sklearn.base import (
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    MultiOutputMixin,
    RegressorMixin,
    TransformerMixin,
)
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from distrag.arrays.core.attrs.pandas_input import require_same_order
from distrag.arrays.core.validation import at_least, first_true, one_of
from distrag.device import is_array
from distrag.graph.plans.results import host_arrays
from distrag.metrics.names import as_measure
from distrag.metrics.vectors import VectorMeasure
from distrag.ops.distances import Metric, knn
from distrag.sklearn.samples import RowEstimator

Weights: TypeAlias = str | Callable[[NDArray[Any]], NDArray[Any]]


class _Neighbours(RowEstimator):
    n_neighbors: int
    metric: Metric

    def _fit(self, X: Any) -> None:
        at_least(1, self.n_neighbors, "n_neighbors")
        self._rows = self._samples(X, as_measure(self.metric), reset=True)
        is_lazy = getattr(self._rows, "_is_lazy", False)
        self.n_samples_fit_: int = self._rows._count_rows() if is_lazy else self._rows.shape[0]

    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """Return the distances and indices of each row's nearest fitted rows, nearest first.

        With no `X`, they are those of each fitted row, other than itself.
        """
        check_is_fitted(self)
        count, measure = self.n_neighbors if n_neighbors is None else n_neighbors, self.metric
        if count > self.n_samples_fit_ - (X is None):
            raise ValueError(
                f"Expected enough fitted rows for {count} neighbours, got n_samples = "
                f"{self.n_samples_fit_}. Lower n_neighbors."
            )
        rows = self._rows if X is None else self._samples(X, as_measure(measure), reset=False)
        found = knn(rows, self._rows, k=count, metric=measure, exclude_self=X is None)
        distances, indices = host_arrays(*found)
        if (row := first_true(indices[:, -1] == self.n_samples_fit_)) is not None:
            raise ValueError(
                f"Expected {count} neighbours at a finite distance, but row {row} has fewer. "
                "Remove empty rows."
            )
        return (distances, indices) if return_distance else indices

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.input_tags.sparse = isinstance(as_measure(self.metric), VectorMeasure)
        return tags


class _Predictor(_Neighbours):
    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: Weights = "uniform",
        metric: Metric = "dtw",
        channels_first: bool | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.weights = weights
        self.metric = metric
        self.channels_first = channels_first

    def _fit_with_targets(self, X: Any, y: ArrayLike, **checks: bool) -> NDArray[Any]:
        """Fit on the rows, and return the checked targets."""
        if not callable(self.weights):
            one_of(("uniform", "distance"), self.weights, "weights")
        require_same_order(y, getattr(X, "row_attrs", {}))
        targets: NDArray[Any] = validate_data(self, y=_on_host(y), **checks)
        self._fit(X)
        if len(targets) != self.n_samples_fit_:
            raise ValueError(
                f"Expected a target for each of the {self.n_samples_fit_} rows, got {len(targets)}."
            )
        return targets

    def _shares(self, X: Any) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return each row's neighbours, and their weights, which add up to 1."""
        distances, indices = self.kneighbors(X)
        distances = distances.astype(float)
        if callable(self.weights):
            weights = self.weights(distances)
        elif self.weights == "uniform":
            weights = np.ones(distances.shape)
        elif (distances < 0).any():
            raise ValueError(
                "Expected distances of 0 or more for weights='distance'. With soft-DTW, use "
                "divergence=True."
            )
        else:  # Neighbours at the distance 0 take all of the weight.
            ones = np.ones(distances.shape)
            weights = np.divide(distances[:, :1], distances, out=ones, where=distances > 0)
        return indices, weights / weights.sum(axis=1, keepdims=True)


class _ScoreMixin:
    def score(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return a classifier's accuracy, or a regressor's coefficient of determination."""
        for column in y, sample_weight:
            require_same_order(column, getattr(X, "row_attrs", {}))
        return super().score(X, _on_host(y), _on_host(sample_weight))  # type: ignore[misc]


class KNeighborsClassifier(_ScoreMixin, ClassifierMixin, _Predictor):
    """Classify rows by the vote of their nearest fitted rows. A tie goes to the first class.

    Parameters
    ----------
    n_neighbors
        How many rows vote.
    weights
        ``"uniform"``, ``"distance"`` for the inverse of the distance, or a function of the
        distances.
    metric
        A name or a measure, as for `distrag.knn`. Those for vectors also take sequences that all
        have one length.
    channels_first
        See `distrag.sklearn`.

    Examples
    --------
    >>> model = KNeighborsClassifier(1).fit([[0, 1, 2], [2, 0]], ["up", "down"])
    >>> model.predict([[0, 0, 1, 2, 2]]).tolist()
    ['up']
    """

    def fit(self, X: Any, y: ArrayLike) -> Self:
        """Keep the rows and their classes."""
        check_classification_targets(targets := self._fit_with_targets(X, y))
        if targets.dtype.kind in "OTU" and (row := first_true(targets == "")) is not None:
            raise ValueError(
                f"Expected a class for each row, but that of row {row} is missing. Drop such rows, "
                "with the mask y != ''."
            )
        self.classes_, self._labels = np.unique(targets, return_inverse=True)
        return self

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Return each row's share of the votes for each of ``classes_``."""
        indices, shares = self._shares(X)
        votes = np.zeros((len(indices), len(self.classes_)))
        np.add.at(votes, (np.arange(len(indices))[:, None], self._labels[indices]), shares)
        return votes

    def predict(self, X: Any) -> NDArray[Any]:
        """Return each row's class."""
        winners = self.predict_proba(X).argmax(axis=1)
        return self.classes_[winners]


class KNeighborsRegressor(_ScoreMixin, MultiOutputMixin, RegressorMixin, _Predictor):
    """Predict the mean target of the nearest fitted rows. See `KNeighborsClassifier`."""

    def fit(self, X: Any, y: ArrayLike) -> Self:
        """Keep the rows and their targets, of the shape (rows,) or (rows, outputs)."""
        self._targets = self._fit_with_targets(X, y, multi_output=True).astype(float)
        return self

    def predict(self, X: Any) -> NDArray[np.float64]:
        """Return each row's target."""
        indices, shares = self._shares(X)
        return np.einsum("ij,ij...->i...", shares, self._targets[indices])


class KNeighborsTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _Neighbours):
    """Turn rows into a graph of their nearest fitted rows, for ``metric="precomputed"``.

    In the `mode` ``"distance"``, a row has ``n_neighbors + 1`` entries, as in scikit-learn, since a
    fitted row finds itself. In the mode ``"connectivity"`` it has `n_neighbors` ones. See
    `KNeighborsClassifier` for the other parameters.
    """

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        mode: str = "distance",
        metric: Metric = "dtw",
        channels_first: bool | None = None,
    ) -> None:
        self.mode = mode
        self.n_neighbors = n_neighbors
        self.metric = metric
        self.channels_first = channels_first

    def fit(self, X: Any, y: Any = None) -> Self:
        """Keep the rows."""
        one_of(("distance", "connectivity"), self.mode, "mode")
        self._fit(X)
        self._n_features_out = self.n_samples_fit_
        return self

    def transform(self, X: Any) -> csr_matrix:
        """Return the graph, of (rows, fitted rows). A row's entries are in order of distance."""
        has_distances = self.mode == "distance"
        distances, indices = self.kneighbors(X, self.n_neighbors + has_distances)
        values = distances if has_distances else np.ones_like(distances)
        splits = np.arange(len(indices) + 1) * indices.shape[1]
        return csr_matrix(
            (values.ravel(), indices.ravel(), splits), (len(indices), self.n_samples_fit_)
        )


def _on_host(column: Any) -> Any:
    return host_arrays(column)[0] if is_array(column) else column
