"""Archives and script files as lazy collections."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from distrag.arrays import (
    CSR,
    Chunk,
    KaldiCodec,
    Ragged,
    Schema,
    assemble,
    empty_chunk,
    join,
)
from distrag.arrays.core.schema import TEXT
from distrag.arrays.core.validation import at_least, one_of
from distrag.device import phase
from distrag.formats.files import Location
from distrag.formats.kaldi.frameless import frameless_attrs
from distrag.formats.kaldi.locations import Entry, entries_in, files_named
from distrag.formats.kaldi.records import (
    INTEGERS,
    KINDS,
    MATRIX,
    POSTERIOR,
    SPARSE,
    Archive,
    KaldiObject,
)
from distrag.formats.lines import TextFile
from distrag.formats.whole_numbers import FLOAT32, converted, type_needed
from distrag.graph.collections.base import collection_of
from distrag.graph.plans.base import FromRecipes, Plan, Sizes, kaldi_codes
from distrag.graph.plans.blockwise import InPartition
from distrag.graph.plans.repartition import choose_divisions
from distrag.graph.plans.selection import Selection, numbers_of
from distrag.graph.runtime import config
from distrag.graph.runtime.calls import Call, Fusion, identity
from distrag.kernels.gather import lengths_to_splits
from distrag.store import Depth

_SAMPLED_ENTRIES = 16


def read_kaldi(
    path: Location | Sequence[Location],
    *,
    kind: str | None = None,
    dtype: DTypeLike | None = None,
    columns: int | None = None,
    npartitions: int | None = None,
    partition_size: int | str | None = None,
) -> Any:
    """Read a row for each record, with its key in ``row_attrs["key"]``.

    This call scans an archive's headers, or reads a few of a script file's objects. Posteriors and
    sparse matrices are parsed in full, and give a `CSRCollection` with a row for each frame. The
    keys of those that have no frames are kept in ``row_attrs["empty_before"]`` and
    ``row_attrs["empty_after"]`` of the frames next to them, from where `write_kaldi` restores them.

    Parameters
    ----------
    path
        An ark or an scp, with or without ``ark:`` or ``scp:`` before it; a glob, whose files
        come in the order of their numbers; or a list.
    kind
        ``"matrix"``, ``"vector"``, ``"integers"``, ``"posterior"`` or ``"sparse"``. It is needed
        for binary integers and posteriors, and for text in brackets on one line.
    dtype
        float32 or float64 for floats, and int32 or int64 for integers. The default is the narrower
        one, unless the scan meets a double, or a whole number that needs the wider one. A type that
        would round a whole number is an error.
    columns
        The width of posteriors, whose default is their highest id and one, or of sparse matrices.
    npartitions, partition_size
        How to cut the records. The size counts decoded values.
    """
    given = [path] if isinstance(path, str | os.PathLike) else list(path)
    if not (files := [file for own in given for file in files_named(own)]):
        raise ValueError("Expected one or more files, got none.")
    scan = _Scan(None if kind is None else one_of(KINDS, kind, "kind"))
    for file, is_script in files:
        (scan.add_script if is_script else scan.add_archive)(file)
    reader = scan.reader(path, dtype, columns)
    rows, items = (lengths_to_splits(sizes) for sizes in (scan.rows, scan.items))
    offsets = reader.schema.nbytes(rows, items)
    cutting = {"npartitions": npartitions, "partition_size": partition_size}
    cuts = choose_divisions(np.arange(len(rows)), offsets, **cutting)  # type: ignore[arg-type]
    groups = [scan.entries[start:stop] for start, stop in itertools.pairwise(cuts)]
    source = files, sorted({repr(entry.file) for entry in scan.entries}), reader, cuts
    if reader.schema.columns is None:
        sizes = Sizes(np.diff(cuts), np.diff(items[cuts]), is_guess=any(s for _, s in files))
        lengths = None if sizes.is_guess else np.diff(items)
        return collection_of(
            _Records(source, reader, groups, sizes, lengths, scan.may_be_compressed)
        )
    sizes, recipes = Sizes(np.diff(rows[cuts]), np.diff(items[cuts])), [(reader, g) for g in groups]
    frames = collection_of(
        FromRecipes("read-kaldi", source, reader.schema, sizes, recipes, Fusion.UNLESS_SHARED)
    )
    if all(scan.rows):
        return frames
    if not any(scan.rows):
        raise ValueError(
            f"No record in {scan.entries[0].file.path} has a frame, so no row could keep its keys."
        )
    return frames.with_row_attrs(**frameless_attrs([e.key for e in scan.entries], scan.rows))


class _Scan:
    """Every record's place and size, and what they have in common."""

    def __init__(self, kind: str | None) -> None:
        self.kind, self._width, self._is_wide = kind, 0, False
        self.may_be_compressed = False
        self.entries: list[Entry] = []
        self.rows: list[int] = []
        self.items: list[int] = []

    def add_archive(self, file: TextFile) -> None:
        with Archive.opened(file) as archive:
            while archive.next_key():
                self.entries.append(Entry(archive.key, file, archive.start))
                self._measure(archive, self.entries[-1])

    def add_script(self, script: TextFile) -> None:
        entries, before = list(entries_in(script)), len(self.items)
        self._sample(entries)
        if rest := len(entries) + before - len(self.items):
            self.items += [int(np.mean(self.items[before:])) + 1] * rest
            self.rows += [1] * rest
            self.may_be_compressed |= self.kind == MATRIX
        self.entries += entries

    def reader(self, path: object, dtype: DTypeLike | None, columns: int | None) -> _Reader:
        if self.kind is None:
            raise ValueError(
                f"Expected records in {path!s:.200}, but it is empty. To allow that, give kind=."
            )
        narrow, wide = ("int32", "int64") if self.kind == INTEGERS else ("float32", "float64")
        own = wide if self._is_wide else narrow
        if dtype is not None and np.dtype(dtype) not in (narrow, wide):
            raise TypeError(
                f"Expected dtype to be {narrow} or {wide} for the kind {self.kind!r}, got {dtype}."
            )
        frame, width = (self._width,) if self.kind == MATRIX else (), None
        if self.kind in (POSTERIOR, SPARSE):
            width = self._width if columns is None else at_least(self._width, columns, "columns")
        elif columns is not None:
            raise ValueError(
                f"Expected columns only for posteriors and sparse matrices, got {columns!r} for "
                f"the kind {self.kind!r}."
            )
        schema = Schema(
            np.dtype(own if dtype is None else dtype), 1, frame, (("key", TEXT),), width
        )
        return _Reader(self.kind, schema, may_round=dtype is not None)

    def _sample(self, entries: list[Entry]) -> None:
        """Measure entries until the others can be taken as like them."""
        count = items = 0
        for file, own in itertools.groupby(entries, attrgetter("file")):
            with Archive.opened(file) as archive:
                for entry in own:
                    archive.seek(entry.key, entry.offset)
                    self._measure(archive, entry)
                    count, items = count + 1, items + self.items[-1]
                    if count >= _SAMPLED_ENTRIES and items and self.kind not in (POSTERIOR, SPARSE):
                        return

    def _measure(self, archive: Archive, entry: Entry) -> None:
        if self.kind is None and len(kinds := archive.kinds()) > 1:
            choices = " or ".join(map(repr, kinds))
            raise ValueError(f"the bytes do not tell what this is. Pass kind={choices}.")
        self.kind = self.kind or kinds[0]
        shape, data, *_ = record = archive.read(self.kind, with_data=False)
        self._is_wide = self._is_wide or self._needs_wide_type(record)
        self.may_be_compressed |= record.is_compressed
        if self.kind in (POSTERIOR, SPARSE):
            if entry.ranges:
                raise ValueError("expected no range for a sparse object.")
            rows, items, self._width = shape[0], len(data[0]), max(self._width, shape[1])
        else:
            rows = 1
            items, *width = entry.cut(np.broadcast_to(0, shape)).shape if entry.ranges else shape
            self._width = self._width or (width[0] if items and width else 0)
        self.rows.append(rows)
        self.items.append(items)

    def _needs_wide_type(self, record: KaldiObject) -> bool:
        if self.kind == INTEGERS:
            return not _fits_int32(record.data)
        if record.words is None:
            return record.is_double
        values = record.data[0] if self.kind in (POSTERIOR, SPARSE) else record.data
        return type_needed(values, record.words) != FLOAT32


