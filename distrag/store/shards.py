"""One array as one Zarr v3 shard: checksummed chunks along the first axis, then their index.

Shards are read directly, not through zarr-python, which returns zeros for a missing chunk and takes
several times as long.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import google_crc32c
import numpy as np
from numcodecs import VLenUTF8
from numpy.typing import NDArray

from distrag.arrays.schema import TEXT, dtype_name, named_dtype
from distrag.kernels.gather import Runs
from distrag.store import documents
from distrag.store.folder import Folder

# The least that a ranged read fetches and verifies.
CHUNK_BYTES = 1 << 18

_CHECKSUM_BYTES = 4
_BYTES_CODEC = {"name": "bytes", "configuration": {"endian": "little"}}
_TEXT_CODEC = {"name": "vlen-utf8", "configuration": {}}
_CHECKSUM_CODEC = {"name": "crc32c"}


@dataclass(frozen=True)
class StoredArray:
    """Where an array is, and everything that its Zarr metadata follows from."""

    path: str
    dtype: str
    shape: tuple[int, ...]
    chunk_rows: int

    @property
    def chunk_count(self) -> int:
        """The number of chunks in the shard."""
        return -(-self.shape[0] // self.chunk_rows)

    @property
    def shard_key(self) -> str:
        """The file that holds the chunks. An array with no elements has none."""
        return f"{self.path}/c{'.0' * len(self.shape)}"

    @property
    def label(self) -> bytes:
        """The shard's first bytes. Checksums alone would pass another array's shard."""
        return f"{self.path}\n".encode("ascii")

    def metadata(self) -> dict[str, Any]:
        """Return the array's ``zarr.json``."""
        dtype = named_dtype(self.dtype)
        data_type: Any = self.dtype
        if dtype.kind in "Mm":
            unit, scale = np.datetime_data(dtype)
            configuration = {"unit": unit, "scale_factor": scale}
            data_type = {"name": f"numpy.{dtype.type.__name__}", "configuration": configuration}
        trailing = [max(size, 1) for size in self.shape[1:]]
        sharding = {
            "chunk_shape": [self.chunk_rows, *trailing],
            "codecs": [_TEXT_CODEC if self.dtype == TEXT else _BYTES_CODEC, _CHECKSUM_CODEC],
            "index_codecs": [_BYTES_CODEC, _CHECKSUM_CODEC],
            "index_location": "end",
        }
        shard_shape = [max(self.chunk_count, 1) * self.chunk_rows, *trailing]
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(self.shape),
            "data_type": data_type,
            "fill_value": {"b": False, "c": [0, 0], "U": ""}.get(dtype.kind, 0),
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shard_shape}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        }


