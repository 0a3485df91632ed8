"""Calls, the steps that make a partition, and how they are fused into Dask tasks."""

from __future__ import annotations

import contextlib
import enum
import functools
import gc
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import dask.threaded
from dask.base import get_scheduler
from dask.core import get_dependencies
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from distributed import span

from distrag._version import __version__
from distrag.arrays import Chunk
from distrag.graph import settings, workers
from distrag.graph.program import Program, Slot
from distrag.graph.scratch import Scratch
from distrag.graph.tokens import token_of

Key: TypeAlias = tuple[Any, ...]

MERGE_FAN_IN = 16


class Fusion(enum.Enum):
    """Whether a call runs inside the tasks that need its result."""

    ALWAYS = enum.auto()
    """It is cheaper to repeat than to send, as is a read from a store."""
    UNLESS_SHARED = enum.auto()
    """It is costly, as are parsing and users' functions, so it runs once."""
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
    inputs: list[Call] = field(init=False)
    """The calls among the arguments."""

    def __post_init__(self) -> None:
        self.inputs = [argument for argument in self.arguments if isinstance(argument, Call)]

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


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Pause the cycle collector, which would else take half the time and find nothing to free."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def dask_keys(outputs: Sequence[Call]) -> list[Key]:
    """Return the keys that `lower` gives to `outputs`."""
    device = settings.device()
    return [_dask_key(call, device) for call in outputs]


def lower(outputs: Sequence[Call], *, share_origins: bool = False) -> HighLevelGraph:
    """Make a task of each output and of each call that is not fused.

    ``dask.compute`` merges graphs that were lowered apart, and runs a task that they have in common
    once. `share_origins` makes tasks of the reads, so that several reductions share them.
    """
    return _lower(outputs, share_origins, plain_keys=True)[0]


def run(
    outputs: Sequence[Call],
    scheduler: Any = None,
    *,
    action: str | None = "compute",
    **options: Any,
) -> list[Any]:
    """Compute calls on the active client, or else on Dask's threads."""
    if not outputs:
        return []
    get = get_scheduler(scheduler=scheduler) or dask.threaded.get
    with own_scratch(outputs) as job, as_action(action) if action else contextlib.nullcontext():
        return list(get(*_lower(job, share_origins=False, plain_keys=False), **options))


def as_action(name: str) -> contextlib.AbstractContextManager[object]:
    """Make a span of the block's tasks."""
    return span(f"distrag.{name}")


def to_delayed(outputs: Sequence[Call]) -> list[Delayed]:
    """Wrap calls for `dask.compute`."""
    graph, keys = lower(outputs), dask_keys(outputs)
    return [Delayed(key, graph, layer=keys[0][0]) for key in keys]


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


def past_barriers(outputs: Sequence[Call], scheduler: Any) -> list[Call]:
    """Compute the barriers now, so that the outputs can be run one at a time."""
    calls = inputs_first(outputs, lambda call: call.fusion is Fusion.BARRIER)
    barriers = {i.key: i for call in calls for i in call.inputs if i.fusion is Fusion.BARRIER}
    if not barriers:
        return list(outputs)
    results = zip(barriers, run(list(barriers.values()), scheduler), strict=True)
    return _replaced(outputs, {key: Call(key, identity, (result,)) for key, result in results})


@contextlib.contextmanager
def own_scratch(outputs: Sequence[Call]) -> Iterator[Sequence[Call]]:
    """Give a job's calls scratch folders that go when the job ends, however it ends."""
    writers = [
        call
        for call in inputs_first(outputs)
        for first in call.arguments[:1]
        if isinstance(first, Scratch) and not first.has_sign
    ]
    if not writers:
        yield outputs
        return
    with contextlib.ExitStack() as stack:
        lasting = {call.arguments[0] for call in writers}
        folders, changes = {old: stack.enter_context(Scratch.in_use()) for old in lasting}, {}
        for call in writers:
            new, (_, *others) = folders[call.arguments[0]], call.arguments
            # Under a new key, since Dask may still hold a result that is in an earlier job's files.
            changes[call.key] = replace(call, key=(*call.key, new.name), arguments=(new, *others))
        yield _replaced(outputs, changes)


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


def _replaced(outputs: Sequence[Call], changes: Mapping[Key, Call]) -> list[Call]:
    """Return the outputs with other calls in the place of those that have certain keys."""
    made: dict[Key, Call] = {}
    for old in inputs_first(outputs):
        call = changes.get(old.key, old)
        arguments = tuple(made[a.key] if isinstance(a, Call) else a for a in call.arguments)
        made[old.key] = replace(call, arguments=arguments)
    return [made[call.key] for call in outputs]


