"""Broadcasting on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.device import on_all_cores
from distrag.kernels import jit
from distrag.kernels.broadcast.slabs import slabs
from distrag.kernels.host import read_only, share_rows

_SLAB_BYTES = 1 << 22  # a slab of float32 then stays in the L2 cache


def apply(ufunc: np.ufunc, operands: Sequence[Any], outs: tuple[NDArray[Any], ...]) -> None:
    """Call a ufunc, a slab at a time on each core."""
    errors = np.geterr()  # each thread has its own

    def run(slab: Callable[[np.ufunc], None]) -> None:
        with np.errstate(**errors):
            slab(ufunc)

    on_all_cores(run, slabs(operands, outs, _SLAB_BYTES))


def rescale(
    frames: NDArray[Any],
    splits: NDArray[np.int64],
    centres: NDArray[np.float64],
    factors: NDArray[np.float64],
    out: NDArray[Any],
) -> None:
    """Write ``(frames - centres) * factors``, in float64, for a centre and a factor per row."""
    arrays = [read_only(array) for array in (frames, splits, centres, factors)]
    share_rows(lambda first, end: _rescale(*arrays, out, first, end), splits, frames.shape[1])


@jit.kernel()
def _rescale(
    frames: NDArray[Any],
    splits: NDArray[np.int64],
    centres: NDArray[np.float64],
    factors: NDArray[np.float64],
    out: NDArray[Any],
    first: int,
    end: int,
) -> None:
    for row in range(first, end):
        if frames.shape[1] == 1:
            centre, factor = centres[row, 0], factors[row, 0]
            for i in range(np.uintp(splits[row]), np.uintp(splits[row + 1])):
                out[i, 0] = (frames[i, 0] - centre) * factor
            continue
        for i in range(splits[row], splits[row + 1]):
            for c in range(frames.shape[1]):
                out[i, c] = (frames[i, c] - centres[row, c]) * factors[row, c]
