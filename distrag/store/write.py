"""A write: recorded at its start, filled by any number of workers, and published at one stroke."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from distrag.arrays import Chunk, LossyCodec, Schema
from distrag.store import codecs, limits
from distrag.store.codecs import Codec
from distrag.store.errors import (
    ConflictError,
    CorruptStoreError,
    ExpiredVersionError,
    NoVersionError,
)
from distrag.store.folders.base import Folder, random_id
from distrag.store.initialize import claim
from distrag.store.manifest import EMPTY, Header, Manifest, Part, now, total_sizes
from distrag.store.partition import col_attrs_in, write_codes, write_col_attrs, write_partition
from distrag.store.stored_array import StoredArray
from distrag.store.versions import (
    back_up,
    latest_version,
    publish,
    read_header,
    read_latest,
    read_manifest,
)
from distrag.store.write_records import APPEND, CAN_FOLLOW, CREATE, REPLACE, Record

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Write:
    """A write under way. Until `commit`, readers see nothing of it."""

    record: Record
    schema: Schema
    """What the rows will be read as."""
    codec: Codec = None
    col_attrs: Mapping[str, StoredArray] = field(default_factory=dict)
    resume: bool | str = False
    """It is true, and the record's false, if this takes over an attempt that had none."""
    made_from: tuple[int, ...] = ()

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
        resume: bool | str = False,
        read_as_latest: int | None = None,
        is_single_writer: bool = False,
    ) -> Write:
        """Check that the write can succeed, and record it.

        `read_as_latest` is a version that the rows are made from, which alone they may replace.
        `is_single_writer` allows a file system on which racing writers would not be safe.
        """
        if mode not in (CREATE, REPLACE, APPEND):
            raise ValueError(
                f"Expected the mode 'w-' (create), 'w' (replace) or 'a' (append), got {mode!r}."
            )
        limits.check_schema(stored := codecs.stored_schema(codec, schema))
        limits.check_partitions(partitions)
        claim(folder, is_single_writer=is_single_writer)
        base = _checked_base(folder, mode, stored, codec)
        if read_as_latest is not None:
            _require_same_rows(folder, read_as_latest, base)
        record = Record.create(folder, token, mode, base, partitions, resume)
        return cls._of(record, schema, codec, resume)

    @classmethod
    def under(
        cls,
        record: Record,
        schema: Schema,
        codec: Codec,
        resume: bool | str,
        *,
        is_single_writer: bool = False,
    ) -> Write:
        """Take over the record of an earlier attempt."""
        claim(record.folder, is_single_writer=is_single_writer)
        return cls._of(record, schema, codec, resume)

    @classmethod
    def _of(cls, record: Record, schema: Schema, codec: Codec, resume: bool | str) -> Write:
        write = cls(record, codecs.stored_schema(codec, schema).for_tasks, codec, resume=resume)
        if record.mode == APPEND and record.base_version:
            return write
        attrs = write_col_attrs(record.folder, write._new_group(), schema.col_attrs)
        return replace(write, col_attrs=attrs)

    @property
    def folder(self) -> Folder:
        """The store."""
        return self.record.folder

    def add(self, index: int, chunk: Chunk) -> Part | None:
        """Write partition `index` and leave its receipt. An empty one is left out."""
        schema = codecs.stored_schema(self.codec, chunk.schema)
        self.schema.require(schema, here="the collection", there=f"partition {index}")
        return self._add(index, chunk, functools.partial(write_partition, codec=self.codec))

    def add_codes(self, index: int, codes: Chunk) -> Part | None:
        """Do the same with rows that are in the codec's codes already."""
        return self._add(index, codes, functools.partial(write_codes, codec=self.codec))

    def commit(self, parts: Iterable[Part | None]) -> Manifest:
        """Publish the parts as the next version. Doing so again changes nothing."""
        record, seen = self.record, self.record.base_version
        added = tuple(part for part in parts if part is not None)
        while True:
            # The record is read after the versions: a vacuum that abandons it takes a number next.
            own, seen = self._catch_up(seen)
            if own is None and not record.is_open:
                own = self._found_instead("Nothing was published; run to_zarr again.")
            try:
                manifest = self._after(seen, added) if own is None else self._reopened(own)
            except ExpiredVersionError:
                if latest_version(self.folder) == seen:
                    raise
                continue
            if own is not None:
                return self._finish(manifest)
            with self._while_open(), self._in_doubt(manifest.version):
                if publish(self.folder, manifest.to_json(), record.node):
                    return self._finish(manifest)

    @contextlib.contextmanager
    def _in_doubt(self, version: int) -> Iterator[None]:
        """Warn against a blind repeat, in an error that leaves open whether a version is out."""
        try:
            yield
        except Exception as error:
            error.add_note(
                f"This write may have been published as version {version} of {self.folder}. Look "
                "at its versions before writing again, or write again with resume=True."
            )
            raise

    def _finish(self, manifest: Manifest) -> Manifest:
        """Tidy up. The version is published, so an error here would only invite a repeat."""
        try:
            back_up(self.folder, manifest.version)
        except Exception as error:  # the record stays, and keeps the parts if the version is lost
            _logger.warning(
                "Version %d of %s is published, but has no backup until the next vacuum: %s",
                *(manifest.version, self.folder, error),
            )
        else:
            self.folder.remove(self.record.node)
        return manifest

    def _add(
        self, index: int, chunk: Chunk, write: Callable[[Folder, str, Chunk], Part]
    ) -> Part | None:
        if self._is_over():
            return None  # a task run again, after the commit
        limits.check_part(chunk.ragged_shape.sizes, chunk.schema)
        group = self._new_group()
        try:
            part = write(self.folder, group, chunk) if len(chunk) else None
        except OSError:
            self.folder.remove(group)  # a full disk needs the room
            if self._is_over():  # and a vacuum has removed the files under it
                return None
            raise
        with self._while_open():
            self.record.leave_receipt(index, part)
        return part

    def _is_over(self) -> bool:
        """Tell a task whether the write has been published. Raise if it has been abandoned."""
        if self.record.is_open:
            return False
        self._found_instead(
            "Or else this worker cannot see the store: every worker needs it at the same path, "
            "on a shared file system, or on a server."
        )
        return True

    @contextlib.contextmanager
    def _while_open(self) -> Iterator[None]:
        """End a block that stages a file in the record, if a twin or a vacuum has removed that."""
        try:
            yield
        except FileNotFoundError:
            if self.record.is_open:
                raise

    def _new_group(self) -> str:
        # One for each attempt: a retry never touches a file of the attempt before it.
        return f"parts/{self.record.id}-{random_id()[:16]}"

    def _catch_up(self, seen: int) -> tuple[Header | None, int]:
        """Return any later version that is this write's, and the last one that was looked at."""
        record = self.record
        for other in record.later_versions(seen):
            if other.write == record.id or other.settles(record.token, self.resume):
                return other, other.version
            if not record.can_follow(other):
                raise self._conflict(other.version)
            seen = other.version
        return None, seen

    def _found_instead(self, advice: str) -> Header:
        """Return this write's version, which alone excuses a record that is gone."""
        if (own := self._catch_up(self.record.base_version)[0]) is None:
            raise FileNotFoundError(
                f"The record of this write is gone from {self.folder}, as after a vacuum that "
                f"abandons unfinished writes. {advice}"
            )
        return own

    def _reopened(self, own: Header) -> Manifest:
        return read_latest(self.folder, own.version)

    def _after(self, version: int, added: tuple[Part, ...]) -> Manifest:
        """Return the manifest that would follow a version."""
        record, schema, parts, col_attrs = self.record, self.schema, added, self.col_attrs
        if record.mode == APPEND and (record.base_version or _is_version(self.folder, version)):
            last = read_manifest(self.folder, version)
            if not record.base_version and not self._matches(last):
                raise self._conflict(version)
            schema, parts, col_attrs = last.schema, last.parts + added, last.col_attrs
        limits.check_partitions(len(parts))
        header = version + 1, record.id, record.mode, record.token, now()
        first_row = sum(part.sizes[0] for part in parts[: len(parts) - len(added)])
        appended = (first_row, *total_sizes(added)) if record.mode == APPEND else ()
        return Manifest(
            *header,
            schema,
            parts,
            col_attrs,
            name=record.name,
            appended=appended,
            made_from=self.made_from,
        )

    def _matches(self, other: Manifest) -> bool:
        mine, theirs = (col_attrs_in(self.folder, write.col_attrs) for write in (self, other))
        try:
            mine.require(theirs, here="this write", there="the other")
        except ValueError:
            return False
        return self.schema == other.schema

    def _conflict(self, version: int) -> ConflictError:
        self.folder.remove(self.record.node)
        return ConflictError(
            f"Another writer published version {version} of {self.folder} while this write ran, "
            "so nothing of this one was published. Look at that version, and write again if it "
            "should give way."
        )


