"""Lloyd's iteration and k-means++, for k-means under any measure. Each step reads the rows once."""

from __future__ import annotations

import abc
import copy
import math
import sys
import uuid
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk
from distrag.arrays.core.validation import at_least, not_negative
from distrag.arrays.steps import State
from distrag.device import Array, namespace, resolve_device, to_host
from distrag.graph.runtime import calls, config, lowering
from distrag.kernels import csr
from distrag.kernels.dtw.sequences import require_fit_in_float64
from distrag.pairwise import blocks, neighbours
from distrag.pairwise.arguments import Wanted
from distrag.pairwise.measure import Measure
from distrag.pairwise.range_errors import range_error, refuse_overflow

Progress: TypeAlias = bool | Callable[[int, float], object]


@dataclass(frozen=True)
class CentreSums(abc.ABC):
    """The reduction over all rows for one step. It follows the `Fold` protocol.

    Its state is a table with a row for each frame of each centre. That row has the sum of the
    frames that are assigned to it, and then their count. An extra last row has the sum of the
    distances in its first column, and the count of the items that took part in its last.
    """

    measure: Measure

    __name__ = "centres"  # names its tasks
    items: ClassVar[str] = "rows"
    """What messages call the things that are clustered."""

    @abc.abstractmethod
    def add(self, chunk: Any, centres: Any, table: Array) -> None:
        """Assign a chunk to `centres`, which are on the device of `table`, and add it to that."""

    def start(self, chunk: Chunk, given: tuple[Chunk]) -> State:
        """Return the table of one chunk, for the centres in `given`."""
        # Planning calls this on the client with an empty chunk, which must not touch a GPU.
        is_placed = chunk.device == "cuda" or not len(chunk)
        device = chunk.device if is_placed else resolve_device(config.device())
        centres, channels = given[0].to(device), math.prod(chunk.values.shape[1:])
        table = namespace(centres.values).zeros((len(centres.values) + 1, channels + 1))
        with np.errstate(over="ignore"):  # `Lloyd.step` reports an overflow
            self.add(chunk, centres, table)
        return (table[None],)

    def merge(self, *states: State) -> State:
        """Add tables."""
        with np.errstate(over="ignore"):
            return (sum(table for (table,) in states),)

    def finish(self, state: State) -> Any:
        """Return the table."""
        return state[0][0]

    def assign(self, rows: Chunk, centres: Chunk, table: Array) -> tuple[Array, Array]:
        """Return each row's nearest centre and whether it has one. Add the distances to `table`."""
        nearest = neighbours.nearest(rows, centres, self.measure, Wanted(1))
        distances, labels = (field[:, 0] for field in nearest.fields)
        refuse_overflow(distances, nearest.ceiling)
        is_finite = namespace(table).isfinite(distances)
        table[-1, 0] += distances[is_finite].sum(dtype=np.float64)
        table[-1, -1] += is_finite.sum()
        return labels, is_finite

    @staticmethod
    def add_frames(table: Array, frames: Array, targets: Array, splits: Array) -> None:
        """Add frame i to the rows ``targets[splits[i] : splits[i + 1]]`` of the table."""
        ones, size = namespace(table).ones(len(targets)), len(table) - 1
        matrix = csr.Matrix(ones, targets.astype(csr.index_type(size)), splits, size)
        table[:-1, :-1] += csr.transposed_product(matrix, frames)
        table[:-1, -1] += csr.by_column("Count", matrix, None, 1)[0]


