"""The entry of metadata that names the channels. They are matched by position all the same."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

CHANNEL_NAMES = "channel_names"
NO_CHANNEL_NAMES = {CHANNEL_NAMES: None}
"""The change to metadata that drops the names."""


def require_same_channel_order(first: Mapping[str, Any], second: Mapping[str, Any]) -> None:
    """Raise if the metadata of two batches give one name to different channels."""
    ours, theirs = (side.get(CHANNEL_NAMES) for side in (first, second))
    if not (isinstance(ours, list) and isinstance(theirs, list)):
        return
    if any(own != other and own in theirs for own, other in zip(ours, theirs, strict=False)):
        raise ValueError(
            f"Expected channels in the same order on both sides, got {ours!r:.200} and "
            f"{theirs!r:.200}. Give from_long the same list of values for both."
        )
