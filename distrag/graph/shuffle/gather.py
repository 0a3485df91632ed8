"""Gather rows by lazily computed ids. Shuffles, sorts, joins and scattered takes all end in this.

A row's *id* is its partition times 2**40, plus its number within that partition. Ids are in the
order of the rows, and unlike row numbers they are known without counting the partitions before.

It takes two exchanges. Each partition of the result first sends its *requests*, the ids that it
wants, to the partitions that have those rows. Each of those then sends the rows back. All columns
and attributes of a table share the requests, and each is moved only if the job uses it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, Schema, assemble, empty_chunk
from distrag.arrays.steps.lookup import take_or_blank
from distrag.device import Array, device_of, namespace, to_device, to_host
from distrag.graph.plans import repartition
from distrag.graph.plans.base import Plan, Sizes
from distrag.graph.plans.blockwise import on_device
from distrag.graph.plans.recipes import FromRecipes
from distrag.graph.plans.selection import VALUES_ONLY, RowIndices, Selection, numbers_of
from distrag.graph.runtime import config
from distrag.graph.runtime.calls import Call, Fusion
from distrag.graph.runtime.piece_files import Pieces
from distrag.graph.runtime.tokens import token_of
from distrag.graph.shuffle.exchange import Exchange
from distrag.kernels.gather import lengths_to_splits
from distrag.store import Depth

ROW_BITS = 40
IDS, MASK = (Schema(np.dtype(dtype), 0, ()) for dtype in (np.int64, bool))
_ROW_MASK = (1 << ROW_BITS) - 1
_MIN_JOINED_PARTITIONS = 64
_MAX_ROWS_READ_DIRECTLY = 256

Span: TypeAlias = tuple[tuple[int, Any], ...]
"""Consecutive rows of a source: for each partition, a range of its rows, or None for all."""


def gather(
    source: Plan,
    ids: Plan,
    *,
    bounds: NDArray[np.int64] | None = None,
    row_numbers: Callable[[int], NDArray[np.int64]] | None = None,
    fills: bool = False,
) -> Plan:
    """Return the rows of `source`, which may be a table, that have the ids in each partition.

    With `fills`, the id -1 gives a blank row. Two hints about a resolved source can spare the
    exchanges: `bounds` has the least and the greatest id in each partition of `ids`, and
    `row_numbers` gives one such partition on the client, for a job that wants only a few rows.
    """
    route = _Route(source, ids, bounds, row_numbers)
    return source.map_columns(lambda column: Gather(column, route, fills))


def are_few(selection: Selection) -> bool:
    """Tell whether a selection has so few rows, as for `head`, that they are best read directly."""
    return selection.rows is not None and len(selection.rows) <= _MAX_ROWS_READ_DIRECTLY


def ids_plan(
    name: str, what: object, sizes: Sizes, recipes: Sequence[tuple[Any, ...]], **relations: Any
) -> Plan:
    """Return a plan of ids, given a recipe for the array of each partition."""
    token = token_of(name, what, [plan.token for plan in relations["inputs"]])
    arrays = (Call((name, token, i), f, tuple(rest)) for i, (f, *rest) in enumerate(recipes))
    wrapped: list[tuple[Any, ...]] = [(assemble, array, (), {}) for array in arrays]
    return FromRecipes(name, what, IDS, sizes, wrapped, **relations)


def ids_of(rows: Array, divisions: NDArray[np.int64]) -> Array:
    """Convert row numbers to ids, given the divisions of the source."""
    starts = to_device(divisions[:-1], device_of(rows))
    partitions = namespace(rows).searchsorted(starts, rows, side="right") - 1
    return (partitions << ROW_BITS) + (rows - starts.take(partitions))


def rows_of(ids: NDArray[np.int64], divisions: NDArray[np.int64]) -> NDArray[np.int64]:
    """Undo `ids_of`. The id -1 stays as it is."""
    return np.where(ids < 0, ids, divisions.take(ids >> ROW_BITS) + (ids & _ROW_MASK))


def splits_by_partition(ids: Array, count: int) -> NDArray[np.int64]:
    """Return where each of `count` partitions begins in ids that are ordered by partition."""
    xp = namespace(ids)
    return to_host(xp.searchsorted(ids >> ROW_BITS, xp.arange(count + 1)))


def coalesced(*plans: Plan) -> list[Plan]:
    """Join the small partitions of aligned plans, if there are many. The first plan's sizes count.

    An exchange has a piece for each pair of partitions, so many small ones would be slow.
    """
    first = plans[0]
    if first.npartitions <= _MIN_JOINED_PARTITIONS or not first.has_reliable_sizes:
        return list(plans)
    limit = min(config.partition_bytes(), first.nbytes.sum() / _MIN_JOINED_PARTITIONS)
    groups, held = list[list[int]]([[]]), 0
    for index, size in enumerate(first.nbytes.tolist()):
        if groups[-1] and held + size > limit:
            groups.append([])
            held = 0
        groups[-1].append(index)
        held += size
    if len(groups) == first.npartitions:
        return list(plans)
    return [repartition.pick_partitions(plan, groups) for plan in plans]


class _Route:
    """How the rows reach the result: by `spans` that each task reads itself, or by exchanges."""

    def __init__(
        self, source: Plan, ids: Plan, bounds: NDArray[np.int64] | None, row_numbers: Any
    ) -> None:
        self.ids, self._source, self.row_numbers = ids, source, row_numbers
        self.spans: list[Span] | None = None
        if source.npartitions == 1 or source.fits_in_a_partition:
            whole = tuple((index, None) for index in range(source.npartitions))
            self.spans = [whole] * ids.npartitions
        elif bounds is not None:
            self.spans = _short_spans(source, rows_of(bounds, source.divisions).clip(0))

    @functools.cached_property
    def requests(self) -> Exchange:
        """Source partition i is destination i. After those comes the order for each result."""
        ids, count = self.ids, self._source.npartitions
        sources = [
            Call((ids.name, ids.token, "requests", index), _requests, (call, index, count))
            for index in range(ids.npartitions)
            for call in [on_device(ids.call(index, VALUES_ONLY))]
        ]
        return Exchange(f"{ids.name}-request", ids.token, sources, is_small=False)


def _short_spans(source: Plan, bounds: NDArray[np.int64]) -> list[Span] | None:
    """Return the spans between the bounds, if each fits in memory and they hardly overlap.

    That is so when the rows are wanted in about the order that they have.
    """
    lengths, total = bounds[:, 1] - bounds[:, 0] + 1, max(int(source.divisions[-1]), 1)
    max_bytes = 2 * max(config.partition_bytes(), source.nbytes.max())
    if lengths.sum() > 2 * total or lengths.max() / total * source.nbytes.sum() > max_bytes:
        return None
    divisions = source.divisions.tolist()
    ranges = (range(low, min(high + 1, divisions[-1])) for low, high in bounds.tolist())
    return [tuple(repartition.overlaps(divisions, rows)) or ((0, range(0)),) for rows in ranges]


class Gather(Plan):
    """The rows of one column that a route brings to each partition."""

    def __init__(self, source: Plan, route: _Route, fills: bool) -> None:
        self._source, self._route, self._fills = source, route, fills
        self._exchanges: dict[Selection, Exchange] = {}
        ids, schema = route.ids, source.schema
        if fills:
            schema = take_or_blank(empty_chunk(schema), np.empty(0, np.int64)).schema
        items_per_row = source.sizes.items.sum() / max(source.row_estimate.sum(), 1)
        items = np.ceil(ids.row_estimate * items_per_row).astype(np.int64)
        sizes = replace(ids.sizes, items=items, is_guess=source.sizes.is_guess)
        copies, inputs = ([], [source, ids]) if fills else ([source], [ids])
        name, sizes = f"{source.name}-{ids.name}", sizes.of_the_same_rows(schema)
        super().__init__(name, fills, schema, sizes, copies=copies, inputs=inputs, rows_of=ids)

    def _widen(self, selection: Selection) -> Selection:
        is_direct = self._route.row_numbers and are_few(selection)
        return selection.unshared if is_direct else selection.all_rows

    def _make_call(self, index: int, selection: Selection) -> Call:
        route, has_values = self._route, selection.depth is Depth.VALUES
        if selection.depth is Depth.ATTRS and not selection.attrs_in(self.schema):
            return route.ids.call(index, selection)
        if selection.rows is not None:
            wanted = route.row_numbers(index)[numbers_of(selection.rows)]
            distinct = np.unique(wanted[wanted >= 0])
            local = assemble(np.where(wanted < 0, -1, np.searchsorted(distinct, wanted)), (), {})
            whole = repartition.with_divisions(self._source, self._source.divisions[[0, -1]])
            rows = whole.call(0, selection._replace(rows=RowIndices.of(distinct)))
            return self._new_call(index, selection, _take, self._fills, rows, local)
        if route.spans is not None:
            span, ids = route.spans[index], route.ids.call(index, VALUES_ONLY)
            key = self.name, self._source.token, "span", token_of(repr(span)), *selection.position
            chunks = (self._read(at, selection._replace(rows=rows)) for at, rows in span)
            rows = Call(key, _joined, tuple(chunks), Fusion.UNLESS_SHARED)
            return self._new_call(index, selection, _take_from_span, self._fills, span, rows, ids)
        rows = self._exchange(selection).received(index, on_device=has_values)
        order = route.requests.received(self._source.npartitions + index, on_device=has_values)
        return self._new_call(index, selection, _take, self._fills, rows, order)

    def _read(self, index: int, selection: Selection) -> Call:
        call = self._source.call(index, selection)
        return on_device(call) if selection.depth is Depth.VALUES else call

    def _exchange(self, selection: Selection) -> Exchange:
        if selection not in self._exchanges:
            token, count = token_of(self.token, selection.position), self.npartitions
            sources = [
                Call(
                    (self.name, token, "reply", index),
                    _replies,
                    (self._read(index, selection), self._route.requests.received(index), count),
                )
                for index in range(self._source.npartitions)
            ]
            self._exchanges[selection] = Exchange(self.name, token, sources, is_small=False)
        return self._exchanges[selection]


def _requests(ids: Chunk, index: int, sources: int) -> Iterator[Pieces]:
    """Ask for each distinct row once, and note where among the replies each id's row will be."""
    distinct, order = namespace(ids.values).unique(ids.values, return_inverse=True)
    if len(distinct) and int(distinct[0]) < 0:
        distinct, order = distinct[1:], order - 1
    # A request has the asking partition where the id has the partition that is asked.
    requests = (distinct & _ROW_MASK) + (index << ROW_BITS)
    yield Pieces(assemble(requests, (), {}), splits_by_partition(distinct, sources))
    yield Pieces.whole(assemble(order.astype(np.int64, copy=False), (), {}), sources + index)


