"""Add, replace or drop the attributes of a collection."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, Dense
from distrag.arrays.core.attrs.col_attrs import ColAttrs
from distrag.device import to_host
from distrag.graph.plans.base import PassThrough, Plan
from distrag.graph.plans.operands import Operands, only_attr
from distrag.graph.plans.selection import Selection
from distrag.graph.runtime.calls import Call
from distrag.store import Depth

# A new attribute in memory travels under this name, on a chunk whose values have no channels.
_NEW = "the new attribute"


class AssignAttrs(PassThrough):
    """The rows of a plan with other attributes.

    Each of `attrs` is a plan with one value per row, a chunk that carries one attribute, or None to
    drop that name. `col_attrs`, if given, replaces the column attributes.
    """

    _treats_partitions_alike = True

    def __init__(
        self,
        source: Plan,
        attrs: Mapping[str, Plan | Chunk | None],
        col_attrs: ColAttrs | None = None,
    ) -> None:
        new = {name: attr for name, attr in attrs.items() if attr is not None}
        operands = Operands([source, *map(_renamed, new.values())])
        source, *plans = operands.plans
        self._new = dict(zip(new, plans, strict=True))
        kept, *samples = operands.samples()
        types = {name: attr for name, attr in kept.row_attrs.items() if name not in attrs}
        types |= {name: _as_attr(name, sample) for name, sample in zip(new, samples, strict=True)}
        schema = kept._labelled(types).schema
        schema = schema if col_attrs is None else replace(schema, col_attrs=col_attrs)
        super().__init__(source, (list(attrs), schema, operands.identity), schema, inputs=plans)
        self.attr_tokens |= dict.fromkeys(new, self.token)
        self.text_bytes = {name: size for name, size in self.text_bytes.items() if name not in new}
        self.text_bytes |= {
            n: p.text_bytes[_NEW] for n, p in self._new.items() if _NEW in p.text_bytes
        }

    def _keeps_attr(self, name: str) -> bool:
        return name not in self._new

    def _widen(self, selection: Selection) -> Selection:
        wants_new = any(name in self._new for name in selection.attrs_in(self.schema))
        return selection.unshared if wants_new else selection

    def _make_call(self, index: int, selection: Selection) -> Call:
        wanted = selection.attrs_in(self.schema)
        old = tuple(name for name in wanted if name not in self._new)
        new = tuple(name for name in wanted if name in self._new)
        if not new:
            return self._source.call(index, selection._replace(row_attrs=old))
        # The values are asked for alone, so that an attribute computed from them shares their read.
        values = self._source.call(index, selection._replace(row_attrs=()))
        labels = self._source.call(index, selection._replace(depth=Depth.ATTRS, row_attrs=old))
        attrs = [self._new[name].call(index, self._fields(name, selection)) for name in new]
        return self._new_call(index, selection, _labelled, new, values, labels, *attrs)

    def _fields(self, name: str, selection: Selection) -> Selection:
        is_attr = self._new[name].schema.dense_shape == (0,)
        return Selection(rows=selection.rows, row_attrs=None if is_attr else ())


def _renamed(attr: Plan | Chunk) -> Plan | Chunk:
    """Rename a new attribute in memory, or a new key would be checked against the old key."""
    return attr._labelled({_NEW: only_attr(attr)}) if isinstance(attr, Chunk) else attr


def _labelled(names: Sequence[str], chunk: Chunk, labels: Chunk, *new: Chunk) -> Chunk:
    attrs = {name: _as_attr(name, attr) for name, attr in zip(names, new, strict=True)}
    return chunk._labelled({**labels.row_attrs, **attrs})


def _as_attr(name: str, chunk: Chunk) -> NDArray[Any]:
    """Return the new attribute that a chunk carries, or else its values as an attribute."""
    if _NEW in chunk.row_attrs:
        return chunk.row_attrs[_NEW]
    return Dense(np.empty(len(chunk)), row_attrs={name: to_host(chunk.values)}).row_attrs[name]
