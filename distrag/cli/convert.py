"""The subcommand ``convert``, which copies rows from any format to any other."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fsspec
import numpy as np

import distrag as dr
from distrag.cli import sources
from distrag.formats.atomic_output import name_is_taken
from distrag.formats.audio.listing import is_script
from distrag.formats.files import local_path
from distrag.formats.kaldi.frameless import AFTER, BEFORE
from distrag.store import Codec

_CODEC = re.compile(r"none|zstd|kaldi(:[1-7])?|u?int(8|16)(:[\d.e+-]+)?")
# The options for writing that apply to some formats only.
_WRITE_OPTIONS = {
    "store": ("codec", "resume"),
    "kaldi": ("codec", "scp", "text"),
    "kaldi-dir": ("codec",),
}
# The only attributes that these formats can hold. The other formats hold any.
_ATTRS_HELD = {"kaldi": ("key", BEFORE, AFTER), "ucr": ("label",), "mtx": (), "npz": ()}
_HOLD_TABLES = "store", "parquet", "kaldi-dir"
_FEATURES = re.compile(r"(fbank|mfcc)(?::(\d{1,4}))?")
_MFCC_BINS = 23


def convert(options: argparse.Namespace) -> None:
    """Copy files or stores into a store, or into a file."""
    target = options.target
    kind = options.to or sources.format_by_name(target)
    if not kind and Path(target).suffix:
        raise ValueError(f"Cannot tell the format of {target} by its name. Give it with --to.")
    if (kind := kind or "store") == "audio":
        raise ValueError("Audio is written as a Kaldi data directory, with --to kaldi-dir.")
    options.codec = [] if options.codec == [("", None)] else options.codec  # none suits any format
    for key in {key for keys in _WRITE_OPTIONS.values() for key in keys}:
        if getattr(options, key) and key not in _WRITE_OPTIONS.get(kind, ()):
            raise ValueError(f"--{key} does not apply to {target}.")
    if options.frame_shift is not None and not options.segments:
        raise ValueError("--frame-shift does not apply without --segments.")
    if kind != "store":
        _check_files(kind, options)
    with sources.with_progress(options):
        rows = _opened(options, kind)
        if options.features:
            rows = _with_features(rows, *options.features)
        if kind == "kaldi-dir" and not isinstance(rows, dr.TableCollection):
            rows = dr.table({"audio" if "rate" in rows.metadata else "feats": rows})
        elif kind == "kaldi" and isinstance(rows, dr.TableCollection) and len(rows.columns) == 1:
            rows = rows[rows.columns[0]]
        if kind not in _HOLD_TABLES:
            sources.require_array(rows, f"The format {kind}")
        left_out, codec = _attrs_left_out(rows, kind, options), _codecs(dict(options.codec), rows)
        if kind == "store":
            rows.to_zarr(target, mode=options.mode, codec=codec, resume=options.resume)
            # Not to_zarr's result, which is an old version if a named write had already finished.
            rows = dr.from_zarr(target)
        elif kind == "kaldi":
            _write_kaldi(rows, codec, options)
        elif kind == "kaldi-dir":
            dr.write_kaldi_dir(
                rows, target, compression=getattr(codec.get("feats"), "method", None)
            )
        else:
            getattr(dr, f"write_{kind}")(rows, target)
    print(f"{target} has {len(rows):,} rows")
    if left_out:
        print(f"distrag: that format has no place for the attributes {left_out}", file=sys.stderr)


def add_commands(new_command: Callable[..., argparse.ArgumentParser]) -> None:
    """Register ``convert`` and its options."""
    parser = new_command(convert)
    parser.add_argument("sources", nargs="+", metavar="source", help="files or stores to join")
    parser.add_argument("target", help="the file or store to write")
    sources.add_options(parser)
    add = parser.add_argument_group("Kaldi's tables").add_argument
    add("--segments", metavar="FILE", help="cut recordings into utterances")
    about = "for --segments, if the metadata has no rate or frame_shift; for features, 0.01"
    add("--frame-shift", type=float, metavar="SECONDS", help=about)
    about = "attach a table as a row attribute, as in speaker=utt2spk"
    add("--table", action="append", default=[], metavar="NAME=FILE", help=about)
    about = "compute features from audio: fbank or mfcc, with their channels, as in fbank:80"
    parser.add_argument("--features", type=_parsed_features, metavar="KIND[:N]", help=about)
    add = parser.add_argument_group("writing").add_argument
    add("--to", choices=sources.FORMATS, help="by default the name decides; .zarr is a store")
    about = "create (default), replace or append"
    add("--mode", choices=("w-", "w", "a"), default="w-", help=about)
    add(
        "--codec",
        action="append",
        default=[],
        type=sources.by_column(_checked_codec),
        metavar="[COLUMN=]CODEC",
        help="zstd; kaldi or kaldi:METHOD; or int8, uint8, int16 or uint16, whose range is the "
        "data's unless it follows, as in int8:2.5. Repeat it for a table's columns",
    )
    add("--resume", action="store_true", help="continue the same command after an interruption")
    about = "like --resume, and names the write, so that a repeat of a finished one adds nothing"
    add("--resume-as", dest="resume", metavar="NAME", help=about)
    add("--scp", metavar="FILE", help="write a script file beside an ark")
    add("--text", action="store_true", help="write an ark as text")


def _parsed_features(text: str) -> tuple[str, int | None]:
    if not (match := _FEATURES.fullmatch(text)):
        raise argparse.ArgumentTypeError(
            f"expected features such as fbank:80 or mfcc, got {text!r}"
        )
    return match[1], None if match[2] is None else int(match[2])


def _with_features(rows: Any, kind: str, channels: int | None) -> Any:
    """Replace waveforms, or a table's column of them, by their features."""
    if isinstance(rows, dr.TableCollection):
        return rows.assign(feats=_with_features(rows["audio"], kind, channels)).drop("audio")
    if "rate" not in rows.metadata:
        raise ValueError("--features applies to audio, and these rows have no sample rate.")
    if channels is None:
        return getattr(dr.speech, kind)(rows)
    if kind == "fbank":
        return dr.speech.fbank(rows, channels)
    return dr.speech.mfcc(rows, max(channels, _MFCC_BINS), ceps=channels)


