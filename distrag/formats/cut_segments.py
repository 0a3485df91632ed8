"""`cut_segments`, which cuts features or waveforms into the utterances of a ``segments`` file."""

from __future__ import annotations

from typing import Any, TypeVar

import dask
import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, Dense, Ragged
from distrag.arrays.core.attrs.timing import frame_shift_of
from distrag.arrays.methods.backend import refuse_table
from distrag.arrays.methods.rows import require_keyed
from distrag.arrays.steps import Effect
from distrag.arrays.steps.lookup import rows_of
from distrag.device import namespace, to_device
from distrag.formats.audio.clips import Clips, collection_of_clips
from distrag.formats.audio.reading import cut
from distrag.formats.files import Location
from distrag.formats.kaldi.segments import Segments
from distrag.graph import RaggedCollection
from distrag.kernels.gather import splits_to_ids

Series = TypeVar("Series", Ragged, RaggedCollection)

_DEFAULT_FRAME_SHIFT = 0.01
_MAX_SAMPLE_SECONDS = 0.001
_MIN_AUDIO_RATE = 4000
_MAX_AUDIO_CHANNELS = 12  # features usually have 13 columns or more


def cut_segments(recordings: Series, path: Location, *, frame_shift: float | None = None) -> Series:
    """Cut recordings into utterances: return a row for each line of a ``segments`` file.

    A line holds an utterance's key, its recording's key, a start and an end in seconds, and
    optionally a channel. An end of -1 means the end of the recording. The result has the two keys
    as the attributes ``key`` and ``recording``. If `recordings` is lazy, this call computes its
    lengths. If it comes straight from `read_audio`, only the segments are decoded.

    Parameters
    ----------
    recordings
        Features or waveforms, with the attribute ``key``.
    path
        The ``segments`` file. A channel, counted from 0, selects that column of a waveform.
    frame_shift
        The seconds from one frame to the next: for a waveform, one over its sample rate. By
        default it follows from the metadata's ``frame_shift`` or ``rate``. Without those it is 0.01
        for features, and required for rows that may be waveforms.
    """
    refuse_table(recordings)
    shift, segments = frame_shift_of(recordings.metadata, frame_shift), Segments.read(path)
    require_keyed(recordings, "key")
    keys = (attrs := segments.attrs)["recording"]
    rows = rows_of(keys, recordings._look_up(keys, "key"), "the recordings")
    if isinstance(recordings, RaggedCollection) and _are_audio_files(recordings, shift):
        return _clips_of(recordings, rows, segments)

    lengths = np.array(dask.compute(recordings.lengths())[0].tolist(), np.int64)[rows]
    has_channels = any(channel is not None for channel in segments.channels)
    frame = recordings.shape[2:]
    if shift is None and _may_be_waveforms(frame, lengths, segments.times, has_channels):
        raise ValueError(
            f"Expected frame_shift for rows of the shape {recordings.shape}, which may be "
            "waveforms: pass frame_shift=1 / 16000 for samples at 16 kHz, or frame_shift=0.01 for "
            "frames of 10 ms."
        )
    shift = shift or _DEFAULT_FRAME_SHIFT
    spans: Series = recordings.spans(rows, *segments.bounds(lengths, shift))
    if has_channels:
        spans = _select_channels(spans, segments, shift)
    return spans.with_row_attrs(**attrs)


def _are_audio_files(recordings: RaggedCollection, shift: float | None) -> bool:
    """Tell whether the rows are as `read_audio` gave them, so that it can decode just the parts."""
    plan = recordings._plan.of_values
    return isinstance(plan, Clips) and shift == 1 / plan.rate


def _clips_of(
    recordings: RaggedCollection, rows: NDArray[Any], segments: Segments
) -> RaggedCollection:
    plan: Any = recordings._plan.of_values
    clips = cut(plan.clips[rows], segments, plan.rate)
    for segment, channel in zip(segments.lines, clips["channel"].tolist(), strict=True):
        if segment.channel not in (None, channel):
            problem = f"channel {segment.channel} was not read. Give read_audio the segments=."
            raise segments.error(segment, problem)
    attrs = {name: attr[rows] for name, attr in recordings.row_attrs.items()} | segments.attrs
    return collection_of_clips(clips, plan.rate, attrs)._described_by(recordings._schema)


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


def _select_channels(spans: Any, segments: Segments, shift: float) -> Any:
    """Keep only the channel that each segment names, if `spans` are waveforms."""
    frame = spans.shape[2:]
    width = frame[0] if frame else 1
    if len(frame) > 1 or width is None or (shift > _MAX_SAMPLE_SECONDS and width != 2):
        # Features come from a single channel, so all of a recording's segments must name that one.
        channel_of: dict[str, int | None] = {}
        for segment in (s for s in segments.lines if s.channel is not None):
            if channel_of.setdefault(segment.recording, segment.channel) != segment.channel:
                raise segments.error(
                    segment,
                    f"expected one channel for all of {segment.recording!r}, whose row holds "
                    "features and not a waveform. Give each channel's features a key of their own.",
                )
        return spans
    for segment in segments.lines:
        if (segment.channel or 0) >= width or (segment.channel is None and width > 1):
            expected = f"a channel from 0 to {width - 1} as the fifth field"
            raise segments.error(segment, f"expected {expected}, got {segment.channel}.")
    channels = Dense(np.array([segment.channel or 0 for segment in segments.lines], np.int64))
    return spans._apply(Effect.ROWWISE, _pick_channels, channels) if frame else spans


def _pick_channels(samples: Chunk, channels: Chunk) -> Chunk:
    values = samples.values
    rows = splits_to_ids(samples._value_splits(), len(values))
    columns = to_device(channels.values, samples.device).take(rows)
    return samples._like(values[namespace(values).arange(len(values)), columns])
