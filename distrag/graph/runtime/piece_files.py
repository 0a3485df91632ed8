"""Scratch files that hold a chunk's rows in *pieces*, one for each of several destinations.

A reader fetches only its own piece, to the byte. A chunk is flattened into a few arrays, such as
its values, its row lengths and each attribute, and the file is::

    index | array 0 | array 1 | ...

For each piece and each array, the index has the item at which the piece starts, and a checksum. One
more entry closes the last piece. Only the job that wrote a file reads it, so the types and sizes of
the arrays travel in a `PieceFile` and are not stored.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, Schema, Table, assemble_as, assemble_table, columns_of
from distrag.arrays.core.attrs import text
from distrag.arrays.core.schema import TEXT
from distrag.device import Array, Device, empty, namespace, phase, staging, to_device, to_host
from distrag.kernels import segments
from distrag.kernels.gather import lengths_to_splits
from distrag.store import Folder

_START, _CHECKSUM = range(2)
_ENTRY_BYTES = 16
_BOUNDS_FACTOR = 1_000_003


class Pieces(NamedTuple):
    """Rows in the order of their destinations.

    The rows from ``splits[i]`` to ``splits[i + 1]`` are for the destination ``first + i``.
    """

    rows: Any
    """A chunk or a table."""
    splits: NDArray[np.int64]
    first: int = 0

    @classmethod
    def whole(cls, rows: Any, destination: int = 0) -> Pieces:
        """Address all rows to one destination."""
        return cls(rows, np.array([0, len(rows)]), destination)

    @property
    def destinations(self) -> range:
        """The destinations that `splits` covers."""
        return range(self.first, self.first + len(self.splits) - 1)

    def trimmed(self) -> Pieces:
        """Leave out the empty pieces at both ends, which their readers then need not look for."""
        filled = np.flatnonzero(np.diff(self.splits)).tolist() or [0]
        return Pieces(self.rows, self.splits[filled[0] : filled[-1] + 2], self.first + filled[0])


class Layout(NamedTuple):
    """What a reader must know of a file's arrays. It is the same for all files of an exchange."""

    schema: Schema
    items: tuple[tuple[np.dtype[Any], tuple[int, ...]], ...]
    """The dtype of each array, and the shape of one of its items."""


class PieceFile(NamedTuple):
    """A handle to a file. It is small enough to send between tasks."""

    key: str
    first: int
    pieces: int
    """The file has a piece for each of that many destinations, from `first` on."""
    offsets: Sequence[int]
    """The byte at which each array starts."""


@phase("write")
def write_pieces(folder: Folder, key: str, pieces: Pieces) -> tuple[Layout, PieceFile]:
    """Write a new file. Arrays on a GPU pass through small buffers on their way."""
    arrays, splits = zip(*_flattened(pieces.rows, pieces.splits), strict=True)
    arrays = tuple(namespace(array).ascontiguousarray(array) for array in arrays)
    index = np.zeros((len(pieces.splits), len(arrays), 2), np.int64)
    for number, (array, cuts) in enumerate(zip(arrays, splits, strict=True)):
        index[:, number, _START] = cuts
        index[:-1, number, _CHECKSUM] = _checksums(array, cuts, cuts[:-1], cuts[1:])
    *offsets, size = itertools.accumulate((a.nbytes for a in arrays), initial=index.nbytes)
    with folder.create(key, size) as write_at:

        def write(array: Array, offset: int) -> None:
            staging.drain(_as_bytes(array), lambda at, part: write_at(offset + at, [part.ravel()]))

        for array, offset in zip((index, *arrays), (0, *offsets), strict=True):
            if array.size:
                write(array, offset)
    layout = Layout(pieces.rows.schema.for_tasks, tuple((a.dtype, a.shape[1:]) for a in arrays))
    return layout, PieceFile(key, pieces.first, len(pieces.destinations), offsets)


