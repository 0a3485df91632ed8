"""The formats that the command line knows, and how it opens a file or a store to read."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

import distrag as dr
from distrag.arrays.steps import Effect, Step
from distrag.cli.terminal import printable
from distrag.formats.audio import listing as audio
from distrag.formats.compression import is_compressed
from distrag.formats.kaldi.locations import SPECIFIER
from distrag.formats.kaldi.read_directory import columns_in
from distrag.formats.kaldi.records import KINDS
from distrag.formats.parquet import dataset as parquet
from distrag.formats.whole_numbers import chunk_converted
from distrag.store import folder_at
from distrag.store.versions import is_store

T = TypeVar("T")


class Format(NamedTuple):
    """How a format is recognised and read."""

    endings: tuple[str, ...]
    read: Callable[..., Any]
    arguments: tuple[str, ...]
    """The arguments of `read` that are also options of the command line."""


_FOR_AUDIO = "rate", "channel", "on_error"
FORMATS = {
    "audio": Format((*audio.ENDINGS, "wav.scp"), dr.read_audio, (*_FOR_AUDIO, "segments")),
    "kaldi-dir": Format((), dr.read_kaldi_dir, (*_FOR_AUDIO, "column")),
    "kaldi": Format((".ark", ".scp"), dr.read_kaldi, ("kind", "dtype")),
    "parquet": Format(parquet.ENDINGS, dr.read_parquet, ("column", "frame_shape", "row_attrs")),
    "anndata": Format(
        (".h5ad", ".zarr.zip"), dr.read_anndata, ("layer", "raw", "row_attrs", "col_attrs")
    ),
    "mtx": Format((".mtx",), dr.read_mtx, ("transpose",)),
    "npz": Format((".npz",), dr.read_npz, ()),
    "ucr": Format((".tsv", ".txt", ".csv", ".ts"), dr.read_ucr, ("dtype", "labels", "header")),
    "store": Format((".zarr",), dr.from_zarr, ("version",)),
}
_MAY_BE_COMPRESSED = "kaldi", "mtx", "ucr"
_FLAGS = {"labels": "no-labels or --targets", "on_error": "skip-damaged"}


def add_options(parser: argparse.ArgumentParser) -> None:
    """Add the options for reading. Each is None unless it is given."""
    group = parser.add_argument_group("reading")
    add, add_choice = group.add_argument, group.add_mutually_exclusive_group().add_argument
    add("--from", dest="format", choices=FORMATS, help="by default, the name's ending decides")
    add("--version", type=int, help="the version of a store to read (default: the latest)")
    add_choice("--column", metavar="NAME", help="read one column of a table or of Parquet")
    about = "read these columns of a table or of Parquet, as a table"
    add_choice("--columns", dest="column", type=_column_names, metavar="A,B", help=about)
    about = "the sizes of a Parquet column's innermost lists, which then become dense axes"
    add(
        "--frame-shape",
        action="append",
        type=by_column(_sizes),
        metavar="[COLUMN=]N[,M]",
        help=about,
    )
    add("--kind", choices=KINDS, help="the kind of the Kaldi objects that are read or written")
    add("--layer", help="the AnnData layer to read instead of X")
    add("--raw", action="store_const", const=True, help="read AnnData's raw.X")
    add("--transpose", action="store_const", const=True, help="transpose a sparse matrix")
    about = "convert the values; it is an error if that would round a whole number"
    add("--dtype", choices=("float32", "float64", "int64"), help=about)
    about = "whether delimited text has a line of headings; by default its first lines decide"
    add("--header", action=argparse.BooleanOptionalAction, help=about)
    about = "the series have no labels"
    add("--no-labels", dest="labels", action="store_const", const=False, help=about)
    about = "the labels of the series are numbers, for a regression"
    add("--targets", dest="labels", action="store_const", const="targets", help=about)
    add("--rate", type=int, metavar="HZ", help="resample audio to this rate")
    add("--channel", type=_channel, metavar="N", help="the channel of audio, from 0, or 'mean'")
    about = "list the audio files that cannot be read, and leave them out"
    add("--skip-damaged", dest="on_error", action="store_const", const=_list_damaged, help=about)
    for axis, table in (("row", "Parquet or of AnnData's obs"), ("col", "AnnData's var")):
        about = f"the columns of {table} to keep (default: all)"
        add(f"--{axis}-attrs", type=_names, metavar="A,B", help=about)


def by_column(parse: Callable[[str], T]) -> Callable[[str], tuple[str, T]]:
    """Return a parser of ``COLUMN=VALUE``. A value alone gets the empty name."""

    def parse_named(text: str) -> tuple[str, T]:
        name, _, value = text.rpartition("=")
        return name, parse(value)

    return parse_named


def _channel(text: str) -> int | str:
    if text != "mean" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a number from 0, or mean, got {text!r}")
    return text if text == "mean" else int(text)


def _list_damaged(error: dr.AudioFileError) -> None:
    print(f"distrag: left out {printable(str(error))}", file=sys.stderr)


def _names(text: str) -> list[str]:
    return text.split(",") if text else []


def _column_names(text: str) -> list[str]:
    if not text:
        raise argparse.ArgumentTypeError("expected the names of one or more columns")
    return _names(text)


def _sizes(text: str) -> tuple[int, ...]:
    if not all(size.strip().isdecimal() for size in text.split(",")):
        raise argparse.ArgumentTypeError(f"expected sizes such as 13 or 2,40, got {text!r}")
    return tuple(map(int, text.split(",")))


def format_by_name(name: str) -> str | None:
    """Return the format that a name's ending, or a prefix such as ``ark:``, implies, or None."""
    if SPECIFIER.match(name) and not name.endswith("wav.scp"):
        return "kaldi"
    name, candidates = name.lower().rstrip("/"), tuple(FORMATS)
    if is_compressed(name):
        name, candidates = name.rpartition(".")[0], _MAY_BE_COMPRESSED
    return next((kind for kind in candidates if name.endswith(FORMATS[kind].endings)), None)


