"""CRC32C checksums, computed on the device that holds the bytes."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from distrag.device import Array
from distrag.kernels import twin_for


def crc32c(rows: Array) -> NDArray[np.uint32]:
    """Return the checksum of each row of a contiguous matrix of bytes, on the host."""
    with twin_for(rows, __name__) as twin:
        return np.asarray(twin.crc32c(rows), "<u4")
