"""SHA-256 of many lists at once, computed on the device that holds them."""

from __future__ import annotations

import numpy as np

from distrag.device import Array, namespace
from distrag.kernels import twin_for


def sha256(items: Array, splits: Array) -> Array:
    """Return the digest of the bytes of each list of a matrix's rows, as (lists, 32) bytes."""
    xp, item_bytes = namespace(items), items.shape[1] * items.itemsize
    with twin_for(items, __name__) as twin:
        out = xp.empty((len(splits) - 1, 32), np.uint8)
        content = xp.ascontiguousarray(items).reshape(-1) if items.size else xp.empty(0, np.uint8)
        if len(out):
            twin.sha256(content.view(np.uint8), splits * item_bytes, out)
        return out
