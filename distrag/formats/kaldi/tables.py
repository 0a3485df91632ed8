"""The text tables of a data folder, such as ``utt2spk`` and ``segments``."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import dask
import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, Dense
from distrag.arrays.core.keys import find_keys
from distrag.arrays.core.validation import first_true, real_number
from distrag.arrays.methods.indexing import keys_of
from distrag.arrays.steps import Effect
from distrag.device import namespace, to_device
from distrag.formats.files import Location
from distrag.formats.lines import Line, TextFile
from distrag.kernels.gather import splits_to_ids

_MOST_SECONDS_PAST_THE_END = 0.5  # as in Kaldi's extract-segments
_USUAL_FRAME_SHIFT = 0.01
_LONGEST_SAMPLE_SECONDS = 0.001
_LOWEST_AUDIO_RATE = 4000
_MOST_AUDIO_CHANNELS = 12  # one less than the usual MFCCs
_CHANNEL_LETTERS = {"A": "0", "B": "1"}  # as telephone corpora name the two sides


class _Segment(NamedTuple):
    line: Line
    utterance: str
    recording: str
    start: float
    end: float
    channel: int | None


def with_tables(rows: Any, /, **tables: Location) -> Any:
    """Add an attribute from each table, as in ``with_tables(x, speaker="utt2spk")``.

    A line is a key, a space and the text of its value. Every row's key must be there, once.
    """
    keys, places = np.unique(keys_of(rows, "key"), return_inverse=True)
    attrs = {}
    for name, path in tables.items():
        file = TextFile.at(path)
        lines = [[*file.text(line).split(None, 1), "", ""] for line in file.lines()]
        own, values = (np.array([line[at].strip() for line in lines], str) for at in (0, 1))
        attrs[name] = values[find_keys(own, keys, f"the first words of {file.path}")][places]
    return rows.with_row_attrs(**attrs)


def cut_segments(recordings: Any, path: Location, *, frame_shift: float | None = None) -> Any:
    """Return a row for each line of a ``segments`` file.

    A line holds an utterance, its recording, its start and end in seconds, and perhaps a channel.
    An end of -1 is the recording's. The result has the utterances as ``key``, and the old keys as
    ``recording``. Lazy recordings are measured first.

    Parameters
    ----------
    recordings
        Features or waveforms, with the attribute ``key``.
    path
        The file. A channel, counted from 0, picks that column of a waveform.
    frame_shift
        The seconds from one frame to the next: for a waveform, one over its sample rate. The
        default for features is 0.01. Rows that may be waveforms have no default.
    """
    if frame_shift is not None and not 0 < real_number(frame_shift, "frame_shift") < math.inf:
        raise ValueError(f"Expected frame_shift to be seconds above 0, got {frame_shift!r}.")
    file = TextFile.at(path)
    if not (segments := [_parsed(file, line) for line in file.lines()]):
        raise ValueError(f"Expected segments in {file.path}, but it is empty.")
    lines, utterances, sources, *seconds, _ = zip(*segments, strict=True)
    times = np.array(seconds)
    rows = find_keys(keys_of(recordings, "key"), np.array(sources), "the recordings")
    lengths = np.array(dask.compute(recordings.lengths())[0].tolist(), np.int64)[rows]
    has_channels = any(segment.channel is not None for segment in segments)
    if frame_shift is None and _may_be_waveforms(
        recordings.shape[2:], lengths, times, has_channels
    ):
        raise ValueError(
            f"Expected frame_shift for rows of the shape {recordings.shape}, which may be "
            "waveforms: pass frame_shift=1 / 16000 for samples at 16 kHz, or frame_shift=0.01 for "
            "frames of 10 ms."
        )
    shift = _USUAL_FRAME_SHIFT if frame_shift is None else float(frame_shift)

    with np.errstate(over="ignore"):
        starts, stops = np.floor(times / shift + 0.5)
    stops = np.where(times[1] == -1, lengths, stops)
    is_outside = (starts > lengths) | (stops > lengths + _MOST_SECONDS_PAST_THE_END / shift)
    if (at := first_true(is_outside)) is not None:
        raise file.error(lines[at], f"the recording has only {lengths[at]} frames of {shift} s.")
    spans = recordings.spans(
        rows, starts.astype(np.int64), np.minimum(stops, lengths).astype(np.int64)
    )
    if has_channels:
        spans = _with_channels_picked(spans, file, segments, shift)
    return spans.with_row_attrs(key=np.array(utterances), recording=np.array(sources))


def _parsed(file: TextFile, line: Line) -> _Segment:
    words = file.text(line).split()
    try:
        start, end = (float(word.replace("_", "?")) for word in words[2:4])
    except ValueError:
        start = end = math.nan
    if len(words) > 5 or not (0 <= start < math.inf and (start <= end < math.inf or end == -1)):
        raise file.error(
            line, "expected an utterance, a recording, a start and a later end, between spaces."
        )
    if len(words) == 4:
        return _Segment(line, words[0], words[1], start, end, None)
    if not (channel := _CHANNEL_LETTERS.get(words[4], words[4])).isdecimal() or len(channel) > 9:
        raise file.error(line, f"expected a channel such as 0, 1, A or B, got {channel[:40]!r}.")
    return _Segment(line, words[0], words[1], start, end, int(channel))


def _may_be_waveforms(
    frame: tuple[int, ...], lengths: NDArray[np.int64], times: NDArray[Any], has_channels: bool
) -> bool:
    """Tell whether rows could be samples, and so should not be taken for frames of 10 ms."""
    if not frame or (has_channels and frame in ((1,), (2,))):
        return True
    if len(frame) > 1 or frame[0] is None or frame[0] > _MOST_AUDIO_CHANNELS:
        return False
    # Features have too few frames to hold the segments at the rate of audio.
    return bool(times.max() > 0 and (lengths / _LOWEST_AUDIO_RATE >= times.max(axis=0)).all())


def _with_channels_picked(
    spans: Any, file: TextFile, segments: list[_Segment], shift: float
) -> Any:
    """Keep each segment's own channel of a waveform."""
    frame = spans.shape[2:]
    width = frame[0] if frame else 1
    if len(frame) > 1 or width is None or (shift > _LONGEST_SAMPLE_SECONDS and width != 2):
        # Features are made from one channel, which all of a recording's segments must then mean.
        channel_of: dict[str, int | None] = {}
        for segment in (own for own in segments if own.channel is not None):
            if channel_of.setdefault(segment.recording, segment.channel) != segment.channel:
                raise file.error(
                    segment.line,
                    f"expected one channel for all of {segment.recording!r}, whose row holds "
                    "features and not a waveform. Give each channel's features a key of their own.",
                )
        return spans
    for segment in segments:
        if (segment.channel or 0) >= width or (segment.channel is None and width > 1):
            raise file.error(
                segment.line,
                f"expected a channel from 0 to {width - 1} as the fifth field, got "
                f"{segment.channel}.",
            )
    channels = Dense(np.array([segment.channel or 0 for segment in segments], np.int64))
    return spans._apply(Effect.ROWWISE, _pick_channels, channels) if frame else spans


def _pick_channels(samples: Chunk, channels: Chunk) -> Chunk:
    values = samples.values
    rows = splits_to_ids(samples._value_splits(), len(values))
    columns = to_device(channels.values, samples.device).take(rows)
    return samples._like(values[namespace(values).arange(len(values)), columns])
