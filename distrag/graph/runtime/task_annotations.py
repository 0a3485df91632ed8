"""Carrying ``dask.annotate`` from the steps that it surrounded to the tasks that run them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import dask

Annotations: TypeAlias = Mapping[str, Any]


def current() -> Annotations | None:
    """Return the annotations in force, except the span, which belongs to the job."""
    if not (given := dask.get_annotations()):
        return None
    return {name: value for name, value in given.items() if name != "span"} or None


def fused(key: Any, of_steps: Iterable[Annotations]) -> Annotations:
    """Return the annotations of a task, which must satisfy each of the steps in it."""
    merged: dict[str, Any] = {}
    for own in of_steps:
        for name, given in own.items():
            value = given(key) if callable(given) else given
            merged[name] = _stricter(name, merged[name], value) if name in merged else value
    return merged


def for_layer(by_key: Mapping[Any, Annotations]) -> dict[str, Any]:
    """Turn each task's annotations into a layer's, which are functions of the key."""
    in_force, tables = dask.get_annotations(), dict[str, dict[Any, Any]]()
    for key, own in by_key.items():
        for name, value in own.items():
            if name not in in_force or in_force[name] != value:
                tables.setdefault(name, {})[key] = value
    return {**in_force, **{name: table.get for name, table in tables.items()}}


def _stricter(name: str, first: Any, second: Any) -> Any:
    if name in ("retries", "priority"):
        return max(first, second)
    if name == "resources":
        return {own: max(first.get(own, 0), second.get(own, 0)) for own in {*first, *second}}
    if name == "allow_other_workers":
        return first and second
    if name == "workers":
        first, second = ([own] if isinstance(own, str | int) else own for own in (first, second))
        if not (common := [worker for worker in first if worker in second]):
            raise ValueError(
                f"Steps that run as one task are annotated for the workers {first} and {second}, "
                "which have none in common. Call persist() between the steps."
            )
        return common
    return second
