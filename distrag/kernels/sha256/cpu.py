"""SHA-256 on the CPU, where hashlib uses the processor's own instructions."""

from __future__ import annotations

import hashlib
import itertools

import numpy as np
from numpy.typing import NDArray


def sha256(content: NDArray[np.uint8], splits: NDArray[np.int64], out: NDArray[np.uint8]) -> None:
    """Write the digest of each list of bytes to a row of `out`."""
    data, bounds = content.data, itertools.pairwise(splits.tolist())
    digests = [hashlib.sha256(data[start:stop]).digest() for start, stop in bounds]
    out[:] = np.frombuffer(b"".join(digests), np.uint8).reshape(out.shape)
