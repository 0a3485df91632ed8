"""Keep the result of a step that multiplies its data within the partition size.

The step's operands are cut into more partitions first, so no task makes more than its own piece.
Where the rows are known and stay whole, the cuts are row numbers, and each task reads its own rows.
Otherwise a task loads each partition once and cuts it, and an exchange hands out the pieces.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from dask.utils import format_bytes
from numpy.typing import NDArray

from distrag.arrays import Chunk, Schema
from distrag.arrays.core.schema import TEXT, describe_shape, named_dtype
from distrag.arrays.steps import Effect, Step
from distrag.arrays.steps.framing import Windows
from distrag.device import to_host
from distrag.graph.plans import repartition
from distrag.graph.plans.base import Plan, Resolved, Sizes
from distrag.graph.plans.blockwise import Blockwise, Estimate, items_on
from distrag.graph.plans.provenance import Provenance
from distrag.graph.plans.row_items import map_row_items
from distrag.graph.plans.selection import SHAPE_ONLY, Selection
from distrag.graph.runtime import config
from distrag.graph.runtime.calls import Call
from distrag.graph.runtime.piece_files import Pieces
from distrag.graph.runtime.tokens import token_of
from distrag.graph.shuffle.exchange import Exchange
from distrag.kernels.gather import lengths_to_splits

_MAX_GROWTH = 2  # A partition that grows no more than this is not cut, whatever its size.
_MAX_PARTITIONS = 100_000
_MIN_PIECES_ALLOWED = 100  # for each partition, however many there are
_GUESSED_TEXT_BYTES = 64


def within_partition_size(step: Step, given: Sequence[Any]) -> Plan:
    """Plan ``step(*given)``, in more partitions than the operands have if the result needs them."""
    finest = max((op for op in given if isinstance(op, Plan)), key=lambda plan: plan.npartitions)
    given = [(_cut_like(finest, op) or op) if isinstance(op, Plan) else op for op in given]
    result = Blockwise(step, given)
    windows = step.growth if isinstance(step.growth, Windows) else None
    if not (windows or step.effect.keeps_rows):
        return result
    plans, (counts, rows, items) = result.operands.plans, _pieces_needed(result, windows)
    if counts.max() <= 1:
        return result

    limit = max(_MAX_PARTITIONS, _MIN_PIECES_ALLOWED * len(counts))
    known = next((plan.sizes.rows for plan in plans if plan.sizes.rows is not None), None)
    if known is not None and not windows:
        if counts.sum() > limit:
            size = int(_nbytes(result.schema, rows, items).sum())
            raise MemoryError(
                f"A result of the shape {describe_shape(result.schema.shape(int(known.sum())))} "
                f"and the type {result.schema.dtype} would take {format_bytes(size)}, which is "
                f"over {limit:,} partitions. Select fewer rows or columns, or raise "
                "distrag.partition-size."
            )
        plans = [p if p.sizes.rows is not None else Resolved(p, known[:, None]) for p in plans]
        return _cut_at_rows(step, given, plans, result, counts > 1)

    # These sizes may be far too high, as after a filter, so they are no reason to refuse.
    counts = np.maximum(counts * min(limit / counts.sum(), 1), 1).astype(np.int64)
    guide = None if windows or not result.schema.ragged_axes else _longest(plans)
    pieces = [_Subdivided(plan, counts, windows, guide) for plan in plans]
    estimate = Estimate(_spread(rows, counts), _spread(items, counts))
    return Blockwise(step, _replaced(given, pieces), estimate)


def _pieces_needed(result: Blockwise, windows: Windows | None) -> tuple[NDArray[Any], ...]:
    """Return how many pieces each partition of a result needs, and its rows and items."""
    plans, usual = result.operands.plans, (result.row_estimate, result.sizes.items)
    rows, items = _most_windows(windows, plans[0]) if windows else usual
    labels = _attr_bytes(result) if windows else 0  # Only new rows multiply the attributes.
    before = [_nbytes(plan.schema, plan.row_estimate, plan.sizes.items, labels) for plan in plans]
    allowed = _MAX_GROWTH * np.max(before, axis=0)
    if (_nbytes(result.schema, rows, items, labels) <= allowed).all():
        return np.ones(len(rows)), *usual
    allowed = np.maximum(allowed, max_bytes := config.partition_bytes())
    if windows and plans[0].sizes.rows is not None:
        is_large = _nbytes(result.schema, rows, items, labels) > allowed
        inner = plans[0].sizes.items / np.maximum(items_on(1, plans[0]), 1)
        count = functools.partial(_counted_windows, windows)
        for index, counted in map_row_items(count, plans[:1], inner, where=is_large).items():
            if counted:
                rows[index], items[index] = counted
    size = _nbytes(result.schema, rows, items, labels)
    counts = np.where(size > allowed, np.minimum(np.ceil(size / max_bytes), rows), 1)
    return counts, *np.where(size > allowed, (rows, items), usual)


def _cut_like(model: Plan, plan: Plan) -> Plan | None:
    """Cut `plan` as its rows were cut on their way to `model`, or return None if they were not.

    Aligning the two would otherwise have to count their rows, by computing them.
    """
    if plan.row_token == model.row_token:
        return plan
    if model.sizes.rows is not None:
        return None
    while isinstance(model, Blockwise) and model.row_token == model.operands.first.row_token:
        model = model.operands.first
    if not isinstance(model, _Subdivided) or model.windows:
        return None
    whole = _cut_like(model.source, plan)
    return whole and _Subdivided(whole, model.counts, None, model.guide)


def _nbytes(schema: Schema, rows: Any, items: Any, attr_bytes: float = 0) -> Any:
    """Estimate the size of some rows, each of which has `attr_bytes` of attributes."""
    row_bytes = attr_bytes + (8.0 if schema.ragged_axes else 0.0)
    return rows * row_bytes + items * float(schema.item_bytes)


def _attr_bytes(plan: Plan) -> float:
    """Estimate the size of one row's attributes."""
    attrs = plan.schema.row_attrs
    texts = (plan.text_bytes.get(name, _GUESSED_TEXT_BYTES) for name, kind in attrs if kind == TEXT)
    return sum(texts) + sum(named_dtype(kind).itemsize for _, kind in attrs if kind != TEXT)


