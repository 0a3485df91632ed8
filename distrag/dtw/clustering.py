"""DTW barycentres and k-means, both by DTW barycentre averaging (DBA).

A step of DBA aligns each row with its nearest centre, and replaces each frame of a centre by the
mean of the frames that are aligned with it. It takes one pass over the rows.
"""

from __future__ import annotations

import copy
import math
import sys
import uuid
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from distrag.arrays import Ragged
from distrag.arrays.core.validation import at_least, real_number
from distrag.arrays.steps import State
from distrag.device import namespace, resolve_device, to_host, working_bytes
from distrag.dtw import alignment
from distrag.dtw.functions import knn
from distrag.graph.runtime import calls, config, lowering
from distrag.kernels import csr
from distrag.kernels.dtw.sequences import require_fit_in_float64
from distrag.metrics import DTW
from distrag.metrics.inputs import Batch, as_rows, refuse_sparse
from distrag.pairwise import blocks, neighbours
from distrag.pairwise.arguments import Wanted
from distrag.pairwise.job import even_runs
from distrag.pairwise.range_errors import range_error

Progress: TypeAlias = bool | Callable[[int, float], object]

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
    lloyd = _Lloyd(x, None if init is None else [init], window, max_iter, tol, progress)
    if (first := lloyd.init) is None:
        sample = lloyd.sample(_ROWS_FOR_A_MEDOID, 1, np.random.default_rng(seed))
        first = lloyd.choose(_medoid, sample)
    return lloyd.iterate(first)[0][0]  # type: ignore[no-any-return]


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
    lloyd = _Lloyd(x, init, window, max_iter, tol, progress)
    if count > len(lloyd.x):
        raise ValueError(
            f"Expected no more clusters than the {len(lloyd.x)} rows, got n_clusters={count}."
        )
    if (first := lloyd.init) is None:
        rng = np.random.default_rng(seed)
        sample = lloyd.sample(max(_ROWS_FOR_SEEDING, _ROWS_PER_SEED * count), count, rng)
        first = lloyd.choose(_kmeans_plus_plus, sample, count, rng)
    elif len(first) != count:
        raise ValueError(f"Expected init to have n_clusters={count} rows, got {len(first)}.")
    centres, iterations = lloyd.iterate(first)
    distances, indices = knn(lloyd.x, centres, window=window)
    values = distances.compute() if lloyd.x._is_lazy else to_host(distances)
    inertia = float(values[values < np.inf].mean(dtype=float))
    return KMeans(centres=centres, labels=indices[:, 0], inertia=inertia, iterations=iterations)


