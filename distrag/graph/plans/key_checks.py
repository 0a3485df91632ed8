"""Checking, as a job runs, that operands which are paired by position have the same keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from distrag.arrays import Chunk
from distrag.arrays.core.keys import require_same_keys
from distrag.arrays.core.pandas_input import KEY_NAMES
from distrag.graph.plans.base import Plan
from distrag.graph.plans.selection import Selection
from distrag.graph.runtime.calls import Call
from distrag.store import Depth


def with_key_checks(plans: Sequence[Plan]) -> list[Plan]:
    """Wrap each of some aligned plans whose keys may differ from those of an earlier one."""
    checked = list(plans)
    for name in KEY_NAMES:
        keyed = [at for at, plan in enumerate(plans) if name in dict(plan.schema.row_attrs)]
        for at in keyed[1:]:
            if plans[at].lineage != plans[keyed[0]].lineage:  # or else they are the same rows
                checked[at] = _SameKeys(checked[at], plans[keyed[0]], name)
    return checked


class _SameKeys(Plan):
    """A plan whose partitions come only if they have the keys of another's. No values are read."""

    def __init__(self, source: Plan, like: Plan, name: str) -> None:
        inputs = [source.provenance, like.provenance]
        super().__init__(source.name, name, source.schema, source.sizes, inputs=inputs)
        self._source, self._like, self._key_name = source, like, name
        self.lineage, self.is_summary = source.lineage, source.is_summary

    def _row_items(self, index: int) -> NDArray[Any]:
        return self._source.row_items(index)

    def _make_call(self, index: int, selection: Selection) -> Call:
        wanted = Selection(selection.rows, depth=Depth.ATTRS, row_attrs=(self._key_name,))
        keys = (plan.call(index, wanted) for plan in (self._like, self._source))
        return self._step(index, selection, _checked, self._source.call(index, selection), *keys)


def _checked(chunk: Chunk, *keys: Chunk) -> Chunk:
    require_same_keys(keys)
    return chunk
