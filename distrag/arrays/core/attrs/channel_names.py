"""The entry of metadata that names the channels. They are matched by position all the same."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

CHANNEL_NAMES = "channel_names"
NO_CHANNEL_NAMES = {CHANNEL_NAMES: None}
"""The change to metadata that drops the names."""


def channel_names_in(metadata: Mapping[str, Any]) -> list[Any]:
    """Return the names, or an empty list if the channels have none."""
    return names if isinstance(names := metadata.get(CHANNEL_NAMES), list) else []


def require_same_channel_order(*sides: Mapping[str, Any]) -> None:
    """Raise if the metadata of any two batches give one name to different channels."""
    first_with: dict[str, list[Any]] = {}
    for names in map(channel_names_in, sides):
        for at, name in enumerate(names):
            if (earlier := first_with.setdefault(str(name), names))[at : at + 1] != [name]:
                raise ValueError(
                    f"Expected channels in the same order on both sides, got {earlier!r:.200} and "
                    f"{names!r:.200}. Give from_long the same list of values for both."
                )
