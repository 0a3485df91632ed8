"""Calls, the steps that make a partition, and how they are fused into Dask tasks."""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import dask.threaded
from dask.base import get_scheduler
from dask.core import get_dependencies
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task, TaskRef
from distributed import Client, span

from distrag._version import __version__
from distrag.arrays import Chunk
from distrag.device import current_gpu
from distrag.graph.plans.provenance import Provenance
from distrag.graph.runtime import config, task_annotations, workers
from distrag.graph.runtime.fused_task import Program, Slot
from distrag.graph.runtime.scratch import Scratch
from distrag.graph.runtime.tokens import token_of

Key: TypeAlias = tuple[Any, ...]

MERGE_FAN_IN = 16

_slot = functools.lru_cache(
    Slot
)  # shared, so that the garbage collector has fewer objects to visit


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


def dask_keys(outputs: Sequence[Call]) -> list[Key]:
    """Return the keys that `lower` gives to `outputs`."""
    return [_dask_key(call) for call in outputs]


def lower(
    outputs: Sequence[Call], provenance: Provenance, *, share_origins: bool = False
) -> HighLevelGraph:
    """Make a graph that Dask may merge with others, and may run at any later time.

    ``dask.compute`` merges graphs that were lowered apart, and runs a task that they have in common
    once. `share_origins` makes tasks of the reads, so that several reductions share them.
    """
    # The setting is left open, to be read when the graph is submitted.
    job = _Job(None, callers_gpu(), workers.active_client() is not None, is_whole=False)
    graph, _ = _lower(outputs, job, share_origins)
    provenance.note_on(graph)
    return graph


def run(
    outputs: Sequence[Call],
    scheduler: Any = None,
    *,
    action: str | None = "compute",
    gpu: int | None = None,
    **options: Any,
) -> list[Any]:
    """Compute calls on the active client, or else on Dask's threads.

    `action` names their span. `gpu` is the one that the threads use; by default, the caller's.
    """
    if not outputs:
        return []
    get = get_scheduler(scheduler=scheduler) or dask.threaded.get
    on_cluster = isinstance(getattr(get, "__self__", None), Client)
    job = _Job(config.device(), callers_gpu() if gpu is None else gpu, on_cluster, is_whole=True)
    with own_scratch(outputs) as own, as_action(action) if action else contextlib.nullcontext():
        return list(get(*_lower(own, job, share_origins=False), **options))


def callers_gpu() -> int | None:
    """Return the GPU that this thread has chosen, if it has and a job may use one."""
    return None if config.device() == "cpu" else current_gpu()


def as_action(name: str) -> contextlib.AbstractContextManager[object]:
    """Make a span of the block's tasks."""
    return span(f"distrag.{name}")


def to_delayed(outputs: Sequence[Call], provenance: Provenance) -> list[Delayed]:
    """Wrap calls for `dask.compute`."""
    graph, keys = lower(outputs, provenance), dask_keys(outputs)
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


@contextlib.contextmanager
def own_scratch(outputs: Sequence[Call]) -> Iterator[Sequence[Call]]:
    """Give a job's calls scratch folders that go when the job ends, however it ends."""
    writers = [
        call
        for call in inputs_first(outputs)
        for first in call.arguments[:1]
        if isinstance(first, Scratch) and first.is_lasting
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
        yield replaced(outputs, changes)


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


class _Job(NamedTuple):
    """What is known of how a graph will be run."""

    device: str | None
    gpu: int | None
    on_cluster: bool
    is_whole: bool
    """Whether the graph is the whole job, and so will be merged with no other."""


class _UnfusableTask(Task):
    """A task that Dask's optimisers must leave under its key, where other graphs share it."""

    @property
    def block_fusion(self) -> bool:
        return True


def _lower(
    outputs: Sequence[Call], job: _Job, share_origins: bool
) -> tuple[HighLevelGraph, list[Key]]:
    workers.survey()
    calls, graph = inputs_first(outputs), dict[Any, Any]()
    for call in calls:
        for argument in call.arguments:
            if type(argument) is External:
                _copy_subgraph(argument, graph)
    # A shared partition would be held from one pass to the next.
    share_origins = share_origins and not any(call.fusion is Fusion.BARRIER for call in calls)

    def is_task(call: Call, is_shared: bool) -> bool:
        match call.fusion:
            case Fusion.UNLESS_SHARED:
                return is_shared or share_origins
            case Fusion.ONCE:
                return is_shared or not job.is_whole or _dask_key(call) in graph
            case Fusion.PRECONDITION:  # as a task, it would draw its dependents to one worker
                return not job.on_cluster
            case Fusion.ORIGIN:
                return share_origins and not is_shared
        return True

    keys, annotations = dict[Key, Key](), dict[Key, Mapping[str, Any]]()
    promised = set() if job.is_whole else {call.key for call in outputs}
    for fused in in_tasks(calls, outputs, is_task):
        call, (program, dependencies) = fused[-1], _program(fused, keys, job)
        key = _dask_key(call)
        if call.key not in promised and call.fusion is not Fusion.ONCE:
            # Another graph may fuse the same call differently, and Dask allows one recipe to a key.
            key = (*key, zlib.crc32(repr((job.device, dependencies)).encode()))
        kind = _UnfusableTask if call.fusion is Fusion.ONCE else Task
        keys[call.key], graph[key] = key, kind(key, program, *map(TaskRef, dependencies))
        if of_steps := [step.annotations for step in fused if step.annotations]:
            annotations[key] = task_annotations.fused(key, of_steps)
    results = [keys[call.key] for call in outputs]
    layer = MaterializedLayer(graph, task_annotations.for_layer(annotations))
    return HighLevelGraph({results[0][0]: layer}, {results[0][0]: set()}), results


def _dask_key(call: Call) -> Key:
    name, token, *position = call.key
    return (_group_name(name, token), *position)


@functools.lru_cache(maxsize=256)
def _group_name(name: str, token: str) -> str:
    return f"{name}-{token_of(token)}"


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


def _program(
    fused: Sequence[Call], tasks: Mapping[Key, Key], job: _Job
) -> tuple[Program, list[Key]]:
    """Return what runs some calls as one task, and the keys of the tasks that it needs."""
    slots: dict[Key, Slot] = {}
    dependencies, steps = list[Key](), list[tuple[Any, ...]]()
    for call in fused:
        step: list[Any] = [call.function]
        for argument in call.arguments:
            if type(argument) is not Call and type(argument) is not External:
                step.append(argument)
                continue
            if argument.key not in slots:
                slots[argument.key] = _slot(~len(dependencies))
                is_external = type(argument) is External
                dependencies.append(argument.key if is_external else tasks[argument.key])
            step.append(slots[argument.key])
        slots[call.key] = _slot(len(steps))
        steps.append(tuple(step))
    name = fused[-1].key[0]
    return Program(name, tuple(steps), job.device, job.gpu, __version__), dependencies
