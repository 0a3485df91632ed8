"""Plans for tables. A table is one ordinary plan for each column, and one for its attributes.

All of them have the same rows in each partition. An operation on rows is applied to each by
`Zip.map_columns`, so a job that uses one column never asks for another. Where the columns share
work, such as a mask or a user's function, their calls have equal keys, and it runs once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, Schema, Table, assemble_table
from distrag.arrays.core.schema import joined_schema, table_schema
from distrag.arrays.steps import Effect, Step, indexing
from distrag.graph.plans import repartition
from distrag.graph.plans.base import PassThrough, Plan, Resolved
from distrag.graph.plans.blockwise import Blockwise, with_attrs_of
from distrag.graph.plans.operands import Operands
from distrag.graph.plans.selection import EVERYTHING, Selection
from distrag.graph.runtime.calls import Call
from distrag.store import Depth


class Zip(Plan):
    """A table, whose partitions are `Table`s. `rows` has its attributes, and `fields` its columns.

    The plans that it is given must have the same rows in each partition.
    """

    _treats_partitions_alike = True

    def __init__(self, rows: Plan, fields: Mapping[str, Plan]) -> None:
        self.rows = rows if type(rows) is AttrsOnly else AttrsOnly(rows)
        self.fields = {name: Column(plan, self.rows) for name, plan in fields.items()}
        columns = list(self.fields.values())
        schemas = {name: column.schema for name, column in self.fields.items()}
        largest = max(columns, key=lambda column: column.nbytes.sum())
        sizes = replace(
            self.rows.sizes,
            items=largest.sizes.items,
            total_is_exact=all(column.sizes.total_is_exact for column in columns),
            is_guess=any(column.sizes.is_guess for column in columns),
            table=None,
        )
        schema = table_schema(self.rows.schema.row_attrs, schemas)
        super().__init__(
            columns[0].name, list(fields), schema, sizes, inputs=columns, rows_of=self.rows
        )
        self.attr_tokens = self.rows.attr_tokens

    @classmethod
    def of(cls, plan: Plan) -> Zip:
        """Take apart a plan that computes whole tables, as a user's function does."""
        if isinstance(plan, Zip):
            return plan
        return cls(_Field(plan, None), {name: _Field(plan, name) for name, _ in plan.schema.fields})

    @property
    def columns(self) -> list[Plan]:
        """The plans from which the columns have their values."""
        return [column.values for column in self.fields.values()]

    def map_columns(self, function: Callable[[Plan], Plan]) -> Zip:
        """Apply an operation on rows to the attributes and to each column."""
        return Zip(function(self.rows), {name: function(c) for name, c in self.fields.items()})

    @functools.cached_property
    def resolved(self) -> Plan:
        """The same table with known numbers of rows, which are counted once for all columns."""
        return self if self.sizes.rows is not None else Zip(self.rows.resolved, self.fields)

    @property
    def value_bytes(self) -> NDArray[np.int64]:
        """An estimate of the size of all columns in each partition."""
        return np.asarray(sum(column.value_bytes for column in self.fields.values()))

    def _stored_attr(self, index: int, name: str) -> Any:
        return self.rows._stored_attr(index, name)

    def _widen(self, selection: Selection) -> Selection:
        return selection.unshared

    def _make_call(self, index: int, selection: Selection) -> Call:
        labels = self.rows.call(index, selection)
        if selection.depth is not Depth.VALUES:
            return labels
        values = (column.call(index, selection.with_attrs(())) for column in self.fields.values())
        return self._new_call(index, selection, _zipped, tuple(self.fields), labels, *values)


