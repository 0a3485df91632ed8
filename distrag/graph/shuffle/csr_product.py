"""Multiply two lazy sparse matrices: each partition of the left side by all of the right side."""

from __future__ import annotations

import math
from typing import Any

import dask
from dask.system import CPU_COUNT

from distrag.arrays import empty_chunk, join
from distrag.arrays.core.attrs.col_attrs import ColAttrs
from distrag.arrays.core.csr_chunk import SparseChunk
from distrag.arrays.steps import Effect, Step
from distrag.arrays.steps.sparse import sparse_product
from distrag.device.concurrency import MAX_TASKS_ON_A_GPU
from distrag.graph.plans import reductions
from distrag.graph.plans.assign_attrs import AssignAttrs
from distrag.graph.plans.base import Plan, on_host
from distrag.graph.plans.operands import LazyValue
from distrag.graph.plans.provenance import Provenance
from distrag.graph.plans.results import row_attrs_of
from distrag.graph.plans.selection import VALUES_ONLY
from distrag.graph.runtime import lowering, workers
from distrag.graph.runtime.calls import Call
from distrag.graph.shuffle.subdivide import within_partition_size
from distrag.graph.udf.determinism import trial_run
from distrag.kernels.csr.sparse_product import Factor


class CSRProduct(AssignAttrs):
    """``left @ right``, or with `transpose`, ``left @ right.T``."""

    def __init__(self, left: Plan, right: Plan, *, transpose: bool) -> None:
        inner, columns = left.schema.columns or 0, right.schema.columns or 0
        labels = right.schema.col_attrs
        if transpose:
            right = right.resolved
            columns, labels = int(right.divisions[-1]), ColAttrs(dict(row_attrs_of(right)))
        self._left, self._right = left, _as_factor(right, transpose, (inner, columns))
        # Each entry is taken to meet a row of the mean length, until the result is dense.
        cells = float(left.row_estimate.sum()) * columns
        ours, theirs = (float(plan.sizes.items.sum()) for plan in (left, right))
        step = Step(Effect.ROWWISE, _matmul, growth=min(theirs / (inner or 1), cells / (ours or 1)))
        super().__init__(within_partition_size(step, [left, self._right]), {}, labels)
        is_reliable = left.has_reliable_sizes and right.has_reliable_sizes
        self._most_entries = min(cells, ours * theirs) if is_reliable else cells

    def require_room(self, memory: int) -> None:
        """Raise a MemoryError if all rows would not fit in `memory`. This may compute a sample."""
        left, entry_bytes = self._left, self.schema.item_bytes
        if sparse_product.fits(self._most_entries * entry_bytes, memory):
            return
        samples = math.ceil(sparse_product.SAMPLED_ROWS / left.npartitions)
        state = reductions.fold(sparse_product.ProductEntries(samples), [left, self._right])
        with trial_run(self.provenance.functions):
            ((entries,),) = lowering.run([state.call], action="estimate")
        shape = int(left.row_estimate.sum()), self.schema.columns or 0
        sparse_product.require_product_room(shape, entries.item() * entry_bytes, memory)


def _as_factor(plan: Plan, transpose: bool, shape: tuple[int, int]) -> LazyValue:
    """Plan one task that joins all partitions into the right side of a product, of `shape`."""
    provenance = Provenance.of(("factor", transpose), [plan.provenance])
    parts = [call.as_task() for call in plan.each("host", on_host, VALUES_ONLY)]
    call = Call((f"{plan.name}-factor", provenance.token), _joined, (transpose, *parts))
    sample = _joined(transpose, empty_chunk(plan.schema))._replace(shape=shape)
    return LazyValue(call, sample, provenance)


def _joined(transpose: bool, *parts: Any) -> Factor:
    return Factor.of(join(parts)._matrix, transpose=transpose)


def _matmul(chunk: SparseChunk, right: Factor) -> Any:
    """Multiply one partition, within its share of the memory of the process."""
    if worker := workers.this_worker():
        tasks = worker.state.nthreads
    else:
        threads = dask.config.get("num_workers", 0) or CPU_COUNT
        tasks = threads if chunk.device == "cpu" else min(threads, MAX_TASKS_ON_A_GPU)
    return sparse_product.matmul(chunk, right, tasks=tasks)
