"""Replace the metadata of a collection."""

from __future__ import annotations

from dataclasses import replace

from distrag.arrays.core.attrs.metadata import Metadata
from distrag.graph.plans.base import PassThrough, Plan
from distrag.graph.plans.selection import Selection
from distrag.graph.runtime.calls import Call


class Described(PassThrough):
    """The rows of a plan with other metadata."""

    _treats_partitions_alike = True

    def __init__(self, source: Plan, metadata: Metadata) -> None:
        super().__init__(source, str(metadata), replace(source.schema, metadata=metadata))

    def _make_call(self, index: int, selection: Selection) -> Call:
        return self._source.call(index, selection)
