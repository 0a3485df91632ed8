"""Take rows by index. Each task reads the rows that it needs itself, so nothing is shuffled."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, empty_chunk, join
from distrag.arrays.core.validation import row_positions
from distrag.arrays.steps import Step
from distrag.graph.plans import repartition
from distrag.graph.plans.base import Plan, Sizes, dashboard_name
from distrag.graph.plans.selection import RowIndices, Selection
from distrag.graph.runtime.calls import Call
from distrag.graph.runtime.tokens import content_of
from distrag.kernels.gather import lengths_to_splits
from distrag.store import Depth


class Take(Plan):
    """The result of ``step(source, index, *bounds)``, which has one row for each row of `index`.

    `index` and `bounds` are in memory. `bounds`, if given, has a span to cut from each row taken.
    """

    def __init__(self, source: Plan, step: Step, index: Chunk, *bounds: Chunk) -> None:
        source, index = source.resolved, join([index.to("cpu")])
        count, allow_fill = int(source.divisions[-1]), step.options.get("allow_fill", False)
        self._index = index._like(row_positions(index.values, count, allow_fill=allow_fill))
        self._step, self._bounds = step, bounds
        self._whole = repartition.with_divisions(source, [0, count])
        schema = step(
            empty_chunk(source.schema), *(c._rows(range(0)) for c in (index, *bounds))
        ).schema
        items = lengths_to_splits(_items(source, self._index.values, bounds))[index._value_splits()]
        ends = np.arange(len(index) + 1)
        cuts = repartition.choose_divisions(ends, schema.nbytes(ends, items))
        rows = self._index.values
        if len(rows) and not index.ragged_axes and np.all(rows[1:] >= rows[:-1]):
            # With sorted indices, no task need read more than one of the source's partitions.
            cuts = np.union1d(cuts, np.searchsorted(rows, source.divisions))
        sizes = Sizes(np.diff(cuts), np.diff(items[cuts]), is_guess=source.sizes.is_guess)
        content = [content_of(chunk) for chunk in (index, *bounds)]
        name = f"{source.name}-{dashboard_name(step.function)}"
        sizes = sizes.of_the_same_rows(schema)
        copies, inputs = ([], [source]) if bounds or allow_fill else ([source], [])
        super().__init__(name, (step, content, cuts), schema, sizes, copies=copies, inputs=inputs)

    def _make_call(self, index: int, selection: Selection) -> Call:
        span, rows = range(*self.divisions[index : index + 2]), Selection(rows=selection.rows)
        wanted, *bounds = (rows.of(chunk._rows(span)) for chunk in (self._index, *self._bounds))
        distinct = np.unique(wanted.values[wanted.values >= 0])
        picked = selection._replace(rows=RowIndices.of(distinct))
        if not (bounds or wanted.ragged_axes) and np.array_equal(distinct, wanted.values):
            return self._whole.call(0, picked)
        # Fetch each distinct row once, and then run the step with indices into those rows.
        picked = picked.unshared
        if bounds:
            picked = picked._replace(depth=max(picked.depth, Depth.SHAPE))
        if wanted.ragged_axes:
            picked = picked._replace(row_attrs=())
        local = wanted._like(
            np.where(wanted.values < 0, -1, np.searchsorted(distinct, wanted.values))
        )
        rest, fetched = selection._replace(rows=None), self._whole.call(0, picked)
        return self._new_call(index, selection, _apply, self._step, rest, fetched, local, *bounds)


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
