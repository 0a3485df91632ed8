"""Tell spaces that pad a file's fields from single spaces around empty fields, as pandas writes."""

from __future__ import annotations

import contextlib
import csv
import itertools
import re
from collections.abc import Sequence

from distrag.formats.ucr.fields import are_numbers


def at_each_space(text: str) -> list[str]:
    """Split a line so that two spaces enclose an empty field. Return no fields if it cannot be."""
    with contextlib.suppress(csv.Error):
        if "\t" not in text:
            reader = csv.reader([text], delimiter=" ", strict=True)
            return next(reader) if '"' in text else text.split(" ")
    return []


def single_spaced_width(texts: Sequence[str]) -> int:
    """Return the number of fields on every line if single spaces separate them, and otherwise 0."""
    width = len(at_each_space(texts[-1]))

    def is_title(text: str) -> bool:
        words = text.split()
        return len(at_each_space(text)) != width and (len(words) < 3 or not are_numbers(words[1:]))

    texts = list(itertools.dropwhile(is_title, texts))
    rows = list(map(at_each_space, texts))
    if any(len(row) != width for row in rows):
        return 0
    gaps = {tuple(map(bool, row)) for row in rows}
    are_equally_long = len(set(map(sum, gaps))) == 1
    # Equal gaps in all lines prove nothing, since a column of empty fields is aligned too.
    if len(gaps) > 1 and (are_equally_long or all(row[-1] for row in rows)) and _are_aligned(texts):
        return 0
    if not are_equally_long or any("  " not in f" {text.rstrip()}" for text in texts):
        return width
    # Padding may also indent every line, widen every gap, or keep a place for each sign.
    table = re.sub(r'"[^"]*"', "x", "\n".join(texts))
    if all(re.search(sign, table) for sign in (r"(?m)^\S", r"\S \S", r"\S [^\s-]|  -")):
        raise ValueError(
            "cannot tell whether two spaces in a row are padding or enclose a missing value. "
            "If they are padding, remove one. If not, write missing values as NaN."
        )
    return 0


def _are_aligned(texts: Sequence[str]) -> bool:
    """Return whether the fields of each column all start, or all end, at one place."""
    for edge in r"(?<!\S)\S", r"\S(?!\S)":
        places = [[found.start() for found in re.finditer(edge, text)] for text in texts]
        longest = max(places, key=len)
        if all(line == longest[: len(line)] for line in places):
            return True
    return False
