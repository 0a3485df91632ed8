"""From the fields on a line of a time series file to numbers."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from distrag.formats import whole_numbers

Labels: TypeAlias = bool | Literal["targets"]
"""Whether series have labels, which are text; or ``"targets"`` for labels that are numbers."""

_MISSING = ("", "?", "NA", "N/A", "n/a", "#N/A")


class Fields(NamedTuple):
    """A series as text."""

    label: str
    channels: list[list[str]]
    """Each channel's values. All are equally long."""
    key: str = ""

    @property
    def words(self) -> list[str]:
        """All values, one channel after the other."""
        channels = self.channels
        return channels[0] if len(channels) == 1 else [word for own in channels for word in own]

    def frames(self, dtype: np.dtype[Any]) -> NDArray[Any]:
        """Return (frames, channels), without the missing values at the end, which are padding."""
        words = self.words
        values = numbers(words).reshape(len(self.channels), -1)
        length = values.shape[1]
        if length and math.isnan(values[0, -1]):
            length = int(np.flatnonzero(~np.isnan(values).all(axis=0)).max(initial=-1)) + 1
        if dtype.kind == "f":
            return whole_numbers.converted(values, dtype, words)[:, :length].T  # type: ignore[no-any-return]
        return np.stack([whole_numbers.integers(own[:length], dtype) for own in self.channels], 1)

    def target(self) -> float:
        """Return the label as a number."""
        if not is_number(self.label):
            raise ValueError(f"expected a number as the target, got {self.label[:40]!r}.")
        words = [self.label]
        return float(whole_numbers.converted(numbers(words), whole_numbers.FLOAT64, words)[0])


def numbers(fields: Sequence[str]) -> NDArray[np.float64]:
    """Parse values. A missing one gives NaN."""
    if "_" not in "".join(fields):  # Python reads 1_0 as 10
        with contextlib.suppress(ValueError):
            values = np.array(fields, np.float64)
            if not np.isinf(values).any():
                return values
    return np.array([_number(field, place) for place, field in enumerate(fields, 1)], np.float64)


def are_numbers(fields: Sequence[str]) -> bool:
    """Tell whether each field is a number or a missing value."""
    try:
        numbers(fields)
    except ValueError:
        return False
    return True


def is_number(field: str) -> bool:
    """Tell the same of one field."""
    return are_numbers([field])


def _number(field: str, place: int) -> float:
    if field.strip() in _MISSING:
        return np.nan
    try:
        number = float(field.replace("_", "?"))
    except ValueError:
        remedy = (
            "Write numbers with a decimal point and no thousands separator."
            if "," in field
            else "Write numbers as -1.5 or 2e-3, and a missing value as NaN."
        )
        raise ValueError(
            f"expected a number as value {place}, got {field[:40]!r}. {remedy}"
        ) from None
    if np.isinf(number) and "inf" not in field.lower():
        raise ValueError(f"value {place}, {field[:40]}, is too large for float64.")
    return number
