"""A write: recorded at its start, filled by any number of workers, and published at one stroke."""

from __future__ import annotations

import contextlib
import datetime
import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from distrag.arrays import Chunk, LossyCodec, Schema
from distrag.arrays.col_attrs import ColAttrs
from distrag.store import codecs, documents
from distrag.store.codecs import Codec
from distrag.store.errors import ConflictError, CorruptStoreError
from distrag.store.folder import TEMPORARY_PREFIX, Folder, random_id
from distrag.store.manifest import FORMAT_VERSION, Manifest, Part, schema_to_json
from distrag.store.partition import (
    col_attrs_in,
    write_col_attrs,
    write_kaldi_codes,
    write_partition,
)
from distrag.store.stored_array import StoredArray
from distrag.store.versions import ROOT, is_store, latest_version, read_manifest, version_node

CREATE, REPLACE, APPEND = "w-", "w", "a"


@dataclass(frozen=True)
class Write:
    """A write under way. Until `commit`, readers see nothing of it."""

    folder: Folder
    id: str
    mode: str
    schema: Schema
    """What the rows will be read as."""
    codec: Codec
    base_version: int
    """The latest version when the write began; 0 for none."""
    col_attrs: Mapping[str, StoredArray] = field(default_factory=dict)

    @classmethod
    def begin(
        cls,
        folder: Folder,
        mode: str,
        schema: Schema,
        *,
        token: str,
        partitions: int,
        codec: Codec = None,
    ) -> Write:
        """Check that the write can succeed, and record it. `token` identifies what is written."""
        if mode not in (CREATE, REPLACE, APPEND):
            raise ValueError(
                f"Expected the mode 'w-' (create), 'w' (replace) or 'a' (append), got {mode!r}."
            )
        schema = codecs.stored_schema(codec, schema)
        _claim(folder)
        write = cls(folder, random_id(), mode, schema.for_tasks, codec, latest_version(folder))
        write._check_base(schema.col_attrs)
        record = {
            "format": FORMAT_VERSION,
            "token": token,
            "mode": mode,
            "base_version": write.base_version,
            "schema": schema_to_json(schema),
            "codec": codecs.to_json(codec),
            "partitions": partitions,
            "started": _now().isoformat(timespec="seconds"),
        }
        folder.replace(
            f"{write._record}/{documents.METADATA}", documents.canonical(documents.sealed(record))
        )
        if write._extends_base:
            return replace(write, col_attrs=read_manifest(folder, write.base_version).col_attrs)
        group = f"parts/{write.id}-columns"
        return replace(write, col_attrs=write_col_attrs(folder, group, schema.col_attrs))

    def add(self, index: int, chunk: Chunk) -> Part | None:
        """Write partition `index` and leave its receipt. An empty one is left out."""
        schema = codecs.stored_schema(self.codec, chunk.schema)
        self.schema.require(schema, here="the collection", there=f"partition {index}")
        return self._add(index, chunk, functools.partial(write_partition, codec=self.codec))

    def add_codes(self, index: int, codes: Chunk) -> Part | None:
        """Do the same with the bytes of Kaldi's compressed matrices."""
        return self._add(index, codes, write_kaldi_codes)

    def _add(
        self, index: int, chunk: Chunk, write: Callable[[Folder, str, Chunk], Part]
    ) -> Part | None:
        if not self.folder.exists(self._record):
            if self._published():
                return None  # a task run again, after the commit
            raise FileNotFoundError(
                f"This worker cannot see the write under way in {self.folder}. Every worker "
                "needs the store at the same path, on a shared file system, or on a server."
            )
        # A new group for each attempt: a retry never touches a file of the attempt before it.
        group = f"parts/{self.id}-{random_id()[:16]}"
        part = write(self.folder, group, chunk) if len(chunk) else None
        self._publish(f"{self._record}/{index}", {"part": part and part.to_json()})
        return part

    def commit(self, parts: Iterable[Part | None]) -> Manifest:
        """Publish the parts as the next version. Doing so again changes nothing."""
        if not self.folder.exists(self._record) and not self._published():
            raise FileNotFoundError(
                f"The record of this write is gone from {self.folder}, so its parts may be too. "
                "Nothing was published; run to_zarr again."
            )
        added = tuple(part for part in parts if part is not None)
        version = self.base_version
        earlier = read_manifest(self.folder, version).parts if self._extends_base else ()
        while True:
            version += 1
            manifest = Manifest(
                version, self.id, self.mode, self.schema, earlier + added, self.col_attrs, _now()
            )
            if self._publish(version_node(version), manifest.to_json()):
                break
            manifest = read_manifest(self.folder, version)
            if manifest.write == self.id:
                break
            if not self._can_follow(manifest):
                raise ConflictError(
                    f"Another writer published version {version} of {self.folder} while this "
                    "write ran, so nothing of this one was published. Look at that version, and "
                    "write again if it should give way."
                )
            earlier = manifest.parts
        self.folder.remove(self._record)
        return manifest

    @property
    def _record(self) -> str:
        return f"writes/{self.id}"

    @property
    def _extends_base(self) -> bool:
        return self.mode == APPEND and self.base_version > 0

    def _can_follow(self, other: Manifest) -> bool:
        if not (self.mode == other.mode == APPEND and self.schema == other.schema):
            return False
        mine, theirs = (col_attrs_in(self.folder, write.col_attrs) for write in (self, other))
        try:
            mine.require(theirs, here="this write", there="the other")
        except ValueError:
            return False
        return True

    def _check_base(self, col_attrs: ColAttrs) -> None:
        if self._extends_base:
            base = read_manifest(self.folder, self.base_version)
            schema, names = (
                base.schema,
                {"here": f"the store {self.folder}", "there": "the appended data"},
            )
            if isinstance(self.codec, LossyCodec) and schema.dtype != self.schema.dtype:
                raise ValueError(
                    f"Expected no lossy codec in an append to {self.folder}, which holds "
                    f"{schema.dtype}, since such codecs give {self.schema.dtype}."
                )
            schema.require(self.schema, **names)
            col_attrs_in(self.folder, base.col_attrs).require(col_attrs, **names)
        elif self.base_version and self.mode == CREATE:
            raise FileExistsError(
                f"The store {self.folder} exists already. Pass mode='w' to replace its rows with "
                "a new version, or mode='a' to append."
            )
        elif self.base_version:
            # A damaged version may be replaced; one in a newer format may not.
            with contextlib.suppress(CorruptStoreError):
                read_manifest(self.folder, self.base_version)

    def _publish(self, node: str, content: object) -> bool:
        return self.folder.create_if_absent(
            f"{node}/{documents.METADATA}",
            documents.canonical(documents.sealed(content)),
            staging=self._record,
        )

    def _published(self) -> bool:
        later = range(self.base_version + 1, latest_version(self.folder) + 1)
        return any(read_manifest(self.folder, version).write == self.id for version in later)


def _now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)


def _claim(folder: Folder) -> None:
    """Make `folder` a store, unless it holds something else."""
    # Listed before the check: a writer racing with us makes the root's metadata first.
    if all(name.startswith(TEMPORARY_PREFIX) for name in folder.names()):
        folder.replace(documents.METADATA, documents.canonical(ROOT))
    elif not is_store(folder):
        raise FileExistsError(
            f"{folder} exists and is not a distrag store, so it was left as it is. "
            "Choose a new path or an empty folder."
        )
    for group in ("versions", "parts", "writes"):
        if not folder.exists(key := f"{group}/{documents.METADATA}"):
            folder.replace(key, documents.canonical(documents.group()))
