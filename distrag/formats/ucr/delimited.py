"""The dialect of delimited time series files: ``.tsv``, ``.txt`` and ``.csv``."""

from __future__ import annotations

import csv
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from distrag.formats.lines import Line, TextFile
from distrag.formats.ucr import headers, spaces
from distrag.formats.ucr.fields import Fields, Labels, are_numbers, is_number, numbers
from distrag.formats.ucr.headers import INDEX_HEADINGS, LABEL_HEADINGS, Role, Row, stem, width
from distrag.formats.ucr.row_numbers import has_fractions, may_be_row_numbers

_LEAST_SAMPLE_LINES, _SAMPLE_LINES, _SAMPLE_LINES_WITH_COMMENTS = 6, 30, 1000
_SAMPLE_BYTES = 1 << 18
_MAX_FLOAT_CLASSES = 10
_MAX_CLASS_NUMBER = 100
_INDEX_OR_KEY = INDEX_HEADINGS | {"id", "key"}


class HeaderError(ValueError):
    """A file's header cannot be used, or it is unclear whether a line is a header."""


@dataclass(frozen=True)
class _Commented(TextFile):
    """A delimited file without its comments. A line that may be a series is not one of those."""

    delimiter: str | None = None

    def _is_comment(self, content: bytes) -> bool:
        return _is_comment(content.decode(errors="replace"), self.delimiter)


