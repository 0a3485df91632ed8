"""The entries of metadata that distrag interprets, which are about time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from distrag.arrays.core.validation import positive

RATE = "rate"
"""The samples that a waveform has in a second."""
FRAME_SHIFT = "frame_shift"
"""The seconds from one frame to the next."""
AUDIO_RATE = "audio_rate"
"""The `RATE` of the waveforms that features were computed from."""
FULL_SCALE = 32768
"""The int16 that a float sample of 1 stands for."""


def frame_shift_of(metadata: Mapping[str, Any], given: Any = None) -> float | None:
    """Return the seconds between frames: as `given`, or by the metadata. None if neither tells."""
    if given is not None:
        return positive(given, FRAME_SHIFT)
    if FRAME_SHIFT in metadata:
        return positive(metadata[FRAME_SHIFT], f"metadata[{FRAME_SHIFT!r}]")
    if RATE in metadata:
        return 1 / positive(metadata[RATE], f"metadata[{RATE!r}]", "samples a second")
    return None


def subsampled(rows: Any, step: int | None) -> Any:
    """Correct the metadata of rows that have kept only every `step`-th frame."""
    if (step := abs(int(step or 1))) == 1:
        return rows
    entries = {name: v for name, v in rows.metadata.items() if type(v) in (int, float)}
    if FRAME_SHIFT in entries:
        return rows.with_metadata(frame_shift=entries[FRAME_SHIFT] * step)
    return rows.with_metadata(rate=entries[RATE] / step) if RATE in entries else rows
