"""Stream the named columns of delimited text, whose separator and header line are looked for."""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from distrag.formats.compression import ENDINGS, UNSUPPORTED_ENDINGS
from distrag.formats.extras import required
from distrag.formats.files import Location, naming_errors
from distrag.formats.lines import Line, TextFile
from distrag.formats.long.lines import FieldError, Roles

_SEPARATORS = ",", ";", "\t", "|"
_OTHER_TABLES = ".xls", ".xlsx", ".ods", ".feather", ".arrow", ".h5", ".pkl"
_MAX_TITLE_LINES = 100
_BLOCK_BYTES = 32 << 20


@dataclass(frozen=True)
class Delimited:
    """A file, with its separator, the line of its header, and its headings."""

    file: TextFile
    separator: str
    header: Line
    headings: tuple[str, ...]
    wanted: tuple[str, ...]
    ids: tuple[str, ...]

    @property
    def path(self) -> str:
        """The path of the file."""
        return str(self.file.path)

    @classmethod
    def at(cls, path: Location, roles: Roles) -> Delimited:
        """Find the first line that has all the names in `roles`. Any above it are titles."""
        file, wanted, widest = TextFile.at(path), roles.names, list[str]()
        if (ending := file.path.suffix.lower()) in (*UNSUPPORTED_ENDINGS, *_OTHER_TABLES):
            raise ValueError(
                f"{file.path}: {ending} files are not read. Unpack it or save it as CSV, or read "
                f"it with pandas first. Text may be compressed as {', '.join(ENDINGS)}."
            )
        for line in itertools.islice(file.lines(), _MAX_TITLE_LINES):
            for separator in _SEPARATORS:
                fields = next(
                    csv.reader([file.text(line)], delimiter=separator, skipinitialspace=True)
                )
                headings = tuple(map(str.strip, fields))
                if set(wanted) <= set(headings):
                    if name := next((name for name in wanted if headings.count(name) > 1), None):
                        raise file.error(line, f"expected one column named {name!r}, got several.")
                    return cls(file, separator, line, headings, wanted, roles.ids)
                widest = max(widest, list(headings), key=len)
        raise KeyError(
            f"Expected a header with the columns {list(wanted)} in {file.path}, between commas, "
            f"semicolons, tabs or bars. The likeliest line has {widest!r:.300}."
        )

    def __call__(self) -> Iterator[Any]:
        """Yield Arrow tables of text. An empty field is null."""
        records, padded = 0, set[str]()
        with self._batches() as (batches, counter):
            for batch in batches:
                records += len(batch)
                lines = required("pyarrow").table(list(map(_as_text, batch.columns)), self.wanted)
                padded |= {name for name in self.ids if _bytes(lines[name]) < _bytes(batch[name])}
                yield lines
        if counter.has_quotes and records < counter.lines:
            self._require_closed_quotes()
        if counter.has_quotes:  # Spaces inside quotation marks may be meant.
            for name in sorted(padded):
                self._require_one_spelling(name)

    @contextlib.contextmanager
    def _batches(self) -> Iterator[tuple[Iterable[Any], _LineCounter]]:
        """Open the file as Arrow batches of bytes, with a counter of the lines that are read."""
        pa, arrow_csv = required("pyarrow"), required("pyarrow.csv")
        names = [name if name in self.wanted else f" {at}" for at, name in enumerate(self.headings)]
        options = (
            arrow_csv.ReadOptions(column_names=names, block_size=_BLOCK_BYTES),
            arrow_csv.ParseOptions(
                delimiter=self.separator, newlines_in_values=True, invalid_row_handler=_if_blank
            ),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(self.wanted, pa.binary()), include_columns=self.wanted
            ),
        )
        with self.file.open() as stream, self.naming_lines():
            stream.seek(self.header.stop)
            buffered = io.BufferedReader(counter := _LineCounter(stream))
            yield arrow_csv.open_csv(buffered, *options) if buffered.peek(1) else (), counter

    @contextlib.contextmanager
    def naming_lines(self) -> Iterator[None]:
        """Put the path, and the line if it is found, before the message of any error."""
        try:
            yield
        except Exception as error:
            number, fields, cause = 0, list[str](), error
            if isinstance(error, FieldError):
                at, text = self.headings.index(error.column), error.text.lstrip("\ufeff")
                number, fields = self._find(lambda row: row[at : at + 1] == [text])
            elif "columns, got" in str(error):  # Arrow does not count lines.
                number, fields = self._find(lambda row: len(row) != len(self.headings))
            if set(self.wanted) <= set(fields):
                cause = ValueError(
                    "the header repeats, as in files that were joined. Remove it, or pass a glob "
                    "of the separate files."
                )
            with naming_errors(f"{self.path}, line {number}" if number else self.path):
                raise cause from None

    def _find(self, is_bad: Callable[[list[str]], bool]) -> tuple[int, list[str]]:
        """Return the line number and the fields of the first bad record, or 0 and none."""
        for number, _, fields in self._records():
            row = [field.lstrip("\ufeff").strip() for field in fields]
            if is_bad(row) and any(row):
                return number, row
        return 0, []

    def _require_one_spelling(self, name: str) -> None:
        """Raise if only the spaces around two ids tell them apart."""
        spellings: dict[str, str] = {}
        with self._batches() as (batches, _):
            for distinct in (batch[name].unique() for batch in batches):
                for field, text in zip(distinct, _as_text(distinct).to_pylist(), strict=True):
                    padded = field.as_py().decode().replace('"', "")
                    if text and spellings.setdefault(text, padded) != padded:
                        raise ValueError(
                            f"only spaces tell the ids {spellings[text]!r} and {padded!r} apart. "
                            "If they are one series, spell them alike. If they are two, read the "
                            "file with pandas or Dask first."
                        )

    def _require_closed_quotes(self) -> None:
        """Raise if stray quotation marks have joined lines, which Arrow does not notice."""
        edges = self.separator, "\r", "\n"
        for number, lines, fields in self._records():
            if len(lines) == 1:
                continue
            counts = [line.count(self.separator) + 1 for line in lines if line.strip()]
            # A note of two lines may have that many separators by chance.
            if set(counts) == {len(self.headings)} and (
                len(counts) > 2 or any(f.startswith(edges) and f.endswith(edges) for f in fields)
            ):
                raise ValueError(
                    f"{self.path}, line {number}: quotation marks here and in line "
                    f"{number + len(lines) - 1}, such as ditto marks, join whole lines into "
                    "one field. Remove them. If it is one field, read the file with pandas."
                )

    def _records(self) -> Iterator[tuple[int, list[str], list[str]]]:
        """Yield each record's line number, lines and fields. Raise at a quote that stays open."""
        with self.file.open() as stream:
            stream.seek(self.header.stop)
            text = io.TextIOWrapper(stream, errors="replace", encoding="utf-8", newline="")
            parsed, raw = itertools.tee(text)
            reader = csv.reader(parsed, delimiter=self.separator, strict=True)
            while True:
                before, fields = reader.line_num, list[str]()
                number = self.header.number + before + 1
                try:
                    fields = next(reader)
                except StopIteration:
                    return
                except csv.Error as error:
                    if reader.line_num > before + 1:
                        raise ValueError(
                            f"{self.path}, line {number}: a quotation mark is never closed "
                            f"({error})."
                        ) from None
                yield number, list(itertools.islice(raw, reader.line_num - before)), fields


