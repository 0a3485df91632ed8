"""The subcommands ``info``, ``versions``, ``verify``, ``compact`` and ``vacuum``."""

from __future__ import annotations

import argparse
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from dask.utils import format_bytes
from numpy.typing import NDArray

import distrag as dr
from distrag.arrays import Schema
from distrag.arrays.core.schema import describe_shape, dtype_name
from distrag.cli import sources
from distrag.cli.terminal import printable

_MAX_BINS, _MAX_BAR_LENGTH = 10, 40
_MODES = {
    "w-": "created",
    "w": "replaced",
    "a": "appended",
    "compact": "compacted",
    "vacuum": "vacuumed",
}


def info(options: argparse.Namespace) -> None:
    """Show the schema, metadata, sizes, versions and row lengths of a store or a file."""
    with sources.with_progress(options):
        (rows,) = sources.open_all([options.source], options)
        schema, lengths = rows._schema, _lengths(rows)
    facts = {
        "kind": schema.kind,
        **_layout(rows),
        "row_attrs": _listed(dict(schema.row_attrs)),
        "col_attrs": _listed({n: dtype_name(attr.dtype) for n, attr in schema.col_attrs.items()}),
        "metadata": "" if schema.fields else _metadata(schema),
        "partitions": f"{rows.npartitions:,}",
    }
    if lengths is not None:
        facts["items" if schema.columns is None else "entries"] = f"{lengths.sum():,}"
    facts["in memory"] = format_bytes(int(rows._plan.nbytes.sum()))
    is_store = sources.format_of(options.source, options) == "store"
    store = dr.Store(options.source) if is_store else None
    if store:
        facts["on disk"] = f"{format_bytes(store.nbytes)}, with all versions"
    print(*(f"{name:11}{fact}" for name, fact in facts.items() if fact != ""), sep="\n")
    if schema.fields:
        print("", *_columns(schema), sep="\n")
    if store:
        print("", *_versions(store), sep="\n")
    if lengths is not None and len(lengths):
        print("", *_histogram(lengths), sep="\n")


def verify(options: argparse.Namespace) -> None:
    """Read a whole store, and check every checksum."""
    with sources.with_progress(options):
        count = dr.Store(options.store).verify(options.version)
    print(f"{options.store} is whole: {count:,} partition(s) verified")


def versions(options: argparse.Namespace) -> None:
    """List the versions of a store. Other commands open one of them with --version."""
    print(*_versions(dr.Store(options.store)), sep="\n")


def compact(options: argparse.Namespace) -> None:
    """Join a store's small partitions, up to --partition-size, in a new version."""
    before = (store := dr.Store(options.store)).open().npartitions
    with sources.with_progress(options):
        after = store.compact().npartitions
    print(f"{options.store} had {before:,} partition(s), and has {after:,}")


def vacuum(options: argparse.Namespace) -> None:
    """Permanently remove a store's old versions, and the files that no version needs."""
    store = dr.Store(options.store)
    gone = store.vacuum(keep=options.keep, abandon=options.abandon, dry_run=options.dry_run)
    span = f" ({gone.versions[0]} to {gone.versions[-1]})" if gone.versions else ""
    print(
        "would remove" if options.dry_run else "removed",
        f"{len(gone.versions):,} version(s){span}, {gone.abandoned:,} unfinished write(s)",
        f"and {gone.parts:,} part(s) of {format_bytes(gone.nbytes)}",
    )
    if gone.spared:
        print(f"{gone.spared:,} unfinished write(s) may go on or be resumed; --abandon ends them")


def _listed(types: Mapping[str, str]) -> str:
    return ", ".join(f"{printable(name)} ({kind})" for name, kind in types.items())


def _layout(rows: Any) -> dict[str, str]:
    if isinstance(rows, dr.TableCollection):
        return {"rows": f"{len(rows):,}"}
    return {"shape": describe_shape(rows.shape), "dtype": str(rows.dtype)}


def _metadata(schema: Schema) -> str:
    entries = schema.metadata.entries
    return printable(json.dumps(entries, ensure_ascii=False)) if entries else ""


def _columns(schema: Schema) -> Iterator[str]:
    """Yield the lines of a list of a table's columns."""
    lines = [("column", "each row", "metadata")]
    lines += [(printable(name), own.describe_row(), _metadata(own)) for name, own in schema.fields]
    name_width, type_width = (max(len(line[at]) for line in lines) for at in range(2))
    for name, row_type, metadata in lines:
        yield f"{name:{name_width}}  {row_type:{type_width}}  {metadata}".rstrip()


def _lengths(rows: Any) -> NDArray[np.int64] | None:
    """Compute each row's number of items or stored entries. Dense rows and tables give None."""
    if isinstance(rows, dr.DenseCollection | dr.TableCollection):
        return None
    lengths = rows.getnnz(axis=1) if isinstance(rows, dr.CSRCollection) else rows.lengths()
    return np.asarray(lengths.compute())


def _versions(store: dr.Store) -> Iterator[str]:
    """Yield the lines of a table of the store's versions."""
    yield f"version  {'published (UTC)':19}  {'how':9}  {'rows':>13}  partitions  codecs"
    for version in store.versions():
        time = f"{version.published:%Y-%m-%d %H:%M:%S}" if version.published else ""
        codecs = ", ".join(str(codec or "none") for codec in version.codecs)
        yield (
            f"{version.number:7}  {time:19}  {_MODES.get(version.mode, ''):9}  {version.rows:13,}  "
            f"{version.partitions:10,}  {codecs}"
        )


def _histogram(lengths: NDArray[np.int64]) -> Iterator[str]:
    """Yield the lines of a histogram, whose bins grow geometrically if a few rows are huge."""
    least, median, most = int(lengths.min()), int(np.median(lengths)), int(lengths.max())
    yield f"lengths from {least:,} to {most:,}, median {median:,}"
    if most - least > 20 * (median - least + 1):  # even bins would put nearly all in the first
        edges = least - 1 + np.geomspace(1, most - least + 2, _MAX_BINS + 1).round().astype(int)
    else:
        step = (most - least) // _MAX_BINS + 1
        edges = np.arange(least, most + step + 1, step)
    counts, edges = np.histogram(lengths, np.unique(edges))
    spans = [f"{a:,}-{b - 1:,}" if b > a + 1 else f"{a:,}" for a, b in itertools.pairwise(edges)]
    span_width, count_width = len(spans[-1]) + 2, len(f"{counts.max():,}")
    for span, count in zip(spans, counts, strict=True):
        bar = "#" * -(-_MAX_BAR_LENGTH * int(count) // int(counts.max()))
        yield f"{span:>{span_width}}  {count:{count_width},}  {bar}".rstrip()


def add_commands(new_command: Callable[..., argparse.ArgumentParser]) -> None:
    """Register this module's subcommands and their options."""
    parser = new_command(info)
    parser.add_argument("source", help="a store or a file")
    sources.add_options(parser)

    parsers = {run: new_command(run) for run in (versions, verify, compact, vacuum)}
    for parser in parsers.values():
        parser.add_argument("store")
    parsers[verify].add_argument("--version", type=int, help="the one to check (default: all)")
    add = parsers[vacuum].add_argument
    add("--keep", type=int, default=1, help="how many of the latest versions stay (default: 1)")
    add("--abandon", action="store_true", help="end unfinished writes too, even running ones")
    add("--dry-run", action="store_true", help="only report what would be removed")
