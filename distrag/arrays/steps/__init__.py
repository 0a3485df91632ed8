"""The operations on chunks, each written once for both in-memory and lazy containers.

A *chunk* is some rows in memory; see `distrag.arrays.core.chunk`. There are two kinds of operation:

- A *step* is a function that takes chunks and returns a chunk. `axes.lengths` is one: it turns
  ``[[1, 2], [], [3]]`` into ``[2, 0, 1]``. A `Ragged` or a `CSR` calls a step at once, and a lazy
  collection calls it on each partition.
- A *fold* is a reduction over all rows, like Dask's chunk, combine and aggregate. For a mean, the
  partitions ``[[1, 2], []]`` and ``[[3]]`` start with the (sum, count) states (3, 2) and (3, 1).
  These are merged into (6, 3), and the last division gives 2.0.

Unless a step says otherwise, all its chunk operands hold the same rows, any other operand applies
to every row, and the result has the `row_attrs` of the first chunk. `Step` gives it its metadata.
The methods in `distrag.arrays.methods` check users' options before they run a step, so axes here
are never negative.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from distrag.arrays.core.attrs.channel_names import NO_CHANNEL_NAMES
from distrag.arrays.core.attrs.metadata import NO_METADATA, Metadata, merged
from distrag.arrays.core.chunk import Chunk
from distrag.arrays.steps.framing import Windows
from distrag.device import Array, using_device_of

State = tuple[Array, ...]
"""A partial result of a reduction, such as (sums, counts) for a mean."""


class Effect(enum.Enum):
    """What a step changes in its first chunk.

    A lazy collection uses it to decide what it already knows of the result, such as the number of
    rows, and what it need not read. ``x.astype("float32").lengths()`` reads no values, for
    instance, because `astype` has the effect `VALUES` and `lengths` the effect `MEASURE`.
    """

    VALUES = enum.auto()
    """Only the values change. The rows and the row splits stay as they are. Example: `astype`."""
    LISTS = enum.auto()
    """Values are moved, dropped or repeated within each row. Example: ``x[:, 1:]``.

    The new row splits do not depend on the first chunk's values. They may depend on the values of
    the other operands, such as a mask.
    """
    JOIN = enum.auto()
    """Each row is made of that row's values in all chunks. Example: ``concatenate(axis=1)``.

    The new row splits depend only on the row splits of the chunks.
    """
    MEASURE = enum.auto()
    """The result depends only on the row splits, so no values are needed. Example: `lengths`."""
    SUMMARY = enum.auto()
    """Each row is reduced to a few values, so the result is small. Example: ``sum(axis=1)``."""
    ROWWISE = enum.auto()
    """Each row gives one row, whose lengths may depend on its values. Example: `from_padded`."""
    FILTER = enum.auto()
    """Rows are kept unchanged or dropped, as the other operands decide. Example: ``x[mask]``."""
    ROWS = enum.auto()
    """Each row gives any number of rows, independently of its values. Example: `windows`."""

    @property
    def keeps_rows(self) -> bool:
        """Whether row i of the result comes from row i of the input, for every row."""
        return self not in (Effect.FILTER, Effect.ROWS)

    @property
    def operands_that_decide_lengths(self) -> slice:
        """The operands whose values may change the result's row splits."""
        if self in (Effect.VALUES, Effect.JOIN, Effect.MEASURE):
            return slice(0)
        return slice(None) if self in (Effect.SUMMARY, Effect.ROWWISE) else slice(1, None)


@dataclass(frozen=True)
class Step:
    """A function from chunks to a chunk, with its `Effect` and its keyword arguments."""

    effect: Effect
    function: Callable[..., Chunk]
    options: Mapping[str, Any] = field(default_factory=dict)
    growth: float | Windows | None = None
    """What a collection needs to size the result, where its effect and schema do not tell: the
    number of its items for each item of the first chunk, or the `Windows` that become its rows."""
    is_shared: bool = False
    """Whether results that are computed together should share it, rather than each repeat it."""

    def __call__(self, *operands: Any) -> Chunk:
        """Call the function. If the first chunk is on a GPU, make that the current one."""
        chunks = [operand for operand in operands if isinstance(operand, Chunk)]
        with using_device_of(chunks[0].values):
            result = self.function(*operands, **self.options)
        return result._with_metadata(self._metadata_of(chunks, result))

    def _metadata_of(self, chunks: list[Chunk], result: Chunk) -> Metadata:
        """Return the metadata of the operands whose values make up the result."""
        sources = []
        for chunk in chunks if self.effect in (Effect.VALUES, Effect.JOIN) else chunks[:1]:
            # In memory a dense result is a plain array, with no metadata. Lazy ones follow suit.
            if chunk._metadata != NO_METADATA and (result.ragged_axes or not chunk.ragged_axes):
                own = chunk._metadata
                if result.values.shape[1:] != chunk.values.shape[1:]:
                    own = own.updated(NO_CHANNEL_NAMES)
                sources.append(own)
        return merged(sources)


@dataclass(frozen=True)
class Attr:
    """A placeholder operand, which is replaced by ``row_attrs[name]`` of the first chunk."""

    name: str


class Fold(Protocol):
    """A reduction over all rows that can reduce each partition separately.

    Implementations also have a ``finish`` method, with options of their own, which turns the final
    state into the result. ``__name__`` goes into the names of Dask tasks.
    """

    @property
    def __name__(self) -> str: ...

    def start(self, *operands: Any) -> State:
        """Reduce one chunk, the first operand, to a state."""

    def merge(self, *states: State) -> State:
        """Combine the states of consecutive chunks, given in row order, into one state."""
