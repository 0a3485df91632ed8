"""Describing and looking after stores."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from dask.utils import format_bytes
from numpy.typing import NDArray

import distrag as dr
from distrag.arrays.core.schema import describe_shape, dtype_name
from distrag.cli import sources

_MOST_BINS, _LONGEST_BAR = 10, 40
_MODES = {
    "w-": "created",
    "w": "replaced",
    "a": "appended",
    "compact": "compacted",
    "vacuum": "vacuumed",
}


def info(options: argparse.Namespace) -> None:
    """Show the schema, sizes, versions and row lengths of a store or a file."""
    with sources.with_progress(options):
        (rows,) = sources.opened([options.source], options)
        schema, lengths = rows._schema, _lengths(rows)
    facts = {
        "kind": schema.kind,
        "shape": describe_shape(rows.shape),
        "dtype": rows.dtype,
        "row_attrs": _listed(dict(schema.row_attrs)),
        "col_attrs": _listed({n: dtype_name(attr.dtype) for n, attr in schema.col_attrs.items()}),
        "partitions": f"{rows.npartitions:,}",
    }
    if lengths is not None:
        facts["items" if schema.columns is None else "entries"] = f"{lengths.sum():,}"
    facts["in memory"] = format_bytes(int(rows._plan.nbytes.sum()))
    store = (
        dr.Store(options.source) if sources.format_of(options.source, options) == "store" else None
    )
    if store:
        facts["on disk"] = f"{format_bytes(store.nbytes)}, with all versions"
    print(*(f"{name:11}{fact}" for name, fact in facts.items() if fact != ""), sep="\n")
    if store:
        print("", *_versions(store), sep="\n")
    if lengths is not None and len(lengths):
        print("", *_histogram(lengths), sep="\n")


def verify(options: argparse.Namespace) -> None:
    """Read all of a store, and check every checksum."""
    with sources.with_progress(options):
        count = dr.Store(options.store).verify(options.version)
    print(f"{options.store} is whole: {count:,} partition(s) verified")


def versions(options: argparse.Namespace) -> None:
    """List the versions of a store. The option --version of other commands opens one."""
    print(*_versions(dr.Store(options.store)), sep="\n")


def compact(options: argparse.Namespace) -> None:
    """Join a store's small partitions, up to --partition-size, in a new version."""
    before = (store := dr.Store(options.store)).open().npartitions
    with sources.with_progress(options):
        after = store.compact().npartitions
    print(f"{options.store} had {before:,} partition(s), and has {after:,}")


def vacuum(options: argparse.Namespace) -> None:
    """Remove a store's old versions for good, and the files that nothing needs."""
    own = {"keep": options.keep, "abandon": options.abandon, "dry_run": options.dry_run}
    gone = dr.Store(options.store).vacuum(**own)
    span = f" ({gone.versions[0]} to {gone.versions[-1]})" if gone.versions else ""
    print(
        "would remove" if options.dry_run else "removed",
        f"{len(gone.versions):,} version(s){span}, {gone.abandoned:,} unfinished write(s)",
        f"and {gone.parts:,} part(s) of {format_bytes(gone.nbytes)}",
    )
    if gone.spared:
        print(f"{gone.spared:,} unfinished write(s) may go on or be resumed; --abandon ends them")


def printable(text: str) -> str:
    """Escape text that a terminal would act on."""
    return text if text.isprintable() else repr(text)


def _listed(types: Mapping[str, str]) -> str:
    return ", ".join(f"{printable(name)} ({kind})" for name, kind in types.items())


def _lengths(rows: Any) -> NDArray[np.int64] | None:
    if isinstance(rows, dr.DenseCollection):
        return None
    lengths = rows.getnnz(axis=1) if isinstance(rows, dr.CSRCollection) else rows.lengths()
    return np.asarray(lengths.compute())


def _versions(store: dr.Store) -> Iterator[str]:
    yield f"version  {'published (UTC)':19}  {'how':9}  {'rows':>13}  partitions  codecs"
    for version in store.versions():
        time = f"{version.published:%Y-%m-%d %H:%M:%S}" if version.published else ""
        codecs = ", ".join(str(codec or "none") for codec in version.codecs)
        yield (
            f"{version.number:7}  {time:19}  {_MODES.get(version.mode, ''):9}  {version.rows:13,}  "
            f"{version.partitions:10,}  {codecs}"
        )


def _histogram(lengths: NDArray[np.int64]) -> Iterator[str]:
    least, median, most = int(lengths.min()), int(np.median(lengths)), int(lengths.max())
    yield f"lengths from {least:,} to {most:,}, median {median:,}"
    if most - least > 20 * (median - least + 1):  # even bins would put nearly all in the first
        edges = least - 1 + np.geomspace(1, most - least + 2, _MOST_BINS + 1).round().astype(int)
    else:
        step = (most - least) // _MOST_BINS + 1
        edges = np.arange(least, most + step + 1, step)
    counts, edges = np.histogram(lengths, np.unique(edges))
    spans = [f"{a:,}" + f"-{b - 1:,}" * int(b > a + 1) for a, b in itertools.pairwise(edges)]
    for span, count in zip(spans, counts, strict=True):
        bar = "#" * -(-_LONGEST_BAR * int(count) // int(counts.max()))
        yield f"{span:>{len(spans[-1]) + 2}}  {count:{len(f'{counts.max():,}')},}  {bar}".rstrip()


def _add_info_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a store or a file")
    sources.add_options(parser)


def _add_store(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store")


def _add_verify_options(parser: argparse.ArgumentParser) -> None:
    _add_store(parser)
    parser.add_argument("--version", type=int, help="the default is all of them")


def _add_vacuum_options(parser: argparse.ArgumentParser) -> None:
    _add_store(parser)
    add = parser.add_argument
    add("--keep", type=int, default=1, help="how many of the latest versions stay (default: 1)")
    add("--abandon", action="store_true", help="end unfinished writes too, even running ones")
    add("--dry-run", action="store_true", help="only report what would go")


COMMANDS = {
    info: _add_info_options,
    versions: _add_store,
    verify: _add_verify_options,
    compact: _add_store,
    vacuum: _add_vacuum_options,
}
