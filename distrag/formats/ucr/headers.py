"""Decide whether a line at the top of a delimited file is a title, a header or a series.

Column headings may be numbers, as in ``id,0,1,2`` or ``country,2001,2002``, so a line is compared
with the lines below it. Where the evidence is weak, the answer is `Role.UNCLEAR` and the user must
decide, since a wrong guess would silently add or drop a series.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from distrag.formats.lines import MISSING
from distrag.formats.ucr.fields import are_numbers, is_number, numbers

Row: TypeAlias = Sequence[str]
"""The fields of one line, stripped of white space."""

LABEL_HEADINGS = frozenset({"label", "labels", "class", "classes", "class_val", "target"})
INDEX_HEADINGS = frozenset({"", "unnamed: 0", "index"})

# Headings of a label or name column that are never the name of a class or of a series.
_SURE_HEADING = re.compile(r"(.*[ _])?(id|name|label)|labels|class(es|_val)?|key|index|unnamed: 0|")
# Common headings of such a column that could also be a label.
_LIKELY_HEADING = re.compile(
    r"(.*[ _])?code|target|category|type|group|series|sample|subject|sensor|station|item|product"
    r"|country|region|state|city|time|step|date|year|month|day|hour|wavelength"
)
_WORD_OR_TIME = re.compile(
    r".*[^\W\d_eE].*|[eE]\S*|\d+([-/:]\d+)+([ T][-+\d:.]+)?|\d\d?\.\d\d?\.\d{4}"
)
_NUMBER_WITH_A_UNIT = re.compile(r"[-+\N{MINUS SIGN}]?\d*[.,]\d.*")
_WHOLE_WITH_A_UNIT = re.compile(r"\d+ ?[^\W\d]+")
_MISSING_WORDS = frozenset({*map(str.lower, MISSING), "nil", "missing"})
_YEAR = re.compile(r"(1[89]|2[01])[0-9][0-9]")
_MAX_WORDS_EXAMINED = 8


class Role(enum.Enum):
    """What a line at the top of a file is."""

    TITLE = enum.auto()
    HEADER = enum.auto()
    SERIES = enum.auto()
    UNCLEAR = enum.auto()


def role_of(row: Row, below: Sequence[Row], has_labels: bool) -> Role:
    """Return the role of the line `row`, given the lines `below` it."""
    series = [line for line in below if is_series(line, has_labels)]
    labels = [line[0] for line in series] if has_labels else []
    values = row[1:] if has_labels else row
    if row[0] and are_numbers(row) and is_series(row, has_labels):
        return _role_of_bare_numbers(row, series, has_labels)
    # "s1" resembles the label "s2". A plain "s" does not: it is more likely the column's heading.
    resembles_labels = stem(row[0]) in {stem(line) for line in labels} - {"", row[0]}
    # A label that recurs below marks a series, unless the whole line is a repeated header.
    if row[0] in labels and not (row in below and is_label_heading(row[0])):
        return Role.SERIES
    if not any(row[1:]) and (has_labels or not is_number(row[0])):
        return Role.UNCLEAR if resembles_labels else _role_of_lone_field(row, below, labels)
    if are_numbers(values):
        if has_labels:
            return Role.SERIES if resembles_labels else _role_of_numbers(row, below, series)
        if counts_from(0, row[1:]) and len(row) > 2:  # pandas writes ",0,1,2" above its index
            return Role.HEADER
        return Role.UNCLEAR if _is_evenly_spaced(row[1:]) else Role.SERIES
    headings = [field for field in values if field]
    if not _are_headings(headings):
        is_partly_numbered = _are_headings(words := [h for h in headings if not is_number(h)])
        # Such as pandas' ",label,0,1,2" and "0,1,2,label".
        if is_partly_numbered and LABEL_HEADINGS & {word.lower() for word in words}:
            return Role.HEADER
        return Role.UNCLEAR if is_partly_numbered else Role.SERIES
    if is_number(row[0]) and row[0] and not LABEL_HEADINGS & {h.lower() for h in headings}:
        return Role.UNCLEAR
    if is_label_heading(row[0]) and len(row) > 2:
        return Role.HEADER
    if all(map(_WHOLE_WITH_A_UNIT.fullmatch, headings)) or (
        resembles_labels and len(headings) == 1
    ):
        return Role.UNCLEAR  # perhaps a series with bad values, such as "s1,5kg,6kg"
    # A title may have several fields too, as in "Made by,Ada". Then the real header follows it.
    next_role = role_of(below[0], below[1:], has_labels) if below else Role.SERIES
    if next_role is not Role.SERIES and width(row) < width(below[0]):
        return Role.TITLE
    is_above_header = next_role is Role.HEADER and is_label_heading(below[0][0])
    return Role.TITLE if is_above_header else Role.HEADER


def is_series(row: Row, has_labels: bool) -> bool:
    """Return whether a line would parse as a series with at least one non-empty value."""
    values = row[1:] if has_labels else row
    return any(values) and are_numbers(values)


def is_label_heading(heading: str) -> bool:
    """Return whether a heading is a common one for a column of labels or names."""
    return any(regex.fullmatch(heading.lower()) for regex in (_SURE_HEADING, _LIKELY_HEADING))


def stem(name: str) -> str:
    """Return a heading without its numbers: ``t`` for each of ``t``, ``t1`` and ``t_2``."""
    return "" if is_number(name) else re.sub(r"[-+_. ]*\d+", "", name)


def _are_headings(fields: Row) -> bool:
    """Return whether fields are distinct words or times, rather than badly written values."""
    return len(set(fields)) == len(fields) and all(
        _WORD_OR_TIME.fullmatch(field)
        and not is_number(field)
        and (field[-4:].isdecimal() or not _NUMBER_WITH_A_UNIT.fullmatch(field))
        and field.lower() not in _MISSING_WORDS
        for field in fields
    )


def _role_of_lone_field(row: Row, below: Sequence[Row], labels: Sequence[str]) -> Role:
    """Classify a line with one field: a title, a label without values, or a wrong delimiter."""
    words = re.split(r"[\s,;]+", row[0])[:_MAX_WORDS_EXAMINED]
    is_mostly_numbers = 2 * sum(map(is_number, words)) > len(words)
    if is_mostly_numbers or words[0] in labels:
        return Role.UNCLEAR
    if below and not is_series(below[0], True):
        return Role.TITLE
    may_be_label = len(words) == 1 < len(row) and not are_numbers(labels)
    is_above_header = bool(below) and role_of(below[0], below[1:], True) is Role.HEADER
    return Role.UNCLEAR if may_be_label and not is_above_header else Role.TITLE


def _role_of_numbers(row: Row, below: Sequence[Row], series: Sequence[Row]) -> Role:
    """Classify a line with a non-numeric label and then numbers, which may be headings."""
    label, *values = row[: width(row)]
    others = [line[1 : width(line)] for line in series]
    labels, columns = [line[0] for line in series], max(map(len, others), default=0)
    if not is_monotonic(values):
        return Role.SERIES
    spans_columns, is_sure = len(values) >= columns, _SURE_HEADING.fullmatch(label.lower())
    if spans_columns and is_sure and (label or _is_evenly_spaced(values)):
        return Role.HEADER
    are_years = _is_evenly_spaced(values) and _are_years_unlike(values, others)
    if spans_columns and is_label_heading(label) and are_years:
        return Role.HEADER
    if is_sure or (labels and are_numbers(labels)):
        return Role.UNCLEAR
    if len(values) == 1 < columns:  # perhaps a title, such as "Experiment 2"
        is_above_table = columns > 2 and len(others) > 1 and min(map(len, others)) == columns
        is_above_header = role_of(below[0], below[1:], True) is Role.HEADER
        return Role.UNCLEAR if is_above_table or is_above_header else Role.SERIES
    is_suspect = spans_columns and (is_label_heading(label) or _stands_out(values, others))
    return Role.UNCLEAR if is_suspect else Role.SERIES


def _role_of_bare_numbers(row: Row, series: Sequence[Row], has_labels: bool) -> Role:
    """Classify a line of only numbers, such as the ``0,1,2`` of pandas' unnamed columns."""
    if not series or len(row) < max(2, *map(width, series)) or not is_monotonic(row):
        return Role.SERIES
    others = [line[1:] if has_labels else line for line in series]
    if counts_from(0, row):
        if _are_all_decimals(others):
            return Role.HEADER
    elif has_labels and row[0] in (line[0] for line in series):
        return Role.SERIES
    return Role.UNCLEAR if _stands_out(row, others) else Role.SERIES


