"""Cutting a text file with one record a line into spans that workers can read on their own."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from distrag.formats.files import File

# What a spreadsheet leaves of an empty row.
_BLANK = b' \t\r\n,;"'


class Line(NamedTuple):
    """A line that is not blank."""

    number: int
    start: int
    stop: int
    content: bytes


@dataclass(frozen=True)
class TextFile(File):
    """A UTF-8 file. If it is compressed, offsets count the bytes of the text."""

    comment_marks: tuple[bytes, ...] = ()

    def lines(self, start: int = 0, stop: int | None = None, number: int = 1) -> Iterator[Line]:
        """Yield the lines between two byte offsets, the first of which begins line `number`."""
        # Latin-1 has a character for each byte, which keeps offsets while any line end is accepted.
        with self.open() as stream, io.TextIOWrapper(stream, "latin-1", newline="") as file:
            file.seek(start)
            for line_number, text in enumerate(file, number):
                if stop is not None and start >= stop:
                    break
                content = text.encode("latin-1").removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n")
                if content.strip(_BLANK) and not content.lstrip().startswith(self.comment_marks):
                    yield Line(line_number, start, start + len(text), content)
                start += len(text)

    def text(self, line: Line) -> str:
        """Decode a line."""
        try:
            text = line.content.decode("utf-8")
        except UnicodeDecodeError:
            text = "\0"
        if "\0" in text:
            raise self.error(line, "expected UTF-8 text, got other bytes. Save the file as UTF-8.")
        return text

    def error(self, line: Line, problem: object) -> ValueError:
        """Make an error that names the file and the line."""
        return ValueError(f"{self.path}, line {line.number}: {problem}")
