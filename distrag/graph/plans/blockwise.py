"""Run a step on each partition, reading no more of its operands than the result needs.

Values and attributes are computed by separate calls, and joined at the end. Every step therefore
asks its operands for values alone, and all steps on a partition share one read and one upload.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, Schema
from distrag.arrays.core import error_labels
from distrag.arrays.steps import Effect, Step
from distrag.arrays.steps.checks import require_fit
from distrag.arrays.steps.framing import Windows
from distrag.device import memory_bytes, resolve_device
from distrag.graph.plans.base import Plan, Sizes, dashboard_name
from distrag.graph.plans.operands import Operands
from distrag.graph.plans.selection import EVERYTHING, RowIndices, Rows, Selection
from distrag.graph.runtime import config
from distrag.graph.runtime.calls import Call, Entry, Fusion, identity
from distrag.store import Depth

_ATTRS, _SHAPE, _VALUES = _DEPTHS = Depth.ATTRS, Depth.SHAPE, Depth.VALUES

# How deeply a step must read its first operand to give each depth of its result. None means that
# the step need not run, because the operand has the same thing. Short of VALUES, a step runs on
# placeholder values with no channels.
_OPERAND_DEPTHS: dict[Effect, dict[Depth, Depth | None]] = {
    Effect.VALUES: {_ATTRS: None, _SHAPE: None, _VALUES: _VALUES},
    Effect.LISTS: {_ATTRS: None, _SHAPE: _SHAPE, _VALUES: _VALUES},
    Effect.JOIN: {_ATTRS: None, _SHAPE: _SHAPE, _VALUES: _VALUES},
    Effect.MEASURE: {_ATTRS: None, _SHAPE: _SHAPE, _VALUES: _SHAPE},
    Effect.SUMMARY: {_ATTRS: None, _SHAPE: _VALUES, _VALUES: _VALUES},
    Effect.ROWWISE: {_ATTRS: None, _SHAPE: _VALUES, _VALUES: _VALUES},
    Effect.FILTER: {_ATTRS: _ATTRS, _SHAPE: _SHAPE, _VALUES: _VALUES},
    Effect.ROWS: {_ATTRS: _SHAPE, _SHAPE: _SHAPE, _VALUES: _VALUES},
}
_TRIM_TO_DEPTH = {depth: Selection(depth=depth).of for depth in _DEPTHS}


class Estimate(NamedTuple):
    """The number of rows and of innermost items in each partition of a step's result."""

    rows: NDArray[np.int64]
    items: NDArray[np.int64]
    is_exact: bool = False
    """Whether both are exact, and there is no axis between them."""


class Blockwise(Plan):
    """A step, applied to matching partitions of its operands.

    A caller that knows the result's size better than the operands tell it gives an `estimate`.
    """

    _treats_partitions_alike = True

    def __init__(self, step: Step, given: Sequence[Any], estimate: Estimate | None = None) -> None:
        self._step, self.operands = step, Operands(given)
        first, effect = self.operands.first, step.effect
        with np.errstate(all="ignore"):
            schema = step(*self.operands.samples()).schema
        rows, items, is_exact = estimate or _estimate(step, schema, self.operands.plans)
        sizes = replace(first.sizes, items=items)
        if is_exact:
            sizes = Sizes.exactly(np.stack([rows, items], axis=1))
        elif not effect.keeps_rows:
            sizes = sizes.with_unknown_rows()
        elif effect is not Effect.VALUES:
            sizes = sizes.of_the_same_rows(schema)
        copies, inputs = [], self.operands.inputs
        if effect is Effect.FILTER:
            copies, inputs = [first], inputs[1:]
            if isinstance(mask := given[1], Plan):
                mask.provenance.require_repeatable()
        name = f"{first.name}-{dashboard_name(step.function)}"
        identity = step, self.operands.identity
        super().__init__(name, identity, schema, sizes, copies=copies, inputs=inputs, effect=effect)
        if sizes.rows is None:
            self.row_estimate = rows

    def _measure(self) -> NDArray[np.int64]:
        if self._step.effect.keeps_rows and not self.schema.ragged_axes:
            # The operand is measured instead, so that all results of the same rows share one run.
            return np.diff(self.operands.first.resolved.divisions)[:, None]
        return super()._measure()

    def _row_items(self, index: int) -> Call:
        first = self.operands.first
        if self._step.effect is Effect.VALUES:
            return first.row_items(index)
        if self._step.growth and self.schema.ragged_axes:
            scale = Entry(_ratio, (self.sizes.items, first.sizes.items), index)
            return self._row_items_call(index, np.multiply, first.row_items(index), scale)
        return super()._row_items(index)

    def _widen(self, selection: Selection) -> Selection:
        effect = self._step.effect
        if not effect.keeps_rows:  # A row number of the result means nothing to the operands.
            selection = selection.all_rows
        elif effect is not Effect.VALUES or len(self.operands.plans) > 1:
            selection = selection.unshared  # Each operand would cut its share at other rows.
        if self._operand_depth(selection) is _VALUES:
            return selection.to_depth(_VALUES)
        return selection

    def _make_call(self, index: int, selection: Selection) -> Call:
        if selection.depth is _ATTRS or selection.row_attrs == () or not self.attr_names:
            return self._apply_step(index, selection)
        values = self._annotated(self._apply_step(index, selection.with_attrs(())))
        attrs = self._annotated(self._apply_step(index, selection.to_depth(_ATTRS)))
        return self._new_call(index, selection, with_attrs_of, values, attrs)

    def _operand_depth(self, selection: Selection) -> Depth | None:
        depths = _OPERAND_DEPTHS[self._step.effect]
        if selection.depth is _SHAPE and not self.schema.ragged_axes:
            return depths[_ATTRS]  # A dense result has no row splits.
        return depths[selection.depth]

    def _apply_step(self, index: int, selection: Selection) -> Call:
        first, depth = self.operands.first, self._operand_depth(selection)
        if depth is None:
            is_dense = not self.schema.ragged_axes
            return first.call(index, selection.to_depth(_ATTRS) if is_dense else selection)
        others = Selection(selection.rows, selection.share, row_attrs=())
        if self._step.effect is Effect.JOIN:
            others = others.to_depth(depth)
        arguments = self.operands.arguments(
            index, others, first=selection.to_depth(depth), wrap=on_device
        )
        function = InPartition(self._step, _TRIM_TO_DEPTH[selection.depth])
        place = place_of(first, index, selection)
        call = self._new_call(index, selection, function, place, *arguments)
        return replace(call, fusion=Fusion.ONCE) if self._step.is_shared else call


