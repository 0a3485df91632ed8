"""Writing an archive, and its script file."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import CSR, KaldiCodec, Ragged
from distrag.arrays.steps import Effect
from distrag.formats.atomic_output import writing, writing_with_index
from distrag.formats.compression import format_ending, is_compressed
from distrag.formats.files import Location, local_path
from distrag.formats.kaldi.frameless import AFTER, BEFORE
from distrag.formats.kaldi.locations import SPECIFIER, offsets_into, require_plain, scripts_read
from distrag.formats.kaldi.records import (
    BINARY,
    INTEGERS,
    MATRIX,
    POSTERIOR,
    SIZED_INT,
    SPARSE,
    VECTOR,
)
from distrag.formats.lines import TextFile
from distrag.formats.whole_numbers import as_words, converted
from distrag.formats.writer_input import parts_of
from distrag.graph import CSRCollection, RaggedCollection
from distrag.graph.plans.base import on_host
from distrag.graph.plans.encode import encoded, keeps_codes
from distrag.graph.plans.selection import AS_CODES
from distrag.graph.runtime import streaming

_KEY = re.compile(r"[^\s\x00-\x1f\x7f]{1,250}")


def write_kaldi(
    rows: Any,
    ark: Location,
    scp: Location | None = None,
    *,
    compression: int | None = None,
    text: bool = False,
    kind: str | None = None,
) -> None:
    """Write a record for each row, under its ``row_attrs["key"]``, which must not repeat.

    The partitions pass through this process in turn. Old files are replaced once both new ones are
    whole. An ark is not replaced if that would leave another scp pointing at the wrong records: one
    in its folder, or one that this process has read.

    Parameters
    ----------
    rows
        Ragged rows give matrices if they have channels, and else vectors of floats or integers. In
        a sparse matrix, each run of rows with one key is a posterior.
    ark, scp
        Paths. An ark that ends in ``.gz``, ``.bz2`` or ``.xz`` is compressed, and has no scp. The
        scp holds the ark's absolute path.
    compression
        One of Kaldi's methods, 1 to 7, for binary matrices. Under 1, those that come compressed
        from an archive or a store keep their bytes.
    text
        Whether to write text, with all the digits that it takes to read each value back.
    kind
        ``"sparse"`` for ``SM`` matrices in the place of posteriors.
    """
    kind, target = _kind_of(rows, kind), _path_of(ark, "ark")
    script_path = None if scp is None else _path_of(scp, "scp")
    codec = None if compression is None else KaldiCodec(compression)
    if codec and (text or kind != MATRIX):
        raise ValueError("Expected binary matrices for compression.")
    if script_path and (is_compressed(target) or script_path.resolve() == target.resolve()):
        raise ValueError("Expected an scp to point into another file, which is not compressed.")
    if codec:
        records = _compressed(rows, codec)
    else:
        records = (_sparse if rows._is_sparse else _arrays)(parts_of(rows), kind, text)
    offsets: dict[str, int] = {}
    with contextlib.ExitStack() as stack:
        if script_path:
            file, script = stack.enter_context(writing_with_index(target, script_path))
        else:
            file, script = stack.enter_context(writing(target)), None
        for key, pieces in records:
            if not _KEY.fullmatch(key := str(key)):
                raise ValueError(
                    f"Expected keys of 1 to 250 characters and no space, got {key!r:.200}."
                )
            if key in offsets:
                raise ValueError(
                    f"Expected each key once in {target}, since a lookup finds only one record, "
                    f"but {key!r} repeats. Give each record its own key with with_row_attrs."
                )
            file.write(f"{key} ".encode())
            offsets[key] = file.tell()
            if script:
                script.write(f"{key} {target}:{offsets[key]}\n".encode())
            file.writelines(pieces)
        if target.exists():
            _require_no_stale_script(target, offsets, script_path)


def _require_no_stale_script(ark: Path, offsets: dict[str, int], rewritten: Path | None) -> None:
    """Refuse to replace an ark if an scp points into it, and its offsets would then be wrong."""
    beside = [path for path in ark.parent.iterdir() if format_ending(path) == ".scp"]
    read = scripts_read.get(ark.resolve(), set())
    for path in sorted({*beside, *read}):
        if rewritten and path.resolve() == rewritten.resolve():
            continue
        if not path.is_file() or not os.access(path, os.R_OK):
            continue
        try:
            with (script := TextFile.at(path)).open() as stream:
                # Most are for other arks, which is seen far more quickly than they are parsed.
                is_about_it = path in read or os.fsencode(ark.name) in stream.read()
            entries = offsets_into(ark, script) if is_about_it else ()
            is_stale = any(offsets.get(key) != offset for key, offset in entries)
        except ValueError:  # it cannot be decompressed
            continue
        if is_stale:
            raise FileExistsError(
                f"{path} points into {ark}, and would give the wrong records from the new one. "
                "Write it anew with scp=, remove it first, or write the ark to another path."
            )


def _kind_of(rows: Any, kind: str | None) -> str:
    if not isinstance(rows, Ragged | RaggedCollection | CSR | CSRCollection):
        raise TypeError(f"Expected ragged rows or a sparse matrix, got {type(rows).__name__}.")
    schema = rows._schema
    if "key" not in rows.row_attrs:
        raise KeyError(
            f"An archive needs the attribute 'key', but the rows have {list(rows.row_attrs)}."
        )
    if schema.columns is not None:
        kinds: tuple[str, ...] = (POSTERIOR, SPARSE) if schema.columns < 2**31 else ()
    elif schema.ragged_axes > 1 or schema.dtype.kind == "c" or len(schema.dense_shape) > 1:
        kinds = ()
    else:
        kinds = (
            MATRIX if schema.dense_shape else VECTOR if schema.dtype.kind == "f" else INTEGERS,
        )
    if not kinds or kind not in (None, *kinds):
        raise ValueError(f"Expected rows that Kaldi has {kind or 'a kind'} for, got {rows!r}.")
    return kind or kinds[0]


def _path_of(given: Location, role: str) -> Path:
    require_plain(text := os.fspath(given).removeprefix(f"{role}:"))
    if SPECIFIER.match(text) or format_ending(text) == {"ark": ".scp", "scp": ".ark"}[role]:
        raise ValueError(
            f"Expected the path of an {role}, got {given!r}. The ark, the scp and text are each "
            "asked for apart."
        )
    return local_path(text)


def _arrays(parts: Iterable[Ragged], kind: str, text: bool) -> Iterator[tuple[Any, list[Any]]]:
    for part in parts:
        rows: Any = part._like(_as_kaldis(part.values, may_be_integers=kind == INTEGERS))
        for key, row in zip(part.row_attrs["key"], rows, strict=True):
            yield key, [_text(row)] if text else _binary(row)


def _compressed(rows: Any, codec: KaldiCodec) -> Iterator[tuple[Any, list[Any]]]:
    if rows._is_lazy and keeps_codes(rows._plan, codec):
        calls = rows._plan.each("host", on_host, AS_CODES)
        parts = streaming.results_in_order(calls, prefetch=2)
    else:
        parts = parts_of(rows._apply(Effect.ROWWISE, encoded, codec=codec, where="an archive"))
    nothing = np.empty((0, 0), np.float32)
    empty_codes = codec.encode(nothing).tobytes()
    for part in parts:
        for key, codes in zip(part.row_attrs["key"], part, strict=True):
            # Kaldi cannot read past an empty matrix that it has compressed.
            yield key, _binary(nothing) if codes.data == empty_codes else [BINARY, codes]


def _as_kaldis(values: NDArray[Any], may_be_integers: bool) -> NDArray[Any]:
    if values.dtype.kind == "f" or not may_be_integers:
        try:
            return converted(values, np.result_type(values.dtype, np.float32))  # type: ignore[no-any-return]
        except ValueError as error:
            raise ValueError(
                f"Kaldi's matrices are floats, and {error} "
                "Round them with astype, or write Parquet."
            ) from None
    if ((narrow := values.astype(np.int32)) != values).any():
        raise ValueError(
            f"Expected integers that Kaldi's dtype int32 holds, got {values[narrow != values][0]}. "
            "To write them as floats, convert them with astype('float64')."
        )
    return narrow


def _sized(*integers: int) -> bytes:
    return b"".join(struct.pack("<bi", 4, number) for number in integers)


def _binary(row: NDArray[Any]) -> list[Any]:
    if row.dtype.kind == "i":
        cells = np.empty(len(row), SIZED_INT)
        cells["size"], cells["value"] = 4, row
        return [BINARY, _sized(len(row)), cells.tobytes()]
    shape = row.shape if row.size else (0,) * row.ndim
    token = f"{'D' if row.itemsize == 8 else 'F'}{'M' if row.ndim == 2 else 'V'} ".encode()
    return [BINARY, token, _sized(*shape), row.tobytes()]


def _words(values: Iterable[Any]) -> str:
    return "".join(f"{value!s} " for value in values)


def _text(row: NDArray[Any]) -> bytes:
    if row.dtype.kind == "i":
        return f"{_words(as_words(row))}\n".encode()
    content = (
        "".join(f"\n  {_words(line)}" for line in as_words(row))
        if row.ndim == 2 and row.size
        else f" {_words(as_words(row.ravel()))}"
    )
    return f" [{content}]\n".encode()


def _text_frame(ids: NDArray[Any], weights: NDArray[Any], width: int | None) -> bytes:
    head = "" if width is None else f"dim={width} "
    return (
        f"{head}[ {_words(itertools.chain(*zip(ids, as_words(weights), strict=True)))}] ".encode()
    )


def _binary_frame(ids: NDArray[Any], weights: NDArray[Any], width: int | None) -> bytes:
    head, size = b"" if width is None else b"SV " + _sized(width), bytes([weights.itemsize])
    entries = (_sized(at) + size + value.tobytes() for at, value in zip(ids, weights, strict=True))
    return b"".join([head, _sized(len(ids)), *entries])


def _frames(parts: Iterable[CSR], kind: str, text: bool) -> Iterator[tuple[Any, bytes, str, str]]:
    """Yield each row's key, its bytes, and the keys of the empty records before and after it."""
    encode = _text_frame if text else _binary_frame
    for part in parts:
        weights = _as_kaldis(part.data, may_be_integers=False)
        width = part.shape[1] if kind == SPARSE else None  # a posterior has none
        contents = (
            encode(part.indices[start:stop], weights[start:stop], width)
            for start, stop in itertools.pairwise(part.indptr)
        )
        empties = (part.row_attrs.get(name, [""] * len(part)) for name in (BEFORE, AFTER))
        yield from zip(part.row_attrs["key"], contents, *empties, strict=True)


def _sparse(parts: Iterable[CSR], kind: str, text: bool) -> Iterator[tuple[Any, list[Any]]]:
    def record(rows: Sequence[bytes]) -> list[Any]:
        if text:
            return [f"rows={len(rows)} ".encode() if kind == SPARSE else b"", *rows, b"\n"]
        return [BINARY, b"SM " if kind == SPARSE else b"", _sized(len(rows)), *rows]

    for key, frames in itertools.groupby(_frames(parts, kind, text), itemgetter(0)):
        _, rows, before, after = zip(*frames, strict=True)
        yield from ((empty, record([])) for empty in " ".join(before).split())
        yield key, record(rows)
        yield from ((empty, record([])) for empty in " ".join(after).split())
