"""The ``.ts`` format of aeon, sktime and the UEA archive."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from distrag.formats.lines import Line, TextFile
from distrag.formats.ucr.fields import Fields, Labels

_STAMPED_VALUE = re.compile(r"\(([^(),]*),([^(),]*)\)")
_STAMPED_CHANNEL = re.compile(r"\s*(\([^()]*\)\s*(,\s*\([^()]*\)\s*)*)?")
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?)?")


@dataclass(frozen=True)
class Ts:
    """``@`` tags, and then on each line the channels and a label, with colons between them."""

    COMMENT_MARKS: ClassVar[tuple[bytes, ...]] = (b"#", b"%")
    has_keys: ClassVar[bool] = False

    labels: Labels
    """What to make of the labels, if the lines have them."""
    ends_in_label: bool
    classes: tuple[str, ...]
    channels: int
    length: int | None
    has_time_stamps: bool

    @classmethod
    def detect(cls, file: TextFile, labels: Labels) -> tuple[Ts, Line]:
        """Return what the tags say, and the line of the first series."""
        lines, tags = file.lines(), dict[str, list[str]]()
        for line in lines:
            tag, *words = file.text(line).lower().split() or [""]
            if tag == "@data":
                if words:
                    raise file.error(line, "expected the series to begin on the line after @data.")
                break
            if not tag.startswith("@"):
                raise file.error(line, f"expected an @ tag or @data, got {tag[:40]!r}.")
            is_flag = tag in ("@classlabel", "@targetlabel", "@timestamps")
            if is_flag and words[:1] not in (["true"], ["false"]):
                raise file.error(line, f"expected true or false after {tag}.")
            tags[tag] = words
        first = next(lines, None)
        if first is None:
            raise ValueError(f"Expected series after a line '@data' in {file.path}, found none.")

        def is_set(tag: str) -> bool:
            return tags.get(tag, [])[:1] == ["true"]

        def count(tag: str) -> int | None:
            words = tags.get(tag, [])
            is_number = bool(words) and words[0].isdecimal() and len(words[0]) < 10
            return int(words[0]) if is_number else None

        ends_in_label = is_set("@classlabel") or is_set("@targetlabel")
        if not ends_in_label:
            labels = False
        elif labels and is_set("@targetlabel"):
            labels = "targets"
        channels = count("@dimensions") or count("@dimension") or int(is_set("@univariate"))
        if not channels:
            parts = _parts(file.text(first).rstrip(": \t"), is_set("@timestamps"))
            channels = max(len(parts) - ends_in_label, 1)
        dialect = cls(
            labels,
            ends_in_label,
            classes=tuple(tags.get("@classlabel", [])[1:]),
            channels=channels,
            length=count("@serieslength") if is_set("@equallength") else None,
            has_time_stamps=is_set("@timestamps"),
        )
        return dialect, first

    def split(self, text: str) -> Fields:
        """Cut a line into its label and each channel's values."""
        if self.has_time_stamps and not text.lstrip().startswith(("(", ":")):
            raise ValueError("expected pairs such as (0,1.5),(1,2.5), as @timeStamps true says.")
        parts = _parts(text.strip(), self.has_time_stamps)
        if len(parts) == self.channels + 1 and not self.ends_in_label and not parts[-1]:
            parts.pop()  # aeon and sktime end each channel with a colon
        if len(parts) != self.channels + self.ends_in_label:
            label = " and a label" if self.ends_in_label else ""
            raise ValueError(
                f"expected {self.channels} channel(s){label} with colons between them, got "
                f"{len(parts)} part(s). Check the @ tags, and whether the file is cut short."
            )
        label = parts.pop().strip() if self.ends_in_label else ""
        if self.ends_in_label and not label:
            raise ValueError("expected a label after the last colon. The file may be cut short.")
        # A label with a space in it is listed as several words.
        if self.classes and any(word not in self.classes for word in label.lower().split()):
            raise ValueError(f"expected a label listed under @classLabel, got {label[:40]!r}.")
        channels = _by_time(parts) if self.has_time_stamps else [part.split(",") for part in parts]
        lengths = sorted({len(channel) for channel in channels})
        if len(lengths) > 1:
            raise ValueError(f"expected channels of one length, got {lengths}. Pad them with '?'.")
        if self.length not in (None, lengths[0]) and not self.has_time_stamps:
            raise ValueError(
                f"expected {self.length} values, as @seriesLength says, got {lengths[0]}."
            )
        return Fields(label, channels)


def header_lines(channels: int, classes: Sequence[str] | None, has_targets: bool) -> Iterator[str]:
    """Yield the tags that follow ``@problemName`` in a new file."""
    yield "@timeStamps false"
    yield f"@univariate {str(channels == 1).lower()}"
    yield f"@dimensions {channels}"
    yield "@equalLength false"
    if has_targets:
        yield "@targetLabel true"
    else:
        yield "@classLabel false" if classes is None else " ".join(["@classLabel true", *classes])
    yield "@data"


def description(file: TextFile) -> list[str]:
    """Return the comments and the ``@problemName`` line above a file's series."""
    kept = []
    for text in map(file.text, file.lines()):
        if text.lstrip().lower().startswith(("#", "%", "@problemname")):
            kept.append(text)
        elif not text.lstrip().startswith("@"):
            break
    return kept


def _parts(text: str, has_time_stamps: bool) -> list[str]:
    # The colons of a time of day are inside brackets, and so follow no closing one.
    return re.split(r"(?:^|(?<=[):]))\s*:", text) if has_time_stamps else text.split(":")


def _by_time(parts: Sequence[str]) -> list[list[str]]:
    """Return each channel's values at every time that any channel has, in the order of time."""
    channels = []
    for part in parts:
        pairs = [(stamp.strip(), value) for stamp, value in _STAMPED_VALUE.findall(part)]
        if not _STAMPED_CHANNEL.fullmatch(part) or len(pairs) != part.count("("):
            raise ValueError(f"expected pairs such as (0,1.5),(1,2.5), got {part[:40]!r}.")
        channels.append(pairs)
    stamps = [[stamp for stamp, _ in pairs] for pairs in channels]
    times = _as_times([stamp for own in stamps for stamp in own])
    if all(own == stamps[0] for own in stamps):
        count = len(stamps[0])
        order = range(count) if times is None else np.argsort(times[:count], kind="stable").tolist()
        return [[pairs[at][1] for at in order] for pairs in channels]
    if times is not None:
        distinct, places = np.unique(times, return_inverse=True)
        owns = np.split(places, np.cumsum([len(own) for own in stamps])[:-1])
        values = [
            {place: value for place, (_, value) in zip(own.tolist(), pairs, strict=True)}
            for own, pairs in zip(owns, channels, strict=True)
        ]
        if sum(map(len, values)) == len(places):
            return [[own.get(place, "?") for place in range(len(distinct))] for own in values]
    raise ValueError(
        "expected channels with the same time stamps, or else with stamps that are numbers or ISO "
        "times and do not repeat, so that they can be matched."
    )


def _as_times(stamps: list[str]) -> NDArray[Any] | None:
    """Return stamps as something that sorts by time, if they are numbers or ISO times."""
    is_iso = all(map(_ISO_TIME.fullmatch, stamps))
    for dtype in ("datetime64[us]",) if is_iso else ("int64", "float64"):
        try:
            return np.array(stamps, dtype)
        except (OverflowError, ValueError):
            continue
    return None
