"""Putting ragged arrays together."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from distrag.arrays import ArrayOfRagged, Ragged, join
from distrag.graph import Collection, from_ragged, regroup
from distrag.graph.collection import collection_of


def concatenate(sources: Iterable[Ragged | Collection] | ArrayOfRagged, *, axis: int = 0) -> Any:
    """Put the rows of all sources one after another. The result is lazy if any source is.

    The sources must agree in their axes, type and `row_attrs`, and in memory in their device.

    Examples
    --------
    >>> concatenate([Ragged.from_nested([[1, 2], []]), Ragged.from_nested([[3]])]).tolist()
    [[1, 2], [], [3]]
    """
    if axis != 0:
        raise ValueError(f"Expected axis 0, along which rows are concatenated, got {axis}.")
    given: list[Any] = list(sources)
    if not any(isinstance(source, Collection) for source in given):
        return join(list(ArrayOfRagged(given)))
    lazy = [source if isinstance(source, Collection) else from_ragged(source) for source in given]
    return collection_of(regroup.concatenate([source._plan for source in lazy]))
