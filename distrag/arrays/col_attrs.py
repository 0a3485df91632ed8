"""The attributes of a matrix's columns."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.indices import first_true
from distrag.kernels.host import read_only

Source: TypeAlias = NDArray[Any] | Callable[[], NDArray[Any]]


class ColAttrs(Mapping[str, NDArray[Any]]):
    """Names, each with one value per column. One in a store is read when it is first looked up."""

    def __init__(self, sources: Mapping[str, Source] | None = None) -> None:
        self.sources = dict(sorted((sources or {}).items()))
        self._loaded: dict[str, NDArray[Any]] = {}

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self.sources:
            raise KeyError(f"Expected one of the col_attrs {list(self)}, got {name!r}.")
        if name not in self._loaded:
            self._loaded[name] = read_only(_load(self.sources[name]))
        return self._loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in self.sources

    def __iter__(self) -> Iterator[str]:
        return iter(self.sources)

    def __len__(self) -> int:
        return len(self.sources)

    def __repr__(self) -> str:
        return f"<col_attrs {list(self)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.sources,)  # so that a token does not depend on what has been read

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


def _load(source: Source, columns: Any = ...) -> NDArray[Any]:
    return np.asarray((source() if callable(source) else source)[columns])


def _first_difference(mine: NDArray[Any], theirs: NDArray[Any]) -> int | None:
    return first_true((mine != theirs) & ((mine == mine) | (theirs == theirs)))
