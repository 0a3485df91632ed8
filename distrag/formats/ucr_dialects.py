"""The two ways in which the archives write a series on a line."""

from __future__ import annotations

import contextlib
import csv
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from distrag.formats.lines import Line, TextFile

_MISSING = ("", "?", "NA", "N/A", "n/a", "#N/A")
_LINES_TO_DETECT_FROM = 20
_LABEL_HEADINGS = ("label", "labels", "class", "target")
_LEAST_NUMBERED_COLUMNS = 8

_Series: TypeAlias = tuple[str, NDArray[np.float64]]


@dataclass(frozen=True)
class Delimited:
    """A label and then the values of one channel."""

    COMMENT_MARKS: ClassVar[tuple[bytes, ...]] = ()
    has_labels: ClassVar[bool] = True
    frame_shape: ClassVar[tuple[int, ...]] = ()

    delimiter: str | None
    """None for runs of white space."""

    @classmethod
    def detect(cls, file: TextFile) -> tuple[Delimited, Line]:
        """Return the file's dialect and its first series."""
        lines = list(itertools.islice(file.lines(), _LINES_TO_DETECT_FROM))
        if not lines:
            raise ValueError(f"Expected one series on each line of {file.path}, but it is empty.")
        texts = [file.text(line).strip() for line in lines]
        # Commas come last, since beside the others they are decimal or inside a label.
        common = (mark for mark in "\t;," if 2 * sum(mark in text for text in texts) > len(texts))
        dialect = cls(next(common, None))
        if _is_header(dialect._fields(texts[0]), texts[1:]):
            raise file.error(
                lines[0], "expected a series, got headings. Remove the header or title."
            )
        return dialect, lines[0]

    def parse(self, text: str) -> _Series:
        """Return a line's label and values."""
        label, *fields = self._fields(text)
        if not any(field.strip() for field in fields):
            raise ValueError(
                f"expected a label and then values, got only {label[:40]!r}. Remove any title "
                "row, and use one delimiter throughout; an empty series is a label and NaN."
            )
        return label.strip(), _numbers(
            fields, "Remove any header or title row, and write a missing value as NaN."
        )

    def _fields(self, text: str) -> list[str]:
        if '"' not in text:
            return text.split(self.delimiter)
        delimiter = self.delimiter or " "
        try:
            return next(csv.reader([text.strip(" ")], delimiter=delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise ValueError(f"expected quotes around single fields ({error}).") from None


@dataclass(frozen=True)
class Ts:
    """The ``.ts`` format: ``@`` tags, then channels and a label with colons between them."""

    COMMENT_MARKS: ClassVar[tuple[bytes, ...]] = (b"#", b"%")

    has_labels: bool
    classes: frozenset[str]
    channels: int
    length: int | None

    @classmethod
    def detect(cls, file: TextFile) -> tuple[Ts, Line]:
        """Return the file's dialect and its first series."""
        lines, tags = file.lines(), dict[str, list[str]]()
        for line in lines:
            tag, *words = file.text(line).lower().split() or [""]
            if tag == "@data":
                break
            if not tag.startswith("@"):
                raise file.error(line, f"expected an @ tag or @data, got {tag[:40]!r}.")
            if tag == "@timestamps" and words[:1] == ["true"]:
                raise file.error(line, "time stamps are not read. Save the values alone.")
            tags[tag] = words
        first = next(lines, None)
        if first is None:
            raise ValueError(f"Expected series after a line '@data' in {file.path}, found none.")

        def is_set(tag: str) -> bool:
            return tags.get(tag, [])[:1] == ["true"]

        def count(tag: str) -> int | None:
            words = tags.get(tag, [])
            return int(words[0]) if words and words[0].isdecimal() else None

        has_labels = is_set("@classlabel") or is_set("@targetlabel")
        channels = count("@dimensions") or count("@dimension") or int(is_set("@univariate"))
        channels = channels or max(first.content.rstrip(b": ").count(b":") + 1 - has_labels, 1)
        length = count("@serieslength") if is_set("@equallength") else None
        return cls(has_labels, frozenset(tags.get("@classlabel", [])[1:]), channels, length), first

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """The dense axes: none for one channel."""
        return () if self.channels == 1 else (self.channels,)

    def parse(self, text: str) -> _Series:
        """Return a line's label and frames."""
        parts = text.strip().split(":")
        if len(parts) != self.channels + self.has_labels:
            raise ValueError(
                f"expected {self.channels} channel(s){' and a label' * self.has_labels} with "
                f"colons between them, got {len(parts)} part(s). Check the @ tags, and whether "
                "the file is cut short."
            )
        label = parts.pop().strip() if self.has_labels else ""
        if self.classes and label.lower() not in self.classes:
            raise ValueError(f"expected a label listed under @classLabel, got {label[:40]!r}.")
        channels = [_numbers(part.split(","), "Put commas between values.") for part in parts]
        lengths = sorted({len(channel) for channel in channels})
        if len(lengths) > 1:
            raise ValueError(f"expected channels of one length, got {lengths}. Pad them with '?'.")
        if self.length not in (None, lengths[0]):
            raise ValueError(
                f"expected {self.length} values, as @seriesLength says, got {lengths[0]}."
            )
        return label, channels[0] if self.channels == 1 else np.column_stack(channels)


Dialect: TypeAlias = Delimited | Ts


def _numbers(fields: Sequence[str], remedy: str) -> NDArray[np.float64]:
    if "_" not in "".join(fields):  # Python reads 1_0 as 10
        with contextlib.suppress(ValueError):
            numbers = np.array(fields, np.float64)
            if not np.isinf(numbers).any():
                return numbers
    return np.array([_number(field, place, remedy) for place, field in enumerate(fields, 1)])


def _number(field: str, place: int, remedy: str) -> float:
    if field.strip() in _MISSING:
        return np.nan
    try:
        number = float(field.replace("_", "?"))
    except ValueError:
        if "," in field:
            remedy = "Write numbers with a decimal point and no thousands separator."
        elif place > 1 or field.strip()[:1] in "(\N{MINUS SIGN}":
            remedy = "Write numbers as -1.5 or 2e-3, and a missing value as NaN."
        raise ValueError(
            f"expected a number as value {place}, got {field[:40]!r}. {remedy}"
        ) from None
    if np.isinf(number) and "inf" not in field.lower():
        raise ValueError(f"value {place}, {field[:40]}, is too large for float64.")
    return number


def _is_header(fields: Sequence[str], later_lines: Sequence[str]) -> bool:
    """Tell whether these are column numbers or times, which would parse as a series."""
    label, *others = (field.strip() for field in fields)
    is_unique = not any(text.startswith(label) for text in later_lines)
    if len(others) < 2:  # a title such as "Experiment 2", above longer series
        is_title = label.isalpha() and len(label) > 3 and is_unique and "".join(others).isdecimal()
        return is_title and min((len(text.split()) for text in later_lines), default=0) > 3
    if label.lower() in _LABEL_HEADINGS and is_unique:
        with contextlib.suppress(ValueError):
            return bool(np.all(np.diff(np.array(others, np.float64)) > 0))
    numberings = [[str(first + i) for i in range(len(others))] for first in (0, 1)]
    if label.lower() in ("", "y"):
        return others in numberings
    is_unlikely = len(others) >= _LEAST_NUMBERED_COLUMNS or "." in "".join(later_lines)
    return label == "0" and is_unlikely and others == numberings[1]
