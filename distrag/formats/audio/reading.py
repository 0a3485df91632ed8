"""`read_audio`, which reads audio files as a lazy collection."""

from __future__ import annotations

import functools
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.core.attrs.text import as_text
from distrag.arrays.core.validation import at_least, first_true
from distrag.formats.audio import decoding
from distrag.formats.audio.clips import CLIP, collection_of_clips
from distrag.formats.audio.decoding import MEAN, AudioFileError, Header
from distrag.formats.audio.listing import audio_files
from distrag.formats.extras import required
from distrag.formats.files import Location, Locations
from distrag.formats.kaldi.segments import Segments
from distrag.graph import RaggedCollection
from distrag.graph.runtime import loading, lowering
from distrag.graph.runtime.calls import Call

_FILES_PER_TASK = 2048
# Threads wait so long for the GIL that they read no header sooner than this.
_SECONDS_FOR_A_QUICK_HEADER = 2e-4
_SECONDS_OF_GRACE = 0.02  # so that one pause does not pass for slow storage
_MIN_RATE, _MAX_RATE = 100, 1 << 20

_reading_quickly = threading.Lock()  # Two tasks would hand each other the GIL at every system call.


class AudioOptions(TypedDict, total=False):
    """The options of `read_audio` that say how files are decoded."""

    rate: int | None
    channel: int | Literal["mean"] | None
    on_error: Callable[[AudioFileError], object] | None


