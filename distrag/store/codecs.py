"""The values of ``to_zarr(codec=...)``, and their JSON form in a manifest."""

from __future__ import annotations

from typing import Any, Final, Literal, TypeAlias

from distrag.arrays import FixedRange, KaldiCodec, LossyCodec, Schema
from distrag.store.errors import NewerFormatError

ZSTD: Final = "zstd"

Codec: TypeAlias = LossyCodec | Literal["zstd"] | None


def stored_schema(codec: object, schema: Schema) -> Schema:
    """Return the schema of rows after a round trip through `codec`. Raise if it is no codec."""
    if isinstance(codec, LossyCodec):
        return codec._decoded_schema(schema)
    if codec is None or (isinstance(codec, str) and codec == ZSTD):
        return schema
    raise ValueError(
        f"Expected the codec to be None, 'zstd', KaldiCodec() or FixedRange(...), got {codec!r}."
    )


def to_json(codec: Codec) -> dict[str, Any] | None:
    """Return a codec's entry in a manifest: its name and parameters, or None for no codec."""
    match codec:
        case FixedRange():
            options = {"dtype": codec.dtype.name, "range": codec.range, "truncate": codec.truncate}
            return {"name": "fixed-range", **options}
        case KaldiCodec():
            return {"name": "kaldi", "method": codec.method}
    return None if codec is None else {"name": codec}


def from_json(entry: Any) -> Codec:
    """Return the codec for an entry in a manifest. Raises `NewerFormatError` if it is unknown."""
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
