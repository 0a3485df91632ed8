"""Decode short FLAC files quickly, and check that their frames follow each other by number.

libFLAC verifies each frame alone. It fills a gap with silence, and decodes a repeated frame twice.
The file's MD5 would show that too, but it is optional, and needs all of the file to be decoded.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from distrag.formats.extras import required
from distrag.kernels import sndfile
from distrag.kernels.flac import MAX_HEADER_BYTES, is_frame, read_jumps

_WINDOW_BYTES = 1 << 23
_MAX_FRAME_BYTES = (1 << 18) + (1 << 14)  # for each channel
_STREAM_START = re.compile(rb"fLaC[\0\x80]\0\0\x22")

_soundfile = required("soundfile")
sndfile.link(lambda name: int(_soundfile._ffi.cast("intptr_t", getattr(_soundfile._snd, name))))


def decode_each(
    paths: Sequence[str], spans: NDArray[np.int64], values: NDArray[np.float32]
) -> NDArray[np.bool_]:
    """Try `sndfile.decode_each`. A file that is in any doubt must be read again, with more care."""
    try:
        return np.asarray(sndfile.decode_each(_for_c(*paths), spans, values))
    except ValueError:  # A file went missing meanwhile.
        return np.zeros(len(paths), bool)


def require_order(path: str, origin: int, size: int, channels: int) -> None:
    """Check the frames of a file of `size` bytes, whose stream begins at byte `origin`."""
    for at in range(origin, size, _WINDOW_BYTES):
        first = max(at - channels * _MAX_FRAME_BYTES, origin)
        codes = np.empty(min(at + _WINDOW_BYTES, size) - first + MAX_HEADER_BYTES, np.uint8)
        jumps, style = read_jumps(_for_c(path)[0], first, codes, -1)
        if not jumps:
            continue
        if any(_STREAM_START.search(codes.data, *jump) for jump in jumps):
            raise ValueError("it holds several streams. Cut it where each 'fLaC' begins.")
        # Sound may look like a header by chance, but hardly in the stream's style and after a CRC.
        jumps, _ = read_jumps(_for_c(path)[0], first, codes, style)
        if any(is_frame(codes, *jump) for jump in jumps):
            raise ValueError("it is damaged: some samples are missing, repeated or misplaced.")


def _for_c(*paths: str) -> NDArray[np.uint8]:
    """Return a row of bytes for each path, which ends in a zero."""
    return np.array([os.fsencode(path) + b"\0" for path in paths])[:, None].view(np.uint8)
