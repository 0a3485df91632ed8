"""The few ways of running a step. A container that has them gets all the methods."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.core.chunk import Chunk
from distrag.arrays.core.schema import Schema
from distrag.arrays.steps import Effect, Fold, Step

DenseT = TypeVar("DenseT")
"""A result with one entry for each row: an array in memory, a `DenseCollection` when lazy."""
TotalT = TypeVar("TotalT")
"""A result that combines all rows: an array in memory, a Dask array when lazy."""


class Backend:
    """What `Ragged` and `CSR` do at once, and a collection plans."""

    __slots__ = ()

    _is_lazy: ClassVar[bool]
    _is_sparse: ClassVar[bool] = False

    @property
    @abstractmethod
    def shape(self) -> tuple[int | None, ...]:
        """The size of each axis, with None for a ragged or an unknown one."""

    @property
    @abstractmethod
    def dtype(self) -> np.dtype[Any]:
        """The type of the values."""

    @property
    @abstractmethod
    def row_attrs(self) -> Mapping[str, NDArray[Any]]:
        """Names, each with one value per row."""

    @property
    @abstractmethod
    def _schema(self) -> Schema: ...

    @abstractmethod
    def _count_rows(self) -> int:
        """Return the number of rows, whatever it takes to find it."""

    @abstractmethod
    def _run(self, step: Step, *operands: Any) -> Any:
        """Run a step. Self is among the operands."""

    @abstractmethod
    def _row(self, position: int) -> Any:
        """Return a row that is known to exist."""

    @abstractmethod
    def _slice(self, rows: slice) -> Any: ...

    @abstractmethod
    def _as_one_row(self) -> Any: ...

    @abstractmethod
    def _gather(self, step: Step, index: Chunk, *beside_index: Chunk) -> Any:
        """Run ``step(self, index, ...)``, which needs only the rows of self that `index` names."""

    @abstractmethod
    def _across_rows(self, step: Step, *, digest: Step) -> Any:
        """Run a step that compares all rows, and that gives the same for their small digests."""

    @abstractmethod
    def _fold(self, fold: Fold, *operands: Any) -> Any:
        """Return the state of all rows, for `_finish` or as an operand."""

    @abstractmethod
    def _finish(self, state: Any, finish: Callable[..., Any], *options: Any) -> Any:
        """Return the array ``finish(state, *options)``."""

    def _apply(
        self, effect: Effect, function: Callable[..., Chunk], /, *others: Any, **options: Any
    ) -> Any:
        return run(Step(effect, function, options), self, *others)

    def _require_attr(self, name: str) -> str:
        if not isinstance(name, str) or name not in self.row_attrs:
            raise KeyError(f"Expected one of the row_attrs {list(self.row_attrs)}, got {name!r}.")
        return name


def run(step: Step, *operands: Any) -> Any:
    """Run a step, lazily if any operand is lazy."""
    containers = [operand for operand in operands if isinstance(operand, Backend)]
    return max(containers, key=attrgetter("_is_lazy"))._run(step, *operands)