class AttrsOnly(PassThrough):
    """The rows of a plan with their attributes, and no values."""

    _treats_partitions_alike = True

    def __init__(self, source: Plan) -> None:
        source = source.rows if isinstance(source, Zip) else source
        schema = Schema(np.dtype(bool), 0, (0,), source.schema.row_attrs)
        sizes = replace(source.sizes, items=source.row_estimate).of_the_same_rows(schema)
        super().__init__(source, "attributes", schema, sizes)

    @functools.cached_property
    def resolved(self) -> Plan:
        """The same rows in known numbers. A count that the source has made is reused."""
        if self.sizes.rows is not None or "resolved" not in vars(self._source):
            return super().resolved
        return AttrsOnly(self._source.resolved)

    def _stored_values(self, index: int) -> None:
        return None

    def _widen(self, selection: Selection) -> Selection:
        return selection._replace(share=None)

    def _make_call(self, index: int, selection: Selection) -> Call:
        return self._source.call(index, selection._replace(depth=Depth.ATTRS, encoding=None))


class Column(PassThrough):
    """The values of one plan, with the attributes of another that has the same rows."""

    _treats_partitions_alike = True

    def __init__(self, values: Plan, rows: Plan) -> None:
        values = values.values if isinstance(values, Column) else values
        if values.sizes.rows is None and rows.sizes.rows is not None:
            values = Resolved(values, rows.sizes.rows[:, None])
        self.values: Plan = values
        self._rows = rows
        schema = replace(values.schema, row_attrs=rows.schema.row_attrs)
        super().__init__(values, "column", schema, inputs=[rows], rows_of=rows)
        self.text_bytes, self.attr_tokens = rows.text_bytes, rows.attr_tokens

    def _stored_attr(self, index: int, name: str) -> Any:
        return self._rows._stored_attr(index, name)

    def _widen(self, selection: Selection) -> Selection:
        needs_labels = selection.depth is Depth.ATTRS or selection.attrs_in(self.schema)
        return selection.unshared if needs_labels else selection

    def _make_call(self, index: int, selection: Selection) -> Call:
        wanted = selection.attrs_in(self.schema)
        if selection.depth is Depth.ATTRS:
            return self._rows.call(index, selection)
        values = self.values.call(index, selection.with_attrs(()))
        if not wanted:
            return values
        labels = self._rows.call(index, Selection(selection.rows, None, Depth.ATTRS, wanted))
        return self._new_call(index, selection, with_attrs_of, values, labels)


class _Field(Plan):
    """One column of a plan that computes whole tables, or for the name None, its attributes."""

    def __init__(self, source: Plan, name: str | None) -> None:
        self._source, self._field = source, name
        attrs = Schema(np.dtype(bool), 0, (0,), source.schema.row_attrs)
        schema = attrs if name is None else dict(source.schema.fields)[name]
        sizes = source.sizes.of_the_same_rows(schema)
        super().__init__(source.name, name, schema, sizes, inputs=[source], rows_of=source)
        self.attr_tokens = {attr: source.attr_tokens[attr] for attr in self.attr_names}

    def _widen(self, selection: Selection) -> Selection:
        return EVERYTHING

    def _make_call(self, index: int, selection: Selection) -> Call:
        return self._new_call(index, selection, _field_of, self._source.call(index), self._field)


def columns_by_name(plan: Plan) -> Mapping[str, Plan]:
    """Return a table's columns. Any other plan is one column, whose name is the empty string."""
    return plan.fields if isinstance(plan, Zip) else {"": plan}


def filter_rows(plan: Plan, mask: Plan) -> Plan:
    """Keep the rows of a plan, which may be a table, for which a mask is true."""
    plan, mask = Operands([plan, mask]).plans
    mask, step = Column(mask, AttrsOnly(plan)), Step(Effect.FILTER, indexing.filter_rows)
    return plan.map_columns(lambda column: Blockwise(step, [column, mask]))


def concatenate(tables: Sequence[Zip]) -> Zip:
    """Put the partitions of several tables one after another. The first orders the columns."""
    joined_schema([table.schema for table in tables])  # Its errors name the column.
    fields = {
        name: repartition.concatenate([table.fields[name] for table in tables])
        for name in tables[0].fields
    }
    return Zip(repartition.concatenate([table.rows for table in tables]), fields)


def _zipped(names: Sequence[str], labels: Chunk, *columns: Chunk) -> Any:
    return assemble_table(labels._row_attrs, dict(zip(names, columns, strict=True)))


def _field_of(table: Table, name: str | None) -> Chunk:
    return table._labels if name is None else table._chunks[name]
