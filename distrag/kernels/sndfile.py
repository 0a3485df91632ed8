"""Decode many FLAC files through libsndfile's C interface, in one call without the GIL."""

from __future__ import annotations

from collections.abc import Callable

import llvmlite.binding
import numpy as np
from numba import types
from numpy.typing import NDArray

from distrag.kernels import jit
from distrag.kernels.flac import MAX_HEADER_BYTES, read_jumps

_FOR_READING = 0x10
_INFO_BYTES = 32
_open = types.ExternalFunction("sf_open", types.intp(types.voidptr, types.intc, types.voidptr))
_read = types.ExternalFunction("sf_read_float", types.int64(types.intp, types.voidptr, types.int64))
_error = types.ExternalFunction("sf_error", types.intc(types.intp))
_close = types.ExternalFunction("sf_close", types.intc(types.intp))


def link(address_of: Callable[[str], int]) -> None:
    """Tell where the library's functions are. This must come before any call of `decode_each`."""
    for function in _open, _read, _error, _close:
        llvmlite.binding.add_symbol(function.symbol, address_of(function.symbol))


@jit.kernel()
def decode_each(
    paths: NDArray[np.uint8], spans: NDArray[np.int64], values: NDArray[np.float32]
) -> NDArray[np.bool_]:
    """Decode whole files into `values`, and tell of each whether it is beyond doubt.

    A row of `paths` ends in a zero. One of `spans` has a file's bytes, its place and its samples.
    """
    is_sound, info = np.zeros(len(paths), np.bool_), np.zeros(_INFO_BYTES, np.uint8)
    for at in range(len(paths)):
        size, place, samples = spans[at, 0], spans[at, 1], spans[at, 2]
        info.fill(0)
        sound = _open(paths[at].ctypes, _FOR_READING, info.ctypes)
        if sound == 0:
            continue
        is_read = _read(sound, values[place:].ctypes, samples) == samples and _error(sound) == 0
        _close(sound)
        if is_read:
            jumps, _ = read_jumps(paths[at], 0, np.empty(size + MAX_HEADER_BYTES, np.uint8), -1)
            is_sound[at] = len(jumps) == 0
    return is_sound
