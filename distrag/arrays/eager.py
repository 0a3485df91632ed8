"""The backends of `Ragged`, `CSR` and `Table`, which run every operation at once."""

from __future__ import annotations

import functools
import os
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from distrag.arrays.core.attrs.conversion import checked_attrs, for_each
from distrag.arrays.core.attrs.keys import KeyProblems, KeyReport, are_in_step, require_same_keys
from distrag.arrays.core.attrs.pandas_input import require_table_in_order
from distrag.arrays.core.chunk import Chunk, RowAttrs, assemble, attrs_only, public_form
from distrag.arrays.core.schema import Schema
from distrag.arrays.core.table_chunk import TableChunk, assemble_table
from distrag.arrays.core.validation import at_least
from distrag.arrays.methods.backend import Backend, RowBackend, is_sparse
from distrag.arrays.steps import Attr, Effect, Fold, State, Step, axes, lookup, unique
from distrag.arrays.steps.lookup import Pairing
from distrag.arrays.steps.row_order import Permutation, stable_order
from distrag.device import using_device_of

AttrsLike: TypeAlias = Mapping[str, ArrayLike] | None
"""Row or column attributes, as users pass them to a constructor."""


class EagerRows(RowBackend):
    """The `RowBackend` of a `Chunk` or a `TableChunk`, which must be the first base."""

    __slots__ = ()

    def with_row_attrs(self, /, **attrs: ArrayLike | None) -> Self:
        """Return the same rows with attributes added or replaced.

        A single text or number goes to every row, and None drops an attribute.
        """
        attrs = {name: for_each(attr, self._count_rows()) for name, attr in attrs.items()}
        for name, attr in attrs.items():
            if attr is None:
                self._require_attr(name)
        require_table_in_order({n: a for n, a in attrs.items() if a is not None}, self.row_attrs)
        kept = {name: a for name, a in {**self.row_attrs, **attrs}.items() if a is not None}
        return self._labelled(checked_attrs(kept, self._count_rows()))

    @abstractmethod
    def _labelled(self, row_attrs: RowAttrs) -> Self: ...

    def head(self, n: int = 5) -> Self:
        """Return the first `n` rows."""
        return self._slice(slice(at_least(0, n, "n")))  # type: ignore[no-any-return]

    def to_zarr(self, url: str | os.PathLike[str], **options: Any) -> Any:
        """Write the rows as `RaggedCollection.to_zarr` does, and return the stored collection."""
        # Only a write that is put off could see a later change to the rows.
        return self._as_collection(copy=not options.get("compute", True)).to_zarr(url, **options)

    _as_collection: ClassVar[Callable[..., Any]]
    """Set by the layer that has the collections."""
    _is_lazy = False

    @property
    def _schema(self: Any) -> Schema:
        return self.schema  # type: ignore[no-any-return]

    def _count_rows(self: Any) -> int:
        return len(self)

    def _slice(self: Any, rows: slice) -> Any:
        return self._rows(range(len(self))[rows])

    def _shuffled(self: Any, seed: int | None) -> Any:
        return self._take_rows(Permutation.draw(len(self), seed).rows_at(0, len(self), "cpu"))

    def _look_up(self, keys: NDArray[Any], by: str) -> NDArray[np.int64]:
        return lookup.look_up(lookup.directory(self.row_attrs[by]), keys)

    def _tally(self: Any, by: str | None) -> tuple[Any, ...]:
        if by is None:
            is_first, *others = self._apply(Effect.ROWWISE, unique.tally, axis=0).T
            return is_first > 0, *others
        first, index = unique.first_equal(self.row_attrs[by]), np.arange(len(self))
        ranks = np.cumsum(first == index) - 1
        return first == index, index, ranks[first], np.bincount(first, minlength=len(self))

    def _as_table(self: Any, name: str) -> Any:
        return assemble_table(self.row_attrs, {name: self})

    @staticmethod
    def _filtered(table: Any, mask: Any) -> Any:
        return table[mask]

    @staticmethod
    def _sorted(rows: Any, keys: Sequence[Any], descending: Sequence[bool]) -> Any:
        arrays = [rows.row_attrs[k] if isinstance(k, str) else k.row_attrs["by"] for k in keys]
        return rows._take_rows(stable_order(arrays, descending=descending, device="cpu"))

    @staticmethod
    def _join(left: Any, right: Any, pairing: Pairing) -> Any:
        right, is_found = right if isinstance(right, TableChunk) else _labels_of(right), None
        if pairing.on is None:
            if len(left) != len(right):
                raise ValueError(
                    f"Expected {len(left)} rows in {pairing.right_name}, got {len(right)}."
                )
            require_same_keys([left, right])
        elif not (pairing.may_be_in_step and are_in_step(left, right, pairing.on)):
            if pairing.is_one_to_one:
                pairing.require_one_to_one(EagerRows._compare_keys(left, right, pairing.on))
            keys = left.row_attrs[pairing.on]
            found = lookup.look_up(lookup.directory(right.row_attrs[pairing.on]), keys)
            pairing.require(lookup.problems_of(keys, found, pairing.how), len(keys))
            rows = found[:, lookup.ROW]
            if pairing.how == "left":
                right, is_found = _taken_or_blank(right, rows), rows >= 0
            else:
                left = left if (rows >= 0).all() else left._take_rows(np.flatnonzero(rows >= 0))
                right = right._take_rows(rows[rows >= 0])
        ignored = left.row_attrs if pairing.keeps_left_attrs else [pairing.on]
        theirs = {name: attr for name, attr in right.row_attrs.items() if name not in ignored}
        attrs = lookup.joined_attrs(left.row_attrs, theirs, is_found)
        if isinstance(right, TableChunk):
            return assemble_table(attrs, left._chunks | right._chunks)
        return left._labelled(attrs)

    @staticmethod
    def _compare_keys(left: Any, right: Any, by: str) -> KeyProblems:
        return KeyReport._of(left.row_attrs[by], right.row_attrs[by])._problems


