"""The entries that distrag adds to the metadata of an Arrow field. Other programs ignore them."""

from __future__ import annotations

import json
from collections.abc import Mapping

from distrag.arrays.core.attrs.metadata import NO_METADATA, Metadata

METADATA_KEY = "distrag.metadata"
"""Its value is the array's `metadata`, as JSON."""
ROLE_KEY = "distrag.role"
"""It marks a table's columns. One with a number for each row would else pass for an attribute."""
_COLUMN = "column"


def field_metadata(metadata: Metadata, *, is_table_column: bool) -> dict[str, str]:
    """Return the entries for a field that holds values."""
    entries = {ROLE_KEY: _COLUMN} if is_table_column else {}
    return entries if metadata == NO_METADATA else {**entries, METADATA_KEY: str(metadata)}


def has_column_role(entries: Mapping[bytes, bytes]) -> bool:
    """Tell whether a field with these entries was written as a column of a table."""
    return entries.get(ROLE_KEY.encode()) == _COLUMN.encode()


def metadata_in(entries: Mapping[bytes, bytes], name: str) -> Metadata:
    """Return the `metadata` in the entries of the field `name`."""
    if (text := entries.get(METADATA_KEY.encode())) is None:
        return NO_METADATA
    try:
        return NO_METADATA.updated(json.loads(text))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Expected a JSON object as {METADATA_KEY} of {name!r}, got {text!r:.200}."
        ) from error
