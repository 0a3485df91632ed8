"""DTW barycentres and k-means, both by DTW barycentre averaging (DBA).

A step of DBA aligns each row with its nearest centre, and replaces each frame of a centre by the
mean of the frames that are aligned with it. It takes one pass over the rows.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from distrag.arrays import Ragged
from distrag.arrays.core.validation import at_least
from distrag.device import namespace, to_host, working_bytes
from distrag.dtw import alignment
from distrag.dtw.functions import knn
from distrag.metrics import DTW
from distrag.metrics.inputs import Batch, as_rows, refuse_sparse, refuse_tokens
from distrag.pairwise import blocks
from distrag.pairwise.job import even_runs
from distrag.pairwise.lloyd import (
    CentreSums,
    Lloyd,
    Progress,
    kmeans_plus_plus,
    least_row,
    usable_sample,
)

_ROWS_FOR_A_MEDOID = 64
_ROWS_FOR_SEEDING, _ROWS_PER_SEED = 512, 16
_BYTES_PER_STEP = 128  # the temporaries for one step of a path, apart from its channels


@dataclass(frozen=True, eq=False, kw_only=True)
class KMeans:
    """The result of `kmeans`."""

    centres: Ragged
    """One row for each cluster, on the host."""
    labels: Any
    """Each row's nearest centre, or ``n_clusters`` for a row that is empty or not finite. It is an
    array, or a `DenseCollection` if the rows are lazy."""
    inertia: float
    """The mean DTW value of a row against its centre."""
    iterations: int
    """The number of iterations that were run."""


def barycenter(
    x: Batch,
    *,
    init: ArrayLike | None = None,
    window: float | None = None,
    max_iter: int = 30,
    tol: float = 1e-5,
    seed: int | None = 0,
    progress: Progress = False,
) -> NDArray[Any]:
    """Return the average sequence of the rows, by DTW barycentre averaging (DBA).

    The result is a NumPy array that locally minimises the sum of its ``sqeuclidean`` DTW values
    against the rows. It starts from the sequence `init`, and keeps that length. By default, `init`
    is the medoid of a random sample. The other options are those of `kmeans`.

    Examples
    --------
    >>> barycenter([[0, 2, 2], [0, 0, 4]], init=[0, 1]).tolist()
    [0.0, 2.6666666666666665]
    """
    lloyd, first = _prepared(x, None if init is None else [init], window, max_iter, tol, progress)
    if first is None:
        sample = _sample(lloyd.rows, _ROWS_FOR_A_MEDOID, 1, np.random.default_rng(seed))
        first = lloyd.choose(_medoid, sample)
    return lloyd.iterate(first, len(lloyd.rows))[0][0]  # type: ignore[no-any-return]


def kmeans(
    x: Batch,
    n_clusters: int,
    *,
    init: Batch | None = None,
    window: float | None = None,
    max_iter: int = 30,
    tol: float = 1e-5,
    seed: int | None = 0,
    progress: Progress = False,
) -> KMeans:
    """Cluster the rows by k-means under ``sqeuclidean`` DTW. It runs at once, even on lazy rows.

    Each iteration assigns the rows to their nearest centres, and moves each centre by one step of
    DTW barycentre averaging. A centre with no rows stays where it is.

    Rows that are empty or hold a NaN or an infinity are ignored, with a warning. They get the label
    `n_clusters`, which indexes no centre.

    Parameters
    ----------
    x
        The rows. Each iteration reads them, so store or persist a collection that is slow to make.
    n_clusters
        The number of clusters, which is at most the number of rows.
    init
        The initial centres, which keep their lengths. By default, k-means++ picks them from a
        random sample of the rows.
    window
        See `distrag.dtw`.
    max_iter, tol
        It stops after `max_iter` iterations, or when an iteration lowers the inertia by less than
        ``tol * inertia``.
    seed
        Seeds the sample and k-means++. The choice does not depend on how `x` is partitioned.
    progress
        True to print each iteration's inertia to standard error, or a function to call with the
        iteration's number and its inertia.
    """
    if isinstance(init, str):
        raise TypeError(f"Expected init to be sequences, or None for k-means++, got {init!r}.")
    count = at_least(1, n_clusters, "n_clusters")
    lloyd, first = _prepared(x, init, window, max_iter, tol, progress)
    if count > len(rows := lloyd.rows):
        raise ValueError(
            f"Expected no more clusters than the {len(rows)} rows, got n_clusters={count}."
        )
    if first is None:
        rng = np.random.default_rng(seed)
        sample = _sample(rows, max(_ROWS_FOR_SEEDING, _ROWS_PER_SEED * count), count, rng)
        first = lloyd.choose(kmeans_plus_plus, sample, count, rng)
    elif len(first) != count:
        raise ValueError(f"Expected init to have n_clusters={count} rows, got {len(first)}.")
    centres, iterations = lloyd.iterate(first, len(rows))
    distances, indices = knn(rows, centres, window=window)
    values = distances.compute() if rows._is_lazy else to_host(distances)
    inertia = float(values[values < np.inf].mean(dtype=float))
    return KMeans(centres=centres, labels=indices[:, 0], inertia=inertia, iterations=iterations)


def _prepared(
    x: Batch, init: Batch | None, window: Any, max_iter: int, tol: float, progress: Any
) -> tuple[Lloyd, Ragged | None]:
    """Check the arguments. Return the iteration, and any initial centres on the host."""
    refuse_sparse(DTW(), x, init)
    rows, first = as_rows(x, x if init is None else init)
    refuse_tokens(DTW(), rows, first)
    lloyd = Lloyd(rows, _DBA(DTW(window=window)), max_iter, tol, progress)
    if init is None:
        return lloyd, None
    if not _can_be_centres(first := _on_host(first)).all():
        raise ValueError("Expected each sequence in init to have frames, all finite.")
    return lloyd, first


def _sample(rows: Any, size: int, min_size: int, rng: np.random.Generator) -> Any:
    """Return up to `size` random rows that can be centres, on the host."""

    def draw(count: int) -> Any:
        drawn = _on_host(rows.sample(count, seed=int(rng.integers(2**63))))
        return drawn[_can_be_centres(drawn)]

    return usable_sample(draw, size, min_size, len(rows), "rows that have frames")


@dataclass(frozen=True)
class _DBA(CentreSums):
    """One step of DBA: a frame goes to the frames of the nearest centre that it is aligned with."""

    measure: DTW

    __name__ = "dba"

    def add(self, chunk: Ragged, centres: Ragged, table: Any) -> None:
        steps = to_host(chunk.row_splits()) + np.arange(len(chunk) + 1) * centres.max_size()
        sizes = steps * (_BYTES_PER_STEP + 8 * (table.shape[1] - 1))
        for run in even_runs(sizes, 8 * working_bytes(centres.device)):
            self._add_aligned(chunk[run].to(centres.device), centres, table)

    def _add_aligned(self, rows: Ragged, centres: Ragged, table: Any) -> None:
        xp, frames = namespace(table), rows.values.reshape(len(rows.values), table.shape[1] - 1)
        longest = (side[[int(side.lengths().argmax())]] for side in (centres, rows))
        alignment.require_traceable(*longest, measure=self.measure)
        labels, _ = self.assign(rows, centres, table)
        paths = alignment.paths(centres[labels], rows, self.measure)
        owners = paths.row_ids()
        targets = centres.row_splits().take(labels).take(owners) + paths.values[:, 0]
        aligned = rows.row_splits().take(owners) + paths.values[:, 1]
        # `aligned` never decreases, so each frame's steps are neighbours.
        splits = xp.searchsorted(aligned, xp.arange(len(frames) + 1))
        self.add_frames(table, frames, targets, splits)


def _on_host(rows: Any) -> Any:
    return rows.compute() if rows._is_lazy else rows.to("cpu")


def _can_be_centres(rows: Ragged) -> NDArray[np.bool_]:
    """Tell which rows are finite and not empty."""
    is_finite: Any = np.isfinite(rows)
    return np.asarray((rows.lengths() > 0) & is_finite.all(axis=tuple(range(1, rows.ndim))))


def _medoid(rows: Ragged, measure: DTW) -> list[int]:
    """Pick the row with the least summed distance to all others."""
    return [least_row(blocks.self_cdist(rows, measure))]
