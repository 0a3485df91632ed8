"""Write and read one array as a Zarr v3 array with a single shard.

The shard is divided along the first axis into chunks (in Zarr's sense of the word). It is read
directly, because zarr-python returns zeros for a missing chunk and takes several times as long.
"""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numcodecs import VLenUTF8, Zstd
from numpy.typing import NDArray

from distrag.arrays.core.attrs.text import as_text, attr_bytes
from distrag.arrays.core.schema import TEXT, dtype_name, named_dtype
from distrag.device import Array, Device, empty, namespace, staging, to_device, using_device_of
from distrag.kernels.gather import Runs
from distrag.store import json_files
from distrag.store.folders.base import Folder
from distrag.store.shard import Shard, write_shard

# The target size of a chunk, which is the smallest unit that a read fetches and verifies.
CHUNK_BYTES = 1 << 18

_ZSTD = Zstd(level=3)
_ZSTD_CODEC = {"name": "zstd", "configuration": {"level": _ZSTD.level, "checksum": False}}
_BYTES_CODEC = {"name": "bytes", "configuration": {"endian": "little"}}
_TEXT_CODEC = {"name": "vlen-utf8", "configuration": {}}
_CHECKSUM_CODEC = {"name": "crc32c"}


class StoredArray(NamedTuple):
    """A reference to a stored array, from which all of its Zarr metadata can be derived."""

    path: str
    dtype: str
    shape: tuple[int, ...]
    chunk_rows: int
    """The length of each chunk along the first axis."""
    zstd: bool = False
    size: int = 0
    """The bytes in the shard, or 0 if they are unknown, as in format 1."""

    def to_json(self) -> dict[str, Any]:
        """Return the reference as JSON."""
        return self._asdict()

    @property
    def chunk_count(self) -> int:
        """The number of chunks in the shard."""
        return -(-self.shape[0] // self.chunk_rows)

    @property
    def text_bytes(self) -> int:
        """An estimate of the memory that it takes if it is text, and else 0."""
        if self.dtype != TEXT:
            return 0
        # The file also has a length for each string, and a count and checksums for each chunk.
        characters = self.size - len(self.label) - 4 - (4 * self.chunk_rows + 24) * self.chunk_count
        return 4 * max(characters, self.shape[0])

    @property
    def shard_key(self) -> str:
        """The key of the file that holds the chunks. An array with no elements has no such file."""
        return f"{self.path}/c{'.0' * len(self.shape)}"

    @property
    def label(self) -> bytes:
        """The shard's first bytes. They expose another array's shard, whose checksums are valid."""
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
        serializer = _TEXT_CODEC if self.dtype == TEXT else _BYTES_CODEC
        compressors = [_ZSTD_CODEC] if self.zstd else []
        sharding = {
            "chunk_shape": [self.chunk_rows, *trailing],
            "codecs": [serializer, *compressors, _CHECKSUM_CODEC],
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


def write_array(folder: Folder, path: str, array: Array, *, zstd: bool = False) -> StoredArray:
    """Write a NumPy or CuPy array to a new path, and return the reference to it."""
    # Zarr pads the last chunk to full size, so divide the rows evenly to keep the padding small.
    chunk_count = max(-(-attr_bytes(array) // CHUNK_BYTES), 1)
    chunk_rows = max(-(-len(array) // chunk_count), 1)
    stored = StoredArray(path, dtype_name(array.dtype), array.shape, chunk_rows, zstd)
    if array.size:
        with using_device_of(array):
            size = write_shard(folder, stored.shard_key, stored.label, _encoded(array, stored))
        stored = stored._replace(size=size)
    json_files.write(folder, path, stored.metadata())
    return stored


def read_array(
    folder: Folder,
    stored: StoredArray,
    start: int,
    stop: int,
    device: Device = "cpu",
    *,
    is_lean: bool = False,
) -> Array:
    """Return ``array[start:stop]`` on `device`, reading and verifying only the chunks needed.

    A lean read also leaves out what only other Zarr readers need: the array's metadata, and the
    index if the chunks' places follow from their size.
    """
    first, end = start // stored.chunk_rows, -(-stop // stored.chunk_rows)
    skipped = first * stored.chunk_rows
    chunks = np.arange(first, end if stop > start else first)
    rows = _read_chunks(folder, stored, chunks, device, is_lean)
    return rows[start - skipped : stop - skipped]


def read_runs(
    folder: Folder,
    stored: StoredArray,
    runs: Runs,
    device: Device = "cpu",
    *,
    is_lean: bool = False,
) -> Array:
    """Return several ranges of the first axis, concatenated, on `device`.

    Each chunk that the ranges touch is read once, and no other chunk is read.
    """
    counts = np.ones(runs.size, np.int64) if runs.splits is None else np.diff(runs.splits)
    starts, stops = runs.starts[counts > 0], (runs.starts + counts)[counts > 0]
    # A chunk is needed if more runs have begun than ended by that chunk.
    begun, ended = (
        np.bincount(chunks, minlength=stored.chunk_count + 1)
        for chunks in (starts // stored.chunk_rows, -(-stops // stored.chunk_rows))
    )
    is_touched = np.cumsum(begun - ended) > 0
    rows = _read_chunks(folder, stored, np.flatnonzero(is_touched), device, is_lean)
    # `rows` lacks the other chunks, so each run starts earlier by the rows skipped before it.
    skipped = np.cumsum(~is_touched)[runs.starts // stored.chunk_rows] * stored.chunk_rows
    splits = None if runs.splits is None else to_device(runs.splits, device)
    runs = Runs(to_device(runs.starts - skipped, device), splits, runs.size)
    return rows[runs.positions()] if stored.dtype == TEXT else runs.gather(rows)


def _encoded(array: Array, stored: StoredArray) -> list[Array]:
    """Pad and encode an array's chunks, and return them as the rows of some uint8 matrices."""
    xp, whole = namespace(array), len(array) - len(array) % stored.chunk_rows
    blocks = [xp.ascontiguousarray(array[:whole])]
    if whole < len(array):
        blank = "" if stored.dtype == TEXT else 0
        blocks.append(xp.full((stored.chunk_rows, *array.shape[1:]), blank, array.dtype))
        blocks[1][: len(array) - whole] = array[whole:]
    if stored.dtype == TEXT:
        texts = np.concatenate(blocks).astype(object).reshape(-1, stored.chunk_rows)
        return [_as_row(VLenUTF8().encode(chunk)) for chunk in texts]
    blocks = [block.reshape(len(block) // stored.chunk_rows, -1).view(np.uint8) for block in blocks]
    return [chunk for block in blocks for chunk in _compressed(block)] if stored.zstd else blocks


def _compressed(block: Array) -> list[NDArray[np.uint8]]:
    """Compress each row of a uint8 matrix on the host, into a matrix of one row."""
    chunks: list[Any] = [None] * len(block)

    def compress(first: int, piece: NDArray[np.uint8]) -> None:
        chunks[first : first + len(piece)] = [_as_row(_ZSTD.encode(row)) for row in piece]

    staging.drain(block, compress)
    return chunks


def _read_chunks(
    folder: Folder, stored: StoredArray, chunks: NDArray[np.int64], device: Device, is_lean: bool
) -> Array:
    """Read and decode the numbered chunks, and return their rows, with any padding."""
    if not is_lean:
        json_files.require(folder, stored.path, stored.metadata())
    dtype, shape = named_dtype(stored.dtype), (len(chunks) * stored.chunk_rows, *stored.shape[1:])
    if not math.prod(shape):
        return empty(shape, dtype, device)
    size = math.prod(shape) // len(chunks) * dtype.itemsize
    known_size = size if is_lean and stored.dtype != TEXT and not stored.zstd else None
    with folder.open(stored.shard_key, stored.size if is_lean else 0) as file:
        shard = Shard(folder, stored.shard_key, file, stored.label, stored.chunk_count, known_size)
        if stored.dtype == TEXT:
            texts = [_decoded_text(shard, raw, stored.chunk_rows) for raw in shard.read(chunks)]
            return as_text(np.concatenate(texts))
        if stored.zstd:
            content = empty((len(chunks), size), np.dtype(np.uint8), device)
            staging.fill(content, functools.partial(_decompress, shard, chunks))
        else:
            content = shard.read_matrix(chunks, size, device)
    return content.view(dtype).reshape(shape)


def _decoded_text(shard: Shard, content: NDArray[np.uint8], count: int) -> Any:
    # A chunk begins with its number of strings, which the decoder allocates unchecked. Each string
    # takes at least 4 bytes, for its length.
    if int.from_bytes(content[:4].tobytes(), "little") == count and len(content) > 4 * count:
        with contextlib.suppress(ValueError):
            return VLenUTF8().decode(content)
    raise shard.damaged(f"has a chunk that is not {count:,} strings in UTF-8")


def _decompress(
    shard: Shard, chunks: NDArray[np.int64], first: int, piece: NDArray[np.uint8]
) -> None:
    """Fill the rows of `piece` with the decompressed chunks from ``chunks[first]`` on."""
    for target, content in zip(piece, shard.read(chunks[first : first + len(piece)]), strict=True):
        try:
            target.data[:] = _ZSTD.decode(content)
        except (MemoryError, OverflowError, RuntimeError, ValueError):  # a frame may claim any size
            raise shard.damaged("does not decompress to the size in the manifest") from None


def _as_row(content: Any) -> NDArray[np.uint8]:
    return np.frombuffer(content, np.uint8)[None]
