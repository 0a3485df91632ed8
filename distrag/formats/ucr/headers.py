"""Telling a title or a header from the first series of a delimited file.

Headings may be numbers, as in ``id,0,1,2`` or ``country,2001,2002``, so a line is judged beside the
lines below it. Each is given as its fields. Where the evidence is weak the answer is `UNCLEAR`,
and the user has to say, since a wrong guess would add or drop a series without a word.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from distrag.formats.ucr.fields import are_numbers, is_number, numbers

Row: TypeAlias = Sequence[str]

LABEL_HEADINGS = frozenset({"label", "labels", "class", "classes", "class_val", "target"})
INDEX_HEADINGS = frozenset({"", "unnamed: 0", "index"})

# No class or series is named like the first of these. The second may well be a label.
_SURE_HEADING = re.compile(r"(.*[ _])?(id|name|label)|labels|class(es|_val)?|key|index|unnamed: 0|")
_LIKELY_HEADING = re.compile(
    r"(.*[ _])?code|target|category|type|group|series|sample|subject|sensor|station|item|product"
    r"|country|region|state|city|time|step|date|year|month|day|hour|wavelength"
)
_WORD_OR_TIME = re.compile(
    r".*[^\W\d_eE].*|[eE]\S*|\d+([-/:]\d+)+([ T][-+\d:.]+)?|\d\d?\.\d\d?\.\d{4}"
)
_NUMBER_WITH_A_UNIT = re.compile(r"[-+\N{MINUS SIGN}]?\d*[.,]\d.*")
_WHOLE_WITH_A_UNIT = re.compile(r"\d+ ?[^\W\d]+")
_WORDS_FOR_NOTHING = frozenset({"null", "none", "nil", "na", "missing"})
_YEAR = re.compile(r"(1[89]|2[01])[0-9][0-9]")
_WORDS_TO_JUDGE = 8


class Role(enum.Enum):
    """What a line at the top of a file is."""

    TITLE = enum.auto()
    HEADER = enum.auto()
    SERIES = enum.auto()
    UNCLEAR = enum.auto()


def role_of(row: Row, below: Sequence[Row], has_labels: bool) -> Role:
    """Judge a line by the lines below it."""
    series = [own for own in below if is_series(own, has_labels)]
    labels = [own[0] for own in series] if has_labels else []
    values = row[1:] if has_labels else row
    is_comment = row[0] == "#" or row[0].startswith("# ")  # as np.savetxt writes its header
    if is_comment and (not is_series(row, True) or is_monotonic(row[1:])):
        return Role.TITLE
    if row[0] and are_numbers(row) and is_series(row, has_labels):
        return _role_of_bare_numbers(row, series, has_labels)
    # As "s1" is of "s2". A plain "s" above those is more likely their heading.
    is_kin = stem(row[0]) in {stem(own) for own in labels} - {"", row[0]}
    if row[0] in labels and not (row in below and names_labels(row[0])):  # a header may repeat
        return Role.SERIES
    if not any(row[1:]) and (has_labels or not is_number(row[0])):
        return Role.UNCLEAR if is_kin else _role_of_lone_field(row, below, labels)
    if are_numbers(values):
        if has_labels:
            return Role.SERIES if is_kin else _role_of_numbers(row, below, series)
        if counts_from(0, row[1:]) and len(row) > 2:  # as above pandas' index
            return Role.HEADER
        return Role.UNCLEAR if _is_even(row[1:]) else Role.SERIES
    headings = [field for field in values if field]
    if not _are_headings(headings):
        is_partly_numbered = _are_headings(words := [h for h in headings if not is_number(h)])
        # Such as pandas' ",label,0,1,2" and "0,1,2,label".
        if is_partly_numbered and LABEL_HEADINGS & {word.lower() for word in words}:
            return Role.HEADER
        return Role.UNCLEAR if is_partly_numbered else Role.SERIES
    if is_number(row[0]) and row[0] and not LABEL_HEADINGS & {h.lower() for h in headings}:
        return Role.UNCLEAR
    if names_labels(row[0]) and len(row) > 2:
        return Role.HEADER
    if all(map(_WHOLE_WITH_A_UNIT.fullmatch, headings)) or (is_kin and len(headings) == 1):
        return Role.UNCLEAR  # perhaps a series with bad values, such as "s1,5kg,6kg"
    # A title may have several fields too, as in "Made by,Ada". A header below it gives that away.
    next_role = role_of(below[0], below[1:], has_labels) if below else Role.SERIES
    if next_role is not Role.SERIES and width(row) < width(below[0]):
        return Role.TITLE
    is_above_header = next_role is Role.HEADER and names_labels(below[0][0])
    return Role.TITLE if is_above_header else Role.HEADER


def is_series(row: Row, has_labels: bool) -> bool:
    """Tell whether a line would parse as a series."""
    values = row[1:] if has_labels else row
    return any(values) and are_numbers(values)


def names_labels(heading: str) -> bool:
    """Tell whether a heading is one that columns of labels or names commonly have."""
    return any(own.fullmatch(heading.lower()) for own in (_SURE_HEADING, _LIKELY_HEADING))


def stem(name: str) -> str:
    """Return a name without its numbers, so that ``t``, ``t1`` and ``t_2`` are alike."""
    return "" if is_number(name) else re.sub(r"[-+_. ]*\d+", "", name)


def _are_headings(fields: Row) -> bool:
    """Tell whether fields are distinct words or times, and not badly written values."""
    return len(set(fields)) == len(fields) and all(
        _WORD_OR_TIME.fullmatch(field)
        and not is_number(field)
        and (field[-4:].isdecimal() or not _NUMBER_WITH_A_UNIT.fullmatch(field))
        and field.lower() not in _WORDS_FOR_NOTHING
        for field in fields
    )


def _role_of_lone_field(row: Row, below: Sequence[Row], labels: Sequence[str]) -> Role:
    """Judge a title, which might also be a label with no values, or have the wrong delimiter."""
    words = re.split(r"[\s,;]+", row[0])
    is_mostly_numbers = 2 * sum(map(is_number, words[:_WORDS_TO_JUDGE])) > len(
        words[:_WORDS_TO_JUDGE]
    )
    if is_mostly_numbers or words[0] in labels:
        return Role.UNCLEAR
    if below and not is_series(below[0], True):
        return Role.TITLE
    may_be_label = len(words) == 1 < len(row) and not are_numbers(labels)
    is_above_header = bool(below) and role_of(below[0], below[1:], True) is Role.HEADER
    return Role.UNCLEAR if may_be_label and not is_above_header else Role.TITLE


def _role_of_numbers(row: Row, below: Sequence[Row], series: Sequence[Row]) -> Role:
    """Judge a line that would parse as a series, and whose label is no number."""
    (label, *values), others = row[: width(row)], [own[1 : width(own)] for own in series]
    labels, columns = [own[0] for own in series], max(map(len, others), default=0)
    if not is_monotonic(values):
        return Role.SERIES
    covers, is_sure = len(values) >= columns, _SURE_HEADING.fullmatch(label.lower())
    if covers and is_sure and (label or _is_even(values)):
        return Role.HEADER
    if covers and names_labels(label) and _is_even(values) and _are_only_years(values, others):
        return Role.HEADER
    if is_sure or (labels and are_numbers(labels)):
        return Role.UNCLEAR
    if len(values) == 1 < columns:  # perhaps a title, such as "Experiment 2"
        is_above_table = columns > 2 and len(others) > 1 and min(map(len, others)) == columns
        is_above_header = role_of(below[0], below[1:], True) is Role.HEADER
        return Role.UNCLEAR if is_above_table or is_above_header else Role.SERIES
    is_odd = covers and (names_labels(label) or _stands_out(values, others))
    return Role.UNCLEAR if is_odd else Role.SERIES


def _role_of_bare_numbers(row: Row, series: Sequence[Row], has_labels: bool) -> Role:
    """Judge a line such as ``0,1,2``, which pandas writes for columns that have no names."""
    if not series or len(row) < max(2, *map(width, series)) or not is_monotonic(row):
        return Role.SERIES
    others = [own[1:] if has_labels else own for own in series]
    if counts_from(0, row):
        if _are_all_decimals(others):
            return Role.HEADER
    elif has_labels and row[0] in (own[0] for own in series):
        return Role.SERIES
    return Role.UNCLEAR if _stands_out(row, others) else Role.SERIES


def _stands_out(values: Row, others: Sequence[Row]) -> bool:
    """Tell whether values that rise or fall differ from the other lines by more than chance."""
    if others and _are_only_years(values, others):
        return True
    enough = 4 if len(others) > 1 else 5
    if "".join(values).isdecimal() and _are_all_decimals(others):
        return len(values) >= enough - 1
    if counts_from(0, values) or counts_from(1, values):
        enough -= 1
    is_as_regular = _is_even if _is_even(values) else is_monotonic
    return len(values) >= enough and 2 * sum(map(is_as_regular, others)) < len(others)


def width(row: Row) -> int:
    """Count the fields up to the last one that is not empty."""
    return max((at for at, field in enumerate(row, 1) if field), default=0)


def counts_from(start: int, fields: Row) -> bool:
    """Tell whether fields are consecutive integers, as the numbers of columns are."""
    return all(field == str(number) for number, field in enumerate(fields, start))


def _is_even(fields: Row) -> bool:
    """Tell whether numbers rise or fall in equal steps."""
    if len(fields) < 2 or not np.isfinite(values := numbers(fields)).all():
        return False
    steps = np.diff(values / 2)  # halved, so that no difference overflows
    return is_monotonic(fields) and bool((steps == steps[0]).all())


def is_monotonic(fields: Row) -> bool:
    """Tell whether numbers only rise or only fall, as those in a header do."""
    values = numbers(fields)
    return bool((values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all())


def _are_only_years(values: Row, others: Sequence[Row]) -> bool:
    """Tell whether these are several years, and no other line is."""
    first, *rest = (all(map(_YEAR.fullmatch, own)) for own in (values, *others))
    return len(values) > 1 and first and not any(rest)


def _are_all_decimals(rows: Sequence[Row]) -> bool:
    """Tell whether a program wrote these as floats, which it would have done on every line."""
    fields = [field for row in rows for field in row if any(map(str.isdecimal, field))]
    return bool(fields) and all("." in field or "e" in field for field in fields)
