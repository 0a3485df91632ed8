"""Slice, repartition, align and concatenate: plans whose partitions are pieces of other ones."""

from __future__ import annotations

import bisect
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from dask.utils import format_bytes
from numpy.typing import NDArray

from distrag.arrays import Chunk, Schema, join
from distrag.arrays.core.schema import joined_schema
from distrag.arrays.core.validation import at_least
from distrag.graph.plans.base import Plan, Sizes, descend
from distrag.graph.plans.recipes import Empty
from distrag.graph.plans.selection import RowIndices, Rows, Selection, numbers_of
from distrag.graph.runtime import config
from distrag.graph.runtime.calls import Call
from distrag.store.limits import MAX_PARTITIONS


class Piece(NamedTuple):
    """Some rows of one partition of a plan. If `rows` is None, the whole partition."""

    plan: Plan
    partition: int
    rows: Rows | None = None

    @property
    def row_count(self) -> int | None:
        """The number of rows, if it is known."""
        if self.rows is not None:
            return len(self.rows)
        return None if self.plan.sizes.rows is None else int(self.plan.sizes.rows[self.partition])

    @property
    def row_estimate(self) -> int:
        """The number of rows, or an estimate if that is unknown."""
        return int(self.plan.row_estimate[self.partition]) if self.rows is None else len(self.rows)

    @property
    def items(self) -> int:
        """An estimate of the number of values."""
        whole = Piece(self.plan, self.partition)
        items = int(self.plan.sizes.items[self.partition])
        return items if self.rows is None else items * len(self.rows) // (whole.row_count or 1)

    def narrowed(self, rows: Rows) -> Piece:
        """Return a smaller piece. `rows` are numbered within this piece."""
        if rows == range(self.row_count or 0):
            return self
        if isinstance(self.rows, range) and isinstance(rows, range):
            first, step = self.rows[rows.start], self.rows.step * rows.step
            rows = range(first, first + step * len(rows), step)
        elif self.rows is not None:
            rows = RowIndices.of(numbers_of(self.rows)[numbers_of(rows)])
        return self._replace(rows=rows)


class Repartition(Plan):
    """Each partition joins one group of pieces of the `sources`. A group may be empty.

    If there are several sources, the pieces must be all their partitions, in order.
    """

    def __init__(
        self,
        name: str,
        sources: Sequence[Plan],
        groups: Sequence[Sequence[Piece]],
        *,
        total_is_exact: bool,
    ) -> None:
        schema = joined_schema([s.schema for s in sources]) if sources[1:] else sources[0].schema
        counts = [[piece.row_count for piece in group] for group in groups]
        rows = None
        if not any(None in group for group in counts):
            rows = np.array([sum(filter(None, group)) for group in counts], np.int64)
        items = np.array([sum(piece.items for piece in group) for group in groups], np.int64)
        identity = repr([[(p.partition, p.rows) for p in group] for group in groups])
        is_guess = any(piece.plan.sizes.is_guess for group in groups for piece in group)
        sizes = Sizes(rows, items, total_is_exact, is_guess, _size_table(schema, groups))
        super().__init__(name, identity, schema, sizes, copies=sources)
        self._groups = groups
        self.is_like_previous[1:] = list(itertools.starmap(_follows, itertools.pairwise(groups)))
        if rows is None:
            self.row_estimate = np.array([sum(p.row_estimate for p in group) for group in groups])

    def _stored_values(self, index: int) -> Any:
        piece = self._whole_piece(index)
        return piece and descend(piece.plan._stored_values, piece.partition)

    def _stored_attr(self, index: int, name: str) -> Any:
        piece = self._whole_piece(index)
        return piece and descend(piece.plan._stored_attr, piece.partition, name)

    def _whole_piece(self, index: int) -> Piece | None:
        """Return a partition's piece, if it has only one and that is a whole partition."""
        group = self._groups[index]
        return group[0] if len(group) == 1 and group[0].rows is None else None

    def _row_items(self, index: int) -> Call:
        pieces = self._groups[index]
        lengths = (piece.plan.row_items(piece.partition) for piece in pieces)
        return self._row_items_call(index, _picked, [piece.rows for piece in pieces], *lengths)

    def _widen(self, selection: Selection) -> Selection:
        if selection.rows is not None and self.sizes.rows is None:
            return selection.all_rows  # There is no telling which piece has which rows.
        return selection

    def _make_call(self, index: int, selection: Selection) -> Call:
        pieces = self._groups[index]
        if selection.rows is not None:
            divisions = [0, *itertools.accumulate(piece.row_count or 0 for piece in pieces)]
            pieces = [pieces[i].narrowed(rows) for i, rows in overlaps(divisions, selection.rows)]
        if len(pieces) <= 1:
            plan, partition, rows = pieces[0] if pieces else Piece(self._empty, 0)
            return plan.call(partition, selection._replace(rows=rows))
        chunks = [
            p.plan.call(p.partition, selection.unshared._replace(rows=p.rows)) for p in pieces
        ]
        return self._new_call(index, selection, _join, selection._replace(rows=None), *chunks)

    @functools.cached_property
    def _empty(self) -> Plan:
        return Empty(self.schema)


