"""Write and read the bytes of a Zarr v3 shard, with every chunk's checksum verified.

A shard is one file::

    label | chunk 0, CRC32C | chunk 1, CRC32C | ... | index, CRC32C

The label is the array's path, and Zarr skips it. The index has an (offset, size) pair of uint64 for
each chunk. In this module, a chunk is Zarr's: a piece of one array.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from distrag.device import Array, Device, bulk, empty, namespace, staging
from distrag.kernels.checksum import crc32c
from distrag.kernels.gather import Runs
from distrag.store.errors import CorruptStoreError
from distrag.store.folders.base import Folder, OpenFile

_CHECKSUM_BYTES = 4
_INDEX_ENTRY_BYTES = 16
_RESIDUE = 0x48674BC7  # the CRC32C of any bytes that end in the CRC32C of those before

_Bytes = NDArray[np.uint8]


def write_shard(folder: Folder, key: str, label: bytes, blocks: Sequence[Array]) -> int:
    """Write a shard and return its size. Each block is a uint8 matrix with a chunk in each row."""
    counts = [len(block) for block in blocks]
    sizes = np.repeat([block.shape[1] + _CHECKSUM_BYTES for block in blocks], counts)
    offsets = len(label) + np.cumsum(sizes) - sizes
    index = np.column_stack([offsets, sizes]).astype("<u8").view(np.uint8).reshape(1, -1)
    # The index is written like one more chunk, since it too ends in a checksum.
    blocks, offsets = [*blocks, index], np.append(offsets, len(label) + sizes.sum())
    size = int(offsets[-1]) + index.size + _CHECKSUM_BYTES
    with folder.create(key, size) as write_at:

        def write_block(block: Array, first_chunk: int) -> None:
            checksums = _as_bytes(crc32c(block))

            def write_piece(first: int, rows: _Bytes) -> None:
                write_at(int(offsets[first_chunk + first]), _interleaved(rows, checksums[first:]))

            staging.drain(block, write_piece)

        write_at(0, [label])
        for block, first_chunk in zip(blocks, itertools.accumulate(counts, initial=0), strict=True):
            write_block(block, first_chunk)
    return size


class Shard:
    """An open shard, which must begin with `label` and have `chunks` chunks.

    The label and the index are verified on opening, and each chunk when it is read. Any mismatch
    raises `CorruptStoreError`. Given the size of all chunks, `chunk_bytes`, it skips the index.
    """

    def __init__(
        self,
        folder: Folder,
        key: str,
        file: OpenFile,
        label: bytes,
        chunks: int,
        chunk_bytes: int | None = None,
    ) -> None:
        self._folder, self._key = folder, key
        self._read_into, self._local_path = file.read_into, file.local_path
        index_start = file.size - _INDEX_ENTRY_BYTES * chunks - _CHECKSUM_BYTES
        if index_start < len(label):
            raise self.damaged("is truncated")
        found = np.empty(len(label), np.uint8)
        self._read_into(0, [found])
        if found.tobytes() != label:
            raise self.damaged("does not begin with its own path")
        if chunk_bytes is not None:
            self._offsets = len(label) + np.arange(chunks) * (chunk_bytes + _CHECKSUM_BYTES)
            self._sizes = np.full(chunks, chunk_bytes)
            return
        index = np.empty(file.size - index_start, np.uint8)
        self._read_into(index_start, [index])
        if google_crc32c.value(index) != _RESIDUE:
            raise self.damaged("fails the checksum of its index")
        entries = index[:-_CHECKSUM_BYTES].view("<i8")
        self._offsets, sizes = entries[::2], entries[1::2]
        # The chunks must lie end to end. Zarr would read one that is marked as absent as zeros.
        ends = self._offsets + sizes
        is_bad = sizes < _CHECKSUM_BYTES
        is_bad[:-1] |= ends[:-1] != self._offsets[1:]
        if ends[-1] != index_start:
            is_bad[-1] = True
        if self._offsets[0] != len(label):
            is_bad[0] = True
        if np.count_nonzero(is_bad):
            raise self.damaged(f"lacks chunk {is_bad.argmax()}, or the one after it")
        self._sizes = sizes - _CHECKSUM_BYTES

    def damaged(self, problem: str) -> CorruptStoreError:
        """Return the error for damage to this file."""
        return self._folder.damaged(self._key, problem)

    def read_matrix(self, chunks: NDArray[np.int64], size: int, device: Device) -> Array:
        """Return the numbered chunks, of `size` bytes each, as the rows of a matrix on `device`.

        The numbers must ascend. The checksums are computed on that device too.
        """
        if np.count_nonzero(self._sizes != size):
            raise self.damaged("does not have the size in the manifest")
        span, is_one_run = len(chunks) * (size + _CHECKSUM_BYTES), not _gaps(chunks)
        if device == "cuda" and self._local_path and is_one_run and bulk.is_worthwhile(span):
            # Read the chunks with their checksums in one piece, then copy them without.
            raw = bulk.read(self._local_path, int(self._offsets[chunks[0]]), span)
            raw = raw.reshape(len(chunks), -1)
            self._verify(chunks, crc32c(raw), _RESIDUE)
            return Runs.single(namespace(raw).arange(len(chunks))).gather(raw[:, :size])

        rows = empty((len(chunks), size), np.dtype(np.uint8), device)
        stored = np.empty(len(chunks), "<u4")

        def read_piece(first: int, piece: _Bytes) -> None:
            self._fetch(chunks[first : first + len(piece)], piece, stored[first:])

        staging.fill(rows, read_piece)
        self._verify(chunks, crc32c(rows), stored)
        return rows

    def read(self, chunks: NDArray[np.int64]) -> list[_Bytes]:
        """Return chunks, by ascending numbers, on the host. Under zstd they differ in size."""
        contents = [np.empty(size, np.uint8) for size in self._sizes[chunks]]
        self._fetch(chunks, contents, stored := np.empty(len(chunks), "<u4"))
        self._verify(chunks, np.concatenate([crc32c(c[None]) for c in contents]), stored)
        return contents

    def _fetch(self, chunks: NDArray[np.int64], targets: Any, checksums: NDArray[Any]) -> None:
        """Fill `targets` and `checksums` from the file, in one read per run of adjacent chunks."""
        for start, stop in itertools.pairwise([0, *_gaps(chunks), len(chunks)]):
            buffers = _interleaved(targets[start:stop], _as_bytes(checksums[start:stop]))
            self._read_into(int(self._offsets[chunks[start]]), buffers)

    def _verify(self, chunks: NDArray[np.int64], found: NDArray[Any], stored: Any) -> None:
        if np.count_nonzero(differs := found != stored):
            raise self.damaged(f"fails the checksum of chunk {chunks[differs.argmax()]}")


def _gaps(chunks: NDArray[np.int64]) -> list[int]:
    """Return the positions at which some ascending numbers skip one or more."""
    if chunks[-1] - chunks[0] < len(chunks):
        return []
    return (np.flatnonzero(np.diff(chunks) > 1) + 1).tolist()


def _as_bytes(checksums: NDArray[Any]) -> _Bytes:
    return checksums.view(np.uint8).reshape(-1, _CHECKSUM_BYTES)


def _interleaved(chunks: Any, checksums: _Bytes) -> list[_Bytes]:
    """Return buffers in the file's order: a chunk, its checksum, the next chunk, and so on."""
    return list(itertools.chain.from_iterable(zip(chunks, checksums, strict=False)))