def format_of(name: str, options: argparse.Namespace) -> str:
    """Return the format of a source: that of ``--from``, or else by its name or its contents.

    A ``.zarr`` folder may be a store or AnnData, and any other folder also a Kaldi data
    directory, a Parquet data set or audio. Raise `FileNotFoundError` or `ValueError` if nothing
    tells the format.
    """
    if options.format:
        return str(options.format)
    named, path = format_by_name(name), Path(name)
    if named not in (None, "store"):
        return str(named)
    if is_store(folder_at(name)):
        return "store"
    if (path / "obs").is_dir():
        return "anndata"
    if columns_in(path):
        return "kaldi-dir"
    if any(path.rglob("*.parquet")):
        return "parquet"
    if named or "://" in name:
        return "store"
    path.stat()  # raises if nothing is there
    for matrix in path.glob("*.mtx*"):
        raise ValueError(f"Expected a file, such as {matrix}, got its folder.")
    if any(file.name.lower().endswith(audio.ENDINGS) for file in path.rglob("*")):
        return "audio"
    raise ValueError(
        f"Cannot tell the format of {name} by its name. If it is one of {', '.join(FORMATS)}, "
        "give that with --from."
    )


def open_all(names: list[Any], options: argparse.Namespace, *also_used: str) -> list[Any]:
    """Return a lazy collection for each named file or store, or for each list of audio files.

    Raise `ValueError` if an option for reading applies to none of them, unless it is in
    `also_used`: the options that the caller has a use for.
    """
    formats = [FORMATS["audio" if isinstance(n, list) else format_of(n, options)] for n in names]
    subject = " or ".join(name[0] if isinstance(name, list) else name for name in names)
    keys = {key for format_ in FORMATS.values() for key in format_.arguments}
    given = {
        key: value for key, value in vars(options).items() if key in keys and value is not None
    }
    used = {"column", "dtype", "transpose", *also_used}.union(
        *(format_.arguments for format_ in formats)
    )
    for key in given.keys() - used:
        flag = _FLAGS.get(key, key.replace("_", "-"))
        raise ValueError(f"--{flag} does not apply to {subject}.")
    if options.frame_shape:
        given["frame_shape"] = _frame_shape(dict(options.frame_shape))
    collections, has_columns = [], False
    for name, format_ in zip(names, formats, strict=True):
        arguments = {key: given[key] for key in format_.arguments if key in given}
        if options.kind == "integers" and options.dtype != "int64":
            arguments.pop("dtype", None)  # read them as integers, and convert them below
        if format_.read is dr.read_kaldi_dir:
            arguments["column"] = _directory_column(options)
        rows = format_.read(name, **arguments)
        if format_.read is dr.read_kaldi_dir and isinstance(options.column, str):
            rows = rows[options.column]
        has_columns |= "column" in arguments or isinstance(rows, dr.TableCollection)
        if options.column and "column" not in arguments and isinstance(rows, dr.TableCollection):
            rows = rows[options.column]
        for key in ("transpose", "dtype"):
            if getattr(options, key):
                require_array(rows, f"--{key}")
        if options.transpose and "transpose" not in arguments:
            if not isinstance(rows, dr.CSRCollection):
                raise ValueError(f"--transpose is for sparse matrices, and {name} is not one.")
            rows = rows.T
        collections.append(rows if options.dtype is None else converted(rows, options.dtype))
    if options.column and not has_columns:
        flag = "--column" if isinstance(options.column, str) else "--columns"
        raise ValueError(f"{flag} does not apply to {subject}.")
    return collections


