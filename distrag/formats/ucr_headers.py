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

from distrag.formats.ucr_fields import are_numbers, is_number, numbers

Row: TypeAlias = Sequence[str]

LABEL_HEADINGS = frozenset({"label", "labels", "class", "classes", "class_val", "target"})
INDEX_HEADINGS = frozenset({"", "unnamed: 0", "index"})

_SURE_HEADINGS = (LABEL_HEADINGS | INDEX_HEADINGS | {"id", "key"}) - {"target"}
_LIKELY_HEADING = re.compile(
    r"(.*[ _])?(id|name|code|label)|target|category|type|group|series|sample|subject|sensor|station"
    r"|item|product|country|region|state|city|time|step|date|year|month|day|hour|wavelength"
)
_WORD_OR_TIME = re.compile(
    r".*[^\W\d_eE].*|[eE]\S*|\d+([-/:]\d+)+([ T][-+\d:.]+)?|\d\d?\.\d\d?\.\d{4}"
)
_NUMBER_WITH_A_UNIT = re.compile(r"[-+\N{MINUS SIGN}]?\d*[.,]\d.*")
_WORDS_FOR_NOTHING = frozenset({"null", "none", "nil", "na", "missing"})
_YEARS = 1800, 2200
_MANY_COLUMNS = 8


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
    if row[0] in labels and not (row in below and names_labels(row[0])):  # a header may repeat
        return Role.SERIES
    if not any(row[1:]) and (has_labels or not is_number(row[0])):
        return _role_of_lone_field(row, below, labels)
    if are_numbers(values):
        return _role_of_numbers(row, series, has_labels)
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
    if _is_like_one_of(row[0], labels) and (len(headings) == 1 or headings[0][0].isdecimal()):
        return Role.UNCLEAR  # perhaps values with a unit, such as "s1,5kg,6kg"
    # A title may have several fields too, as in "Made by,Ada". A header below it gives that away.
    next_role = role_of(below[0], below[1:], has_labels) if below else Role.SERIES
    if next_role is not Role.SERIES and _width(row) < _width(below[0]):
        return Role.TITLE
    is_above_header = next_role is Role.HEADER and names_labels(below[0][0])
    return Role.TITLE if is_above_header else Role.HEADER


def is_series(row: Row, has_labels: bool) -> bool:
    """Tell whether a line would parse as a series."""
    values = row[1:] if has_labels else row
    return any(values) and are_numbers(values)


def names_labels(heading: str) -> bool:
    """Tell whether a heading is one that columns of labels or names commonly have."""
    return heading.lower() in _SURE_HEADINGS or bool(_LIKELY_HEADING.fullmatch(heading.lower()))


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
    is_mostly_numbers = 2 * sum(map(is_number, words[:_MANY_COLUMNS])) > len(words[:_MANY_COLUMNS])
    if is_mostly_numbers or words[0] in labels:
        return Role.UNCLEAR
    if below and not is_series(below[0], True):
        return Role.TITLE
    are_names = len(set(labels)) == len(labels) and not are_numbers(labels)
    may_be_label = _is_like_one_of(row[0], labels) or (are_names and len(words) == 1 < len(row))
    is_above_header = bool(below) and role_of(below[0], below[1:], True) is Role.HEADER
    return Role.UNCLEAR if may_be_label and not is_above_header else Role.TITLE