@dataclass(frozen=True)
class _Reader:
    """Makes a partition of some entries."""

    kind: str
    schema: Schema
    may_round: bool

    @phase("read")
    def __call__(self, entries: Sequence[Entry], as_codes: bool = False) -> Chunk:
        if not entries:
            return (kaldi_codes if as_codes else identity)(empty_chunk(self.schema))
        rows = []
        for file, own in itertools.groupby(entries, attrgetter("file")):
            with Archive.opened(file) as archive:
                for entry in own:
                    archive.seek(entry.key, entry.offset)
                    rows.append(self._converted(archive.read(self.kind), entry))
        keys = np.array([entry.key for entry in entries])
        if self.schema.columns is None:
            return self._ragged(rows, {"key": keys}, as_codes)
        values, ids, lengths = map(np.concatenate, zip(*rows, strict=True))
        attrs = {"key": keys.repeat([len(row[2]) for row in rows])}
        shape = len(lengths), self.schema.columns
        return CSR(values, ids, lengths_to_splits(lengths), shape=shape, row_attrs=attrs)

    def _ragged(self, rows: list[Any], attrs: dict[str, Any], as_codes: bool) -> Chunk:
        """Join arrays and compressed matrices, converting those of one sort all at once."""
        is_coded = np.array([isinstance(row, bytes) for row in rows])
        nothing = empty_chunk(self.schema).values
        plain: Chunk = Ragged.from_rows(
            [nothing if isinstance(row, bytes) else row for row in rows], row_attrs=attrs
        )
        if not is_coded.any():
            return kaldi_codes(plain) if as_codes else plain
        coded: Chunk = Ragged.from_rows(
            [np.frombuffer(row, np.uint8) for row in rows if isinstance(row, bytes)]
        )
        if not as_codes:
            coded = KaldiCodec()._decode(coded.to(config.device()), self.schema.dense_shape)
            coded = coded._like(coded.values.astype(self.schema.dtype, copy=False))
        if is_coded.all():
            return coded._labelled(attrs)
        plain = (kaldi_codes(plain) if as_codes else plain)._labelled({}).to(coded.device)
        order = np.where(is_coded, len(rows) + np.cumsum(is_coded) - 1, np.arange(len(rows)))
        return join([plain, coded])._take_rows(order)._labelled(attrs)

    def _converted(self, record: KaldiObject, entry: Entry) -> Any:
        shape, data, is_double, words = record
        if is_double and self.schema.dtype != np.float64 and not self.may_round:
            raise ValueError("expected floats, like the first objects, got doubles. Pass dtype=.")
        if self.schema.columns is not None:
            return converted(data[0], self.schema.dtype, words), *data[1:]
        if words is not None:
            data = converted(data, self.schema.dtype, words)
        if entry.ranges:
            data = entry.cut(KaldiCodec().decode(data) if record.is_compressed else data)
            shape = data.shape
        if shape[0] and shape[1:] != (frame := self.schema.dense_shape):
            raise ValueError(f"expected {frame[0]} columns, like the first matrix, got {shape[1]}.")
        if isinstance(data, bytes):
            return data
        if self.kind != INTEGERS:
            return converted(data, self.schema.dtype).reshape(len(data), *self.schema.dense_shape)
        if self.schema.dtype == np.int32 and not _fits_int32(data):
            raise ValueError("a value is too large for int32. Pass dtype='int64'.")
        return data.astype(self.schema.dtype, copy=False)


