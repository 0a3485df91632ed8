"""Tables for notebooks. Every cell is escaped, since names and keys are users' text."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from html import escape

from distrag.arrays.core.schema import Schema, describe_shape

_MOST_CHARACTERS = 200


def summary(title: str, schema: Schema, rows: int | None, others: Mapping[str, str]) -> str:
    """Describe so many rows, with other facts."""
    facts = {
        "shape": describe_shape(schema.shape(rows)),
        "dtype": schema.dtype.name,
        "row_attrs": ", ".join(f"{name} ({kind})" for name, kind in schema.row_attrs),
        "col_attrs": ", ".join(schema.col_attrs),
        **others,
    }
    lines = (_cells("th", [name]) + _cells("td", [fact]) for name, fact in facts.items() if fact)
    return f"<strong>{escape(title)}</strong>{_table(lines)}"


def table(columns: Sequence[tuple[str, Iterable[object]]]) -> str:
    """Lay out named columns."""
    names, values = zip(*columns, strict=True)
    return _table([_cells("th", names), *(_cells("td", row) for row in zip(*values, strict=True))])


def _table(lines: Iterable[str]) -> str:
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def _cells(tag: str, values: Iterable[object]) -> str:
    texts = (
        text[:_MOST_CHARACTERS] + "…" * (len(text) > _MOST_CHARACTERS) for text in map(str, values)
    )
    return "".join(f'<{tag} style="text-align: left">{escape(text)}</{tag}>' for text in texts)