def _role_of_numbers(row: Row, series: Sequence[Row], has_labels: bool) -> Role:
    """Judge a line that would parse as a series, and does not begin with a number."""
    if not has_labels:  # the first field is empty, as above pandas' index
        if _step_of(row[1:]):
            return Role.HEADER if row[1] == "0" else Role.UNCLEAR
        return Role.SERIES
    (label, *values), labels = row[: _width(row)], [own[0] for own in series]
    if len(values) < 3 and label[:1].isupper() and len(label) > 3 and "".join(values).isdecimal():
        is_shortest = bool(series) and _width(row) < min(map(_width, series))
        if is_shortest and not _is_like_one_of(label, labels):
            return Role.UNCLEAR  # a title such as "Experiment 2"
    if not is_monotonic(values):
        return Role.SERIES
    is_even = _step_of(values) is not None
    if label.lower() in _SURE_HEADINGS:
        return Role.HEADER if is_even or label else Role.UNCLEAR
    if names_labels(label):
        return Role.HEADER if is_even else Role.UNCLEAR
    if not series or len(values) < max(map(_width, series)) - 1:
        return Role.SERIES  # a header would cover every column
    stands_out = _stands_out(values, [own[1:] for own in series])
    if are_numbers(labels) and len(values) > 1:
        return Role.HEADER if is_even and stands_out else Role.UNCLEAR
    return Role.UNCLEAR if stands_out and not _is_like_one_of(label, labels) else Role.SERIES


def _role_of_bare_numbers(row: Row, series: Sequence[Row], has_labels: bool) -> Role:
    """Judge a line such as ``0,1,2``, which pandas writes for columns that have no names."""
    if not series or len(row) < max(map(_width, series)) or len(row) < 2:
        return Role.SERIES
    values = [own[1:] if has_labels else own for own in series]
    is_numbering = list(row) == [str(number) for number in range(len(row))]
    if is_numbering and _are_all_decimals(values):
        return Role.HEADER
    if is_numbering and len(row) > 2 and not any(_step_of(own) for own in series):
        return Role.UNCLEAR
    is_odd = _step_of(row) is not None and len(row) > 2 and _stands_out(row, values, strongly=True)
    return Role.UNCLEAR if is_odd else Role.SERIES


def _stands_out(values: Row, others: Sequence[Row], strongly: bool = False) -> bool:
    """Tell whether values that rise or fall look like column numbers or times beside the others."""
    step = _step_of(values)
    is_as_regular = is_monotonic if step is None else _step_of
    if len(values) >= _MANY_COLUMNS and not any(map(is_as_regular, others)):
        return True
    if step is None:
        return False
    if _are_years(values) and not any(map(_are_years, others)):
        return True
    if _are_all_decimals(others):
        return True
    is_numbering = step == 1 and values[0] in ("0", "1") and len(values) > 2
    return is_numbering and not strongly and not any(map(_step_of, others))


def _is_like_one_of(label: str, labels: Sequence[str]) -> bool:
    """Tell whether labels are of one family, as are ``s1`` and ``s20``, or ``cat`` and ``dog``."""

    def pattern(text: str) -> str:
        if text.isalpha():
            return "".join("A" if letter.isupper() else "a" for letter in text)
        return re.sub(r"\d+", "0", text)

    return pattern(label) in map(pattern, labels)


def _width(row: Row) -> int:
    """Count the fields up to the last one that is not empty."""
    return max((at for at, field in enumerate(row, 1) if field), default=0)


def _step_of(fields: Row) -> int | None:
    """Return the step between fields that are evenly spaced integers, if they are."""
    if len(fields) < 2 or not all(re.fullmatch(r"-?[0-9]{1,18}", field) for field in fields):
        return None
    steps = np.unique(np.diff(np.array(fields, np.int64)))
    return int(steps[0]) if len(steps) == 1 and steps[0] else None


def is_monotonic(fields: Row) -> bool:
    """Tell whether numbers only rise or only fall, as those in a header do."""
    values = numbers(fields)
    return bool((values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all())


def _are_years(fields: Row) -> bool:
    return _step_of(fields) is not None and all(
        _YEARS[0] <= int(field) <= _YEARS[1] for field in fields
    )


def _are_all_decimals(rows: Sequence[Row]) -> bool:
    """Tell whether a program wrote these as floats, which it would have done on every line."""
    fields = [field for row in rows for field in row if any(map(str.isdecimal, field))]
    return bool(fields) and all("." in field or "e" in field for field in fields)
