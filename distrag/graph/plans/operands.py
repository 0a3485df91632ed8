"""The operands of a function on partitions: some are cut into the same rows, some go whole."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.sizeof import sizeof

from distrag.arrays import Chunk, Schema, empty_chunk, join
from distrag.arrays.core.attrs import Attrs
from distrag.arrays.steps import Attr
from distrag.device import is_array, to_host
from distrag.graph.plans import repartition
from distrag.graph.plans.base import InMemory, Plan
from distrag.graph.plans.key_checks import with_key_checks
from distrag.graph.plans.provenance import Provenance
from distrag.graph.plans.selection import Selection
from distrag.graph.runtime.calls import Call, Fusion, identity
from distrag.graph.runtime.tokens import content_of
from distrag.graph.udf.function_tokens import fingerprint, is_flat
from distrag.store import Depth

_LARGE_OPERAND_BYTES = 1 << 16


@dataclass(frozen=True)
class LazyValue:
    """A value that a call will compute, and a stand-in of its type."""

    call: Call
    sample: Any
    provenance: Provenance


class Operands:
    """Aligned plans, attributes of the first plan, lazy values and plain values."""

    def __init__(self, given: Sequence[Any], *, chunks_have_rows: bool = True) -> None:
        plans = repartition.align([operand for operand in given if isinstance(operand, Plan)])
        operands = _with_plans(given, plans)
        if chunks_have_rows and any(isinstance(operand, Chunk) for operand in operands):
            like = plans[0].resolved
            operands = [cut_like(like, op) if isinstance(op, Chunk) else op for op in operands]
        self.plans = with_key_checks([op for op in operands if isinstance(op, Plan)])
        self.first = self.plans[0]
        self._operands = [
            snapshot(to_host(operand) if is_array(operand) else operand)
            for operand in _with_plans(operands, self.plans)
        ]
        self.plain = [op for op in self._operands if not isinstance(op, Plan | LazyValue)]
        self.inputs = [op.provenance for op in self._operands if isinstance(op, Plan | LazyValue)]
        self.identity = list(map(_token, self._operands))
        """Says which operands are the `inputs`, and what the others hold."""
        self._is_large = [sizeof(operand) >= _LARGE_OPERAND_BYTES for operand in self._operands]

    def samples(self, make: Callable[[Schema], Chunk] = empty_chunk) -> list[Any]:
        """Return stand-ins from which the result's type can be found."""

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
        """Return one partition's arguments. The first plan may have a selection of its own."""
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
            elif is_large:  # it enters the graph once
                arguments.append(Call(("operand", token), identity, (operand,), Fusion.NEVER))
            else:
                arguments.append(operand)
        return arguments


def cut_like(plan: Plan, chunk: Chunk) -> Plan:
    """Cut a copy of rows in memory where a resolved plan is cut."""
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
    """Copy an array, or a list, a tuple, a set or a dict with the arrays and containers in it.

    An array that occurs several times is copied once. `copies` holds those made so far, by id.
    """
    copies = {} if copies is None else copies
    if is_array(value) and not isinstance(value, np.memmap):  # which may not fit in memory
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


def _with_plans(operands: Sequence[Any], plans: Sequence[Plan]) -> list[Any]:
    """Put `plans`, in turn, in the places of those among the operands."""
    remaining = iter(plans)
    return [next(remaining) if isinstance(operand, Plan) else operand for operand in operands]


def _token(operand: Any) -> str:
    return "lazy" if isinstance(operand, Plan | LazyValue) else fingerprint(operand)
