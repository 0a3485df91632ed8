"""The `Backend` of `Ragged` and `CSR`, which runs every step at once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

from numpy.typing import ArrayLike

from distrag.arrays.core.attr_values import checked_attrs
from distrag.arrays.core.chunk import Chunk, assemble, public_form
from distrag.arrays.core.keys import require_same_keys
from distrag.arrays.core.pandas_input import require_table_in_order
from distrag.arrays.core.schema import Schema
from distrag.arrays.core.validation import at_least
from distrag.arrays.methods import Backend
from distrag.arrays.steps import Attr, Effect, Fold, State, Step, axes
from distrag.device import using_device_of

AttrsLike: TypeAlias = Mapping[str, ArrayLike] | None
"""Row or column attributes, as users pass them to a constructor."""


class Eager(Chunk, Backend):
    """The base class of `Ragged` and `CSR`. See `Backend` for what its private methods do."""

    __slots__ = ()

    def with_row_attrs(self, /, **attrs: ArrayLike | None) -> Self:
        """Return the same rows with attributes added or replaced. None drops an attribute."""
        for name, attr in attrs.items():
            if attr is None:
                self._require_attr(name)
        require_table_in_order({n: a for n, a in attrs.items() if a is not None}, self._row_attrs)
        kept = {name: a for name, a in {**self._row_attrs, **attrs}.items() if a is not None}
        return self._labelled(checked_attrs(kept, len(self)))

    def head(self, n: int = 5) -> Self:
        """Return the first `n` rows."""
        return self._slice(slice(at_least(0, n, "n")))

    def __iter__(self) -> Iterator[Any]:
        return map(self._row, range(len(self)))

    _is_lazy = False

    @property
    def _schema(self) -> Schema:
        return self.schema

    def _count_rows(self) -> int:
        return len(self)

    def _run(self, step: Step, *operands: Any) -> Any:
        require_same_keys(operands)
        return public_form(step(*self._resolve_attrs(operands)))

    def _row(self, position: int) -> Any:
        row = self._rows(range(position, position + 1))
        return public_form(assemble(row._values, row._shape.layers[1:], {}))

    def _slice(self, rows: slice) -> Self:
        return self._rows(range(len(self))[rows])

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
