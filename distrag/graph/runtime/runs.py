"""Let one task take a *run* of consecutive partitions, and compute them in turn.

A scheduler takes longer over a task than a worker does over a small partition, and one scheduler
serves all workers. Nor should the client make calls for every partition. Those of neighbouring
partitions mostly differ only in their `Entry` arguments, so the first serves as a template for the
others. A run's task gets the template's steps, and its share of the entries' columns.
"""

from __future__ import annotations

import bisect
import contextvars
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from distributed.protocol import pickle
from numcodecs import Zstd
from numpy.typing import NDArray

from distrag.graph.runtime import calls, workers
from distrag.graph.runtime.calls import MERGE_FAN_IN, Call, Entry, External, Fusion, Key
from distrag.graph.runtime.fused_task import Steps, run_steps, steps_of

_MIN_RUNS_PER_THREAD = 6  # The last ones then leave few threads idle.
_MIN_RUNS = 64  # Workers that join later find some left.
_MAX_LENGTH = 256  # A task cannot be interrupted, and is repeated whole if its worker dies.

_ZSTD = Zstd(level=1)

follows_a_template = contextvars.ContextVar("follows_a_template", default=False)
"""Whether the call that is being made only repeats a template, which may be from long ago."""


class _Template(NamedTuple):
    """The steps of partition `first`, which serve all partitions up to the next template's."""

    first: int
    call: Call
    steps: Steps
    inputs: list[Any]
    """The steps' inputs: entries, and the calls of other tasks."""


