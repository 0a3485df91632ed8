"""Operations from chunks to a chunk, each written once for memory and for partitions.

A step's operands that are chunks have the same rows. Any other operand is the same for every row.
The result has the `row_attrs` of the first chunk.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from distrag.arrays.core.chunk import Chunk
from distrag.device import Array, using_device_of

State = tuple[Array, ...]


class Effect(enum.Enum):
    """What a step does to its first chunk. A lazy plan tells from it what need not be read."""

    VALUES = enum.auto()
    """It changes only the values."""
    LISTS = enum.auto()
    """It moves values within each row, without looking at them."""
    JOIN = enum.auto()
    """It does the same with the values of all its chunks."""
    MEASURE = enum.auto()
    """It describes each row from its row splits alone."""
    SUMMARY = enum.auto()
    """It reduces each row's values to few."""
    ROWWISE = enum.auto()
    """It makes anything of each row."""
    FILTER = enum.auto()
    """It drops rows, as the other operands say."""
    ROWS = enum.auto()
    """It makes any number of rows of each row, without looking at the values."""

    @property
    def keeps_rows(self) -> bool:
        """Whether each row in gives one row out."""
        return self not in (Effect.FILTER, Effect.ROWS)


@dataclass(frozen=True)
class Step:
    """A function of operands, with its options."""

    effect: Effect
    function: Callable[..., Chunk]
    options: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self, *operands: Any) -> Chunk:
        """Run on the first chunk's device."""
        first = next(operand for operand in operands if isinstance(operand, Chunk))
        with using_device_of(first.values):
            return self.function(*operands, **self.options)


@dataclass(frozen=True)
class Attr:
    """An operand that stands for one of the first chunk's `row_attrs`."""

    name: str


class Fold(Protocol):
    """A reduction over all rows, whose runs of rows may be reduced apart."""

    @property
    def __name__(self) -> str: ...

    def start(self, *operands: Any) -> State:
        """Return the state of some rows."""

    def merge(self, *states: State) -> State:
        """Return the state of consecutive runs of rows."""
