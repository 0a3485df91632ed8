"""The files of SciPy's ``save_npz``. Their arrays are streamed, which ``load_npz`` cannot do."""

from __future__ import annotations

import contextlib
import functools
import math
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from distrag.arrays.core.shape import checked_splits
from distrag.arrays.methods.sparse.backend import require_sparse
from distrag.arrays.steps.sparse.construction import checked_shape
from distrag.formats.atomic_output import replacing
from distrag.formats.compression import ENDINGS
from distrag.formats.files import File, Location, local_path, naming_file
from distrag.formats.sparse_shapes import require_rows_in_proportion
from distrag.formats.writer_input import would_lose
from distrag.graph import CSRCollection
from distrag.graph.shuffle.coo_to_csr import CooMatrix, Entries

_ENTRIES_IN_A_BLOCK = 1 << 22
# All that save_npz writes, in any layout.
_MEMBERS = {"format", "shape", "data", "indices", "indptr", "row", "col", "offsets", "_is_array"}


def read_npz(
    path: Location, *, npartitions: int | None = None, partition_size: int | str | None = None
) -> CSRCollection:
    """Read a matrix that SciPy saved as CSR, CSC or COO.

    This call reads ``indptr``, or for the other two passes over the file to count each row's
    entries. A job on more than one partition's worth of them goes through ``distrag.scratch``.
    """
    with _opened(file := File.at(path)) as archive:
        if "format.npy" not in archive.namelist():
            raise ValueError(f"expected what save_npz writes, got {archive.namelist()!r:.200}.")
        layout = str(_Member(archive, "format").whole().astype(str))
        if layout not in ("csr", "csc", "coo"):
            raise ValueError(f"expected CSR, CSC or COO, got {layout!r}. Save its tocsr().")
        shape, data = (
            checked_shape(_Member(archive, "shape").whole().tolist()),
            _Member(archive, "data"),
        )
        require_rows_in_proportion(shape[0], data.size)
        stream = functools.partial(_entries, file, layout, shape)
        matrix = CooMatrix("read-npz", file, shape, data.dtype.newbyteorder("="), [stream])
        splits = _splits(archive, shape[0], data.size) if layout == "csr" else None
    marks, before = matrix.count()[:2] if splits is None else (np.arange(len(splits)), splits)
    return CSRCollection(
        matrix.plan(marks, before, npartitions=npartitions, partition_size=partition_size)
    )


def write_npz(matrix: Any, path: Location) -> None:
    """Write the values as ``save_npz`` does, which needs the whole matrix in memory.

    A file that holds other arrays, such as names beside the matrix, is not replaced.
    """
    from scipy.sparse import save_npz  # slow to import

    require_sparse(matrix)
    if (target := local_path(path)).suffix.lower() in ENDINGS:
        raise ValueError(f"Expected a name such as m.npz, which is compressed already, got {path}.")
    if target.is_file() and zipfile.is_zipfile(target):
        with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(target) as old:
            if others := {name.removesuffix(".npy") for name in old.namelist()} - _MEMBERS:
                raise would_lose(path, sorted(others))
    with replacing(path) as temporary, temporary.open("wb") as file:
        save_npz(file, (matrix.compute() if matrix._is_lazy else matrix).to_scipy(copy=False))


@contextlib.contextmanager
def _opened(file: File) -> Iterator[zipfile.ZipFile]:
    with file.open() as stream, naming_file(file.path), zipfile.ZipFile(stream) as archive:
        yield archive


class _Member:
    """An array that is read from its start on. Its checksum is verified at its end."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self._name, self._stream = name, archive.open(info := archive.getinfo(f"{name}.npy"))
        is_first_version = npy.read_magic(self._stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        self._shape, _, self.dtype = read_header(self._stream)
        self.size = math.prod(self._shape)
        if self.dtype.hasobject:
            raise ValueError(f"{name!r} is pickled, which could run any code, and so is not read.")
        if self.size * self.dtype.itemsize != info.file_size - self._stream.tell():
            raise ValueError(f"{name!r} does not have the {self.size:,} items that it declares.")

    def next(self, count: int) -> NDArray[Any]:
        return np.frombuffer(self._stream.read(count * self.dtype.itemsize), self.dtype, count)

    def next_indices(self, count: int, size: int) -> NDArray[Any]:
        indices = self.next(count)
        if self.dtype.kind not in "iu" or indices.min() < 0 or indices.max() >= size:
            raise ValueError(f"expected integers from 0 to {size - 1} in {self._name!r}.")
        return indices.astype(np.int64)

    def whole(self) -> NDArray[Any]:
        return self.next(self.size).reshape(self._shape)


def _splits(archive: zipfile.ZipFile, lists: int, entries: int) -> NDArray[np.int64]:
    splits: NDArray[np.int64] = checked_splits(_Member(archive, "indptr").whole(), "indptr", "")
    if (len(splits), splits[-1]) != (lists + 1, entries):
        raise ValueError(f"expected indptr to have {lists + 1} items and to end at {entries}.")
    return splits


def _entries(file: File, layout: str, shape: tuple[int, int]) -> Iterator[Entries]:
    with _opened(file) as archive:
        data, order = _Member(archive, "data"), -1 if layout == "csc" else 1
        (height, width), names = shape[::order], ["row", "col"] if layout == "coo" else ["indices"]
        *outer, inner = members = [_Member(archive, name) for name in names]
        if any(member.size != data.size for member in members):
            raise ValueError(f"expected {data.size:,} items in {names}, as in 'data'.")
        splits = None if outer else _splits(archive, height, data.size)
        for start in range(0, data.size, _ENTRIES_IN_A_BLOCK):
            count = min(_ENTRIES_IN_A_BLOCK, data.size - start)
            if splits is None:
                lists = outer[0].next_indices(count, height)
            else:
                lists = np.arange(height).repeat(np.diff(splits.clip(start, start + count)))
            rows, columns = (lists, inner.next_indices(count, width))[::order]
            yield Entries(rows, columns, data.next(count))
