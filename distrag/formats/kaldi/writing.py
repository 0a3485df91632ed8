"""Write a Kaldi archive (ark), and optionally its script file (scp)."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import CSR, Chunk, Dense, KaldiCodec, Ragged, Table
from distrag.arrays.methods.backend import refuse_table
from distrag.arrays.steps import Effect
from distrag.device import is_array, namespace
from distrag.formats.atomic_output import writing, writing_with_index
from distrag.formats.compression import format_ending, is_compressed
from distrag.formats.files import Location, local_path
from distrag.formats.kaldi.frameless import AFTER, BEFORE
from distrag.formats.kaldi.locations import SPECIFIER, offsets_into, require_plain, scripts_read
from distrag.formats.kaldi.records import BINARY, SIZED_INT, SPARSE_KINDS
from distrag.formats.lines import TextFile
from distrag.formats.whole_numbers import as_floats, format_values
from distrag.formats.writer_input import parts_of
from distrag.graph import (
    Collection,
    CSRCollection,
    DenseCollection,
    RaggedCollection,
    TableCollection,
)
from distrag.graph.plans.base import on_host
from distrag.graph.plans.encode import codes_selection, encoded
from distrag.graph.runtime import streaming

_Record: TypeAlias = tuple[Any, list[Any]]
"""A key, and the buffers that make up its object."""

KEY = re.compile(r"[^\s\x00-\x1f\x7f]{1,250}")


def write_kaldi(
    rows: Ragged | CSR | Table | Collection[Any] | TableCollection,
    ark: Location,
    scp: Location | None = None,
    *,
    compression: int | None = None,
    text: bool = False,
    kind: str | None = None,
) -> None:
    """Write each row as a record of a Kaldi archive, under its unique ``row_attrs["key"]``.

    The partitions are computed in order and written by this process. Existing files are replaced
    only once both new files are complete.

    Raises FileExistsError if replacing the ark would leave another scp pointing at the wrong
    records. The scp files in the ark's folder are checked, and any that this process has read.

    Parameters
    ----------
    rows
        Ragged rows become matrices if they have channels, and otherwise vectors of floats or
        integers. Dense rows, such as i-vectors, do likewise. In memory, give those as a table of
        one column, which holds their keys. In a sparse matrix, consecutive rows with the same key
        become one posterior.
    ark, scp
        The paths to write. An ark that ends in ``.gz``, ``.bz2`` or ``.xz`` is compressed, and
        cannot have an scp. The scp refers to the ark by its absolute path.
    compression
        One of Kaldi's compression methods, 1 to 7, for binary matrices. With method 1, matrices
        that were read compressed from an archive or a store keep their bytes.
    text
        Whether to write text, with enough digits to read each value back exactly.
    kind
        ``"sparse"`` to write a sparse matrix as ``SM`` objects instead of posteriors.
    """
    records = records_of(rows, compression=compression, text=text, kind=kind)
    target, script_path = _path_of(ark, "ark"), None if scp is None else _path_of(scp, "scp")
    if script_path and (is_compressed(target) or script_path.resolve() == target.resolve()):
        raise ValueError("Expected an scp to point into another file, which is not compressed.")
    with contextlib.ExitStack() as stack:
        if script_path:
            file, script = stack.enter_context(writing_with_index(target, script_path))
        else:
            file, script = stack.enter_context(writing(target)), None
        offsets = write_records(file, records)
        if script:
            script.writelines(f"{key} {target}:{at}\n".encode() for key, at in offsets.items())
        if target.exists():
            _require_no_stale_script(target, offsets, script_path)


def records_of(
    rows: Any, *, compression: int | None = None, text: bool = False, kind: str | None = None
) -> Iterator[_Record]:
    """Check the arguments of `write_kaldi`, and return an iterator that computes the records."""
    kind = _kind_of(rows := _as_ragged(rows), kind)
    if compression is None:
        encode = _sparse_records if kind in SPARSE_KINDS else _array_records
        return encode(rows, kind, text)
    codec = KaldiCodec(compression)
    if text or kind != "matrix":
        raise ValueError("Expected binary matrices for compression, got text or another kind.")
    return _compressed_records(rows, codec)


def write_records(file: Any, records: Iterable[_Record]) -> dict[str, int]:
    """Write an archive to a binary file, and return the offset of each key's object."""
    offsets: dict[str, int] = {}
    for key, pieces in records:
        if not KEY.fullmatch(key := str(key)):
            raise ValueError(
                f"Expected keys of 1 to 250 characters and no space, got {key!r:.200}."
            )
        if key in offsets:
            raise ValueError(
                f"Expected each key once in an archive, since a lookup finds only one record, but "
                f"{key!r} repeats. Give each record its own key with with_row_attrs."
            )
        file.write(f"{key} ".encode())
        offsets[key] = file.tell()
        file.writelines(pieces)
    return offsets


