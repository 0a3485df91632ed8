"""What lazy arrays of every kind add to `LazyRows`.

The array methods, such as ``sum``, come from the mixins in `arrays/methods/`. They call the
`Backend` methods at the end of `Collection`, each of which wraps the current plan in a new one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import dask.array as da
import numpy as np
from dask.delayed import Delayed
from numpy.typing import NDArray

from distrag.arrays import Chunk, empty_chunk, join, public_form
from distrag.arrays.methods.indexing import Indexing
from distrag.arrays.steps import Fold, Step
from distrag.device import to_host
from distrag.graph.collections.protocol import (
    collection_of,
)
from distrag.graph.collections.rows import ComputedT, LazyRows, plan_if_lazy
from distrag.graph.plans import reductions, repartition, results
from distrag.graph.plans.base import on_host
from distrag.graph.plans.operands import LazyValue
from distrag.graph.plans.selection import VALUES_ONLY
from distrag.graph.shuffle import ragged_transpose
from distrag.graph.shuffle.subdivide import within_partition_size
from distrag.graph.shuffle.take import take


class Collection(LazyRows[ComputedT], Indexing):
    """A lazy array: ragged, dense or sparse."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the values."""
        return self._plan.schema.dtype

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The size of each axis, with None for a ragged or an unknown one."""
        return self._plan.schema.shape(self._plan.sizes.total_rows)

    @property
    def ndim(self) -> int:
        """The number of axes, dense ones included."""
        return len(self.shape)

    def __iter__(self) -> Iterator[Any]:
        return (row for partition in self.iter_partitions() for row in partition)  # type: ignore[attr-defined]

    def to_dask_array(self) -> da.Array:
        """Return the values as a Dask array on the host, with a block for each partition.

        Ragged rows lie end to end. Block sizes that are unknown are NaN.
        """
        sizes, schema = self._plan.sizes, self._schema
        known = None if schema.ragged_axes else sizes.rows
        if sizes.table is not None:
            known = sizes.table[:, -1]
        blocks = self._plan.each("values", _values_on_host, VALUES_ONLY)
        meta = empty_chunk(schema).values
        return results.as_dask_array(blocks, known, schema.dense_shape, meta, self._plan.provenance)

    # The `Backend` methods

    def _run(self, step: Step, *operands: Any) -> Any:
        given = [
            reductions.as_lazy_value(op) if isinstance(op, da.Array) else plan_if_lazy(op)
            for op in operands
        ]
        return collection_of(within_partition_size(step, given))

    def _row(self, position: int) -> Delayed:
        plan = repartition.slice_rows(self._plan, slice(position, position + 1))
        return results.to_delayed(plan.each("row", _only_row, VALUES_ONLY), plan.provenance)[0]

    def _as_one_row(self) -> Any:
        return collection_of(ragged_transpose.as_one_row(self._plan))

    def _gather(self, step: Step, index: Chunk, *beside_index: Chunk) -> Any:
        return collection_of(take(self._plan, step, index, *beside_index))

    def _across_rows(self, step: Step, *, digest: Step) -> Any:
        return collection_of(reductions.AcrossRows(self._plan, step, digest))

    def _fold(self, fold: Fold, *operands: Any) -> LazyValue:
        return reductions.fold(fold, [self._plan, *map(plan_if_lazy, operands)])

    def _finish(self, state: LazyValue, finish: Callable[..., Any], *options: Any) -> da.Array:
        return reductions.finish(state, finish, *options)


def _only_row(chunk: Chunk) -> Any:
    return public_form(join([on_host(chunk)]))[0]


def _values_on_host(chunk: Chunk) -> NDArray[Any]:
    return to_host(chunk.values)
