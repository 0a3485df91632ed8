"""Barycentres and k-means. Each iteration of either is one pass over the rows."""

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
from distrag.dtw import alignment, blocks, neighbours, precision
from distrag.dtw.arguments import Options, Wanted, work_dtype
from distrag.dtw.functions import knn
from distrag.dtw.inputs import Batch, as_rows
from distrag.dtw.job import even_runs
from distrag.graph.runtime import calls, config, lowering
from distrag.kernels import csr
from distrag.kernels.dtw import require_fit_in_float64

Progress: TypeAlias = bool | Callable[[int, float], object]

_ROWS_FOR_A_MEDOID = 64
_ROWS_FOR_SEEDING, _ROWS_PER_SEED = 512, 16
_BYTES_PER_STEP = 128  # of a path and what is derived from it, beside the channels


@dataclass(frozen=True, eq=False, kw_only=True)
class KMeans:
    """What `kmeans` found."""

    centres: Ragged
    """On the host."""
    labels: Any
    """Each row's nearest centre, or ``n_clusters`` for a row that took no part. It is lazy if the
    rows are."""
    inertia: float
    """The mean value of a row against its centre."""
    iterations: int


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
    """Return a sequence with a least sum of ``sqeuclidean`` values against the rows, by DBA.

    It has the length of `init`, which is by default the medoid of a sample. The other options are
    those of `kmeans`.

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
    """Cluster the rows under ``sqeuclidean``, now. An iteration is a step of DBA for each centre.

    Rows that are empty or hold a NaN or an infinity take no part, with a warning, and get the
    label `n_clusters`, which indexes no centre. A centre with no rows stays where it is.

    Parameters
    ----------
    x
        The rows. Store or persist a collection that is costly to make.
    n_clusters
        At most the number of rows.
    init
        The first centres, whose lengths stay. By default k-means++ picks rows of a sample.
    window
        See `distrag.dtw`.
    max_iter, tol
        It stops after so many iterations, or when the inertia falls by less than the fraction
        `tol` of itself.
    seed
        For the sample and the picks. One seed gives the same ones in any partitions.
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
        first = lloyd.choose(_spread_out, sample, count, rng)
    elif len(first) != count:
        raise ValueError(f"Expected init to have n_clusters={count} rows, got {len(first)}.")
    centres, iterations = lloyd.iterate(first)
    distances, indices = knn(lloyd.x, centres, window=window)
    values = distances.compute() if lloyd.x._is_lazy else to_host(distances)
    inertia = float(values[values < np.inf].mean(dtype=float))
    return KMeans(centres=centres, labels=indices[:, 0], inertia=inertia, iterations=iterations)


class _Lloyd:
    """The rows and the options, checked."""

    def __init__(
        self,
        x: Batch,
        init: Batch | None,
        window: float | None,
        max_iter: int,
        tol: float,
        progress: Progress,
    ) -> None:
        rows, first = as_rows(x, x if init is None else init)
        self.options, self._most = Options(window=window), at_least(1, max_iter, "max_iter")
        if not real_number(tol, "tol") >= 0:
            raise ValueError(f"Expected tol to be 0 or more, got {tol!r}.")
        if not (isinstance(progress, bool) or callable(progress)):
            raise TypeError(f"Expected progress to be True, False or a function, got {progress!r}.")
        if rows._is_lazy:
            rows._plan.require_repeatable()
        self.x = rows.resolve_sizes() if rows._is_lazy else rows
        self.init = None if init is None else _on_host(first)
        self._left_out = 0
        self._tol, self._progress = tol, _print_progress if progress is True else progress

    def sample(self, size: int, least: int, rng: np.random.Generator) -> Ragged:
        """Return up to `size` random rows that can be centres, and no fewer than `least`."""
        drawn = size
        while True:
            rows = _on_host(self.x.sample(min(drawn, len(self.x)), seed=int(rng.integers(2**63))))
            if len(usable := rows[_can_be_centres(rows)]) >= least:
                return usable[:size]  # type: ignore[no-any-return]
            if drawn >= len(self.x):
                raise ValueError(
                    f"Expected {least} or more rows that have frames, all finite, got "
                    f"{len(usable)}."
                )
            drawn *= 4

    def choose(self, pick: Callable[..., list[int]], sample: Ragged, *arguments: Any) -> Any:
        """Return the rows of a sample that ``pick(sample, options, *arguments)`` gives.

        For a collection it runs as a task, since the client may lack the workers' GPU.
        """
        arguments = sample, self.options, *arguments
        if not self.x._is_lazy:
            return sample[pick(*arguments)]
        (picks,) = lowering.run([calls.Call(("dtw-seeds", uuid.uuid4().hex), pick, arguments)])
        return sample[picks]

    def iterate(self, first: Ragged) -> tuple[Ragged, int]:
        """Return the last centres, and the number of iterations."""
        if not _can_be_centres(first).all():
            raise ValueError("Expected each sequence in init to have frames, all finite.")
        values = _as_centres(first.values, work_dtype(self.x.dtype, self.x.dtype))
        centres = Ragged(values.reshape(-1, *self.x._schema.dense_shape), first.ragged_shape)
        iteration, before = 0, math.inf
        while iteration < self._most:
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
        """Return the means of the frames that meet each frame of a centre, and the old inertia."""
        fold = _Meeting(self.options)
        table = self.x._finish(self.x._fold(fold, (centres,)), fold.finish)
        table = table.compute() if self.x._is_lazy else to_host(table)
        if not table[-1, -1]:
            raise ValueError("Expected a row at a finite distance from a centre, got none.")
        if not np.isfinite(table).all():
            raise precision.overflow_error(table.dtype)
        self._left_out = len(self.x) - int(table[-1, -1])
        sums, counts = table[:-1, :-1], table[:-1, -1:]
        means = np.where(counts, sums / counts.clip(1), centres.values.reshape(sums.shape))
        values = means.astype(centres.dtype).reshape(centres.values.shape)
        return Ragged(values, centres.ragged_shape), float(table[-1, 0] / table[-1, -1])


