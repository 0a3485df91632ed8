"""Present a plan's results as other types: attributes, Dask arrays and ``Delayed`` objects."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from numpy.typing import NDArray

from distrag.arrays.core.attrs import text
from distrag.arrays.core.attrs.mapping import Attrs
from distrag.device import to_host
from distrag.graph.plans.base import Plan
from distrag.graph.plans.operands import only_attr
from distrag.graph.plans.provenance import Provenance, provenances_in
from distrag.graph.plans.selection import Selection
from distrag.graph.runtime import lowering
from distrag.graph.runtime.calls import Call, Key
from distrag.store import Depth


def row_attrs_of(plan: Plan) -> Attrs:
    """Return a plan's attributes, each of which is computed when it is first looked up."""
    names = dict(plan.schema.row_attrs)
    return Attrs({name: functools.partial(_computed_attr, plan, name) for name in names})


def _computed_attr(plan: Plan, name: str) -> NDArray[Any]:
    selection = Selection(depth=Depth.ATTRS, row_attrs=(name,))
    return text.concatenate(
        plan.compute_each("attribute", only_attr, selection, action="row_attrs")
    )


def host_arrays(*results: Any) -> list[Any]:
    """Return arrays in host memory. Any that are lazy are computed together."""
    return list(map(to_host, dask.compute(*results)))


def to_graph(
    outputs: Sequence[Call], provenance: Provenance, *, share_reads: bool = False
) -> tuple[HighLevelGraph, list[Key]]:
    """Return a Dask graph that carries its provenance, and the key of each output in it."""
    keys = lowering.dask_keys(call.key for call in outputs)
    graph = lowering.lower(keys, lambda: outputs, share_reads=share_reads)
    return provenance.attach(graph), keys


def to_delayed(outputs: Sequence[Call], provenance: Provenance) -> list[Delayed]:
    """Wrap each call in a ``Delayed``. They share one graph."""
    graph, keys = to_graph(outputs, provenance)
    return [Delayed(key, graph, layer=keys[0][0]) for key in keys]


class TrackedArray(da.Array):
    """A Dask array that keeps its provenance when it is persisted."""

    def __dask_postpersist__(self) -> tuple[Any, tuple[Any, ...]]:
        rebuild, arguments = da.Array.__dask_postpersist__(self)
        return _rebuild_tracked, (provenance_of(self), rebuild, *arguments)


def as_dask_array(
    blocks: Sequence[Call],
    lengths: NDArray[np.int64] | None,
    row_shape: Sequence[int],
    meta: Any,
    provenance: Provenance,
) -> da.Array:
    """Make a Dask array of calls that each give a block of rows. `lengths` is None if unknown."""
    blocks = [replace(call, key=(*call.key, *[0] * len(row_shape))) for call in blocks]
    rows = (np.nan,) * len(blocks) if lengths is None else tuple(lengths.tolist())
    (graph, keys), chunks = to_graph(blocks, provenance), (rows, *((size,) for size in row_shape))
    return TrackedArray(graph, keys[0][0], chunks, meta=meta)  # type: ignore[no-untyped-call]


def provenance_of(array: da.Array) -> Provenance:
    """Return the provenance of any Dask array, with that of the collections it is made from."""
    return Provenance.of(array.name, provenances_in(array.dask))


def _rebuild_tracked(
    graph: Any, provenance: Provenance, rebuild: Any, *arguments: Any, **options: Any
) -> da.Array:
    array = rebuild(graph, *arguments, **options)
    graph = provenance.persisted(provenance.token).attach(array.dask)
    return TrackedArray(graph, array.name, array.chunks, meta=array._meta)  # type: ignore[no-untyped-call]
