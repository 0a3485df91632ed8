"""Convert between float32 matrices and Kaldi's ``CompressedMatrix``, many at a time.

The matrices are stacked in one (frames, columns) array. layout.py describes their bytes.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from distrag.device import Array, namespace, to_host
from distrag.kernels import segments, twin_for
from distrag.kernels.gather import lengths_to_splits
from distrag.kernels.kaldi.layout import Form, Layout

__all__ = ["Form", "Layout", "bounds", "decode", "encode", "read_layout"]

_SIGN = np.uint32(1 << 31)


def bounds(frames: Array, splits: Array) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return each matrix's minimum and maximum, on the host.

    If the minimum is zero, it has the sign of the matrix's first zero, as in Kaldi. Values are
    compared by their bits, since a GPU's comparisons take a subnormal for zero.
    """
    xp, bits = namespace(frames), frames.reshape(frames.size, 1).view(np.uint32)
    splits = splits * frames.shape[1]
    found = (
        segments.extreme(bits.view(np.int32), splits, largest=False),
        segments.extreme(bits.view(np.int32), splits, largest=True),
        segments.extreme(bits, splits, largest=True),
    )
    least, most, most_negative = (to_host(column).view(np.uint32)[:, 0] for column in found)
    lows = np.where(most_negative >= _SIGN, most_negative, least)
    if (is_zero := lows == _SIGN).any():
        _, first_zeros = segments.extreme_at(bits << 1, splits, largest=False)
        lows[is_zero] = to_host(bits[(splits[:-1] + first_zeros[:, 0])[xp.asarray(is_zero)], 0])
    return lows.view(np.float32), np.where(most < _SIGN, most, least).view(np.float32)


def encode(frames: Array, layout: Layout) -> Array:
    """Return the compressed bytes of `frames`, which must be contiguous and finite."""
    with twin_for(frames, __name__) as twin:
        codes = namespace(frames).empty(layout.size, np.uint8)
        if codes.size:
            twin.encode(frames, layout, codes)
        return codes


def read_layout(codes: Array, code_splits: Array) -> tuple[Layout, NDArray[np.int32]]:
    """Parse the headers. Return the layout, and the number of columns of each non-empty matrix.

    Raise `ValueError` if a matrix has an unknown token, or another size than its header implies.
    """
    xp, count = namespace(codes), len(code_splits) - 1
    with twin_for(codes, __name__) as twin:
        codes, code_splits = xp.ascontiguousarray(codes), xp.ascontiguousarray(code_splits)
        forms, headers = xp.empty(count, np.uint8), xp.empty((count, 4), np.int32)
        twin.read_headers(codes, code_splits, forms, headers)
        splits = lengths_to_splits(headers[:, 2])
        is_invalid, (*_, rows, columns) = to_host(forms) == Form.INVALID, to_host(headers).T
        if is_invalid.any():
            at = int(is_invalid.argmax())
            matrix = codes[int(code_splits[at]) : int(code_splits[at + 1])]
            raise ValueError(
                "Expected the bytes of a compressed matrix, from CM, CM2 or CM3 to the size in its "
                f"header, but matrix {at} has {len(matrix)} bytes and begins with "
                f"{to_host(matrix[:20]).tobytes()!r}."
            )
    layout = Layout(forms, headers, splits, code_splits, int(rows.sum()), len(codes))
    return layout, columns[rows > 0]


def decode(codes: Array, layout: Layout, columns: int) -> Array:
    """Return the decompressed matrices, stacked in one (frames, columns) array."""
    xp = namespace(codes)
    with twin_for(codes, __name__) as twin:
        frames = xp.empty((layout.frames, columns), np.float32)
        if frames.size:
            twin.decode(xp.ascontiguousarray(codes), layout, frames)
        return frames
