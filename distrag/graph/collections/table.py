"""The lazy table."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

from dask.delayed import Delayed, delayed

from distrag.arrays import Dense, LossyCodec, Schema, Table, empty_rows
from distrag.arrays.core.validation import integers
from distrag.arrays.methods.tables import TableMethods
from distrag.arrays.steps import Effect, Step, indexing, long_format
from distrag.graph.collections.protocol import collection_of, joined_result
from distrag.graph.collections.rows import LazyRows, persisted
from distrag.graph.plans import repartition, results
from distrag.graph.plans.assign_attrs import AssignAttrs
from distrag.graph.plans.base import Plan
from distrag.graph.plans.encode import Encoded
from distrag.graph.plans.selection import VALUES_ONLY
from distrag.graph.plans.table import Zip
from distrag.graph.shuffle.take import take
from distrag.store.codecs import by_column


class TableCollection(LazyRows[Table], TableMethods, kind="table"):
    """A lazy `Table`. `table`, `from_zarr` and `read_parquet` make one.

    Each column is a collection of its own kind, and a job reads only the columns that it uses.
    """

    _plan: Zip

    def __init__(self, plan: Plan) -> None:
        super().__init__(Zip.of(plan))

    def persist(
        self, *, codec: LossyCodec | Mapping[str, LossyCodec] | None = None, **options: Any
    ) -> Self:
        """Compute the partitions and keep them on the workers' devices.

        `codec` maps the names of columns to the codecs under which they are kept. Columns that come
        straight from a store with a lossy codec stay compressed. `options` go to the scheduler.
        """
        codecs, plan = by_column(codec, self._schema), self._plan
        columns = [(_without_attrs(c.values), codecs.get(name)) for name, c in plan.fields.items()]
        rows, *fields = persisted([(plan.rows, None), *columns], options)
        return self._of_its_kind(Zip(rows, dict(zip(plan.fields, fields, strict=True))))

    def to_long(self) -> Any:
        """Return a Dask DataFrame with a line for each frame, as `Table.to_long` does."""
        import dask.dataframe as dd  # It needs pandas.

        parts = [delayed(long_format.to_long)(part) for part in self.to_delayed()]
        return dd.from_delayed(parts, empty_rows(self._schema).to_long(), verify_meta=False)

    def _column(self, name: str) -> Any:
        return collection_of(self._plan.fields[name])

    def _with_columns(self, names: Sequence[str]) -> Self:
        plan = self._plan
        return self._of_its_kind(Zip(plan.rows, {name: plan.fields[name] for name in names}))

    def _take_positions(self, positions: Any) -> Self:
        step = Step(Effect.ROWS, indexing.take, {"allow_fill": False})
        return self._of_its_kind(take(self._plan, step, Dense(integers(positions, "indices"))))

    def _row(self, position: int) -> Delayed:
        plan = repartition.slice_rows(self._plan, slice(position, position + 1))
        calls = plan.each("row", functools.partial(_only_row, self._schema), VALUES_ONLY)
        return results.to_delayed(calls, plan.provenance)[0]


def _without_attrs(plan: Plan) -> Plan:
    if not plan.attr_names or isinstance(plan, Encoded):  # Only that very plan keeps its codes.
        return plan
    return AssignAttrs(plan, dict.fromkeys(plan.attr_names))


def _only_row(schema: Schema, table: Any) -> Any:
    return joined_result([table], schema)[0]
