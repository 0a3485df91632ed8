"""Find and open the files of a Parquet data set."""

from __future__ import annotations

import contextlib
import glob
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import fsspec
from fsspec.implementations.local import LocalFileSystem

from distrag.formats.extras import required
from distrag.formats.files import Location, naming_errors, natural_order
from distrag.graph.plans.provenance import Origin

ENDINGS = ".parquet", ".parq", ".pq"

_STATE_KEYS = ("size", "mtime", "ETag", "etag", "generation", "last_modified")
_BUFFER_BYTES = 1 << 20
_SUMMARY_FILES = ("_SUCCESS", "_metadata", "_common_metadata")
_TABLE_LOGS = ("_delta_log", ".hoodie")


@dataclass(frozen=True)
class Shard:
    """One Parquet file on the fsspec file system `system`."""

    system: Any
    path: str
    state: str
    """Its size, time and version tags when it was found, by which a later change is detected."""
    hive_columns: tuple[tuple[str, str], ...] = ()
    """The (name, value) pairs in the names of its folders, such as ``speaker=a/``."""
    int96_unit: str = "us"
    """The unit in which to read times of Parquet's old INT96 type, which declares none."""

    @classmethod
    def at(cls, system: Any, path: str, folders: Iterable[str] = ()) -> Shard:
        """Record a file's state. `folders` are those from the data set's root down to the file."""
        return cls(system, path, _state_of(system, path), hive_columns_of(folders))

    @property
    def identity(self) -> tuple[str, ...]:
        """What tells the file, in its present state, from any other."""
        return str(self.system.protocol), self.path, self.state

    @property
    def origin(self) -> Origin:
        """The file's identity in the provenance of rows that are read from it."""
        system = getattr(self.system, "fs", self.system)  # a cache wraps another file system
        path = os.path.realpath(self.path) if isinstance(system, LocalFileSystem) else self.path
        return Origin(system.unstrip_protocol(path), version=0, is_pinned=True)

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        """Yield a ``ParquetFile``, if the file is unchanged. Errors in the block get its path."""
        if _state_of(self.system, self.path) != self.state:
            raise OSError(f"{self.path} has changed since it was opened. Open it again.")
        with naming_errors(self.path), self.system.open(self.path) as file:
            yield required("pyarrow.parquet").ParquetFile(
                file,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit=self.int96_unit,
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,  # it would hold a whole column in memory
            )

    def schema(self, parquet: Any) -> Any:
        """Return the Arrow schema of the open file `parquet`, including its implicit columns."""
        nothing = required("pyarrow").Table.from_batches([], parquet.schema_arrow)
        return self.add_implicit_columns(nothing, parquet, 0).schema

    def add_implicit_columns(self, table: Any, parquet: Any, first_row: int) -> Any:
        """Add the columns that are not stored to `table`, the file's rows from `first_row` on.

        These are the `hive_columns`, and a named pandas ``RangeIndex``, which exists only as
        metadata.
        """
        pa, stored = required("pyarrow"), parquet.schema_arrow
        columns = {name: pa.repeat(text, len(table)) for name, text in self.hive_columns}
        for index in (stored.pandas_metadata or {}).get("index_columns", ()):
            if isinstance(index, dict) and index["kind"] == "range" and index["name"] is not None:
                numbers = range(index["start"], index["stop"], index["step"])
                if len(numbers) == parquet.metadata.num_rows:  # otherwise the metadata is stale
                    rows = numbers[first_row : first_row + len(table)]
                    columns[str(index["name"])] = pa.array(rows, pa.int64())
        for name, column in columns.items():
            if name not in stored.names:
                table = table.append_column(name, column)
        return table


def hive_columns_of(folders: Iterable[str]) -> tuple[tuple[str, str], ...]:
    """Return the (name, value) pairs in names of folders. A missing value is empty."""
    pairs = (f.replace("=__HIVE_DEFAULT_PARTITION__", "=").partition("=") for f in folders)
    return tuple((unquote(name), unquote(text)) for name, sign, text in pairs if sign)


def shards_at(path: Location, storage_options: Mapping[str, Any]) -> list[Shard]:
    """Return the files of a path, a folder or a glob, sorted by name with numbers by value.

    Raises FileNotFoundError if there are none.
    """
    system, located = fsspec.url_to_fs(os.fspath(path), **storage_options)
    system.invalidate_cache()
    names = [located] if system.exists(located) else _matches(system, located)
    shards = [shard for name in names for shard in _shards_in(system, name)]
    if not shards:
        raise FileNotFoundError(f"Expected one or more Parquet files at {located}, found none.")
    return shards


def _shards_in(system: Any, path: str) -> list[Shard]:
    """Return a file, or a folder's files except those under a name that starts with _ or a dot."""
    if not system.isdir(path):
        return [Shard.at(system, path)]
    split = {name: name[len(path) :].strip("/").split("/") for name in system.find(path)}
    if any(folder in _TABLE_LOGS for parts in split.values() for folder in parts):
        raise ValueError(
            f"{path} is a Delta Lake or Hudi table, whose files also hold deleted and older rows. "
            "Pass a list of its current files, such as deltalake's DeltaTable(path).file_uris()."
        )
    return [
        Shard.at(system, name, split[name][:-1])
        for name in natural_order(split)
        if not name.endswith("/") and not any(part.startswith(("_", ".")) for part in split[name])
    ]


def _matches(system: Any, pattern: str) -> Sequence[str]:
    """Expand a glob. Leading folders that exist are taken literally, even with ``[`` or ``*``."""
    folder, rest = pattern, ""
    while glob.has_magic(folder) and not system.isdir(folder):
        folder, _, last = folder.rpartition("/")
        rest = f"/{last}{rest}"
    if not rest:
        return []
    skips_hidden = not rest.rpartition("/")[2].startswith(".")
    names = [
        name
        for name in system.glob(glob.escape(folder) + rest)
        if (last := name.rpartition("/")[2]) not in _SUMMARY_FILES
        and not (skips_hidden and last.startswith("."))
    ]
    if len(names) == 1 and not set(rest) & set("*?"):
        # A name like x[1].parquet more likely means a missing file than a pattern for x1.parquet.
        raise FileNotFoundError(
            f"There is no {pattern}. If you mean {names[0]}, which it matches, name that file."
        )
    return natural_order(names)


def _state_of(system: Any, path: str) -> str:
    system.invalidate_cache()  # a cached listing has other fields than a request for one file
    info = system.info(path)
    return repr([info.get(key) for key in _STATE_KEYS])
