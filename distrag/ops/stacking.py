"""Functions that join arrays (`concatenate`, `stack`, `merge`) and split them (`unstack`)."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike

from distrag.arrays import (
    CSR,
    ArrayOfRagged,
    Chunk,
    Ragged,
    RaggedShape,
    Schema,
    Table,
    join,
    join_rows,
)
from distrag.arrays.core.array_of_ragged import as_chunk
from distrag.arrays.core.schema import joined_schema
from distrag.arrays.core.validation import axis_between, checked_axis, first_true, integers, one_of
from distrag.arrays.methods.backend import is_sparse, run
from distrag.arrays.steps import Effect, Step, indexing, stacking
from distrag.device import to_host
from distrag.graph import (
    Collection,
    CSRCollection,
    DenseCollection,
    RaggedCollection,
    TableCollection,
)
from distrag.graph.collections.creation import from_csr, from_ragged
from distrag.graph.collections.protocol import collection_of
from distrag.graph.collections.rows import plan_of
from distrag.graph.plans import repartition, table

_Kind = TypeVar("_Kind", Ragged, RaggedCollection, DenseCollection, CSR, CSRCollection, RaggedShape)
_RaggedKind = TypeVar("_RaggedKind", Ragged, RaggedCollection, RaggedShape)


@overload
def concatenate(sources: Iterable[_Kind], *, axis: int = 0) -> _Kind: ...
@overload
def concatenate(sources: Iterable[Any], *, axis: int = 0, return_merge_map: bool = ...) -> Any: ...
def concatenate(sources: Iterable[Any], *, axis: int = 0, return_merge_map: bool = False) -> Any:
    """Join the sources along an existing axis. The result is lazy if any source is.

    Parameters
    ----------
    sources
        `Ragged` arrays, collections, `RaggedShape` objects, or one `ArrayOfRagged`. They must have
        the same axes and dtype, and those in memory must be on one device. Sparse matrices can be
        joined only along axis 0, and need the same columns.
    axis
        Axis 0 puts the sources' rows one after another, and needs `row_attrs` of the same names and
        types in each. Axis 1 joins row i of every source into one row, and a dense axis joins their
        channels. Both keep the first source's attributes.
    return_merge_map
        Whether to also return where each value came from, as in k2: with S sources, the entry
        ``i * S + s`` means value i of source s. All sources must be in memory.

    Examples
    --------
    >>> a, b = Ragged.from_nested([[1, 2], [3]]), Ragged.from_nested([[4], []])
    >>> concatenate([a, b]).tolist(), concatenate([a, b], axis=1).tolist()
    ([[1, 2], [3], [4], []], [[1, 2, 4], [3]])
    """
    return _combine(sources, axis, return_merge_map, new_axis=False)


@overload
def stack(sources: Iterable[_RaggedKind], *, axis: int = 0) -> _RaggedKind: ...
@overload
def stack(sources: Iterable[Any], *, axis: int = 0, return_merge_map: bool = False) -> Any: ...
def stack(sources: Iterable[Any], *, axis: int = 0, return_merge_map: bool = False) -> Any:
    """Join the sources along a new axis. The arguments are those of `concatenate`.

    On axis 0, each source becomes one row, with no attributes. A lazy source must then be small
    enough for one partition. On axis 1, row i of the result is a list of row i of every source.

    Examples
    --------
    >>> a, b = Ragged.from_nested([[1, 2], [3]]), Ragged.from_nested([[4], []])
    >>> stack([a, b], axis=1).tolist()
    [[[1, 2], [4]], [[3], []]]
    """
    return _combine(sources, axis, return_merge_map, new_axis=True)


@overload
def merge(sources: Iterable[_Kind], merge_map: ArrayLike) -> _Kind: ...
@overload
def merge(sources: Iterable[Any], merge_map: ArrayLike, *, return_merge_map: bool = ...) -> Any: ...
def merge(sources: Iterable[Any], merge_map: ArrayLike, *, return_merge_map: bool = False) -> Any:
    """Interleave the sources' rows in the order that `merge_map` gives, as k2's ``Merge`` does.

    With S sources, the entry ``i * S + s`` means row i of source s. The map must list every row of
    every source once. `return_merge_map` is as in `concatenate`: that map is of values, not rows.
    """
    given = _in_one_view(_listed(sources))
    if any(map(is_sparse, given)):
        raise TypeError("Expected ragged sources. For sparse matrices, use concatenate and take.")
    codes = to_host(integers(merge_map, "merge_map"))
    if isinstance(given, ArrayOfRagged):
        offsets = to_host(given.meta_row_splits(0))
    else:
        offsets = np.cumsum([0, *(source._count_rows() for source in given)])
        given = [s.resolve_sizes() if isinstance(s, Collection) else s for s in given]
    rows, owners = np.divmod(codes, len(given))
    if len(codes) != offsets[-1]:
        raise ValueError(f"Expected a merge map of all {offsets[-1]} rows, got {len(codes)}.")
    if (at := first_true((rows < 0) | (rows >= np.diff(offsets)[owners]))) is not None:
        raise IndexError(
            f"Entry {at} of the merge map names row {rows[at]} of source {owners[at]}, which has "
            f"{np.diff(offsets)[owners[at]]} rows."
        )
    order = offsets[owners] + rows
    if (at := first_true(np.bincount(order, minlength=len(order)) == 0)) is not None:
        owner = np.searchsorted(offsets, at, side="right") - 1
        raise ValueError(
            f"Expected each row once in the merge map, but it lacks row {at - offsets[owner]} of "
            f"source {owner}. To repeat or drop rows, use concatenate and take."
        )
    if not isinstance(given, ArrayOfRagged):
        return concatenate(given, return_merge_map=return_merge_map).take(order)
    joined = stacking.combine(given, axis=0, new_axis=False)
    merged = _as_given(joined._take_rows(order), given)
    if not return_merge_map:
        return merged
    return merged, joined._like(stacking.merge_map(given, axis=0))._take_rows(order).values


def unstack(source: Any, *, axis: int = 0, align: str = "left") -> list[Any]:
    """Split an array along `axis`, undoing `stack`: result i holds item i of every list.

    A list that has no item i contributes an empty list, or, on the innermost ragged axis, nothing.
    With ``align="right"``, the lists' last items line up instead of their first. For a collection,
    this call computes the length of the longest list.

    Examples
    --------
    >>> [part.tolist() for part in unstack(Ragged.from_nested([[[1], [2]], [[3]]]), axis=1)]
    [[[1], [3]], [[2], []]]
    """
    if isinstance(source, RaggedShape) and len(source.layers) > 1:
        parts = unstack(as_chunk(source), axis=checked_axis(axis, len(source.sizes)), align=align)
        return [part.ragged_shape for part in parts]
    if not isinstance(source, Ragged | RaggedCollection):
        raise TypeError(
            "Expected a Ragged, a RaggedCollection or a shape with two ragged axes, "
            f"got {source!r:.200}."
        )
    depth = source._schema.ragged_axes
    axis = axis_between(checked_axis(axis, source.ndim), 0, depth, "Index a dense axis instead.")
    from_right = one_of(("left", "right"), align, "align") == "right"
    if axis == 0 and isinstance(source, Ragged):
        return list(source)
    if axis == 0:
        bare = source.with_row_attrs(**dict.fromkeys(source.row_attrs))
        return [bare[row : row + 1].remove_axis(0) for row in range(bare._count_rows())]
    count, effect = int(source.max_size(axis)), Effect.ROWS if depth == 1 else Effect.LISTS
    positions = range(-count, 0) if from_right else range(count)
    return [source._apply(effect, indexing.child, axis=axis, position=at) for at in positions]


def _listed(sources: Iterable[Any]) -> Any:
    """Return a list or an `ArrayOfRagged`. Refuse a single array, which would give its rows."""
    if isinstance(sources, Chunk | Collection | Table | TableCollection):
        raise TypeError(f"Expected a list of sources, got one {type(sources).__name__}.")
    return sources if isinstance(sources, ArrayOfRagged) else list(sources)


def _in_one_view(sources: Any) -> Any:
    """Wrap the sources in an `ArrayOfRagged`, or return them as they are if any is lazy."""
    try:
        return sources if isinstance(sources, ArrayOfRagged) else ArrayOfRagged(sources)
    except TypeError:
        if any(isinstance(source, Collection) for source in sources):
            return sources
        raise


def _combine(sources: Iterable[Any], axis: int, with_map: bool, *, new_axis: bool) -> Any:
    """Implement `concatenate`, or, with `new_axis`, `stack`."""
    given = _listed(sources)
    if isinstance(first := next(iter(given), None), CSR | CSRCollection):
        return _concatenate_matrices(list(given), axis, with_map or new_axis)
    if isinstance(first, Table | TableCollection):
        return _concatenate_tables(list(given), axis != 0 or with_map or new_axis)
    if isinstance(first, Ragged | Collection):
        axis = checked_axis(axis, first.ndim + 1 if new_axis else first.ndim)
        if axis > first._schema.ragged_axes and not with_map:
            _require_alike(list(given), but_axis=None if new_axis else axis)
            step = Step(Effect.VALUES, stacking.combine_rows, {"axis": axis, "new_axis": new_axis})
            return run(step, *given)
    axis_between(
        axis, 0, 1, "Sources are joined by rows, within rows, or, with no merge map, by channels."
    )
    given = _in_one_view(given)
    if isinstance(given, ArrayOfRagged):
        result = _as_given(stacking.combine(given, axis=axis, new_axis=new_axis), given)
        return (result, stacking.merge_map(given, axis=axis)) if with_map else result
    if with_map:
        raise ValueError("Expected sources in memory for a merge map. See meta_row_splits().")
    _require_alike(given, but_axis=None)
    if axis == 1:
        step = Step(Effect.JOIN, stacking.combine_rows, {"axis": 1, "new_axis": new_axis})
        return run(step, *given)
    lazy = [source if source._is_lazy else from_ragged(source) for source in given]
    plans = [(source._as_one_row() if new_axis else source)._plan for source in lazy]
    return collection_of(repartition.concatenate(plans))


def _concatenate_matrices(sources: list[Any], axis: int, has_other_options: bool) -> Any:
    if checked_axis(axis, 2) != 0 or has_other_options:
        raise ValueError(
            "Expected sparse matrices to be joined by rows, with concatenate and no options. To "
            "join them by columns, use concatenate([a.T, b.T]).T."
        )
    for index, source in enumerate(sources):
        if not isinstance(source, CSR | CSRCollection):
            raise TypeError(
                f"Expected only sparse matrices, but source {index} is {type(source).__name__}."
            )
    joined_schema([source._schema for source in sources])  # It raises if they do not fit.
    if not any(source._is_lazy for source in sources):
        return join(sources)
    lazy = [source if source._is_lazy else from_csr(source) for source in sources]
    return collection_of(repartition.concatenate([source._plan for source in lazy]))


def _concatenate_tables(sources: list[Any], has_other_options: bool) -> Any:
    if has_other_options:
        raise ValueError(
            "Expected tables to be joined by rows, with concatenate and no options. To add "
            "columns, use assign or join."
        )
    for index, source in enumerate(sources):
        if not isinstance(source, Table | TableCollection):
            raise TypeError(f"Expected only tables, but source {index} is {type(source).__name__}.")
    joined_schema([source._schema for source in sources])  # It raises if they do not fit.
    if not any(source._is_lazy for source in sources):
        return join_rows(sources)
    return collection_of(table.concatenate([table.Zip.of(plan_of(source)) for source in sources]))


def _as_given(result: Chunk, sources: ArrayOfRagged) -> Any:
    """Return the result, or only its shape if the sources were shapes."""
    return result if sources._has_values else result.ragged_shape


def _require_alike(sources: list[Any], but_axis: int | None) -> None:
    """Raise unless the sources have the same dtype and axes. The size of `but_axis` may differ."""

    def schema_of(index: int, source: Any) -> Schema:
        if not isinstance(source, Ragged | Collection):
            raise TypeError(
                f"Expected a Ragged or a collection, but source {index} is {type(source).__name__}."
            )
        return source._schema.without_attrs()

    first = schema_of(0, sources[0])
    for index, source in enumerate(sources):
        schema = schema_of(index, source)
        sizes = zip(first.shape(0), schema.shape(0), strict=False)
        differing = {axis for axis, (expected, size) in enumerate(sizes) if size != expected}
        if differing == {but_axis} and len(first.dense_shape) == len(schema.dense_shape):
            schema = replace(schema, dense_shape=first.dense_shape)
        first.require(schema, here="source 0", there=f"source {index}")
