"""Plans: immutable descriptions of how each partition of a collection is computed.

A plan refers to the plans of its inputs. To run it, a job asks for a `Selection` of each partition.
The plan pushes as much of that selection as it can down to its inputs, and answers with a `Call`.
"""

from __future__ import annotations

import abc
import contextvars
import functools
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, LossyCodec, Schema
from distrag.arrays.core.attrs.pandas_input import KEY_NAMES
from distrag.arrays.steps import Effect
from distrag.graph.plans.provenance import Origin, Provenance, hashed
from distrag.graph.plans.selection import EVERYTHING, SHAPE_ONLY, Selection
from distrag.graph.runtime import config, lowering, task_annotations
from distrag.graph.runtime.calls import Call, Entry, Key
from distrag.graph.runtime.runs import Scan
from distrag.graph.runtime.tokens import token_of
from distrag.graph.udf.determinism import RunHistory, trial_run
from distrag.kernels.gather import lengths_to_splits

Result = TypeVar("Result")

_MAX_WORDS_IN_A_NAME = 5
_MAX_PLANS_ON_A_STACK = 64
_MAX_JOINED_ON_A_GUESS = 4  # partitions

_stack = threading.local()

# A plan can be reached along many paths, so its calls are cached until the outermost one is made.
_calls_made: ContextVar[dict[tuple[Plan, int, Selection], Call] | None] = ContextVar(
    "calls_made", default=None
)


@dataclass(frozen=True)
class Sizes:
    """What is known of each partition's size before anything runs."""

    rows: NDArray[np.int64] | None
    """The exact number of rows, or None if it is unknown."""
    items: NDArray[np.int64]
    """An estimate of ``len(values)``. It guides how work is divided, and never affects a result."""
    total_is_exact: bool = False
    """Whether the sum of `items` is exact."""
    is_guess: bool = False
    """Whether `items` is extrapolated from at most one row, and so may be far too low."""
    table: NDArray[np.int64] | None = None
    """The exact number of items on every axis, as partitions by axes, or None if it is unknown."""
    row_total: int | None = None
    """The number of rows in all, if that is known although `rows` is not, as after a sort."""

    @property
    def total_rows(self) -> int | None:
        """The number of rows in all partitions, or None if it is unknown."""
        return self.row_total if self.rows is None else int(self.rows.sum())

    @classmethod
    def exactly(cls, sizes: Sequence[Sequence[int]] | NDArray[np.int64]) -> Sizes:
        """Wrap each partition's number of items on every axis."""
        table = np.array(sizes, np.int64)
        return cls(table[:, 0], table[:, -1], total_is_exact=True, table=table)

    def of_the_same_rows(self, schema: Schema) -> Sizes:
        """Return the sizes of a result that has `schema`, and one row for each of these rows."""
        if self.rows is not None and schema.kind == "dense":
            return Sizes.exactly(self.rows[:, None])
        return Sizes(self.rows, self.items, is_guess=self.is_guess, row_total=self.row_total)

    def with_unknown_rows(self) -> Sizes:
        """Return the sizes of a result that may have any number of rows in each partition."""
        return Sizes(None, self.items, is_guess=self.is_guess)


