"""From any format to any other."""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path
from typing import Any

import fsspec
import numpy as np

import distrag as dr
from distrag.cli import sources
from distrag.formats.atomic_output import name_is_taken
from distrag.formats.files import local_path
from distrag.formats.kaldi.frameless import AFTER, BEFORE
from distrag.store import Codec

_CODEC = re.compile(r"none|zstd|kaldi(:[1-7])?|u?int(8|16)(:[\d.e+-]+)?")
# The options that each format takes.
_OWN_OPTIONS = {"store": ("codec", "resume"), "kaldi": ("codec", "scp", "text")}
# The only attributes that some formats have a place for.
_ATTRS_HELD = {"kaldi": ("key", BEFORE, AFTER), "ucr": ("label",), "mtx": (), "npz": ()}


def convert(options: argparse.Namespace) -> None:
    """Copy files or stores into a store, or into a file."""
    target = options.target
    kind = options.to or sources.format_by_name(target) or ("" if Path(target).suffix else "store")
    if not kind:
        raise ValueError(f"Cannot tell the format of {target} by its name. Give it with --to.")
    for key in {key for keys in _OWN_OPTIONS.values() for key in keys}:
        if getattr(options, key) and key not in _OWN_OPTIONS.get(kind, ()):
            raise ValueError(f"--{key} does not apply to {target}.")
    if options.frame_shift is not None and not options.segments:
        raise ValueError("--frame-shift does not apply without --segments.")
    if kind != "store":
        _check_files(kind, options)
    with sources.with_progress(options):
        also = ("kind",) if kind == "kaldi" else ()
        rows = _labelled(sources.opened(options.sources, options, also), options)
        left_out = _attrs_left_out(rows, kind, options)
        if kind == "store":
            rows.to_zarr(
                target, mode=options.mode, codec=_codec(options.codec, rows), resume=options.resume
            )
            rows = dr.from_zarr(target)  # a write that had landed before returns its own version
        elif kind == "kaldi":
            method = getattr(_codec(options.codec, rows), "method", None)
            # Under --dtype, integers have become floats.
            own = None if rows.dtype.kind == "f" and options.kind == "integers" else options.kind
            dr.write_kaldi(
                rows, target, options.scp, compression=method, text=options.text, kind=own
            )
        elif kind == "parquet":
            dr.write_parquet(rows, target)
        else:
            getattr(dr, f"write_{kind}")(rows, target)
    print(f"{target} has {len(rows):,} rows")
    if left_out:
        print(f"distrag: its format has no place for the attributes {left_out}", file=sys.stderr)


def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources", nargs="+", metavar="source", help="their rows are joined in turn"
    )
    parser.add_argument("target")
    sources.add_options(parser)
    add = parser.add_argument_group("Kaldi's tables").add_argument
    add("--segments", metavar="FILE", help="cut recordings into utterances")
    add(
        "--frame-shift",
        type=float,
        metavar="SECONDS",
        help="for --segments: one over a waveform's sample rate; the default for features is 0.01",
    )
    add("--table", action="append", default=[], metavar="NAME=FILE", help="such as speaker=utt2spk")
    add = parser.add_argument_group("writing").add_argument
    add("--to", choices=sources.FORMATS, help="the default goes by the name; .zarr is a store")
    add(
        "--mode", choices=("w-", "w", "a"), default="w-", help="create (default), replace or append"
    )
    add(
        "--codec",
        type=_checked_codec,
        help="zstd; kaldi or kaldi:METHOD; or int8, uint8, int16 or uint16, whose range is the "
        "data's unless it follows, as in int8:2.5",
    )
    add("--resume", action="store_true", help="go on from the same command, which was cut off")
    add(
        "--resume-as",
        dest="resume",
        metavar="NAME",
        help="the same, for a write that lands once by name",
        default=False,
    )
    add("--scp", metavar="FILE", help="write a script file beside an ark")
    add("--text", action="store_true", help="write an ark as text")


def _checked_codec(text: str) -> str | None:
    if not _CODEC.fullmatch(text):
        raise argparse.ArgumentTypeError(f"expected such as zstd, kaldi or int8:2.5, got {text!r}")
    return None if text == "none" else text


def _codec(text: str | None, rows: Any) -> Codec:
    if text is None:
        return None
    match text.partition(":"):
        case "zstd", _, _:
            return "zstd"
        case "kaldi", _, method:
            return dr.KaldiCodec(int(method or 1))
        case dtype, _, bound:
            return dr.FixedRange(dtype, float(bound)) if bound else dr.FixedRange.fit(rows, dtype)


def _check_files(kind: str, options: argparse.Namespace) -> None:
    if options.mode == "a":
        raise ValueError("Only a store can be appended to.")
    if kind == "kaldi" and not (options.codec or "kaldi").startswith("kaldi"):
        raise ValueError(f"An ark takes only --codec kaldi, not {options.codec}.")
    for name in filter(None, (options.target, options.scp)):
        if options.mode == "w-" and _exists(name, kind):
            raise name_is_taken(name)  # before any work; the writer checks again at its end


def _exists(name: str, kind: str) -> bool:
    if kind == "parquet":
        system, path = fsspec.url_to_fs(name)
        return bool(system.exists(path))
    return local_path(re.sub("^(ark|scp):", "", name)).exists()


def _attrs_left_out(rows: Any, kind: str, options: argparse.Namespace) -> list[str]:
    """List the attributes that the target cannot hold. One that was asked for is an error."""
    if kind not in _ATTRS_HELD:
        return []
    left_out = [name for name in rows.row_attrs if name not in _ATTRS_HELD[kind]]
    left_out += rows._schema.col_attrs
    tables = (table.partition("=")[0] for table in options.table)
    asked_for = {*tables, *(options.row_attrs or ()), *(options.col_attrs or ())}
    if lost := [name for name in left_out if name in asked_for]:
        raise ValueError(
            f"{options.target} has no place for the attributes {lost}. Convert to a store, which "
            "holds any, or do not ask for them."
        )
    return left_out


def _labelled(collections: list[Any], options: argparse.Namespace) -> Any:
    if all(own.dtype.kind == "f" for own in collections):  # one file may have needed float64
        dtype = np.result_type(*(own.dtype for own in collections))
        collections = [sources.converted(own, dtype) for own in collections]
    rows = dr.concatenate(collections) if len(collections) > 1 else collections[0]
    if options.segments:
        rows = dr.cut_segments(rows, options.segments, frame_shift=options.frame_shift)
    for table in options.table:
        name, _, path = table.partition("=")
        if not (name and path):
            raise ValueError(f"Expected NAME=FILE after --table, got {table!r}.")
        rows = dr.with_tables(rows, **{name: path})
    return rows


COMMANDS = {convert: _add_options}
