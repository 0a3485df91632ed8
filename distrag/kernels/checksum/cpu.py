"""CRC32C on the CPU, which has an instruction for it."""

from __future__ import annotations

import google_crc32c
import numpy as np
from numpy.typing import NDArray


def crc32c(rows: NDArray[np.uint8]) -> list[int]:
    """Return the checksum of each row."""
    return [google_crc32c.value(row) for row in rows]
