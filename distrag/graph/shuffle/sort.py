"""Shuffle and sort rows. Each computes the ids of the rows in their new order, and gathers them.

A sort samples the keys, and picks *splitters* that cut their order into ranges of about equal
bytes. Each partition then sends its keys, with their rows' ids, to the range that they fall in.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, assemble, join
from distrag.arrays.steps.row_order import Permutation, stable_order
from distrag.device import Array, resolve_device, to_host
from distrag.graph.plans.base import Plan, Sizes
from distrag.graph.plans.operands import Operands
from distrag.graph.plans.repartition import join_on_one_device
from distrag.graph.plans.selection import SHAPE_ONLY, VALUES_ONLY, Selection
from distrag.graph.runtime import config
from distrag.graph.runtime.calls import Call, Fusion, identity
from distrag.graph.runtime.piece_files import Pieces
from distrag.graph.runtime.tokens import token_of
from distrag.graph.shuffle.exchange import Exchange
from distrag.graph.shuffle.gather import ROW_BITS, coalesced, gather, ids_of, ids_plan
from distrag.store import Depth

_SAMPLES_PER_RANGE = 256  # the sizes of the ranges then vary by about 6%


def shuffle(source: Plan, seed: int | None) -> Plan:
    """Put the rows in the random order that `Permutation.draw` gives."""
    (source,) = coalesced(source.resolved)
    order = Permutation.draw(int(source.divisions[-1]), seed)
    count = _result_partitions(source)
    cuts = [order.size * index // count for index in range(count + 1)]
    what = order.size, order.tables, source.divisions
    shared = Call(("order", token_of(what)), identity, ((order, source.divisions),), Fusion.NEVER)
    recipes = [(_shuffled_ids, shared, *bounds) for bounds in itertools.pairwise(cuts)]
    sizes = Sizes.exactly(np.diff(cuts)[:, None])
    ids = ids_plan("shuffle", (what, cuts), sizes, recipes, inputs=[source])
    return gather(source, ids, row_numbers=functools.partial(_shuffled_rows, order, cuts))


def sort(source: Plan, keys: Sequence[str | Plan | Chunk], descending: Sequence[bool]) -> Plan:
    """Sort the rows by keys: names of attributes, plans of values, or chunks with one attribute."""
    operands = Operands([source, *(key for key in keys if not isinstance(key, str))])
    source, *others = coalesced(*operands.plans)
    computed, names = iter(others), [key if isinstance(key, str) else None for key in keys]
    columns = [_key_source(source if name else next(computed), name) for name in names]
    for key in keys:
        if isinstance(key, Plan):
            key.provenance.require_repeatable()
    count = _result_partitions(source)
    token = token_of([plan.token for plan in (source, *others)], what := (names, descending, count))
    # Keys that are computed from the values are held, so that the values are read only once.
    fusion = Fusion.UNLESS_SHARED if others else Fusion.ALWAYS
    records = [
        Call(("keys", token, at), _records, (at, *(p.call(at, s) for p, s in columns)), fusion)
        for at in range(source.npartitions)
    ]
    if count == 1:
        ranges = [Call(("keys", token), join_on_one_device, tuple(records))]
    else:
        exchange = _by_range(source, records, token, count, descending, _may_vary(source, *others))
        ranges = [exchange.received(index) for index in range(count)]
    total = source.sizes.total_rows
    sizes = Sizes(None, np.full(count, -(-source.row_estimate.sum() // count)), row_total=total)
    if count == 1 and total is not None:
        sizes = Sizes.exactly([[total]])
    recipes = [(_sorted_ids, keys_in_range, descending) for keys_in_range in ranges]
    return gather(source, ids_plan("sort", what, sizes, recipes, inputs=[source, *others]))


def _result_partitions(source: Plan) -> int:
    """Keep the number of partitions, unless they are too large, or there are fewer rows."""
    count = max(source.npartitions, round(source.nbytes.sum() / config.partition_bytes()))
    rows = source.sizes.total_rows
    return int(count if rows is None else max(min(count, rows), 1))


def _key_source(plan: Plan, name: str | None) -> tuple[Plan, Selection]:
    """Return a plan, and the selection that gives a key as its one attribute or its values."""
    if name is None and plan.schema.dense_shape != (0,):
        return plan, VALUES_ONLY
    return plan, Selection(depth=Depth.ATTRS, row_attrs=(name or "by",))


def _may_vary(source: Plan, *keys: Plan) -> bool:
    """Tell whether a task that is run again might get other keys, if only by rounding."""
    has_functions = any(plan.provenance.functions for plan in (source, *keys))
    return has_functions or any(plan.schema.dtype.kind == "f" for plan in keys)


def _by_range(
    source: Plan,
    records: list[Call],
    token: str,
    count: int,
    descending: Sequence[bool],
    may_vary: bool,
) -> Exchange:
    """Plan the exchange that brings the keys of each range together."""
    # Keys that may vary go to files, where a second attempt at a task cannot replace the first.
    is_small = source.fits_in_a_partition and not may_vary
    size = math.ceil(_SAMPLES_PER_RANGE * count / len(records))
    ragged = [column for column in source.columns if column.schema.ragged_axes]
    item_bytes = [column.schema.item_bytes for column in ragged]
    in_lists = sum(column.sizes.items * column.schema.item_bytes for column in ragged)
    row_bytes = (source.nbytes - in_lists) / np.maximum(source.row_estimate, 1)
    samples = [
        Call(
            ("sample", token, at),
            _sample,
            (keys, size, row_bytes[at], item_bytes, *(c.call(at, SHAPE_ONLY) for c in ragged)),
            Fusion.NEVER,
        )
        for at, keys in enumerate(records)
    ]
    chosen = Call(("splitters", token), _splitters, (count, descending, *samples))
    splitters = Exchange("splitters", token, [chosen], is_small=is_small).received(0)
    sources = [
        Call(("split", token, at), _split, (keys, splitters, descending))
        for at, keys in enumerate(records)
    ]
    return Exchange("sort", token, sources, is_small=is_small)


def _shuffled_rows(order: Permutation, cuts: list[int], index: int) -> Array:
    return order.rows_at(cuts[index], cuts[index + 1], "cpu")


def _shuffled_ids(shared: tuple[Permutation, NDArray[np.int64]], start: int, stop: int) -> Array:
    order, divisions = shared
    return ids_of(order.rows_at(start, stop, resolve_device(config.device())), divisions)


def _records(index: int, *keys: Chunk) -> Chunk:
    """Return a partition's *records*: a chunk of its rows' ids, with their keys as attributes."""
    arrays = (next(iter(key._row_attrs.values()), key.values) for key in keys)
    attrs = {f"{number:03}": to_host(array) for number, array in enumerate(arrays)}
    return assemble(np.arange(len(keys[0])) + (index << ROW_BITS), (), attrs)


def _order(records: Chunk, descending: Sequence[bool]) -> NDArray[np.int64]:
    keys = [key for _, key in sorted(records._row_attrs.items())]
    return to_host(
        stable_order(keys, descending=descending, device=resolve_device(config.device()))
    )


def _sample(
    records: Chunk, size: int, row_bytes: float, item_bytes: list[int], *shapes: Chunk
) -> tuple[Chunk, NDArray[Any]]:
    """Draw records in proportion to their rows' bytes, and say how many bytes each stands for."""
    ends = np.arange(1, len(records) + 1) * max(row_bytes, 1.0)
    for shape, size_of_item in zip(shapes, item_bytes, strict=True):
        ends += to_host(shape._value_splits()[1:]) * size_of_item
    if not len(records):
        return records, ends
    # One draw from each stretch, so that keys which repeat with some period are not missed.
    marks = (np.arange(size) + np.random.default_rng(0).random(size)) * (ends[-1] / size)
    rows = np.searchsorted(ends, marks).clip(max=len(ends) - 1)
    return records._take_rows(rows), np.full(size, ends[-1] / size)