def _directory_column(options: argparse.Namespace) -> Any:
    """Return the column to read from a Kaldi data directory. Features are made from its audio."""
    if isinstance(options.column, list) and len(options.column) > 1:
        raise ValueError("Expected one column of a Kaldi data directory: feats or audio.")
    default = "audio" if getattr(options, "features", None) else None
    return options.column[0] if isinstance(options.column, list) else options.column or default


def require_array(rows: Any, user: str) -> None:
    """Raise `TypeError` if `rows` is a table, which `user`, such as an option, cannot take."""
    if isinstance(rows, dr.TableCollection):
        raise TypeError(
            f"{user} takes one array, not a table. Pick one of {rows.columns} with --column."
        )


def _frame_shape(shapes: dict[str, tuple[int, ...]]) -> Any:
    """Return the argument of `read_parquet` for the values of ``--frame-shape``, by column."""
    if "" in shapes and len(shapes) > 1:
        raise ValueError("Expected a column's name in each --frame-shape, as in feats=13.")
    return shapes.get("", shapes)


def converted(rows: Any, dtype: Any) -> Any:
    """Return the collection with its values cast to `dtype`.

    An integer type must hold every value of the present type, or this raises `ValueError`. With a
    floating-point type, the job fails if it would round a whole number.
    """
    if rows.dtype == (dtype := np.dtype(dtype)):
        return rows
    if dtype.kind != "f":
        if not np.can_cast(rows.dtype, dtype):
            raise ValueError(f"--dtype {dtype} cannot hold all values of the type {rows.dtype}.")
        return rows.astype(dtype)
    if rows._is_sparse:
        return rows._on_entries(Step(Effect.VALUES, chunk_converted, {"dtype": dtype}))
    return rows._apply(Effect.VALUES, chunk_converted, dtype=dtype)


def with_progress(options: argparse.Namespace) -> contextlib.AbstractContextManager[None]:
    """Show a progress bar if the options ask for one. The block must print nothing else."""
    return dr.progress(options.command) if options.progress else contextlib.nullcontext()