@dataclass(frozen=True)
class Delimited:
    """The dialect of a file in which each line holds a label and the values of one channel."""

    channels: ClassVar[int] = 1

    labels: Labels
    delimiter: str | None
    """None if fields are separated by runs of white space."""
    label_column: int = 0
    has_index: bool = False
    """Whether the first column is an index: row numbers or names, rather than labels or values."""
    has_keys: bool = False
    """Whether the index holds names, which are kept as ``row_attrs["key"]``."""
    has_hashes: bool = False
    """Whether the series begin with #, which then does not comment a line out."""
    spaced_width: int = 0
    """A line in which single spaces separate this many fields may have empty ones."""

    @classmethod
    def detect(cls, file: TextFile, labels: Labels, header: bool | None) -> tuple[Delimited, Line]:
        """Infer the dialect from the first lines. Return it, and the line of the first series.

        Raises ValueError if the file has no series, or if those lines are ambiguous.
        """
        sample, delimiter, lines = _sample(file, may_have_header=header is not False)
        with file.parsing(lines[-1]):
            spaced_width = 0 if delimiter else spaces.single_spaced_width([*map(file.text, lines)])
        dialect, rows = cls(labels, delimiter, spaced_width=spaced_width), dict[Line, Row]()
        for line in lines:
            with file.parsing(line) as text:
                rows[line] = [field.strip() for field in dialect._fields(text)]
        start, headings = _find_header(file, rows, labels, header, top=sample[0])
        first, series = lines[start], [*rows.values()][start:]
        has_hashes = all(dialect.is_hashed(file.text(line)) for line in lines[start:])
        dialect = replace(dialect, has_hashes=has_hashes)
        try:
            if first != sample[0] and header is not False:
                above = lines[start - 1] if headings else sample[sample.index(first) - 1]
                with file.parsing(above) as text:
                    if above not in lines:
                        headings = _commented_headings(text, delimiter, series[0], header)
                    if headings := headings and _completed(headings, series):
                        dialect = dialect._with_headings(headings, series)
            with file.parsing(first):
                dialect._check(file, first, series, headings, True if start else header)
        except ValueError as error:
            raise (ValueError if first == sample[0] else HeaderError)(*error.args) from None
        return dialect, first

    def without_comments(self, file: TextFile) -> TextFile:
        """Return a file whose lines leave out the comments."""
        return _Commented(**{**vars(file), "comment_marks": (b"#",)}, delimiter=self.delimiter)

    def is_hashed(self, text: str) -> bool:
        """Return whether a series begins with a #, as one that was commented out does."""
        if not (text := text.lstrip()).startswith("#"):
            return False
        first = text.split(self.delimiter, 1)[0].strip()
        return first != "#N/A" and not (first == "#" and self.delimiter)

    def split(self, text: str) -> Fields:
        """Split a line into its label, its values and any key."""
        if self.is_hashed(text) != self.has_hashes and not text.lstrip().startswith('"'):
            raise ValueError(
                f"only some lines begin with #, so they may be series or comments: {text[:40]!r}. "
                "Remove lines that are commented out, and put such a label in double quotes."
            )
        fields = self._fields(text)
        if len(fields) <= (column := self.label_column):
            raise ValueError(f"expected a label in column {column + 1}, as in the header.")
        label = fields.pop(column).strip() if self.labels else ""
        key = fields.pop(0).strip() if self.has_index else ""
        if self.labels and not any(map(str.strip, fields)):
            raise ValueError(
                f"expected a label and then values, got only {label[:40]!r}. Use one delimiter "
                "throughout, write an empty series as a label and NaN, or pass labels=False."
            )
        if self.labels is True and not label:
            raise ValueError(
                f"expected a label in column {column + 1}, but it is empty. Fill it in, as with "
                "'unknown', or remove the line. If the whole column is empty, remove that."
            )
        return Fields(label, [fields], key)

    def _check(
        self, file: TextFile, first: Line, rows: list[Row], names: Row, header: bool | None
    ) -> None:
        """Raise ValueError if the first column or the first line may not be what it is read as."""
        lines = (line for line in self.without_comments(file).lines() if line >= first)
        every = (file.text(line).replace('"', "").split(self.delimiter) or [""] for line in lines)
        is_index = bool(names and names[0].lower() in INDEX_HEADINGS)
        is_unheaded = not names or min(map(len, rows)) == len(names) + 1
        may_be_index = not self.has_index and (is_unheaded or names[0].lower() in _INDEX_OR_KEY)
        few = [row[0] for row in rows[:_LEAST_SAMPLE_LINES]]  # Most files need no longer look.
        may_be_index &= is_index or len(set(filter(str.isdecimal, few))) == len(few)
        by_count = bool(self.labels) or has_fractions(rows)
        if may_be_index and may_be_row_numbers(rows if is_index else every, is_index, by_count):
            hint = " If all other columns are values, pass labels=False." if names else ""
            raise ValueError(
                "the first column looks like row numbers, such as pandas' index. Save the file "
                f"without it, as with to_csv(index=False), or head the labels 'label'.{hint}"
            )
        if header is None:
            try:
                numbers(self.split(file.text(first)).words)
            except ValueError as error:
                raise ValueError(f"{error} If this line is a header, pass header=True.") from None
        if self.labels is True and self._lacks_labels(names, rows):
            raise ValueError(
                f"expected a label first, but {rows[0][0][:40]} and those below it look like "
                "values. Pass labels=False if the series have no labels, or labels='targets' if "
                "these are the targets of a regression. For classes, add the heading 'label'."
            )

    def _with_headings(self, headings: Row, rows: Sequence[Row]) -> Delimited:
        """Return the dialect with the label column and any index column that the headings show."""
        names = [heading.lower() for heading in headings[: max(width(headings), 1)]]
        if self.labels and len(names) < max(map(width, rows)):
            return self  # Too few headings do not show which column each belongs to.

        def is_text(column: int) -> bool:
            return not any(is_number(row[column]) for row in rows if len(row) > column)

        label_columns = [at for at, name in enumerate(names) if name in LABEL_HEADINGS]
        is_index_first = names[0] in _INDEX_OR_KEY
        others = _non_value_columns(names)
        if others is None and self.labels:  # The headings do not tell which columns are values.
            column = label_columns[0] if label_columns else int(len(names) > 2 and is_text(1))
            others = [0, column] if column == 1 or is_index_first else [column]
        elif others is None:
            others = [0] if names[0] in INDEX_HEADINGS else []
        column = 0
        if self.labels and others:
            column = label_columns[0] if label_columns else others[-1]
            others = [at for at in others if at != column]
        # The first column is an index if its heading says so, or if it can have no other role.
        is_spare = bool(self.labels and label_columns) or is_text(column)
        has_index = 0 in others and (is_index_first or is_spare)
        if extra := others[1:] if has_index else others:
            raise ValueError(
                f"the column {headings[extra[0]][:40]!r} is not named like the columns of values, "
                "and is neither the index nor the labels. Remove it, or name it 'label' and leave "
                "labels=True. To read it as values, name it like the others."
            )
        is_numbered = names[0] in INDEX_HEADINGS and all(row[0].isdecimal() for row in rows)
        has_keys = has_index and not is_numbered
        return replace(self, label_column=column, has_index=has_index, has_keys=has_keys)

    def _lacks_labels(self, headings: Row, rows: Sequence[Row]) -> bool:
        """Return whether the first column looks like values rather than labels."""
        firsts = [row[0] for row in rows]
        if self.label_column or not are_numbers(firsts):
            return False
        if headings and headers.is_label_heading(headings[0]):
            return False
        if len(headings) >= max(map(width, rows)) and _non_value_columns(headings) == []:
            return True
        values = numbers(firsts)
        values = values[np.isfinite(values)]
        distinct = len(np.unique(values))
        rarely_repeat = 4 * distinct > 3 * len(rows)
        are_many = distinct > _MAX_FLOAT_CLASSES
        if (values % 1).any():
            return rarely_repeat or are_many
        # Whole numbers with exponents may be either: old UCR files write their few classes as
        # 1.0000000e+00, and np.savetxt writes every value with 18 decimals.
        if not (rarely_repeat and all("e" in first.lower() for first in firsts)):
            return False
        is_from_savetxt = firsts[0] == f"{values[0]:.18e}"
        return (are_many and is_from_savetxt) or bool(abs(values).max() > _MAX_CLASS_NUMBER)

    def _fields(self, text: str) -> list[str]:
        if self.spaced_width and len(fields := spaces.at_each_space(text)) == self.spaced_width:
            return fields
        if '"' not in text:
            return text.split(self.delimiter) or [""]
        reader = csv.reader(
            [text.strip(" ")],
            delimiter=self.delimiter or " ",
            skipinitialspace=True,
            strict=text.count('"') % 2 == 1,  # or an unclosed quote swallows the rest of the line
        )
        try:
            return next(reader)
        except csv.Error as error:
            raise ValueError(f"expected quotes around single fields ({error}).") from None


