"""Learn how long the rows are, which tells where partitions should be cut.

Only a store's row splits have to be read for that. The workers read them in one job, and return no
more than the caller needs.
"""

from __future__ import annotations

import functools
import itertools
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Schema
from distrag.graph.plans.base import Plan
from distrag.graph.plans.read_store import is_read
from distrag.graph.runtime import lowering
from distrag.graph.runtime.calls import Call, Entry, identity, inputs_first
from distrag.graph.runtime.fused_task import run_here
from distrag.graph.runtime.runs import Scan

_SAMPLES_PER_PARTITION = 1024
_MAX_READS_ON_THE_CLIENT = 16  # So few take less time than a job does.


def map_row_items(
    function: Callable[..., Any],
    plans: Sequence[Plan],
    *columns: Any,
    where: NDArray[np.bool_] | None = None,
) -> dict[int, Any]:
    """Call a function for each partition of some aligned plans, or `where` a mask is true.

    It gets the partition's item of each column, and then its `row_items` in each plan. The results
    are returned by partition.
    """
    indices = np.arange(plans[0].npartitions) if where is None else np.flatnonzero(where)
    token = uuid.uuid4().hex

    @functools.cache
    def call(position: int) -> Call:
        index = int(indices[position])
        entries = (Entry(identity, (column,), index) for column in columns)
        lengths = (plan.row_items(index) for plan in plans)
        return Call(("row-lengths", token, index), function, (*entries, *lengths))

    if _read_little(map(call, range(len(indices)))):
        results = [run_here(call(position)) for position in range(len(indices))]
    else:
        alike = [np.diff(indices, prepend=-1) == 1, *(p.is_like_previous[indices] for p in plans)]
        results = lowering.run_each(Scan(call, np.all(alike, axis=0)), action="row_lengths")
    return dict(zip(indices.tolist(), results, strict=True))


def running_cost(
    plans: Sequence[Plan], cost_of_rows: Callable[..., NDArray[Any]]
) -> tuple[NDArray[np.int64], NDArray[Any]]:
    """Sample the cumulative cost of the rows of aligned plans, for `choose_divisions`.

    Returns row numbers, and the total cost of the rows before each. `cost_of_rows` gives the cost
    of each row in one partition, from its `row_items` in each plan.
    """
    rows, costs = [np.zeros(1, np.int64)], [np.zeros(1)]
    samples = map_row_items(functools.partial(_sampled, cost_of_rows), plans)
    for index, (ends, running) in samples.items():
        if len(ends):
            rows.append(plans[0].divisions[index] + ends)
            costs.append(costs[-1][-1] + running)
    return np.concatenate(rows), np.concatenate(costs)


def running_bytes(plan: Plan) -> tuple[NDArray[np.int64], NDArray[Any]]:
    """Return the `running_cost` in bytes, of the values, row splits and text attributes."""
    schemas = [column.schema.for_tasks for column in plan.columns]
    cost = functools.partial(_row_bytes, schemas, sum(plan.text_bytes.values()))
    return running_cost(plan.columns, cost)


def _read_little(outputs: Iterable[Call]) -> bool:
    """Tell whether some calls read so few parts of stores that the client should run them."""
    reads = (call for output in outputs for call in inputs_first([output]) if is_read(call))
    return not any(itertools.islice(reads, _MAX_READS_ON_THE_CLIENT, None))


def _row_bytes(schemas: Sequence[Schema], text: float, *items: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(sum(s.nbytes(1, n) for s, n in zip(schemas, items, strict=True)) + text)


def _sampled(
    cost_of_rows: Callable[..., NDArray[Any]], *items: NDArray[Any]
) -> tuple[NDArray[np.int64], NDArray[Any]]:
    """Return where some rows end that are spread evenly by cost, and the cost up to there."""
    running = np.cumsum(cost_of_rows(*items), dtype=np.float64)
    kept = np.arange(len(running))
    if len(running) > _SAMPLES_PER_PARTITION:
        marks = np.linspace(0, running[-1], _SAMPLES_PER_PARTITION)
        kept = np.union1d(np.searchsorted(running, marks), kept[-1:])
    return kept + 1, running[kept]
