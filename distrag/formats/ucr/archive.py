"""Labelled time series as the UCR and UEA archives publish them."""

from __future__ import annotations

import itertools
import math
import re
from array import array
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from distrag.arrays import Chunk, Ragged, Schema, empty_chunk
from distrag.arrays.core.schema import TEXT
from distrag.device import phase
from distrag.formats.atomic_output import writing
from distrag.formats.compression import format_ending
from distrag.formats.files import Location, local_path
from distrag.formats.lines import Line, TextFile
from distrag.formats.spreadsheets import is_formula
from distrag.formats.ucr import ts
from distrag.formats.ucr.delimited import Delimited, HeaderError
from distrag.formats.ucr.fields import Labels, numbers
from distrag.formats.ucr.ts import Ts
from distrag.formats.whole_numbers import FLOAT32, FLOAT64, INT64, UINT64, as_words, type_needed
from distrag.formats.writer_input import parts_of, would_lose
from distrag.graph import RaggedCollection
from distrag.graph.plans.base import FromRecipes, Sizes
from distrag.graph.plans.repartition import choose_divisions
from distrag.graph.runtime.calls import Fusion

Dialect: TypeAlias = Delimited | Ts

_ENDINGS = ".tsv", ".txt", ".csv", ".ts"
_PLAIN_LABEL = re.compile(r'[^\s,;:"\x00]+')
_NUMBER = re.compile(r"[-+]([\d.]+(e[-+]?\d+)?|inf)")
_TYPES_BY_WIDTH = FLOAT32, FLOAT64, INT64, UINT64
# Turns each digit into 0, and all else but a decimal point into a space.
_DIGITS_ONLY = bytes(48 if 48 <= byte <= 57 else byte if byte == 46 else 32 for byte in range(256))
_LARGE_EXPONENTS = [
    re.compile(letter + rb"\+?0*(?:[5-9]|1[0-5])(?![0-9])") for letter in (b"e", b"E")
]


def read_ucr(
    path: Location,
    *,
    labels: Labels = True,
    header: bool | None = None,
    dtype: DTypeLike | None = None,
    npartitions: int | None = None,
    partition_size: int | str | None = None,
) -> RaggedCollection:
    """Read one series from each line of a file, with its label in ``row_attrs["label"]``.

    NaN at the end of a series is padding, and is dropped; NaN inside it is kept. This call scans
    the line ends and parses the first few series. The workers parse the rest.

    Parameters
    ----------
    path
        A ``.tsv``, ``.txt`` or ``.csv`` file, whose lines are a label and then the values; or a
        ``.ts`` file, which may have several channels. ``.gz``, ``.bz2`` or ``.xz`` may follow.
    labels
        True for labels as text, False for series that have none, or ``"targets"`` for labels as
        float64. A ``.ts`` file with ``@targetLabel true`` gives float64 in any case.
    header
        Whether a delimited file has a line of headings above its series. By default the first lines
        tell, and it is an error if they leave doubt.
    dtype
        The default is float32; or float64, int64 or uint64 if the file has a whole number that
        needs it. A type that would round a whole number is an error.
    npartitions, partition_size
        How to cut the file. The size counts bytes of text.
    """
    if dtype is not None and np.dtype(dtype).kind not in "iuf":
        raise TypeError(f"Expected a floating-point or integer dtype, got {np.dtype(dtype)}.")
    if labels != "targets" and not isinstance(labels, bool):
        raise TypeError(f"Expected labels to be True, False or 'targets', got {labels!r:.200}.")
    if not isinstance(header, bool | None):
        raise TypeError(f"Expected header to be True, False or None, got {header!r:.200}.")
    file, dialect, first = _opened(path, labels, header)

    starts, line_numbers, needed = array("q"), array("q"), FLOAT32
    above = [] if isinstance(dialect, Ts) else [own.content for own in file.lines(0, first.start)]
    for line in file.lines(first.start, None, first.number):
        if line.content in above:
            raise file.error(line, "the header repeats, as in files that were joined. Remove it.")
        starts.append(line.start)
        line_numbers.append(line.number)
        if dtype is None and _may_need_more_than(needed, line.content):
            needed = max(needed, _type_needed(file, dialect, line), key=_TYPES_BY_WIDTH.index)
    offsets = np.append(starts, line.stop)
    cuts = choose_divisions(
        np.arange(len(offsets)),
        offsets - first.start,
        npartitions=npartitions,
        partition_size=partition_size,
    )
    schema = _schema_of(dialect, needed if dtype is None else np.dtype(dtype))
    sample = _read_rows(file, dialect, schema, first.start, first.stop, first.number)
    frames_per_byte = max(len(sample.values), 1) / (first.stop - first.start)
    sizes = Sizes(np.diff(cuts), np.ceil(np.diff(offsets[cuts]) * frames_per_byte).astype(np.int64))
    line_numbers.append(0)  # for empty partitions at the end
    recipes = [
        (_read_rows, file, dialect, schema, int(offsets[at]), int(offsets[end]), line_numbers[at])
        for at, end in itertools.pairwise(cuts)
    ]
    identity = file, dialect, first.start, schema.dtype, cuts
    return RaggedCollection(
        FromRecipes("read-ucr", identity, schema, sizes, recipes, Fusion.UNLESS_SHARED)
    )