def _is_comment(text: str, delimiter: str | None, may_be_header: bool = False) -> bool:
    """Return whether a line is a # and words, as np.savetxt writes its header and its footer.

    In a header, the # may be a field of its own, or rising or falling numbers may follow it.
    """
    if not (text := text.strip()).startswith("#"):
        return False
    fields = [field.strip(' "') for field in text.split(delimiter)]
    if headers.is_series(fields, has_labels=True):
        return may_be_header and text.startswith("# ") and headers.is_monotonic(fields[1:])
    return text[:2] in ("#", "# ") or (may_be_header and fields[0] == "#")


def _completed(headings: Row, rows: Sequence[Row]) -> Row:
    """Return the headings with one for any row names, or none if they only number the columns."""
    has_labels = not LABEL_HEADINGS.isdisjoint(map(str.lower, headings))
    names = {row[0] for row in rows if has_labels or row[0].isdecimal()}
    is_one_short = min(map(len, rows)) == len(headings) + 1 == max(map(width, rows))
    if is_one_short and len(names) == len(rows):
        return ["", *headings]  # R writes no heading above its row names, which are distinct.
    return [] if headers.counts_from(0, headings) else [headings[0].lstrip("# "), *headings[1:]]


def _non_value_columns(names: Row) -> list[int] | None:
    """Return the columns that hold no values, or None if the headings do not show which do.

    Columns of values are recognised by headings that share a stem, like ``t1,t2`` or ``0,1``.
    """
    stems = {at: stem(name) for at, name in enumerate(names) if name not in INDEX_HEADINGS}
    counts = Counter(stems.values())
    if max(counts.values(), default=0) < 2:
        return None
    # Dates such as "31 Jan,1 Feb" are values too, though their stems differ.
    values = {at for at, root in stems.items() if counts[root] > 1 or (at and root != names[at])}
    return [at for at in range(len(names)) if at not in values]