def _stands_out(values: Row, others: Sequence[Row]) -> bool:
    """Return whether monotonic `values` differ from the `others` lines by more than chance."""
    if others and _are_years_unlike(values, others):
        return True
    # A short series often rises or falls by chance.
    min_length = 4 if len(others) > 1 else 5
    if "".join(values).isdecimal() and _are_all_decimals(others):
        return len(values) >= min_length - 1
    if counts_from(0, values) or counts_from(1, values):
        min_length -= 1
    is_as_regular = _is_evenly_spaced if _is_evenly_spaced(values) else is_monotonic
    return len(values) >= min_length and 2 * sum(map(is_as_regular, others)) < len(others)


def width(row: Row) -> int:
    """Return the number of fields, not counting empty ones at the end."""
    return max((at for at, field in enumerate(row, 1) if field), default=0)


def counts_from(start: int, fields: Row) -> bool:
    """Return whether fields are the consecutive integers from `start` on."""
    return all(field == str(number) for number, field in enumerate(fields, start))


def _is_evenly_spaced(fields: Row) -> bool:
    """Return whether two or more numbers rise or fall in equal steps."""
    if len(fields) < 2 or not np.isfinite(values := numbers(fields)).all():
        return False
    steps = np.diff(values / 2)  # halved, so that no difference overflows
    return is_monotonic(fields) and bool((steps == steps[0]).all())


def is_monotonic(fields: Row) -> bool:
    """Return whether numbers strictly rise or strictly fall, as numeric headings do."""
    values = numbers(fields)
    return bool((values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all())


def _are_years_unlike(values: Row, others: Sequence[Row]) -> bool:
    """Return whether `values` are two or more years, and none of the `others` is all years."""
    first, *rest = (all(map(_YEAR.fullmatch, line)) for line in (values, *others))
    return len(values) > 1 and first and not any(rest)


def _are_all_decimals(rows: Sequence[Row]) -> bool:
    """Return whether every number has a decimal point or an exponent, as written floats do."""
    fields = [field for row in rows for field in row if any(map(str.isdecimal, field))]
    return bool(fields) and all("." in field or "e" in field for field in fields)
