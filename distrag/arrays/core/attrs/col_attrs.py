"""`ColAttrs`, the attributes of a sparse matrix's columns, such as gene names."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.core.attrs.mapping import Attrs, Source
from distrag.arrays.core.validation import first_true


class ColAttrs(Attrs):
    """Arrays with one value per column, sorted by name. All partitions of a matrix share them."""

    __slots__ = ()

    _label = "col_attrs"

    def __init__(self, sources: Mapping[str, Source] | None = None) -> None:
        super().__init__(dict(sorted((sources or {}).items())))

    def loaded(self) -> ColAttrs:
        """Return the attributes with every array loaded, so that they no longer need a store."""
        return ColAttrs(dict(self))

    def picked(self, columns: NDArray[np.int64]) -> ColAttrs:
        """Return the attributes of the given columns. Lazy attributes stay lazy."""
        return ColAttrs({name: _pick(source, columns) for name, source in self.sources.items()})

    def require(self, other: ColAttrs, *, here: str, there: str) -> None:
        """Raise a ValueError unless `other` has the same names and values.

        The message calls the owner of these attributes `here`, and the owner of the others `there`.
        """
        if list(self) != list(other):
            raise ValueError(
                f"Expected the col_attrs of {here}, {list(self)}, but {there} has {list(other)}. "
                "Add or drop some with with_col_attrs."
            )
        self.require_agreement(other, here=here, there=there)

    def require_agreement(self, other: ColAttrs, *, here: str, there: str) -> None:
        """Raise a ValueError if an attribute that both have differs. NaN equals NaN here."""
        for name in (name for name in self if name in other):
            left, right = self[name], other[name]
            are_not_both_nan = (left == left) | (right == right)
            if (at := first_true((left != right) & are_not_both_nan)) is not None:
                raise ValueError(
                    f"Expected the columns of {here}, but col_attrs[{name!r}] of column {at} is "
                    f"{left.item(at)!r} there and {right.item(at)!r} in {there}. Put them in "
                    f"one order with select(..., by={name!r}, axis=1)."
                )


NO_COL_ATTRS = ColAttrs()


def _pick(source: Source, columns: NDArray[np.int64]) -> Source:
    return functools.partial(_load, source, columns) if callable(source) else source[columns]


def _load(source: Callable[[], NDArray[Any]], columns: NDArray[np.int64]) -> NDArray[Any]:
    return source()[columns]