class Lloyd:
    """Lloyd's iteration over rows, in memory or lazy, with checked options."""

    def __init__(
        self, rows: Any, sums: CentreSums, max_iter: int, tol: float, progress: Any
    ) -> None:
        self._sums, self._max_iter = sums, at_least(1, max_iter, "max_iter")
        self._tol = not_negative(tol, "tol")
        if not (isinstance(progress, bool) or callable(progress)):
            raise TypeError(f"Expected progress to be True, False or a function, got {progress!r}.")
        if rows._is_lazy:
            rows._plan.provenance.require_repeatable()
        self.rows = rows.resolve_sizes() if rows._is_lazy else rows
        self._progress = _print_progress if progress is True else progress

    def choose(self, pick: Callable[..., list[int]], sample: Chunk, *arguments: Any) -> Any:
        """Return the rows of a sample whose numbers ``pick(sample, measure, *arguments)`` returns.

        For a collection, `pick` runs as a task, since the client may lack the workers' GPU.
        """
        arguments = sample, self._sums.measure, *arguments
        if self.rows._is_lazy:
            (picks,) = lowering.run([calls.Call(("seeds", uuid.uuid4().hex), pick, arguments)])
        else:
            picks = pick(*arguments)
        return sample._take_rows(np.array(picks))

    def iterate(self, first: Chunk, total: int) -> tuple[Any, int]:
        """Iterate from the centres `first`. Return the final centres and the iteration count.

        It warns if fewer than `total` items took part.
        """
        values = _as_centres(
            first.values, self._sums.measure._dtype(self.rows.dtype, self.rows.dtype)
        )
        centres = first._labelled({})._like(values.reshape(-1, *self.rows._schema.dense_shape))
        before = math.inf
        for iteration in range(1, self._max_iter + 1):
            centres, inertia, count = self.step(centres)
            if self._progress:
                self._progress(iteration, inertia)
            if before - inertia < self._tol * inertia or inertia == 0:
                break
            before = inertia
        if count < total:
            warnings.warn(
                f"{total - count:,} of {total:,} {self._sums.items} took no part, since they are "
                "empty or not finite. Fill in or drop their missing values to include them.",
                RuntimeWarning,
                stacklevel=3,
            )
        return centres, iteration

    def step(self, centres: Chunk) -> tuple[Chunk, float, int]:
        """Return the next centres, the inertia of these, and how many items took part."""
        rows, fold = self.rows, self._sums
        table = rows._finish(rows._fold(fold, (centres,)), fold.finish)
        table = table.compute() if rows._is_lazy else to_host(table)
        if not (count := int(table[-1, -1])):
            raise ValueError("Expected a row at a finite distance from a centre, got none.")
        if not np.isfinite(table).all():
            raise range_error("overflow", table.dtype)
        sums, counts = table[:-1, :-1], table[:-1, -1:]
        means = np.where(counts, sums / counts.clip(1), centres.values.reshape(sums.shape))
        values = means.astype(centres.dtype).reshape(centres.values.shape)
        return centres._like(values), float(table[-1, 0] / count), count


def usable_sample(
    draw: Callable[[int], Chunk], size: int, min_size: int, total: int, what: str
) -> Any:
    """Return up to `size` rows that can be centres, of `total` in all.

    ``draw(n)`` returns those among n random rows. Raises `ValueError` if there are fewer than
    `min_size` in all.
    """
    drawn = size
    while len(usable := draw(min(drawn, total))) < min_size:
        if drawn >= total:
            raise ValueError(f"Expected {min_size} or more {what}, all finite, got {len(usable)}.")
        drawn *= 4
    return usable._rows(range(min(size, len(usable))))


def kmeans_plus_plus(
    rows: Chunk, measure: Measure, count: int, rng: np.random.Generator
) -> list[int]:
    """Pick `count` rows by greedy k-means++."""
    rng, rows = copy.deepcopy(rng), rows.to(config.device())  # Dask may run a task again.

    def distances_from(picks: Any) -> Any:
        return to_host(blocks.cdist(rows._take_rows(np.asarray(picks)), rows, measure))

    picks = [int(rng.integers(len(rows)))]
    distances = distances_from(picks)[0].astype(np.float64)
    while len(picks) < count:
        weights = distances / distances.max() if distances.any() else np.ones(len(rows))
        weights[picks] = 0
        trials = rng.choice(len(rows), 2 + int(math.log(count)), p=weights / weights.sum())
        outcomes = np.minimum(distances_from(trials), distances)
        best = least_row(outcomes)
        picks, distances = [*picks, int(trials[best])], outcomes[best]
    return picks


def least_row(matrix: NDArray[Any]) -> int:
    """Return the index of the row with the least sum."""
    with np.errstate(over="ignore"):  # the first iteration reports sums that are too large
        return int(matrix.sum(axis=1, dtype=np.float64).argmin())


def _as_centres(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Convert initial centres to `dtype`, or to float64 if `dtype` would round large numbers."""
    if values.dtype.kind in "iu":
        require_fit_in_float64(values)
    wide = values.astype(np.float64)
    with np.errstate(over="ignore"):
        narrow = wide.astype(dtype)
    return wide if (narrow != wide)[abs(wide) > 2**24].any() else narrow


def _print_progress(iteration: int, inertia: float) -> None:
    print(f"distrag: iteration {iteration}, inertia {inertia:.6g}", file=sys.stderr)
