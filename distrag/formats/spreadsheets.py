"""Write CSV whose text a spreadsheet will neither evaluate nor reinterpret."""

from __future__ import annotations

import csv
import re
from collections.abc import Mapping
from typing import Any, TextIO

from numpy.typing import NDArray

_FORMULA_MARKS = tuple("=+-@\N{FULLWIDTH EQUALS SIGN}\N{FULLWIDTH PLUS SIGN}")
# Text that a spreadsheet turns into a number, a date or a time, or whose apostrophe it drops.
_REINTERPRETED = re.compile(r"\s*[\d.,(][-+\d.,:/%()eE\s]*|'.*", re.DOTALL)
# Integers short enough that a spreadsheet shows them unchanged.
_PLAIN_INTEGER = re.compile(r"0|-?[1-9]\d{0,10}")


def is_formula(text: str) -> bool:
    """Return whether a spreadsheet may evaluate a cell with this text."""
    return text.lstrip().startswith(_FORMULA_MARKS)


def write_csv(columns: Mapping[str, NDArray[Any]], file: TextIO) -> None:
    """Write columns as CSV. Text that a spreadsheet would change gets a leading apostrophe."""
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(map(_escaped, columns))
    cells = (col if col.dtype.kind in "iuf" else map(_escaped, col) for col in columns.values())
    writer.writerows(zip(*cells, strict=True))


def _escaped(value: object) -> str:
    text = str(value)
    is_at_risk = is_formula(text) or _REINTERPRETED.fullmatch(text)
    return f"'{text}" if is_at_risk and not _PLAIN_INTEGER.fullmatch(text) else text
