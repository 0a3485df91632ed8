"""Parse Kaldi's ``segments`` file, which says where each utterance lies in its recording."""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.core.attrs.text import as_text
from distrag.arrays.core.validation import first_true
from distrag.formats.files import Location
from distrag.formats.lines import Line, TextFile

_MAX_OVERSHOOT_SECONDS = 0.5  # as in Kaldi's extract-segments
_CHANNEL_LETTERS = {"A": "0", "B": "1"}  # as telephone corpora name the two sides


class Segment(NamedTuple):
    """One line. An `end` of -1 means the end of the recording."""

    line: Line
    utterance: str
    recording: str
    start: float
    end: float
    channel: int | None


@dataclass(frozen=True)
class Segments:
    """The lines of one file."""

    file: TextFile
    lines: list[Segment]

    @classmethod
    def read(cls, path: Location) -> Segments:
        """Parse a file, which must not be empty."""
        file = TextFile.at(path)
        if not (lines := [_parse(file, line) for line in file.lines()]):
            raise ValueError(f"Expected segments in {file.path}, but it is empty.")
        return cls(file, lines)

    @property
    def recordings(self) -> list[str]:
        """The key of each segment's recording."""
        return [segment.recording for segment in self.lines]

    @property
    def channels(self) -> list[int | None]:
        """Each segment's channel, if it names one."""
        return [segment.channel for segment in self.lines]

    @property
    def times(self) -> NDArray[np.float64]:
        """The starts and the ends in seconds, as two rows."""
        return np.array([(segment.start, segment.end) for segment in self.lines]).T

    @property
    def attrs(self) -> dict[str, NDArray[Any]]:
        """The attributes that the utterances get."""
        keys = [segment.utterance for segment in self.lines]
        return {"key": as_text(keys), "recording": as_text(self.recordings)}

    def recordings_among(self, keys: Container[str]) -> list[str]:
        """Return the key of each recording once. Raise ValueError if one is not among `keys`."""
        for segment in self.lines:
            if segment.recording not in keys:
                raise self.error(segment, f"there is no recording {segment.recording!r:.200}.")
        return list(dict.fromkeys(self.recordings))

    def of_recordings(self, keys: Container[str]) -> Segments:
        """Return the segments of some recordings."""
        return Segments(self.file, [line for line in self.lines if line.recording in keys])

    def bounds(self, lengths: NDArray[Any], shift: float) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return each segment's first frame and the one after its last.

        `lengths` has the frames in each segment's recording, which are `shift` seconds apart.
        """
        with np.errstate(over="ignore"):
            starts, stops = np.floor((times := self.times) / shift + 0.5)
        stops = np.where(times[1] == -1, lengths, stops)
        is_outside = (starts > lengths) | (stops > lengths + _MAX_OVERSHOOT_SECONDS / shift)
        if (at := first_true(is_outside)) is not None:
            seconds = f"{lengths[at] * shift:g} s"
            problem = (
                f"the recording has only {lengths[at]} frames of {shift} s, which is {seconds}."
            )
            raise self.error(self.lines[at], problem)
        return starts.astype(np.int64), np.minimum(stops, lengths).astype(np.int64)

    def error(self, segment: Segment, problem: str) -> ValueError:
        """Return an error that names a segment's line."""
        return self.file.error(segment.line, problem)


def _parse(file: TextFile, line: Line) -> Segment:
    words = file.text(line).split()
    try:
        start, end = (float(word.replace("_", "?")) for word in words[2:4])
    except ValueError:
        start = end = math.nan
    if len(words) > 5 or not (0 <= start < math.inf and (start <= end < math.inf or end == -1)):
        fields = "an utterance, a recording, a start and a later end"
        raise file.error(line, f"expected {fields}, between spaces.")
    if len(words) == 4:
        return Segment(line, words[0], words[1], start, end, None)
    if not (channel := _CHANNEL_LETTERS.get(words[4], words[4])).isdecimal() or len(channel) > 9:
        raise file.error(line, f"expected a channel such as 0, 1, A or B, got {channel[:40]!r}.")
    return Segment(line, words[0], words[1], start, end, int(channel))