def _is_version(folder: Folder, version: int) -> bool:
    """Tell whether a write published this number. A vacuum may only have taken it up."""
    return version > 0 and read_header(folder, version).mode != EMPTY


def _require_same_rows(folder: Folder, read: int, latest: int) -> None:
    for version in range(read + 1, latest + 1):
        if read_header(folder, version).mode not in CAN_FOLLOW[REPLACE]:
            raise ConflictError(
                f"These rows are made from version {read} of {folder}, and would replace what "
                f"version {version} has written since. Open the store again; or, to go back on "
                f"purpose, open it with version={read}."
            )


def _checked_base(folder: Folder, mode: str, schema: Schema, codec: Codec) -> int:
    """Return the latest version, if such a write may follow it."""
    if not (latest := latest_version(folder)):
        return 0
    try:
        base = read_latest(folder, latest)
    except NoVersionError:
        return 0
    except CorruptStoreError:
        if mode == REPLACE:  # a damaged version may be replaced; one in a newer format may not
            return latest
        raise
    if mode == CREATE:
        raise FileExistsError(
            f"The store {folder} exists already. Pass the mode 'w' to replace its rows with a new "
            "version, or 'a' to append."
        )
    if mode == REPLACE:
        return base.version
    if isinstance(codec, LossyCodec) and base.schema.dtype != schema.dtype:
        raise ValueError(
            f"Expected no lossy codec in an append to {folder}, which holds {base.schema.dtype}, "
            f"since such codecs give {schema.dtype}."
        )
    names = {"here": f"the store {folder}", "there": "the appended data"}
    base.schema.require(schema, **names)
    col_attrs_in(folder, base.col_attrs, base.version).require(schema.col_attrs, **names)
    return base.version