class Scan:
    """The same work on each partition, of which ``call(index)`` makes the call.

    ``is_like_previous[index]`` promises that this call is that of the partition before, with each
    `Entry` moved on by one.
    """

    def __init__(self, call: Callable[[int], Call], is_like_previous: NDArray[np.bool_]) -> None:
        self._call, self._count = call, len(is_like_previous)
        self._templates: list[_Template] = []
        self.inputs: tuple[Call, ...] = ()
        """The calls whose results every run needs, such as a mean to subtract."""
        if self._count >= 2 * _MIN_RUNS:
            self._find_templates([0, *(np.flatnonzero(~is_like_previous[1:]) + 1).tolist()])

    def calls(self) -> list[Call]:
        """Return the call of each partition."""
        made = {template.first: template.call for template in self._templates}
        (context := contextvars.copy_context()).run(follows_a_template.set, bool(made))
        return [made.get(index) or context.run(self._call, index) for index in range(self._count)]

    def run_length(self, limit: float = _MAX_LENGTH) -> int:
        """Return how many partitions a task should take, given the threads that would run it now.

        It is a power of two, so that no run straddles two branches of a `merge_tree`.
        """
        if not self._templates:
            return 1
        runs = max(_MIN_RUNS, _MIN_RUNS_PER_THREAD * workers.thread_count())
        return 1 << max(int(min(self._count // runs, limit, _MAX_LENGTH)).bit_length() - 1, 0)

    def runs(self, length: int, purpose: str, gather: Callable[[Iterator[Any]], Any]) -> list[Call]:
        """Return a task for each `length` partitions, which calls `gather` on their results.

        `purpose` goes into the keys, so different functions need different purposes.
        """
        (name, token), shared = self._templates[0].call.key[:2], [call.key for call in self.inputs]
        return [
            Call(
                (name, f"{token}-{purpose}-{length}", first),
                self._run(range(first, min(first + length, self._count)), shared, gather),
                self.inputs,
                Fusion.NEVER,
            )
            for first in range(0, self._count, length)
        ]

    def merged(self, key: Key, merge: Callable[..., Any]) -> Call:
        """Return the root of a `merge_tree` of the results. Lowering may grow it from runs."""
        tree = DeferredTree(self, key, merge)
        return Call(key, tree, self.inputs, Fusion.NEVER) if self._templates else tree(1)

    def _find_templates(self, firsts: Iterable[int]) -> None:
        """Keep a template for each of these partitions, unless any cannot share a task."""
        templates, shared = [], None
        for first in firsts:
            output = self._call(first)
            fused = calls.inputs_first([output], lambda call: not _is_light(call))
            steps, inputs = steps_of(fused, is_template=True)
            others = {given.key: given for given in inputs if type(given) is not Entry}
            shared = others if shared is None else shared
            is_light = _is_light(output) and all(map(_is_for_all, others.values()))
            if not is_light or others.keys() != shared.keys():
                return
            templates.append(_Template(first, output, steps, inputs))
        self._templates, self.inputs = templates, tuple(others.values())

    def _run(self, partitions: range, shared: list[Key], gather: Callable[..., Any]) -> _Run:
        stretches, inputs = [], []
        while partitions:
            after = bisect.bisect_right(self._templates, partitions.start, key=lambda t: t.first)
            end = self._templates[after].first if after < len(self._templates) else self._count
            template, count = self._templates[after - 1], min(end, partitions.stop) - partitions[0]
            skipped = partitions.start - template.first
            cut = [
                given.cut(skipped, count) if type(given) is Entry else shared.index(given.key)
                for given in template.inputs
            ]
            stretches.append((template.steps, count))
            inputs.append(cut)
            partitions = partitions[count:]
        return _Run(stretches, inputs, gather)


@dataclass(frozen=True)
class DeferredTree:
    """Stands for a scan's `merge_tree` until lowering, when the job and its threads are known."""

    scan: Scan
    key: Key
    merge: Callable[..., Any]

    def __call__(self, length: int) -> Call:
        """Return the tree's root. A run of `length` merges all the branches that lie within it.

        The same results meet in each merge whatever the length, and so are rounded alike.
        """
        if length == 1:
            leaves = [call.as_task() for call in self.scan.calls()]
            return calls.merge_tree(leaves, self.key, self.merge)
        depth, left = 0, length
        while left >= MERGE_FAN_IN:
            depth, left = depth + 1, left // MERGE_FAN_IN
        runs = self.scan.runs(length, "merged", functools.partial(_merged, self.merge, depth))
        key = self.key[0], f"{self.key[1]}-{length}"
        level = [
            Call((*key, at), _merge_lists, (self.merge, *group), Fusion.NEVER)
            for at, group in enumerate(_batches(runs, MERGE_FAN_IN // left))
        ]
        return calls.merge_tree(level, key, self.merge)


def with_trees(outputs: Sequence[Call], *, in_runs: bool) -> list[Call]:
    """Like `inputs_first`, but put a tree of calls in the place of each `DeferredTree`."""
    ordered, trees = calls.inputs_first(outputs), list[Call]()
    for call in ordered:
        if type(tree := call.function) is DeferredTree:
            root = tree(tree.scan.run_length() if in_runs else 1)
            # Of calls with equal keys the first counts, and the job may have changed the inputs.
            trees += *call.inputs, replace(root, key=call.key)
    return calls.inputs_first([*trees, *outputs]) if trees else ordered


@dataclass(slots=True)
class _Run:
    """Computes some partitions in turn, so that one is in memory at a time."""

    stretches: list[tuple[Steps, int]]
    """The steps of a template, and the number of partitions that they serve."""
    inputs: Any
    """For each stretch, the inputs of its steps: entries, or the numbers of the task's own inputs.
    Once pickled, all this is bytes."""
    gather: Callable[[Iterator[Any]], Any]

    def __call__(self, *shared: Any) -> Any:
        return self.gather(self._results(shared))

    def _results(self, shared: Sequence[Any]) -> Iterator[Any]:
        every = self.inputs
        if isinstance(every, bytes):
            every = pickle.loads(_ZSTD.decode(every))
        for (steps, count), inputs in zip(self.stretches, every, strict=True):
            for ahead in range(count):
                given = [i.value(ahead) if type(i) is Entry else shared[i] for i in inputs]
                yield run_steps(steps, given)

    def __reduce__(self) -> tuple[Any, ...]:
        # The scheduler then handles a few bytes for each partition, and no objects.
        inputs = self.inputs
        if not isinstance(inputs, bytes):
            inputs = _ZSTD.encode(pickle.dumps(inputs))
        return _Run, (self.stretches, inputs, self.gather)


def _is_light(call: Call) -> bool:
    """Tell whether a call is a read or a step that any task may run."""
    return call.fusion in (Fusion.ALWAYS, Fusion.UPLOAD) and not call.annotations


def _is_for_all(given: Call | External) -> bool:
    """Tell whether an input is one value that all partitions wait for: a barrier or a constant."""
    if not isinstance(given, Call):
        return False
    is_constant = given.fusion is Fusion.NEVER and given.function is calls.identity
    return given.fusion is Fusion.BARRIER or (is_constant and not given.inputs)


def _merged(merge: Callable[..., Any], depth: int, results: Iterator[Any]) -> list[Any]:
    """Return the nodes of a `merge_tree` that are `depth` levels above some leaves."""
    for _ in range(depth):
        results = itertools.starmap(merge, _batches(results, MERGE_FAN_IN))
    return list(results)


def _merge_lists(merge: Callable[..., Any], *lists: list[Any]) -> Any:
    return merge(*itertools.chain(*lists))


def _batches(items: Iterable[Any], size: int) -> Iterator[tuple[Any, ...]]:
    remaining = iter(items)
    return iter(lambda: tuple(itertools.islice(remaining, size)), ())
