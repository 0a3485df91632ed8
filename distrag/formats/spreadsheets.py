"""CSV that a spreadsheet may open."""

from __future__ import annotations

import csv
from collections.abc import Mapping
from typing import Any, TextIO

from numpy.typing import NDArray

_FORMULA_MARKS = tuple("=+-@\N{FULLWIDTH EQUALS SIGN}\N{FULLWIDTH PLUS SIGN}")


def is_formula(text: str) -> bool:
    """Tell whether a spreadsheet may evaluate a cell with this text."""
    return text.lstrip().startswith(_FORMULA_MARKS)


def write_csv(columns: Mapping[str, NDArray[Any]], file: TextIO) -> None:
    """Write a table. Text is quoted, and gets an apostrophe if it begins with one or a formula."""
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(map(_as_text, columns))
    cells = (own if own.dtype.kind in "iuf" else map(_as_text, own) for own in columns.values())
    writer.writerows(zip(*cells, strict=True))


def _as_text(value: object) -> str:
    text = str(value)
    return f"'{text}" if is_formula(text) or text.startswith("'") else text