class _Lloyd:
    """Lloyd's iteration over checked rows and options. A barycentre is the case of one centre."""

    def __init__(
        self, x: Batch, init: Batch | None, window: Any, max_iter: int, tol: float, progress: Any
    ) -> None:
        refuse_sparse(DTW(), x, init)
        rows, first = as_rows(x, x if init is None else init)
        self.measure, self._max_iter = DTW(window=window), at_least(1, max_iter, "max_iter")
        if not real_number(tol, "tol") >= 0:
            raise ValueError(f"Expected tol to be 0 or more, got {tol!r}.")
        if not (isinstance(progress, bool) or callable(progress)):
            raise TypeError(f"Expected progress to be True, False or a function, got {progress!r}.")
        if rows._is_lazy:
            rows._plan.provenance.require_repeatable()
        self.x = rows.resolve_sizes() if rows._is_lazy else rows
        self.init = None if init is None else _on_host(first)
        self._left_out = 0
        self._tol, self._progress = tol, _print_progress if progress is True else progress

    def sample(self, size: int, min_size: int, rng: np.random.Generator) -> Ragged:
        """Return up to `size` random rows that can be centres, on the host.

        Raises `ValueError` if the whole batch has fewer than `min_size` such rows.
        """
        drawn = size
        while True:
            rows = _on_host(self.x.sample(min(drawn, len(self.x)), seed=int(rng.integers(2**63))))
            if len(usable := rows[_can_be_centres(rows)]) >= min_size:
                return usable[:size]  # type: ignore[no-any-return]
            if drawn >= len(self.x):
                raise ValueError(
                    f"Expected {min_size} or more rows that have frames, all finite, got "
                    f"{len(usable)}."
                )
            drawn *= 4

    def choose(self, pick: Callable[..., list[int]], sample: Ragged, *arguments: Any) -> Any:
        """Return the rows of a sample whose numbers ``pick(sample, measure, *arguments)`` returns.

        For a collection, `pick` runs as a task, since the client may lack the workers' GPU.
        """
        arguments = sample, self.measure, *arguments
        if not self.x._is_lazy:
            return sample[pick(*arguments)]
        (picks,) = lowering.run([calls.Call(("dtw-seeds", uuid.uuid4().hex), pick, arguments)])
        return sample[picks]

    def iterate(self, first: Ragged) -> tuple[Ragged, int]:
        """Iterate from the centres `first`. Return the final centres and the iteration count."""
        if not _can_be_centres(first).all():
            raise ValueError("Expected each sequence in init to have frames, all finite.")
        values = _as_centres(first.values, self.measure._dtype(self.x.dtype, self.x.dtype))
        centres = Ragged(values.reshape(-1, *self.x._schema.dense_shape), first.ragged_shape)
        iteration, before = 0, math.inf
        while iteration < self._max_iter:
            (centres, inertia), iteration = self.step(centres), iteration + 1
            if self._progress:
                self._progress(iteration, inertia)
            if before - inertia < self._tol * inertia or inertia == 0:
                break
            before = inertia
        if self._left_out:
            warnings.warn(
                f"{self._left_out:,} of {len(self.x):,} rows took no part, since they are empty or "
                "not finite. Fill in or drop their missing values to include them.",
                RuntimeWarning,
                stacklevel=3,
            )
        return centres, iteration

    def step(self, centres: Ragged) -> tuple[Ragged, float]:
        """Take one step of DBA. Return the new centres, and the inertia of the old centres."""
        fold = _DBAFold(self.measure)
        table = self.x._finish(self.x._fold(fold, (centres,)), fold.finish)
        table = table.compute() if self.x._is_lazy else to_host(table)
        if not table[-1, -1]:
            raise ValueError("Expected a row at a finite distance from a centre, got none.")
        if not np.isfinite(table).all():
            raise range_error("overflow", table.dtype)
        self._left_out = len(self.x) - int(table[-1, -1])
        sums, counts = table[:-1, :-1], table[:-1, -1:]
        means = np.where(counts, sums / counts.clip(1), centres.values.reshape(sums.shape))
        values = means.astype(centres.dtype).reshape(centres.values.shape)
        return Ragged(values, centres.ragged_shape), float(table[-1, 0] / table[-1, -1])


