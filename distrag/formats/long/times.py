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
    first, zones = layouts[0][1], dict[str, str]()
    require_one_kind(first["order"], [(where, own, own.get("type")) for where, own in layouts])
    for _, layout in layouts:
        for name, zone in layout["zones"].items():
            zones[name] = zone if zones.get(name, zone) == zone else "UTC"
    common = {**first, "zones": zones}
    if "type" in first:
        common["type"] = str(np.result_type(*{layout["type"] for _, layout in layouts}))
    return common


def require_one_kind(name: str, blocks: Sequence[tuple[str, Mapping[str, Any], Any]]) -> None:
    """Raise if a column has times in one block, and other values or other times in another.

    Each block is given as its file, its layout, and the type of that column.
    """
    files: dict[str, str] = {}
    for where, layout, dtype in blocks:
        kind = {"M": "dates", "m": "durations"}.get(np.dtype(dtype).kind, "no times")
        files.setdefault(f"{kind} with a zone" if name in layout["zones"] else kind, where)
    if len(files) > 1:
        found = " and ".join(f"{where} has {kind}" for kind, where in files.items())
        raise ValueError(
            f"Expected values of one kind in {name!r}, but {found}. Convert them, as with "
            "pandas.to_datetime and dt.tz_localize."
        )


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
