"""CSV that a spreadsheet may open."""

from __future__ import annotations

import csv
import re
from collections.abc import Mapping
from typing import Any, TextIO

from numpy.typing import NDArray

_FORMULA_MARKS = tuple("=+-@\N{FULLWIDTH EQUALS SIGN}\N{FULLWIDTH PLUS SIGN}")
# Numbers, dates and times; and the apostrophe itself.
_CONVERTED = re.compile(r"\s*[\d.,(][-+\d.,:/%()eE\s]*|'.*", re.DOTALL)
_SHOWN_AS_IT_IS = re.compile(r"0|-?[1-9]\d{0,10}")


def is_formula(text: str) -> bool:
    """Tell whether a spreadsheet may evaluate a cell with this text."""
    return text.lstrip().startswith(_FORMULA_MARKS)


def write_csv(columns: Mapping[str, NDArray[Any]], file: TextIO) -> None:
    """Write a table. Text is quoted, and gets an apostrophe if a spreadsheet would change it."""
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(map(_as_text, columns))
    cells = (own if own.dtype.kind in "iuf" else map(_as_text, own) for own in columns.values())
    writer.writerows(zip(*cells, strict=True))


def _as_text(value: object) -> str:
    text = str(value)
    is_at_risk = is_formula(text) or _CONVERTED.fullmatch(text)
    return f"'{text}" if is_at_risk and not _SHOWN_AS_IT_IS.fullmatch(text) else text
