"""Lower calls to a Dask graph, and run it.

There are two ways in. `run` computes calls now, so it sees the whole job and fuses all that it can.
`lower` gives a graph to Dask, which may merge it with other graphs and run it at any later time.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import dask.threaded
from dask.base import get_scheduler
from dask.core import get_dependencies
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task, TaskRef
from distributed import Client, span

from distrag._version import __version__
from distrag.device import current_gpu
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
from distrag.graph.runtime.fused_task import FusedTask, steps_of
from distrag.graph.runtime.runs import Scan, with_trees
from distrag.graph.runtime.scratch import Scratch
from distrag.graph.runtime.tokens import token_of


def run(
    outputs: Sequence[Call],
    scheduler: Any = None,
    *,
    action: str | None = "compute",
    gpu: int | None = None,
    **options: Any,
) -> list[Any]:
    """Compute calls on the active client, or else on Dask's threads, and return their results.

    `action` names the job on the dashboard. `gpu` is the GPU that the threads use; by default, the
    caller's. `options` go to the scheduler.
    """
    if not outputs:
        return []
    get = get_scheduler(scheduler=scheduler) or dask.threaded.get
    on_cluster = isinstance(getattr(get, "__self__", None), Client)
    job = _Job(config.device(), callers_gpu() if gpu is None else gpu, on_cluster, is_whole=True)
    with job_scratch(outputs) as outputs, as_action(action) if action else contextlib.nullcontext():
        if on_cluster:
            workers.survey()
        layer, keys = _lower(outputs, job)
        return list(get(_graph_of(layer, keys[0][0]), keys, **options))


def run_each(scan: Scan, max_length: float = math.inf, **options: Any) -> list[Any]:
    """Like `run`, for a scan's calls. No task takes more than `max_length` partitions."""
    if (length := scan.run_length(max_length)) == 1:
        return run(scan.calls(), **options)
    return list(itertools.chain(*run(scan.runs(length, "listed", list), **options)))


def lower(
    keys: Sequence[Key], outputs: Callable[[], Sequence[Call]], *, share_reads: bool = False
) -> HighLevelGraph:
    """Return a graph that computes ``outputs()`` under `keys`, which are their `dask_keys`.

    The calls are made and lowered only when the tasks are first needed, because Dask also asks for
    graphs that it never runs, as it does to see whether an object is a collection.

    ``dask.compute`` merges graphs, and runs once any task that they have in common. `share_reads`
    makes a task of each read, so that several reductions of one collection take one pass over it.
    """
    workers.survey()
    # The device is left open, and is read when the graph is submitted.
    on_cluster = workers.active_client() is not None
    job = _Job(None, callers_gpu(), on_cluster, is_whole=False, share_reads=share_reads)
    context = contextvars.copy_context()  # It holds the caller's Dask annotations.

    def build() -> MaterializedLayer:
        try:
            return context.copy().run(lambda: _lower(outputs(), job)[0])
        except Exception as error:
            # Dask may be pickling the graph now, and would bury this error under one of its own.
            return MaterializedLayer({key: Task(key, _raise, error) for key in keys})

    return _graph_of(_DeferredLayer(build), keys[0][0])


def dask_keys(call_keys: Iterable[Key]) -> list[Key]:
    """Return the keys that `lower` gives to outputs. Dask groups tasks by a key's first item."""
    return [
        (_group_name(name, token), *map(_key_item, position))
        for name, token, *position in call_keys
    ]


def callers_gpu() -> int | None:
    """Return the GPU that this thread has selected, or None if it has none or jobs use the CPU."""
    return None if config.device() == "cpu" else current_gpu()


def as_action(name: str) -> contextlib.AbstractContextManager[object]:
    """Group the tasks that the block submits in a Dask span, which the dashboard shows."""
    return span(f"distrag.{name}")


@contextlib.contextmanager
def job_scratch(outputs: Sequence[Call]) -> Iterator[Sequence[Call]]:
    """Yield the outputs with fresh scratch folders, which are removed however the block ends."""
    writers = [
        call
        for call in inputs_first(outputs)
        if call.arguments and isinstance(first := call.arguments[0], Scratch) and first.is_lasting
    ]
    if not writers:
        yield outputs
        return
    with contextlib.ExitStack() as stack:
        lasting = {call.arguments[0] for call in writers}
        folders, changes = {old: stack.enter_context(Scratch.temporary()) for old in lasting}, {}
        for call in writers:
            new, others = folders[call.arguments[0]], call.arguments[1:]
            # The key changes too, since Dask may still hold a result that points to removed files.
            changes[call.key] = replace(call, key=(*call.key, new.name), arguments=(new, *others))
        yield replaced(outputs, changes)


