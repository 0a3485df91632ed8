"""Read Kaldi's ``text`` file, which has an utterance's key and its words on each line."""

from __future__ import annotations

import re

from distrag.formats.files import Location
from distrag.formats.lines import TextFile

_HEADER = re.compile(
    r"\W*(key|id|name|file|path|utt|audio|wav)\w*\W+(text|trans|sentence|words|ref|hyp|pred)\w*\W*",
    re.IGNORECASE,
)
# A file in which every line is like one of these has some other format.
_OTHER_FORMATS = {
    "a comma, a semicolon or a bar after each key": re.compile(r"[^\s,;|]+[,;|]"),
    "quotation marks around its fields": re.compile(r'"[^"]*"\s'),
    "each key at the line's end, as in sclite's trn": re.compile(r".*\(\S*\d\S*\)$"),
}


def read_transcripts(path: Location) -> dict[str, str]:
    """Return each key's words, with one space between them. A key alone has no words."""
    file = TextFile.at(path)
    lines = [(line, text) for line in file.lines() if (text := " ".join(file.text(line).split()))]
    for what, pattern in _OTHER_FORMATS.items():
        if lines and all(pattern.match(text) for _, text in lines):
            raise ValueError(
                f"Expected a key and then words on each line of {file.path}, between spaces or "
                f"tabs, but it has {what}."
            )
    transcripts: dict[str, str] = {}
    for line, text in lines:
        key, _, words = text.partition(" ")
        if len(transcripts) < 2 and not any(map(str.isdigit, key)) and _HEADER.fullmatch(text):
            raise file.error(line, f"expected an utterance, got the header {text!r}. Remove it.")
        if key in transcripts:
            raise file.error(line, f"expected each key once, but {key[:200]!r} is repeated.")
        transcripts[key] = words
    return transcripts
