"""Giving a collection other attributes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, Dense
from distrag.arrays.core.col_attrs import ColAttrs
from distrag.device import to_host
from distrag.graph.plans.base import Plan
from distrag.graph.plans.operands import Operands, only_attr
from distrag.graph.plans.selection import Selection
from distrag.graph.runtime.calls import Call
from distrag.store import Depth

_NEW = "the new attribute"


class AssignAttrs(Plan):
    """A plan with other attributes. Each new one of the rows is a plan of one value per row."""

    def __init__(
        self,
        source: Plan,
        attrs: Mapping[str, Plan | Chunk | None],
        col_attrs: ColAttrs | None = None,
    ) -> None:
        new = {name: attr for name, attr in attrs.items() if attr is not None}
        operands = Operands([source, *map(_renamed, new.values())])
        self._source, *plans = operands.plans
        self._new = dict(zip(new, plans, strict=True))
        kept, *samples = operands.samples()
        types = {name: attr for name, attr in kept.row_attrs.items() if name not in attrs}
        types |= {name: _as_attr(name, sample) for name, sample in zip(new, samples, strict=True)}
        schema = kept._labelled(types).schema
        schema = schema if col_attrs is None else replace(schema, col_attrs=col_attrs)
        identity, sizes = (list(attrs), schema, operands.identity), self._source.sizes
        super().__init__(source.name, identity, schema, sizes, inputs=operands.inputs)
        self.lineage, self.is_summary = self._source.lineage, source.is_summary
        self.has_codes = source.has_codes

    def _row_items(self, index: int) -> NDArray[Any]:
        return self._source.row_items(index)

    def _make_call(self, index: int, selection: Selection) -> Call:
        wanted = selection.attrs_in(self.schema)
        old, new = (
            tuple(n for n in wanted if (n in self._new) == is_new) for is_new in (False, True)
        )
        if not new:
            return self._source.call(index, selection._replace(row_attrs=old))
        if selection.share:
            return self._select_after(index, selection, selection.unshared)
        # The values come on their own lane, which a new attribute may have been computed from.
        values = self._source.call(index, selection._replace(row_attrs=()))
        labels = self._source.call(index, selection._replace(depth=Depth.ATTRS, row_attrs=old))
        attrs = [self._new[name].call(index, self._fields(name, selection)) for name in new]
        return self._step(index, selection, _labelled, new, values, labels, *attrs)

    def _fields(self, name: str, selection: Selection) -> Selection:
        is_attr = self._new[name].schema.dense_shape == (0,)
        return Selection(rows=selection.rows, row_attrs=None if is_attr else ())


def _renamed(attr: Plan | Chunk) -> Plan | Chunk:
    """Keep a new attribute in memory from being checked against the old one of its name."""
    return attr._labelled({_NEW: only_attr(attr)}) if isinstance(attr, Chunk) else attr


def _labelled(names: Sequence[str], chunk: Chunk, labels: Chunk, *new: Chunk) -> Chunk:
    attrs = {name: _as_attr(name, attr) for name, attr in zip(names, new, strict=True)}
    return chunk._labelled({**labels.row_attrs, **attrs})


def _as_attr(name: str, chunk: Chunk) -> NDArray[Any]:
    """Return a chunk's values, or, if it has no channels, the attribute that it carries."""
    if _NEW in chunk.row_attrs:
        return chunk.row_attrs[_NEW]
    return Dense(np.empty(len(chunk)), row_attrs={name: to_host(chunk.values)}).row_attrs[name]
