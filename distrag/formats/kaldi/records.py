"""Parsing an archive's records: a key, a space and an object, which is binary or text."""

from __future__ import annotations

import codecs
import contextlib
import itertools
import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distrag.formats.compression import DAMAGE_ERRORS, is_compressed
from distrag.formats.files import File

SparseRow = tuple[NDArray[Any], NDArray[Any]]  # Ids and weights.

KINDS = MATRIX, VECTOR, INTEGERS, POSTERIOR, SPARSE = (
    "matrix",
    "vector",
    "integers",
    "posterior",
    "sparse",
)
BINARY = b"\0B"
SIZED_INT = np.dtype([("size", "u1"), ("value", "<i4")])

_TOKENS = {b"FM": MATRIX, b"DM": MATRIX, b"CM": MATRIX, b"FV": VECTOR, b"DV": VECTOR, b"SM": SPARSE}
_KEY = re.compile(rb"\s*([^\x00-\x20\x7f]+)(?:[ \t]|(?=[\r\n]))")
_FRAME = re.compile(rb"\s*(?:dim=(\d{1,18})\s*)?\[([^][]*)\]")
_LINE_END = re.compile(rb"\n|\r(?=[^\n])")
_AUDIO = re.compile(
    rb"RIF[FX].{4}WAVE|RF64.{4}WAVE|fLaC[\0\x80]|OggS\0|NIST_1A\n|ID3[\2-\4]\0", re.DOTALL
)
_COMPRESSIONS = {b"\x1f\x8b": ".gz", b"BZh91AY&SY": ".bz2", b"\xfd7zXZ\0": ".xz"}
_SCRIPT_LINE = re.compile(rb"[^\s\0]*(/|\.ark|\.wav|:\d)")
_RECORD = re.compile(rb"(?!rows=)[^\x00-\x20[]+[ \t]+(\0B|\[|rows=)|(?!rows=)[A-Za-z]\S*[ \t]")
_LONGEST_KEY, _BYTES_AHEAD, _LONGEST_READ = 1024, 4096, 1 << 24

_A_WHOLE_ARCHIVE = (
    "the scp gives no offset, but this file is a whole archive and not a single object. Read the "
    "archive itself, or give each record's offset in the scp, as in feats.ark:12."
)
_AUDIO_INSTEAD = (
    "this is an audio file (WAV or the like), as a wav.scp lists them, and no Kaldi matrix. Read "
    "the feats.scp of its features, or load the samples with an audio library and from_map."
)


class KaldiObject(NamedTuple):
    """An object. Its data is an array; a compressed matrix's bytes; or a CSR's three arrays."""

    shape: tuple[int, ...]
    data: Any = None
    is_double: bool = False
    words: list[bytes] | None = None
    """The text of the floats, if they were parsed from text."""

    @property
    def is_compressed(self) -> bool:
        """Whether the data is a compressed matrix's bytes."""
        return isinstance(self.data, bytes)


