"""Plans whose partitions are listed one by one: as functions to call, or as chunks in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from distrag.arrays import Chunk, Schema, empty_chunk
from distrag.arrays.core.attrs.text import attr_bytes
from distrag.arrays.core.schema import TEXT
from distrag.device import to_host
from distrag.graph.plans.base import Plan, Sizes
from distrag.graph.plans.selection import EVERYTHING, Selection
from distrag.graph.runtime import calls
from distrag.graph.runtime.calls import Call, Fusion


class FromRecipes(Plan):
    """Partitions that can only be computed whole, each by a tuple (function, *arguments)."""

    def __init__(
        self,
        name: str,
        identity: object,
        schema: Schema,
        sizes: Sizes,
        recipes: Sequence[tuple[Any, ...]],
        fusion: Fusion = Fusion.ALWAYS,
        **relations: Any,
    ) -> None:
        super().__init__(name, identity, schema, sizes, **relations)
        self._recipes, self._fusion = recipes, fusion

    def _widen(self, selection: Selection) -> Selection:
        return EVERYTHING

    def _make_call(self, index: int, selection: Selection) -> Call:
        function, *arguments = self._recipes[index]
        return Call((self.name, self.token, index), function, tuple(arguments), self._fusion)


class InMemory(FromRecipes):
    """Partitions that the client holds."""

    def __init__(self, name: str, identity: object, chunks: Sequence[Chunk]) -> None:
        sizes = Sizes.exactly([chunk.ragged_shape.sizes for chunk in chunks])
        schema, chunks = chunks[0].schema, list(map(as_partition, chunks))
        recipes = [(calls.identity, chunk) for chunk in chunks]
        super().__init__(name, identity, schema, sizes, recipes, Fusion.UNLESS_SHARED)
        self._chunks, rows = chunks, max(sum(map(len, chunks)), 1)
        self.text_bytes = {
            name: sum(attr_bytes(chunk._row_attrs[name]) for chunk in chunks) / rows
            for name, kind in schema.row_attrs
            if kind == TEXT
        }

    def _row_items(self, index: int) -> Call:
        return self._row_items_call(index, np.diff, to_host(self._chunks[index]._value_splits()))


class Empty(FromRecipes):
    """One partition with no rows."""

    def __init__(self, schema: Schema) -> None:
        sizes = Sizes.exactly([[0] * (schema.ragged_axes + 1)])
        super().__init__(
            "empty", schema.for_tasks, schema, sizes, [(empty_chunk, schema.for_tasks)]
        )


def as_partition(chunk: Chunk) -> Chunk:
    """Drop a chunk's `col_attrs` and metadata, which a plan keeps in its schema instead."""
    return chunk._described_by(chunk.schema.for_tasks)
