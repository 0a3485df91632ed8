"""Read Kaldi's ``text`` file, which has an utterance's key and its words on each line."""

from __future__ import annotations

import re
import unicodedata

from distrag.formats.files import Location
from distrag.formats.lines import Line, TextFile

_HEADER = re.compile(
    r"\W*(key|id|name|file|path|utt|audio|wav)\w*\W+(text|trans|sentence|words|ref|hyp|pred)\w*\W*",
    re.IGNORECASE,
)
# A file in which most lines are like one of these has some other format.
_OTHER_FORMATS = {
    "a comma, a semicolon or a bar after each key": re.compile(r"[^\s,;|]+[,;|]"),
    "quotation marks around its keys": re.compile(r'"[^"]*"'),
    "each key at the line's end, as in sclite's trn": re.compile(r".*\(\S*\d\S*\)$"),
}
_SPREADSHEET_FIELD = re.compile(r'\S+\t"([^"]|"")*"')
_COMMENT = re.compile(r"#+(\s|$)|```")
_MAX_HEADING_LINES = 3


def read_transcripts(path: Location, *, check_format: bool = True) -> dict[str, str]:
    """Return each key's words, with one space between them. A key alone has no words.

    Accents are composed, as in Unicode's form C, so words that look the same are equal. With
    `check_format`, a file that looks like one of another format is refused.
    """
    file = TextFile.at(path)
    given = file.lines(excerpt=memoryview(file.path.read_bytes()) if file.path.is_fifo() else None)
    texts = ((line, unicodedata.normalize("NFC", file.text(line)).strip()) for line in given)
    lines = [(line, text) for line, text in texts if text and not _COMMENT.match(text)]
    if check_format and lines:
        try:
            _require_kaldi_format(file, lines)
        except ValueError as error:
            raise ValueError(
                f"{error} If the file is right as it is, turn off check_format."
            ) from None
    transcripts: dict[str, str] = {}
    for line, text in lines:
        key, *words = text.split()
        if key in transcripts:
            raise file.error(line, f"expected each key once, but {key[:200]!r} is repeated.")
        transcripts[key] = " ".join(words)
    return transcripts


def _require_kaldi_format(file: TextFile, lines: list[tuple[Line, str]]) -> None:
    for what, pattern in _OTHER_FORMATS.items():
        if 2 * sum(bool(pattern.match(text)) for _, text in lines) > len(lines):
            raise ValueError(
                f"Expected a key and then words on each line of {file.path}, between spaces or "
                f"tabs, but it has {what}."
            )
    if _starts_with_a_heading([text for _, text in lines]):
        line, text = lines[0]
        raise file.error(line, f"expected an utterance, got the heading {text[:200]!r}. Remove it.")
    for line, text in lines:
        if _SPREADSHEET_FIELD.fullmatch(text):
            raise file.error(line, "the quotation marks look like a spreadsheet's, around a field.")


def _starts_with_a_heading(lines: list[str]) -> bool:
    """Tell whether the first line names columns, or has no number where nearly all keys do."""
    is_numbered = [any(map(str.isdigit, line.split(None, 1)[0])) for line in lines]
    others = is_numbered[_MAX_HEADING_LINES:]
    return not is_numbered[0] and bool(_HEADER.fullmatch(lines[0]) or (others and all(others)))