def write_ucr(rows: Any, path: Location) -> None:
    """Write a line for each row, with its ``row_attrs["label"]`` and no other attribute.

    Rows with several channels, or with no label, need a path that ends in ``.ts``. There, labels
    that are floats are written as the targets of a regression, and others as classes. The
    partitions pass through this process in turn.

    A ``.ts`` file that is replaced keeps its comments and ``@problemName``. A file is not replaced
    if it has time stamps, a header or labels that the new one would lack.
    """
    ending = _ending_of(path)
    is_ragged, is_ts = isinstance(rows, Ragged | RaggedCollection), ending == ".ts"
    if (
        not is_ragged
        or rows._schema.ragged_axes > 1
        or rows.ndim > 2 + is_ts
        or rows.dtype.kind not in "iuf"
    ):
        raise TypeError(
            f"Expected series of real numbers, which only in .ts have channels, got {rows!r:.200}."
        )
    channels, label_type = math.prod(rows.shape[2:]), dict(rows._schema.row_attrs).get("label")
    if not (label_type or is_ts):
        raise KeyError(
            f"Expected the attribute 'label' for {path}, but the rows have {list(rows.row_attrs)}. "
            "Add it with with_row_attrs, or write a .ts file, which needs none."
        )
    description = _description_of_old(path, has_labels=bool(label_type))
    with writing(path) as file:
        if is_ts:
            has_targets, classes = (label_type or "").startswith("float"), None
            if label_type and not has_targets:
                classes = _label_texts(np.unique(rows.row_attrs["label"]))
            lines = *description, *ts.header_lines(channels, classes, has_targets)
            file.write("".join(f"{line}\n" for line in lines).encode())
        for part in parts_of(rows):
            labels = _label_texts(part.row_attrs["label"]) if label_type else []
            for number, row in enumerate(part):
                if len(row) and np.isnan(row[-1]).all():
                    raise ValueError(
                        "Expected no series that ends in NaN, which is read as padding."
                    )
                label, words = labels[number : number + 1], as_words(row.reshape(-1, channels).T)
                if is_ts:
                    line = ":".join([*(",".join(own) or "NaN" for own in words), *label])
                else:
                    line = ("," if ending == ".csv" else "\t").join(label + (words[0] or ["NaN"]))
                file.write(f"{line}\n".encode())


def _ending_of(path: Location) -> str:
    if (ending := format_ending(path)) not in _ENDINGS:
        raise ValueError(f"Expected a file ending in {', '.join(_ENDINGS)}, got {path}.")
    return ending


