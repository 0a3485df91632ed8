"""The interface through which methods run their steps, at once or lazily."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.core.attrs.keys import KeyProblems
from distrag.arrays.core.chunk import Chunk
from distrag.arrays.core.schema import Schema
from distrag.arrays.steps import Effect, Fold, Step
from distrag.arrays.steps.lookup import Pairing

DenseT = TypeVar("DenseT")
"""A result with one entry for each row: an array in memory, a `DenseCollection` when lazy."""
TotalT = TypeVar("TotalT")
"""A result that combines all rows: an array in memory, a Dask array when lazy."""


class RowBackend:
    """The primitives on whole rows, on which the methods of arrays and of tables are built.

    `EagerRows` implements them by computing the result, and `LazyRows` by returning a lazy one. The
    static methods take operands of either kind, and are called on the `lazier` one.
    """

    __slots__ = ()

    _is_lazy: ClassVar[bool]

    @property
    @abstractmethod
    def row_attrs(self) -> Mapping[str, NDArray[Any]]:
        """The row attributes: a mapping from each name to an array with one value per row."""

    @property
    @abstractmethod
    def _schema(self) -> Schema: ...

    @abstractmethod
    def _described_by(self, schema: Schema) -> Self:
        """Return the same rows with the metadata, and any column attributes, of a schema."""

    @abstractmethod
    def _count_rows(self) -> int:
        """Return the number of rows. A collection with unknown sizes is computed to find it."""

    @abstractmethod
    def _row(self, position: int) -> Any:
        """Return one row. The caller has checked that `position` is in range."""

    @abstractmethod
    def _slice(self, rows: slice) -> Self: ...

    @abstractmethod
    def _take_positions(self, positions: Any) -> Self:
        """Return the rows at a user's row numbers, after checking them."""

    @abstractmethod
    def _shuffled(self, seed: int | None) -> Self: ...

    @abstractmethod
    def _look_up(self, keys: NDArray[Any], by: str) -> NDArray[np.int64]:
        """Find keys in the attribute `by` now, and return what `lookup.look_up` does."""

    @abstractmethod
    def _tally(self, by: str | None) -> tuple[Any, ...]:
        """Compare rows by an attribute, or else by content. Return what `unique.tally` does."""

    @abstractmethod
    def _as_table(self, name: str) -> Any:
        """Return a table that has this array as its one column."""

    @staticmethod
    @abstractmethod
    def _filtered(table: Any, mask: Any) -> Any:
        """Return the rows of a table for which a mask is true."""

    @staticmethod
    @abstractmethod
    def _sorted(rows: Any, keys: Sequence[Any], descending: Sequence[bool]) -> Any:
        """Sort by keys, each an attribute's name, a lazy array or a chunk with one attribute."""

    @staticmethod
    @abstractmethod
    def _join(left: Any, right: Any, pairing: Pairing) -> Any:
        """Return `left` with the attributes of `right`, and with its columns if it is a table."""

    @staticmethod
    @abstractmethod
    def _compare_keys(left: Any, right: Any, by: str) -> KeyProblems:
        """Report now on the keys that only one side has, or that either side repeats."""

    def _require_attr(self, name: str) -> str:
        """Return `name` if it is a row attribute, and else raise `KeyError`."""
        if not isinstance(name, str) or name not in self.row_attrs:
            raise KeyError(f"Expected one of the row_attrs {list(self.row_attrs)}, got {name!r}.")
        return name


class Backend(RowBackend):
    """The further primitives of arrays, on which all their other methods are built.

    `Eager` implements them for `Ragged` and `CSR`, by computing the result. `Collection` implements
    them by returning a lazy result. A *chunk* is a run of rows in memory, and a *step* is a
    function from chunks to a chunk.
    """

    __slots__ = ()

    _is_sparse: ClassVar[bool] = False

    if not TYPE_CHECKING:  # or type checkers would accept any name

        def __getattr__(self, name: str) -> Any:
            if name in ("to_pandas", "to_long"):
                raise AttributeError(
                    f"Only a table has {name}, and this is a {type(self).__name__}. For a line for "
                    "each frame, use dr.table({'x': x}).to_long(); for one for each row, reduce "
                    "it, as in dr.table({'x': x}).to_pandas(mean=x.mean(axis=1))."
                )
            return object.__getattribute__(self, name)  # for Python's own error

    @property
    @abstractmethod
    def shape(self) -> tuple[int | None, ...]:
        """The size of each axis, with None for a ragged axis or an unknown number of rows."""

    @property
    @abstractmethod
    def dtype(self) -> np.dtype[Any]:
        """The type of the values."""

    @abstractmethod
    def _run(self, step: Step, *operands: Any) -> Any:
        """Return ``step(*operands)``. This object must be one of the operands."""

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


def lazier(*operands: Any) -> Any:
    """Return the first lazy container among the operands, or if there is none, the first."""
    return max((op for op in operands if isinstance(op, RowBackend)), key=attrgetter("_is_lazy"))


def run(step: Step, *operands: Any) -> Any:
    """Run a step, lazily if any operand is lazy."""
    return lazier(*operands)._run(step, *operands)


def refuse_table(value: object) -> None:
    """Raise a TypeError if a table is given where an array is expected."""
    if isinstance(value, RowBackend) and not isinstance(value, Backend):
        names = [name for name, _ in value._schema.fields]
        raise TypeError(f"Expected an array, got a table. Pick one of its columns {names}.")


def is_sparse(value: object) -> bool:
    """Tell whether `value` is a `CSR` or a `CSRCollection`."""
    return isinstance(value, Backend) and value._is_sparse
