"""The attributes of a matrix's columns."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.core.attrs import Attrs, Source
from distrag.arrays.core.validation import first_true


class ColAttrs(Attrs):
    """Names, in sorted order, each with one value per column."""

    __slots__ = ()

    _label = "col_attrs"

    def __init__(self, sources: Mapping[str, Source] | None = None) -> None:
        super().__init__(dict(sorted((sources or {}).items())))

    def loaded(self) -> ColAttrs:
        """Return the same attributes, with no tie to a store."""
        return ColAttrs(dict(self))

    def picked(self, columns: NDArray[np.int64]) -> ColAttrs:
        """Return the attributes of some columns."""
        return ColAttrs(
            {
                name: functools.partial(_load, source, columns)
                if callable(source)
                else source[columns]
                for name, source in self.sources.items()
            }
        )

    def require(self, other: ColAttrs, *, here: str, there: str) -> None:
        """Raise an error that names the first way in which `other` differs."""
        if list(self) != list(other):
            raise ValueError(
                f"Expected the col_attrs of {here}, {list(self)}, but {there} has {list(other)}. "
                "Add or drop some with with_col_attrs."
            )
        self.require_agreement(other, here=here, there=there)

    def require_agreement(self, other: ColAttrs, *, here: str, there: str) -> None:
        """Do the same for only the attributes that both have."""
        for name in (name for name in self if name in other):
            mine, theirs = self[name], other[name]
            if (at := _first_difference(mine, theirs)) is not None:
                raise ValueError(
                    f"Expected the columns of {here}, but col_attrs[{name!r}] of column {at} is "
                    f"{mine[at].item()!r} there and {theirs[at].item()!r} in {there}. Put them in "
                    f"one order with select(..., by={name!r}, axis=1)."
                )


NO_COL_ATTRS = ColAttrs()


def _load(source: Callable[[], NDArray[Any]], columns: NDArray[np.int64]) -> NDArray[Any]:
    return source()[columns]


def _first_difference(mine: NDArray[Any], theirs: NDArray[Any]) -> int | None:
    return first_true((mine != theirs) & ((mine == mine) | (theirs == theirs)))
