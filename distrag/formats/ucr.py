"""Labelled time series as the UCR and UEA archives publish them."""

from __future__ import annotations

import itertools
import math
import re
from array import array
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from distrag.arrays import Chunk, Ragged, Schema, empty_chunk
from distrag.arrays.schema import TEXT
from distrag.device import phase
from distrag.formats.files import Location
from distrag.formats.lines import TextFile
from distrag.formats.output import writing
from distrag.formats.parts import parts_of
from distrag.formats.spreadsheets import is_formula
from distrag.formats.ucr_dialects import Delimited, Dialect, Ts
from distrag.graph import RaggedCollection
from distrag.graph.calls import Fusion
from distrag.graph.plan import Opaque, Sizes
from distrag.graph.regroup import choose_divisions

_DIALECTS: dict[str, type[Delimited | Ts]] = {
    ".tsv": Delimited,
    ".txt": Delimited,
    ".csv": Delimited,
    ".ts": Ts,
}
_PLAIN_LABEL = re.compile(r'[^\s,;:"\x00]+')
_NUMBER = re.compile(r"[-+][\d.]+(e[-+]?\d+)?")


def read_ucr(
    path: Location,
    *,
    dtype: DTypeLike = "float32",
    npartitions: int | None = None,
    partition_size: int | str | None = None,
) -> RaggedCollection:
    """Read one series from each line of a file. ``row_attrs["label"]`` holds the labels as text.

    NaN at the end of a series is padding, and is dropped; NaN inside it is kept. This call scans
    the line ends and parses the first series. The workers parse the rest.

    Parameters
    ----------
    path
        A ``.tsv``, ``.txt`` or ``.csv`` file, whose lines are a label and then the values; or a
        ``.ts`` file, which may have several channels.
    dtype
        A floating-point type.
    npartitions, partition_size
        How to cut the file. The size counts bytes of text.
    """
    dtype = np.dtype(dtype)
    if dtype.kind != "f":
        raise TypeError(f"Expected a floating-point dtype, which can hold NaN, got {dtype}.")
    kind = _DIALECTS.get(Path(path).suffix.lower())
    if kind is None:
        raise ValueError(f"Expected a file ending in {', '.join(_DIALECTS)}, got {path}.")
    file = TextFile.at(path, comment_marks=kind.COMMENT_MARKS)
    dialect, first = kind.detect(file)

    starts, numbers = array("q"), array("q")
    for line in file.lines(first.start, None, first.number):
        starts.append(line.start)
        numbers.append(line.number)
    offsets = np.append(starts, file.size)
    cuts = choose_divisions(
        np.arange(len(offsets)),
        offsets - first.start,
        npartitions=npartitions,
        partition_size=partition_size,
    )
    labels = (("label", TEXT),) if dialect.has_labels else ()
    schema = Schema(dtype, 1, dialect.frame_shape, labels)
    sample = _read_rows(file, dialect, schema, first.start, first.stop, first.number)
    frames_per_byte = max(len(sample.values), 1) / (first.stop - first.start)
    sizes = Sizes(np.diff(cuts), np.ceil(np.diff(offsets[cuts]) * frames_per_byte).astype(np.int64))
    numbers.append(0)  # for empty partitions at the end
    recipes = [
        (_read_rows, file, dialect, schema, int(offsets[start]), int(offsets[stop]), numbers[start])
        for start, stop in itertools.pairwise(cuts)
    ]
    identity = (str(file.path), file.size, file.modified_ns, dtype, cuts)
    return RaggedCollection(
        Opaque("read-ucr", identity, schema, sizes, recipes, Fusion.UNLESS_SHARED)
    )


def write_ucr(rows: Any, path: Location) -> None:
    """Write a line for each row, with its ``row_attrs["label"]`` and no other attribute.

    Rows with several channels, or with no label, need a path that ends in ``.ts``. The partitions
    pass through this process in turn.
    """
    if (suffix := Path(path).suffix.lower()) not in _DIALECTS:
        raise ValueError(f"Expected a file ending in {', '.join(_DIALECTS)}, got {path}.")
    is_ragged, is_ts = isinstance(rows, Ragged | RaggedCollection), suffix == ".ts"
    if (
        not is_ragged
        or rows._schema.ragged_axes > 1
        or rows.ndim > 2 + is_ts
        or rows.dtype.kind not in "iuf"
    ):
        raise TypeError(
            f"Expected series of real numbers, which only in .ts have channels, got {rows!r:.200}."
        )
    channels, has_labels = math.prod(rows.shape[2:]), "label" in rows.row_attrs
    if not (has_labels or is_ts):
        rows._require_attr("label")
    with writing(path) as file:
        if is_ts:
            classes = np.unique(rows.row_attrs["label"]) if has_labels else ()
            listed = " ".join([str(has_labels).lower(), *map(_label, classes)])
            tags = f"@univariate {str(channels == 1).lower()}", f"@dimensions {channels}"
            tags += "@equalLength false", f"@classLabel {listed}"  # type: ignore[assignment]
            file.write(
                "\n".join(["@problemName series", "@timeStamps false", *tags, "@data\n"]).encode()
            )
        for part in parts_of(rows):
            for number, row in enumerate(part):
                label = [_label(part.row_attrs["label"][number])] if has_labels else []
                if len(row) and np.isnan(row[-1]).all():
                    raise ValueError(
                        "Expected no series that ends in NaN, which is read as padding."
                    )
                words = row.reshape(-1, channels).T.astype(str).tolist()
                if is_ts:
                    line = ":".join([*(",".join(own) or "NaN" for own in words), *label])
                else:
                    line = ("," if suffix == ".csv" else "\t").join(label + (words[0] or ["NaN"]))
                file.write(f"{line}\n".encode())


def _label(label: Any) -> str:
    text = str(label)
    if not _PLAIN_LABEL.fullmatch(text) or (is_formula(text) and not _NUMBER.fullmatch(text)):
        raise ValueError(
            "Expected labels with no space, quote, colon or delimiter, which a spreadsheet would "
            f"not take for formulas, got {text!r:.200}. Rename them, or write Parquet."
        )
    return text


@phase("read")
def _read_rows(
    file: TextFile, dialect: Dialect, schema: Schema, start: int, stop: int, number: int
) -> Chunk:
    labels, rows = [], []
    for line in file.lines(start, stop, number):
        text = file.text(line)
        try:
            label, frames = dialect.parse(text)
            rows.append(_converted(_without_padding(frames), schema.dtype))
        except ValueError as error:
            raise file.error(line, error) from None
        labels.append(label)
    if not rows:
        return empty_chunk(schema)
    return Ragged.from_rows(rows, row_attrs={"label": labels} if dialect.has_labels else None)


def _without_padding(frames: Any) -> Any:
    is_real = ~np.isnan(frames) if frames.ndim == 1 else ~np.isnan(frames).all(axis=1)
    return frames[: len(is_real) - is_real[::-1].argmax() if is_real.any() else 0]


def _converted(frames: Any, dtype: np.dtype[Any]) -> Any:
    with np.errstate(over="ignore"):
        converted = frames.astype(dtype)
    overflowed = frames[np.isinf(converted) & np.isfinite(frames)]
    if len(overflowed):
        raise ValueError(f"{overflowed[0]} is too large for {dtype}. Pass dtype='float64'.")
    return converted
