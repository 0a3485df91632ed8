"""Apply the text tables of a Kaldi data folder, such as ``utt2spk`` and ``segments``."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypeVar, cast

import dask
import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, Dense, Ragged, attrs_only
from distrag.arrays.core.attrs.text import as_text
from distrag.arrays.core.validation import first_true, real_number
from distrag.arrays.methods.backend import refuse_table
from distrag.arrays.methods.rows import RowMethods, joined, require_keyed
from distrag.arrays.steps import Effect
from distrag.arrays.steps.lookup import Pairing, rows_of
from distrag.device import namespace, to_device
from distrag.formats.files import Location
from distrag.formats.lines import Line, TextFile
from distrag.graph import RaggedCollection
from distrag.kernels.gather import splits_to_ids

Rows = TypeVar("Rows", bound=RowMethods)
Series = TypeVar("Series", Ragged, RaggedCollection)

_NEW_KEY = "the new key"
_MAX_OVERSHOOT_SECONDS = 0.5  # as in Kaldi's extract-segments
_DEFAULT_FRAME_SHIFT = 0.01
_MAX_SAMPLE_SECONDS = 0.001
_MIN_AUDIO_RATE = 4000
_MAX_AUDIO_CHANNELS = 12  # features usually have 13 columns or more
_CHANNEL_LETTERS = {"A": "0", "B": "1"}  # as telephone corpora name the two sides


class _Segment(NamedTuple):
    line: Line
    utterance: str
    recording: str
    start: float
    end: float
    channel: int | None


def with_tables(rows: Rows, /, **tables: Location) -> Rows:
    """Return `rows` with a text attribute from each table: ``with_tables(x, speaker="utt2spk")``.

    Each line of a table holds a key, a space and the value. Every ``row_attrs["key"]`` must occur
    exactly once in each table.
    """
    require_keyed(rows, "key")
    result: Any = rows.with_row_attrs(
        **{n: None for n in tables if n != "key" and n in rows.row_attrs}
    )
    # A table of new keys is applied last, since the others are looked up by the old ones.
    for name, path in sorted(tables.items(), key=lambda item: item[0] == "key"):
        file = TextFile.at(path)
        lines = [[*file.text(line).split(None, 1), "", ""] for line in file.lines()]
        keys, values = (as_text([line[at].strip() for line in lines]) for at in (0, 1))
        table = attrs_only({"key": keys, _NEW_KEY if name == "key" else name: values}, len(keys))
        result = joined(result, table, Pairing("key", right_name=f"the first words of {file.path}"))
    if "key" in tables:
        result = result.with_row_attrs(key=result.row_attrs[_NEW_KEY])
        result = result.with_row_attrs(**{_NEW_KEY: None})
    return cast("Rows", result)


def cut_segments(recordings: Series, path: Location, *, frame_shift: float | None = None) -> Series:
    """Cut recordings into utterances: return a row for each line of a ``segments`` file.

    A line holds an utterance's key, its recording's key, a start and an end in seconds, and
    optionally a channel. An end of -1 means the end of the recording. The result has the two keys
    as the attributes ``key`` and ``recording``. If `recordings` is lazy, this call computes its
    lengths.

    Parameters
    ----------
    recordings
        Features or waveforms, with the attribute ``key``.
    path
        The ``segments`` file. A channel, counted from 0, selects that column of a waveform.
    frame_shift
        The seconds from one frame to the next: for a waveform, one over its sample rate. The
        default for features is 0.01. It is required for rows that may be waveforms.
    """
    refuse_table(recordings)
    if frame_shift is not None and not 0 < real_number(frame_shift, "frame_shift") < math.inf:
        raise ValueError(f"Expected frame_shift to be seconds above 0, got {frame_shift!r}.")
    file = TextFile.at(path)
    if not (segments := [_parse_segment(file, line) for line in file.lines()]):
        raise ValueError(f"Expected segments in {file.path}, but it is empty.")
    lines, utterances, sources, *seconds, _ = zip(*segments, strict=True)
    times = np.array(seconds)
    require_keyed(recordings, "key")
    keys = as_text(sources)
    rows = rows_of(keys, recordings._look_up(keys, "key"), "the recordings")
    lengths = np.array(dask.compute(recordings.lengths())[0].tolist(), np.int64)[rows]
    has_channels = any(segment.channel is not None for segment in segments)
    frame = recordings.shape[2:]
    if frame_shift is None and _may_be_waveforms(frame, lengths, times, has_channels):
        raise ValueError(
            f"Expected frame_shift for rows of the shape {recordings.shape}, which may be "
            "waveforms: pass frame_shift=1 / 16000 for samples at 16 kHz, or frame_shift=0.01 for "
            "frames of 10 ms."
        )
    shift = _DEFAULT_FRAME_SHIFT if frame_shift is None else float(frame_shift)

    with np.errstate(over="ignore"):
        starts, stops = np.floor(times / shift + 0.5)
    stops = np.where(times[1] == -1, lengths, stops)
    is_outside = (starts > lengths) | (stops > lengths + _MAX_OVERSHOOT_SECONDS / shift)
    if (at := first_true(is_outside)) is not None:
        raise file.error(lines[at], f"the recording has only {lengths[at]} frames of {shift} s.")
    stops = np.minimum(stops, lengths)
    spans: Series = recordings.spans(rows, starts.astype(np.int64), stops.astype(np.int64))
    if has_channels:
        spans = _select_channels(spans, file, segments, shift)
    return spans.with_row_attrs(key=as_text(utterances), recording=keys)


def _parse_segment(file: TextFile, line: Line) -> _Segment:
    words = file.text(line).split()
    try:
        start, end = (float(word.replace("_", "?")) for word in words[2:4])
    except ValueError:
        start = end = math.nan
    if len(words) > 5 or not (0 <= start < math.inf and (start <= end < math.inf or end == -1)):
        fields = "an utterance, a recording, a start and a later end"
        raise file.error(line, f"expected {fields}, between spaces.")
    if len(words) == 4:
        return _Segment(line, words[0], words[1], start, end, None)
    if not (channel := _CHANNEL_LETTERS.get(words[4], words[4])).isdecimal() or len(channel) > 9:
        raise file.error(line, f"expected a channel such as 0, 1, A or B, got {channel[:40]!r}.")
    return _Segment(line, words[0], words[1], start, end, int(channel))


def _may_be_waveforms(
    frame: tuple[int | None, ...], lengths: NDArray[Any], times: NDArray[Any], has_channels: bool
) -> bool:
    """Return whether rows with the frame shape `frame` could be audio rather than features."""
    if not frame or (has_channels and frame in ((1,), (2,))):
        return True
    if len(frame) > 1 or frame[0] is None or frame[0] > _MAX_AUDIO_CHANNELS:
        return False
    # At an audio sample rate, rows of features would be too short to contain their segments.
    return bool(times.max() > 0 and (lengths / _MIN_AUDIO_RATE >= times.max(axis=0)).all())


def _select_channels(spans: Any, file: TextFile, segments: list[_Segment], shift: float) -> Any:
    """Keep only the channel that each segment names, if `spans` are waveforms."""
    frame = spans.shape[2:]
    width = frame[0] if frame else 1
    if len(frame) > 1 or width is None or (shift > _MAX_SAMPLE_SECONDS and width != 2):
        # Features come from a single channel, so all of a recording's segments must name that one.
        channel_of: dict[str, int | None] = {}
        for segment in (s for s in segments if s.channel is not None):
            if channel_of.setdefault(segment.recording, segment.channel) != segment.channel:
                raise file.error(
                    segment.line,
                    f"expected one channel for all of {segment.recording!r}, whose row holds "
                    "features and not a waveform. Give each channel's features a key of their own.",
                )
        return spans
    for segment in segments:
        if (segment.channel or 0) >= width or (segment.channel is None and width > 1):
            expected = f"a channel from 0 to {width - 1} as the fifth field"
            raise file.error(segment.line, f"expected {expected}, got {segment.channel}.")
    channels = Dense(np.array([segment.channel or 0 for segment in segments], np.int64))
    return spans._apply(Effect.ROWWISE, _pick_channels, channels) if frame else spans


def _pick_channels(samples: Chunk, channels: Chunk) -> Chunk:
    values = samples.values
    rows = splits_to_ids(samples._value_splits(), len(values))
    columns = to_device(channels.values, samples.device).take(rows)
    return samples._like(values[namespace(values).arange(len(values)), columns])
