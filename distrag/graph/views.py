"""Looking into a plan: its attributes, and its partitions in turn or as a Dask array."""

from __future__ import annotations

import collections
import contextvars
import functools
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np
from dask.base import get_scheduler
from numpy.typing import NDArray

from distrag.arrays.attrs import Attrs
from distrag.graph import calls, settings
from distrag.graph.calls import Call
from distrag.graph.operands import only_attr
from distrag.graph.plan import Origin, Plan
from distrag.graph.progress import in_turns
from distrag.graph.selection import Selection
from distrag.store import Depth


def row_attrs_of(plan: Plan) -> Attrs:
    """Return a plan's attributes, each of which is computed when it is first looked up."""
    names = dict(plan.schema.row_attrs)
    return Attrs({name: functools.partial(_computed_attr, plan, name) for name in names})


def _computed_attr(plan: Plan, name: str) -> NDArray[Any]:
    selection = Selection(depth=Depth.ATTRS, row_attrs=(name,))
    parts = calls.run(plan.each("attribute", only_attr, selection), action="row_attrs")
    return np.concatenate(parts)


def results_in_order(
    outputs: Sequence[Call], prefetch: int, *, scheduler: Any = None, device: str | None = None
) -> Iterator[Any]:
    """Yield each call's result, while no more than `prefetch` later ones are held or under way."""
    scheduler, device = scheduler or get_scheduler(), device or settings.device()
    if not outputs:
        return

    with calls.as_action("iter_partitions"):
        context = contextvars.copy_context()  # one span for all, and none for the caller's loop

    def compute(output: Call) -> Any:
        with settings.task_device(device):
            # Dask's global callbacks are not safe for threads.
            return calls.run([output], scheduler, action=None, callbacks=())[0]

    with (
        calls.own_scratch(outputs) as job,
        ThreadPoolExecutor(prefetch + 1, thread_name_prefix="distrag") as pool,
    ):
        with settings.task_device(device):
            waiting = iter(calls.past_barriers(job, scheduler))
        ahead, advance = collections.deque[Future[Any]](), in_turns(outputs)
        while True:
            for output in itertools.islice(waiting, prefetch + 1 - len(ahead)):
                ahead.append(pool.submit(context.copy().run, compute, output))
            if not ahead:
                return
            yield ahead.popleft().result()
            advance()


def as_dask_array(
    blocks: Sequence[Call],
    lengths: NDArray[np.int64] | None,
    row_shape: Sequence[int],
    meta: Any,
    origins: frozenset[Origin],
) -> da.Array:
    """Wrap calls that each give a block of rows. Lengths that are unknown become NaN."""
    blocks = [replace(call, key=(*call.key, *[0] * len(row_shape))) for call in blocks]
    rows = (np.nan,) * len(blocks) if lengths is None else tuple(lengths.tolist())
    name, chunks = calls.dask_keys(blocks[:1])[0][0], (rows, *((size,) for size in row_shape))
    array = da.Array(calls.lower(blocks), name, chunks, meta=meta)
    note_origins(array, origins)
    return array


def note_origins(array: da.Array, origins: frozenset[Origin]) -> None:
    """Leave them on an array's layer, which all arrays that are made from it share."""
    array.dask.layers[array.name].distrag_origins = origins


def origins_of(array: da.Array) -> frozenset[Origin]:
    """Return all that have been noted on an array's layers."""
    layers = array.dask.layers.values()
    return frozenset(own for layer in layers for own in getattr(layer, "distrag_origins", ()))