class Plan(abc.ABC):
    """A recipe for the partitions of a collection.

    A subclass states how it relates to its inputs, and the attributes below follow from that.

    Parameters
    ----------
    name
        What the dashboard calls its tasks.
    identity
        Everything that the result depends on, except other plans. It is hashed into the token.
    copies
        The input plans whose rows it passes on with their values unchanged, as a slice does.
    inputs
        Its other inputs: plans, or the provenance of lazy values.
    effect
        What it does to its first input, if it works on one partition at a time.
    rows_of
        The input that has the same rows in each partition, if `effect` does not say so.
    codecs
        Each partition's lossy codec, if the plan reads partitions that are held encoded.
    origins, function
        See `Provenance.of`.

    Attributes
    ----------
    row_token
        Plans with equal row tokens have the same rows in each partition, even where the number of
        rows is unknown. They can be combined without aligning them.
    is_summary
        Whether it is derived from reductions alone, and so is far smaller than what it reads.
    source_codecs
        The codecs under which its rows are held at their source, if their values are unchanged.
    row_estimate
        The number of rows in each partition, or an estimate if that is unknown.
    text_bytes
        An estimate of the memory that each text attribute takes for a row, by name.
    attr_tokens
        Where two plans have equal tokens for an attribute, it has the same values in both. They
        then need not be compared.
    is_like_previous
        For each partition, whether its calls are those of the one before, with each `Entry` moved
        on by one. One template then serves both; see `Scan`.
    """

    _treats_partitions_alike: ClassVar[bool] = False
    """Whether its calls use the index for nothing but keys, entries and asking its inputs."""

    def __init__(
        self,
        name: str,
        identity: object,
        schema: Schema,
        sizes: Sizes,
        *,
        copies: Sequence[Plan] = (),
        inputs: Sequence[Plan | Provenance] = (),
        effect: Effect | None = None,
        rows_of: Plan | None = None,
        codecs: Sequence[LossyCodec | None] = (),
        origins: Iterable[Origin] = (),
        function: RunHistory | None = None,
    ) -> None:
        self.name = "-".join(name.split("-")[-_MAX_WORDS_IN_A_NAME:])
        self.schema, self.sizes, self.codecs = schema, sizes, codecs
        others = list(map(provenance_of_input, inputs))
        every = [*(plan.provenance for plan in copies), *others]
        self.provenance: Provenance = Provenance.of(
            (name, identity),
            every,
            origins=origins,
            function=function,
            reads_values=effect is not Effect.MEASURE,
            lengths_from=every[effect.operands_that_decide_lengths] if effect else others,
        )
        self.token = self.provenance.token

        self.row_token: str = self.token
        self.is_summary: bool = effect is Effect.SUMMARY
        inherited = dict[str, str]()
        if effect and effect.keeps_rows:
            sources = copies or [given for given in inputs if isinstance(given, Plan)]
            self.row_token = sources[0].row_token
            # A user's function may return other attributes. Its keys are checked as it runs.
            tokens = sources[0].attr_tokens.items()
            inherited = {name: token for name, token in tokens if not function or name in KEY_NAMES}
            # A user's function may make a large result from a small one.
            self.is_summary |= not function and all(plan.is_summary for plan in sources)
        elif copies:  # The other inputs, such as a mask, choose the rows.
            choice = token_of(identity, [provenance.token for provenance in others])
            self.row_token = hashed(choice, *(plan.row_token for plan in copies))
            for attr in copies[0].attr_tokens:
                inherited[attr] = hashed(choice, *(plan.attr_tokens[attr] for plan in copies))
        if rows_of:
            self.row_token = rows_of.row_token
        self.source_codecs: frozenset[LossyCodec] = frozenset(filter(None, codecs)).union(
            *(plan.source_codecs for plan in copies)
        )

        self.attr_names = tuple(dict(schema.row_attrs))
        plans = [*copies, *(given for given in inputs if isinstance(given, Plan))]
        self.row_estimate: NDArray[np.int64] = _row_estimate(sizes, [rows_of] if rows_of else plans)
        self.text_bytes: Mapping[str, float] = {
            name: size
            for plan in reversed(plans)
            for name, size in plan.text_bytes.items()
            if name in self.attr_names
        }
        self.attr_tokens: dict[str, str] = {
            n: inherited.get(n, self.token) for n in self.attr_names
        }
        self.is_like_previous = np.full(self.npartitions, self._treats_partitions_alike)
        for plan in plans if self._treats_partitions_alike else ():
            self.is_like_previous &= plan.is_like_previous
        self._annotations = task_annotations.current()

    @property
    def npartitions(self) -> int:
        """The number of partitions."""
        return len(self.sizes.items)

    @functools.cached_property
    def divisions(self) -> NDArray[np.int64]:
        """Each partition's first row, then the number of rows. The plan must be `resolved`."""
        return np.asarray(lengths_to_splits(self.sizes.rows))

    @property
    def columns(self) -> list[Plan]:
        """The plans of a table's columns, or else this plan alone."""
        return [self]

    @property
    def of_values(self) -> Plan:
        """The plan that makes these rows' values, behind any that add attributes or checks."""
        plan = self
        while isinstance(plan, PassThrough):
            plan = plan._source
        return plan

    def map_columns(self, function: Callable[[Plan], Plan]) -> Plan:
        """Apply an operation on rows to this plan, or to a table's attributes and each column."""
        return function(self)

    @property
    def nbytes(self) -> NDArray[np.int64]:
        """An estimate of the size of each partition's values, row splits and text attributes."""
        text = self.row_estimate * sum(self.text_bytes.values())
        return np.asarray(self.value_bytes + text.astype(np.int64))

    @property
    def has_reliable_sizes(self) -> bool:
        """Whether `nbytes` can be trusted. What a user's function returns may have any size."""
        return not self.sizes.is_guess and not self.provenance.functions

    @property
    def fits_in_a_partition(self) -> bool:
        """Whether one task can be trusted to hold all rows."""
        may_be_joined = self.has_reliable_sizes or self.npartitions <= _MAX_JOINED_ON_A_GUESS
        return may_be_joined and self.nbytes.sum() <= config.partition_bytes()

    @property
    def value_bytes(self) -> NDArray[np.int64]:
        """An estimate of the size of each partition's values and row splits."""
        rows = 0 if self.sizes.rows is None or not self.schema.ragged_axes else self.sizes.rows
        return np.asarray(self.schema.nbytes(rows, self.sizes.items))

    @functools.cached_property
    def resolved(self) -> Plan:
        """The same partitions with known numbers of rows. Finding those may run the plan once."""
        return self if self.sizes.rows is not None else Resolved(self, self.size_table)

    @functools.cached_property
    def size_table(self) -> NDArray[np.int64]:
        """Each partition's number of items on every axis. Finding those may run the plan once."""
        return self._measure() if self.sizes.table is None else self.sizes.table

    def row_items(self, index: int) -> Call:
        """Return a call that estimates the number of values in each row of a partition.

        The plan must be `resolved`. For a store, the call reads the row splits. See `row_items.py`.
        """
        return descend(self._row_items, index)

    def _stored_values(self, index: int) -> Any:
        """Return the part of a store that has exactly a partition's values, or None."""
        return None

    def _stored_attr(self, index: int, name: str) -> Any:
        """Return the array of a store that is exactly a partition's attribute, or None."""
        return None

    def call(self, index: int, selection: Selection = EVERYTHING) -> Call:
        """Return the call that computes a selection of one partition, on either device."""
        if selection.row_attrs == self.attr_names:
            selection = selection.with_attrs(None)  # Equal results must have equal keys.
        if (made := _calls_made.get()) is None:
            return contextvars.copy_context().run(self._outermost_call, index, selection)
        if (call := made.get((self, index, selection))) is None:
            call = self._annotated(descend(self._answer, index, selection))
            made[self, index, selection] = call
        return call

    def each(
        self, purpose: str, function: Callable[[Chunk], Any], selection: Selection = EVERYTHING
    ) -> list[Call]:
        """Return a call of `function` on each partition. Each function needs its own `purpose`."""
        return list(map(self._caller(purpose, function, selection), range(self.npartitions)))

    def compute_each(
        self,
        purpose: str,
        function: Callable[[Chunk], Any],
        selection: Selection = EVERYTHING,
        **options: Any,
    ) -> list[Any]:
        """Compute the calls of `each`, many to a task. `options` are those of `run_each`."""
        scan = Scan(self._caller(purpose, function, selection), self.is_like_previous)
        return lowering.run_each(scan, **options)

    def keys_of_each(self, purpose: str, selection: Selection = EVERYTHING) -> list[Key]:
        """Return the keys of the calls that `each` would make."""
        token = self._token_of_each(purpose, selection)
        return [(self.name, token, index) for index in range(self.npartitions)]

    # What a subclass overrides

    @abc.abstractmethod
    def _make_call(self, index: int, selection: Selection) -> Call:
        """Return the call for a selection that `_widen` leaves unchanged."""

    def _widen(self, selection: Selection) -> Selection:
        """Return the smallest selection that covers this one and that the plan can compute."""
        return selection

    def _measure(self) -> NDArray[np.int64]:
        """Run the plan to find its `size_table`."""
        with trial_run(self.provenance.functions):  # `Resolved` checks later runs by itself.
            sizes = self.compute_each("measure", _sizes_of, SHAPE_ONLY, action="resolve_sizes")
        return np.array(sizes, np.int64)

    def _row_items(self, index: int) -> Call:
        sizes = Entry(_as_ints, (self.sizes.rows, self.sizes.items), index)
        return self._row_items_call(index, _equal_rows, sizes)

    # Making calls

    def _new_call(
        self, index: int, selection: Selection, function: Callable[..., Any], *arguments: Any
    ) -> Call:
        """Return ``function(*arguments)`` under this plan's key for a selection of a partition."""
        return Call((self.name, self.token, index, *selection.position), function, arguments)

    def _row_items_call(self, index: int, function: Callable[..., Any], *arguments: Any) -> Call:
        """Return ``function(*arguments)`` under this plan's key for a partition's `row_items`."""
        return Call((self.name, self.token, index, "row-items"), function, arguments)

    def _caller(
        self, purpose: str, function: Callable[[Chunk], Any], selection: Selection
    ) -> Callable[[int], Call]:
        key = self.name, self._token_of_each(purpose, selection)
        return lambda index: Call((*key, index), function, (self.call(index, selection),))

    def _token_of_each(self, purpose: str, selection: Selection) -> str:
        return token_of(self.token, purpose, selection.position)

    def _outermost_call(self, index: int, selection: Selection) -> Call:
        _calls_made.set({})
        return self.call(index, selection)

    def _answer(self, index: int, selection: Selection) -> Call:
        if selection.encoding and (call := selection.encoding.call(self, index, selection)):
            return call
        if (wider := self._widen(selection)) == selection:
            return self._make_call(index, selection)
        rest = selection if wider.rows is None else selection._replace(rows=None)
        return self._new_call(index, selection, rest.of, self.call(index, wider))

    def _annotated(self, call: Call) -> Call:
        """Add the Dask annotations that were in force when this plan was made."""
        if not self._annotations:
            return call
        return replace(call, annotations={**(call.annotations or {}), **self._annotations})


