"""Calls, the intermediate form between plans and Dask tasks.

A call is one function applied to one partition. Its arguments may be other calls, so the calls of
a job form a directed acyclic graph. `lowering.py` fuses that graph into far fewer Dask tasks.
"""

from __future__ import annotations

import collections
import enum
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from distrag.arrays import Chunk
from distrag.graph.runtime import task_annotations

Key: TypeAlias = tuple[Any, ...]

MERGE_FAN_IN = 16


class Fusion(enum.Enum):
    """Whether a call runs inside each task that needs its result, or is a task of its own."""

    ALWAYS = enum.auto()
    """Always fused: repeating it is cheaper than sending its result, as with a store's reads."""
    UNLESS_SHARED = enum.auto()
    """A task if several tasks of one graph need it, because it is costly, as parsing is."""
    ONCE = enum.auto()
    """A task if any other part of the job might need it, even in another graph: a second run may
    give other rows, or the call is the work behind several results."""
    PRECONDITION = enum.auto()
    """A check with no result. It is one task on threads. On a cluster it is free, and fused."""
    NEVER = enum.auto()
    """Always a task."""
    UPLOAD = enum.auto()
    """It copies a partition to the device. It is a task only in a graph that shares its reads."""
    BARRIER = enum.auto()
    """A task between two passes: it needs all partitions, and all later partitions need it."""


@dataclass(eq=False, slots=True)  # Never mutated, but a frozen dataclass is three times slower.
class Call:
    """A function and its arguments. An argument that is a `Call` stands for that call's result."""

    key: Key
    """(name, token, *position). Calls with equal keys must give equal results."""
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    fusion: Fusion = Fusion.ALWAYS
    annotations: Mapping[str, Any] | None = field(default_factory=task_annotations.current)

    @property
    def inputs(self) -> list[Call]:
        """The calls among the arguments."""
        return [argument for argument in self.arguments if type(argument) is Call]

    def then(
        self, purpose: str, function: Callable[..., Any], fusion: Fusion = Fusion.ALWAYS
    ) -> Call:
        """Return a call of `function` on this call's result.

        `purpose` goes into the new key, so different functions need different purposes.
        """
        name, token, *position = self.key
        return Call((name, f"{token}-{purpose}", *position), function, (self,), fusion)

    def as_task(self) -> Call:
        """Return the same call, marked to become a task of its own."""
        return replace(self, fusion=Fusion.NEVER)


@dataclass(frozen=True, eq=False)
class External:
    """An argument that a key of another Dask graph supplies, such as a persisted partition."""

    key: Key
    graph: Mapping[Any, Any]


@dataclass(eq=False, slots=True)
class Entry:
    """The argument ``function(*items)``, where the items are those at `index` of some columns.

    All that differs between the calls of two partitions can be given so. See `runs.py`.
    """

    function: Callable[..., Any]
    columns: tuple[Any, ...]
    index: int

    def value(self, ahead: int = 0) -> Any:
        """Return the argument for this partition, or for the one that is `ahead` of it."""
        return self.function(*[column[self.index + ahead] for column in self.columns])

    def cut(self, ahead: int, count: int) -> Entry:
        """Return the entry that is `ahead` of this one, with the items of `count` partitions."""
        span = slice(self.index + ahead, self.index + ahead + count)
        return Entry(self.function, tuple(column[span] for column in self.columns), 0)


def identity(value: Any) -> Any:
    """Return `value`."""
    return value


def merge_tree(leaves: Sequence[Call], key: Key, merge: Callable[..., Any], *options: Any) -> Call:
    """Return the root of a tree reduction, whose nodes call ``merge(*options, *results)``.

    Each node merges neighbouring results, in order.
    """
    level, depth = leaves, 0
    while len(level) > 1:
        depth += 1
        level = [
            Call((*key, depth, at), merge, (*options, *level[at : at + MERGE_FAN_IN]), Fusion.NEVER)
            for at in range(0, len(level), MERGE_FAN_IN)
        ]
    return level[0]


def is_costly(output: Call) -> bool:
    """Tell whether an output depends on a call that tasks would share, and not simply repeat."""
    cheap = (Fusion.ALWAYS, Fusion.UPLOAD)
    return any(call.fusion not in cheap for call in inputs_first([output]))


def start_from_memory(outputs: Sequence[Call]) -> bool:
    """Tell whether the outputs depend on a chunk that the client or Dask already holds."""
    arguments = (argument for call in inputs_first(outputs) for argument in call.arguments)
    return any(isinstance(argument, Chunk | External) for argument in arguments)


def sources_of(output: Call) -> set[Key]:
    """Return the keys of the calls with no inputs, such as reads, in an output's own task."""
    tasks = Fusion.NEVER, Fusion.BARRIER
    fused = inputs_first([output], lambda call: call.fusion in tasks)
    return {call.key for call in fused if not call.inputs}


def replaced(outputs: Sequence[Call], changes: Mapping[Key, Call]) -> list[Call]:
    """Return copies of the outputs, in which each call with a key in `changes` is substituted."""
    copies: dict[Key, Call] = {}

    def becomes_a_leaf(call: Call) -> bool:
        return call.key in changes and not changes[call.key].inputs

    def copy_of(argument: Any) -> Any:
        if not isinstance(argument, Call):
            return argument
        return copies.get(argument.key) or changes[argument.key]

    for old in inputs_first(outputs, leave_out=becomes_a_leaf):
        call = changes.get(old.key, old)
        copies[old.key] = replace(call, arguments=tuple(map(copy_of, call.arguments)))
    return [copies[call.key] for call in outputs]


def inputs_first(
    outputs: Sequence[Call], leave_out: Callable[[Call], bool] | None = None
) -> list[Call]:
    """List the outputs and all calls behind them in topological order, each key once.

    The search does not enter an input for which `leave_out` returns true.
    """
    ordered, seen = list[Call](), set[Key]()
    for output in outputs:
        if output.key in seen:
            continue
        seen.add(output.key)
        path = [(output, iter(output.arguments))]  # A chain may be too long for recursion.
        while path:
            for source in path[-1][1]:
                is_new = type(source) is Call and source.key not in seen
                if is_new and not (leave_out and leave_out(source)):
                    seen.add(source.key)
                    path.append((source, iter(source.arguments)))
                    break
            else:
                ordered.append(path.pop()[0])
    return ordered


def in_tasks(
    calls: Sequence[Call], outputs: Sequence[Call], is_task: Callable[[Call, bool], bool]
) -> Iterator[list[Call]]:
    """Group calls into tasks. Yield each task as a list that ends with the call it computes.

    `calls` must be in topological order, and so are the tasks. Each output is a task. For any other
    call that is not `Fusion.ALWAYS`, ``is_task(call, is_shared)`` decides, where `is_shared` says
    whether several tasks need the call. A call that is no task is repeated in each that needs it.
    """
    output_keys = {call.key for call in outputs}
    tasks: list[list[Call]] = []
    needed_by: dict[Key, set[int]] = collections.defaultdict(set)
    for call in reversed(calls):
        owners: Collection[int] = needed_by.pop(call.key, ())
        may_be_task = call.fusion is not Fusion.ALWAYS
        if call.key in output_keys or (may_be_task and is_task(call, len(owners) > 1)):
            owners = (len(tasks),)
            tasks.append([])
        for owner in owners:
            tasks[owner].append(call)
        for source in call.arguments:
            if type(source) is Call:
                needed_by[source.key].update(owners)
    while tasks:
        yield tasks.pop()[::-1]
