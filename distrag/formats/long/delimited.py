"""Stream the named columns of delimited text, whose separator and header line are looked for."""

from __future__ import annotations

import csv
import io
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from distrag.formats.extras import required
from distrag.formats.files import Location, naming_errors
from distrag.formats.lines import TextFile

_SEPARATORS = ",", ";", "\t", "|"
_MAX_TITLE_LINES = 100
_BLOCK_BYTES = 32 << 20


@dataclass(frozen=True)
class Delimited:
    """A file, with its separator, the byte at which its header ends, and its headings."""

    file: TextFile
    separator: str
    start: int
    headings: tuple[str, ...]
    wanted: tuple[str, ...]

    @classmethod
    def at(cls, path: Location, wanted: Sequence[str]) -> Delimited:
        """Find the first line that has all the `wanted` names. Any above it are titles."""
        file, widest = TextFile.at(path), list[str]()
        for line in itertools.islice(file.lines(), _MAX_TITLE_LINES):
            for separator in _SEPARATORS:
                fields = next(
                    csv.reader([file.text(line)], delimiter=separator, skipinitialspace=True)
                )
                headings = tuple(map(str.strip, fields))
                if set(wanted) <= set(headings):
                    for name in (name for name in wanted if headings.count(name) > 1):
                        raise file.error(line, f"expected one column named {name!r}, got several.")
                    return cls(file, separator, line.stop, headings, tuple(wanted))
                widest = max(widest, list(headings), key=len)
        raise KeyError(
            f"Expected a header with the columns {list(wanted)} in {file.path}, between commas, "
            f"semicolons, tabs or bars. The likeliest line has {widest!r:.300}."
        )

    def __call__(self) -> Iterator[Any]:
        """Yield Arrow tables of text. An empty field is null."""
        pa, arrow_csv, compute = map(required, ("pyarrow", "pyarrow.csv", "pyarrow.compute"))
        names = [name if name in self.wanted else f" {at}" for at, name in enumerate(self.headings)]
        options = (
            arrow_csv.ReadOptions(column_names=names, block_size=_BLOCK_BYTES),
            arrow_csv.ParseOptions(
                delimiter=self.separator, newlines_in_values=True, invalid_row_handler=_if_blank
            ),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(self.wanted, pa.string()), include_columns=self.wanted
            ),
        )
        with self.file.open() as stream, naming_errors(self.file.path):
            stream.seek(self.start)
            if not (buffered := io.BufferedReader(stream)).peek(1):
                return
            for batch in arrow_csv.open_csv(buffered, *options):
                columns = map(compute.utf8_trim_whitespace, batch.columns)
                yield pa.table(
                    [compute.if_else(compute.equal(c, ""), None, c) for c in columns], self.wanted
                )


def _if_blank(row: Any) -> str:
    """Skip a line with the wrong number of fields only if it has nothing in them."""
    return "error" if row.text.strip(' \t\r\n"' + "".join(_SEPARATORS)) else "skip"