class _LineCounter(io.RawIOBase):
    """Passes on a stream's bytes, and counts their lines."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._ends, self._is_open, self.has_quotes = stream, 0, False, False

    @property
    def lines(self) -> int:
        return self._ends + self._is_open

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if block := self._stream.read(len(buffer)):
            buffer[: len(block)] = block
            self._ends += max(block.count(b"\n"), block.count(b"\r"))
            self._is_open = not block.endswith((b"\n", b"\r"))
            self.has_quotes |= b'"' in block
        return len(block)


def _if_blank(row: Any) -> str:
    """Skip a line with the wrong number of fields only if it has nothing in them."""
    return "error" if row.text.strip(' \t\r\n"' + "".join(_SEPARATORS)) else "skip"


def _bytes(fields: Any) -> int:
    compute = required("pyarrow.compute")
    return int(compute.sum(compute.binary_length(fields), min_count=0).as_py())


def _as_text(fields: Any) -> Any:
    """Decode fields, without the spaces around them. An empty one becomes null."""
    pa, compute = required("pyarrow"), required("pyarrow.compute")
    try:
        text = fields.cast(pa.string())
    except pa.ArrowInvalid:
        raise ValueError("expected UTF-8 text, got other bytes. Save the file as UTF-8.") from None
    if compute.any(compute.starts_with(text, " ")).as_py():  # After a space, Arrow keeps quotes.
        inner = compute.replace_substring_regex(text, r'^ +"(.*)" *$', r"\1")
        unquoted = compute.replace_substring(inner, '""', '"')
        text = compute.if_else(compute.equal(inner, text), text, unquoted)
    text = compute.utf8_trim_whitespace(text)
    return compute.if_else(compute.equal(text, ""), None, text)
