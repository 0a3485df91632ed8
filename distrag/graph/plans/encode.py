"""Apply a lossy codec to partitions that are to be stored, written to a file or persisted.

Compressing a Kaldi matrix a second time loses precision again. So if rows come from compressed
matrices and have only been selected or moved since, their bytes are passed through. A writer asks
for that by `codes_selection`. Plans that copy rows hand the request on like any other selection,
and `_KaldiCodes` answers it where the rows come from.
"""

from __future__ import annotations

import abc
from dataclasses import dataclass

import distributed

from distrag.arrays import Chunk, KaldiCodec, LossyCodec
from distrag.graph.plans.base import Plan
from distrag.graph.plans.selection import Selection
from distrag.graph.runtime import config
from distrag.graph.runtime.calls import Call
from distrag.store import ClampingWarning, Codec, Depth


class Encoded(Plan):
    """A plan that reads partitions of which some are held as codes, under its `codecs`."""

    @abc.abstractmethod
    def codes(self, index: int, selection: Selection) -> Call:
        """Return the call that gives a selection of a partition without decoding it."""


def codes_selection(plan: Plan, codec: Codec) -> Selection | None:
    """Return a selection that gives a plan's rows under `codec`, reusing the codes that they have.

    Return None if there are none to reuse.
    """
    if codec == KaldiCodec() and _has_kaldi_codes(plan):
        return Selection(encoding=_KaldiCodes())
    return None


def kaldi_codes(chunk: Chunk) -> Chunk:
    """Compress plain matrices, so that they can be joined with matrices that came compressed."""
    return KaldiCodec()._encode_checked(chunk.to(config.device()))[0]


def encoded(chunk: Chunk, *, codec: LossyCodec, where: str) -> Chunk:
    """Encode a partition, and warn if any values lay outside the codec's range."""
    codes, clamped = codec._encode_checked(chunk)
    warn_of_clamping(clamped, codec, where)
    return codes


def warn_of_clamping(count: int, codec: Codec, where: object) -> None:
    """Warn on the client if `count` values were clamped. This works from a worker too."""
    if count:
        distributed.warn(
            f"{count:,} value(s) in {where} lay outside the range of {codec}, and were clamped.",
            ClampingWarning,
            stacklevel=5,
        )


@dataclass(frozen=True)
class _KaldiCodes:
    """The `Encoding` that gives each row as the bytes of a Kaldi compressed matrix."""

    def call(self, plan: Plan, index: int, selection: Selection) -> Call | None:
        plain = selection._replace(encoding=None)
        if selection.depth is not Depth.VALUES:
            return plan.call(index, plain)
        if isinstance(plan, Encoded):
            if isinstance(plan.codecs[index], KaldiCodec):
                return plan.codes(index, plain)
        elif _has_kaldi_codes(plan):
            return None
        return plan.call(index, plain).then("compress", kaldi_codes)


def _has_kaldi_codes(plan: Plan) -> bool:
    return any(isinstance(codec, KaldiCodec) for codec in plan.source_codecs)
