"""Reductions over all rows: each partition gives a small state, and a tree of tasks merges them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import dask.array as da
import numpy as np

from distrag.arrays import Chunk, empty_chunk, join
from distrag.arrays.steps import Effect, Fold, State, Step
from distrag.device import to_host
from distrag.graph.plans.base import Plan, on_host, provenance_of_input
from distrag.graph.plans.blockwise import Blockwise, InPartition, Place, on_device
from distrag.graph.plans.operands import LazyValue, Operands
from distrag.graph.plans.provenance import Provenance
from distrag.graph.plans.results import TrackedArray, provenance_of, to_graph
from distrag.graph.plans.selection import VALUES_ONLY, Selection
from distrag.graph.runtime import lowering
from distrag.graph.runtime.calls import Call, Entry, External, Fusion, Key
from distrag.graph.runtime.runs import Scan


class ReducedArray(TrackedArray):
    """The result of a reduction: a Dask array of one block, which remembers its call."""

    _source: tuple[str, Call, Provenance]

    @classmethod
    def _of(
        cls, call: Call, provenance: Provenance, shape: Sequence[float], dtype: np.dtype[Any]
    ) -> ReducedArray:
        """Wrap a call whose key ends in a 0 for each axis."""
        graph, ((name, *_),) = to_graph([call], provenance, share_reads=True)
        meta = np.empty((0,) * len(shape), dtype)
        total: ReducedArray = cls(graph, name, [(size,) for size in shape], meta=meta)
        total._source = name, call, provenance
        return total

    @property
    def _call(self) -> Call | None:
        """The call that gives the array, or None if item assignment has changed the array."""
        name, call, _ = self._source
        return call if name == self.name else None

    def compute(self, **options: Any) -> Any:
        """Compute the array. Since no other graph shares its reads, they are fused into it."""
        if self._call is None or options.keys() - {"scheduler"}:
            return da.Array.compute(self, **options)
        return lowering.run([self._call], **options)[0]

    def tolist(self) -> Any:
        """Compute the array, and return it as nested lists."""
        return self.compute().tolist()

    def item(self) -> Any:
        """Compute the array, and return its only value as a Python scalar."""
        return self.compute().item()

    def __len__(self) -> int:
        if self._has_unknown_length:
            raise TypeError("The number of groups is unknown until computed. Call compute() first.")
        return int(da.Array.__len__(self))

    def __iter__(self) -> Iterator[Any]:
        yield from self.compute() if self._has_unknown_length else da.Array.__iter__(self)

    @property
    def _has_unknown_length(self) -> bool:
        return bool(self.ndim and np.isnan(self.shape[0]))

    def __dask_optimize__(self, graph: Any, keys: Any, **options: Any) -> Any:
        # Dask's optimiser would fuse a read into its reduction, where nothing else can share it.
        return graph


def fold(action: Fold, given: Sequence[Any]) -> LazyValue:
    """Plan a reduction up to its merged state, which `finish` turns into a result."""
    operands = Operands(given)
    provenance = Provenance.of(
        (action, operands.identity), map(provenance_of_input, operands.inputs)
    )
    key = f"{operands.first.name}-{action.__name__}", provenance.token
    start = functools.partial(_start, key, InPartition(action.start, _state_on_host), operands)
    scan = Scan(start, np.all([plan.is_like_previous for plan in operands.plans], axis=0))
    merged = scan.merged(("merge", provenance.token), action.merge)
    return LazyValue(merged, action.start(*operands.samples()), provenance)


def finish(state: LazyValue, function: Callable[..., Any], *options: Any) -> ReducedArray:
    """Plan the array ``function(state, *options)``."""
    sample = function(state.sample, *options)
    # A grouped reduction of no rows has no groups, and the real number of groups is unknown.
    shape = sample.shape if len(state.sample[0]) else (np.nan, *sample.shape[1:])
    provenance = Provenance.of((function, options), [state.provenance])
    key = ("total", provenance.token, *[0] * len(shape))
    # The width of text is not known yet, and Dask would cut it to any that was declared.
    dtype = np.dtype(object) if sample.dtype.kind == "U" else sample.dtype
    return ReducedArray._of(Call(key, function, (state.call, *options)), provenance, shape, dtype)


def as_lazy_value(array: da.Array) -> LazyValue:
    """Wrap a whole Dask array as an operand that every partition gets."""
    sample = np.broadcast_to(np.ones((), array.dtype), array.shape)
    if isinstance(array, ReducedArray) and array._call is not None:
        return LazyValue(array._call, sample, array._source[2])
    whole = array.rechunk(-1)
    block = External((whole.name, *[0] * whole.ndim), whole.dask)
    return LazyValue(Call(("operand", whole.name), to_host, (block,)), sample, provenance_of(array))


class AcrossRows(Plan):
    """A step that compares all rows with each other, and gives a result for each row.

    `digest` reduces each row to something small, such as a score. One task runs `step` on them all.
    """

    def __init__(self, source: Plan, step: Step, digest: Step) -> None:
        digests = Blockwise(digest, [source])
        schema = step(empty_chunk(digests.schema)).schema.without_attrs()
        sizes = source.sizes.of_the_same_rows(schema)
        super().__init__(digests.name, step, schema, sizes, inputs=[digests], effect=Effect.ROWWISE)
        parts = [call.as_task() for call in digests.each("host", on_host, VALUES_ONLY)]
        self._results = Call(("compare", self.token), _compared, (step, *parts), Fusion.BARRIER)

    def _make_call(self, index: int, selection: Selection) -> Call:
        return self._new_call(index, selection, _select_partition, self._results, index, selection)


def _start(key: Key, function: InPartition, operands: Operands, index: int) -> Call:
    place = Entry(Place, (range(operands.first.npartitions),), index)
    arguments = operands.arguments(index, VALUES_ONLY, wrap=on_device)
    return Call((*key, index), function, (place, *arguments))


def _state_on_host(state: State) -> State:
    return tuple(map(to_host, state))


def _compared(step: Step, *parts: Chunk) -> list[Chunk]:
    results, cuts = step(join(parts)), itertools.accumulate(map(len, parts), initial=0)
    return [results._rows(range(start, stop)) for start, stop in itertools.pairwise(cuts)]


def _select_partition(results: Sequence[Chunk], index: int, selection: Selection) -> Chunk:
    return selection.of(results[index])
