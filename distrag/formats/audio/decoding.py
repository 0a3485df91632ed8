"""Measure and decode audio files. libsndfile reads past most damage, so that is looked for here."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distrag.formats.extras import required

MEAN = -1
"""The channel that stands for the mean of all."""

_HEAD_BYTES = 1024
_MAX_REOPENINGS = 4
_BLOCK_FRAMES = 1 << 18
_REMEMBERED_FILES = 1 << 16
_UNKNOWN_BYTES = 0x7FFF0000  # A program that writes to a pipe declares about 2 or 4 GB.
_MISCOUNTED_BYTES = 128  # Some programs count their header, or a tag, among the samples.
_FILTER_REACH = 20  # in samples of the lower rate, which is twice what SciPy's filter needs
_PREROLL_FRAMES = 1 << 14  # A lossy codec's frame depends on those before it.
_MAX_VORBIS_PAGE_FRAMES = 1 << 18
_SHORT_CHUNK = re.compile(r"(?:data|Data Size|SSND|riff) *: (\d+) \(should be (\d+)\)")
_LOGGED_DAMAGE = re.compile(r"lacks an end-of-stream|reports a hole|does not match value from")
_SPHERE_FRAMES = re.compile(rb"sample_count -i (\d+)")
_MP3_LENGTH_TAG = re.compile(rb"(?:Xing|Info)\0\0\0.{5}(.{4})", re.DOTALL)  # flags, frames, bytes
_MP3_START = re.compile(rb"(?:TAG.{125})?(?:ID3|\xff[\xe0-\xff])", re.DOTALL)
_MAX_OGG_PAGE_BYTES = 1 << 16
_JOINED = "it holds several streams, one after another. Convert it with `ffmpeg -i FILE new.flac`."
_UNKNOWN_FRAMES = 2**63 - 1  # libsndfile's SF_COUNT_MAX
_IF_CUT = (
    "If it was cut on purpose, its header has the old length. Write it again, as with "
    "`ffmpeg -i FILE new.flac`."
)


class AudioFileError(ValueError):
    """An audio file that is missing, damaged, or in a format that cannot be read."""

    path: str
    """The file's absolute path."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(path, reason)
        self.path = path

    def __str__(self) -> str:
        return ": ".join(self.args)


class Header(NamedTuple):
    """What a file holds, and the size and time by which a later change to it is noticed."""

    rate: int
    channels: int
    frames: int
    flac_at: int
    """The byte at which a FLAC stream begins, after any ID3 tag. It is -1 for other formats."""
    size: int
    modified_ns: int


def read_header(path: str) -> Header:
    """Return a file's header. Raise `AudioFileError` if that already shows damage."""
    with _naming_errors(path), open(path, "rb", buffering=0) as file:  # noqa: PTH123
        head, status = file.read(_HEAD_BYTES), os.fstat(file.fileno())
        sound = _in_flac_header(head) or _measure(file, head, status.st_size)
    return Header(*sound, status.st_size, status.st_mtime_ns)


def verify(path: str, header: Header) -> None:
    """Decode a whole file, in bounded memory. Raise `AudioFileError` if it is damaged."""
    with opened(path, header) as recording:
        _require_frames(_count_frames(recording.sound), header.frames)
        _require_clean_log(recording.sound)
        _require_order(path, header)


@contextlib.contextmanager
def opened(path: str, header: Header) -> Iterator[Recording]:
    """Yield an open file. Raise OSError if it has changed since its header was read."""
    try:
        with _naming_errors(path), contextlib.closing(Recording(path, header)) as recording:
            yield recording
    finally:
        require_unchanged(path, header.size, header.modified_ns)


def require_unchanged(path: str, size: int, modified_ns: int) -> None:
    """Raise OSError unless a file still has the size and time in its header."""
    status = os.stat(path)  # noqa: PTH116
    if (status.st_size, status.st_mtime_ns) != (size, modified_ns):
        raise OSError(f"{path} has changed since it was opened. Open it again.")