@dataclass(frozen=True)
class _DBAFold:
    """The reduction over all rows for one step of DBA. It follows the `Fold` protocol.

    Its state is a table with a row for each frame of each centre. That row has the sum of the
    frames that are aligned with the centre's frame, and then their count. An extra last row has the
    sum of the DTW values in its first column, and the count of rows that took part in its last.
    """

    measure: DTW

    __name__ = "dba"  # names its tasks

    def start(self, chunk: Ragged, given: tuple[Ragged]) -> State:
        # Planning calls this on the client with an empty chunk, which must not touch a GPU.
        is_placed = chunk.device == "cuda" or not len(chunk)
        device = chunk.device if is_placed else resolve_device(config.device())
        centres, channels = given[0].to(device), math.prod(chunk.values.shape[1:])
        table = namespace(centres.values).zeros((len(centres.values) + 1, channels + 1))
        steps = to_host(chunk.row_splits()) + np.arange(len(chunk) + 1) * given[0].max_size()
        for run in even_runs(steps * (_BYTES_PER_STEP + 8 * channels), 8 * working_bytes(device)):
            with np.errstate(over="ignore"):
                self._add(chunk[run].to(device), centres, table)
        return (table[None],)

    def merge(self, *states: State) -> State:
        with np.errstate(over="ignore"):  # `_Lloyd.step` reports an overflow
            return (sum(table for (table,) in states),)

    def finish(self, state: State) -> Any:
        return state[0][0]

    def _add(self, rows: Ragged, centres: Ragged, table: Any) -> None:
        """Align `rows` with their nearest centres, and add the result to `table`."""
        xp, frames = namespace(table), rows.values.reshape(len(rows.values), table.shape[1] - 1)
        longest = (side[[int(side.lengths().argmax())]] for side in (centres, rows))
        alignment.require_traceable(*longest, measure=self.measure)
        nearest = neighbours.nearest(rows, centres, self.measure, Wanted(1))
        values, labels = (field[:, 0] for field in nearest.fields)
        table[-1, 0] += values[xp.isfinite(values)].sum(dtype=np.float64)
        table[-1, -1] += xp.isfinite(values).sum()
        paths = alignment.paths(centres[labels], rows, self.measure)
        owners = paths.row_ids()
        targets = centres.row_splits().take(labels).take(owners) + paths.values[:, 0]
        aligned = rows.row_splits().take(owners) + paths.values[:, 1]
        # `aligned` never decreases, so the steps are a CSR matrix of row frames by centre frames.
        splits, size = xp.searchsorted(aligned, xp.arange(len(frames) + 1)), len(centres.values)
        indices = targets.astype(csr.index_type(size))
        matrix = csr.Matrix(xp.ones(len(aligned)), indices, splits, size)
        table[:-1, :-1] += csr.transposed_product(matrix, frames)
        table[:-1, -1] += csr.by_column("Count", matrix, None, 1)[0]


def _on_host(rows: Any) -> Any:
    return rows.compute() if rows._is_lazy else rows.to("cpu")


def _as_centres(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Convert initial centres to `dtype`, or to float64 if `dtype` would round large numbers."""
    if values.dtype.kind in "iu":
        require_fit_in_float64(values)
    wide = values.astype(np.float64)
    with np.errstate(over="ignore"):
        narrow = wide.astype(dtype)
    return wide if (narrow != wide)[abs(wide) > 2**24].any() else narrow


def _can_be_centres(rows: Ragged) -> NDArray[np.bool_]:
    """Tell which rows are finite and not empty."""
    is_finite: Any = np.isfinite(rows)
    return np.asarray((rows.lengths() > 0) & is_finite.all(axis=tuple(range(1, rows.ndim))))


def _medoid(rows: Ragged, measure: DTW) -> list[int]:
    """Pick the row with the least summed distance to all others."""
    return [_least_row(blocks.self_cdist(rows, measure))]


def _kmeans_plus_plus(
    rows: Ragged, measure: DTW, count: int, rng: np.random.Generator
) -> list[int]:
    """Pick `count` rows by greedy k-means++."""
    rng = copy.deepcopy(rng)  # Dask may run a task again
    picks = [int(rng.integers(len(rows)))]
    distances = blocks.cdist(rows[picks], rows, measure)[0].astype(np.float64)
    while len(picks) < count:
        weights = distances / distances.max() if distances.any() else np.ones(len(rows))
        weights[picks] = 0
        trials = rng.choice(len(rows), 2 + int(math.log(count)), p=weights / weights.sum())
        outcomes = np.minimum(blocks.cdist(rows[trials], rows, measure), distances)
        best = _least_row(outcomes)
        picks, distances = [*picks, int(trials[best])], outcomes[best]
    return picks


def _least_row(matrix: NDArray[Any]) -> int:
    """Return the index of the row with the least sum."""
    with np.errstate(over="ignore"):  # the first iteration reports sums that are too large
        return int(matrix.sum(axis=1, dtype=np.float64).argmin())


def _print_progress(iteration: int, inertia: float) -> None:
    print(f"distrag: iteration {iteration}, inertia {inertia:.6g}", file=sys.stderr)
