"""Where everything is in the bytes of some compressed matrices.

A matrix is a token, a header and its codes. Those of CM2 and CM3 are two bytes or one for each
value, row by row. CM has four 16-bit *anchors* for each column, and then a byte for each value,
column by column, on the three straight lines between its column's anchors.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.device import Array, Device, device_of, namespace, to_device, to_host
from distrag.kernels.gather import lengths_to_splits

HEADER = np.dtype([("min", "<f4"), ("range", "<f4"), ("rows", "<i4"), ("columns", "<i4")])


class Form(enum.IntEnum):
    """How a matrix is coded. An empty one is written as ``CM`` and 20 zeros."""

    EMPTY = 0
    CM = 1
    CM2 = 2
    CM3 = 3


_TOKENS = {Form.CM: b"CM ", Form.CM2: b"CM2 ", Form.CM3: b"CM3 "}
# By form: the bytes before the codes, for each value, and for each column.
_FIXED_BYTES, _VALUE_BYTES, _COLUMN_BYTES = np.array([[23, 19, 20, 20], [0, 1, 2, 1], [0, 8, 0, 0]])


@dataclass(frozen=True)
class Layout:
    """The arrays that kernels take, on their device. Each has an entry for each matrix."""

    forms: Array
    headers: Array
    """A `HEADER` as four int32."""
    splits: Array
    code_splits: Array
    frames: int
    size: int

    @classmethod
    def of(cls, forms: NDArray[Any], headers: NDArray[Any], device: Device) -> Layout:
        """Lay matrices end to end."""
        return cls._of(forms, headers, lengths_to_splits(_sizes(forms, headers)), device)

    @classmethod
    def read(cls, codes: Array, code_splits: Array) -> tuple[Layout, NDArray[np.int32]]:
        """Parse and check the headers. Return also the columns of each matrix that has any."""
        xp, splits = namespace(codes), to_host(code_splits)
        sizes, starts = np.diff(splits), np.zeros((len(splits) - 1, 20), np.uint8)
        if len(codes):
            starts = to_host(
                codes.take(xp.minimum(code_splits[:-1, None] + xp.arange(20), len(codes) - 1))
            )
        forms = np.zeros(len(sizes), np.uint8)
        for form, token in _TOKENS.items():
            forms[(starts[:, : len(token)] == list(token)).all(axis=1)] = form
        is_known = forms > 0
        fields = np.where(forms[:, None] == Form.CM, starts[:, 3:19], starts[:, 4:])
        headers = fields.view(HEADER)[:, 0]
        rows, columns = headers["rows"], headers["columns"]
        # Kaldi writes four bytes more for an empty matrix than it reads.
        is_empty = (rows == 0) & (columns == 0) & (forms == Form.CM) & np.isin(sizes, (19, 23))
        is_whole = (rows > 0) & (columns > 0) & (sizes == _sizes(forms, headers))
        if not (is_valid := is_known & (is_empty | is_whole)).all():
            at = int(is_valid.argmin())
            raise ValueError(
                "Expected the bytes of a compressed matrix, from CM, CM2 or CM3 to the size in its "
                f"header, but matrix {at} has {sizes[at]} bytes and begins with "
                f"{starts[at, : sizes[at]].tobytes()!r}."
            )
        forms[is_empty] = Form.EMPTY
        return cls._of(forms, headers, splits, device_of(codes)), columns[~is_empty]

    @classmethod
    def _of(
        cls, forms: NDArray[Any], headers: NDArray[Any], code_splits: NDArray[Any], device: Device
    ) -> Layout:
        splits, words = (
            lengths_to_splits(headers["rows"]),
            np.ascontiguousarray(headers).view("<i4"),
        )
        arrays = forms.astype(np.uint8), words.reshape(-1, 4), splits, code_splits
        forms, words, *both_splits = (to_device(array, device) for array in arrays)
        return cls(
            forms, words, both_splits[0], both_splits[1], int(splits[-1]), int(code_splits[-1])
        )


def _sizes(forms: NDArray[Any], headers: NDArray[Any]) -> NDArray[np.int64]:
    column = headers["rows"] * _VALUE_BYTES[forms] + _COLUMN_BYTES[forms]
    return np.asarray(_FIXED_BYTES[forms] + column * headers["columns"])
