"""Find the frames in the bytes of a FLAC file. Audio is decoded on the CPU, so there is no twin."""

from __future__ import annotations

import os

import numpy as np
from numba import types
from numpy.typing import NDArray

from distrag.kernels import jit

_Bytes = NDArray[np.uint8]

MAX_HEADER_BYTES = 16
_BLOCK_SIZES = 0, 192, 576, 1152, 2304, 4608, 0, 0, *(256 << n for n in range(8))
_STYLES = 1 << 9
_FOR_READING = os.O_RDONLY | os.O_CLOEXEC
_open = types.ExternalFunction("open", types.intc(types.voidptr, types.intc))
_close = types.ExternalFunction("close", types.intc(types.intc))
_memchr = types.ExternalFunction("memchr", types.intp(types.intp, types.intc, types.size_t))
_pread = types.ExternalFunction(
    "pread", types.ssize_t(types.intc, types.voidptr, types.size_t, types.int64)
)


@jit.helper
def _checksum(data: _Bytes, start: int, stop: int, bits: int, polynomial: int) -> int:
    """Return the CRC of some bytes, which is 0 if they end with their own."""
    crc = 0
    for at in range(start, stop):
        crc ^= int(data[at]) << bits - 8
        for _ in range(8):
            crc = (crc << 1 ^ (crc >> bits - 1) * polynomial) & (1 << bits) - 1
    return crc


@jit.kernel()
def is_frame(data: _Bytes, start: int, stop: int) -> bool:
    """Tell whether some bytes end with their checksum, as a frame does."""
    return bool(_checksum(data, start, stop, 16, 0x8005) == 0)


@jit.helper
def _next_sync(data: _Bytes, start: int, stop: int) -> int:
    """Return the position of the next sync code, or -1."""
    address = np.intp(data.ctypes.data)
    while True:
        found = _memchr(address + start, 0xFF, stop - start)
        if found == 0:
            return -1
        start = found - address + 1
        if data[start] >> 1 == 0x7C:
            return start - 1


@jit.helper
def _read_header(data: _Bytes, at: int) -> tuple[int, int, int]:
    """Return a frame's number and samples, and where its header ends."""
    codes, lead, ones = int(data[at + 2]), int(data[at + 4]), 0
    while ones < 7 and lead << ones & 0x80:  # The number is coded as in UTF-8.
        ones += 1
    number, end = lead & 0x7F >> ones, at + 4 + max(ones, 1)
    for place in range(at + 5, end):
        number = number << 6 | int(data[place]) & 0x3F
    size_code, rate_code = codes >> 4, codes & 0x0F
    samples = _BLOCK_SIZES[size_code]
    if size_code == 6:
        samples, end = int(data[end]) + 1, end + 1
    elif size_code == 7:
        samples, end = 256 * int(data[end]) + int(data[end + 1]) + 1, end + 2
    rate_bytes = 1 if rate_code == 12 else 2 if rate_code in (13, 14) else 0
    return number, samples, end + rate_bytes + 1


@jit.kernel()
def read_jumps(
    path: _Bytes, first: int, data: _Bytes, style: int
) -> tuple[list[tuple[int, int]], int]:
    """Fill `data` from byte `first` of a file, and find headers whose numbers do not follow.

    A header starts with the sync code and has the right checksum. Its *style* is made of the fields
    that are the same throughout a stream. Unless `style` is -1, only headers of that style count.
    Return the positions of each two such neighbours, and the most common style.

    The read is done here since each wait for the GIL idles a decoding thread. `path` ends in a
    zero, and `data` has room for `MAX_HEADER_BYTES` of padding.
    """
    descriptor = _open(path.ctypes, _FOR_READING)
    size = _pread(descriptor, data.ctypes, len(data) - MAX_HEADER_BYTES, first)
    _close(descriptor)
    if size < 0:
        raise ValueError("it cannot be read a second time.")
    for at in range(size, len(data)):
        data[at] = 0
    jumps, styles, usual = [], np.zeros(_STYLES, np.int64), 0
    before, number_before, samples_before = -1, 0, 0
    following = _next_sync(data, 0, size)
    while following >= 0:
        at, following = following, _next_sync(data, following + 1, size)
        number, samples, end = _read_header(data, at)
        own = int(data[at + 1] & 1) << 8 | int(data[at + 2] & 0x0F) << 4 | int(data[at + 3] & 0x0F)
        if _checksum(data, at, end, 8, 0x07) or style not in (-1, own):
            continue
        styles[own] += 1
        usual = own if styles[own] > styles[usual] else usual
        # A number is that of the frame or, if sizes vary, of its first sample.
        if before >= 0 and number - number_before not in (1, samples_before):
            jumps.append((before, at))
        before, number_before, samples_before = at, number, samples
    return jumps, usual
