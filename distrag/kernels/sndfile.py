"""Decode a whole sound file in one call to libsndfile's C interface, without the GIL."""

from __future__ import annotations

from collections.abc import Callable

import llvmlite.binding
import numpy as np
from numba import types
from numpy.typing import NDArray

from distrag.kernels import jit

_FOR_READING = 0x10
_INFO_BYTES = 32
_open = types.ExternalFunction("sf_open", types.intp(types.voidptr, types.intc, types.voidptr))
_read = types.ExternalFunction("sf_read_float", types.int64(types.intp, types.voidptr, types.int64))
_error = types.ExternalFunction("sf_error", types.intc(types.intp))
_close = types.ExternalFunction("sf_close", types.intc(types.intp))


def link(address_of: Callable[[str], int]) -> None:
    """Tell where the library's functions are. This must come before any call of `decode`."""
    for function in _open, _read, _error, _close:
        llvmlite.binding.add_symbol(function.symbol, address_of(function.symbol))


@jit.kernel()
def decode(path: NDArray[np.uint8], frames: NDArray[np.float32]) -> bool:
    """Fill `frames` from the file at `path`, which ends in a zero. Tell whether that went well."""
    info = np.zeros(_INFO_BYTES, np.uint8)
    sound = _open(path.ctypes, _FOR_READING, info.ctypes)
    if sound == 0:
        return False
    is_read = _read(sound, frames.ctypes, frames.size) == frames.size and _error(sound) == 0
    _close(sound)
    return bool(is_read)
