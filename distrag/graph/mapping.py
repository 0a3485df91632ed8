"""Running a user's function on every partition."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from dask.utils import funcname

from distrag.arrays import (
    CSR,
    Chunk,
    Dense,
    Ragged,
    Schema,
    assemble,
    empty_chunk,
    join,
    public_form,
)
from distrag.arrays.col_attrs import ColAttrs
from distrag.arrays.schema import named_dtype
from distrag.device import is_array, to_device
from distrag.graph import settings
from distrag.graph.calls import Fusion
from distrag.graph.fingerprints import fingerprint
from distrag.graph.operands import Operands
from distrag.graph.plan import Opaque, Plan, Sizes, as_partition, dashboard_name
from distrag.graph.selection import EVERYTHING

_SAMPLE_LENGTH = 16


def map_partitions(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    *,
    meta: Any,
    same_rows: bool,
) -> Plan:
    """Plan a call on each partition. Operands that are plans, as the first is, are aligned."""
    operands = Operands([*arguments, *keywords.values()], chunks_have_rows=False)
    first = operands.first
    samples = operands.samples(_sample)
    labels = {
        at: s._col_attrs for at, s in enumerate(samples) if isinstance(s, CSR) and s.col_attrs
    }
    user = _UserFunction(function, tuple(keywords), same_rows, labels)
    schema = user.infer_schema(samples, meta)
    recipes = [
        (user.apply, schema, *operands.arguments(index, EVERYTHING))
        for index in range(first.npartitions)
    ]
    sizes = first.sizes.of_the_same_rows(schema)
    plan = Opaque(
        f"{first.name}-{dashboard_name(function)}",
        (fingerprint(function), tuple(keywords), same_rows, schema, operands.tokens),
        schema,
        sizes if same_rows else Sizes(None, sizes.items, is_guess=first.sizes.is_guess),
        recipes,
        Fusion.UNLESS_SHARED,
    )
    plan.lineage = first.lineage if same_rows else plan.token
    plan.origins = operands.origins
    return plan


@dataclass(frozen=True)
class _UserFunction:
    function: Callable[..., Any]
    keywords: tuple[str, ...]
    """The names of the last operands."""
    same_rows: bool
    col_attrs: Mapping[int, ColAttrs]
    """Those of some operands, whose partitions come without them."""

    def infer_schema(self, samples: Sequence[Any], meta: Any) -> Schema:
        if meta is None:
            try:
                with np.errstate(all="ignore"), settings.task_device("cpu"):
                    meta = self._call(samples)
            except Exception as error:
                raise ValueError(
                    f"{funcname(self.function)} failed on the made-up rows from which its result's "
                    f"type is inferred ({error!r}). Pass meta=, a Ragged or an array like its "
                    "result."
                ) from error
        schema = self._as_chunk(meta).schema
        if self._inherits_attrs(schema):
            return replace(schema, row_attrs=samples[0].schema.row_attrs)
        return schema

    def apply(self, schema: Schema, *operands: Any) -> Chunk:
        first = operands[0]
        if not len(first):
            return empty_chunk(schema.for_tasks)
        result = self._as_chunk(self._call(operands))
        name = funcname(self.function)
        if self.same_rows and len(result) != len(first):
            raise ValueError(
                f"Expected {name} to keep its {len(first)} rows, as same_rows=True says, but it "
                f"returned {len(result)}."
            )
        if not len(result):
            return empty_chunk(schema.for_tasks)
        if self._inherits_attrs(result.schema):
            result = result._labelled(first.row_attrs)
        names = {"here": "meta", "there": f"the result of {name}"}
        schema.require(result.schema, **names)
        schema.col_attrs.require(result.schema.col_attrs, **names)
        return as_partition(result)

    def _inherits_attrs(self, result: Schema) -> bool:
        return self.same_rows and not result.row_attrs

    def _call(self, operands: Sequence[Any]) -> Any:
        values = [_on_device(operand) for operand in operands]
        for at, col_attrs in self.col_attrs.items():
            values[at] = values[at]._with_col_attrs(col_attrs)
        positional = len(values) - len(self.keywords)
        keywords = dict(zip(self.keywords, values[positional:], strict=True))
        return self.function(*values[:positional], **keywords)

    def _as_chunk(self, result: Any) -> Chunk:
        return result_as_chunk(result, funcname(self.function))


def result_as_chunk(result: Any, maker: str) -> Chunk:
    """Return what a user's function gave as a chunk."""
    if isinstance(result, Ragged | CSR):
        return result.tocsr() if isinstance(result, CSR) else result
    if is_array(result) and result.ndim:
        return Dense(result)
    raise TypeError(
        f"Expected {maker} to return, and meta to be, a Ragged, a CSR or an array with rows along "
        f"its first axis, got {type(result).__name__}."
    )


def _on_device(operand: Any) -> Any:
    # Copies, since other steps and tasks share the originals and the function may work in place.
    if isinstance(operand, Chunk):
        return public_form(join([operand.to(settings.device())]))
    if is_array(operand) and operand.dtype.kind in "biufc":
        moved = to_device(operand, settings.device())
        return moved.copy() if moved is operand else moved
    return copy.copy(operand) if isinstance(operand, dict | list | set | np.ndarray) else operand


def _sample(schema: Schema) -> Chunk:
    """Make up two rows; many functions fail, or change type, on none."""
    sizes = [2] + [2 * _SAMPLE_LENGTH] * schema.ragged_axes
    layers = [np.arange(0, inner + 1, inner // outer) for outer, inner in itertools.pairwise(sizes)]
    attrs = {name: np.ones(2, np.int64).astype(named_dtype(t)) for name, t in schema.row_attrs}
    if schema.columns is not None:
        width = min(schema.columns, _SAMPLE_LENGTH)
        arrays = np.ones(2 * width, schema.dtype), np.tile(range(width), 2), np.arange(3) * width
        matrix = CSR(*arrays, shape=(2, schema.columns), row_attrs=attrs)
        return matrix._with_col_attrs(schema.col_attrs)  # type: ignore[no-any-return]
    return assemble(np.ones((sizes[-1], *schema.dense_shape), schema.dtype), layers, attrs)
