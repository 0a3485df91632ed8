"""Select the k smallest distances in each row of a matrix."""

from __future__ import annotations

import numpy as np

from distrag.device import Array, namespace, using_device_of

# Up to this k, one argmin for each neighbour is faster than sorting the row.
_MAX_ARGMIN_PASSES = 16


def leave_out(distances: Array, mask: Array) -> None:
    """Mark the entries under `mask` as excluded, in place.

    The mark is the NaN with all bits set, which no arithmetic produces.
    """
    distances.view(f"int{8 * distances.itemsize}")[mask] = -1


def left_out(distances: Array) -> Array:
    """Tell which entries `leave_out` has marked."""
    return distances.view(f"int{8 * distances.itemsize}") == -1


def smallest(distances: Array, k: int) -> tuple[Array, Array]:
    """Return the values and columns of each row's k smallest entries, or all if there are fewer.

    They are in ascending order, with ties going to the lower column. NaN comes after infinity, and
    entries marked by `leave_out` come last.
    """
    xp = namespace(distances)
    k = min(k, distances.shape[1])
    with using_device_of(distances):
        # Distances are never negative, so their bits order as they do, with NaN above infinity.
        bits = distances.view(f"uint{8 * distances.itemsize}")
        last = bits.dtype.type(np.iinfo(bits.dtype).max)
        keys = xp.minimum(bits, np.array(np.inf, distances.dtype).view(bits.dtype)[()] + 1)
        keys += bits == last  # all NaNs now share one key, and excluded entries have the next
        if k > _MAX_ARGMIN_PASSES:
            columns = xp.ascontiguousarray(xp.argsort(keys, axis=1, kind="stable")[:, :k])
        else:
            rows = xp.arange(len(keys))
            columns = xp.empty((len(keys), k), np.int64)
            for place in range(k):
                columns[:, place] = keys.argmin(axis=1)
                keys[rows, columns[:, place]] = last
        return xp.take_along_axis(distances, columns, axis=1), columns
