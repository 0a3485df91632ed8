"""Lifting what needs all rows: each partition gives a small result, and these meet in few tasks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import dask.array as da
import numpy as np

from distrag.arrays import Chunk, empty_chunk, join
from distrag.arrays.steps import Fold, State, Step
from distrag.device import to_host
from distrag.graph.plans.base import Plan, on_host
from distrag.graph.plans.blockwise import Blockwise, InPartition, on_device
from distrag.graph.plans.operands import LazyValue, Operands
from distrag.graph.plans.provenance import Provenance
from distrag.graph.plans.results import TrackedArray, provenance_of
from distrag.graph.plans.selection import VALUES_ONLY, Selection
from distrag.graph.runtime import calls, lowering
from distrag.graph.runtime.calls import Call, External, Fusion


class ReducedArray(TrackedArray):
    """A Dask array of one block, whose graph is not to be optimised again."""

    _source: tuple[str, Call, Provenance]

    @classmethod
    def _of(
        cls, call: Call, provenance: Provenance, shape: Sequence[float], dtype: np.dtype[Any]
    ) -> ReducedArray:
        """Wrap a call whose key ends in a 0 for each axis."""
        ((name, *_),) = lowering.dask_keys([call])
        graph = lowering.lower([call], provenance, share_reads=True)
        meta = np.empty((0,) * len(shape), dtype)
        total: ReducedArray = cls(graph, name, [(size,) for size in shape], meta=meta)
        total._source = name, call, provenance
        return total

    @property
    def _call(self) -> Call | None:
        """The call that gives the array, unless it has been assigned to."""
        name, call, _ = self._source
        return call if name == self.name else None

    def compute(self, **options: Any) -> Any:
        """Compute it alone, and so with one task for each partition."""
        if self._call is None or options.keys() - {"scheduler"}:
            return da.Array.compute(self, **options)
        return lowering.run([self._call], **options)[0]

    def tolist(self) -> Any:
        """Compute it, and return it as nested lists, as the result of rows in memory would."""
        return self.compute().tolist()

    def item(self) -> Any:
        """Compute it, and return its only value as a Python scalar."""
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
        # Dask's own would fuse a read into its reduction, where no other collection can share it.
        return graph


def fold(action: Fold, given: Sequence[Any]) -> LazyValue:
    """Plan the state of all rows."""
    operands = Operands(given)
    provenance = Provenance.of((action, operands.identity), operands.inputs)
    name, token = f"{operands.first.name}-{action.__name__}", provenance.token
    leaves = [
        Call(
            (name, token, index),
            InPartition(action.start, index, None, _state_on_host),
            tuple(operands.arguments(index, VALUES_ONLY, wrap=on_device)),
            Fusion.NEVER,
        )
        for index in range(operands.first.npartitions)
    ]
    merged = calls.merge_tree(leaves, ("merge", token), action.merge)
    return LazyValue(merged, action.start(*operands.samples()), provenance)


def finish(state: LazyValue, function: Callable[..., Any], *options: Any) -> ReducedArray:
    """Plan the array ``function(state, *options)``."""
    sample = function(state.sample, *options)
    # The state of no rows has one entry, or else one for each of however many groups there are.
    shape = sample.shape if len(state.sample[0]) else (np.nan, *sample.shape[1:])
    provenance = Provenance.of((function, options), [state.provenance])
    key = ("total", provenance.token, *[0] * len(shape))
    # The width of text is not known yet, and Dask would cut it to any that was declared.
    dtype = np.dtype(object) if sample.dtype.kind == "U" else sample.dtype
    return ReducedArray._of(Call(key, function, (state.call, *options)), provenance, shape, dtype)


def as_lazy_value(array: da.Array) -> LazyValue:
    """Plan a Dask array as one block, which every partition gets."""
    sample = np.broadcast_to(np.ones((), array.dtype), array.shape)
    if isinstance(array, ReducedArray) and array._call is not None:
        return LazyValue(array._call, sample, array._source[2])
    whole = array.rechunk(-1)
    block = External((whole.name, *[0] * whole.ndim), whole.dask)
    return LazyValue(Call(("operand", whole.name), to_host, (block,)), sample, provenance_of(array))


class AcrossRows(Plan):
    """A step that compares all rows. It runs once, on their digests, and gives each a result."""

    def __init__(self, source: Plan, step: Step, digest: Step) -> None:
        digests = Blockwise(digest, [source])
        schema = step(empty_chunk(digests.schema)).schema.without_attrs()
        sizes = source.sizes.of_the_same_rows(schema)
        super().__init__(digests.name, step, schema, sizes, inputs=[digests.provenance])
        self.lineage = source.lineage
        parts = [call.as_task() for call in digests.each("host", on_host, VALUES_ONLY)]
        self._results = Call(("compare", self.token), _compared, (step, *parts), Fusion.BARRIER)

    def _make_call(self, index: int, selection: Selection) -> Call:
        return self._step(index, selection, _own_result, self._results, index, selection)


def _state_on_host(state: State) -> State:
    return tuple(map(to_host, state))


def _compared(step: Step, *parts: Chunk) -> list[Chunk]:
    results, cuts = step(join(parts)), itertools.accumulate(map(len, parts), initial=0)
    return [results._rows(range(start, stop)) for start, stop in itertools.pairwise(cuts)]


def _own_result(results: Sequence[Chunk], index: int, selection: Selection) -> Chunk:
    return selection.of(results[index])
