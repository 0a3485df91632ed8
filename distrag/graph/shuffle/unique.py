"""Find the first of each set of equal rows, by looking every row's key up in the collection."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, Schema, assemble
from distrag.arrays.steps import Effect
from distrag.arrays.steps.lookup import COUNT, ROW
from distrag.graph.plans.base import Plan
from distrag.graph.plans.recipes import FromRecipes
from distrag.graph.runtime.calls import Call, Fusion
from distrag.graph.shuffle.gather import IDS, MASK, ROW_BITS, gather, ids_plan
from distrag.graph.shuffle.lookup import Keys, look_up
from distrag.kernels.gather import lengths_to_splits

_ALL_ROWS, _FIRST_ROWS = range(2)


def tally(source: Plan, by: str | None) -> tuple[Plan, Plan, Plan, Plan]:
    """Return a plan for each channel of `unique.tally`, comparing an attribute or else content."""
    keys = Keys.of_rows(source) if by is None else Keys.of_attr(source, by, source)
    found, sizes = look_up(keys, keys), source.sizes.of_the_same_rows(IDS)
    relations: dict[str, Any] = {"inputs": [source], "effect": Effect.ROWWISE}

    def result(name: str, schema: Schema, function: object, *extra: object) -> Plan:
        recipes = [(function, entries, index, *extra) for index, entries in enumerate(found)]
        return FromRecipes(f"{source.name}-{name}", by, schema, sizes, recipes, **relations)

    counts = [
        Call(("count", keys.token, index), _count, (entries, index), Fusion.NEVER)
        for index, entries in enumerate(found)
    ]
    offsets = Call(("offsets", keys.token), _offsets, tuple(counts), Fusion.BARRIER)
    first_ids = ids_plan("first", by, sizes, [(_first_ids, call) for call in found], **relations)
    return (
        result("is-first", MASK, _is_first),
        result("index", IDS, _row_numbers, offsets),
        gather(result("rank", IDS, _ranks, offsets), first_ids),
        result("count", IDS, _counts),
    )


def _is_first(found: NDArray[np.int64], index: int) -> Chunk:
    return assemble(found[:, ROW] == np.arange(len(found)) + (index << ROW_BITS), (), {})


def _count(found: NDArray[np.int64], index: int) -> tuple[int, int]:
    return len(found), int(_is_first(found, index).values.sum())


def _offsets(*counts: tuple[int, int]) -> list[NDArray[np.int64]]:
    """Return how many rows, and how many first rows, come before each partition."""
    return [lengths_to_splits(column) for column in zip(*counts, strict=True)]


def _row_numbers(found: NDArray[np.int64], index: int, offsets: list[NDArray[np.int64]]) -> Chunk:
    return assemble(np.arange(len(found)) + offsets[_ALL_ROWS][index], (), {})


def _ranks(found: NDArray[np.int64], index: int, offsets: list[NDArray[np.int64]]) -> Chunk:
    """Return, for each first row, the number of first rows before it."""
    before = lengths_to_splits(_is_first(found, index).values)[:-1]
    return assemble(before + offsets[_FIRST_ROWS][index], (), {})


def _first_ids(found: NDArray[np.int64]) -> NDArray[np.int64]:
    return found[:, ROW].copy()


def _counts(found: NDArray[np.int64], index: int) -> Chunk:
    return assemble(found[:, COUNT].copy(), (), {})
