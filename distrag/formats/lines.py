"""Read text files by lines with their byte offsets, so that each task can read its own range."""

from __future__ import annotations

import codecs
import contextlib
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from distrag.formats.files import File

# A line with only these characters is blank: spreadsheets save an empty row as its delimiters.
_BLANK = b' \t\r\n,;"'


class Line(NamedTuple):
    """A line without its line ending. `number` counts from 1; `start` and `stop` are offsets."""

    number: int
    start: int
    stop: int
    content: bytes


@dataclass(frozen=True)
class TextFile(File):
    """A UTF-8 text file. If it is compressed, offsets refer to the decompressed bytes."""

    comment_marks: tuple[bytes, ...] = ()

    def lines(
        self,
        start: int = 0,
        stop: int | None = None,
        number: int = 1,
        excerpt: memoryview | None = None,
    ) -> Iterator[Line]:
        """Yield the lines between two byte offsets, skipping blank lines and comments.

        `start` must be the beginning of a line, and `number` is that line's number. If those bytes
        are given as `excerpt`, the file is not opened.
        """
        source = self.open() if excerpt is None else io.BytesIO(excerpt)
        # Text mode accepts any line ending. With Latin-1, characters and bytes have equal offsets.
        with source as stream, io.TextIOWrapper(stream, "latin-1", newline="") as file:
            file.seek(start if excerpt is None else 0)
            for line_number, text in enumerate(file, number):
                if stop is not None and start >= stop:
                    break
                content = text.encode("latin-1").removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n")
                if content.strip(_BLANK) and not content.lstrip().startswith(self.comment_marks):
                    yield Line(line_number, start, start + len(text), content)
                start += len(text)

    def text(self, line: Line) -> str:
        """Return a line as a string. Raise ValueError if it is not UTF-8, or holds a NUL."""
        try:
            text = line.content.decode("utf-8")
        except UnicodeDecodeError:
            text = "\0"
        if "\0" in text:
            raise self.error(line, "expected UTF-8 text, got other bytes. Save the file as UTF-8.")
        return text

    @contextlib.contextmanager
    def parsing(self, line: Line) -> Iterator[str]:
        """Yield a line's `text`. A ValueError in the block gets the path and the line number."""
        text = self.text(line)
        try:
            yield text
        except ValueError as error:
            raise self.error(line, error) from None

    def error(self, line: Line, problem: object) -> ValueError:
        """Return a ValueError that starts with the path and the line number."""
        return ValueError(f"{self.path}, line {line.number}: {problem}")