def _replies(chunk: Chunk, requests: Chunk, count: int) -> list[Pieces]:
    wanted = to_device(requests.values, chunk.device)
    rows = _existing(wanted & _ROW_MASK, len(chunk))
    return [Pieces(chunk._take_rows(rows), splits_by_partition(wanted, count))]


def _joined(*chunks: Chunk) -> tuple[Chunk, NDArray[np.int64]]:
    """Join chunks, and return where each begins."""
    return repartition.join_on_one_device(*chunks), lengths_to_splits(list(map(len, chunks)))


def _take_from_span(
    fills: bool, span: Span, joined: tuple[Chunk, NDArray[np.int64]], ids: Chunk
) -> Chunk:
    (chunk, offsets), wanted = joined, to_device(ids.values, joined[0].device)
    firsts = np.array([(at << ROW_BITS) + (rows.start if rows else 0) for at, rows in span])
    xp, shifts = namespace(wanted), to_device(offsets[:-1] - firsts, chunk.device)
    places = xp.searchsorted(to_device(firsts, chunk.device), wanted, side="right") - 1
    rows = xp.where(places < 0, -1, wanted + shifts.take(places))
    return _take(fills, chunk, assemble(rows, (), {}))


def _take(fills: bool, chunk: Chunk, rows: Chunk) -> Chunk:
    if fills:
        return take_or_blank(chunk, rows.values)
    return chunk._take_rows(_existing(rows.values, len(chunk)))


def _existing(rows: Array, count: int) -> Array:
    """Return row numbers, which the kernels do not check, unless one is out of range."""
    if len(rows) and not 0 <= int(rows.min()) <= int(rows.max()) < count:
        raise ValueError(
            "The rows or their keys have changed since they were looked up. If a function of yours "
            "is random, call persist() or to_zarr() on its result first, and go on from that."
        )
    return rows