class _Job(NamedTuple):
    """What is known, while lowering, of how a graph will be run."""

    device: str | None
    gpu: int | None
    on_cluster: bool
    is_whole: bool
    """Whether the graph is the whole job, and so will be merged with no other."""
    share_reads: bool = False


class _DeferredLayer(MaterializedLayer):
    """A layer that is built when Dask first looks into it."""

    def __init__(self, build: Callable[[], MaterializedLayer]) -> None:
        self._build, self.collection_annotations = build, None

    def __getattr__(self, name: str) -> Any:
        if name not in ("mapping", "annotations"):
            raise AttributeError(name)
        return self.__getstate__()[name]

    def __getstate__(self) -> dict[str, Any]:
        if build := vars(self).get("_build"):
            layer = build()
            vars(self).update(mapping=layer.mapping, annotations=layer.annotations, _build=None)
        return vars(self)


class _UnfusableTask(Task):
    """A task that Dask's optimisers must not inline, since other graphs share it by its key."""

    @property
    def block_fusion(self) -> bool:
        return True


def _raise(error: Exception) -> NoReturn:
    raise error


def _graph_of(layer: MaterializedLayer, name: str) -> HighLevelGraph:
    return HighLevelGraph({name: layer}, {name: set()})


def _lower(outputs: Sequence[Call], job: _Job) -> tuple[MaterializedLayer, list[Key]]:
    """Fuse calls into tasks. Return them as a layer, and the Dask key of each output."""
    # Graphs that Dask merges share the reads of single partitions, and could not share a run's.
    calls, graph = with_trees(outputs, in_runs=job.is_whole), dict[Any, Any]()
    for call in calls:
        for argument in call.arguments:
            if type(argument) is External:
                _copy_subgraph(argument, graph)
    # Across a barrier, a shared read would keep every partition in memory between the passes.
    share_reads = job.share_reads and not any(call.fusion is Fusion.BARRIER for call in calls)

    def is_task(call: Call, is_shared: bool) -> bool:
        match call.fusion:
            case Fusion.UNLESS_SHARED:
                return is_shared or share_reads
            case Fusion.ONCE:
                return is_shared or not job.is_whole or dask_keys([call.key])[0] in graph
            case Fusion.PRECONDITION:  # On a cluster, its dependents would all go to its worker.
                return not job.on_cluster
            case Fusion.UPLOAD:
                return share_reads and not is_shared
        return True

    keys, annotations = dict[Key, Key](), dict[Key, Mapping[str, Any]]()
    fixed_keys = set() if job.is_whole else {call.key for call in outputs}
    for fused in in_tasks(calls, outputs, is_task):
        call, (steps, inputs) = fused[-1], steps_of(fused)
        function = FusedTask(call.key[0], steps, job.device, job.gpu, __version__)
        dependencies = [i.key if type(i) is External else keys[i.key] for i in inputs]
        (key,) = dask_keys([call.key])
        if call.key not in fixed_keys and call.fusion is not Fusion.ONCE:
            # Another graph may fuse the same call differently, and Dask allows one task to a key.
            key = (*key, zlib.crc32(repr((job.device, dependencies)).encode()))
        kind = _UnfusableTask if call.fusion is Fusion.ONCE else Task
        keys[call.key], graph[key] = key, kind(key, function, *map(TaskRef, dependencies))
        if of_calls := [member.annotations for member in fused if member.annotations]:
            annotations[key] = task_annotations.fused(key, of_calls)
    layer = MaterializedLayer(graph, task_annotations.for_layer(annotations))
    return layer, [keys[call.key] for call in outputs]


@functools.lru_cache(maxsize=256)
def _group_name(name: str, token: str) -> str:
    return f"{name}-{token_of(token)}"


def _key_item(item: object) -> object:
    """Spell out an item such as None or True, which a cluster would refuse in a key."""
    return item if type(item) is int else str(item)


def _copy_subgraph(external: External, graph: dict[Any, Any]) -> None:
    """Add an external key, and all that it depends on, to `graph`."""
    # Dask itself would only report a missing dependency.
    if workers.is_closed(getattr(external.graph[external.key], "client", None)):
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
