"""Plans: immutable descriptions of how each partition of a collection is made."""

from __future__ import annotations

import abc
import contextvars
import functools
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, KaldiCodec, Schema
from distrag.arrays.core.col_attrs import NO_COL_ATTRS
from distrag.arrays.core.csr_chunk import SparseChunk
from distrag.device import to_host
from distrag.graph.plans.provenance import Origin, Provenance
from distrag.graph.plans.selection import EVERYTHING, SHAPE_ONLY, Selection
from distrag.graph.runtime import calls, config, lowering, task_annotations
from distrag.graph.runtime.calls import Call, Fusion
from distrag.graph.runtime.tokens import token_of
from distrag.graph.udf.determinism import RunHistory, trial_run
from distrag.kernels.gather import lengths_to_splits
from distrag.store import Depth

Result = TypeVar("Result")

_MOST_WORDS_IN_A_NAME = 5
_MOST_PLANS_ON_A_STACK = 64

_stack = threading.local()

# A plan may be reached along many paths. Its calls are remembered until the outermost one is made.
_calls_made: ContextVar[dict[tuple[Plan, int, Selection], Call] | None] = ContextVar(
    "calls_made", default=None
)


@dataclass(frozen=True)
class Sizes:
    """What is known of the partitions' sizes before anything runs."""

    rows: NDArray[np.int64] | None
    """Exact, or None."""
    items: NDArray[np.int64]
    """About how long each partition's values are. It guides how work is cut, never a result."""
    total_is_exact: bool = False
    is_guess: bool = False
    """Whether `items` rests on one row or none, and may be far too low."""
    table: NDArray[np.int64] | None = None
    """Each partition's number of items on every axis: exact, or None."""

    @classmethod
    def exactly(cls, sizes: Sequence[Sequence[int]] | NDArray[np.int64]) -> Sizes:
        """Wrap each partition's number of items on every axis."""
        table = np.array(sizes, np.int64)
        return cls(table[:, 0], table[:, -1], total_is_exact=True, table=table)

    def of_the_same_rows(self, schema: Schema) -> Sizes:
        """Return what follows for anything else with one row for each of these."""
        if self.rows is not None and not schema.ragged_axes:
            return Sizes.exactly(self.rows[:, None])
        return Sizes(self.rows, self.items, is_guess=self.is_guess)