def _most_windows(windows: Windows, plan: Plan) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the most rows and items that each partition's windows can have."""
    length = items_on(1, plan)
    rows = np.ceil(length / windows.step) + windows.partial * np.minimum(plan.row_estimate, length)
    return rows, rows * windows.size * (plan.sizes.items / np.maximum(length, 1))


def _counted_windows(
    windows: Windows, inner: float, lengths: NDArray[Any]
) -> tuple[float, float] | None:
    """Return the rows and items of a partition's windows, if its `row_items` tell its rows apart.

    `inner` is the mean number of values in an item of axis 1.
    """
    if lengths.dtype.kind == "f" and len(lengths) > 1 and not np.ptp(lengths):
        return None  # This is only their mean.
    lengths = lengths / inner if inner else lengths
    counts = windows.counts(lengths)
    return counts.sum(), counts @ np.minimum(lengths, windows.size) * inner


def _cut_at_rows(
    step: Step,
    given: Sequence[Any],
    plans: Sequence[Plan],
    result: Plan,
    is_large: NDArray[np.bool_],
) -> Plan:
    """Plan a step again, with each large partition of its first `result` cut between rows."""
    source, cuts, items = _longest(plans), [0], list[int]()
    max_bytes = config.partition_bytes()
    is_exact = step.effect is Effect.VALUES and result.sizes.table is not None
    by_lengths = is_large & bool(result.schema.ragged_axes and source.schema.ragged_axes)
    fill = functools.partial(_filled, result.schema.for_tasks, max_bytes)
    filled = map_row_items(fill, [source], result.sizes.items, where=by_lengths)
    for index, (start, stop) in enumerate(itertools.pairwise(source.divisions.tolist())):
        rows, total = stop - start, int(result.sizes.items[index])
        if not is_large[index]:
            ends, before = np.array([rows]), np.array([total])
        elif index in filled:
            ends, before, is_counted = filled[index]
            is_exact &= is_counted
        else:
            count = max(int(max_bytes // _nbytes(result.schema, 1, total / rows)), 1)
            ends = np.append(np.arange(count, rows, count), rows)
            before = np.rint(ends * (total / rows)).astype(np.int64)
        cuts += (start + ends).tolist()
        items += np.diff(before, prepend=0).tolist()
    pieces = [repartition.with_divisions(plan, cuts) for plan in plans]
    is_exact &= result.schema.ragged_axes == 1
    estimate = Estimate(np.diff(cuts), np.array(items), is_exact)
    return Blockwise(step, _replaced(given, pieces), estimate)


def _filled(
    schema: Schema, max_bytes: int, total: int, lengths: NDArray[Any]
) -> tuple[NDArray[np.int64], NDArray[np.int64], bool]:
    """Cut rows, whose `total` items are in proportion to `lengths`, into pieces of `max_bytes`.

    Returns where each piece ends, the items up to there, and whether the lengths were exact.
    """
    running = np.cumsum(lengths) * (total / (lengths.sum() or 1))
    sizes = _nbytes(schema, np.arange(1, len(lengths) + 1), running)
    ends = [0]
    while (start := ends[-1]) < len(sizes):
        room = max_bytes + (sizes[start - 1] if start else 0)
        ends.append(max(int(np.searchsorted(sizes, room, "right")), start + 1))
    stops = np.array(ends[1:])
    return stops, np.rint(running[stops - 1]).astype(np.int64), lengths.dtype.kind == "i"


def _longest(plans: Sequence[Plan]) -> Plan:
    """Return the operand whose row lengths best tell those of the result."""
    return max(plans, key=lambda plan: (plan.schema.ragged_axes > 0, plan.sizes.items.sum()))


def _replaced(given: Sequence[Any], plans: Sequence[Plan]) -> list[Any]:
    remaining = iter(plans)
    return [next(remaining) if isinstance(op, Plan | Chunk) else op for op in given]


def _spread(sizes: NDArray[Any], counts: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.repeat(np.ceil(sizes / counts).astype(np.int64), counts)


class _Subdivided(Plan):
    """Partition i of a plan in ``counts[i]`` pieces, whose rows only a task can tell.

    The pieces have equally many `windows`, if those are given; or else equally many items of
    `guide`, a plan with the same rows; or else equally many rows.
    """

    def __init__(
        self, source: Plan, counts: NDArray[np.int64], windows: Windows | None, guide: Plan | None
    ) -> None:
        items, total = _spread(source.sizes.items, counts), source.sizes.total_rows
        sizes = Sizes(
            None, items, is_guess=source.sizes.is_guess, row_total=None if windows else total
        )
        inputs = [Provenance.of("lengths", [guide.provenance], reads_values=False)] if guide else []
        super().__init__(
            source.name, (counts, windows), source.schema, sizes, copies=[source], inputs=inputs
        )
        self.row_estimate = _spread(source.row_estimate, counts)
        self.source, self.counts, self.windows, self.guide = source, counts, windows, guide
        largest = source.nbytes[counts > 1].max(initial=0)
        self._is_small = bool(largest <= _MAX_GROWTH * config.partition_bytes())
        self._firsts = lengths_to_splits(counts)
        self._exchanges: dict[Selection, Exchange] = {}

    def _widen(self, selection: Selection) -> Selection:
        return selection.all_rows

    def _make_call(self, index: int, selection: Selection) -> Call:
        partition = int(np.searchsorted(self._firsts, index, "right")) - 1
        if self._firsts[partition + 1] - self._firsts[partition] == 1:
            return self.source.call(partition, selection)
        if selection not in self._exchanges:
            token = token_of(self.token, selection.position, self._is_small)
            cut = functools.partial(self._cut, selection)
            self._exchanges[selection] = Exchange(self.name, token, cut, is_small=self._is_small)
        return self._exchanges[selection].received(index, senders=(partition,))

    def _cut(self, selection: Selection, partition: int) -> Call:
        chunk = self.source.call(partition, selection)
        guide = self.guide and self.guide.call(partition, SHAPE_ONLY)
        numbers = range(*self._firsts[partition : partition + 2].tolist())
        key = f"{self.name}-cut", self.token, partition, *selection.position
        return Call(key, _pieces, (numbers, self.windows, chunk, guide))


def _pieces(
    numbers: range, windows: Windows | None, chunk: Chunk, guide: Chunk | None
) -> Iterator[Pieces]:
    chunk, count = chunk.to("cpu"), len(numbers)
    if windows:
        return map(Pieces.whole, windows.stretches(chunk, count), numbers)
    # A row weighs one more than its length, so that empty rows spread out too.
    weights = np.arange(len(chunk) + 1) + (0 if guide is None else to_host(guide._value_splits()))
    splits = np.searchsorted(weights, np.linspace(0, weights[-1], count + 1))
    return iter([Pieces(chunk, splits, numbers.start)])