def write_array(folder: Folder, path: str, array: NDArray[Any]) -> StoredArray:
    """Write a host array to a new path."""
    # Zarr pads the last chunk, so the chunks are made as equal as they can be.
    chunk_count = max(-(-array.nbytes // CHUNK_BYTES), 1)
    chunk_rows = max(-(-len(array) // chunk_count), 1)
    stored = StoredArray(path, dtype_name(array.dtype), array.shape, chunk_rows)
    if array.size:
        folder.write(stored.shard_key, _shard_pieces(array, stored))
    folder.write(f"{path}/{documents.METADATA}", [documents.canonical(stored.metadata())])
    return stored


def read_array(folder: Folder, stored: StoredArray, start: int, stop: int) -> NDArray[Any]:
    """Read a range of the first axis, verifying every chunk that it touches."""
    first, end = start // stored.chunk_rows, -(-stop // stored.chunk_rows)
    skipped = first * stored.chunk_rows
    rows = _read_chunks(folder, stored, range(first, end if stop > start else first))
    return rows[start - skipped : stop - skipped]


def read_runs(folder: Folder, stored: StoredArray, runs: Runs) -> NDArray[Any]:
    """Read runs of consecutive items. Each chunk that they touch is read once, and no other."""
    counts = np.ones(runs.size, np.int64) if runs.splits is None else np.diff(runs.splits)
    starts, stops = runs.starts[counts > 0], (runs.starts + counts)[counts > 0]
    begun, ended = (
        np.bincount(chunks, minlength=stored.chunk_count + 1)
        for chunks in (starts // stored.chunk_rows, -(-stops // stored.chunk_rows))
    )
    is_touched = np.cumsum(begun - ended) > 0
    rows = _read_chunks(folder, stored, np.flatnonzero(is_touched).tolist())
    skipped = np.cumsum(~is_touched)[runs.starts // stored.chunk_rows] * stored.chunk_rows
    return np.asarray(replace(runs, starts=runs.starts - skipped).gather(rows))


def _read_chunks(folder: Folder, stored: StoredArray, chunks: Sequence[int]) -> NDArray[Any]:
    documents.require(folder, stored.path, stored.metadata())
    dtype, trailing = named_dtype(stored.dtype), stored.shape[1:]
    shape = (len(chunks) * stored.chunk_rows, *trailing)
    if not math.prod(shape):
        return np.empty(shape, dtype)
    with folder.open(stored.shard_key) as file:
        shard = _Shard(folder, stored, file)
        if stored.dtype == TEXT:
            texts = [VLenUTF8().decode(shard.read_chunk(chunk)) for chunk in chunks]
            return np.asarray(np.concatenate(texts).astype(str))
        shard.require_chunk_bytes(stored.chunk_rows * math.prod(trailing) * dtype.itemsize)
        rows = np.empty(shape, dtype.newbyteorder("<"))
        for chunk, target in zip(chunks, _bytes_of(rows).reshape(len(chunks), -1), strict=True):
            shard.read_chunk(chunk, target)
    return rows


class _Shard:
    """An open shard whose index has been verified."""

    def __init__(self, folder: Folder, stored: StoredArray, file: BinaryIO) -> None:
        self._folder, self._key, self._file = folder, stored.shard_key, file
        index_bytes = 16 * stored.chunk_count
        index_start = file.seek(0, os.SEEK_END) - index_bytes - _CHECKSUM_BYTES
        if index_start < 0:
            raise folder.damaged(self._key, "is cut short")
        file.seek(0)
        if file.read(len(stored.label)) != stored.label:
            raise folder.damaged(self._key, "does not begin with its own path")
        index = self._read(index_start, np.empty(index_bytes, np.uint8), "its index")
        self._offsets, self._sizes = index.view("<u8").reshape(-1, 2).T.tolist()
        for chunk, (offset, size) in enumerate(zip(self._offsets, self._sizes, strict=True)):
            if size < _CHECKSUM_BYTES or offset + size > index_start:
                raise folder.damaged(self._key, f"lacks chunk {chunk}")

    def require_chunk_bytes(self, size: int) -> None:
        if set(self._sizes) != {size + _CHECKSUM_BYTES}:
            raise self._folder.damaged(self._key, "does not have the size in the manifest")

    def read_chunk(self, chunk: int, target: NDArray[np.uint8] | None = None) -> NDArray[np.uint8]:
        if target is None:
            target = np.empty(self._sizes[chunk] - _CHECKSUM_BYTES, np.uint8)
        return self._read(self._offsets[chunk], target, f"chunk {chunk}")

    def _read(self, offset: int, target: NDArray[np.uint8], what: str) -> NDArray[np.uint8]:
        self._file.seek(offset)
        self._file.readinto(target)  # type: ignore[attr-defined]
        if self._file.read(_CHECKSUM_BYTES) != _checksum(target):
            raise self._folder.damaged(self._key, f"fails the checksum of {what}")
        return target


def _shard_pieces(array: NDArray[Any], stored: StoredArray) -> Iterator[Any]:
    yield stored.label
    sizes, chunk_rows = [], stored.chunk_rows
    for start in range(0, len(array), chunk_rows):
        rows = array[start : start + chunk_rows]
        if len(rows) < chunk_rows:
            padding = np.zeros((chunk_rows - len(rows), *array.shape[1:]), array.dtype)
            rows = np.concatenate([rows, padding])
        if array.dtype.kind == "U":
            chunk = np.frombuffer(VLenUTF8().encode(rows.astype(object)), np.uint8)
        else:
            chunk = _bytes_of(np.ascontiguousarray(rows, array.dtype.newbyteorder("<")))
        sizes.append(len(chunk) + _CHECKSUM_BYTES)
        yield from (chunk, _checksum(chunk))
    offsets = np.cumsum([len(stored.label), *sizes[:-1]])
    index = _bytes_of(np.column_stack([offsets, sizes]).astype("<u8"))
    yield from (index, _checksum(index))


def _bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.reshape(-1).view(np.uint8)


def _checksum(data: NDArray[np.uint8]) -> bytes:
    return int(google_crc32c.value(data)).to_bytes(_CHECKSUM_BYTES, "little")
