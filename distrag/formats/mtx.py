"""Matrix Market files.

NumPy parses their lines. SciPy's reader cannot take part of a file, and reads ``1,5`` as 1.
"""

from __future__ import annotations

import codecs
import contextlib
import functools
import io
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.methods.sparse.backend import require_sparse
from distrag.arrays.steps.sparse.construction import MAX_COLUMNS
from distrag.formats.atomic_output import writing
from distrag.formats.compression import is_compressed
from distrag.formats.files import File, Location, local_path, naming_file
from distrag.formats.sparse_shapes import require_rows_in_proportion
from distrag.formats.whole_numbers import FLOAT64, converted
from distrag.formats.writer_input import parts_of
from distrag.graph import CSRCollection
from distrag.graph.shuffle.coo_to_csr import CooMatrix, Entries
from distrag.kernels.gather import lengths_to_splits
from distrag.kernels.integers import exact_limit

_FIELDS = {
    b"real": "float64",
    b"double": "float64",
    b"pattern": "float64",
    b"integer": "int64",
    b"unsigned-integer": "uint64",
    b"complex": "complex128",
}
_MIRRORS = {b"general": 0, b"symmetric": 1, b"hermitian": 1, b"skew-symmetric": -1}
_BANNER = re.compile(
    rb"%%+matrixmarket\s+matrix\s+(coordinate|array)\s+(%b)\s+(%b)\s*"
    % (b"|".join(_FIELDS), b"|".join(_MIRRORS))
)
_ENTRY_LINE = re.compile(rb"^[ \t]*[^%\s]", re.MULTILINE)
_HEADER = re.compile(rb"(?:%.*\n)+.*\n")
_BLOCK_BYTES = 32 << 20
_LONGEST_LINE = 1 << 20
_LINES_IN_A_WRITE = 1 << 20


def read_mtx(
    path: Location,
    *,
    transpose: bool = False,
    npartitions: int | None = None,
    partition_size: int | str | None = None,
) -> CSRCollection:
    """Read a ``.mtx`` file, with the values and the type that SciPy gives it.

    The entries may come in any order, so this call passes over the file to count each row's. A job
    on more than one partition's worth of them sorts them through ``distrag.scratch``.

    Parameters
    ----------
    path
        The file, which may end in ``.gz``, ``.bz2`` or ``.xz``.
    transpose
        Whether its columns become the rows, as the cells of a 10x Genomics matrix should.
    npartitions, partition_size
        How to cut the rows.
    """
    source = _Source.of(file := File.at(path), transpose)
    is_splittable = not (source.is_dense or is_compressed(file.path))
    starts = range(source.start, file.size, _BLOCK_BYTES)[1:] if is_splittable else ()
    spans: Iterator[Any] = itertools.pairwise([source.start, *starts, math.inf])
    streams = [functools.partial(source.entries, *span) for span in spans]
    with naming_file(file.path):
        shape = source.shape[::-1] if transpose else source.shape
        require_rows_in_proportion(shape[0], source.lines * (2 if source.mirror else 1))
        matrix = CooMatrix("read-mtx", source, shape, np.dtype(_FIELDS[source.field]), streams)
    marks, before, lines = matrix.count()
    if lines != source.lines:
        raise ValueError(
            f"{file.path} declares {source.lines:,} entries and has {lines:,}. It may be cut short."
        )
    return CSRCollection(
        matrix.plan(marks, before, npartitions=npartitions, partition_size=partition_size)
    )