class FixedDivisions(Plan):
    """Hides how a plan's work was divided, which depends on the size of the cluster.

    The result's divisions and signature are the same on any cluster, so a write of it can resume on
    more workers or on fewer. `identity` and `inputs` describe the result, and not `source`.
    """

    def __init__(
        self, source: Plan, identity: object, divisions: Sequence[int], inputs: Sequence[Plan]
    ) -> None:
        self._source = with_divisions(source, divisions)
        identity, sizes = (identity, divisions), self._source.sizes
        super().__init__(source.name, identity, source.schema, sizes, inputs=inputs)

    def _make_call(self, index: int, selection: Selection) -> Call:
        return self._source.call(index, selection)


def slice_rows(plan: Plan, index: slice) -> Plan:
    """Keep a slice of the rows. Partitions are trimmed or dropped, and never joined."""
    plan = plan.resolved
    divisions = plan.divisions.tolist()
    kept = list(overlaps(divisions, range(divisions[-1])[index]))
    return regrouped(plan, [[piece] for piece in kept] or [[]], keeps_all_rows=False)


def with_divisions(plan: Plan, divisions: Sequence[int] | NDArray[np.int64]) -> Plan:
    """Cut the rows at `divisions`, which rise from 0 to the number of rows."""
    plan = plan.resolved
    old, new = plan.divisions.tolist(), [int(cut) for cut in divisions]
    if old == new:
        return plan
    groups = [list(overlaps(old, range(start, stop))) for start, stop in itertools.pairwise(new)]
    return regrouped(plan, groups, keeps_all_rows=True)


def regrouped(
    plan: Plan, groups: Sequence[Sequence[tuple[int, Rows]]], *, keeps_all_rows: bool
) -> Plan:
    """Make a partition of each group of (partition, rows) of a resolved plan."""

    def regroup(column: Plan) -> Plan:
        pieces = [[Piece(column, at).narrowed(rows) for at, rows in group] for group in groups]
        is_exact = column.sizes.total_is_exact and (keeps_all_rows or not column.schema.ragged_axes)
        return Repartition(column.name, [column], pieces, total_is_exact=is_exact)

    return plan.map_columns(regroup)


def concatenate(plans: Sequence[Plan]) -> Plan:
    """Put the partitions of several plans one after another."""
    groups = [[Piece(plan, index)] for plan in plans for index in range(plan.npartitions)]
    is_exact = all(plan.sizes.total_is_exact for plan in plans)
    return Repartition("concatenate", plans, groups, total_is_exact=is_exact)


def pick_partitions(plan: Plan, groups: Sequence[Sequence[int]]) -> Plan:
    """Make a partition of each group of whole partitions. Sizes may be unknown."""

    def pick(column: Plan) -> Plan:
        pieces = [[Piece(column, index) for index in group] for group in groups]
        is_exact = column.sizes.table is not None
        return Repartition(column.name, [column], pieces or [[]], total_is_exact=is_exact)

    return plan.map_columns(pick)


def align(plans: Sequence[Plan]) -> list[Plan]:
    """Give plans the same divisions: the union of theirs. Raises if their row counts differ."""
    if all(plan.row_token == plans[0].row_token for plan in plans):
        return list(plans)
    plans = [plan.resolved for plan in plans]
    counts = [int(plan.divisions[-1]) for plan in plans]
    if len(set(counts)) > 1:
        raise ValueError(
            f"Expected operands with equally many rows, got {' and '.join(map(str, counts))}."
        )
    if all(np.array_equal(plan.divisions, plans[0].divisions) for plan in plans):
        return plans
    cuts = np.unique(np.concatenate([plan.divisions for plan in plans]))
    return [with_divisions(plan, cuts if len(cuts) > 1 else [0, 0]) for plan in plans]