class Archive:
    """An open file. It raises ValueError for what is malformed, before it allocates for it."""

    def __init__(self, stream: Any, size: int | None) -> None:
        self._stream, self._size = stream, size
        self._ahead = (
            b""  # read from the stream, and not yet taken: a decompressor cannot step back
        )
        self.key, self.start = "", 0
        """The record under way, for errors."""

    @classmethod
    @contextlib.contextmanager
    def opened(cls, file: File) -> Iterator[Archive]:
        """Open a file. An error in the block names it, the key and the offset."""
        with file.open() as stream:
            archive = cls(stream, None if is_compressed(file.path) else file.size)
            try:
                yield archive
            except (OverflowError, ValueError, *DAMAGE_ERRORS) as error:
                if isinstance(error, OSError) and error.errno:  # the disk's fault, not the file's
                    raise
                key = f"key {archive.key!r}, " if archive.key else ""
                raise ValueError(f"{file.path}, {key}offset {archive.start}: {error}") from None

    @property
    def offset(self) -> int:
        """Where the next byte is."""
        return int(self._stream.tell()) - len(self._ahead)

    def seek(self, key: str, offset: int) -> None:
        """Go to an object."""
        self.key, self.start = key, offset
        self._go_to(offset)
        if not self._peek(1):
            raise ValueError("the file ends before this object.")
        if (
            not offset
            and _RECORD.match(ahead := self._peek(_LONGEST_KEY))
            and not _AUDIO.match(ahead)
        ):
            raise ValueError(_A_WHOLE_ARCHIVE)

    def next_key(self) -> bool:
        """Go past a key to its object, unless the file has ended."""
        if is_first := not self.offset:
            self._require_archive()
        if is_first and self._peek(3) == codecs.BOM_UTF8:
            self._take(3)
        while self._peek(1).isspace():
            self._take(1)
        self.key, self.start = "", self.offset
        if not (ahead := self._peek(_LONGEST_KEY)):
            return False
        if not (match := _KEY.match(ahead)):
            raise ValueError(f"expected a key and a space, got {ahead[:24]!r}. Text must be UTF-8.")
        is_alone = match.end(1) == match.end()
        if is_alone and (is_first or re.search(b"[,;]", match[1])):
            raise ValueError(
                f"expected a key, a space and values between spaces, got only {match[1][:40]!r}. "
                "Remove any title."
            )
        try:
            self.key = match[1].decode()
        except UnicodeDecodeError:
            raise ValueError(
                f"expected a key in UTF-8, got {match[1][:24]!r}. The record before may be damaged."
            ) from None
        self._take(match.end())
        self.start = self.offset
        return True

    def kinds(self) -> tuple[str, ...]:
        """Return what the next object may be."""
        ahead = self._peek(64)
        if _AUDIO.match(ahead):
            raise ValueError(_AUDIO_INSTEAD)
        if b"PKL" in ahead[:5]:
            raise ValueError(
                "this is a pickled object, which could run any code, and so is not read. If you "
                "trust it, load it with the tool that wrote it, and write plain matrices."
            )
        if ahead.startswith(BINARY):
            if ahead[2:3] != b"\4" and ahead[2:4] not in _TOKENS:
                raise ValueError(f"expected a token such as FM or CM, got {ahead[2:8]!r}.")
            return (INTEGERS, POSTERIOR) if ahead[2:3] == b"\4" else (_TOKENS[ahead[2:4]],)
        line = re.split(rb"[\r\n]", ahead)[0].strip()
        if line.startswith(b"["):
            return (MATRIX,) if line == b"[" else (MATRIX, VECTOR, POSTERIOR)
        if line.startswith(b"rows="):
            return (SPARSE,)
        if _SCRIPT_LINE.match(line):
            raise ValueError(
                f"expected values, got {line[:40]!r}, which looks like a line of a script file. If "
                "this is one, put 'scp:' before its path."
            )
        return (INTEGERS,) if line else (INTEGERS, POSTERIOR)

    def read(self, kind: str, *, with_data: bool = True) -> KaldiObject:
        """Read the next object. Without its data, a binary array is passed over."""
        is_whole_file = not self.offset
        found = self._object(kind, with_data)
        if is_whole_file and self._peek(_LONGEST_KEY).strip():
            raise ValueError(_A_WHOLE_ARCHIVE)
        return found

    def _require_archive(self) -> None:
        """Say what the file is, if its first bytes show that it is no archive."""
        ahead = self._peek(64)
        for magic, ending in _COMPRESSIONS.items():
            if ahead.startswith(magic):
                raise ValueError(f"the file is compressed. Give it a name that ends in {ending}.")
        if _AUDIO.match(ahead):
            raise ValueError(_AUDIO_INSTEAD)
        if ahead.startswith(BINARY) or re.match(rb"\s*\[\s", ahead):
            raise ValueError(
                "the file is a single object with no key, as a global cmvn.ark or a .mat is, and "
                "not an archive. To read it as one row, read an scp whose one line is a key, a "
                "space and this file's path."
            )

    def _object(self, kind: str, with_data: bool) -> KaldiObject:
        if kind not in (kinds := self.kinds()):
            raise ValueError(f"expected the kind {kind!r}, got {' or '.join(map(repr, kinds))}.")
        if self._peek(2) != BINARY:
            return (
                self._text_array(kind)
                if kind in (MATRIX, VECTOR, INTEGERS)
                else self._text_rows(kind)
            )
        self._take(2)
        if kind in (POSTERIOR, SPARSE):
            return self._binary_rows(kind)
        if kind == INTEGERS:
            count = self._count()
            content = self._take(count * SIZED_INT.itemsize)
            if ((cells := np.frombuffer(content, SIZED_INT))["size"] != 4).any():
                raise ValueError("expected integers of four bytes.")
            return KaldiObject((count,), cells["value"])
        token = self._take(4 if self._peek(3)[2:] in (b"2", b"3") else 3)
        if token in (b"CM ", b"CM2 ", b"CM3 "):
            return self._compressed(token, with_data)
        if token[2:] != b" ":
            raise ValueError(f"expected a token such as FM or CM, got {token!r}.")
        dtype = np.dtype("<f8" if token.startswith(b"D") else "<f4")
        shape = (self._count(), self._count()) if kind == MATRIX else (self._count(),)
        _require_columns(shape)
        content = self._take(int(np.prod(shape)) * dtype.itemsize, with_data)
        data = np.frombuffer(content, dtype).reshape(shape) if with_data else None
        return KaldiObject(shape, data, dtype.itemsize == 8)

    def _compressed(self, token: bytes, with_data: bool) -> KaldiObject:
        _, _, rows, columns = struct.unpack("<ffii", header := self._take(16))
        if not rows or not columns:
            if self._peek(4) == bytes(4):  # Kaldi writes more than it reads back
                self._take(4)
            return KaldiObject((0, 0), np.empty((0, 0), np.float32))
        if min(rows, columns) < 0:
            raise ValueError(f"expected sizes of 0 or more, got {rows} by {columns}.")
        size = columns * {b"CM ": rows + 8, b"CM2 ": 2 * rows, b"CM3 ": rows}[token]
        return KaldiObject((rows, columns), token + header + self._take(size, with_data))

    def _binary_rows(self, kind: str) -> KaldiObject:
        rows: list[SparseRow] = []
        widths: set[int] = set()
        if kind == SPARSE:
            self._expect(b"SM ")
        for _ in range(self._count()):
            if kind == SPARSE:
                self._expect(b"SV ")
                widths.add(self._count())
            count = self._count()
            size = 8 if self._peek(6)[5:] == b"\x08" else 4
            entry = np.dtype([("id", SIZED_INT), ("size", "u1"), ("weight", f"<f{size}")])
            entries = np.frombuffer(self._take(count * entry.itemsize), entry)
            if (entries["id"]["size"] != 4).any() or (entries["size"] != size).any():
                raise ValueError(f"expected pairs of an integer and a float in row {len(rows)}.")
            rows.append((entries["id"]["value"], entries["weight"]))
        return _sparse(rows, widths, any(len(row) and row.itemsize == 8 for _, row in rows))

    def _text_array(self, kind: str) -> KaldiObject:
        lines = [self._line()]
        if kind == INTEGERS:
            values = _integers(lines[0].split(), np.int64)
            return KaldiObject(values.shape, values)
        while b"]" not in lines[-1]:
            lines.append(self._line())
        content, _, rest = b"".join(lines).strip()[1:].partition(b"]")
        if rest:
            raise ValueError(f"expected the line to end after ']', got {rest[:24]!r}.")
        if b";" in content and len(content.strip().splitlines()) > 1:
            raise ValueError("expected spaces between values, got semicolons, which end rows.")
        rows = [words for line in re.split(rb"[\r\n;]", content) if (words := line.split())]
        if len(widths := set(map(len, rows))) > 1 or (kind == VECTOR and len(rows) > 1):
            raise ValueError(f"expected a {kind}, got rows of the lengths {sorted(widths)}.")
        shape = (len(rows), max(widths, default=0))
        words = list(itertools.chain.from_iterable(rows))
        values = _floats(words).reshape(shape if kind == MATRIX else shape[1:])
        return KaldiObject(values.shape, values, words=words)

    def _text_rows(self, kind: str) -> KaldiObject:
        line = self._line()
        rows: list[SparseRow] = []
        widths: set[int] = set()
        weights: list[bytes] = []
        declared = re.match(rb"\s*rows=(\d{1,18})", line)
        at = declared.end() if declared else 0
        while frame := _FRAME.match(line, at):
            if len(words := frame[2].split()) % 2 or bool(frame[1]) != (kind == SPARSE):
                raise ValueError(f"expected pairs of an integer and a float in row {len(rows)}.")
            rows.append((_integers(words[::2], np.int32), _floats(words[1::2])))
            weights += words[1::2]
            at, widths = frame.end(), widths | {int(width) for width in [frame[1]] if width}
        if line[at:].strip() or (
            kind == SPARSE and (not declared or int(declared[1]) != len(rows))
        ):
            raise ValueError(
                f"expected rows in brackets, got {line[at : at + 24]!r} after {len(rows)}."
            )
        return _sparse(rows, widths, is_double=False)._replace(words=weights)

    def _line(self) -> bytes:
        """Take a line, up to a line feed or a carriage return that has none after it."""
        while not (end := _LINE_END.search(self._ahead)):
            if not (more := self._stream.read(len(self._ahead) + _BYTES_AHEAD)):
                break
            self._ahead += more
        if not (line := self._take(end.end() if end else len(self._ahead))):
            raise ValueError("the file is cut short.")
        if b"\0" in line:
            raise ValueError("expected text, got other bytes.")
        if b"," in line or b"_" in line:  # Python reads 1_0 as 10
            raise ValueError(f"expected plain numbers between spaces, got {line[:70]!r}.")
        return bytes(line)

    def _count(self) -> int:
        size, count = struct.unpack("<bi", self._take(5))
        if size != 4 or count < 0:
            raise ValueError(f"expected a size, got {count} in {size} bytes.")
        return int(count)

    def _expect(self, token: bytes) -> None:
        if (found := self._take(len(token))) != token:
            raise ValueError(f"expected {token!r}, got {found!r}.")

    def _go_to(self, offset: int) -> None:
        if 0 <= (skipped := offset - self.offset) <= len(self._ahead):
            self._ahead = self._ahead[skipped:]
        else:
            self._stream.seek(offset)
            self._ahead = b""

    def _peek(self, count: int) -> bytes:
        if len(self._ahead) < count:
            self._ahead += self._stream.read(_BYTES_AHEAD)
        return self._ahead[:count]

    def _take(self, count: int, is_wanted: bool = True) -> bytes:
        left = count if self._size is None else self._size - self.offset
        if self._size is not None and count <= left and not is_wanted:
            self._go_to(self.offset + count)
            return b""
        pieces, self._ahead = [self._ahead[:count]], self._ahead[count:]
        # How much a compressed file has left is known only by reading it.
        missing = count - len(pieces[0])
        while count <= left and (piece := self._stream.read(min(missing, _LONGEST_READ))):
            pieces.append(piece if is_wanted else b"")
            missing -= len(piece)
        if missing:
            raise ValueError(
                f"the file is cut short, or corrupt: it ends within {count:,} declared bytes."
            )
        return b"".join(pieces)


