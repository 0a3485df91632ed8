"""Read Kaldi's ``text`` file, which has an utterance's key and its words on each line."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import replace

from distrag.formats.files import Location
from distrag.formats.lines import TextFile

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
_MAX_HEADING_LINES = 3


def read_transcripts(path: Location) -> dict[str, str]:
    """Return each key's words, with one space between them. A key alone has no words.

    Accents are composed, as in Unicode's form C, so words that look the same are equal.
    """
    file = replace(TextFile.at(path), comment_marks=(b"#", b"```"))
    texts = ((line, unicodedata.normalize("NFC", file.text(line)).strip()) for line in file.lines())
    lines = [(line, text) for line, text in texts if text]
    for what, pattern in _OTHER_FORMATS.items():
        if 2 * sum(bool(pattern.match(text)) for _, text in lines) > len(lines):
            raise ValueError(
                f"Expected a key and then words on each line of {file.path}, between spaces or "
                f"tabs, but it has {what}."
            )
    if lines and _starts_with_a_heading([text for _, text in lines]):
        line, text = lines[0]
        raise file.error(line, f"expected an utterance, got the heading {text[:200]!r}. Remove it.")
    transcripts: dict[str, str] = {}
    for line, text in lines:
        key, *words = text.split()
        if key in transcripts:
            raise file.error(line, f"expected each key once, but {key[:200]!r} is repeated.")
        if _SPREADSHEET_FIELD.fullmatch(text):
            problem = "the quotation marks may be the text's, or a spreadsheet's around its field."
            raise file.error(line, f"{problem} If they are the text's, put a space after the key.")
        transcripts[key] = " ".join(words)
    return transcripts


def _starts_with_a_heading(lines: list[str]) -> bool:
    """Tell whether the first line names columns, or has no number where nearly all keys do."""
    is_numbered = [any(map(str.isdigit, line.split(None, 1)[0])) for line in lines]
    others = is_numbered[_MAX_HEADING_LINES:]
    return not is_numbered[0] and bool(_HEADER.fullmatch(lines[0]) or (others and all(others)))