class Plan(abc.ABC):
    """A recipe for one or more partitions."""

    def __init__(
        self,
        name: str,
        identity: object,
        schema: Schema,
        sizes: Sizes,
        *,
        inputs: Sequence[Provenance] = (),
        origins: Iterable[Origin] = (),
        function: RunHistory | None = None,
    ) -> None:
        """`name` is what the dashboard shows. The other options are those of `Provenance.of`."""
        self.name = "-".join(name.split("-")[-_MOST_WORDS_IN_A_NAME:])
        self.provenance = Provenance.of(
            (name, identity), inputs, origins=origins, function=function
        )
        self.token = self.provenance.token
        self.schema = schema
        self.sizes = sizes
        self.lineage = self.token
        """Plans with equal lineages have the same rows in each partition, known or not."""
        self.is_summary = False
        """Whether it is made of reductions alone, and so is far smaller than what it reads."""
        self.has_codes = False
        """Whether some rows are Kaldi's compressed matrices, as a file or a store holds them."""
        self.values_from = self.provenance.functions
        """The users' functions on whose values, and not just lengths, its values depend."""
        self._attr_names = tuple(dict(schema.row_attrs))
        self._annotations = task_annotations.current()

    def require_repeatable(self) -> None:
        """Make it an error for later jobs to get different values from these partitions."""
        for function in self.values_from:
            function.values_must_repeat = True

    @property
    def npartitions(self) -> int:
        """The number of partitions."""
        return len(self.sizes.items)

    @functools.cached_property
    def divisions(self) -> NDArray[np.int64]:
        """Each partition's first row, and the number of rows. The plan must be `resolved`."""
        return np.asarray(lengths_to_splits(self.sizes.rows))

    @property
    def nbytes(self) -> NDArray[np.int64]:
        """About how large each partition's values and row splits are."""
        rows = 0 if self.sizes.rows is None or not self.schema.ragged_axes else self.sizes.rows
        return np.asarray(self.schema.nbytes(rows, self.sizes.items))

    @functools.cached_property
    def resolved(self) -> Plan:
        """The same partitions with known rows. If they are unknown, this runs the plan once."""
        return self if self.sizes.rows is not None else Resolved(self, self.size_table)

    @functools.cached_property
    def size_table(self) -> NDArray[np.int64]:
        """Each partition's number of items on each axis. If it is unknown, this runs the plan."""
        return self._measure() if self.sizes.table is None else self.sizes.table

    def row_items(self, index: int) -> NDArray[Any]:
        """Return about how long each row's values are; a store reads its row splits for this.

        The plan must be `resolved`.
        """
        return _descend(self._row_items, index)

    def call(self, index: int, selection: Selection = EVERYTHING) -> Call:
        """Return the call that makes a selection of one partition, on either device."""
        if selection.row_attrs == self._attr_names:
            selection = selection.with_attrs(None)  # one key for one result
        if selection.as_codes and not self.has_codes:
            plain = self.call(index, selection._replace(as_codes=False))
            return plain.then("codes", kaldi_codes) if selection.depth is Depth.VALUES else plain
        if (made := _calls_made.get()) is None:
            return contextvars.copy_context().run(self._outermost_call, index, selection)
        if (call := made.get((self, index, selection))) is None:
            call = _descend(self._make_call, index, selection)
            if self._annotations:
                call = replace(call, annotations={**(call.annotations or {}), **self._annotations})
            made[self, index, selection] = call
        return call

    def each(
        self, purpose: str, function: Callable[[Chunk], Any], selection: Selection = EVERYTHING
    ) -> list[Call]:
        """Return a call of `function` on every partition. `purpose` tells functions apart."""
        token = token_of(self.token, purpose, selection.position)
        return [
            Call((self.name, token, index), function, (self.call(index, selection),))
            for index in range(self.npartitions)
        ]

    def _outermost_call(self, index: int, selection: Selection) -> Call:
        _calls_made.set({})
        return self.call(index, selection)

    @abc.abstractmethod
    def _make_call(self, index: int, selection: Selection) -> Call: ...

    def _measure(self) -> NDArray[np.int64]:
        measures = self.each("measure", _sizes_of, SHAPE_ONLY)
        with trial_run(self.provenance.functions):  # `Resolved` checks the sizes themselves
            return np.array(lowering.run(measures, action="resolve_sizes"), np.int64)

    def _row_items(self, index: int) -> NDArray[Any]:
        rows = int(self.divisions[index + 1] - self.divisions[index])
        return np.full(rows, self.sizes.items[index] / max(rows, 1))

    def _step(
        self, index: int, selection: Selection, function: Callable[..., Any], *arguments: Any
    ) -> Call:
        return Call((self.name, self.token, index, *selection.position), function, arguments)

    def _select_after(self, index: int, selection: Selection, made: Selection) -> Call:
        """Make more than is asked for, and select from that."""
        rest = selection if made.rows is None else selection._replace(rows=None)
        return self._step(index, selection, rest.of, self.call(index, made))


class FromRecipes(Plan):
    """Partitions that can only be made whole, each by one (function, *arguments)."""

    def __init__(
        self,
        name: str,
        identity: object,
        schema: Schema,
        sizes: Sizes,
        recipes: Sequence[tuple[Any, ...]],
        fusion: Fusion = Fusion.ALWAYS,
        **provenance: Any,
    ) -> None:
        super().__init__(name, identity, schema, sizes, **provenance)
        self._recipes, self._fusion = recipes, fusion

    def _make_call(self, index: int, selection: Selection) -> Call:
        if selection != EVERYTHING:
            return self._select_after(index, selection, EVERYTHING)
        function, *arguments = self._recipes[index]
        return Call((self.name, self.token, index), function, tuple(arguments), self._fusion)


