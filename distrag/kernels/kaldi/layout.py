"""The byte layout of Kaldi's compressed matrices.

A matrix is a token (CM, CM2 or CM3), a header and its codes. CM2 has two bytes for each value and
CM3 has one, row by row. CM starts with four 16-bit *anchors* for each column: its minimum,
quartiles and maximum. Then comes a byte for each value, column by column, which interpolates
linearly between two of the column's anchors.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.device import Array, Device, to_device
from distrag.kernels.gather import lengths_to_splits

HEADER = np.dtype([("min", "<f4"), ("range", "<f4"), ("rows", "<i4"), ("columns", "<i4")])


class Form(enum.IntEnum):
    """How a matrix is coded. An empty one is written as ``CM`` and 20 zeros."""

    EMPTY = 0
    CM = 1
    CM2 = 2
    CM3 = 3
    INVALID = 4


# By form: the bytes before the codes, for each value, and for each column.
_FIXED_BYTES, _VALUE_BYTES, _COLUMN_BYTES = np.array([[23, 19, 20, 20], [0, 1, 2, 1], [0, 8, 0, 0]])


@dataclass(frozen=True)
class Layout:
    """The form, header and position of each of several matrices, on the kernels' device.

    `splits` delimits the matrices in the `frames` rows, and `code_splits` in the `size` bytes.
    """

    forms: Array
    headers: Array
    """A `HEADER` as four int32."""
    splits: Array
    code_splits: Array
    frames: int
    size: int

    @classmethod
    def of(cls, forms: NDArray[Any], headers: NDArray[Any], device: Device) -> Layout:
        """Return the layout of matrices with these forms and headers, placed end to end."""
        column_bytes = headers["rows"] * _VALUE_BYTES[forms] + _COLUMN_BYTES[forms]
        code_splits = lengths_to_splits(_FIXED_BYTES[forms] + column_bytes * headers["columns"])
        splits = lengths_to_splits(headers["rows"])
        return cls(
            to_device(forms.astype(np.uint8), device),
            to_device(headers.view("<i4").reshape(-1, 4), device),
            to_device(splits, device),
            to_device(code_splits, device),
            int(splits[-1]),
            int(code_splits[-1]),
        )
