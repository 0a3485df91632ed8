"""HTML tables for ``_repr_html_`` in notebooks. Every cell is escaped, as it may be user text."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from html import escape

from distrag.arrays.core.schema import Schema, describe_shape

PREVIEW_ROWS = 5
_MAX_LENGTH = 200  # of the text in a cell


def summary(title: str, schema: Schema, rows: int | None, others: Mapping[str, str]) -> str:
    """Return a title and a table of the shape, dtype and attribute names, followed by `others`.

    `rows` is None if the number of rows is unknown. Empty facts are left out.
    """
    facts = {"shape": describe_shape(schema.shape(rows)), "dtype": schema.dtype.name}
    if schema.fields:
        facts = {"rows": "?" if rows is None else f"{rows:,}"}
        facts |= {f"column {name!r}": field.describe_row() for name, field in schema.fields}
    facts |= {
        "row_attrs": ", ".join(f"{name} ({kind})" for name, kind in schema.row_attrs),
        "col_attrs": ", ".join(schema.col_attrs),
        "metadata": ", ".join(f"{name}={v!r}" for name, v in schema.metadata.entries.items()),
        **others,
    }
    lines = (_cells("th", [name]) + _cells("td", [fact]) for name, fact in facts.items() if fact)
    return f"<strong>{escape(title)}</strong>{_table(lines)}"


def table(columns: Sequence[tuple[str, Iterable[object]]]) -> str:
    """Return a table with a header row, given a (name, values) pair for each column."""
    names, values = zip(*columns, strict=True)
    return _table([_cells("th", names), *(_cells("td", row) for row in zip(*values, strict=True))])


def _table(lines: Iterable[str]) -> str:
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def _cells(tag: str, values: Iterable[object]) -> str:
    texts = (s if len(s) <= _MAX_LENGTH else s[:_MAX_LENGTH] + "…" for s in map(str, values))
    return "".join(f'<{tag} style="text-align: left">{escape(text)}</{tag}>' for text in texts)