@dataclass(frozen=True)
class _Meeting:
    """The `Fold` that aligns each row with its nearest centre.

    Its table has, for each frame of each centre, the sum of the frames that meet it and then their
    number. The last row has the sum of the values and the number of rows.
    """

    options: Options

    @property
    def __name__(self) -> str:
        return "dba"

    def start(self, chunk: Ragged, given: tuple[Ragged]) -> State:
        # A plan's sample has no rows, and must not touch the client's GPU.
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
        with np.errstate(over="ignore"):  # which `_Lloyd.step` reports
            return (sum(table for (table,) in states),)

    def finish(self, state: State) -> Any:
        return state[0][0]

    def _add(self, rows: Ragged, centres: Ragged, table: Any) -> None:
        xp, frames = namespace(table), rows.values.reshape(len(rows.values), table.shape[1] - 1)
        longest = (side[[int(side.lengths().argmax())]] for side in (centres, rows))
        alignment.require_traceable(*longest, options=self.options)
        values, labels = (
            f[:, 0] for f in neighbours.nearest(rows, centres, self.options, Wanted(1)).fields
        )
        table[-1, 0] += values[xp.isfinite(values)].sum(dtype=np.float64)
        table[-1, -1] += xp.isfinite(values).sum()
        paths = alignment.paths(centres[labels], rows, self.options)
        owners = paths.row_ids()
        cells = centres.row_splits().take(labels).take(owners) + paths.values[:, 0]
        met = rows.row_splits().take(owners) + paths.values[:, 1]
        # Paths never go back, so the steps are the entries of a matrix of frames by cells.
        splits, size = xp.searchsorted(met, xp.arange(len(frames) + 1)), len(centres.values)
        matrix = csr.Matrix(xp.ones(len(met)), cells.astype(csr.index_type(size)), splits, size)
        table[:-1, :-1] += csr.transposed_product(matrix, frames)
        table[:-1, -1] += csr.by_column("Count", matrix, None, 1)[0]


def _on_host(rows: Any) -> Any:
    return rows.compute() if rows._is_lazy else rows.to("cpu")


def _as_centres(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Convert to the rows' work type, or to float64 if that type would round a whole number."""
    if values.dtype.kind in "iu":
        require_fit_in_float64(values)
    wide = values.astype(np.float64)
    with np.errstate(over="ignore"):
        narrow = wide.astype(dtype)
    return wide if (narrow != wide)[abs(wide) > 2**24].any() else narrow


def _can_be_centres(rows: Ragged) -> NDArray[np.bool_]:
    is_finite: Any = np.isfinite(rows)
    return np.asarray((rows.lengths() > 0) & is_finite.all(axis=tuple(range(1, rows.ndim))))


def _medoid(rows: Ragged, options: Options) -> list[int]:
    """Pick the row that is nearest to all others."""
    return [_least_row(blocks.self_cdist(rows, options))]


def _spread_out(rows: Ragged, options: Options, count: int, rng: np.random.Generator) -> list[int]:
    """Pick rows by greedy k-means++."""
    rng = copy.deepcopy(rng)  # Dask may run a task again
    picks = [int(rng.integers(len(rows)))]
    distances = blocks.cdist(rows[picks], rows, options)[0].astype(np.float64)
    while len(picks) < count:
        weights = distances / distances.max() if distances.any() else np.ones(len(rows))
        weights[picks] = 0
        trials = rng.choice(len(rows), 2 + int(math.log(count)), p=weights / weights.sum())
        outcomes = np.minimum(blocks.cdist(rows[trials], rows, options), distances)
        best = _least_row(outcomes)
        picks, distances = [*picks, int(trials[best])], outcomes[best]
    return picks


def _least_row(matrix: NDArray[Any]) -> int:
    """Return the row with the least sum."""
    with np.errstate(over="ignore"):  # the first iteration reports sums that are too large
        return int(matrix.sum(axis=1, dtype=np.float64).argmin())


def _print_progress(iteration: int, inertia: float) -> None:
    print(f"distrag: iteration {iteration}, inertia {inertia:.6g}", file=sys.stderr)