class InMemory(FromRecipes):
    """Partitions that the client holds."""

    def __init__(self, name: str, identity: object, chunks: Sequence[Chunk]) -> None:
        sizes = Sizes.exactly([chunk.ragged_shape.sizes for chunk in chunks])
        schema, chunks = chunks[0].schema, list(map(as_partition, chunks))
        recipes = [(calls.identity, chunk) for chunk in chunks]
        super().__init__(name, identity, schema, sizes, recipes, Fusion.UNLESS_SHARED)
        self._chunks = chunks

    def _row_items(self, index: int) -> NDArray[Any]:
        return np.diff(to_host(self._chunks[index]._value_splits()))


class Resolved(Plan):
    """A plan whose partitions have been measured."""

    def __init__(self, source: Plan, table: NDArray[np.int64]) -> None:
        sizes = Sizes.exactly(table)
        super().__init__(source.name, table, source.schema, sizes, inputs=[source.provenance])
        self._source, self.lineage, self.is_summary = source, source.lineage, source.is_summary
        self.has_codes = source.has_codes

    def _make_call(self, index: int, selection: Selection) -> Call:
        if selection != selection.fields:
            return self._select_after(index, selection, selection.fields)
        has_lists = selection.depth is not Depth.ATTRS and not selection.as_codes
        sizes = tuple(self.size_table[index, : None if has_lists else 1].tolist())
        return self._step(
            index, selection, _require_sizes, self._source.call(index, selection), sizes
        )


def as_partition(chunk: Chunk) -> Chunk:
    """Return a chunk without its `col_attrs`, which only the plan's schema keeps up to date."""
    return chunk._with_col_attrs(NO_COL_ATTRS) if isinstance(chunk, SparseChunk) else chunk


def on_host(chunk: Chunk) -> Chunk:
    """Return a chunk in host memory."""
    return chunk.to("cpu")


def kaldi_codes(chunk: Chunk) -> Chunk:
    """Compress the plain matrices that lie among compressed ones."""
    return KaldiCodec()._encode_checked(chunk.to(config.device()))[0]


def dashboard_name(function: Callable[..., Any]) -> str:
    """Name a function in words that Dask keeps when it groups tasks."""
    while isinstance(function, functools.partial):
        function = function.func
    # An object's repr may hold its address, and the name goes into tokens.
    name = getattr(function, "__name__", type(function).__name__)
    return "-".join(re.findall("[A-Za-z]+", str(name))) or "map"


def _descend(method: Callable[..., Result], *arguments: Any) -> Result:
    """Call a method that calls its sources'. A long chain goes on in a thread, on a new stack."""
    depth = getattr(_stack, "depth", 0)
    if depth == _MOST_PLANS_ON_A_STACK:
        with ThreadPoolExecutor(1, thread_name_prefix="distrag") as pool:
            return pool.submit(contextvars.copy_context().run, method, *arguments).result()
    _stack.depth = depth + 1
    try:
        return method(*arguments)
    finally:
        _stack.depth = depth


def _sizes_of(chunk: Chunk) -> tuple[int, ...]:
    return chunk.ragged_shape.sizes


def _require_sizes(chunk: Chunk, measured: tuple[int, ...]) -> Chunk:
    if (sizes := chunk.ragged_shape.sizes[: len(measured)]) != measured:
        raise ValueError(
            f"A function gave other rows than when they were counted: a partition had the sizes "
            f"{measured}, and has {sizes} now. If the function is random, call persist() or "
            "to_zarr() on its result first, and go on from what that returns."
        )
    return chunk
