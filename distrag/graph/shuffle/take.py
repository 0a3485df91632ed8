"""Take rows by row numbers that are in memory.

Each task reads the rows that it needs itself, unless the numbers are so scattered that the tasks
would read the same partitions over and over. Then the rows are gathered by an exchange.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, assemble, empty_chunk, join
from distrag.arrays.core.validation import row_positions
from distrag.arrays.steps import Step
from distrag.graph.plans import repartition
from distrag.graph.plans.base import Plan, Sizes, dashboard_name
from distrag.graph.plans.recipes import InMemory
from distrag.graph.plans.selection import RowIndices, Selection
from distrag.graph.runtime.calls import Call
from distrag.graph.runtime.tokens import content_of, token_of
from distrag.graph.shuffle.gather import are_few, coalesced, gather, ids_of
from distrag.kernels.gather import lengths_to_splits
from distrag.store import Depth

_MAX_READS_OF_A_PARTITION = 2  # on average. An exchange too reads each row twice.


def take(source: Plan, step: Step, index: Chunk, *bounds: Chunk) -> Plan:
    """Plan ``step(source, index, *bounds)``, which has one row for each row of `index`.

    `index` and `bounds` are in memory. `bounds`, if given, has a span to cut from each row taken.
    """
    wanted = _Wanted(source.resolved, step, join([index.to("cpu")]), bounds)
    return wanted.source.map_columns(functools.partial(Take, wanted=wanted))


class _Wanted:
    """The rows to take, and the partitions of the result. A table's columns share them."""

    def __init__(self, source: Plan, step: Step, index: Chunk, bounds: Sequence[Chunk]) -> None:
        self.source, self.step, self.bounds = source, step, bounds
        self.fills = step.options.get("allow_fill", False)
        rows = row_positions(index.values, int(source.divisions[-1]), allow_fill=self.fills)
        self.index, ends = (
            index._like(rows)._with_metadata(index._metadata),
            np.arange(len(index) + 1),
        )
        offsets = ends * sum(source.text_bytes.values())
        for column in source.columns:
            offsets = offsets + column.schema.nbytes(ends, self.items_before(column))
        self.cuts = repartition.choose_divisions(ends, offsets)
        is_sorted = bool(np.all(rows[1:] >= rows[:-1]))
        if len(rows) and not index.ragged_axes and is_sorted:
            # With sorted indices, no task need read more than one of the source's partitions.
            self.cuts = np.union1d(self.cuts, np.searchsorted(rows, source.divisions))
        self.is_scattered = not is_sorted and self._is_scattered()
        self.token = token_of(step, [content_of(chunk) for chunk in (index, *bounds)], self.cuts)

    def items_before(self, column: Plan) -> NDArray[np.int64]:
        """Estimate how many values of a column come before each row of the result."""
        items = _items(column, self.index.values, self.bounds)
        return np.asarray(lengths_to_splits(items)[self.index._value_splits()])

    @functools.cached_property
    def distinct(self) -> list[NDArray[np.int64]]:
        """The distinct rows that each partition of the result needs, in order."""
        starts = self.index._value_splits()[self.cuts].tolist()
        return [_distinct(self.index.values[a:b]) for a, b in itertools.pairwise(starts)]

    def gathered(self, column: Plan) -> Plan:
        """Return a plan whose partitions have the `distinct` rows of a column."""
        groups, ids = self._narrowing
        return gather(repartition.regrouped(column, groups, keeps_all_rows=False), ids)

    @functools.cached_property
    def _narrowing(self) -> tuple[list[list[tuple[int, range | RowIndices]]], Plan]:
        """Groups of the source's rows that anything needs, and the ids of `distinct` among them."""
        needed, (joined,) = _distinct(self.index.values), coalesced(self.source)
        cuts, old = np.unique(np.searchsorted(needed, joined.divisions)), self.source.divisions
        groups = [
            list(repartition.overlaps(old.tolist(), _as_rows(needed[start:stop])))
            for start, stop in itertools.pairwise(cuts.tolist())
        ]
        ids = [
            assemble(ids_of(np.searchsorted(needed, rows), cuts), (), {}) for rows in self.distinct
        ]
        return groups, InMemory("take", (self.token, cuts), ids)

    def _is_scattered(self) -> bool:
        if min(len(self.cuts) - 1, self.source.npartitions) <= _MAX_READS_OF_A_PARTITION:
            return False
        is_read = np.zeros(self.source.npartitions, bool)
        reads = 0
        for rows in self.distinct:
            is_touched = np.diff(np.searchsorted(rows, self.source.divisions)) > 0
            is_read, reads = is_read | is_touched, reads + int(is_touched.sum())
        return reads > _MAX_READS_OF_A_PARTITION * max(int(is_read.sum()), len(self.distinct))


