"""Find the files of a Parquet data set, and open them."""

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
from distrag.formats.files import Location, naming_file, natural_order
from distrag.graph.plans.provenance import Origin

_STATE = ("size", "mtime", "ETag", "etag", "generation", "last_modified")
_BUFFER_BYTES = 1 << 20
_SUMMARY_FILES = ("_SUCCESS", "_metadata", "_common_metadata")
_TABLE_LOGS = ("_delta_log", ".hoodie")


@dataclass(frozen=True)
class Shard:
    """A Parquet file as it was when it was found."""

    system: Any
    path: str
    state: str
    labels: tuple[tuple[str, str], ...] = ()
    """What its folders' names, as in ``speaker=a/``, say of all its rows."""
    int96_unit: str = "us"
    """The unit in which to read times of Parquet's old type INT96, which has none of its own."""

    @classmethod
    def at(cls, system: Any, path: str, folders: Iterable[str] = ()) -> Shard:
        """Note a file's state. `folders` are those between the data set's own and the file."""
        pairs = (own.replace("=__HIVE_DEFAULT_PARTITION__", "=").partition("=") for own in folders)
        labels = tuple((unquote(name), unquote(text)) for name, mark, text in pairs if mark)
        return cls(system, path, _state_of(system, path), labels)

    @property
    def origin(self) -> Origin:
        """What marks the rows that are made from this file."""
        system = getattr(self.system, "fs", self.system)  # a cache wraps another file system
        path = os.path.realpath(self.path) if isinstance(system, LocalFileSystem) else self.path
        return Origin(system.unstrip_protocol(path), version=0, is_pinned=True)

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        """Yield its ``ParquetFile``. An error in the block names the file."""
        if _state_of(self.system, self.path) != self.state:
            raise OSError(f"{self.path} has changed since it was opened. Open it again.")
        with naming_file(self.path), self.system.open(self.path) as file:
            yield required("pyarrow.parquet").ParquetFile(
                file,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit=self.int96_unit,
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,  # which would hold a whole column in memory
            )

    def schema(self, parquet: Any) -> Any:
        """Return the Arrow schema of the open file, with the columns that `completed` adds."""
        nothing = required("pyarrow").Table.from_batches([], parquet.schema_arrow)
        return self.completed(nothing, parquet, 0).schema

    def completed(self, table: Any, parquet: Any, first_row: int) -> Any:
        """Add the columns that the file has without storing them, to its rows from `first_row` on.

        These are its labels, and a named pandas index of evenly spaced integers.
        """
        pa, stored = required("pyarrow"), parquet.schema_arrow
        columns = {name: pa.repeat(text, len(table)) for name, text in self.labels}
        for index in (stored.pandas_metadata or {}).get("index_columns", ()):
            if isinstance(index, dict) and index["kind"] == "range" and index["name"] is not None:
                numbers = range(index["start"], index["stop"], index["step"])
                if len(numbers) == parquet.metadata.num_rows:  # or else the rows have changed
                    own = numbers[first_row : first_row + len(table)]
                    columns[str(index["name"])] = pa.array(own, pa.int64())
        for name, column in columns.items():
            if name not in stored.names:
                table = table.append_column(name, column)
        return table


def shards_at(path: Location, storage_options: Mapping[str, Any]) -> list[Shard]:
    """Return a file, or a folder's or a glob's files in the natural order of their names."""
    system, located = fsspec.url_to_fs(os.fspath(path), **storage_options)
    system.invalidate_cache()
    names = [located] if system.exists(located) else _matches(system, located)
    shards = [shard for name in names for shard in _shards_in(system, name)]
    if not shards:
        raise FileNotFoundError(f"Expected one or more Parquet files at {located}, found none.")
    return shards


def _shards_in(system: Any, path: str) -> list[Shard]:
    if not system.isdir(path):
        return [Shard.at(system, path)]
    below = {name: name[len(path) :].strip("/").split("/") for name in system.find(path)}
    if any(folder in _TABLE_LOGS for parts in below.values() for folder in parts):
        raise ValueError(
            f"{path} is a Delta Lake or Hudi table, whose files also hold deleted and older rows. "
            "Pass a list of its current files, such as deltalake's DeltaTable(path).file_uris()."
        )
    return [
        Shard.at(system, name, below[name][:-1])
        for name in natural_order(below)
        if not name.endswith("/") and not any(part.startswith(("_", ".")) for part in below[name])
    ]


def _matches(system: Any, pattern: str) -> Sequence[str]:
    """Expand a glob. The folders at its start that exist as they are written are no patterns."""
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
        # More likely a missing file with brackets in its name than a pattern for a single one.
        raise FileNotFoundError(
            f"There is no {pattern}. If you mean {names[0]}, which it matches, name that file."
        )
    return natural_order(names)


def _state_of(system: Any, path: str) -> str:
    system.invalidate_cache()  # a listing tells other things than a file's own headers do
    info = system.info(path)
    return repr([info.get(key) for key in _STATE])
