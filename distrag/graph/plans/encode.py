"""Applying a lossy codec to partitions that are to be kept: in a store, a file or memory."""

from __future__ import annotations

import distributed

from distrag.arrays import Chunk, KaldiCodec, LossyCodec
from distrag.graph.plans.base import Plan
from distrag.store import ClampingWarning, Codec


def keeps_codes(plan: Plan, codec: Codec) -> bool:
    """Tell whether matrices that are compressed already can be written with no second loss."""
    return plan.has_codes and codec == KaldiCodec()


def encoded(chunk: Chunk, *, codec: LossyCodec, where: str) -> Chunk:
    """Encode a partition that is to be kept, and warn of what is clamped."""
    codes, clamped = codec._encode_checked(chunk)
    warn_of_clamping(clamped, codec, where)
    return codes


def warn_of_clamping(count: int, codec: Codec, where: object) -> None:
    """Warn, from a worker too, if any values were clamped."""
    if count:
        distributed.warn(
            f"{count:,} value(s) in {where} lay outside the range of {codec}, and were clamped.",
            ClampingWarning,
            stacklevel=5,
        )
