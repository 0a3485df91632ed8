"""Lower calls to a Dask graph, and run it."""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import dask.threaded
from dask.base import get_scheduler
from dask.core import get_dependencies
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task, TaskRef
from distributed import Client, span

from distrag._version import __version__
from distrag.device import current_gpu
from distrag.graph.plans.provenance import Provenance
from distrag.graph.runtime import config, task_annotations, workers
from distrag.graph.runtime.calls import (
    Call,
    External,
    Fusion,
    Key,
    in_tasks,
    inputs_first,
    replaced,
)
from distrag.graph.runtime.fused_task import FusedTask, Slot
from distrag.graph.runtime.scratch import Scratch
from distrag.graph.runtime.tokens import token_of

_slot = functools.lru_cache(
    Slot
)  # shared, so that the garbage collector has fewer objects to visit


def dask_keys(outputs: Sequence[Call]) -> list[Key]:
    """Return the keys that `lower` gives to `outputs`."""
    return [_dask_key(call) for call in outputs]


def lower(
    outputs: Sequence[Call], provenance: Provenance, *, share_reads: bool = False
) -> HighLevelGraph:
    """Make a graph that Dask may merge with others, and may run at any later time.

    ``dask.compute`` merges graphs that were lowered apart, and runs a task that they have in common
    once. `share_reads` makes tasks of the reads, so that several reductions share them.
    """
    # The setting is left open, to be read when the graph is submitted.
    job = _Job(None, callers_gpu(), workers.active_client() is not None, is_whole=False)
    graph, _ = _lower(outputs, job, share_reads)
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
        return list(get(*_lower(own, job, share_reads=False), **options))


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
    outputs: Sequence[Call], job: _Job, share_reads: bool
) -> tuple[HighLevelGraph, list[Key]]:
    workers.survey()
    calls, graph = inputs_first(outputs), dict[Any, Any]()
    for call in calls:
        for argument in call.arguments:
            if type(argument) is External:
                _copy_subgraph(argument, graph)
    # A shared partition would be held from one pass to the next.
    share_reads = share_reads and not any(call.fusion is Fusion.BARRIER for call in calls)

    def is_task(call: Call, is_shared: bool) -> bool:
        match call.fusion:
            case Fusion.UNLESS_SHARED:
                return is_shared or share_reads
            case Fusion.ONCE:
                return is_shared or not job.is_whole or _dask_key(call) in graph
            case Fusion.PRECONDITION:  # as a task, it would draw its dependents to one worker
                return not job.on_cluster
            case Fusion.ORIGIN:
                return share_reads and not is_shared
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
) -> tuple[FusedTask, list[Key]]:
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
    return FusedTask(name, tuple(steps), job.device, job.gpu, __version__), dependencies
