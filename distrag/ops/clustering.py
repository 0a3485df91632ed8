"""k-means over frames or dense rows, as for discrete speech units."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from distrag.arrays import Chunk, Dense, Ragged
from distrag.arrays.core.chunk import checked_values
from distrag.arrays.core.validation import at_least, is_scipy_sparse
from distrag.arrays.methods.backend import is_sparse, run
from distrag.arrays.steps import Effect, Step
from distrag.device import Array, namespace, to_host, working_bytes
from distrag.graph import DenseCollection, RaggedCollection
from distrag.graph.plans.results import host_arrays
from distrag.kernels.gather import lengths_to_splits
from distrag.metrics.vectors import SquaredEuclidean
from distrag.ops.dense_rows import in_blocks, like_given, with_backend
from distrag.pairwise import neighbours
from distrag.pairwise.arguments import Wanted
from distrag.pairwise.lloyd import CentreSums, Lloyd, Progress, kmeans_plus_plus, usable_sample

_MIN_SEEDING_SAMPLE, _SAMPLE_PER_SEED = 4096, 32


@dataclass(frozen=True, eq=False)
class KMeans:
    """The result of `kmeans`. To use centres that were saved, make one as ``KMeans(centres)``."""

    centres: NDArray[Any]
    """An array of (clusters, channels), on the host."""
    inertia: float = math.nan
    """The mean squared distance of a frame from its centre."""
    iterations: int = 0
    """The number of iterations that were run."""

    @overload
    def predict(self, x: RaggedCollection) -> RaggedCollection: ...
    @overload
    def predict(self, x: DenseCollection) -> DenseCollection: ...
    @overload
    def predict(self, x: Ragged) -> Ragged: ...
    @overload
    def predict(self, x: NDArray[Any]) -> NDArray[np.int32]: ...
    def predict(self, x: Any) -> Any:
        """Replace each frame, or each dense row, by the number of its nearest centre, as int32.

        A tie goes to the lower number. A frame that is not finite gets ``len(centres)``.
        """
        rows = _checked_rows(x)
        centres = _checked_centres(self.centres, rows, "centres")
        labels = run(Step(Effect.VALUES, _labels, is_shared=True), rows, centres)
        return like_given(labels, x)


def kmeans(
    x: Ragged | RaggedCollection | DenseCollection | ArrayLike,
    n_clusters: int,
    *,
    init: ArrayLike | None = None,
    max_iter: int = 100,
    tol: float = 1e-4,
    seed: int | None = 0,
    progress: Progress = False,
) -> KMeans:
    """Cluster the frames of ragged rows, or dense rows, by k-means. It runs at once, even if lazy.

    Frames that hold a NaN or an infinity are ignored, with a warning. A centre with no frames stays
    where it is. To cluster whole sequences, see `distrag.dtw.kmeans`.

    Parameters
    ----------
    x
        The rows. Each iteration reads them, so store or persist a collection that is slow to make.
    n_clusters
        The number of clusters, which is at most the number of frames.
    init
        The initial centres. By default, k-means++ picks them from a random sample of the frames.
    max_iter, tol
        It stops after `max_iter` iterations, or when one lowers the inertia by less than
        ``tol * inertia``.
    seed
        Seeds the sample and k-means++. The choice does not depend on how `x` is partitioned.
    progress
        True to print each iteration's inertia to standard error, or a function to call with the
        iteration's number and its inertia.

    Examples
    --------
    >>> feats = Ragged.from_rows([[[0.0], [1.0], [9.0]], [[10.0]]])
    >>> model = kmeans(feats, 2, init=[[0.0], [5.0]])
    >>> model.centres.tolist(), model.predict(feats).tolist()
    ([[0.5], [9.5]], [[0, 0, 1], [1]])
    """
    count = at_least(1, n_clusters, "n_clusters")
    lloyd = Lloyd(_checked_rows(x), _FrameSums(SquaredEuclidean()), max_iter, tol, progress)
    frames = _Frames(lloyd.rows)
    if count > frames.total:
        raise ValueError(f"Expected no more clusters than the {frames.total} frames, got {count}.")
    if init is None:
        rng, size = np.random.default_rng(seed), max(_MIN_SEEDING_SAMPLE, _SAMPLE_PER_SEED * count)
        sample = usable_sample(lambda n: frames.draw(n, rng), size, count, frames.total, "frames")
        first = lloyd.choose(kmeans_plus_plus, sample, count, rng)
    elif len(first := Dense(_checked_centres(init, lloyd.rows, "init"))) != count:
        raise ValueError(f"Expected init to have n_clusters={count} rows, got {len(first)}.")
    centres, iterations = lloyd.iterate(first, frames.total)
    return KMeans(_as_vectors(centres).values, lloyd.step(centres)[1], iterations)


def _checked_rows(x: Any) -> Any:
    """Return rows whose values are the frames."""
    if is_sparse(x) or is_scipy_sparse(x):
        raise TypeError("Expected dense or ragged rows, got a sparse matrix. Reduce it with pca.")
    x = with_backend(x)
    schema = x._schema
    if (
        schema.ragged_axes > 1
        or schema.dtype.kind == "c"
        or schema.dense_shape[1:]
        or 0 in schema.dense_shape
    ):
        raise TypeError(f"Expected frames of real channels, got rows of {schema.describe_row()}.")
    return x


def _checked_centres(given: Any, rows: Any, name: str) -> NDArray[Any]:
    channels = math.prod(rows._schema.dense_shape)
    if isinstance(given, str):
        raise TypeError(f"Expected {name} to be an array, got {given!r}.")
    centres = to_host(checked_values(given))
    if centres.shape[1:] != (channels,) or not len(centres) or not np.isfinite(centres).all():
        raise ValueError(
            f"Expected {name} to be finite, with the {channels} channels of the frames, got the "
            f"shape {centres.shape}."
        )
    return centres


class _Frames:
    """The frames of all rows, numbered from 0, from which samples are drawn."""

    def __init__(self, rows: Any) -> None:
        self._rows, self._splits = rows, None
        if rows._schema.ragged_axes:
            self._splits = lengths_to_splits(host_arrays(rows.lengths())[0])
        self.total = len(rows) if self._splits is None else int(self._splits[-1])

    def draw(self, count: int, rng: np.random.Generator) -> Chunk:
        """Return the finite ones among `count` random frames, on the host."""
        numbers = np.sort(rng.choice(self.total, count, replace=False))
        if self._splits is None:
            drawn = Dense(self._rows[numbers].compute())
        else:
            owners = np.searchsorted(self._splits, numbers, "right") - 1
            starts = numbers - self._splits[owners]
            drawn = self._rows.spans(owners, starts, starts + 1)
            drawn = drawn.compute() if self._rows._is_lazy else drawn.to("cpu")
        values = _as_vectors(drawn).values
        return Dense(rng.permutation(values[np.isfinite(values).all(axis=1)]))


class _FrameSums(CentreSums):
    """Assigns each frame to its nearest centre."""

    items = "frames"

    def add(self, chunk: Chunk, centres: Chunk, table: Array) -> None:
        every, centres = _as_vectors(chunk), _as_vectors(centres)
        for block in in_blocks(every, 8 * table.shape[1], working_bytes(centres.device)):
            frames = block.to(centres.device)
            labels, is_finite = self.assign(frames, centres, table)
            splits = lengths_to_splits(is_finite.astype(np.int64))
            self.add_frames(table, frames.values, labels[is_finite], splits)


def _as_vectors(chunk: Chunk) -> Chunk:
    """Return a dense row for each frame."""
    return Dense(chunk.values.reshape(len(chunk.values), math.prod(chunk.values.shape[1:])))


def _labels(chunk: Chunk, centres: NDArray[Any]) -> Chunk:
    xp = namespace(chunk.values)
    if not len(chunk.values):
        return chunk._like(xp.empty(0, np.int32))
    wanted = Wanted(1)
    nearest = neighbours.nearest(_as_vectors(chunk), Dense(centres), SquaredEuclidean(), wanted)
    return chunk._like(nearest.results(wanted)[1][:, 0].astype(np.int32))