def _splitters(count: int, descending: Sequence[bool], *samples: tuple[Chunk, Any]) -> list[Pieces]:
    """Pick the record at which each range but the first begins, and order those by their ids."""
    records = join([drawn for drawn, _ in samples])
    order = _order(records, descending)
    ends = np.cumsum(np.concatenate([weights for _, weights in samples])[order])
    marks = np.arange(1, count) * (ends[-1] / count) if len(ends) else ends
    chosen = order[np.searchsorted(ends, marks, side="right").clip(max=len(ends) - 1)]
    return [Pieces.whole(records._take_rows(np.sort(chosen)))]


def _split(records: Chunk, splitters: Chunk, descending: Sequence[bool]) -> list[Pieces]:
    """Order a partition's records, and cut them at the splitters.

    The splitters are put among the records by their ids, and sorted with them. So a run of equal
    keys can be cut too, and still keeps its order.
    """
    places = np.searchsorted(records.values, splitters.values)
    by_id = np.insert(np.arange(len(records)), places, len(records) + np.arange(len(splitters)))
    order = by_id[_order(join([records, splitters])._take_rows(by_id), descending)]
    is_splitter = order >= len(records)
    cuts = np.flatnonzero(is_splitter) - np.arange(len(splitters))
    splits = np.concatenate([[0], cuts, [len(records)]])
    return [Pieces(records._take_rows(order[~is_splitter]), splits)]


def _sorted_ids(records: Chunk, descending: Sequence[bool]) -> NDArray[np.int64]:
    return records.values[_order(records, descending)]