def _as_ragged(rows: Any) -> Any:
    """Return dense rows, or a table's only column, as ragged rows with their attributes."""
    if isinstance(rows, Table | TableCollection) and len(rows.columns) == 1:
        column = rows[rows.columns[0]]
        rows = _as_lists(Dense(column, row_attrs=rows.row_attrs)) if is_array(column) else column
    return rows._apply(Effect.ROWWISE, _as_lists) if isinstance(rows, DenseCollection) else rows


def _as_lists(chunk: Chunk) -> Chunk:
    """Make axis 1 of dense rows ragged. A single number becomes a list of one."""
    count, size, *frame = chunk.values.shape if chunk.ndim > 1 else (len(chunk), 1)
    splits = size * namespace(chunk.values).arange(count + 1)
    return chunk._like(chunk.values.reshape(count * size, *frame), [splits])


def _require_no_stale_script(ark: Path, offsets: dict[str, int], rewritten: Path | None) -> None:
    """Raise FileExistsError if an scp points into `ark` and disagrees with its new `offsets`.

    `rewritten` is the scp that is being replaced along with the ark.
    """
    siblings = [path for path in ark.parent.iterdir() if format_ending(path) == ".scp"]
    read = scripts_read.get(ark.resolve(), set())
    for path in sorted({*siblings, *read}):
        if rewritten and path.resolve() == rewritten.resolve():
            continue
        if not path.is_file() or not os.access(path, os.R_OK):
            continue
        try:
            with (script := TextFile.at(path)).open() as stream:
                # Most scp files are for other arks. Searching is much faster than parsing.
                may_point_into_it = path in read or os.fsencode(ark.name) in stream.read()
            entries = offsets_into(ark, script) if may_point_into_it else ()
            is_stale = any(offsets.get(key) != offset for key, offset in entries)
        except ValueError:  # it cannot be decompressed
            continue
        if is_stale:
            raise FileExistsError(
                f"{path} points into {ark}, and would give the wrong records from the new one. "
                "Rewrite it with scp=, remove it first, or write the ark to another path."
            )


def _kind_of(rows: Any, kind: str | None) -> str:
    """Return the kind of object to write, or raise if Kaldi cannot hold the rows as `kind`."""
    refuse_table(rows)
    if not isinstance(rows, Ragged | RaggedCollection | CSR | CSRCollection):
        raise TypeError(
            f"Expected ragged rows or a sparse matrix, got {type(rows).__name__}. Give an array "
            "its keys with dr.table({'values': array}).with_row_attrs(key=keys)."
        )
    schema = rows._schema
    if "key" not in (names := list(rows.row_attrs)):
        raise KeyError(f"An archive needs the attribute 'key', but the rows have {names}.")
    if schema.columns is not None:
        kinds: tuple[str, ...] = SPARSE_KINDS if schema.columns < 2**31 else ()
    elif schema.ragged_axes > 1 or schema.dtype.kind == "c" or len(schema.dense_shape) > 1:
        kinds = ()
    else:
        flat_kind = "vector" if schema.dtype.kind == "f" else "integers"
        kinds = ("matrix",) if schema.dense_shape else (flat_kind,)
    if not kinds or kind not in (None, *kinds):
        raise ValueError(f"Expected rows that Kaldi has {kind or 'a kind'} for, got {rows!r}.")
    return kind or kinds[0]


def _path_of(given: Location, role: str) -> Path:
    """Return the path of the `role` "ark" or "scp". Kaldi's pipes and options are refused."""
    require_plain(text := os.fspath(given).removeprefix(f"{role}:"))
    if SPECIFIER.match(text) or format_ending(text) == {"ark": ".scp", "scp": ".ark"}[role]:
        raise ValueError(
            f"Expected the path of an {role}, got {given!r}. Pass the ark, scp= and text= as "
            "separate arguments."
        )
    return local_path(text)


def _array_records(source: Any, kind: str, text: bool) -> Iterator[_Record]:
    for part in parts_of(source):
        rows: Any = part._like(_in_kaldi_dtype(part.values, may_be_integers=kind == "integers"))
        for key, row in zip(part.row_attrs["key"], rows, strict=True):
            yield key, [_text(row)] if text else _binary(row)


