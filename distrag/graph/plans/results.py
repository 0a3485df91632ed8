"""Looking into a plan: its attributes, and its partitions as a Dask array."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import NDArray

from distrag.arrays.core.attrs import Attrs
from distrag.graph.plans.base import Plan
from distrag.graph.plans.operands import only_attr
from distrag.graph.plans.provenance import Provenance, provenances_in
from distrag.graph.plans.selection import Selection
from distrag.graph.runtime import lowering
from distrag.graph.runtime.calls import Call
from distrag.store import Depth


def row_attrs_of(plan: Plan) -> Attrs:
    """Return a plan's attributes, each of which is computed when it is first looked up."""
    names = dict(plan.schema.row_attrs)
    return Attrs({name: functools.partial(_computed_attr, plan, name) for name in names})


def _computed_attr(plan: Plan, name: str) -> NDArray[Any]:
    selection = Selection(depth=Depth.ATTRS, row_attrs=(name,))
    parts = lowering.run(plan.each("attribute", only_attr, selection), action="row_attrs")
    return np.concatenate(parts)


class TrackedArray(da.Array):
    """A Dask array that keeps its provenance when it is persisted."""

    def __dask_postpersist__(self) -> tuple[Any, tuple[Any, ...]]:
        rebuild, arguments = da.Array.__dask_postpersist__(self)
        return _noted_again, (provenance_of(self), rebuild, *arguments)


def as_dask_array(
    blocks: Sequence[Call],
    lengths: NDArray[np.int64] | None,
    row_shape: Sequence[int],
    meta: Any,
    provenance: Provenance,
) -> da.Array:
    """Wrap calls that each give a block of rows. Lengths that are unknown become NaN."""
    blocks = [replace(call, key=(*call.key, *[0] * len(row_shape))) for call in blocks]
    rows = (np.nan,) * len(blocks) if lengths is None else tuple(lengths.tolist())
    name, chunks = lowering.dask_keys(blocks[:1])[0][0], (rows, *((size,) for size in row_shape))
    return TrackedArray(lowering.lower(blocks, provenance), name, chunks, meta=meta)  # type: ignore[no-untyped-call]


def provenance_of(array: da.Array) -> Provenance:
    """Describe any Dask array, which may be made from collections."""
    return Provenance.of(array.name, provenances_in(array.dask))


def _noted_again(
    graph: Any, provenance: Provenance, rebuild: Any, *arguments: Any, **options: Any
) -> da.Array:
    array = rebuild(graph, *arguments, **options)
    replace(provenance, functions=frozenset()).note_on(array.dask)  # which have run for good
    return TrackedArray(array.dask, array.name, array.chunks, meta=array._meta)  # type: ignore[no-untyped-call]