def _find_header(
    file: TextFile, rows: dict[Line, Row], labels: Labels, header: bool | None, top: Line
) -> tuple[int, Row]:
    """Return the number of title and header lines at the top, and the header's fields if any."""
    if header is False:
        return 0, []
    for at, (line, row) in enumerate(rows.items()):
        role = headers.role_of(row, below := [*rows.values()][at + 1 :], has_labels=bool(labels))
        if role is Role.TITLE:
            continue
        shown = f"cannot tell whether {file.text(line)[:60]!r} is a header or title, or a series."
        if role is Role.SERIES and header and line != top and are_numbers(row[1:]):
            # By header=True, the user may have meant the title or the comment above this line.
            if len(row) > 2 and headers.is_monotonic(row[1:]):
                raise file.error(line, f"{shown} Remove the title above it, and pass header=.")
            return at, []
        if role is Role.HEADER or header:
            if not below:
                break
            return at + 1, row
        if role is Role.UNCLEAR:
            remedy = "Pass header=True to skip it, or header=False to read it."
            raise HeaderError(*file.error(line, f"{shown} {remedy}").args)
        return at, []
    problem = "expected series, got only what looks like titles or a header."
    raise file.error(line, f"{problem} A series is a label and numbers; see labels= and header=.")


def _commented_headings(line: str, delimiter: str | None, below: Row, header: bool | None) -> Row:
    """Return the headings in a comment, as np.savetxt writes them, if they include a label's."""
    text = line.replace('"', "").strip()[1:]
    mark = _delimiter_of([text])  # np.savetxt does not put its delimiter into the header
    headings = [heading.strip() for heading in text.split(mark)]
    names = [heading.lower() for heading in headings]
    if len(names) != len(below) or LABEL_HEADINGS.isdisjoint(names):
        return []
    # Words that only spaces separate may be a sentence, unless the values' names share a stem.
    others = {names[at] for at in _non_value_columns(names) or range(len(names))}
    if mark or names[0] in LABEL_HEADINGS or others <= LABEL_HEADINGS | _INDEX_OR_KEY:
        return headings
    if delimiter or header:
        return [] if delimiter else headings
    raise ValueError(
        f"cannot tell whether {line[:60]!r} names the columns. Pass header=True if it does, or "
        "header=False if the labels come first."
    )


def _sample(file: TextFile, may_have_header: bool) -> tuple[list[Line], str | None, list[Line]]:
    """Return a file's first lines, their delimiter, and some of them that are not comments."""
    rest = itertools.islice(file.lines(), _SAMPLE_LINES_WITH_COMMENTS)
    sample = list(itertools.islice(rest, _LEAST_SAMPLE_LINES))
    sample += itertools.takewhile(lambda line: line.start <= _SAMPLE_BYTES, rest)
    delimiter, lines = _delimiter_of([*map(file.text, sample)]), list[Line]()
    for line in sample:
        if not _is_comment(file.text(line), delimiter, may_have_header and not lines):
            lines.append(line)
    if not lines:
        raise ValueError(f"Expected series in {file.path}, but it is empty or has only comments.")
    return sample, delimiter, lines[:_SAMPLE_LINES]


def _delimiter_of(texts: Sequence[str]) -> str | None:
    """Return the delimiter that most lines contain, or None for white space.

    Only the second half of the lines counts, since the first half may hold titles.
    """
    texts = ([text for text in texts if not _is_comment(text, None, True)] or texts)[:_SAMPLE_LINES]
    texts = [text.strip() for text in texts[len(texts) // 2 :]]
    # Try commas last: next to tabs or semicolons, they are decimal commas or part of a label.
    common = (char for char in "\t;," if 2 * sum(char in text for text in texts) > len(texts))
    # A bar may be part of a label that spaces separate from its values.
    barred = sum("|" in text and not headers.is_series(text.split(), True) for text in texts)
    return next(common, "|" if 2 * barred > len(texts) else None)
