"""Plans: immutable descriptions of how each partition of a collection is made."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.base import tokenize
from numpy.typing import NDArray

from distrag._version import __version__
from distrag.arrays import Chunk, Schema, empty_chunk
from distrag.arrays.shape import lengths_to_splits
from distrag.device import to_host
from distrag.graph import calls, settings
from distrag.graph.calls import Call, Fusion
from distrag.graph.selection import EVERYTHING, SHAPE_ONLY, Selection
from distrag.graph.tokens import token_of

_MOST_WORDS_IN_A_NAME = 5


@dataclass(frozen=True)
class Sizes:
    """What is known of the partitions' sizes before anything runs."""

    rows: NDArray[np.int64] | None
    """Exact, or None."""
    items: NDArray[np.int64]
    """About how long each partition's values are. It guides how work is cut, never a result."""
    total_is_exact: bool = False
    is_guess: bool = False
    """Whether `items` rests on one row or none, and may be far too low."""

    @classmethod
    def exactly(cls, sizes: Sequence[Sequence[int]]) -> Sizes:
        """Wrap each partition's number of items on every axis."""
        table = np.array(sizes, np.int64)
        return cls(table[:, 0], table[:, -1], total_is_exact=True)


class Plan(abc.ABC):
    """A recipe for one or more partitions."""

    def __init__(self, name: str, identity: object, schema: Schema, sizes: Sizes) -> None:
        """`name` is what the dashboard shows; `identity` covers all that the result depends on."""
        self.name = "-".join(name.split("-")[-_MOST_WORDS_IN_A_NAME:])
        self.token = token_of(__version__, name, identity)
        self.schema = schema
        self.sizes = sizes
        self._calls: dict[tuple[int, Selection], Call] = {}

    @property
    def npartitions(self) -> int:
        """The number of partitions."""
        return len(self.sizes.items)

    @functools.cached_property
    def divisions(self) -> NDArray[np.int64]:
        """Each partition's first row, and the number of rows. The plan must be `resolved`."""
        return np.asarray(lengths_to_splits(self.sizes.rows))

    @property
    def nbytes(self) -> NDArray[np.int64]:
        """About how large each partition's values and row splits are."""
        rows = 0 if self.sizes.rows is None or not self.schema.ragged_axes else self.sizes.rows
        return self.sizes.items * self.schema.item_bytes + 8 * rows

    @functools.cached_property
    def resolved(self) -> Plan:
        """The same partitions with known rows. If they are unknown, this runs the plan once."""
        if self.sizes.rows is not None:
            return self
        sizes = calls.run(self.each("measure", _sizes_of, SHAPE_ONLY))
        checked = [
            (_require_rows, self.call(index), rows) for index, (rows, *_) in enumerate(sizes)
        ]
        return Opaque(self.name, (self.token, sizes), self.schema, Sizes.exactly(sizes), checked)

    def row_items(self, index: int) -> NDArray[Any]:
        """Return about how long each row's values are; a store reads its row splits for this.

        The plan must be `resolved`.
        """
        rows = int(self.divisions[index + 1] - self.divisions[index])
        return np.full(rows, self.sizes.items[index] / max(rows, 1))

    def call(self, index: int, selection: Selection = EVERYTHING) -> Call:
        """Return the call that makes a selection of one partition, on either device."""
        if (index, selection) not in self._calls:
            self._calls[index, selection] = self._make_call(index, selection)
        return self._calls[index, selection]

    def each(
        self, purpose: str, function: Callable[[Chunk], Any], selection: Selection = EVERYTHING
    ) -> list[Call]:
        """Return a call of `function` on every partition. `purpose` tells functions apart."""
        token = tokenize(self.token, purpose, selection.position)
        return [
            Call((self.name, token, index), function, (self.call(index, selection),))
            for index in range(self.npartitions)
        ]

    @abc.abstractmethod
    def _make_call(self, index: int, selection: Selection) -> Call: ...

    def _step(
        self, index: int, selection: Selection, function: Callable[..., Any], *arguments: Any
    ) -> Call:
        return Call((self.name, self.token, index, *selection.position), function, arguments)


class Opaque(Plan):
    """Partitions that can only be made whole, each by one (function, *arguments)."""

    def __init__(
        self,
        name: str,
        identity: object,
        schema: Schema,
        sizes: Sizes,
        recipes: Sequence[tuple[Any, ...]],
        fusion: Fusion = Fusion.ALWAYS,
    ) -> None:
        super().__init__(name, identity, schema, sizes)
        self._recipes, self._fusion = recipes, fusion

    def _make_call(self, index: int, selection: Selection) -> Call:
        if selection != EVERYTHING:
            return self._step(index, selection, selection.of, self.call(index))
        function, *arguments = self._recipes[index]
        return Call((self.name, self.token, index), function, tuple(arguments), self._fusion)


class InMemory(Opaque):
    """Partitions that the client holds."""

    def __init__(self, name: str, identity: object, chunks: Sequence[Chunk]) -> None:
        sizes = Sizes.exactly([chunk.ragged_shape.sizes for chunk in chunks])
        recipes = [(calls.identity, chunk) for chunk in chunks]
        super().__init__(name, identity, chunks[0].schema, sizes, recipes, Fusion.UNLESS_SHARED)
        self._chunks = chunks

    def row_items(self, index: int) -> NDArray[Any]:
        """Return how long each row's values are."""
        return np.diff(to_host(self._chunks[index].ragged_shape._value_splits()))


class ValueMap(Plan):
    """A cheap chunk method that changes each row's values and nothing else.

    Any selection can therefore be made before it.
    """

    def __init__(self, source: Plan, name: str, method: Callable[..., Chunk], *options: Any):
        schema = method(empty_chunk(source.schema), *options).schema
        super().__init__(f"{source.name}-{name}", (source.token, options), schema, source.sizes)
        self._source, self._method, self._options = source, method, options

    def row_items(self, index: int) -> NDArray[Any]:
        """Return the source's."""
        return self._source.row_items(index)

    def _make_call(self, index: int, selection: Selection) -> Call:
        chunk = self._source.call(index, selection)
        if not selection.values:
            return chunk
        return self._step(index, selection, _on_device, self._method, chunk, *self._options)


def _on_device(method: Callable[..., Chunk], chunk: Chunk, *options: Any) -> Chunk:
    return method(chunk.to(settings.device()), *options)


def _sizes_of(chunk: Chunk) -> tuple[int, ...]:
    return chunk.ragged_shape.sizes


def _require_rows(chunk: Chunk, rows: int) -> Chunk:
    if len(chunk) != rows:
        raise ValueError(
            f"A partition had {rows} rows when it was measured and has {len(chunk)} now. Make the "
            "functions behind it deterministic, or persist() the collection first."
        )
    return chunk
