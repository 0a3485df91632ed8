"""The range of magnitudes on the GPU."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from distrag.device import Array, Kernel, KernelTemplate, multiprocessors

_MAXIMA = KernelTemplate(Path(__file__).with_name("maxima.cu"), "maxima")
_THREADS = 256
_BLOCKS_PER_MULTIPROCESSOR = 8  # enough to fill the GPU; more would only add atomic operations


def maxima(bits: Array, infinity: Any, out: Array) -> None:
    """Raise `out`, which holds zeros, to the three maxima that maxima.cu describes."""
    blocks = min(-(-bits.size // _THREADS), _BLOCKS_PER_MULTIPROCESSOR * multiprocessors())
    _MAXIMA(Bits=bits.dtype).launch(
        blocks, _THREADS, bits=bits, size=bits.size, infinity=infinity, out=out
    )


def instances() -> Iterator[Kernel]:
    """Yield kernels that between them take every branch of the source."""
    return (_MAXIMA(Bits=np.dtype(name)) for name in ("uint32", "uint64"))