class Take(Plan):
    """The wanted rows of one column."""

    def __init__(self, source: Plan, wanted: _Wanted) -> None:
        self._source, self._wanted, step = source, wanted, wanted.step
        self._whole = repartition.with_divisions(source, [0, int(source.divisions[-1])])
        nothing = (chunk._rows(range(0)) for chunk in (wanted.index, *wanted.bounds))
        schema = step(empty_chunk(source.schema), *nothing).schema
        items = np.diff(wanted.items_before(source)[wanted.cuts])
        sizes = Sizes(np.diff(wanted.cuts), items, is_guess=source.sizes.is_guess)
        name, sizes = (
            f"{source.name}-{dashboard_name(step.function)}",
            sizes.of_the_same_rows(schema),
        )
        copies, inputs = ([], [source]) if wanted.bounds or wanted.fills else ([source], [])
        super().__init__(name, wanted.token, schema, sizes, copies=copies, inputs=inputs)

    def _widen(self, selection: Selection) -> Selection:
        is_direct = not self._wanted.is_scattered or are_few(selection)
        return selection if is_direct else selection.all_rows

    def _make_call(self, index: int, selection: Selection) -> Call:
        span, rows = range(*self.divisions[index : index + 2]), Selection(rows=selection.rows)
        chunks = self._wanted.index, *self._wanted.bounds
        wanted, *bounds = (rows.of(chunk._rows(span)) for chunk in chunks)
        distinct = _distinct(wanted.values)
        if not (bounds or wanted.ragged_axes) and np.array_equal(distinct, wanted.values):
            return self._fetch(index, distinct, selection)
        # Fetch each distinct row once, and then run the step with indices into those rows.
        fields = selection.unshared
        if bounds:
            fields = fields._replace(depth=max(fields.depth, Depth.SHAPE))
        if wanted.ragged_axes:
            fields = fields._replace(row_attrs=())
        local = wanted._like(
            np.where(wanted.values < 0, -1, np.searchsorted(distinct, wanted.values))
        )
        rest, fetched = selection._replace(rows=None), self._fetch(index, distinct, fields)
        step = self._wanted.step
        return self._new_call(index, selection, _apply, step, rest, fetched, local, *bounds)

    def _fetch(self, index: int, distinct: NDArray[np.int64], selection: Selection) -> Call:
        """Return the call that gives the distinct rows which a selection of a partition needs."""
        if self._wanted.is_scattered and selection.rows is None:
            return self._gathered.call(index, selection)
        return self._whole.call(0, selection._replace(rows=RowIndices.of(distinct)))

    @functools.cached_property
    def _gathered(self) -> Plan:
        return self._wanted.gathered(self._source)


def _distinct(rows: NDArray[np.int64]) -> NDArray[np.int64]:
    ordered = np.sort(rows[rows >= 0])
    return ordered[np.diff(ordered, prepend=-1) > 0]


def _as_rows(rows: NDArray[np.int64]) -> range | RowIndices:
    """Return ascending row numbers as a range, if they have no gaps."""
    first, last = rows[[0, -1]].tolist()
    return range(first, last + 1) if last - first < len(rows) else RowIndices.of(rows)


def _items(source: Plan, rows: NDArray[np.int64], bounds: Sequence[Chunk]) -> NDArray[np.int64]:
    """Estimate, without reading anything, how many values each index brings into its task."""
    typical = -(-source.sizes.items // np.maximum(np.diff(source.divisions), 1))
    partitions = np.searchsorted(source.divisions, np.maximum(rows, 0), "right") - 1
    items = typical[partitions.clip(max=len(typical) - 1)]
    for given in bounds:  # Consecutive spans of one row share its read.
        _, starts, stops = given.values.T
        items = np.where(np.diff(rows, prepend=-1) != 0, items, 0) + np.maximum(stops - starts, 0)
    return np.asarray(items)


def _apply(step: Step, selection: Selection, *operands: Chunk) -> Chunk:
    return selection.of(step(*operands))