def _checked_codec(text: str) -> str | None:
    if not _CODEC.fullmatch(text):
        raise argparse.ArgumentTypeError(
            f"expected a codec such as zstd, kaldi or int8:2.5, got {text!r}"
        )
    return None if text == "none" else text


def _codecs(given: dict[str, str | None], rows: Any) -> Any:
    """Return the codec of an array, or those of a table's columns, for each ``--codec``."""
    default = given.pop("", None)
    if not isinstance(rows, dr.TableCollection):
        for name in given:
            raise ValueError(f"Expected --codec without {name}=, since these rows are no table.")
        return _codec(default, rows)
    if default not in (None, "zstd") and len(rows.columns) > 1:
        raise ValueError(
            f"Expected a lossy codec for named columns, as in --codec {rows.columns[0]}={default}. "
            f"The columns are {rows.columns}."
        )
    texts = dict.fromkeys(rows.columns, default) | given
    return {name: _codec(text, rows[name]) for name, text in texts.items() if text}


def _codec(text: str | None, rows: Any) -> Codec:
    """Return the codec that ``--codec`` names. A range that is not given is fitted to `rows`."""
    if text is None:
        return None
    match text.partition(":"):
        case "zstd", _, _:
            return "zstd"
        case "kaldi", _, method:
            return dr.KaldiCodec(int(method or 1))
        case dtype, _, bound:
            return dr.FixedRange(dtype, float(bound)) if bound else dr.FixedRange.fit(rows, dtype)


def _write_kaldi(rows: Any, codec: Codec, options: argparse.Namespace) -> None:
    # If --dtype has turned integers into floats, --kind described only what was read.
    kind = None if rows.dtype.kind == "f" and options.kind == "integers" else options.kind
    ark, method = options.target, getattr(codec, "method", None)
    dr.write_kaldi(rows, ark, options.scp, compression=method, text=options.text, kind=kind)


def _check_files(kind: str, options: argparse.Namespace) -> None:
    """For a target that is no store, raise if an option does not suit it or its name is taken."""
    if options.mode == "a":
        raise ValueError("Only a store can be appended to.")
    for _, codec in options.codec:
        if kind.startswith("kaldi") and not (codec or "kaldi").startswith("kaldi"):
            raise ValueError(f"An ark takes only --codec kaldi, not {codec}.")
    for name in filter(None, (options.target, options.scp)):
        if options.mode == "w-" and _exists(name, kind):
            raise name_is_taken(name)  # before any work; the writer checks again at its end


def _exists(name: str, kind: str) -> bool:
    if kind == "parquet":
        system, path = fsspec.url_to_fs(name)
        return bool(system.exists(path))
    return local_path(re.sub("^(ark|scp):", "", name)).exists()


def _attrs_left_out(rows: Any, kind: str, options: argparse.Namespace) -> list[str]:
    """Return the attributes that the target cannot hold, or raise if an option asked for one."""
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


def _opened(options: argparse.Namespace, kind: str) -> Any:
    """Concatenate the sources, and apply ``--segments`` and each ``--table`` to the result."""
    names, also_used = options.sources, ["kind"] if kind == "kaldi" else []  # an ark's kind too
    is_audio = all(sources.format_of(name, options) == "audio" for name in names)
    if is_audio and not any(map(is_script, names)):
        names = [names]  # As one list, the files share partitions and get distinct keys.
    # Only `read_audio` itself can follow the channels that segments name.
    is_cut = is_audio and len(names) == 1 and options.frame_shift is None
    reading = options if is_cut else argparse.Namespace(**vars(options) | {"segments": None})
    collections = sources.open_all(names, reading, *also_used)
    are_arrays = not any(isinstance(part, dr.TableCollection) for part in collections)
    if are_arrays and all(part.dtype.kind == "f" for part in collections):  # one may need float64
        dtype = np.result_type(*(part.dtype for part in collections))
        collections = [sources.converted(part, dtype) for part in collections]
    rows = dr.concatenate(collections) if len(collections) > 1 else collections[0]
    if options.segments and not is_cut:
        sources.require_array(rows, "--segments")
        rows = dr.cut_segments(rows, options.segments, frame_shift=options.frame_shift)
    for table in options.table:
        name, _, path = table.partition("=")
        if not (name and path):
            raise ValueError(f"Expected NAME=FILE after --table, got {table!r}.")
        rows = dr.with_tables(rows, **{name: path})
    return rows
