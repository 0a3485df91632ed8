"""The write protocol: how many workers add a version to a store, all or nothing.

A store is a folder of immutable *parts* (stored partitions) and numbered *manifests*. A manifest
lists the parts of one version, and readers open only what a manifest lists. ``docs/format.md``
describes the files. The protocol uses no locks and no clocks. It needs one atomic operation,
`Folder.create_if_absent`, and is correct only if the file operations keep the order below.

Steps
-----
1. `Write.begin`, on the client, creates a *record* at ``writes/<id>``, with a new random id.
2. `Write.add`, once for each partition and on any worker,

   a. writes the part to a new group ``parts/<id>-<random>`` and syncs it, and then
   b. creates a *receipt* at ``writes/<id>/<partition>``, which describes that part.

3. `Write.commit`

   a. reads the versions published since step 1, and stops if one is this write or conflicts,
   b. checks that the record is still open, and then
   c. creates the manifest under the next version number. This step alone *publishes* the write.
      If someone else has taken the number, the commit starts again at 3a.

4. `Write.commit` copies the manifest to ``backups/``, and then removes the record.

What a crash leaves
-------------------
* Before 3c, readers see the old version. What remains is the record, and some parts and receipts.
  A resumed write takes over the record and computes only the partitions that have no receipt. A
  part without a receipt may be incomplete, and is never used.
* After 3c, readers see the whole new version. A repeated commit finds its id in that manifest and
  publishes nothing. The next vacuum writes a missing backup and removes a leftover record.

Why a vacuum may run at any time
--------------------------------
A vacuum lists the parts, then lists the records, and then reads the manifests. A writer creates its
record before any part, and removes it only after publishing. So if a listed part is still needed,
the vacuum sees either its record or a manifest that lists it, and keeps the part.

To *abandon* a write, a vacuum marks the record as abandoned, then tries to publish the next version
number itself, and only then reads the manifests and deletes parts. A writer chooses its number (3a)
before it checks its record (3b). So either the writer sees the mark and fails, or it chose a number
that the vacuum also competes for or finds taken. If the writer gets the number, the vacuum reads
that manifest and keeps the parts. If not, the writer starts again at 3a and then sees the mark.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from distrag.arrays import Chunk, LossyCodec, Schema
from distrag.store import codecs, limits, versions
from distrag.store.codecs import Codec
from distrag.store.errors import (
    ConflictError,
    CorruptStoreError,
    ExpiredVersionError,
    NoVersionError,
)
from distrag.store.folders.base import Folder, random_id
from distrag.store.initialize import prepare_store
from distrag.store.manifest import EMPTY, Header, Manifest, Part, now, total_sizes
from distrag.store.partition import col_attrs_in, write_codes, write_col_attrs, write_partition
from distrag.store.stored_array import StoredArray
from distrag.store.write_records import APPEND, CAN_FOLLOW, CREATE, REPLACE, Record

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Write:
    """A write in progress. It is sent to the workers, and readers see none of it until `commit`."""

    record: Record
    schema: Schema
    """The schema that the rows will have when they are read back."""
    codec: Codec = None
    col_attrs: Mapping[str, StoredArray] = field(default_factory=dict)
    """The stored column attributes. Empty for an append that reuses those of the store."""
    resume: bool | str = False
    """The ``resume`` option of this call to ``to_zarr``.

    `record.resume` is that of the call that created the record. The two differ when a call with
    ``resume=True`` takes over the record of a call without it.
    """
    made_from: tuple[int, ...] = ()
    """In the mode ``"w"``, the versions of this same store that the new rows are computed from."""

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
        """Check that a write can succeed, and create its record (step 1).

        If the new rows come from this store, `read_as_latest` is the version that was read. The
        write then raises `ConflictError` if rows have been written since, as it would drop them.
        `is_single_writer` permits a file system that is not safe for concurrent writers.
        """
        if mode not in (CREATE, REPLACE, APPEND):
            raise ValueError(
                f"Expected the mode 'w-' (create), 'w' (replace) or 'a' (append), got {mode!r}."
            )
        limits.check_schema(stored := codecs.stored_schema(codec, schema))
        limits.check_partitions(partitions)
        prepare_store(folder, is_single_writer=is_single_writer)
        base = _checked_base_version(folder, mode, stored, codec)
        if read_as_latest is not None:
            _require_no_newer_rows(folder, read_as_latest, base)
        record = Record(folder, token, mode, base, partitions, resume).save()
        return cls.from_record(record, schema, codec, resume)

    @classmethod
    def from_record(cls, record: Record, schema: Schema, codec: Codec, resume: bool | str) -> Write:
        """Return the write for a saved record, after storing any column attributes.

        The record may be that of an earlier attempt. Call `prepare_store` first.
        """
        write = cls(record, codecs.stored_schema(codec, schema).for_tasks, codec, resume=resume)
        if record.mode == APPEND and record.base_version:
            return write
        attrs = write_col_attrs(record.folder, write._new_group(), schema.col_attrs)
        return replace(write, col_attrs=attrs)

    @property
    def folder(self) -> Folder:
        """The store's root."""
        return self.record.folder

    def add(self, index: int, chunk: Chunk) -> Part | None:
        """Encode and write partition `index`, and leave its receipt (step 2).

        Returns None if the partition is empty, or if the write has been published already. Raises
        `FileNotFoundError` if a vacuum has abandoned the write.
        """
        schema = codecs.stored_schema(self.codec, chunk.schema)
        self.schema.require(schema, here="the collection", there=f"partition {index}")
        return self._add(index, chunk, write_partition)

    def add_codes(self, index: int, codes: Chunk) -> Part | None:
        """Like `add`, for rows that this write's codec has encoded already."""
        return self._add(index, codes, write_codes)

    def commit(self, parts: Iterable[Part | None]) -> Manifest:
        """Publish the parts as the next version, and return its manifest (steps 3 and 4).

        If the write has been published already, return that version (or the latest, if it has
        expired). Raises `ConflictError` if another writer has published a version that this write
        cannot follow, and `FileNotFoundError` if a vacuum has abandoned the write.
        """
        folder, seen = self.folder, self.record.base_version
        added = tuple(part for part in parts if part is not None)
        while True:
            # Versions first and then the record, or an abandoned write could be published.
            published, seen = self._scan_versions(seen)
            if published is None and not self.record.is_open:
                published = self._require_published("Nothing was published; run to_zarr again.")
            try:
                if published is None:
                    manifest = self._manifest_after(seen, added)
                else:
                    manifest = versions.read_latest(folder, published.version)
            except ExpiredVersionError:
                if versions.latest_version(folder) == seen:
                    raise
                continue  # there is a newer version, and a vacuum has expired this one
            if published is not None or self._publish(manifest):
                self._clean_up(manifest.version)
                return manifest

    def _add(self, index: int, chunk: Chunk, write: Callable[..., Part]) -> Part | None:
        if self._is_published():
            return None  # Dask has run the task again after the commit
        limits.check_part(chunk.ragged_shape.sizes, chunk.schema)
        group = self._new_group()
        try:
            part = write(self.folder, group, chunk, self.codec) if len(chunk) else None
        except OSError:
            self.folder.remove(group)  # in case the disk is full
            if self._is_published():  # so the error came from a vacuum deleting this unused part
                return None
            raise
        try:
            self.record.leave_receipt(index, part)
        except FileNotFoundError:
            # The receipt is staged in the record's folder, which a vacuum or another attempt at
            # this write may have just removed. The commit finds out which of the two it was.
            if self.record.is_open:
                raise
        return part

    def _new_group(self) -> str:
        # A new name for each call, so that a retried task never touches an earlier try's files.
        return f"parts/{self.record.id}-{random_id()[:16]}"

    def _is_published(self) -> bool:
        """Return False while the record is open, and True if the write has been published.

        If neither holds, a vacuum has abandoned the write or it has lost a race: raise.
        """
        if self.record.is_open:
            return False
        self._require_published(
            "Or else this worker cannot see the store: every worker needs it at the same path, "
            "on a shared file system, or on a server."
        )
        return True

    def _require_published(self, advice: str) -> Header:
        """Return the version that this write published, given that its record is closed.

        If there is no such version, a vacuum has abandoned the write: raise, adding `advice`.
        """
        published, _ = self._scan_versions(self.record.base_version)
        if published is None:
            raise FileNotFoundError(
                f"The record of this write is gone from {self.folder}, as after a vacuum that "
                f"abandons unfinished writes. {advice}"
            )
        return published

    def _scan_versions(self, seen: int) -> tuple[Header | None, int]:
        """Read the versions after number `seen`, and raise `ConflictError` if one conflicts.

        Returns the version that published this write (or None), and the last number read. With
        ``resume``, a version from another attempt at the same write counts as this write's.
        """
        record = self.record
        for other in record.later_versions(seen):
            if other.write == record.id or other.is_same_write(record.token, self.resume):
                return other, other.version
            if not record.can_follow(other):
                raise self._give_up(other.version)
            seen = other.version
        return None, seen

    def _manifest_after(self, version: int, added: tuple[Part, ...]) -> Manifest:
        """Build the manifest that publishes the parts `added` as ``version + 1``."""
        record, schema, col_attrs = self.record, self.schema, self.col_attrs
        kept: tuple[Part, ...] = ()
        if record.mode == APPEND and (record.base_version or _has_manifest(self.folder, version)):
            last = versions.read_manifest(self.folder, version)
            # An append that began on an empty store has not been checked against any schema yet.
            if not record.base_version and not self._has_schema_of(last):
                raise self._give_up(version)
            schema, kept, col_attrs = last.schema, last.parts, last.col_attrs
        limits.check_partitions(len(kept) + len(added))
        first_row = sum(part.sizes[0] for part in kept)
        appended = (first_row, *total_sizes(added)) if record.mode == APPEND else ()
        header = Header(version + 1, record.id, record.mode, record.token, now(), name=record.name)
        header = replace(header, appended=appended, made_from=self.made_from)
        return header.with_contents(schema, kept + added, col_attrs)

    def _has_schema_of(self, other: Manifest) -> bool:
        """Return whether this write has the schema and the column attributes of a version."""
        new, old = (col_attrs_in(self.folder, source.col_attrs) for source in (self, other))
        try:
            new.require(old, here="this write", there="the other")
        except ValueError:
            return False
        return self.schema == other.schema

    def _publish(self, manifest: Manifest) -> bool:
        """Create the manifest (step 3c). Return False if the commit must start again."""
        try:
            return versions.publish(self.folder, manifest.to_json(), staging=self.record.node)
        except Exception as error:
            error.add_note(
                f"This write may have been published as version {manifest.version} of "
                f"{self.folder}. Look at its versions before writing again, or write again with "
                "resume=True."
            )
            if isinstance(error, FileNotFoundError) and not self.record.is_open:
                return False  # the record's folder was removed, with the staged manifest in it
            raise

    def _clean_up(self, version: int) -> None:
        """Do step 4. It never raises, since a user would then repeat a published write."""
        try:
            versions.back_up(self.folder, version)
        except Exception as error:
            # Keep the record. If the manifest gets lost, it stops a vacuum deleting the parts.
            message = "Version %d of %s is published, but has no backup until the next vacuum: %s"
            _logger.warning(message, version, self.folder, error)
        else:
            self.folder.remove(self.record.node)

    def _give_up(self, version: int) -> ConflictError:
        """Remove the record, so that a vacuum frees the parts, and return the error to raise."""
        self.folder.remove(self.record.node)
        return ConflictError(
            f"Another writer published version {version} of {self.folder} while this write ran, "
            "so this write published nothing. Check that version, and write again if you still "
            "want these rows."
        )


def _has_manifest(folder: Folder, version: int) -> bool:
    """Return False for version 0, and for the placeholder that a vacuum puts in an empty store."""
    return version > 0 and versions.read_header(folder, version).mode != EMPTY


def _require_no_newer_rows(folder: Folder, read: int, latest: int) -> None:
    """Raise `ConflictError` if a version after `read`, up to `latest`, has changed the rows."""
    for version in range(read + 1, latest + 1):
        if versions.read_header(folder, version).mode not in CAN_FOLLOW[REPLACE]:
            raise ConflictError(
                f"These rows are made from version {read} of {folder}, and would replace what "
                f"version {version} has written since. Open the store again; or, to go back on "
                f"purpose, open it with version={read}."
            )


def _checked_base_version(folder: Folder, mode: str, schema: Schema, codec: Codec) -> int:
    """Return the latest version, or 0 for none. Raise if this mode and schema cannot follow it."""
    if not (latest := versions.latest_version(folder)):
        return 0
    try:
        base = versions.read_latest(folder, latest)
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
