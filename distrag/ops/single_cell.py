"""The two steps of a single-cell analysis that lie between distrag's general ones."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import CSR
from distrag.arrays.core.attrs.pandas_input import KEY_NAMES
from distrag.arrays.core.validation import at_least, first_true
from distrag.arrays.methods.backend import Backend
from distrag.arrays.methods.sparse.backend import require_sparse
from distrag.graph.plans.results import host_arrays
from distrag.ops import covariance
from distrag.ops.dense_rows import with_backend
from distrag.ops.distances import Batch, Metric, knn

_MAX_MEAN = 1e9  # of a gene's normalised counts
_BISECTIONS, _LOG_RANGE = 24, 20.0  # of the bandwidths that are tried
_LEAST_BANDWIDTH = 1e-3  # as a share of the mean distance


def highly_variable_genes(
    logs: Any, n_top_genes: int = 2000, *, n_bins: int = 20
) -> NDArray[np.bool_]:
    """Return a mask of the genes that vary most, as scanpy's flavour ``"seurat"`` does.

    `logs` is a sparse matrix of cells by genes, after ``normalize`` and ``log1p``. It is read once,
    at this call. A gene's dispersion is compared with those of the genes whose means fall into the
    same of `n_bins` bins. Genes that tie for the last place are all kept.
    """
    require_sparse(logs := with_backend(logs))
    count, bins = at_least(1, n_top_genes, "n_top_genes"), at_least(1, n_bins, "n_bins")
    if (base := logs.metadata.get("log_base", math.e)) != math.e:
        raise ValueError(
            f"Expected natural logarithms, but the file says that their base is {base}. Pass "
            f"m * np.log({base}) or, if these are natural ones, m.with_metadata(log_base=None)."
        )
    with np.errstate(over="ignore"):
        _, means, variances = covariance.moments(np.expm1(logs.tocsr()))
    if logs.dtype.kind != "f" or not ((means >= 0) & (means < _MAX_MEAN)).all():
        raise ValueError("Expected logarithms of counts, as from normalize(total=1e4).log1p().")
    if not len(varying := np.flatnonzero(variances > 0)):
        return np.zeros(len(means), bool)
    dispersions, levels = np.log(variances[varying] / means[varying]), np.log1p(means)
    groups = np.searchsorted(
        np.linspace(levels.min(), levels.max(), bins + 1)[1:-1], levels[varying]
    )
    scores = np.full(len(means), -np.inf)
    for group in np.unique(groups):
        own = dispersions[groups == group]
        spread = own.std(ddof=1) if len(own) > 1 else None
        # A gene that is alone in its bin gets 1.
        scores[varying[groups == group]] = (
            1 if spread is None else (own - own.mean()) / (spread or 1)
        )
    return np.asarray(scores >= np.sort(scores[varying])[-min(count, len(varying))])


def neighbor_graph(
    x: Batch, n_neighbors: int = 15, *, metric: Metric = "euclidean"
) -> dict[str, CSR]:
    """Return the graph that scanpy's ``neighbors`` makes, from the exact neighbours of `knn`.

    It runs at once, and the result is on the host. Pass it as `obsp` to `write_anndata`. Its
    ``"distances"`` are each row's from its ``n_neighbors - 1`` nearest others, since scanpy counts
    the row itself. Its ``"connectivities"`` are UMAP's symmetric weights. Both keep the rows'
    keys, by which `write_anndata` checks their order.
    """
    others = at_least(2, n_neighbors, "n_neighbors") - 1
    found = knn(x, x, k=others, metric=metric, exclude_self=True)
    distances, indices = host_arrays(*found)
    if (row := first_true(~np.isfinite(distances[:, -1]) | (distances[:, 0] < 0))) is not None:
        raise ValueError(f"Expected finite distances of 0 or more, but row {row} has others.")

    attrs = x.row_attrs if isinstance(x, Backend) else {}
    keys = {name: attrs[name] for name in KEY_NAMES if name in attrs}

    def graph(values: NDArray[Any]) -> CSR:
        splits = others * np.arange(len(values) + 1)
        shape = len(values), len(values)
        return CSR(values.ravel(), indices.ravel(), splits, shape=shape, row_attrs=keys)

    weights = graph(_memberships(distances).astype(np.float32)).to_scipy()
    union = weights + weights.T - weights.multiply(weights.T)
    return {
        "distances": graph(distances),
        "connectivities": CSR.from_scipy(union).eliminate_zeros().with_row_attrs(**keys),
    }


def _memberships(distances: NDArray[Any]) -> NDArray[Any]:
    """Return weights that fall off from 1 at each row's nearest distinct neighbour.

    Each row's bandwidth is found by bisection, so that its weights add up to ``log2(n_neighbors)``.
    """
    rows, others = distances.shape
    nearest = np.where(distances > 0, distances, np.inf).min(axis=1, keepdims=True)
    unit = distances.sum(axis=1, keepdims=True) / (others + 1)
    excess = np.maximum(distances - nearest, 0) / np.where(unit > 0, unit, 1)
    low, width = np.full((rows, 1), math.log(_LEAST_BANDWIDTH), excess.dtype), _LOG_RANGE
    for _ in range(_BISECTIONS):
        width /= 2
        totals = np.exp(-excess / np.exp(low + width)).sum(axis=1, keepdims=True)
        low += width * (totals < math.log2(others + 1))
    return np.exp(-excess / np.exp(low))