def write_mtx(matrix: Any, path: Location) -> None:
    """Write the values, compressed if `path` ends in ``.gz``, ``.bz2`` or ``.xz``.

    The format has no attributes. A file that is replaced keeps the comments in its header. The
    partitions pass through this process in turn, after a pass for any sizes that are unknown.
    """
    from scipy.io import mmwrite  # slow to import
    from scipy.sparse import coo_array

    require_sparse(matrix)
    matrix = matrix.resolve_sizes() if matrix._is_lazy else matrix
    field = {"f": b"real", "u": b"unsigned-integer"}.get(matrix.dtype.kind, b"integer")
    field = b"integer" if matrix.dtype.kind == "u" and matrix.dtype.itemsize < 8 else field
    comments = _comments_of_old(path)
    with writing(path) as file:
        file.write(b"%%%%MatrixMarket matrix coordinate %b general\n" % field)
        file.writelines(comments)
        file.write(b"%d %d %d\n" % (*matrix.shape, matrix.nnz))
        first = 0
        for part in parts_of(matrix):
            rows = first + np.arange(len(part)).repeat(np.diff(part.indptr))
            for at in range(0, part.nnz, _LINES_IN_A_WRITE):
                own, text = slice(at, at + _LINES_IN_A_WRITE), io.BytesIO()
                # Widened, so that a float32 is read back as the same number.
                entries = part.data[own].astype(_FIELDS[field]), (rows[own], part.indices[own])
                mmwrite(text, coo_array(entries, shape=matrix.shape), symmetry="general")
                file.write(_HEADER.sub(b"", text.getvalue(), 1))
            first += len(part)


def _comments_of_old(path: Location) -> list[bytes]:
    """Return the comment lines of a Matrix Market file, if there is one at `path`."""
    if not local_path(path).is_file():
        return []
    try:
        source = _Source.of(File.at(path), transpose=False)
    except (OSError, ValueError):
        return []
    with _opened(source.file) as stream:
        lines = stream.read(source.start).split(b"\n")
    return [line.strip() + b"\n" for line in lines if b"%" in line[:4] and line.strip(b"% \r")][1:]


