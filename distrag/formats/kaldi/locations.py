"""From what users name, to where each object is: specifiers, globs and the lines of an scp."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from distrag.formats.files import Location
from distrag.formats.lines import TextFile

SPECIFIER = re.compile(r"(?:\w+,)*(ark|scp)(?:,\w+)*:")
_LOCATION = re.compile(r"(.*?)(?::(\d+))?(?:\[([\d:,]*)\])?")
_RANGE = re.compile(r"(\d+):(\d+)|:")
_ROWS_OF_SLACK = 3  # by which Kaldi lets a range pass the last row


class Entry(NamedTuple):
    """Where an object is, and the part of it that is wanted."""

    key: str
    file: TextFile
    offset: int
    ranges: tuple[slice, ...] = ()

    def cut(self, array: Any) -> Any:
        """Return the wanted part of an array."""
        limits = (len(array) + _ROWS_OF_SLACK, *array.shape[1:])
        if len(self.ranges) > array.ndim or any(
            part.stop is not None and not (part.start < size and part.stop <= limit)
            for part, size, limit in zip(self.ranges, array.shape, limits, strict=False)
        ):
            raise ValueError(f"the range in the scp lies outside the shape {array.shape}.")
        return array[self.ranges]


def files_named(given: Location) -> Iterator[tuple[TextFile, bool]]:
    """Yield each file that a path, a glob or a specifier names, and whether it is an scp."""
    prefix = SPECIFIER.match(text := os.fspath(given))
    require_plain(text := text[prefix.end() :].strip() if prefix else text)
    path = str(Path(text).expanduser())
    matches = [] if Path(path).exists() else sorted(glob.glob(path))  # noqa: PTH207
    for name in matches or [path]:
        is_script = prefix[1] == "scp" if prefix else Path(name).suffix.lower() == ".scp"
        yield TextFile.at(name), is_script


def require_plain(location: str) -> None:
    """Refuse what Kaldi would run, or take from standard input."""
    if location.endswith("|") or location.startswith("|") or location == "-":
        raise ValueError(
            f"expected a file, got the pipe {location!r:.200}, which is never run. Run it "
            "yourself, as in `copy-feats scp:in.scp ark,scp:out.ark,out.scp`, and use its output."
        )


def entries_in(script: TextFile) -> Iterator[Entry]:
    """Parse an scp."""
    files: dict[str, TextFile] = {}
    for line in script.lines():
        key, *rest = script.text(line).split(None, 1) or [""]
        try:
            if not rest:
                raise ValueError("expected a key, a space and a location.")
            require_plain(location := rest[0].strip())
            path, offset, ranges = _LOCATION.fullmatch(location).groups()  # type: ignore[union-attr]
            if path not in files:
                files[path] = _found(Path(path), script.path.parent)
            parts = () if ranges is None else tuple(map(_slice, ranges.split(",")))
        except (OSError, ValueError) as error:
            raise script.error(line, error) from None
        yield Entry(key, files[path], int(offset or 0), parts)


def _found(path: Path, beside: Path) -> TextFile:
    for candidate in (path, beside / path):
        if candidate.is_file():
            return TextFile.at(candidate)
    raise ValueError(f"there is no file {path}, from the working directory or beside the scp.")


def _slice(text: str) -> slice:
    if not (ends := _RANGE.fullmatch(text)) or (ends[1] and int(ends[1]) > int(ends[2])):
        raise ValueError(f"expected a range such as 3:5, with both ends included, got {text!r}.")
    return slice(int(ends[1]), int(ends[2]) + 1) if ends[1] else slice(None)