def _opened(path: Location, labels: Labels, header: bool | None) -> tuple[TextFile, Dialect, Line]:
    """Return a file, its dialect, and the line of its first series."""
    if _ending_of(local_path(path)) == ".ts":
        file = TextFile.at(path, comment_marks=Ts.COMMENT_MARKS)
        return file, *Ts.detect(file, labels)
    file = TextFile.at(path)
    return file, *Delimited.detect(file, labels, header)


def _schema_of(dialect: Dialect, dtype: np.dtype[Any]) -> Schema:
    attrs = [("key", TEXT)] if dialect.has_keys else []
    if dialect.labels:
        attrs.append(("label", "float64" if dialect.labels == "targets" else TEXT))
    return Schema(dtype, 1, () if dialect.channels == 1 else (dialect.channels,), tuple(attrs))


def _may_need_more_than(dtype: np.dtype[Any], content: bytes) -> bool:
    """Tell, far more quickly than by parsing, whether a line may hold a number that large."""
    digits = {FLOAT32: 8, FLOAT64: 16}.get(dtype, 19)
    if b" " + b"0" * digits in b" " + content.translate(_DIGITS_ONLY):
        return True
    return dtype == FLOAT32 and any(exponent.search(content) for exponent in _LARGE_EXPONENTS)


def _type_needed(file: TextFile, dialect: Dialect, line: Line) -> np.dtype[Any]:
    text = file.text(line)
    try:
        words = dialect.split(text).words
        return type_needed(numbers(words), words)
    except ValueError as error:
        raise file.error(line, error) from None


@phase("read")
def _read_rows(
    file: TextFile, dialect: Dialect, schema: Schema, start: int, stop: int, number: int
) -> Chunk:
    rows, attrs = [], dict[str, list[Any]](key=[], label=[])
    for line in file.lines(start, stop, number):
        text = file.text(line)
        try:
            fields = dialect.split(text)
            frames = fields.frames(schema.dtype)
            attrs["label"].append(fields.target() if dialect.labels == "targets" else fields.label)
        except ValueError as error:
            raise file.error(line, error) from None
        rows.append(frames if schema.dense_shape else frames[:, 0])
        attrs["key"].append(fields.key)
    if not rows:
        return empty_chunk(schema)
    return Ragged.from_rows(rows, row_attrs={name: attrs[name] for name, _ in schema.row_attrs})


def _description_of_old(path: Location, *, has_labels: bool) -> list[str]:
    """Return the lines with which a new ``.ts`` file begins, which it takes from any old one.

    It is an error if an old file has time stamps or a header, which `read_ucr` leaves behind, or
    if it has labels and the new one will not.
    """
    name = "@problemName series"
    if not local_path(path).is_file():
        return [name]
    try:
        file, dialect, first = _opened(path, labels="targets", header=None)
        lines = ts.description(TextFile.at(path)) if isinstance(dialect, Ts) else []
    except HeaderError as error:
        raise would_lose(path, ["a first line that may be a header"]) from error
    except ValueError:  # it holds no series
        return [name]
    if isinstance(dialect, Ts) and dialect.has_time_stamps:
        raise would_lose(path, ["time stamps"])
    if dialect.labels and not has_labels:
        raise would_lose(path, ["labels"])
    if isinstance(dialect, Delimited) and first != next(file.lines()):
        raise would_lose(path, ["a header or a title"])
    return lines if any(line.lstrip().startswith("@") for line in lines) else [*lines, name]


def _label_texts(labels: Any) -> list[str]:
    texts: list[str] = as_words(labels) if labels.dtype.kind == "f" else list(map(str, labels))
    for text in dict.fromkeys(texts):
        if not _PLAIN_LABEL.fullmatch(text) or (is_formula(text) and not _NUMBER.fullmatch(text)):
            raise ValueError(
                "Expected labels with no space, quote, colon or delimiter, which a spreadsheet "
                f"would not take for formulas, got {text!r:.200}. Rename them, or write Parquet."
            )
    return texts