class PassThrough(Plan):
    """A plan that keeps the rows and values of its source, and adds checks or attributes."""

    def __init__(
        self,
        source: Plan,
        identity: object,
        schema: Schema | None = None,
        sizes: Sizes | None = None,
        inputs: Sequence[Plan] = (),
        rows_of: Plan | None = None,
    ) -> None:
        schema, sizes, self._source = schema or source.schema, sizes or source.sizes, source
        super().__init__(
            source.name,
            identity,
            schema,
            sizes,
            copies=[source],
            inputs=inputs,
            effect=Effect.VALUES,
            rows_of=rows_of,
        )

    def _stored_values(self, index: int) -> Any:
        return descend(self._source._stored_values, index)

    def _stored_attr(self, index: int, name: str) -> Any:
        return descend(self._source._stored_attr, index, name) if self._keeps_attr(name) else None

    def _keeps_attr(self, name: str) -> bool:
        """Tell whether an attribute is that of the source."""
        return True

    def _row_items(self, index: int) -> Call:
        if self._source.sizes.rows is None:
            return super()._row_items(index)
        return self._source.row_items(index)


class Resolved(PassThrough):
    """A plan whose sizes have been measured. Each later run is checked against them.

    `table` has each partition's size on every axis, or on axis 0 alone.
    """

    _treats_partitions_alike = True

    def __init__(self, source: Plan, table: NDArray[np.int64]) -> None:
        sizes, self._table = Sizes.exactly(table), table
        if table.shape[1] <= source.schema.ragged_axes:
            share = table[:, 0] / np.maximum(source.row_estimate, 1)
            items = np.ceil(source.sizes.items * share).astype(np.int64)
            sizes = Sizes(table[:, 0], items, is_guess=source.sizes.is_guess)
        super().__init__(source, table, sizes=sizes)

    def _widen(self, selection: Selection) -> Selection:
        return selection.all_rows

    def _make_call(self, index: int, selection: Selection) -> Call:
        table = self._table if selection.has_row_splits else self._table[:, :1]
        sizes = Entry(_as_ints, tuple(table.T), index)
        chunk = self._source.call(index, selection)
        return self._new_call(index, selection, _require_sizes, chunk, sizes)


