"""Read and write the files of SciPy's ``save_npz``.

The reader streams the arrays in blocks, whereas ``load_npz`` would load them whole.
"""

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

from distrag.arrays import CSR
from distrag.arrays.core.shape import checked_splits
from distrag.arrays.methods.sparse.backend import require_sparse
from distrag.arrays.steps.sparse.construction import checked_shape
from distrag.formats.atomic_output import replacing
from distrag.formats.compression import ENDINGS
from distrag.formats.files import File, Location, local_path, naming_errors
from distrag.formats.sparse_shapes import require_rows_in_proportion
from distrag.formats.writer_input import would_lose
from distrag.graph import CSRCollection
from distrag.graph.shuffle.coo_to_csr import CooMatrix, Entries

_ENTRIES_PER_BLOCK = 1 << 22
# The names of all arrays that save_npz may write, in any sparse format.
_MEMBERS = {"format", "shape", "data", "indices", "indptr", "row", "col", "offsets", "_is_array"}


def read_npz(
    path: Location, *, npartitions: int | None = None, partition_size: int | str | None = None
) -> CSRCollection:
    """Read a CSR, CSC or COO matrix from ``scipy.sparse.save_npz`` as a lazy sparse matrix.

    For CSR, this call reads only ``indptr``. For CSC and COO, it reads the whole file once to count
    the entries by row. If the entries fill more than one partition, later computations pass them
    through temporary files in ``distrag.scratch``.
    """
    with _opened(file := File.at(path)) as archive:
        if "format.npy" not in archive.namelist():
            raise ValueError(f"expected what save_npz writes, got {archive.namelist()!r:.200}.")
        layout = str(_Member(archive, "format").read_all().astype(str))
        if layout not in ("csr", "csc", "coo"):
            raise ValueError(f"expected CSR, CSC or COO, got {layout!r}. Save its tocsr().")
        shape = checked_shape(_Member(archive, "shape").read_all().tolist())
        data = _Member(archive, "data")
        require_rows_in_proportion(shape[0], data.size)
        stream = functools.partial(_entries, file, layout, shape)
        matrix = CooMatrix("read-npz", file, shape, data.dtype.newbyteorder("="), [stream])
        indptr = _indptr(archive, shape[0], data.size) if layout == "csr" else None
    marks, before = matrix.count()[:2] if indptr is None else (np.arange(len(indptr)), indptr)
    plan = matrix.plan(marks, before, npartitions=npartitions, partition_size=partition_size)
    return CSRCollection(plan)


def write_npz(matrix: CSR | CSRCollection, path: Location) -> None:
    """Write a sparse matrix with ``scipy.sparse.save_npz``, which needs all of it in memory.

    Attributes are not written. Raises FileExistsError if the file at `path` holds other arrays
    besides a matrix, such as names, which would be lost.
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
        in_memory = matrix.compute() if isinstance(matrix, CSRCollection) else matrix
        save_npz(file, in_memory.to_scipy(copy=False))


@contextlib.contextmanager
def _opened(file: File) -> Iterator[zipfile.ZipFile]:
    with file.open() as stream, naming_errors(file.path), zipfile.ZipFile(stream) as archive:
        yield archive


class _Member:
    """A sequential reader of one ``.npy`` array in the zip file.

    The zip checksum is verified when the last item is read.
    """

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

    def read(self, count: int) -> NDArray[Any]:
        return np.frombuffer(self._stream.read(count * self.dtype.itemsize), self.dtype, count)

    def read_indices(self, count: int, size: int) -> NDArray[Any]:
        """Read `count` indices into an axis of `size`. Raise ValueError if one is out of range."""
        indices = self.read(count)
        if self.dtype.kind not in "iu" or indices.min() < 0 or indices.max() >= size:
            raise ValueError(f"expected integers from 0 to {size - 1} in {self._name!r}.")
        return indices.astype(np.int64)

    def read_all(self) -> NDArray[Any]:
        return self.read(self.size).reshape(self._shape)


def _indptr(archive: zipfile.ZipFile, major_size: int, entries: int) -> NDArray[np.int64]:
    indptr: NDArray[np.int64] = checked_splits(_Member(archive, "indptr").read_all(), "indptr", "")
    if (len(indptr), indptr[-1]) != (major_size + 1, entries):
        raise ValueError(f"expected indptr to have {major_size + 1} items and to end at {entries}.")
    return indptr


def _entries(file: File, layout: str, shape: tuple[int, int]) -> Iterator[Entries]:
    """Yield the entries in blocks. The major axis is the rows, except in CSC."""
    major_size, minor_size = shape[::-1] if layout == "csc" else shape
    with _opened(file) as archive:
        data = _Member(archive, "data")
        names = ["row", "col"] if layout == "coo" else ["indices"]
        members = [_Member(archive, name) for name in names]
        if any(member.size != data.size for member in members):
            raise ValueError(f"expected {data.size:,} items in {names}, as in 'data'.")
        indptr = None if layout == "coo" else _indptr(archive, major_size, data.size)
        for start in range(0, data.size, _ENTRIES_PER_BLOCK):
            count = min(_ENTRIES_PER_BLOCK, data.size - start)
            if indptr is None:
                major = members[0].read_indices(count, major_size)
            else:
                major = np.arange(major_size).repeat(np.diff(indptr.clip(start, start + count)))
            minor = members[-1].read_indices(count, minor_size)
            rows, columns = (minor, major) if layout == "csc" else (major, minor)
            yield Entries(rows, columns, data.read(count))