def items_on(axis: int, plan: Plan) -> NDArray[Any]:
    """Estimate each partition's number of items on axis 0 or on a ragged axis."""
    if plan.sizes.table is not None:
        return plan.sizes.table[:, axis]
    if axis in (0, plan.schema.ragged_axes):
        return plan.sizes.items if axis else plan.row_estimate
    # Assume that the lists are equally long on all axes.
    per_row = plan.sizes.items / np.maximum(plan.row_estimate, 1)
    return np.asarray(plan.row_estimate * per_row ** (axis / plan.schema.ragged_axes))


def _estimate(step: Step, schema: Schema, operands: Sequence[Plan]) -> Estimate:
    """Estimate the rows and the items in each partition of a step's result, reading nothing."""
    first, effect, growth = operands[0], step.effect, step.growth
    rows, axes = first.row_estimate, schema.ragged_axes
    items: Any = first.sizes.items
    if isinstance(growth, Windows):
        length = items_on(1, first)
        # The mean length hides long rows, so at least as many items are taken to stay as can.
        counts = rows * growth.counts(length / np.maximum(rows, 1))
        rows = np.ceil(np.maximum(counts, length / max(growth.size, growth.step))).astype(np.int64)
        items = rows * growth.size * (items / np.maximum(length, 1))
    elif effect is Effect.VALUES or not effect.keeps_rows:
        return Estimate(rows, items)
    elif not axes:
        items = rows
    elif growth is not None:
        items = items * growth
    elif effect is Effect.JOIN:
        items = sum(plan.sizes.items for plan in operands)
    elif axes < first.schema.ragged_axes and effect is not Effect.LISTS:
        items = items_on(axes, first)
    elif others := [plan.sizes.items for plan in operands[1:] if plan.schema.ragged_axes]:
        items = np.max([items, *others], axis=0)  # A ragged index or operand may repeat items.
    elif effect is Effect.ROWWISE:
        # Assume that a row keeps all its values, as if it had no padding or zeros.
        items = items * (math.prod(first.schema.dense_shape) / (math.prod(schema.dense_shape) or 1))
    return Estimate(rows, np.ceil(items).astype(np.int64))


def _ratio(after: int, before: int) -> float:
    return after / max(before, 1)


class Place(NamedTuple):
    """Where some rows are in their collection."""

    partition: int
    rows: range | NDArray[np.int64] | None = None
    """The collection's number for each row, or None if that is unknown."""


def place_of(plan: Plan, index: int, selection: Selection = EVERYTHING) -> Entry:
    """Return the `Place` of a selection of one of a plan's partitions, as an argument."""
    partitions = range(plan.npartitions)
    if plan.sizes.rows is None or selection.share:
        return Entry(Place, (partitions,), index)
    columns = partitions, plan.divisions, plan.sizes.rows
    return Entry(functools.partial(_place, selection.rows), columns, index)


def _place(rows: Rows | None, partition: int, first: int, count: int) -> Place:
    if isinstance(rows, RowIndices):
        return Place(partition, first + rows.numbers)
    rows = range(count) if rows is None else rows
    return Place(partition, range(first + rows.start, first + rows.stop, rows.step))


@dataclass(slots=True)
class InPartition:
    """Wraps a function of one partition, so that its errors number rows as the collection does."""

    function: Callable[..., Any]
    afterwards: Callable[[Any], Any] = identity

    def __call__(self, place: Place, *operands: Any) -> Any:
        """Call the function, and then `afterwards` on its result."""
        with error_labels.in_partition(*place):
            return self.afterwards(self.function(*operands))


def on_device(call: Call) -> Call:
    """Return a call that gives the same chunk on the worker's device."""
    if isinstance(call.function, InPartition):  # A step's result is there already.
        return call
    return call.then("upload", _upload, Fusion.UPLOAD)


def _upload(chunk: Chunk) -> Chunk:
    device, size = resolve_device(config.device()), chunk.values.nbytes
    if device != chunk.device and size > memory_bytes(device):
        require_fit(chunk, size // len(chunk.values), device)
    return chunk.to(config.device())


def with_attrs_of(chunk: Chunk, labels: Chunk) -> Chunk:
    """Return a chunk with the attributes of another."""
    return chunk._labelled(labels.row_attrs)
