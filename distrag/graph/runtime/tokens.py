"""Tokens, the hashes that name Dask's tasks, for arrays, chunks and files."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from dask.tokenize import normalize_object, normalize_token, tokenize

from distrag.arrays import Chunk, Table
from distrag.arrays.core.attrs.mapping import Attrs

# Dask would tokenize it as a dict, and so load every lazy attribute.
normalize_token.register(Attrs, normalize_object)


def token_of(*values: Any) -> str:
    """Tokenize as Dask does, but tell apart some arrays that Dask would not.

    Dask hashes an array's bytes in the order that they lie in memory, and not its strides. It joins
    the strings in an array of objects, and forgets where each ends.
    """
    return str(tokenize(values, _layouts(values)))


def content_of(chunk: Chunk | Table) -> tuple[Any, ...]:
    """Return the whole content of rows in host memory, in a form that `token_of` can hash."""
    if isinstance(chunk, Table):
        return list(chunk._chunks), *map(content_of, (chunk._labels, *chunk._chunks.values()))
    (values, *others), schema = chunk._item_arrays, chunk.schema
    columns = others, schema.columns, schema.col_attrs or None
    return values, chunk.ragged_shape.layers, dict(chunk.row_attrs), *columns, str(schema.metadata)


def files_in(item: object) -> dict[str, tuple[int, int]]:
    """Return (size, modification time) for each existing path in an item or nested inside it."""
    if isinstance(item, str | os.PathLike):
        with contextlib.suppress(OSError, ValueError):
            status = os.stat(item)  # noqa: PTH116, since Path.stat takes twice as long
            return {os.fspath(item): (status.st_size, status.st_mtime_ns)}
        return {}
    if dataclasses.is_dataclass(item):
        members: Iterable[Any] = [getattr(item, f.name, None) for f in dataclasses.fields(item)]
    elif isinstance(item, Mapping):
        members = item.values()
    else:
        members = item if isinstance(item, tuple | list) else ()
    return {path: state for member in members for path, state in files_in(member).items()}


def _layouts(value: Any) -> list[Any]:
    """Return the unusual strides, and the lengths of strings, of the arrays in a nested value."""
    if isinstance(value, np.ndarray):
        if value.dtype.kind == "O":
            return [np.array([len(item) for item in value.flat if isinstance(item, str)])]
        return [] if value.flags.c_contiguous else [value.strides]
    if type(value) is dict:
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [(index, order) for index, item in enumerate(value) if (order := _layouts(item))]
    return []
