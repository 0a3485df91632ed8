"""Stream the named columns of Parquet files, each in its own types.

Dask's reader would cast the files of a partitioned folder to the types of the first.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from distrag.formats.compression import format_ending, is_compressed
from distrag.formats.extras import required
from distrag.formats.files import Location, naming_errors, require_each_once
from distrag.formats.long.lines import Roles
from distrag.formats.parquet.dataset import ENDINGS, Shard, hive_columns_of, shards_at
from distrag.formats.parquet.footer import with_int96_unit

# Some writers add the codec that they used inside the file, as in "a.parquet.gzip".
_CODECS = "", ".brotli", ".gz", ".gzip", ".lz4", ".snappy", ".zst", ".zstd"
_ENDINGS = "/", *(ending + codec for ending in ENDINGS for codec in _CODECS)
_BLOCK_LINES = 1 << 20
_LINES_PER_TASK = 4 * _BLOCK_LINES


@dataclass(frozen=True)
class RowGroups:
    """Consecutive row groups of a file. The shard has only the wanted columns of its folders."""

    shard: Shard
    groups: tuple[int, ...]
    first_line: int
    wanted: tuple[str, ...]

    @property
    def path(self) -> str:
        """The path of the file."""
        return self.shard.path

    def __dask_tokenize__(self) -> object:
        return self.shard.identity, self.groups, self.wanted

    def __call__(self) -> Iterator[Any]:
        """Yield Arrow tables."""
        pa, first = required("pyarrow"), self.first_line
        with self.shard.open() as parquet:
            stored = [name for name in self.wanted if name in parquet.schema_arrow.names]
            for batch in parquet.iter_batches(_BLOCK_LINES, self.groups, stored):
                table = self.shard.add_implicit_columns(pa.table(batch), parquet, first)
                for name in (name for name, text in self.shard.hive_columns if not text):
                    table = table.drop_columns(name).append_column(name, pa.nulls(len(table)))
                yield table.select(self.wanted)
                first += len(table)

    def naming_lines(self) -> contextlib.AbstractContextManager[None]:
        """Put the path before the message of any error."""
        return naming_errors(self.path)


def is_parquet(path: Location) -> bool:
    """Tell whether a path is that of a folder, or ends as Parquet files do."""
    return os.fspath(path).lower().endswith(_ENDINGS) or Path(path).expanduser().is_dir()


def row_groups_at(paths: Sequence[Location], roles: Roles) -> list[RowGroups]:
    """Return the lines of the files that `read_parquet` would find, in a piece for each task."""
    shards = [shard for path in paths for shard in shards_at(path, {})]
    require_each_once([shard.origin.store for shard in shards])
    return [piece for shard in shards for piece in _pieces(shard, roles)]


def _pieces(shard: Shard, roles: Roles) -> Iterator[RowGroups]:
    _require_no_text(Path(shard.path))
    with shard.open() as parquet:
        if not parquet.metadata.num_rows:
            return
        implicit = set(roles.names).difference(parquet.schema_arrow.names)
        folders = dict(hive_columns_of(shard.path.split("/")[:-1]))
        shard = replace(shard, hive_columns=tuple(f for f in folders.items() if f[0] in implicit))
        roles.require_among(shard.schema(parquet).names)
        leaves = (leaf for leaf in parquet.schema if leaf.path in roles.names)
        shard = with_int96_unit(shard, parquet, leaves)
        sizes = [parquet.metadata.row_group(at).num_rows for at in range(parquet.num_row_groups)]
    starts = np.cumsum([0, *sizes]).tolist()
    for _, run in itertools.groupby(range(len(sizes)), lambda at: starts[at] // _LINES_PER_TASK):
        yield RowGroups(shard, groups := tuple(run), starts[groups[0]], roles.names)


def _require_no_text(path: Path) -> None:
    if format_ending(path) in (".csv", ".tsv"):
        ending = "".join(path.suffixes[-1 - is_compressed(path) :])
        raise ValueError(
            f"Expected only Parquet files, got {path}. To read text files, pass only those, with "
            f"a glob such as {str(path.with_name('*' + ending))!r}."
        )
