"""Checking that a user's function gives the same rows each time that it runs on a partition.

A collection holds no results, so each job runs its functions again. But later jobs are planned from
what earlier ones found, such as keys or lengths. A function that shuffles or drops rows at random
would make those plans wrong without a sign. So the client keeps a small outline of each partition's
first run, and sends it along with the task of any later run.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from distrag.arrays import Chunk
from distrag.device import namespace, to_host, using_device_of
from distrag.graph.runtime import workers
from distrag.graph.runtime.tokens import token_of
from distrag.graph.udf import row_order
from distrag.store.folders.base import random_id

_SAMPLED_FRAMES, _SAMPLED_VALUES = 16, 64
_ROUNDING = 1e-4  # a GPU may sum in another order in each run

# By id, for the reports that come from workers.
_alive: weakref.WeakValueDictionary[str, RunHistory] = weakref.WeakValueDictionary()


class Outline(NamedTuple):
    """Enough of a partition to tell it from another."""

    rows: str
    """A hash of its row splits and attributes."""
    first_values: tuple[str, str] | None
    """Hashes of the rows' first values, in their order and sorted, if enough of them differ."""
    sample: list[float] | str | None
    """If the values matter: a few of them for floats, and else a hash of all."""


class RunHistory:
    """The outline of what one use of a function first gave for each partition."""

    def __init__(self, name: str) -> None:
        self.name, self.id = name, random_id()
        self.outlines: dict[int, Outline] = {}
        self.values_must_repeat = False
        """Whether a filter, an attribute or a job of several passes depends on the values."""
        self.persists = 0
        """How many times something that is made from it has been persisted."""
        _alive[self.id] = self

    def note(self, index: int, outline: Outline) -> None:
        """Keep an outline, unless there is an earlier one that says as much."""
        if index not in self.outlines or self.outlines[index].sample is None:
            self.outlines[index] = outline


@dataclass(frozen=True)
class RerunCheck:
    """Compares a partition with its first run, or records it if this is the first."""

    first_runs: RunHistory
    index: int

    def __call__(self, chunk: Chunk) -> Chunk:
        """Return the chunk, if it has the rows that it had before."""
        first_runs = self.first_runs
        outline = _outline(chunk, with_sample=first_runs.values_must_repeat)
        first = first_runs.outlines.get(self.index, outline)
        if first.rows != outline.rows or _is_shuffle(first.first_values, outline.first_values):
            raise self._error("other rows (in number, order, length or attributes)")
        if first.sample and outline.sample and not _are_close(first.sample, outline.sample):
            raise self._error("other values, on which a filter, an attribute or a fit depends,")
        first_runs.note(self.index, outline)
        workers.report(first_runs.id, self.index, *outline)
        return chunk

    def __reduce__(self) -> tuple[Any, ...]:
        # A task carries the outline of its own partition alone, as it is when the job is submitted.
        state = vars(self.first_runs)
        own = {self.index: state["outlines"][self.index]} if self.index in state["outlines"] else {}
        return _rebuilt, ({**state, "outlines": own}, self.index)

    def _error(self, difference: str) -> ValueError:
        return ValueError(
            f"{self.first_runs.name} gave {difference} for partition {self.index} than when it ran "
            "before. Each job runs it again, and so do row_attrs and select. If it is random, make "
            "the collection again, call persist() or to_zarr() on it at once, and go on from that."
        )


@contextlib.contextmanager
def trial_run(functions: Iterable[RunHistory]) -> Iterator[None]:
    """Forget the runs in the block, on whose results nothing will be built."""
    before = {first_runs: dict(first_runs.outlines) for first_runs in functions}
    try:
        yield
    finally:
        for first_runs, outlines in before.items():
            first_runs.outlines = outlines


def _note_report(function_id: str, index: int, *outline: Any) -> None:
    if first_runs := _alive.get(function_id):
        first_runs.note(index, Outline(*outline))


workers.on_report(_note_report)


def _rebuilt(state: dict[str, Any], index: int) -> RerunCheck:
    first_runs = RunHistory.__new__(RunHistory)
    vars(first_runs).update(state)
    return RerunCheck(first_runs, index)


def _outline(chunk: Chunk, *, with_sample: bool) -> Outline:
    layers = [to_host(layer) for layer in chunk.ragged_shape.layers]
    attrs = {name: np.ascontiguousarray(attr) for name, attr in chunk.row_attrs.items()}
    # Rows of one length with no attributes show a shuffle by their values alone.
    in_order = np.sort(firsts := row_order.first_values(chunk))
    are_distinct = (
        np.count_nonzero(in_order[1:] != in_order[:-1]) >= row_order.LEAST_DISTINCT_VALUES
    )
    return Outline(
        token_of(len(chunk), layers, attrs),
        (token_of(firsts), token_of(in_order)) if are_distinct else None,
        _sample(chunk) if with_sample else None,
    )


def _is_shuffle(first: tuple[str, str] | None, second: tuple[str, str] | None) -> bool:
    return bool(first and second and first[0] != second[0] and first[1] == second[1])


def _sample(chunk: Chunk) -> list[float] | str:
    if chunk.dtype.kind not in "fc":  # a sample would miss the few rows that a mask picks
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