def _integers(words: list[bytes], dtype: type[np.integer[Any]]) -> NDArray[Any]:
    try:
        return np.array([int(word) for word in words], dtype)
    except (OverflowError, ValueError):
        raise ValueError(
            f"expected integers that the dtype {np.dtype(dtype)} holds, got "
            f"{b' '.join(words)[:70]!r}. A vector of floats is written in square brackets."
        ) from None


def _floats(words: list[bytes]) -> NDArray[np.float64]:
    try:
        values = np.array(words, np.float64)
    except ValueError as error:
        word = str(error).partition(": ")[2]
        raise ValueError(f"expected numbers such as -1.5 or 2e-3, got {word:.40}.") from None
    if np.isinf(values).any() and any(
        b"inf" not in w.lower() for w in np.array(words)[np.isinf(values)]
    ):
        raise ValueError("a value is too large for float64.")
    return values


def _require_columns(shape: tuple[int, ...]) -> None:
    if len(shape) == 2 and shape[0] and not shape[1]:
        raise ValueError(f"expected a matrix with columns, got {shape[0]} by 0.")


def _sparse(rows: list[SparseRow], widths: set[int], is_double: bool) -> KaldiObject:
    ids, weights = (
        np.concatenate([np.empty(0, t), *(row[at] for row in rows)]) for at, t in enumerate("if")
    )
    needed = int(ids.max(initial=-1)) + 1
    if len(widths) > 1 or ids.min(initial=0) < 0 or needed > max(widths, default=needed):
        raise ValueError(
            f"expected rows of one width with ids inside it, got the widths {sorted(widths)} and "
            f"ids from {ids.min(initial=0)} to {needed - 1}."
        )
    lengths = np.array([len(own) for own, _ in rows], np.int64)
    return KaldiObject((len(rows), max(widths, default=needed)), (weights, ids, lengths), is_double)
