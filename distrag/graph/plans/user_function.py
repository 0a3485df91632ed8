"""The plan for partitions that a user's function makes, which may be random or read anything."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from distrag.arrays import Chunk, Schema
from distrag.graph.plans.base import Sizes
from distrag.graph.plans.recipes import FromRecipes
from distrag.graph.plans.selection import Selection
from distrag.graph.runtime.calls import Call, Fusion
from distrag.graph.udf.captured_variables import Watch
from distrag.graph.udf.determinism import RerunCheck, RunHistory

GUESSED_LENGTH = 1000
"""The number of items that is assumed where a function has not yet given any."""


class UserFunctionPlan(FromRecipes):
    """Runs each recipe once per job, and checks that later jobs get the same rows from it.

    `watch` holds the variables that the user's function reads. `relations` go to `Plan`.
    """

    def __init__(
        self,
        name: str,
        identity: object,
        schema: Schema,
        sizes: Sizes,
        recipes: Sequence[tuple[Any, ...]],
        watch: Watch,
        **relations: Any,
    ) -> None:
        self._history = history = RunHistory(watch.name)
        unchanged = Call(("check", history.id), watch.require_unchanged, (), Fusion.PRECONDITION)
        recipes = [
            (_run, unchanged, watch, RerunCheck(history, index), *recipe)
            for index, recipe in enumerate(recipes)
        ]
        super().__init__(
            name, identity, schema, sizes, recipes, Fusion.ONCE, function=history, **relations
        )

    def _make_call(self, index: int, selection: Selection) -> Call:
        call = super()._make_call(index, selection)
        # A cluster remembers the tasks behind a persisted result. Given an equal key it would rerun
        # those old tasks, which carry no digest to check against, so each persist changes the key.
        return replace(call, key=(*call.key, self._history.persists))


def _run(
    _: None, watch: Watch, check: RerunCheck, function: Callable[..., Chunk], *arguments: Any
) -> Chunk:
    with watch.running(check.index):
        return check(function(*arguments))
