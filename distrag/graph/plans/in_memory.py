"""Cut rows that the client holds into the partitions of a plan."""

from __future__ import annotations

import itertools
import uuid
from dataclasses import replace
from typing import Any

import numpy as np

from distrag.arrays import Chunk, Table, join
from distrag.arrays.core.attrs.col_attrs import ColAttrs
from distrag.graph.plans.base import Plan
from distrag.graph.plans.recipes import InMemory
from distrag.graph.plans.repartition import choose_divisions
from distrag.graph.plans.table import Zip
from distrag.graph.runtime.tokens import content_of
from distrag.kernels.gather import lengths_to_splits


def in_memory(rows: Chunk | Table, *, copy: bool = True, **cutting: Any) -> Plan:
    """Return a plan of the rows, or of a copy. `cutting` is for `choose_divisions`."""
    offsets = lengths_to_splits(rows._row_bytes())
    cuts = choose_divisions(np.arange(len(rows) + 1), offsets, **cutting).tolist()
    if not isinstance(rows, Table):
        return _cut(rows, cuts, copy)
    fields = {name: _cut(column, cuts, copy) for name, column in rows._chunks.items()}
    return Zip(_cut(rows._labels, cuts, copy), fields)


def _cut(chunk: Chunk, cuts: list[int], copy: bool) -> Plan:
    if copy:
        col_attrs = ColAttrs({name: attr.copy() for name, attr in chunk.schema.col_attrs.items()})
        chunk = join([chunk])._described_by(replace(chunk.schema, col_attrs=col_attrs))
    chunks = [chunk._rows(range(start, stop)) for start, stop in itertools.pairwise(cuts)]
    # Hashing device memory would mean downloading it.
    content = content_of(chunk) if chunk.device == "cpu" else uuid.uuid4().hex
    return InMemory(f"from-{chunk.schema.kind}", (content, cuts), chunks)