@building()
def _lower(
    outputs: Sequence[Call], share_origins: bool, plain_keys: bool
) -> tuple[HighLevelGraph, list[Key]]:
    workers.survey()
    device, calls = settings.device(), inputs_first(outputs)
    # A shared partition would be held from one pass to the next.
    share_origins &= not any(call.fusion is Fusion.BARRIER for call in calls)
    own_tasks = _task_keys(calls, outputs, share_origins)
    plain = {call.key for call in outputs if plain_keys}
    graph: dict[Any, Any] = {}
    keys: dict[Key, Key] = {}
    for call in calls:
        if call.key in own_tasks:
            program, dependencies = _fuse(call, keys, device)
            # Another graph may fuse the same call differently, and Dask allows one recipe to a key.
            recipe = () if call.key in plain else (zlib.crc32(repr(dependencies).encode()),)
            key = keys[call.key] = (*_dask_key(call, device), *recipe)
            graph[key] = Task(key, program, *map(TaskRef, dependencies))
        for argument in call.arguments:
            if isinstance(argument, External):
                _copy_subgraph(argument, graph)
    results = [keys[call.key] for call in outputs]
    return HighLevelGraph.from_collections(results[0][0], graph), results


def _dask_key(call: Call, device: str) -> Key:
    name, token, *position = call.key
    return (_group_name(name, token, device), *position)


@functools.lru_cache(maxsize=256)
def _group_name(name: str, token: str, device: str) -> str:
    return f"{name}-{token_of(token, device)}"


def inputs_first(
    outputs: Sequence[Call], leave_out: Callable[[Call], bool] = lambda call: False
) -> list[Call]:
    """List each call once, after its inputs."""
    ordered, seen = list[Call](), set[Key]()
    stack = [(call, False) for call in reversed(outputs)]
    while stack:
        call, is_expanded = stack.pop()
        if is_expanded:
            ordered.append(call)
        elif call.key not in seen:
            seen.add(call.key)
            stack.append((call, True))
            for source in reversed(call.inputs):
                if not leave_out(source):
                    stack.append((source, False))
    return ordered


def _task_keys(calls: Sequence[Call], outputs: Sequence[Call], share_origins: bool) -> set[Key]:
    tasks = {call.key for call in outputs}
    needed_by: dict[Key, Key | None] = {}  # the one task that needs a call, or None for several
    for call in reversed(calls):
        owner = needed_by.get(call.key, call.key)
        is_shared = owner is None
        if call.fusion is not Fusion.ALWAYS and (
            call.fusion in (Fusion.NEVER, Fusion.BARRIER)
            or (call.fusion is Fusion.UNLESS_SHARED and (is_shared or share_origins))
            or (call.fusion is Fusion.ORIGIN and share_origins and not is_shared)
        ):
            tasks.add(call.key)
        if call.key in tasks:
            owner = call.key
        for source in call.inputs:
            if needed_by.setdefault(source.key, owner) != owner:
                needed_by[source.key] = None
    return tasks


def _copy_subgraph(external: External, graph: dict[Any, Any]) -> None:
    # Dask would report a missing dependency.
    client = getattr(external.graph[external.key], "client", None)
    if getattr(client, "status", None) in ("closing", "closed"):
        raise RuntimeError(
            "This collection was persisted on a cluster whose client has closed. Compute or store "
            "it inside the cluster's `with` block."
        )
    pending: list[Any] = [external.key]
    while pending:
        key = pending.pop()
        if key not in graph:
            graph[key] = external.graph[key]
            pending.extend(get_dependencies(external.graph, key))


def _fuse(output: Call, tasks: Mapping[Key, Key], device: str) -> tuple[Program, list[Key]]:
    fused = inputs_first([output], lambda call: call.key in tasks)
    slots: dict[Key, Slot] = {}
    dependencies: list[Key] = []

    def slot_of(source: Call | External) -> Slot:
        if source.key not in slots:
            slots[source.key] = Slot(~len(dependencies))
            dependencies.append(source.key if isinstance(source, External) else tasks[source.key])
        return slots[source.key]

    steps = []
    for step, call in enumerate(fused):
        arguments = [slot_of(a) if isinstance(a, (Call, External)) else a for a in call.arguments]
        steps.append((call.function, tuple(arguments)))
        slots[call.key] = Slot(step)
    return Program(output.key[0], tuple(steps), device, __version__), dependencies