def choose_divisions(
    rows: NDArray[np.int64],
    byte_offsets: NDArray[Any],
    *,
    npartitions: int | None = None,
    partition_size: int | str | None = None,
    divisions: Sequence[int] | None = None,
) -> NDArray[np.int64]:
    """Return divisions that give partitions of about equal size, or check the user's `divisions`.

    `rows` are row numbers that rise from 0 to the number of rows, and `byte_offsets` are the bytes
    before each of them. No partition is empty, unless more are asked for than there are rows.
    """
    if sum(option is not None for option in (npartitions, partition_size, divisions)) > 1:
        raise ValueError("Expected only one of npartitions, partition_size and divisions.")
    total_rows, total_bytes = int(rows[-1]), int(byte_offsets[-1])
    if divisions is not None:
        cuts = np.array([operator.index(cut) for cut in divisions], np.int64)
        if len(cuts) < 2 or cuts[0] != 0 or cuts[-1] != total_rows or np.any(np.diff(cuts) < 0):
            raise ValueError(
                f"Expected divisions that rise from 0 to the number of rows, {total_rows}, "
                f"got {cuts}."
            )
        return cuts
    if npartitions is None:
        count = -(-total_bytes // config.partition_bytes(partition_size))
        npartitions = max(min(count, total_rows), 1)
    npartitions = at_least(1, npartitions, "npartitions")
    if npartitions > MAX_PARTITIONS:
        raise ValueError(
            f"Expected at most {MAX_PARTITIONS:,} partitions, but {total_rows:,} rows of "
            f"{format_bytes(total_bytes)} would have {npartitions:,}. Make them larger."
        )
    steps = np.arange(npartitions + 1)
    if npartitions >= total_rows or not total_bytes:
        return steps * total_rows // npartitions
    cuts = np.rint(np.interp(steps * (total_bytes / npartitions), byte_offsets, rows))
    # Around a very long row several cuts coincide; push them apart.
    slack = np.clip(cuts.astype(np.int64) - steps, 0, total_rows - npartitions)
    slack[0], slack[-1] = 0, total_rows - npartitions
    return np.maximum.accumulate(slack) + steps


def _follows(before: Sequence[Piece], group: Sequence[Piece]) -> bool:
    """Tell whether two groups are whole partitions of one plan, which it computes alike."""
    if len(before) != 1 or len(group) != 1:
        return False
    plan, partition, rows = group[0]
    is_next = rows is None and before[0].rows is None and before[0][:2] == (plan, partition - 1)
    return is_next and bool(plan.is_like_previous[partition])


def _picked(rows: Sequence[Rows | None], *arrays: NDArray[Any]) -> NDArray[Any]:
    """Join some rows of each array."""
    picks = (a if r is None else a[numbers_of(r)] for r, a in zip(rows, arrays, strict=True))
    return np.concatenate([[], *picks])


def _size_table(schema: Schema, groups: Sequence[Sequence[Piece]]) -> NDArray[np.int64] | None:
    """Return exact sizes if every piece is a whole partition whose sizes are known."""
    table = np.zeros((len(groups), schema.ragged_axes + 1), np.int64)
    for index, group in enumerate(groups):
        for plan, partition, rows in group:
            if rows is not None or plan.sizes.table is None:
                return None
            table[index] += plan.sizes.table[partition]
    return table


def overlaps(divisions: Sequence[int], rows: Rows) -> Iterator[tuple[int, Rows]]:
    """Yield each partition that has some of `rows`, with those rows numbered within it."""
    if isinstance(rows, RowIndices):
        owners = np.searchsorted(divisions, rows.numbers, side="right") - 1
        cuts = np.flatnonzero(np.diff(owners, prepend=-1, append=-1)).tolist()
        for start, stop in itertools.pairwise(cuts):
            yield (
                int(owners[start]),
                RowIndices.of(rows.numbers[start:stop] - divisions[owners[start]]),
            )
        return
    while rows:
        index = bisect.bisect_right(divisions, rows.start) - 1
        start = divisions[index]
        end = divisions[index + 1] if rows.step > 0 else start - 1
        inside = rows[: len(range(rows.start, end, rows.step))]
        yield index, range(inside.start - start, inside.stop - start, inside.step)
        rows = rows[len(inside) :]


def _join(rest: Selection, *chunks: Chunk) -> Chunk:
    return rest.of(join_on_one_device(*chunks))


def join_on_one_device(*chunks: Chunk) -> Chunk:
    """Join chunks on the device of the first. A single chunk is not copied."""
    return join([chunk.to(chunks[0].device) for chunk in chunks]) if chunks[1:] else chunks[0]
