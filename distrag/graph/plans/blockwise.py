"""Lifting a step to partitions, reading no more than its result needs.

Values and attributes travel apart. Every operand is asked for without attributes, so all steps on
a partition share one read and one upload, whichever attributes each of them carries.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk
from distrag.arrays.core import error_labels
from distrag.arrays.steps import Effect, Step
from distrag.arrays.steps.checks import require_fit
from distrag.device import memory_bytes, resolve_device
from distrag.graph.plans.base import Plan, Sizes, dashboard_name
from distrag.graph.plans.operands import Operands
from distrag.graph.plans.selection import EVERYTHING, RowIndices, Selection
from distrag.graph.runtime import config
from distrag.graph.runtime.calls import Call, Fusion, identity
from distrag.graph.runtime.tokens import token_of
from distrag.store import Depth

_TO_DEPTH = {depth: Selection(depth=depth).of for depth in Depth}


class Blockwise(Plan):
    """A step on each partition of its operands."""

    def __init__(self, step: Step, given: Sequence[Any]) -> None:
        self._action, self._operands = step, Operands(given)
        first, effect = self._operands.first, step.effect
        with np.errstate(all="ignore"):
            schema = step(*self._operands.samples()).schema
        if not effect.keeps_rows:
            sizes = Sizes(None, first.sizes.items, is_guess=first.sizes.is_guess)
        else:
            sizes = first.sizes if effect is Effect.VALUES else first.sizes.of_the_same_rows(schema)
        name = f"{first.name}-{dashboard_name(step.function)}"
        identity, inputs = (step, self._operands.identity), self._operands.inputs
        super().__init__(name, identity, schema, sizes, inputs=inputs)
        if effect.keeps_rows:
            self.lineage = first.lineage
        elif effect is Effect.FILTER:
            (mask,) = self._operands.plans[1:]
            self.lineage, self.has_codes = token_of(first.lineage, mask.token), first.has_codes
            mask.require_repeatable()
        if effect is Effect.MEASURE:
            self.values_from = frozenset()
        elif len(plans := self._operands.plans) == len(inputs):
            self.values_from = frozenset().union(*(plan.values_from for plan in plans))
        self.is_summary = effect is Effect.SUMMARY or all(
            p.is_summary for p in self._operands.plans
        )

    def _measure(self) -> NDArray[np.int64]:
        if self._action.effect.keeps_rows and not self.schema.ragged_axes:
            # All results for the same rows then share one run of their source.
            return np.diff(self._operands.first.resolved.divisions)[:, None]
        return super()._measure()

    def _row_items(self, index: int) -> NDArray[Any]:
        if self._action.effect is Effect.VALUES:
            return self._operands.first.row_items(index)
        return super()._row_items(index)

    def _make_call(self, index: int, selection: Selection) -> Call:
        effect, first = self._action.effect, self._operands.first
        if not effect.keeps_rows and selection != selection.fields:
            return self._select_after(index, selection, selection.fields)
        if selection.share and not (effect is Effect.VALUES and len(self._operands.plans) == 1):
            return self._select_after(index, selection, selection.unshared)
        if selection.depth is not Depth.ATTRS and selection.row_attrs != () and self._attr_names:
            values = self.call(index, selection.with_attrs(()))
            attrs = self.call(index, selection.to_depth(Depth.ATTRS))
            return self._step(index, selection, _with_attrs_of, values, attrs)

        wants_lists = selection.depth is Depth.SHAPE and self.schema.ragged_axes
        if selection.depth is Depth.VALUES:
            depth = Depth.SHAPE if effect is Effect.MEASURE else Depth.VALUES
        elif effect is Effect.VALUES:  # the first operand has the same lists and attributes
            return first.call(index, selection)
        elif effect.keeps_rows and not wants_lists:  # it has the same attributes
            return first.call(index, selection.to_depth(Depth.ATTRS))
        elif effect in (Effect.SUMMARY, Effect.ROWWISE):  # the lists may depend on the values
            return self._select_after(index, selection, selection.to_depth(Depth.VALUES))
        else:  # the step runs on values with no channels
            depth = Depth.ATTRS if effect is Effect.FILTER and not wants_lists else Depth.SHAPE
        others = Selection(selection.rows, selection.share, row_attrs=())
        arguments = self._operands.arguments(
            index,
            others.to_depth(depth) if effect is Effect.JOIN else others,
            first=selection.to_depth(depth),
            wrap=on_device,
        )
        function = InPartition.of(first, index, self._action, selection, _TO_DEPTH[selection.depth])
        return self._step(index, selection, function, *arguments)


@dataclass(slots=True)
class InPartition:
    """A function on one partition, whose errors name rows by their numbers in the collection."""

    function: Callable[..., Any]
    index: int
    rows: range | NDArray[np.int64] | None
    afterwards: Callable[[Any], Any] = identity

    @classmethod
    def of(
        cls,
        plan: Plan,
        index: int,
        function: Callable[..., Any],
        selection: Selection = EVERYTHING,
        afterwards: Callable[[Any], Any] = identity,
    ) -> InPartition:
        """Wrap a function that gets a selection of a plan's partition."""
        if plan.sizes.rows is None or selection.share:
            return cls(function, index, None, afterwards)
        start, stop = plan.divisions[index : index + 2].tolist()
        rows = range(start, stop) if selection.rows is None else selection.rows
        if isinstance(rows, RowIndices):
            return cls(function, index, start + rows.numbers, afterwards)
        shift = 0 if selection.rows is None else start
        shifted = range(rows.start + shift, rows.stop + shift, rows.step)
        return cls(function, index, shifted, afterwards)

    def __call__(self, *operands: Any) -> Any:
        """Call the function, and `afterwards` on its result."""
        with error_labels.in_partition(self.index, self.rows):
            return self.afterwards(self.function(*operands))


def on_device(call: Call) -> Call:
    """Return the call that brings a call's chunk to the worker's device."""
    if isinstance(call.function, InPartition):
        return call
    return call.then("upload", _upload, Fusion.ORIGIN)


def _upload(chunk: Chunk) -> Chunk:
    device, size = resolve_device(config.device()), chunk.values.nbytes
    if device != chunk.device and size > memory_bytes(device):
        require_fit(chunk, size // len(chunk.values), device)
    return chunk.to(config.device())


def _with_attrs_of(chunk: Chunk, labels: Chunk) -> Chunk:
    return chunk._labelled(labels.row_attrs)
