"""The ``.ts`` time series format of aeon, sktime and the UEA archive.

A file starts with ``@`` tags, up to ``@data``. Each later line is one series: its channels and then
any label, separated by colons. A channel is a list of values, or of ``(time,value)`` pairs,
separated by commas.
"""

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
    """The dialect of a ``.ts`` file's lines, as its tags declare it."""

    COMMENT_MARKS: ClassVar[tuple[bytes, ...]] = (b"#", b"%")
    has_keys: ClassVar[bool] = False
    """Whether a line starts with its row's name, which in this format it never does."""

    labels: Labels
    """How to read the labels. It is False if the lines have none, or the user wants none."""
    ends_in_label: bool
    classes: tuple[str, ...]
    channels: int
    length: int | None
    has_time_stamps: bool

    @classmethod
    def detect(cls, file: TextFile, labels: Labels) -> tuple[Ts, Line]:
        """Parse the tags. Return the dialect, and the line of the first series."""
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
        if (first := next(lines, None)) is None:
            raise ValueError(f"Expected series after a line '@data' in {file.path}, found none.")

        def is_set(tag: str) -> bool:
            return tags.get(tag, [])[:1] == ["true"]

        def count(tag: str) -> int | None:
            word = next(iter(tags.get(tag, [])), "")
            return int(word) if word.isdecimal() and len(word) < 10 else None

        ends_in_label = is_set("@classlabel") or is_set("@targetlabel")
        if not ends_in_label:
            labels = False
        elif labels and is_set("@targetlabel"):
            labels = "targets"
        channels = count("@dimensions") or count("@dimension")
        if not channels and is_set("@univariate"):
            channels = 1
        elif not channels:
            parts = _split_at_colons(file.text(first).rstrip(": \t"), is_set("@timestamps"))
            channels = max(len(parts) - 1, 1) if ends_in_label else len(parts)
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
        """Split a line into its label and channels. Raise ValueError if it contradicts the tags."""
        if self.has_time_stamps and not text.lstrip().startswith(("(", ":")):
            raise ValueError("expected pairs such as (0,1.5),(1,2.5), as @timeStamps true says.")
        parts = _split_at_colons(text.strip(), self.has_time_stamps)
        if len(parts) == self.channels + 1 and not self.ends_in_label and not parts[-1]:
            parts.pop()  # aeon and sktime end each channel with a colon
        if len(parts) != self.channels + (1 if self.ends_in_label else 0):
            label = " and a label" if self.ends_in_label else ""
            raise ValueError(
                f"expected {self.channels} channel(s){label} with colons between them, got "
                f"{len(parts)} part(s). Check the @ tags, and whether the file is cut short."
            )
        label = parts.pop().strip() if self.ends_in_label else ""
        if self.ends_in_label and not label:
            raise ValueError("expected a label after the last colon. The file may be cut short.")
        # @classLabel lists a label that contains spaces as several words.
        if self.classes and any(word not in self.classes for word in label.lower().split()):
            raise ValueError(f"expected a label listed under @classLabel, got {label[:40]!r}.")
        channels = (
            _align_by_time(parts) if self.has_time_stamps else [part.split(",") for part in parts]
        )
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


def _split_at_colons(text: str, has_time_stamps: bool) -> list[str]:
    # A time of day has colons too. Those are inside parentheses, so they never follow a ")".
    return re.split(r"(?:^|(?<=[):]))\s*:", text) if has_time_stamps else text.split(":")


def _align_by_time(parts: Sequence[str]) -> list[list[str]]:
    """Return each channel's values at the union of all channels' times, sorted by time.

    A channel gets ``?`` for a time that it lacks. Stamps that are neither numbers nor ISO times
    must be the same in all channels, and keep their order.
    """
    channels = []
    for part in parts:
        pairs = [(stamp.strip(), value) for stamp, value in _STAMPED_VALUE.findall(part)]
        if not _STAMPED_CHANNEL.fullmatch(part) or len(pairs) != part.count("("):
            raise ValueError(f"expected pairs such as (0,1.5),(1,2.5), got {part[:40]!r}.")
        channels.append(pairs)
    stamps = [[stamp for stamp, _ in pairs] for pairs in channels]
    times = _as_times([stamp for channel in stamps for stamp in channel])
    if all(channel == stamps[0] for channel in stamps):
        count = len(stamps[0])
        order = range(count) if times is None else np.argsort(times[:count], kind="stable").tolist()
        return [[pairs[at][1] for at in order] for pairs in channels]
    if times is not None:
        distinct, inverse = np.unique(times, return_inverse=True)
        frames = iter(inverse.tolist())  # the frame of each pair, channel after channel
        by_frame = [{next(frames): value for _, value in pairs} for pairs in channels]
        if sum(map(len, by_frame)) == len(times):  # no channel repeats a time
            return [[values.get(at, "?") for at in range(len(distinct))] for values in by_frame]
    raise ValueError(
        "expected channels with the same time stamps, or else with stamps that are numbers or ISO "
        "times and do not repeat, so that they can be matched."
    )


def _as_times(stamps: list[str]) -> NDArray[Any] | None:
    """Parse stamps into a sortable array, or return None unless they are numbers or ISO times."""
    is_iso = all(map(_ISO_TIME.fullmatch, stamps))
    for dtype in ("datetime64[us]",) if is_iso else ("int64", "float64"):
        try:
            return np.array(stamps, dtype)
        except (OverflowError, ValueError):
            continue
    return None
