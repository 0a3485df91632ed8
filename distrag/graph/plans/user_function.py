"""Partitions that a user's own code makes, which may be random or may depend on anything."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from distrag.arrays import Chunk, Schema
from distrag.graph.plans.base import FromRecipes, Sizes
from distrag.graph.plans.provenance import Provenance
from distrag.graph.plans.selection import Selection
from distrag.graph.runtime.calls import Call, Fusion
from distrag.graph.udf.captured_variables import Watch
from distrag.graph.udf.determinism import RerunCheck, RunHistory


class UserFunctionPlan(FromRecipes):
    """Runs each recipe once in a job, and checks that later jobs get the same rows from it."""

    def __init__(
        self,
        name: str,
        identity: object,
        schema: Schema,
        sizes: Sizes,
        recipes: Sequence[tuple[Any, ...]],
        *,
        watch: Watch,
        inputs: Sequence[Provenance] = (),
    ) -> None:
        """`watch` holds the variables that the user's function reads."""
        first_runs = RunHistory(watch.name)
        unchanged = Call(("check", first_runs.id), watch.require_unchanged, (), Fusion.PRECONDITION)
        recipes = [
            (_run, unchanged, watch, RerunCheck(first_runs, index), *recipe)
            for index, recipe in enumerate(recipes)
        ]
        super().__init__(
            name, identity, schema, sizes, recipes, Fusion.ONCE, inputs=inputs, function=first_runs
        )
        self._first_runs = first_runs

    def _make_call(self, index: int, selection: Selection) -> Call:
        call = super()._make_call(index, selection)
        if call.fusion is not Fusion.ONCE:
            return call
        # A cluster keeps the tasks behind a persisted result. For an equal key it would run those
        # again, which lack the outline to check against.
        return replace(call, key=(*call.key, self._first_runs.persists))


def _run(
    _: None, watch: Watch, check: RerunCheck, function: Callable[..., Chunk], *arguments: Any
) -> Chunk:
    with watch.running(check.index):
        return check(function(*arguments))
