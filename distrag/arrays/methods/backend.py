"""The interface through which methods run their steps, at once or lazily."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, ClassVar, Self, TypeVar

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
    """The primitives on which all public methods are built.

    `Eager` implements them for `Ragged` and `CSR`, by computing the result. `Collection` implements
    them by returning a lazy result. A *chunk* is a run of rows in memory, and a *step* is a
    function from chunks to a chunk.
    """

    __slots__ = ()

    _is_lazy: ClassVar[bool]
    _is_sparse: ClassVar[bool] = False

    @property
    @abstractmethod
    def shape(self) -> tuple[int | None, ...]:
        """The size of each axis, with None for a ragged axis or an unknown number of rows."""

    @property
    @abstractmethod
    def dtype(self) -> np.dtype[Any]:
        """The type of the values."""

    @property
    @abstractmethod
    def row_attrs(self) -> Mapping[str, NDArray[Any]]:
        """The row attributes: a mapping from each name to an array with one value per row."""

    @property
    @abstractmethod
    def _schema(self) -> Schema: ...

    @abstractmethod
    def _count_rows(self) -> int:
        """Return the number of rows. A collection with unknown sizes is computed to find it."""

    @abstractmethod
    def _run(self, step: Step, *operands: Any) -> Any:
        """Return ``step(*operands)``. This object must be one of the operands."""

    @abstractmethod
    def _row(self, position: int) -> Any:
        """Return one row. The caller has checked that `position` is in range."""

    @abstractmethod
    def _slice(self, rows: slice) -> Self: ...

    @abstractmethod
    def _as_one_row(self) -> Any:
        """Add an outer axis of size 1, so that all rows become the items of a single row."""

    @abstractmethod
    def _gather(self, step: Step, index: Chunk, *beside_index: Chunk) -> Any:
        """Return ``step(self, index, *beside_index)``, a step that picks rows by number.

        The step reads only the rows that `index` lists, so a collection need not compute the
        others. Each further chunk has one row for each entry of `index`.
        """

    @abstractmethod
    def _across_rows(self, step: Step, *, digest: Step) -> Any:
        """Return ``step(self)``, a step that compares every row with all others.

        `digest` reduces each row to a small summary, on which `step` must give the same result. A
        collection brings only these summaries together.
        """

    @abstractmethod
    def _fold(self, fold: Fold, *operands: Any) -> Any:
        """Reduce all rows to an intermediate state, to pass to `_finish` or to a later step."""

    @abstractmethod
    def _finish(self, state: Any, finish: Callable[..., Any], *options: Any) -> Any:
        """Return the array ``finish(state, *options)``, for a state that `_fold` returned."""

    def _apply(
        self, effect: Effect, function: Callable[..., Chunk], /, *others: Any, **options: Any
    ) -> Any:
        """Run ``function(self, *others, **options)`` as a step, lazily if any operand is lazy."""
        return run(Step(effect, function, options), self, *others)

    def _require_attr(self, name: str) -> str:
        """Return `name` if it is a row attribute, and else raise `KeyError`."""
        if not isinstance(name, str) or name not in self.row_attrs:
            raise KeyError(f"Expected one of the row_attrs {list(self.row_attrs)}, got {name!r}.")
        return name


def run(step: Step, *operands: Any) -> Any:
    """Run a step, lazily if any operand is lazy."""
    containers = [operand for operand in operands if isinstance(operand, Backend)]
    return max(containers, key=attrgetter("_is_lazy"))._run(step, *operands)


def is_sparse(value: object) -> bool:
    """Tell whether `value` is a `CSR` or a `CSRCollection`."""
    return isinstance(value, Backend) and value._is_sparse
