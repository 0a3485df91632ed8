"""What the profile kernels share: their units of work, and two constants."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

PIECE: Any = np.dtype([(name, np.int64) for name in ("query", "first", "cut", "stop", "offset")])
"""One query against the corpus's frames from `first` to `stop`. pieces.cuh has the same struct.

The frames before `cut` are a *run-up*, in which matches may start. The results for the frames from
`cut` on are written from the position `offset` on.
"""

BEFORE_THE_PIECE = -1
"""The start of a match that enters a piece from the frames before it."""

LEAST_PEAK = 1e-300
"""A span of float64 is divided by its peak, or else by this, so that its squares stay in range."""


def pieces_of(**fields: Any) -> NDArray[Any]:
    """Return a flat array of pieces, from an array for each field. The arrays are broadcast."""
    pieces = np.empty(np.broadcast(*fields.values()).shape, PIECE)
    for name, values in fields.items():
        pieces[name] = values
    return pieces.ravel()