def provenance_of_input(given: Plan | Provenance) -> Provenance:
    """Return the provenance of an input, which is a plan or else is given by its provenance."""
    return given.provenance if isinstance(given, Plan) else given


def on_host(chunk: Chunk) -> Chunk:
    """Return a chunk in host memory."""
    return chunk.to("cpu")


def dashboard_name(function: Callable[..., Any]) -> str:
    """Return a function's name in letters and hyphens, which Dask keeps when it groups tasks."""
    while isinstance(function, functools.partial):
        function = function.func
    # The name goes into tokens, so it must not be a repr, which may hold an address.
    name = getattr(function, "__name__", type(function).__name__)
    return "-".join(re.findall("[A-Za-z]+", str(name))) or "map"


def descend(method: Callable[..., Result], *arguments: Any) -> Result:
    """Call a method that recurses into input plans, on a new thread if this stack is getting deep.

    A chain of thousands of plans would otherwise pass Python's recursion limit.
    """
    depth = getattr(_stack, "depth", 0)
    if depth == _MAX_PLANS_ON_A_STACK:
        with ThreadPoolExecutor(1, thread_name_prefix="distrag") as pool:
            return pool.submit(contextvars.copy_context().run, method, *arguments).result()
    _stack.depth = depth + 1
    try:
        return method(*arguments)
    finally:
        _stack.depth = depth


def _row_estimate(sizes: Sizes, inputs: Sequence[Plan]) -> NDArray[np.int64]:
    """Take unknown numbers of rows to be those of the inputs, as if no filter had dropped any."""
    if sizes.rows is not None:
        return sizes.rows
    count = len(sizes.items)
    if sizes.row_total is not None:
        return np.full(count, -(-sizes.row_total // count))
    if inputs and inputs[0].npartitions == count:
        return inputs[0].row_estimate
    return sizes.items


def _as_ints(*numbers: Any) -> tuple[int, ...]:
    return tuple(map(int, numbers))


def _equal_rows(sizes: tuple[int, int]) -> NDArray[Any]:
    rows, items = sizes
    return np.full(rows, items / max(rows, 1))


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