def _compressed_records(rows: Any, codec: KaldiCodec) -> Iterator[_Record]:
    if rows._is_lazy and (selection := codes_selection(rows._plan, codec)):
        calls = rows._plan.each("host", on_host, selection)
        parts = streaming.results_in_order(calls, prefetch=2)
    else:
        parts = parts_of(rows._apply(Effect.ROWWISE, encoded, codec=codec, where="an archive"))
    nothing = np.empty((0, 0), np.float32)
    empty_codes = codec.encode(nothing).tobytes()
    for part in parts:
        for key, codes in zip(part.row_attrs["key"], part, strict=True):
            # Kaldi cannot read past an empty matrix that it has compressed.
            yield key, _binary(nothing) if codes.data == empty_codes else [BINARY, codes]


def _in_kaldi_dtype(values: NDArray[Any], may_be_integers: bool) -> NDArray[Any]:
    """Convert values to float32, float64 or int32. Raise ValueError if that would change one."""
    if values.dtype.kind == "f" or not may_be_integers:
        try:
            return as_floats(values, np.result_type(values.dtype, np.float32))
        except ValueError as error:
            remedy = "Round them with astype, or write Parquet."
            raise ValueError(f"Kaldi's matrices are floats, and {error} {remedy}") from None
    if ((narrow := values.astype(np.int32)) != values).any():
        raise ValueError(
            f"Expected integers that Kaldi's dtype int32 holds, got {values[narrow != values][0]}. "
            "To write them as floats, convert them with astype('float64')."
        )
    return narrow


def _pack_integers(*integers: int) -> bytes:
    return b"".join(struct.pack("<bi", 4, number) for number in integers)


def _binary(row: NDArray[Any]) -> list[Any]:
    if row.dtype.kind == "i":
        integers = np.empty(len(row), SIZED_INT)
        integers["size"], integers["value"] = 4, row
        return [BINARY, _pack_integers(len(row)), integers.tobytes()]
    shape = row.shape if row.size else (0,) * row.ndim
    token = f"{'D' if row.itemsize == 8 else 'F'}{'M' if row.ndim == 2 else 'V'} ".encode()
    return [BINARY, token, _pack_integers(*shape), row.tobytes()]


def _spaced(words: Iterable[str]) -> str:
    return "".join(f"{word} " for word in words)


def _text(row: NDArray[Any]) -> bytes:
    if row.dtype.kind == "i":
        return f"{_spaced(format_values(row))}\n".encode()
    if row.ndim == 1 or not row.size:
        return f" [ {_spaced(format_values(row.ravel()))}]\n".encode()
    lines = "".join(f"\n  {_spaced(words)}" for words in format_values(row))
    return f" [{lines}]\n".encode()


def _text_frame(ids: NDArray[Any], weights: NDArray[Any], width: int | None) -> bytes:
    head = "" if width is None else f"dim={width} "
    pairs = map("{} {}".format, ids, format_values(weights))
    return f"{head}[ {_spaced(pairs)}] ".encode()


def _binary_frame(ids: NDArray[Any], weights: NDArray[Any], width: int | None) -> bytes:
    head, size = b"" if width is None else b"SV " + _pack_integers(width), bytes([weights.itemsize])
    entries = (_pack_integers(i) + size + w.tobytes() for i, w in zip(ids, weights, strict=True))
    return b"".join([head, _pack_integers(len(ids)), *entries])


def _frames(parts: Iterable[CSR], kind: str, text: bool) -> Iterator[tuple[Any, bytes, str, str]]:
    """Yield each row's key, its bytes, and the keys of the empty records before and after it."""
    encode = _text_frame if text else _binary_frame
    for part in parts:
        weights = _in_kaldi_dtype(part.data, may_be_integers=False)
        width = part.shape[1] if kind == "sparse" else None  # a posterior stores no width
        contents = (
            encode(part.indices[start:stop], weights[start:stop], width)
            for start, stop in itertools.pairwise(part.indptr)
        )
        empties = (part.row_attrs.get(name, [""] * len(part)) for name in (BEFORE, AFTER))
        yield from zip(part.row_attrs["key"], contents, *empties, strict=True)


def _sparse_records(source: Any, kind: str, text: bool) -> Iterator[_Record]:
    """Yield a record for each run of rows with one key, and restore the records without frames."""

    def record(rows: Sequence[bytes]) -> list[Any]:
        if text:
            return [f"rows={len(rows)} ".encode() if kind == "sparse" else b"", *rows, b"\n"]
        return [BINARY, b"SM " if kind == "sparse" else b"", _pack_integers(len(rows)), *rows]

    for key, frames in itertools.groupby(_frames(parts_of(source), kind, text), itemgetter(0)):
        _, rows, before, after = zip(*frames, strict=True)
        yield from ((empty, record([])) for empty in " ".join(before).split())
        yield key, record(rows)
        yield from ((empty, record([])) for empty in " ".join(after).split())