@phase("read")
def read_pieces(
    folder: Folder, layout: Layout, files: Sequence[PieceFile], destination: int, device: Device
) -> Any:
    """Return the rows that the files hold for one destination, in the order of the files."""
    files = [file for file in files if 0 <= destination - file.first < file.pieces]
    entry_bytes = len(layout.items) * _ENTRY_BYTES
    pairs = np.empty((len(files), 2 * entry_bytes), np.uint8)
    entries = pairs.view(np.int64).reshape(len(files), 2, len(layout.items), 2)
    folder.read_ranges(
        (file.key, (destination - file.first) * entry_bytes, pair)
        for file, pair in zip(files, pairs, strict=True)
    )
    numbers = iter(range(len(layout.items)))

    def read_next(device: Device) -> Array:
        dtype, item_shape = layout.items[number := next(numbers)]
        starts, stops = entries[:, :, number, _START].T
        if (is_bad := (starts < 0) | (stops < starts)).any():
            raise _damaged(folder, files[is_bad.argmax()])
        splits, item_bytes = (
            lengths_to_splits(stops - starts),
            dtype.itemsize * math.prod(item_shape),
        )
        array = empty((int(splits[-1]), *item_shape), dtype, device)
        sources = [
            (file.key, file.offsets[number] + start * item_bytes)
            for file, start in zip(files, starts.tolist(), strict=True)
        ]
        if array.size:
            _fill(folder, _as_bytes(array), (splits * item_bytes).tolist(), sources)
        is_bad = _checksums(array, splits, starts, stops) != entries[:, 0, number, _CHECKSUM]
        if is_bad.any():
            raise _damaged(folder, files[is_bad.argmax()])
        return array

    return _rebuilt(layout.schema, read_next, device)


def _flattened(rows: Chunk | Table, splits: Array) -> Iterator[tuple[Array, NDArray[np.int64]]]:
    """Yield each array of the rows, and where the pieces start in it. `_rebuilt` undoes this."""
    for _, attr in sorted(rows._row_attrs.items()):
        if text.is_text(attr):
            content, attr = text.encoded(attr)
            yield content, lengths_to_splits(attr)[splits]
        yield attr, splits
    for column in columns_of(rows).values():
        items = splits
        for layer in column.ragged_shape.layers:
            yield layer[1:] - layer[:-1], items
            items = to_host(layer.take(to_device(items, column.device)))
        yield from ((array, items) for array in column._item_arrays)


def _rebuilt(schema: Schema, read_next: Any, device: Device) -> Any:
    attrs = {
        name: text.decoded(read_next("cpu"), read_next("cpu")) if kind == TEXT else read_next("cpu")
        for name, kind in schema.row_attrs
    }
    if schema.fields:
        fields = {name: _rebuilt(field, read_next, device) for name, field in schema.fields}
        return assemble_table(attrs, fields)
    layers = [lengths_to_splits(read_next(device)) for _ in range(schema.ragged_axes)]
    return assemble_as(schema, [read_next(device) for _ in schema.item_dtypes], layers, attrs)


def _fill(folder: Folder, target: Array, ends: list[int], sources: list[tuple[str, int]]) -> None:
    """Fill the bytes from each ``ends[i]`` to ``ends[i + 1]`` by reading ``sources[i]``."""

    def read_block(first: int, block: NDArray[np.uint8]) -> None:
        ranges, last = [], first + len(block)
        for at in range(bisect.bisect_right(ends, first) - 1, bisect.bisect_left(ends, last)):
            (key, offset), start, stop = sources[at], max(ends[at], first), min(ends[at + 1], last)
            if start < stop:
                ranges.append(
                    (key, offset + start - ends[at], block[start - first : stop - first, 0])
                )
        folder.read_ranges(ranges)

    staging.fill(target, read_block)


def _checksums(array: Array, splits: Array, starts: Array, stops: Array) -> NDArray[np.int64]:
    """Return the sum of each piece's words, plus a term that covers the piece's entry in the index.

    Such a sum shows a hole, a cut or a changed byte, and costs next to nothing on a GPU.
    """
    bounds = starts * _BOUNDS_FACTOR + stops + 1
    if not array.size:
        return np.asarray(bounds)
    words = array.reshape(-1).view(f"i{math.gcd(array.itemsize, 8)}")
    cuts = namespace(words).asarray(splits * (len(words) // len(array)))
    return np.asarray(to_host(segments.total(words[:, None], cuts))[:, 0] + bounds)


def _as_bytes(array: Array) -> Array:
    """View a contiguous array as a matrix with one byte in each row, as `staging` takes it."""
    return array.reshape(-1).view(np.uint8).reshape(-1, 1)


def _damaged(folder: Folder, file: PieceFile) -> OSError:
    return OSError(f"The scratch file {folder}/{file.key} is damaged. Run the job again.")
