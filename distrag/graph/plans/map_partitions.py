"""Plan `Collection.map_partitions`, which runs a user's function on every partition."""

from __future__ import annotations

import functools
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
    Table,
    columns_of,
    empty_rows,
    join_rows,
    public_form,
)
from distrag.arrays.core.attrs.metadata import NO_METADATA, Metadata
from distrag.arrays.steps import Effect
from distrag.device import is_array, resolve_device, to_device
from distrag.graph.plans.base import Plan, dashboard_name
from distrag.graph.plans.operands import Operands, snapshot
from distrag.graph.plans.recipes import as_partition
from distrag.graph.plans.selection import EVERYTHING
from distrag.graph.plans.user_function import UserFunctionPlan
from distrag.graph.runtime import config
from distrag.graph.udf import row_order
from distrag.graph.udf.captured_variables import Watch
from distrag.graph.udf.function_tokens import fingerprint

_MAX_COPIED_MEMBERS = 10_000


def map_partitions(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    *,
    meta: Any,
    same_rows: bool,
) -> Plan:
    """Plan a call of `function` on each partition. The first argument must be a plan."""
    operands = Operands([*arguments, *keywords.values()], chunks_have_rows=False)
    first = operands.first
    samples = operands.samples(row_order.sample_rows)
    schemas = {at: s.schema for at, s in enumerate(samples) if isinstance(s, Chunk | Table)}
    user = _UserFunction(function, tuple(keywords), same_rows, schemas)
    # The hash and the watch are made before the function is tried, since it may fill a cache.
    identity = fingerprint(function), tuple(keywords), same_rows, operands.identity
    uncopied = [operand for operand in operands.plain if not is_array(operand)]
    watch = Watch(functools.partial(function, *uncopied), funcname(function))
    with watch.running():
        schema = user.infer_schema(samples, meta)
        if same_rows and meta is None:
            user.try_for_order(operands)
    recipes = [
        (user.apply, schema, *operands.arguments(index, EVERYTHING))
        for index in range(first.npartitions)
    ]
    sizes = first.sizes.of_the_same_rows(schema)
    return UserFunctionPlan(
        f"{first.name}-{dashboard_name(function)}",
        (identity, schema),
        schema,
        sizes if same_rows else sizes.with_unknown_rows(),
        recipes,
        watch=watch,
        inputs=operands.inputs,
        effect=Effect.ROWWISE if same_rows else None,
    )


@dataclass(frozen=True)
class _UserFunction:
    """Calls a user's function on chunks, and checks what it returns."""

    function: Callable[..., Any]
    keywords: tuple[str, ...]
    """The names under which the last operands are passed."""
    same_rows: bool
    schemas: Mapping[int, Schema]
    """By operand position. They have the column attributes and metadata, which partitions lack."""

    def infer_schema(self, samples: Sequence[Any], meta: Any) -> Schema:
        """Return the schema of `meta`, or if that is None, of the result for sample rows."""
        if meta is None:
            try:
                meta = self._try_on(samples)
            except Exception as error:
                raise ValueError(
                    f"{funcname(self.function)} failed on the made-up rows from which its result's "
                    f"type is inferred ({error!r}). Pass meta=, a Ragged or an array like its "
                    "result."
                ) from error
        schema: Schema = self._as_chunk(meta).schema
        if self._inherits_attrs(schema):
            return replace(schema, row_attrs=samples[0].schema.row_attrs)
        return schema

    def try_for_order(self, operands: Operands) -> None:
        """Raise if the function reorders sample rows."""

        def call(make_rows: Callable[[Schema], Chunk]) -> Any:
            return self._as_chunk(self._try_on(operands.samples(make_rows)))

        if row_order.reorders_samples(call):
            raise self._reordered()

    def apply(self, schema: Schema, *operands: Any) -> Any:
        """Run on one partition. Raises if the result breaks `schema` or `same_rows`."""
        first = operands[0]
        if not len(first):
            return empty_rows(schema.for_tasks)
        result = self._as_chunk(self._call(operands))
        name = funcname(self.function)
        if self.same_rows and len(result) != len(first):
            raise ValueError(
                f"Expected {name} to keep its {len(first)} rows, as same_rows=True says, but it "
                f"returned {len(result)}."
            )
        if not len(result):
            return empty_rows(schema.for_tasks)
        if self.same_rows and row_order.is_reordered(first, result):
            raise self._reordered()
        if self._inherits_attrs(result.schema):
            result = result._labelled(first.row_attrs)
        return checked_partition(result, schema, f"the result of {name}", self.schemas[0].metadata)

    def _reordered(self) -> ValueError:
        return ValueError(
            f"Expected {funcname(self.function)} to keep its rows in their order, as "
            "same_rows=True says, but it reorders them. Put them back in order before it returns; "
            "or leave same_rows out, and return the rows with their row_attrs."
        )

    def _inherits_attrs(self, result: Schema) -> bool:
        return self.same_rows and not result.row_attrs

    def _try_on(self, samples: Sequence[Any]) -> Any:
        with np.errstate(all="ignore"), config.task_device("cpu"):
            return self._call(samples)

    def _call(self, operands: Sequence[Any]) -> Any:
        device = resolve_device(config.device())
        values = [
            _on_device(op._described_by(self.schemas[at]) if at in self.schemas else op, device)
            for at, op in enumerate(operands)
        ]
        positional = len(values) - len(self.keywords)
        keywords = dict(zip(self.keywords, values[positional:], strict=True))
        return self.function(*values[:positional], **keywords)

    def _as_chunk(self, result: Any) -> Any:
        return result_as_chunk(result, funcname(self.function))


def checked_partition(
    chunk: Chunk, schema: Schema, where: str, given: Metadata = NO_METADATA
) -> Chunk:
    """Return a chunk from user code as a partition. Raises if it lacks the expected schema.

    `given` is the metadata of the function's input, which its result may still have.
    """
    schema.require(chunk.schema, here="meta", there=where)
    for name, column in columns_of(chunk).items():
        expected = schema.by_column[name]
        expected.col_attrs.require(column.schema.col_attrs, here="meta", there=where)
        # Other entries would be dropped, and so could differ between partitions unseen.
        known = {**given.entries, **expected.metadata.entries}
        declared = Metadata.of(
            {entry: known[entry] for entry in column._metadata.entries if entry in known}
        )
        declared.require(column._metadata, here="meta", there=where)
    return as_partition(chunk)


def result_as_chunk(result: Any, maker: str) -> Any:
    """Convert what a user's function returned to a chunk. `maker` names it in the error."""
    if isinstance(result, Ragged | CSR | Table):  # A CSR may be a transposed view.
        return result.tocsr() if isinstance(result, CSR) else result
    if is_array(result) and result.ndim:
        return Dense(result)
    raise TypeError(
        f"Expected {maker} to return a Ragged, a CSR, a Table or an array with rows along its "
        f"first axis, got {type(result).__name__}. The same holds for meta."
    )


def _on_device(operand: Any, device: str) -> Any:
    """Return a copy of an operand on the device, since the function may change it in place."""
    if isinstance(operand, Chunk | Table):
        return public_form(join_rows([operand.to(device)]))
    if is_array(operand) and operand.dtype.kind in "biufc":
        moved = to_device(operand, device)
        return moved.copy() if moved is operand else moved
    # A large lookup table is not copied, since that would take longer than most functions do.
    if isinstance(operand, dict | list | set | tuple) and len(operand) > _MAX_COPIED_MEMBERS:
        return operand
    return snapshot(operand)