def _fits_int32(values: NDArray[Any]) -> bool:
    return values.itemsize == 4 or bool((values.astype(np.int32) == values).all())


class _Records(Plan):
    """A row for each entry. Only those that are selected are read, and none for what is scanned."""

    def __init__(
        self,
        source: object,
        reader: _Reader,
        groups: list[list[Entry]],
        sizes: Sizes,
        lengths: NDArray[np.int64] | None,
        has_codes: bool,
    ) -> None:
        super().__init__("read-kaldi", source, reader.schema, sizes)
        self._reader, self._groups, self.has_codes = reader, groups, has_codes
        self._lengths = lengths

    def _make_call(self, index: int, selection: Selection) -> Call:
        entries, rest = self._groups[index], selection._replace(rows=None)
        rows = np.arange(len(entries)) if selection.rows is None else numbers_of(selection.rows)
        entries, depth = [entries[row] for row in rows], selection.unshared.depth
        if depth is Depth.ATTRS or (depth is Depth.SHAPE and self._lengths is not None):
            lengths = (
                0 * rows if self._lengths is None else self._lengths[self.divisions[index] + rows]
            )
            keys = {"key": np.array([entry.key for entry in entries], str)}
            outline = assemble(
                np.empty((lengths.sum(), 0), bool), [lengths_to_splits(lengths)], keys
            )
            return self._step(index, selection, rest.of, outline)
        as_codes = selection.as_codes and selection.depth is Depth.VALUES
        key = (self.name, self.token, index, "parsed", repr(selection.rows), as_codes)
        read = InPartition.of(self, index, self._reader, selection._replace(share=None))
        parsed = Call(key, read, (entries, as_codes), Fusion.UNLESS_SHARED)
        return self._step(index, selection, rest.of, parsed)
