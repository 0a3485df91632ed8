"""Prepare the operands of a function that runs on each partition.

Operands that have rows are aligned, so that their partitions match. Any other operand is passed
whole to every call.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.sizeof import sizeof

from distrag.arrays import Chunk, Schema, empty_rows, join
from distrag.arrays.core.attrs.keys import require_same_keys
from distrag.arrays.core.attrs.mapping import Attrs
from distrag.arrays.core.attrs.pandas_input import KEY_NAMES
from distrag.arrays.steps import Attr
from distrag.device import is_array, to_host
from distrag.graph.plans import repartition
from distrag.graph.plans.base import PassThrough, Plan
from distrag.graph.plans.provenance import Provenance
from distrag.graph.plans.recipes import InMemory
from distrag.graph.plans.selection import Selection
from distrag.graph.runtime.calls import Call, Fusion, identity
from distrag.graph.runtime.tokens import content_of
from distrag.graph.udf.function_tokens import fingerprint, is_flat
from distrag.store import Depth

_LARGE_OPERAND_BYTES = 1 << 16


@dataclass(frozen=True)
class LazyValue:
    """One value, such as a mean, that a call will compute. `sample` has its type and shape."""

    call: Call
    sample: Any
    provenance: Provenance


class Operands:
    """Aligned plans, attributes of the first plan, lazy values and plain values.

    A chunk in memory is cut up like the plans, unless `chunks_have_rows` is false.
    """

    def __init__(self, given: Sequence[Any], *, chunks_have_rows: bool = True) -> None:
        plans = repartition.align([operand for operand in given if isinstance(operand, Plan)])
        operands = _with_plans(given, plans)
        if chunks_have_rows and any(isinstance(operand, Chunk) for operand in operands):
            like = plans[0].resolved
            operands = [_cut_like(like, op) if isinstance(op, Chunk) else op for op in operands]
        self.plans = _with_key_checks([op for op in operands if isinstance(op, Plan)])
        self.first = self.plans[0]
        self._operands = [
            snapshot(to_host(operand) if is_array(operand) else operand)
            for operand in _with_plans(operands, self.plans)
        ]
        self.plain = [op for op in self._operands if not isinstance(op, Plan | LazyValue)]
        self.inputs = [
            op.provenance if isinstance(op, LazyValue) else op
            for op in self._operands
            if isinstance(op, Plan | LazyValue)
        ]
        self.identity = list(map(_token, self._operands))
        """A token for each plain operand, and a placeholder for each of the `inputs`."""
        self._is_large = [sizeof(operand) >= _LARGE_OPERAND_BYTES for operand in self._operands]

    def samples(self, make: Callable[[Schema], Any] = empty_rows) -> list[Any]:
        """Return small stand-ins, on which the function is tried to infer its result's type."""

        def sample(operand: Any) -> Any:
            if isinstance(operand, Attr):
                return make(self.first.schema).row_attrs[operand.name]
            if isinstance(operand, Plan):
                return make(operand.schema)
            return operand.sample if isinstance(operand, LazyValue) else operand

        return list(map(sample, self._operands))

    def arguments(
        self,
        index: int,
        selection: Selection,
        *,
        first: Selection | None = None,
        wrap: Callable[[Call], Call] = identity,
    ) -> list[Any]:
        """Return the arguments of the call for one partition.

        Each plan is asked for `selection`, or the first plan for `first` if that is given. `wrap`
        is applied to the calls that they return.
        """
        arguments, of_next_plan = list[Any](), first or selection
        for operand, token, is_large in zip(
            self._operands, self.identity, self._is_large, strict=True
        ):
            if isinstance(operand, Plan):
                arguments.append(wrap(operand.call(index, of_next_plan)))
                of_next_plan = selection
            elif isinstance(operand, Attr):
                wanted = selection.to_depth(Depth.ATTRS).with_attrs((operand.name,))
                arguments.append(self.first.call(index, wanted).then("attribute", only_attr))
            elif isinstance(operand, LazyValue):
                arguments.append(operand.call.then("barrier", identity, Fusion.BARRIER))
            elif is_large:  # As a task, it is in the graph once, not once per partition.
                arguments.append(Call(("operand", token), identity, (operand,), Fusion.NEVER))
            else:
                arguments.append(operand)
        return arguments


def _cut_like(plan: Plan, chunk: Chunk) -> Plan:
    """Copy a chunk in memory, and cut it at the divisions of a resolved plan."""
    cuts = plan.divisions.tolist()
    if len(chunk) != cuts[-1]:
        raise ValueError(
            f"Expected operands with equally many rows, got {cuts[-1]} and {len(chunk)}."
        )
    chunk = join([chunk.to("cpu")])
    pieces = [chunk._rows(range(start, stop)) for start, stop in itertools.pairwise(cuts)]
    return InMemory("operand", (content_of(chunk), cuts), pieces)


def only_attr(chunk: Chunk) -> Any:
    """Return the one attribute that a chunk was loaded with."""
    (attr,) = chunk.row_attrs.values()
    return attr


def snapshot(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """Copy arrays and built-in containers recursively, so that later changes do not reach a job.

    An array that occurs several times is copied once. `copies` holds those made so far, by id.
    """
    copies = {} if copies is None else copies
    if is_array(value) and not isinstance(value, np.memmap):  # A memmap may not fit in memory.
        if id(value) not in copies:
            copies[id(value)] = value.copy()
        return copies[id(value)]
    if is_flat(value):
        return copy.copy(value)
    if type(value) in (list, tuple):
        return type(value)(snapshot(member, copies) for member in value)
    if isinstance(value, dict) and not isinstance(value, Attrs):
        copied = copy.copy(value)
        for key, member in value.items():
            copied[key] = snapshot(member, copies)
        return copied
    return copy.copy(value) if isinstance(value, list | set) else value


class _SameKeys(PassThrough):
    """Raises if a partition's keys differ from those of `other`. The check reads no values."""

    _treats_partitions_alike = True

    def __init__(self, source: Plan, other: Plan, name: str) -> None:
        super().__init__(source, name, inputs=[other])
        self._other, self._key_name = other, name

    def _stored_values(self, index: int) -> None:
        return None  # Reusing the files would skip the check.

    def _make_call(self, index: int, selection: Selection) -> Call:
        wanted = Selection(selection.rows, depth=Depth.ATTRS, row_attrs=(self._key_name,))
        keys = (plan.call(index, wanted) for plan in (self._other, self._source))
        chunk = self._source.call(index, selection)
        return self._new_call(index, selection, _if_keys_match, chunk, *keys)


def _with_key_checks(plans: Sequence[Plan]) -> list[Plan]:
    """Guard aligned plans, whose rows are paired by position, against having different keys."""
    checked = list(plans)
    for name in KEY_NAMES:
        keyed = [at for at, plan in enumerate(plans) if name in dict(plan.schema.row_attrs)]
        for at in keyed[1:]:
            if plans[at].attr_tokens[name] != plans[keyed[0]].attr_tokens[name]:
                checked[at] = _SameKeys(checked[at], plans[keyed[0]], name)
    return checked


def _if_keys_match(chunk: Chunk, *keys: Chunk) -> Chunk:
    require_same_keys(keys)
    return chunk


def _with_plans(operands: Sequence[Any], plans: Sequence[Plan]) -> list[Any]:
    """Return the operands with their plans replaced, in order, by `plans`."""
    remaining = iter(plans)
    return [next(remaining) if isinstance(operand, Plan) else operand for operand in operands]


def _token(operand: Any) -> str:
    return "lazy" if isinstance(operand, Plan | LazyValue) else fingerprint(operand)
