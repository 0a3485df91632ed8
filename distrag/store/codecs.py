"""The codecs that a part may have, and their form in a manifest."""

from __future__ import annotations

from typing import Any, Final, Literal, TypeAlias

from distrag.arrays import FixedRange, KaldiCodec, LossyCodec, Schema
from distrag.store.errors import NewerFormatError

ZSTD: Final = "zstd"

Codec: TypeAlias = LossyCodec | Literal["zstd"] | None


def stored_schema(codec: object, schema: Schema) -> Schema:
    """Check a user's codec, and return what rows come back as under it."""
    if isinstance(codec, LossyCodec):
        return codec._decoded_schema(schema)
    if codec is None or (isinstance(codec, str) and codec == ZSTD):
        return schema
    raise ValueError(
        f"Expected the codec to be None, 'zstd', KaldiCodec() or FixedRange(...), got {codec!r}."
    )


def to_json(codec: Codec) -> dict[str, Any] | None:
    """Return a codec's name and parameters."""
    match codec:
        case FixedRange():
            options = {"dtype": codec.dtype.name, "range": codec.range, "truncate": codec.truncate}
            return {"name": "fixed-range", **options}
        case KaldiCodec():
            return {"name": "kaldi", "method": codec.method}
    return None if codec is None else {"name": codec}


def from_json(entry: Any) -> Codec:
    """Invert `to_json`."""
    match entry:
        case None:
            return None
        case {"name": "fixed-range"}:
            return FixedRange(entry["dtype"], entry["range"], truncate=entry["truncate"])
        case {"name": "kaldi"}:
            return KaldiCodec(entry["method"])
        case {"name": "zstd"}:
            return ZSTD
    raise NewerFormatError(f"the codec {entry['name']!r}")