@dataclass(frozen=True)
class _Source:
    """A file, and what its header says."""

    file: File
    field: bytes
    mirror: int
    """What an entry is multiplied by across the diagonal."""
    is_dense: bool
    shape: tuple[int, int]
    lines: int
    start: int
    transpose: bool

    @classmethod
    def of(cls, file: File, transpose: bool) -> _Source:
        with _opened(file) as stream:
            lines = iter(functools.partial(stream.readline, _LONGEST_LINE), b"")
            filled = filter(None, (line.removeprefix(codecs.BOM_UTF8).strip() for line in lines))
            if not (banner := _BANNER.fullmatch((line := next(filled, b"")).lower())):
                if b"\r" in line and line.startswith(b"%%") and b"\0" not in line:
                    raise ValueError("expected line feeds, got lines that end in carriage returns.")
                raise ValueError(
                    "expected a first line such as '%%MatrixMarket matrix coordinate real general'"
                    f" in UTF-8, got {line[:70]!r}."
                )
            is_dense, mirror = banner[1] == b"array", _MIRRORS[banner[3]]
            line = next((line for line in filled if not line.startswith(b"%")), b"")
            sizes = [
                int(word) if word.isdigit() and len(word) < 20 else -1 for word in line.split()
            ]
            if len(sizes) != 3 - is_dense or min(sizes) < 0 or max(sizes) > MAX_COLUMNS:
                wanted = "rows and columns" if is_dense else "rows, columns and entries"
                raise ValueError(f"expected the numbers of {wanted}, got {line[:70]!r}.")
            rows, columns, *count = sizes
            if (mirror and rows != columns) or (is_dense and banner[2] == b"pattern"):
                raise ValueError(f"no matrix of {rows} by {columns} is {banner[0].decode()!r}.")
            count.append(rows * (rows + mirror) // 2 if mirror else rows * columns)
            if is_dense and (count[0] > MAX_COLUMNS or _is_too_short(file, count[0])):
                raise ValueError(f"the file is too short for {rows} by {columns} values.")
            if mirror < 0 and banner[2] == b"unsigned-integer":
                raise ValueError("no skew-symmetric matrix is unsigned. Declare it as 'integer'.")
            start = stream.tell()
        return cls(file, banner[2], mirror, is_dense, (rows, columns), count[0], start, transpose)

    def entries(self, start: int, stop: float) -> Iterator[Entries]:
        """Yield those on the lines that begin between two offsets."""
        with _opened(self.file) as stream:
            stream.seek(start - 1)
            _rest_of_line(stream)
            before = 0
            while (offset := stream.tell()) < stop and (
                block := stream.read(int(min(_BLOCK_BYTES, stop - offset)) - 1)
                + _rest_of_line(stream)
            ):
                table = self._checked(block, offset)
                rows, columns, values = self._placed(table, before)
                before += len(table)
                if self.mirror:
                    is_off = rows != columns
                    values = np.append(
                        values, values[is_off] if self.mirror > 0 else -values[is_off]
                    )
                    rows, columns = (
                        np.append(rows, columns[is_off]),
                        np.append(columns, rows[is_off]),
                    )
                rows, columns = (columns, rows) if self.transpose else (rows, columns)
                yield Entries(rows, columns, values, len(table))

    def _checked(self, block: bytes, offset: int) -> NDArray[Any]:
        """Parse lines. If that fails, halve them until the bad one is alone."""
        try:
            table = self._parsed(block)
        except ValueError:
            if len(lines := block.split(b"\n")) > 1:
                half = b"\n".join(lines[: len(lines) // 2])
                self._checked(half, offset)
                self._checked(block[len(half) + 1 :], offset + len(half) + 1)
        else:
            if self.field in (b"real", b"double"):
                _require_exact(table["value"], block)
            return table
        place = "a row from 1 to {}, a column from 1 to {} and ".format(*self.shape)
        value = {b"pattern": "nothing else"}.get(self.field, f"one {self.field.decode()} value")
        raise ValueError(
            f"expected {'' if self.is_dense else place}{value} on the line at offset {offset}, "
            f"with only spaces between, got {block[:70]!r}."
        )

    def _parsed(self, block: bytes) -> NDArray[Any]:
        fields: list[Any] = [] if self.is_dense else [("cell", "int64", (2,))]
        if self.field != b"pattern":
            fields.append(("value", _FIELDS[self.field], ()))
        if not _ENTRY_LINE.search(block):
            return np.empty(0, fields)
        table = np.loadtxt(io.BytesIO(block), fields, comments="%", ndmin=1, encoding="latin-1")
        if not self.is_dense and ((table["cell"] < 1) | (table["cell"] > self.shape)).any():
            raise ValueError
        return table

    def _placed(self, table: NDArray[Any], before: int) -> tuple[NDArray[Any], ...]:
        values = np.ones(len(table)) if self.field == b"pattern" else table["value"]
        if not self.is_dense:
            return *(table["cell"] - 1).T, values
        # A dense file lists each column in turn, or its part from the diagonal down.
        kept = np.flatnonzero(values[: max(self.lines - before, 0)])
        if not self.mirror:
            columns, rows = np.divmod(before + kept, max(self.shape[0], 1))
            return rows, columns, values[kept]
        # Each column but the last has a line, so those that are yet to come need no place here.
        firsts = np.arange(min(self.shape[1], before + len(values))) + (self.mirror < 0)
        starts = lengths_to_splits(self.shape[0] - firsts)
        columns = np.searchsorted(starts, before + kept, side="right") - 1
        return before + kept - starts[columns] + firsts[columns], columns, values[kept]


def _is_too_short(file: File, lines: int) -> bool:
    return lines > file.size and not is_compressed(file.path)


def _require_exact(values: NDArray[np.float64], block: bytes) -> None:
    """Refuse text that float64 has rounded from a whole number, or has made infinite."""
    if not (np.abs(values) >= exact_limit(FLOAT64)).any():
        return
    words = [own[-1] for line in block.split(b"\n") if (own := line.partition(b"%")[0].split())]
    for at in np.flatnonzero(np.isinf(values)):
        if b"inf" not in words[at].lower():
            raise ValueError(f"{words[at][:40]!r} is too large for float64.")
    try:
        converted(values, FLOAT64, words)
    except ValueError as error:
        raise ValueError(
            f"{error} Declare the matrix as 'integer', or write the number with an exponent."
        ) from None


@contextlib.contextmanager
def _opened(file: File) -> Iterator[Any]:
    with file.open() as stream, naming_file(file.path):
        yield stream


def _rest_of_line(stream: Any) -> bytes:
    if len(rest := stream.readline(_LONGEST_LINE)) == _LONGEST_LINE:
        raise ValueError(f"expected a line feed before offset {stream.tell()}.")
    return bytes(rest)
