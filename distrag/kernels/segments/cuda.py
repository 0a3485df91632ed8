"""Row operations on the GPU."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from distrag.device import Array, Kernel, KernelTemplate

_STANDARDIZE = KernelTemplate(Path(__file__).with_name("standardize.cu"), "standardize")
_THREADS = 256


def standardize(frames: Array, row_splits: Array, out: Array) -> None:
    """Standardise each row and channel of (frames, channels) into `out`."""
    rows = len(row_splits) - 1
    _STANDARDIZE(T=frames.dtype, THREADS=_THREADS).launch(
        rows,
        _THREADS,
        frames=frames,
        row_splits=row_splits,
        rows=rows,
        channels=frames.shape[1],
        out=out,
    )


def instances() -> Iterator[Kernel]:
    """Yield kernels that between them take every branch of the source."""
    for dtype in ("float32", "float64"):
        yield _STANDARDIZE(T=np.dtype(dtype), THREADS=_THREADS)
