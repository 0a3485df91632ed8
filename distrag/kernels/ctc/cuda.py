"""CTC forced alignment on the GPU."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.device import Array, Kernel, KernelTemplate, namespace
from distrag.kernels.ctc import Lattice
from distrag.kernels.spans import WARP

_ADVANCE, _TRACE_BACK = (
    KernelTemplate(Path(__file__).with_name("viterbi.cu"), name)
    for name in ("advance", "trace_back")
)

_PAIRS_PER_LANE = 8  # as in viterbi.cu
_BLOCK_SIZES = np.array([32, 64, 128, 256])
MAX_PAIRS = _PAIRS_PER_LANE * int(_BLOCK_SIZES[-1])


def move_bytes(pairs: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the size of one frame's moves, in windows of so many pairs."""
    return -(-pairs // _PAIRS_PER_LANE) * 4


def advance(lattice: Lattice, windows: NDArray[Any], cells: Array, moves: Array | None) -> None:
    """Take each window through its frames, and write its `moves` unless that is None."""
    values = lattice.log_probs
    values = values.view(np.uint16) if values.itemsize == 2 else values
    classes = np.searchsorted(_PAIRS_PER_LANE * _BLOCK_SIZES, windows["pairs"])
    for size in np.flatnonzero(np.bincount(classes)):
        own = windows[classes == size]
        _ADVANCE(T=values.dtype).launch(
            len(own),
            _BLOCK_SIZES[size],
            log_probs=values,
            classes=values.shape[1],
            tokens=lattice.tokens,
            blank=lattice.blank,
            windows=namespace(cells).asarray(own.view(np.int64)),
            count=len(own),
            cells=cells,
            moves=moves,
        )


def trace_back(windows: NDArray[Any], moves: Array, ends: Array, states: Array) -> None:
    """Write each window's `states`, back from its entry in `ends`, and leave the state before."""
    _TRACE_BACK(State=states.dtype).launch(
        -(-len(windows) // WARP),
        WARP,
        windows=namespace(states).asarray(windows.view(np.int64)),
        count=len(windows),
        moves=moves,
        ends=ends,
        states=states,
    )


def instances() -> Iterator[Kernel]:
    """Yield kernels that together cover every branch of the CUDA source, for compile checks."""
    yield from (_ADVANCE(T=np.dtype(code)) for code in ("u2", "f4"))
    yield _TRACE_BACK(State=np.dtype(np.int32))
