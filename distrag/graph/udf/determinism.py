"""Check that a user's function gives the same rows each time that it runs on a partition.

A collection holds no results, so each job runs its functions again. But later jobs are planned from
what earlier ones found, such as keys or lengths. A function that shuffles or drops rows at random
would silently make those plans wrong. So the client keeps a small digest of each partition's first
run, and sends it with the task of any later run, which compares its own result with it.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from distributed import wait

from distrag.arrays import Chunk, columns_of
from distrag.device import namespace, to_host, using_device_of
from distrag.graph.runtime import workers
from distrag.graph.runtime.tokens import token_of
from distrag.graph.udf import row_order
from distrag.store.folders.base import random_id

_SAMPLED_FRAMES, _SAMPLED_VALUES = 16, 64
_ROUNDING = 1e-4  # A GPU may sum in another order in each run.

# The client's histories by id, so that a worker's report finds the one that it is about.
_alive: weakref.WeakValueDictionary[str, RunHistory] = weakref.WeakValueDictionary()


class Digest(NamedTuple):
    """A small summary of a partition, by which two runs can be compared."""

    rows: str
    """A hash of its row splits and attributes."""
    first_values: tuple[str, str] | None
    """Hashes of the rows' first values, in their order and sorted, if enough of them differ."""
    sample: list[list[float] | str] | None
    """For each column, a few float values or a hash of all others. None if they need not repeat."""


class RunHistory:
    """The digest of each partition's first run, for one use of a user's function."""

    def __init__(self, name: str) -> None:
        self.name, self.id = name, random_id()
        self.digests: dict[int, Digest] = {}
        self.values_must_repeat = False
        """Whether a filter, an attribute or a job of several passes depends on the values."""
        self.persists = 0
        """The number of times that a collection derived from the function has been persisted."""
        _alive[self.id] = self

    def note(self, index: int, digest: Digest) -> None:
        """Record a partition's digest, unless an earlier one with a sample is on record."""
        if index not in self.digests or self.digests[index].sample is None:
            self.digests[index] = digest


@dataclass(frozen=True)
class RerunCheck:
    """Compares a partition with its first run, or records it if this is the first."""

    history: RunHistory
    index: int

    def __call__(self, chunk: Chunk) -> Chunk:
        """Return the chunk. Raises if it differs from the first run."""
        history = self.history
        digest = _digest(chunk, with_sample=history.values_must_repeat)
        first = history.digests.get(self.index, digest)
        if first.rows != digest.rows or _is_shuffle(first.first_values, digest.first_values):
            raise self._error("other rows (in number, order, length or attributes)")
        if first.sample and digest.sample and not all(map(_are_close, first.sample, digest.sample)):
            raise self._error("other values, on which a filter, an attribute or a fit depends,")
        history.note(self.index, digest)
        workers.report(history.id, self.index, *digest)
        return chunk

    def __reduce__(self) -> tuple[Any, ...]:
        # Only this partition's digest travels with the task. It is read when the job is submitted.
        state = vars(self.history)
        digest = self.history.digests.get(self.index)
        return _rebuilt, ({**state, "digests": {self.index: digest} if digest else {}}, self.index)

    def _error(self, difference: str) -> ValueError:
        return ValueError(
            f"{self.history.name} gave {difference} for partition {self.index} than when it ran "
            "before. Each job runs it again, and so do row_attrs and select. If it is random, make "
            "the collection again, call persist() or to_zarr() on it at once, and go on from that."
        )


@contextlib.contextmanager
def trial_run(functions: Iterable[RunHistory]) -> Iterator[None]:
    """Leave the runs in the block out of the histories, for results that nothing will rely on."""
    before = {history: dict(history.digests) for history in functions}
    try:
        yield
    finally:
        for history, digests in before.items():
            history.digests = digests


def note_persist(functions: Collection[RunHistory], futures: Iterable[Any]) -> None:
    """Record that a result of some functions is being persisted."""
    for history in functions:
        history.persists += 1
    # The next job is checked against this run, so the workers must have reported its digests.
    if any(history.values_must_repeat for history in functions) and workers.active_client():
        wait(list(futures))


def _note_report(function_id: str, index: int, *digest: Any) -> None:
    if history := _alive.get(function_id):
        history.note(index, Digest(*digest))


workers.on_report(_note_report)


def _rebuilt(state: dict[str, Any], index: int) -> RerunCheck:
    history = RunHistory.__new__(RunHistory)
    vars(history).update(state)
    return RerunCheck(history, index)


def _digest(chunk: Chunk, *, with_sample: bool) -> Digest:
    columns = list(columns_of(chunk).values())
    layers = [to_host(layer) for column in columns for layer in column.ragged_shape.layers]
    attrs = {name: np.ascontiguousarray(attr) for name, attr in chunk.row_attrs.items()}
    # If rows have one length and no attributes, only their values can reveal a shuffle.
    in_order = np.sort(firsts := row_order.first_values(columns[0]))
    are_distinct = np.count_nonzero(in_order[1:] != in_order[:-1]) >= row_order.MIN_DISTINCT_VALUES
    return Digest(
        token_of(len(chunk), layers, attrs),
        (token_of(firsts), token_of(in_order)) if are_distinct else None,
        list(map(_sample, columns)) if with_sample else None,
    )


def _is_shuffle(first: tuple[str, str] | None, second: tuple[str, str] | None) -> bool:
    return bool(first and second and first[0] != second[0] and first[1] == second[1])


def _sample(chunk: Chunk) -> list[float] | str:
    if chunk.dtype.kind not in "fc":  # A sample would miss the few true values of a mask.
        return token_of(np.ascontiguousarray(to_host(chunk.values)))
    with using_device_of(chunk.values):
        frames = chunk.values[:: len(chunk.values) // _SAMPLED_FRAMES + 1]
        values = namespace(frames).ravel(frames)
        sample = to_host(values[:: values.size // _SAMPLED_VALUES + 1])
    return [float(value) for value in sample.real]


def _are_close(first: list[float] | str, second: list[float] | str) -> bool:
    if isinstance(first, str):
        return first == second
    finite = np.abs(first)[np.isfinite(first)]
    typical = float(np.median(finite)) if len(finite) else 0
    return np.allclose(first, second, _ROUNDING, _ROUNDING * typical, equal_nan=True)
