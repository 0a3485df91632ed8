"""Telling a file's format by its name, and opening it."""

from __future__ import annotations

import argparse
import contextlib
from pathlib import Path
from typing import Any

import numpy as np

import distrag as dr
from distrag.arrays.steps import Effect, Step
from distrag.formats.compression import is_compressed
from distrag.formats.kaldi.locations import SPECIFIER
from distrag.formats.kaldi.records import KINDS
from distrag.formats.whole_numbers import chunk_converted
from distrag.store import folder_at
from distrag.store.versions import is_store

_ENDINGS = {
    "kaldi": (".ark", ".scp"),
    "parquet": (".parquet", ".pq"),
    "anndata": (".h5ad", ".zarr.zip"),
    "mtx": (".mtx",),
    "npz": (".npz",),
    "ucr": (".tsv", ".txt", ".csv", ".ts"),
    "store": (".zarr",),
}
FORMATS = tuple(_ENDINGS)
_MAY_BE_COMPRESSED = "kaldi", "mtx", "ucr"

# The options that each reader takes.
_READERS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "kaldi": (dr.read_kaldi, ("kind", "dtype")),
    "parquet": (dr.read_parquet, ("column", "frame_shape", "row_attrs")),
    "anndata": (dr.read_anndata, ("layer", "raw", "row_attrs", "col_attrs")),
    "mtx": (dr.read_mtx, ("transpose",)),
    "npz": (dr.read_npz, ()),
    "ucr": (dr.read_ucr, ("dtype", "labels", "header")),
    "store": (dr.from_zarr, ("version",)),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    """Add those that say how to read."""
    add = parser.add_argument_group("reading").add_argument
    add("--from", dest="format", choices=FORMATS, help="the default goes by the name")
    add("--version", type=int, help="of a store; the default is the latest")
    add("--column", help="the Parquet column that holds the values (default: values)")
    add(
        "--frame-shape",
        type=_sizes,
        metavar="N[,M]",
        help="the sizes of a Parquet column's innermost lists, which then become dense axes",
    )
    add("--kind", choices=KINDS, help="of the Kaldi objects that are read or written")
    add("--layer", help="of AnnData, in the place of X")
    add("--raw", action="store_true", default=None, help="read AnnData's raw.X")
    add(
        "--transpose", action="store_true", default=None, help="make a sparse matrix's columns rows"
    )
    add(
        "--dtype",
        choices=("float32", "float64", "int64"),
        help="convert the values; it is an error if that would round a whole number",
    )
    add(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether delimited text has a line of headings; by default its first lines tell",
    )
    add("--no-labels", dest="labels", action="store_false", default=None, help="series have none")
    add(
        "--targets",
        dest="labels",
        action="store_const",
        const="targets",
        help="the labels of series are numbers, for a regression",
    )
    for name, where in (("row", "Parquet or of AnnData's obs"), ("col", "AnnData's var")):
        about = f"the columns of {where} to keep (default: all)"
        add(
            f"--{name}-attrs",
            type=lambda text: text.split(",") if text else [],
            metavar="A,B",
            help=about,
        )


def _sizes(text: str) -> tuple[int, ...]:
    if not all(size.strip().isdecimal() for size in text.split(",")):
        raise argparse.ArgumentTypeError(f"expected sizes such as 13 or 2,40, got {text!r}")
    return tuple(map(int, text.split(",")))


def format_by_name(name: str) -> str | None:
    """Return the format that a name's ending, or Kaldi's prefix, stands for."""
    if SPECIFIER.match(name):
        return "kaldi"
    name, formats = name.lower().rstrip("/"), FORMATS
    if is_compressed(name):
        name, formats = name.rpartition(".")[0], _MAY_BE_COMPRESSED
    return next((own for own in formats if name.endswith(_ENDINGS[own])), None)


def format_of(name: str, options: argparse.Namespace) -> str:
    """Return the format of something to read."""
    if options.format:
        return str(options.format)
    named, path = format_by_name(name), Path(name)
    if named not in (None, "store"):
        return str(named)
    if is_store(folder_at(name)):
        return "store"
    if (path / "obs").is_dir():
        return "anndata"
    if any(path.rglob("*.parquet")):
        return "parquet"
    if named or "://" in name:
        return "store"
    path.stat()
    for matrix in path.glob("*.mtx*"):
        raise ValueError(f"Expected a file, such as {matrix}, got its folder.")
    raise ValueError(
        f"Cannot tell the format of {name} by its name. If it is one of {', '.join(FORMATS)}, "
        "give that with --from."
    )


def opened(names: list[str], options: argparse.Namespace, also: tuple[str, ...] = ()) -> list[Any]:
    """Return a collection for each name. Each option must suit one of them, or be in `also`."""
    readers = [_READERS[format_of(name, options)] for name in names]
    given = {
        key: value
        for _, keys in _READERS.values()
        for key in keys
        if (value := getattr(options, key)) is not None
    }
    known = {"dtype", "transpose", *also}.union(*(keys for _, keys in readers))
    for key in given.keys() - known:
        flag = "no-labels or --targets" if key == "labels" else key.replace("_", "-")
        raise ValueError(f"--{flag} does not apply to {' or '.join(names)}.")
    given.setdefault("column", "values")
    collections = []
    for name, (read, keys) in zip(names, readers, strict=True):
        own = {key: given[key] for key in keys if key in given}
        if options.kind == "integers" and options.dtype != "int64":
            own.pop("dtype", None)
        rows = read(name, **own)
        if options.transpose and "transpose" not in own:
            if not isinstance(rows, dr.CSRCollection):
                raise ValueError(f"--transpose is for sparse matrices, and {name} is not one.")
            rows = rows.T
        collections.append(rows if options.dtype is None else converted(rows, options.dtype))
    return collections


def converted(rows: Any, dtype: Any) -> Any:
    """Return a collection with values of another type, in which no whole number is rounded."""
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
    """Show a bar if one is wanted. Nothing else may be printed inside the block."""
    return dr.progress(options.command) if options.progress else contextlib.nullcontext()