class Eager(Chunk, EagerRows, Backend):
    """The base class of `Ragged` and `CSR`. See `Backend` for what its private methods do."""

    __slots__ = ()

    def __iter__(self) -> Iterator[Any]:
        return map(self._row, range(len(self)))

    def _run(self, step: Step, *operands: Any) -> Any:
        require_same_keys(operands)
        return public_form(step(*self._resolve_attrs(operands)))

    def _row(self, position: int) -> Any:
        return first_row(self._rows(range(position, position + 1)))

    def _as_one_row(self) -> Any:
        return self._apply(Effect.ROWS, axes.as_one_row)

    def _gather(self, step: Step, index: Chunk, *beside_index: Chunk) -> Any:
        return step(self, index, *beside_index)

    def _across_rows(self, step: Step, *, digest: Step) -> Any:
        return public_form(step(self))

    def _fold(self, fold: Fold, *operands: Any) -> State:
        with using_device_of(self._values):
            return fold.start(self, *self._resolve_attrs(operands))

    def _finish(self, state: State, finish: Callable[..., Any], *options: Any) -> Any:
        with using_device_of(self._values):
            return finish(state, *options)

    def _resolve_attrs(self, operands: Sequence[Any]) -> list[Any]:
        """Replace each `Attr` among the operands by the row attribute that it names."""
        return [self._row_attrs[op.name] if isinstance(op, Attr) else op for op in operands]


def first_row(chunk: Any) -> Any:
    """Return the only row of a chunk, as users get it. A sparse row is made dense."""
    if is_sparse(chunk):
        return chunk.toarray()[0]
    if not chunk.ragged_axes:
        return chunk.values[0]
    row = assemble(chunk._values, chunk._shape.layers[1:], {})
    return public_form(row._with_metadata(chunk._metadata))


def _labels_of(rows: Any) -> Chunk:
    return attrs_only(rows.row_attrs, len(rows))


def _taken_or_blank(rows: Chunk | TableChunk, positions: NDArray[np.int64]) -> Any:
    take = functools.partial(lookup.take_or_blank, rows=positions)
    return rows._map_columns(take) if isinstance(rows, TableChunk) else take(rows)
