"""Bring the times of several files to one unit and zone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.core.validation import first_true


def common_layout(layouts: Sequence[tuple[str, Mapping[str, Any]]]) -> dict[str, Any]:
    """Return the layout that holds the times of all blocks, each of which comes with its file.

    It has the finest of their units. A column that has several zones gets UTC.
    """
    (here, first), *others = layouts
    for there, other in others:
        if (expected := _kind_of_times(first)) != (found := _kind_of_times(other)):
            raise ValueError(
                f"Expected times of one kind, but {here} has {expected} and {there} has {found}. "
                "Convert them, as with pandas.to_datetime and dt.tz_localize."
            )
    common = {**first, "zones": dict(first["zones"])}
    for name, zone in first["zones"].items():
        if any(other["zones"][name] != zone for _, other in others):
            common["zones"][name] = "UTC"
    if "type" in first:
        common["type"] = str(np.result_type(*{layout["type"] for _, layout in layouts}))
    return common


def in_unit(times: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Convert dates or durations to a finer unit. NumPy would let one overflow unnoticed."""
    if times.dtype == dtype:
        return times
    limit = np.array(np.iinfo(np.int64).max).view(dtype).astype(times.dtype).view(np.int64)
    if (at := first_true(~np.isnat(times) & (abs(times.view(np.int64)) > limit))) is not None:
        raise ValueError(
            f"Expected times that fit in {dtype}, which other lines need, got {times[at]}. Give "
            "all files a coarser unit, as with dt.as_unit."
        )
    return times.astype(dtype)


def _kind_of_times(layout: Mapping[str, Any]) -> str:
    kind = {"M": "dates", "m": "durations"}.get(np.dtype(layout.get("type")).kind, "numbers")
    return f"{kind} with zones in {sorted(layout['zones'])}" if layout["zones"] else kind
