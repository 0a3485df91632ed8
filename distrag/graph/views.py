"""Looking into a plan: its attributes, and its partitions one after another."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from dask.base import get_scheduler
from numpy.typing import NDArray

from distrag.graph import calls, settings
from distrag.graph.calls import Call
from distrag.graph.operands import only_attr
from distrag.graph.plan import Plan
from distrag.graph.selection import Selection
from distrag.kernels.host import read_only
from distrag.store import Depth


class RowAttrs(Mapping[str, NDArray[Any]]):
    """A plan's attributes, each computed when it is first looked up."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._types = plan, dict(plan.schema.row_attrs)
        self._loaded: dict[str, NDArray[Any]] = {}

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self._types:
            raise KeyError(f"Expected one of the row_attrs {list(self._types)}, got {name!r}.")
        if name not in self._loaded:
            selection = Selection(depth=Depth.ATTRS, row_attrs=(name,))
            parts = calls.run(self._plan.each("attribute", only_attr, selection))
            self._loaded[name] = read_only(np.concatenate(parts))
        return self._loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in self._types

    def __iter__(self) -> Iterator[str]:
        return iter(self._types)

    def __len__(self) -> int:
        return len(self._types)

    def __repr__(self) -> str:
        return f"<lazy row_attrs {self._types}>"


def results_in_order(outputs: Sequence[Call], prefetch: int) -> Iterator[Any]:
    """Yield each call's result, while no more than `prefetch` later ones are held or under way."""
    scheduler, device = get_scheduler(), settings.device()

    def compute(output: Call) -> Any:
        with settings.task_device(device):
            return calls.run([output], scheduler)[0]

    waiting, ahead = iter(calls.past_barriers(outputs)), collections.deque[Future[Any]]()
    with ThreadPoolExecutor(prefetch + 1, thread_name_prefix="distrag") as pool:
        while True:
            for output in itertools.islice(waiting, prefetch + 1 - len(ahead)):
                ahead.append(pool.submit(compute, output))
            if not ahead:
                return
            yield ahead.popleft().result()