def read_audio(
    source: Locations,
    *,
    rate: int | None = None,
    channel: int | Literal["mean"] | None = None,
    segments: Location | None = None,
    on_error: Callable[[AudioFileError], object] | None = None,
    npartitions: int | None = None,
    partition_size: int | str | None = None,
) -> RaggedCollection:
    """Read each audio file as a row of float32 from -1 to 1, with its key in ``row_attrs["key"]``.

    The files may be WAV, FLAC, SPHERE, Opus, Vorbis or MP3. This call has the workers read their
    headers, so the lengths are known. ``metadata["rate"]`` has the samples a second.

    Parameters
    ----------
    source
        A ``wav.scp``; a folder, with those below it; a glob; or a list of paths. Outside a
        ``wav.scp``, a key is the file's name without its ending or, if names repeat, its path from
        the folder that all files share.
    rate
        Resample to this rate. It is required if the files' rates differ.
    channel
        The channel to read, counted from 0, or ``"mean"``. It is required if a file has several.
    segments
        Kaldi's ``segments`` file. There is then a row for each utterance, as from `cut_segments`,
        and only its part of the recording is decoded. A line's channel overrides `channel`.
    on_error
        A function such as ``print`` or ``errors.append``. It gets an `AudioFileError` for each file
        that is missing or damaged, and the file is left out. To find those, this call decodes every
        file once. By default, such a file raises that error.
    npartitions, partition_size
        The number of partitions, or the size of each in decoded bytes. Give at most one.
    """
    required("soundfile")
    if rate is not None and at_least(_MIN_RATE, rate, "rate") > _MAX_RATE:
        raise ValueError(f"Expected a rate of at most {_MAX_RATE:,} hertz, got {rate}.")
    if isinstance(channel, str) and channel != "mean":
        raise ValueError(f"Expected channel to be a number from 0, or 'mean', got {channel!r}.")
    wanted = MEAN if channel == "mean" else channel and at_least(0, channel, "channel")
    if not (on_error is None or callable(on_error)):
        raise TypeError(f"Expected on_error to be a function, such as print, got {on_error!r}.")

    files, cuts = audio_files(source), None if segments is None else Segments.read(segments)
    if cuts:
        files = {key: files[key] for key in cuts.recordings_among(files)}
    keys, clips = _measured(files, on_error)
    rate = _common_rate(clips) if rate is None else int(rate)
    clips["length"] = -(-clips["frames"] * rate // clips["rate"])
    attrs, channels = {"key": as_text(keys)}, [wanted] * len(clips)
    if not cuts or None in cuts.channels:
        _require_one_key_each(keys, clips)
    if cuts:
        rows = {key: row for row, key in enumerate(keys)}
        cuts = cuts.of_recordings(rows)
        clips, attrs = cut(clips[[rows[key] for key in cuts.recordings]], cuts, rate), cuts.attrs
        channels = [wanted if own is None else own for own in cuts.channels]
    clips["channel"] = _checked_channels(clips, channels)
    return collection_of_clips(
        clips, rate, attrs, npartitions=npartitions, partition_size=partition_size
    )


def cut(recordings: NDArray[Any], segments: Segments, rate: int) -> NDArray[Any]:
    """Return a clip for each segment, given the clip of each segment's recording."""
    (starts, stops), clips = segments.bounds(recordings["length"], 1 / rate), recordings.copy()
    clips["start"] += starts
    clips["length"] = stops - starts
    return clips


def _measured(
    files: Mapping[str, str], on_error: Callable[[AudioFileError], object] | None
) -> tuple[list[str], NDArray[Any]]:
    """Read the headers on the workers. Return the keys and the clips of the sound files."""
    paths, token = _as_one(files.values()), uuid.uuid4().hex
    calls = [
        Call(
            ("audio-headers", token, at),
            _headers,
            (paths[at : at + _FILES_PER_TASK], on_error is not None),
        )
        for at in range(0, len(paths), _FILES_PER_TASK)
    ]
    headers = [header for some in lowering.run(calls, action="read_audio") for header in some]
    errors = [header for header in headers if isinstance(header, AudioFileError)]
    for error in errors:
        if on_error is None:
            error.add_note(
                f"{len(errors):,} of {len(paths):,} files cannot be read. To list such files and "
                "leave them out, pass on_error=print."
            )
            raise error
        on_error(error)
    if len(errors) == len(paths):
        raise ValueError(f"Expected a sound file among the {len(paths):,}, got none: {errors[0]}")
    sound = {
        key: (path, 0, 0, 0, *header)
        for (key, path), header in zip(files.items(), headers, strict=True)
        if not isinstance(header, AudioFileError)
    }
    return list(sound), np.array(list(sound.values()), CLIP)


def _as_one(items: Iterable[Any]) -> NDArray[Any]:
    """Return an array of objects, which Dask pickles in one piece. It would walk through a list."""
    return np.fromiter(items, object)


def _headers(paths: Any, verify: bool) -> NDArray[Any]:
    """Read one header after another while that is quick, and any others side by side."""
    read, headers = functools.partial(_header_or_error, verify=verify), list[Any]()
    if verify:  # Decoding a whole file is never quick.
        return _as_one(loading.each(read, paths))
    with _reading_quickly:
        deadline = time.perf_counter() + _SECONDS_OF_GRACE
        for path in paths:
            if time.perf_counter() > deadline + _SECONDS_FOR_A_QUICK_HEADER * len(headers):
                break
            headers.append(read(path))
    return _as_one(headers + loading.each(read, paths[len(headers) :]))


def _header_or_error(path: str, verify: bool) -> Header | AudioFileError:
    try:
        header = decoding.read_header(path)
        if verify:
            decoding.verify(path, header)
    except AudioFileError as error:
        return error.with_traceback(None)
    return header


def _common_rate(clips: NDArray[Any]) -> int:
    rates, paths = clips["rate"], clips["path"]
    if (at := first_true(rates != rates[0])) is not None:
        raise ValueError(
            f"Expected one sample rate, but {paths[0]} has {rates[0]} Hz and {paths[at]} has "
            f"{rates[at]} Hz. To resample the files, pass rate=, such as 16000."
        )
    return int(rates[0])


def _require_one_key_each(keys: Sequence[str], clips: NDArray[Any]) -> None:
    """Raise if two keys name one file of several channels. They are surely meant for two."""
    first_keys: dict[str, str] = {}
    for key, path, channels in zip(keys, clips["path"], clips["channels"].tolist(), strict=True):
        if channels > 1 and (other := first_keys.setdefault(path, key)) != key:
            raise ValueError(
                f"Both {other!r} and {key!r} are {path}, and would get the same channel of it. End "
                "each line of a segments file with its channel, or read one channel at a time."
            )


def _checked_channels(clips: NDArray[Any], wanted: Sequence[int | None]) -> NDArray[Any]:
    for path, count, channel in zip(clips["path"], clips["channels"].tolist(), wanted, strict=True):
        if channel is None and count > 1:
            raise ValueError(
                f"Expected one channel, but {path} has {count}. Pass channel=0 for the first, or "
                "channel='mean' to mix them."
            )
        if (channel or 0) >= count:
            raise ValueError(f"Expected channel {channel}, counted from 0, but {path} has {count}.")
    return np.where(clips["channels"] > 1, [channel or 0 for channel in wanted], 0)
