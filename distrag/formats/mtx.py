"""Read and write Matrix Market files.

The lines are parsed by NumPy, because SciPy's reader cannot read part of a file, and silently reads
``1,5`` as 1.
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

from distrag.arrays import CSR
from distrag.arrays.methods.sparse.backend import require_sparse
from distrag.arrays.steps.sparse.construction import MAX_COLUMNS
from distrag.formats.atomic_output import writing
from distrag.formats.compression import is_compressed
from distrag.formats.files import File, Location, local_path, naming_errors
from distrag.formats.sparse_shapes import require_rows_in_proportion
from distrag.formats.whole_numbers import FLOAT64, as_floats, require_no_overflow
from distrag.formats.writer_input import parts_of
from distrag.graph import CSRCollection
from distrag.graph.shuffle.coo_to_csr import CooMatrix, Entries
from distrag.kernels.gather import lengths_to_splits
from distrag.kernels.integers import exact_limit

_DTYPES = {
    b"real": "float64",
    b"double": "float64",
    b"pattern": "float64",
    b"integer": "int64",
    b"unsigned-integer": "uint64",
    b"complex": "complex128",
}
_SIGNS = {b"general": 0, b"symmetric": 1, b"hermitian": 1, b"skew-symmetric": -1}
_BANNER = re.compile(
    rb"%%+matrixmarket\s+matrix\s+(coordinate|array)\s+(%b)\s+(%b)\s*"
    % (b"|".join(_DTYPES), b"|".join(_SIGNS))
)
_SIZE_LINE = re.compile(rb"\d{1,19}(\s+\d{1,19})+")
_ENTRY_LINE = re.compile(rb"^[ \t]*[^%\s]", re.MULTILINE)
_HEADER = re.compile(rb"(?:%.*\n)+.*\n")
_BLOCK_BYTES = 32 << 20
_MAX_LINE_BYTES = 1 << 20
_LINES_PER_WRITE = 1 << 20


def read_mtx(
    path: Location,
    *,
    transpose: bool = False,
    npartitions: int | None = None,
    partition_size: int | str | None = None,
) -> CSRCollection:
    """Read a ``.mtx`` file as a lazy sparse matrix, with the same values and dtype as SciPy.

    The entries may come in any order, so this call reads the whole file once to count them by row.
    If they fill more than one partition, later computations sort them through temporary files in
    ``distrag.scratch``.

    Parameters
    ----------
    path
        The file, which may end in ``.gz``, ``.bz2`` or ``.xz``.
    transpose
        Whether the file's columns become rows, as the cells of a 10x Genomics matrix should.
    npartitions, partition_size
        The number of partitions, or the size of each. Give at most one.
    """
    source = _Source.of(file := File.at(path), transpose)
    is_splittable = not (source.is_dense or is_compressed(file.path))
    starts = range(source.start, file.size, _BLOCK_BYTES)[1:] if is_splittable else ()
    spans: Iterator[Any] = itertools.pairwise([source.start, *starts, math.inf])
    streams = [functools.partial(source.entries, *span) for span in spans]
    with naming_errors(file.path):
        shape = source.shape[::-1] if transpose else source.shape
        require_rows_in_proportion(shape[0], source.lines * (2 if source.sign else 1))
        matrix = CooMatrix("read-mtx", source, shape, np.dtype(_DTYPES[source.field]), streams)
    marks, before, lines = matrix.count()
    if lines != source.lines:
        raise ValueError(
            f"{file.path} declares {source.lines:,} entries and has {lines:,}. It may be cut short."
        )
    plan = matrix.plan(marks, before, npartitions=npartitions, partition_size=partition_size)
    return CSRCollection(plan)


def write_mtx(matrix: CSR | CSRCollection, path: Location) -> None:
    """Write a sparse matrix as a ``.mtx`` file.

    The file is compressed if `path` ends in ``.gz``, ``.bz2`` or ``.xz``. The format cannot hold
    attributes. If a file is replaced, its header's comments are kept. The partitions are computed
    in order and written by this process. If their sizes are unknown, the collection is first
    computed once to count its rows and entries.
    """
    from scipy.io import mmwrite  # slow to import
    from scipy.sparse import coo_array

    require_sparse(matrix)
    matrix = matrix.resolve_sizes() if isinstance(matrix, CSRCollection) else matrix
    integer_field = b"unsigned-integer" if matrix.dtype == np.uint64 else b"integer"
    field = b"real" if matrix.dtype.kind == "f" else integer_field
    comments = _existing_comments(path)
    with writing(path) as file:
        file.write(b"%%%%MatrixMarket matrix coordinate %b general\n" % field)
        file.writelines(comments)
        file.write(b"%d %d %d\n" % (len(matrix), matrix._width, matrix.nnz))
        first = 0
        for part in parts_of(matrix):
            rows = first + np.arange(len(part)).repeat(np.diff(part.indptr))
            for at in range(0, part.nnz, _LINES_PER_WRITE):
                span, text = slice(at, at + _LINES_PER_WRITE), io.BytesIO()
                # Widened, so that a float32 is read back as the same number.
                entries = part.data[span].astype(_DTYPES[field]), (rows[span], part.indices[span])
                mmwrite(text, coo_array(entries, shape=matrix.shape), symmetry="general")
                file.write(_HEADER.sub(b"", text.getvalue(), 1))
            first += len(part)


def _existing_comments(path: Location) -> list[bytes]:
    """Return the comment lines of a Matrix Market file, if there is one at `path`."""
    if not local_path(path).is_file():
        return []
    try:
        source = _Source.of(File.at(path), transpose=False)
    except (OSError, ValueError):
        return []
    with _opened(source.file) as stream:
        lines = stream.read(source.start).split(b"\n")
    comments = [line.strip() + b"\n" for line in lines if b"%" in line[:4] and line.strip(b"% \r")]
    return comments[1:]  # the first is the banner


@dataclass(frozen=True)
class _Source:
    """A Matrix Market file and its parsed header."""

    file: File
    field: bytes
    """The header's name for the type of the values, such as ``real``."""
    sign: int
    """The factor from an entry to its mirror image across the diagonal; 0 if there is none."""
    is_dense: bool
    shape: tuple[int, int]
    lines: int
    """The number of lines with entries that the header declares."""
    start: int
    """The byte offset at which the header ends."""
    transpose: bool

    @classmethod
    def of(cls, file: File, transpose: bool) -> _Source:
        """Parse the header. Raise ValueError if it is malformed or describes no possible matrix."""
        with _opened(file) as stream:
            lines = iter(functools.partial(stream.readline, _MAX_LINE_BYTES), b"")
            nonblank = filter(None, (line.removeprefix(codecs.BOM_UTF8).strip() for line in lines))
            if not (banner := _BANNER.fullmatch((line := next(nonblank, b"")).lower())):
                if b"\r" in line and line.startswith(b"%%") and b"\0" not in line:
                    raise ValueError("expected line feeds, got lines that end in carriage returns.")
                raise ValueError(
                    "expected a first line such as '%%MatrixMarket matrix coordinate real general'"
                    f" in UTF-8, got {line[:70]!r}."
                )
            is_dense, sign = banner[1] == b"array", _SIGNS[banner[3]]
            line = next((line for line in nonblank if not line.startswith(b"%")), b"")
            sizes = list(map(int, line.split())) if _SIZE_LINE.fullmatch(line) else []
            if len(sizes) != (2 if is_dense else 3) or max(sizes) > MAX_COLUMNS:
                wanted = "rows and columns" if is_dense else "rows, columns and entries"
                raise ValueError(f"expected the numbers of {wanted}, got {line[:70]!r}.")
            rows, columns, count = sizes[0], sizes[1], sizes[-1]
            if (sign and rows != columns) or (is_dense and banner[2] == b"pattern"):
                raise ValueError(f"no matrix of {rows} by {columns} is {banner[0].decode()!r}.")
            if is_dense:
                # Symmetric files hold the lower triangle; skew-symmetric ones omit the diagonal.
                count = rows * (rows + sign) // 2 if sign else rows * columns
                if count > MAX_COLUMNS or (count > file.size and not is_compressed(file.path)):
                    raise ValueError(f"the file is too short for {rows} by {columns} values.")
            if sign < 0 and banner[2] == b"unsigned-integer":
                raise ValueError("no skew-symmetric matrix is unsigned. Declare it as 'integer'.")
            start = stream.tell()
        return cls(file, banner[2], sign, is_dense, (rows, columns), count, start, transpose)

    def entries(self, start: int, stop: float) -> Iterator[Entries]:
        """Yield, in blocks, the entries on the lines that begin between two byte offsets."""
        with _opened(self.file) as stream:
            stream.seek(start - 1)
            _rest_of_line(stream)  # a line that began earlier belongs to the previous range
            before = 0
            while (offset := stream.tell()) < stop:
                block = stream.read(int(min(_BLOCK_BYTES, stop - offset)) - 1)
                if not (block := block + _rest_of_line(stream)):
                    break
                table = self._parse_or_explain(block, offset)
                rows, columns, values = self._coordinates(table, before)
                before += len(table)
                if self.sign:
                    off = rows != columns  # the entries off the diagonal
                    rows, columns = np.append(rows, columns[off]), np.append(columns, rows[off])
                    mirrored = values[off] if self.sign > 0 else -values[off]
                    values = np.append(values, mirrored)
                rows, columns = (columns, rows) if self.transpose else (rows, columns)
                yield Entries(rows, columns, values, len(table))

    def _parse_or_explain(self, block: bytes, offset: int) -> NDArray[Any]:
        """Parse a block of lines. If that fails, bisect the block to report the first bad line."""
        try:
            table = self._parse(block)
        except ValueError:
            if len(lines := block.split(b"\n")) > 1:
                half = b"\n".join(lines[: len(lines) // 2])
                self._parse_or_explain(half, offset)
                self._parse_or_explain(block[len(half) + 1 :], offset + len(half) + 1)
        else:
            if self.field in (b"real", b"double"):
                _require_exact(table["value"], block)
            return table
        place = "a row from 1 to {}, a column from 1 to {} and ".format(*self.shape)
        value = "nothing else" if self.field == b"pattern" else f"one {self.field.decode()} value"
        raise ValueError(
            f"expected {'' if self.is_dense else place}{value} on the line at offset {offset}, "
            f"with only spaces between, got {block[:70]!r}."
        )

    def _parse(self, block: bytes) -> NDArray[Any]:
        """Return a structured array with a record for each line, or raise ValueError."""
        fields: list[Any] = [] if self.is_dense else [("cell", "int64", (2,))]
        if self.field != b"pattern":
            fields.append(("value", _DTYPES[self.field], ()))
        if not _ENTRY_LINE.search(block):
            return np.empty(0, fields)
        table = np.loadtxt(io.BytesIO(block), fields, comments="%", ndmin=1, encoding="latin-1")
        if not self.is_dense and ((table["cell"] < 1) | (table["cell"] > self.shape)).any():
            raise ValueError
        return table

    def _coordinates(self, table: NDArray[Any], before: int) -> tuple[NDArray[Any], ...]:
        """Return the 0-based rows, columns and values of lines that follow `before` others."""
        values = np.ones(len(table)) if self.field == b"pattern" else table["value"]
        if not self.is_dense:
            return *(table["cell"] - 1).T, values
        # A dense file lists its values column by column. If it is symmetric, each column starts at
        # the diagonal; if it is skew-symmetric, just below.
        kept = np.flatnonzero(values[: max(self.lines - before, 0)])
        if not self.sign:
            columns, rows = np.divmod(before + kept, max(self.shape[0], 1))
            return rows, columns, values[kept]
        # The lines read so far cannot reach more columns than there are such lines.
        reached = min(self.shape[1], before + len(values))
        first_rows = np.arange(reached) + (1 if self.sign < 0 else 0)
        starts = lengths_to_splits(self.shape[0] - first_rows)
        columns = np.searchsorted(starts, before + kept, side="right") - 1
        return before + kept - starts[columns] + first_rows[columns], columns, values[kept]


def _require_exact(values: NDArray[np.float64], block: bytes) -> None:
    """Raise ValueError if parsing `block` as float64 has rounded a whole number, or overflowed."""
    if not (np.abs(values) >= exact_limit(FLOAT64)).any():
        return
    lines = (line.partition(b"%")[0].split() for line in block.split(b"\n"))
    words = [fields[-1] for fields in lines if fields]
    require_no_overflow(values, words)
    try:
        as_floats(values, FLOAT64, words)
    except ValueError as error:
        raise ValueError(
            f"{error} Declare the matrix as 'integer', or write the number with an exponent."
        ) from None


@contextlib.contextmanager
def _opened(file: File) -> Iterator[Any]:
    with file.open() as stream, naming_errors(file.path):
        yield stream


def _rest_of_line(stream: Any) -> bytes:
    if len(rest := stream.readline(_MAX_LINE_BYTES)) == _MAX_LINE_BYTES:
        raise ValueError(f"expected a line feed before offset {stream.tell()}.")
    return bytes(rest)
