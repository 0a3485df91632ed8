"""The operands of a function on partitions: some are cut into the same rows, some go whole."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dask.sizeof import sizeof

from distrag.arrays import Chunk, Schema, empty_chunk, join
from distrag.arrays.steps import Attr
from distrag.device import is_array, to_host
from distrag.graph import regroup
from distrag.graph.calls import Call, Fusion, identity
from distrag.graph.fingerprints import fingerprint
from distrag.graph.plan import InMemory, Origin, Plan
from distrag.graph.selection import Selection
from distrag.graph.tokens import content_of, token_of
from distrag.store import Depth

_LARGE_OPERAND_BYTES = 1 << 16


@dataclass(frozen=True)
class Pending:
    """A value that a call will compute, and a stand-in of its type."""

    call: Call
    sample: Any
    origins: frozenset[Origin] = frozenset()


class Operands:
    """Plans, aligned with each other; an `Attr` of the first; `Pending` values; and plain ones."""

    def __init__(self, given: Sequence[Any], *, chunks_have_rows: bool = True) -> None:
        self.plans = regroup.align([operand for operand in given if isinstance(operand, Plan)])
        aligned = iter(self.plans)
        operands = [next(aligned) if isinstance(op, Plan) else op for op in given]
        if chunks_have_rows and any(isinstance(operand, Chunk) for operand in operands):
            like = self.plans[0].resolved
            operands = [cut_like(like, op) if isinstance(op, Chunk) else op for op in operands]
            self.plans = [operand for operand in operands if isinstance(operand, Plan)]
        self.first = self.plans[0]
        lazy = (operand for operand in given if isinstance(operand, Plan | Pending))
        self.origins = frozenset(origin for operand in lazy for origin in operand.origins)
        self._operands = list(map(_as_it_is_now, operands))
        self.tokens = [_token(operand) for operand in self._operands]

    def samples(self, make: Callable[[Schema], Chunk] = empty_chunk) -> list[Any]:
        """Return stand-ins from which the result's type can be found."""

        def sample(operand: Any) -> Any:
            if isinstance(operand, Attr):
                return make(self.first.schema).row_attrs[operand.name]
            if isinstance(operand, Plan):
                return make(operand.schema)
            return operand.sample if isinstance(operand, Pending) else operand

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
        selections = itertools.chain([first or selection], itertools.repeat(selection))

        def argument(operand: Any, token: str) -> Any:
            if isinstance(operand, Plan):
                return wrap(operand.call(index, next(selections)))
            if isinstance(operand, Attr):
                wanted = selection._replace(depth=Depth.ATTRS, row_attrs=(operand.name,))
                return self.first.call(index, wanted).then("attribute", only_attr)
            if isinstance(operand, Pending):
                return operand.call.then("barrier", identity, Fusion.BARRIER)
            if sizeof(operand) >= _LARGE_OPERAND_BYTES:
                return Call(("operand", token), identity, (operand,), Fusion.NEVER)
            return operand

        return list(map(argument, self._operands, self.tokens))


def cut_like(plan: Plan, chunk: Chunk) -> Plan:
    """Cut a copy of rows in memory where a resolved plan is cut."""
    cuts = plan.divisions.tolist()
    if len(chunk) != cuts[-1]:
        raise ValueError(
            f"Expected operands with equally many rows, got {cuts[-1]} and {len(chunk)}."
        )
    chunk = join([chunk.to("cpu")])
    pieces = [chunk._rows(range(start, stop)) for start, stop in itertools.pairwise(cuts)]
    cut = InMemory("operand", (content_of(chunk), cuts), pieces)
    cut.lineage = plan.lineage
    return cut


def only_attr(chunk: Chunk) -> Any:
    """Return the one attribute that a chunk was loaded with."""
    (attr,) = chunk.row_attrs.values()
    return attr


def _as_it_is_now(operand: Any) -> Any:
    if is_array(operand):
        return to_host(operand).copy()
    return copy.copy(operand) if isinstance(operand, dict | list | set) else operand


def _token(operand: Any) -> str:
    if isinstance(operand, Plan):
        return operand.token
    return token_of(operand.call.key) if isinstance(operand, Pending) else fingerprint(operand)
