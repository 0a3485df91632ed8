"""Choose the best spans that share no frame. It is sequential, so it runs on the host."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def disjoint(values: NDArray[Any], starts: NDArray[np.int64], stops: NDArray[np.int64]) -> Any:
    """Return a mask of the spans that are kept. `stops` must be strictly ascending.

    Spans are taken by rising value, then stop. One is kept if it shares no frame with a kept one.
    """
    # Two spans overlap if both hold the last frame of some span. Span i holds those of the spans
    # from `firsts[i]` to i.
    order = np.argsort(values, kind="stable")
    firsts = np.searchsorted(stops, starts, side="right")[order]
    is_kept, is_covered = np.zeros(len(order), bool), bytearray(len(order))
    # This loop takes about as long as the sort. Compiling it would delay a first call by a second.
    for span, first in zip(order.data, firsts.data, strict=True):
        if not is_covered[span] and is_covered.find(1, first, span) < 0:
            is_kept[span] = True
            is_covered[first : span + 1] = b"\1" * (span + 1 - first)
    return is_kept
