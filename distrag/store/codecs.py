"""The values of ``to_zarr(codec=...)``, and their JSON form in a manifest."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Final, Literal, TypeAlias

from distrag.arrays import FixedRange, KaldiCodec, LossyCodec, Schema
from distrag.store.errors import NewerFormatError

ZSTD: Final = "zstd"

Codec: TypeAlias = LossyCodec | Literal["zstd"] | None
Codecs: TypeAlias = Mapping[str, Codec]
"""The codecs that a write asks for, as `by_column` returns them."""


def stored_schema(codecs: Codecs, schema: Schema) -> Schema:
    """Return the schema that rows will have when they are read back."""
    return schema.map_columns(lambda name, column: decoded_schema(codecs.get(name), column))


def decoded_schema(codec: object, schema: Schema) -> Schema:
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


def by_column(codec: Any, schema: Schema) -> dict[str, Any]:
    """Return the codecs that a user has given, by column. An array's one column is named "".

    A table takes a mapping, or ``"zstd"`` for all columns. A lossy codec seldom suits them all.
    """
    names = [name for name, _ in schema.fields]
    if not isinstance(codec, Mapping):
        if isinstance(codec, LossyCodec) and len(names) > 1:
            raise ValueError(
                f"Expected a lossy codec for named columns, as in codec={{{names[0]!r}: {codec}}}. "
                f"The columns are {names}."
            )
        return {} if codec is None else dict.fromkeys(names or [""], codec)
    if not names:
        raise ValueError(f"Expected one codec, since these rows are no table, got {codec!r}.")
    for name in codec:
        if name not in names:
            raise KeyError(f"Expected codecs for the columns {names}, got one for {name!r}.")
    return dict(codec)