class Recording:
    """An open file, from which spans are read."""

    def __init__(self, path: str, header: Header) -> None:
        self._path, self._header, self._is_used = path, header, False
        self.sound = _open_quickly(path)

    def close(self) -> None:
        """Close the file."""
        self.sound.close()

    def read(self, start: int, channel: int, rate: int, out: NDArray[np.float32]) -> None:
        """Fill `out` with the samples from `start` on that the whole file would have at `rate`."""
        if not len(out):
            return
        if rate == self._header.rate:
            self._decode(start, channel, out)
            return
        from scipy.signal import resample_poly  # which takes half a second to import

        # The two rates' samples coincide once in each period, so whole periods are decoded.
        up, down = (side // math.gcd(rate, self._header.rate) for side in (rate, self._header.rate))
        reach = _FILTER_REACH // min(up, down) + 1
        first, stop = max(start // up - reach, 0), (start + len(out)) // up + 1 + reach
        samples = np.empty(min(stop * down, self._header.frames) - first * down, np.float32)
        self._decode(first * down, channel, samples)
        out[:] = resample_poly(samples, up, down)[start - first * up :][: len(out)]

    def _decode(self, start: int, channel: int, out: NDArray[np.float32]) -> None:
        is_whole = len(out) == self._header.frames and not self._is_used
        first = 0 if is_whole else self._seek_before(start)
        shape, self._is_used = (start - first + len(out), self._header.channels), True
        frames = out[:, None] if shape == (len(out), 1) else np.empty(shape, np.float32)
        _require_frames(first + len(self.sound.read(out=frames)), start + len(out))
        if self.sound.format == "OGG":
            _require_clean_log(self.sound)
        (_require_order if is_whole else _require_order_once)(self._path, self._header)
        if shape != (len(out), 1):
            frames = frames[start - first :]
            out[:] = frames.mean(axis=1) if channel == MEAN else frames[:, channel]

    def _seek_before(self, start: int) -> int:
        """Go to a sample from which `start` is decoded as in the whole file, and return it."""
        if self._is_used and (self.sound.format == "OGG" or not self.sound.can_seek()):
            self.close()  # An Ogg decoder would keep some state from the last read.
            self.sound = _open_quickly(self._path)
        sound, frames = self.sound, self._header.frames
        if sound.format == "MP3" and not self._is_used:
            # Lost frames would shift all later samples. They show only at the file's end.
            _require_frames(sound.seek(frames - 1) + len(sound.read(1)), frames)
        if sound.format == "FLAC":
            try:
                if start and not self._is_used:  # Lost first frames would shift all later samples.
                    sound.seek(0)
                return int(sound.seek(start))
            except RuntimeError:
                raise ValueError(f"it is cut short or damaged: a seek failed. {_IF_CUT}") from None
        if sound.subtype == "VORBIS":  # libsndfile misplaces a seek into the last page.
            start = min(start, frames - _MAX_VORBIS_PAGE_FRAMES)
        start -= _PREROLL_FRAMES if sound.format in ("MP3", "OGG") else 0
        return int(sound.seek(max(start, 0))) if sound.can_seek() else 0


def _require_order(path: str, header: Header) -> None:
    """Raise if a file is FLAC, and its frames are not consecutive."""
    if header.flac_at >= 0:
        from distrag.formats.audio import flac  # It imports Numba, which is slow.

        flac.require_order(path, header.flac_at, header.size, header.channels)


# A segment needs the whole file checked too, since a seek trusts the numbers of all frames.
_require_order_once = functools.lru_cache(_REMEMBERED_FILES)(_require_order)


def _open_quickly(path: str) -> Any:
    return _with_true_errors(lambda: _quick_sound_file()(os.open(path, os.O_RDONLY)))


def _with_true_errors(open_file: Callable[[], Any]) -> Any:
    """Open a file, and again if another thread has cleared libsndfile's global error code."""
    for _ in range(_MAX_REOPENINGS):
        try:
            return open_file()
        except required("soundfile").LibsndfileError as error:
            if error.code:
                raise
    return open_file()


@functools.cache
def _quick_sound_file() -> Any:
    """Return a ``SoundFile`` that spares threads the waits that would keep most cores idle.

    soundfile opens one file at a time, to guard a global error code. It also seeks around each
    read and flushes on closing, and each such call waits for the GIL.
    """
    sound_file: Any = required("soundfile").SoundFile

    class QuickSoundFile(sound_file):  # type: ignore[misc]
        _sf_error_lock = contextlib.nullcontext()
        can_seek = sound_file.seekable

        def seekable(self) -> bool:
            return False

        def flush(self) -> None:
            pass

    return QuickSoundFile


@contextlib.contextmanager
def _naming_errors(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AudioFileError(path, f"{error.strerror}.") from None
    except ValueError as error:
        raise AudioFileError(path, str(error)) from None
    except RuntimeError as error:  # soundfile's
        raise AudioFileError(path, f"it is damaged, and cannot be decoded: {error}") from None


def _in_flac_header(head: bytes) -> tuple[int, int, int, int] | None:
    """Return the first fields of an ordinary FLAC file's `Header`, without a decoder."""
    if not head.startswith(b"fLaC") or len(head) < 26:
        return None
    fields = int.from_bytes(head[18:26])
    rate, channels, frames = fields >> 44, (fields >> 41) % 8 + 1, fields % 2**36
    bits = (fields >> 36) % 32 + 1
    return (rate, channels, frames, 0) if rate and frames and bits in (16, 24) else None


def _measure(file: Any, head: bytes, size: int) -> tuple[int, int, int, int]:
    """Return the first fields of the `Header` of any file that libsndfile opens."""
    soundfile, is_sphere = required("soundfile"), head.startswith(b"NIST_1A")
    if is_sphere and b"shorten" in head:
        raise ValueError("it is compressed with Shorten. Convert it with `sph2pipe -f wav`.")

    def open_file() -> Any:
        file.seek(0)
        # libsndfile closes a descriptor that it fails to open, so it gets one of its own.
        return soundfile.SoundFile(os.dup(file.fileno()))

    try:
        sound = _with_true_errors(open_file)
    except soundfile.LibsndfileError as error:
        advice = "If it is sound, convert it, as with `ffmpeg -i FILE new.flac`."
        raise ValueError(f"{error.error_string} {advice}" if head else "it is empty.") from None
    with sound:
        _require_clean_log(sound)
        if (frames := sound.frames) == _UNKNOWN_FRAMES:
            raise ValueError(
                "the header gives no length, as if the file came from a pipe. Write it again, as "
                "with `ffmpeg -i FILE new.flac`."
            )
        if is_sphere and (declared := _SPHERE_FRAMES.search(head)):
            _require_frames(frames, frames := int(declared[1]))
        if not frames and size > 8 * _HEAD_BYTES:
            raise ValueError("the header says that it has no samples, as if it was not finished.")
        if sound.format == "OGG" and _last_ogg_stream(file, size) not in (head[14:18], b""):
            raise ValueError(_JOINED)
        if sound.format == "MP3" and not _has_mp3_length(file, head):
            # Its length is only estimated, and libsndfile never reads past the estimate.
            frames = _count_frames(sound)
            if frames == sound.frames and file.tell() < size - _HEAD_BYTES:
                raise ValueError(
                    "it has a variable bit rate and no length. Add that with "
                    "`ffmpeg -i old.mp3 -c copy new.mp3`."
                )
        flac_at = _tag_bytes(head) if sound.format == "FLAC" else -1
        return sound.samplerate, sound.channels, frames, flac_at


def _last_ogg_stream(file: Any, size: int) -> bytes:
    """Return the serial number in the last page. libsndfile reads only the first stream."""
    tail = os.pread(file.fileno(), _MAX_OGG_PAGE_BYTES, max(size - _MAX_OGG_PAGE_BYTES, 0))
    return tail[start + 14 : start + 18] if (start := tail.rfind(b"OggS\0")) >= 0 else b""


def _tag_bytes(head: bytes) -> int:
    """Return the size of the ID3 tag with which a file begins, or 0. It may hold a picture."""
    if not head.startswith(b"ID3"):
        return 0
    return 10 + sum(byte << 7 * at for at, byte in enumerate(reversed(head[6:10])))


def _has_mp3_length(file: Any, head: bytes) -> bool:
    """Tell whether the first frame gives the length. Raise if another stream follows that."""
    start = _tag_bytes(head)
    if not (tag := _MP3_LENGTH_TAG.search(os.pread(file.fileno(), _HEAD_BYTES, start))):
        return False
    size = int.from_bytes(tag[1])
    following = os.pread(file.fileno(), 4 * _HEAD_BYTES, start + size)
    # Less than that may be a frame or two that the tag does not count.
    if size and len(following) == 4 * _HEAD_BYTES and _MP3_START.match(following):
        raise ValueError(_JOINED)
    return True


def _count_frames(sound: Any) -> int:
    block, count = np.empty((_BLOCK_FRAMES, sound.channels), np.float32), 0
    while count < sound.frames and (more := len(sound.read(out=block[: sound.frames - count]))):
        count += more
    return count


def _require_frames(found: int, expected: int) -> None:
    if found < expected:
        raise ValueError(f"it is cut short or damaged: its samples end at {found:,}. {_IF_CUT}")


def _require_clean_log(sound: Any) -> None:
    """Raise if libsndfile has logged that a part of the file is missing."""
    log = sound.extra_info
    declared, found = map(int, sizes.groups()) if (sizes := _SHORT_CHUNK.search(log)) else (0, 0)
    if found + _MISCOUNTED_BYTES < declared < _UNKNOWN_BYTES or _LOGGED_DAMAGE.search(log):
        raise ValueError("it is cut short or damaged: a part of its samples is missing.")
