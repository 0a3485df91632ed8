"""Choose the best spans that share no frame. It is sequential, so it runs on the host."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray


def disjoint(values: NDArray[Any], starts: NDArray[np.int64], stops: NDArray[np.int64]) -> Any:
    """Return a mask of the spans that are kept. `stops` must be strictly ascending.

    Spans are taken by rising value, then stop. One is kept if it shares no frame with a kept one.
    """
    # Two spans overlap if both hold the last frame of some span. Span i holds those of the spans
    # from `firsts[i]` to i.
    firsts = np.searchsorted(stops, starts, side="right")
    return _kept(np.argsort(values, kind="stable"), firsts)


@numba.njit(nogil=True, cache=True)
def _kept(order: NDArray[np.int64], firsts: NDArray[np.int64]) -> NDArray[np.bool_]:
    is_kept, is_covered = np.zeros(len(order), np.bool_), np.zeros(len(order), np.bool_)
    for span in order:
        at = span if is_covered[span] else firsts[span]
        while at <= span and not is_covered[at]:
            at += 1
        if at > span:
            is_kept[span] = True
            is_covered[firsts[span] : span + 1] = True
    return is_kept
