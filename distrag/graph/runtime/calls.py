"""Calls, the steps that make a partition, and how they are fused into Dask tasks."""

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
    """Whether a call runs inside the tasks that need its result."""

    ALWAYS = enum.auto()
    """It is cheaper to repeat than to send, as is a read from a store."""
    UNLESS_SHARED = enum.auto()
    """It is costly, as parsing is, so the tasks of one graph share it."""
    ONCE = enum.auto()
    """It may be random, as a user's function may, so all graphs of a job must share it."""
    PRECONDITION = enum.auto()
    """It is a check that is costly on the client and free on a cluster, and that gives nothing."""
    NEVER = enum.auto()
    ORIGIN = enum.auto()
    """It brings a partition to the device. It is a task only where `lower` shares origins."""
    BARRIER = enum.auto()
    """It is a task that needs all partitions, and that each partition of a later pass needs."""


@dataclass(eq=False, slots=True)  # never changed, but a frozen one takes thrice as long to make
class Call:
    """A function and its arguments, of which some are other calls."""

    key: Key
    """(name, token, *position). Calls with equal keys give equal results."""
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
        """Return a call of `function` on this one's result. `purpose` tells functions apart."""
        name, token, *position = self.key
        return Call((name, f"{token}-{purpose}", *position), function, (self,), fusion)

    def as_task(self) -> Call:
        """Return the same call, kept out of the tasks that need it."""
        return replace(self, fusion=Fusion.NEVER)


@dataclass(frozen=True, eq=False)
class External:
    """An argument that a Dask graph supplies, such as a persisted partition."""

    key: Key
    graph: Mapping[Any, Any]


def identity(value: Any) -> Any:
    """Return `value`."""
    return value


def merge_tree(leaves: Sequence[Call], key: Key, merge: Callable[..., Any], *options: Any) -> Call:
    """Merge neighbouring results, by ``merge(*options, *results)``, until one is left."""
    level, depth = leaves, 0
    while len(level) > 1:
        depth += 1
        level = [
            Call((*key, depth, at), merge, (*options, *level[at : at + MERGE_FAN_IN]), Fusion.NEVER)
            for at in range(0, len(level), MERGE_FAN_IN)
        ]
    return level[0]


def is_costly(output: Call) -> bool:
    """Tell whether tasks that share this call would wait for it, and not repeat it."""
    cheap = (Fusion.ALWAYS, Fusion.ORIGIN)
    return any(call.fusion not in cheap for call in inputs_first([output]))


def start_from_memory(outputs: Sequence[Call]) -> bool:
    """Tell whether any call's input is held already, by the client or by Dask."""
    arguments = (argument for call in inputs_first(outputs) for argument in call.arguments)
    return any(isinstance(argument, Chunk | External) for argument in arguments)


def sources_of(output: Call) -> set[Key]:
    """Return the calls with which a task for this call would begin."""
    own = inputs_first([output], lambda call: call.fusion in (Fusion.NEVER, Fusion.BARRIER))
    return {call.key for call in own if not call.inputs}


def replaced(outputs: Sequence[Call], changes: Mapping[Key, Call]) -> list[Call]:
    """Return the outputs with other calls in the place of those that have certain keys."""
    made: dict[Key, Call] = {}

    def is_replaced_whole(call: Call) -> bool:
        return call.key in changes and not changes[call.key].inputs

    def new(argument: Any) -> Any:
        if not isinstance(argument, Call):
            return argument
        return made.get(argument.key) or changes[argument.key]

    for old in inputs_first(outputs, leave_out=is_replaced_whole):
        call = changes.get(old.key, old)
        made[old.key] = replace(call, arguments=tuple(map(new, call.arguments)))
    return [made[call.key] for call in outputs]


def inputs_first(
    outputs: Sequence[Call], leave_out: Callable[[Call], bool] | None = None
) -> list[Call]:
    """List each call once, after its inputs. Inputs for which `leave_out` holds are not entered."""
    ordered, seen = list[Call](), set[Key]()
    for output in outputs:
        if output.key in seen:
            continue
        seen.add(output.key)
        path = [(output, iter(output.arguments))]  # a chain may be too long for recursion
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
    """Yield the calls of each task, inputs first. A call that is no task is in all that need it.

    `calls` are as `inputs_first` lists them. The outputs are tasks. Of the other calls, `is_task`
    gets each that is not always fused, and whether several tasks need it.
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
