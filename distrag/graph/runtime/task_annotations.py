"""Carry ``dask.annotate`` from the operations that it surrounded to the tasks that run them."""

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


def fused(key: Any, of_calls: Iterable[Annotations]) -> Annotations:
    """Merge the annotations of the calls in one task, so that the task satisfies all of them."""
    merged: dict[str, Any] = {}
    for of_call in of_calls:
        for name, given in of_call.items():
            value = given(key) if callable(given) else given
            merged[name] = _stricter(name, merged[name], value) if name in merged else value
    return merged


def for_layer(by_key: Mapping[Any, Annotations]) -> dict[str, Any]:
    """Convert annotations by task to the form that a layer takes: a function from key to value."""
    in_force, tables = dask.get_annotations(), dict[str, dict[Any, Any]]()
    for key, of_task in by_key.items():
        for name, value in of_task.items():
            if name not in in_force or in_force[name] != value:
                tables.setdefault(name, {})[key] = value
    return {**in_force, **{name: table.get for name, table in tables.items()}}


def _stricter(name: str, first: Any, second: Any) -> Any:
    if name in ("retries", "priority"):
        return max(first, second)
    if name == "resources":
        return {kind: max(first.get(kind, 0), second.get(kind, 0)) for kind in {*first, *second}}
    if name == "allow_other_workers":
        return first and second
    if name == "workers":
        first, second = ([w] if isinstance(w, str | int) else w for w in (first, second))
        if not (common := [worker for worker in first if worker in second]):
            raise ValueError(
                f"Steps that run as one task are annotated for the workers {first} and {second}, "
                "which have none in common. Call persist() between the steps."
            )
        return common
    return second
