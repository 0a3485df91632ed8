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
      If someone else has taken the number, the commit starts again at 3a. Any new pages of parts
      (``pages.py``), and the hint of a name (``names.py``), are written just before.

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

A write may share the files of other writes, but only those that the version just before its own
has. So every version later than the latest that a vacuum has read needs only files of that one,
and files of writes that the vacuum spares.

To *abandon* a write, a vacuum marks the record as abandoned, then tries to publish the next version
number itself, and only then reads the manifests and deletes parts. A writer chooses its number (3a)
before it checks its record (3b). So either the writer sees the mark and fails, or it chose a number
that the vacuum also competes for or finds taken. If the writer gets the number, the vacuum reads
that manifest and keeps the parts. If not, the writer starts again at 3a and then sees the mark.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from numpy.typing import NDArray

from distrag.arrays import Chunk, LossyCodec, Schema, Table, columns_of
from distrag.arrays.core.attrs.col_attrs import NO_COL_ATTRS
from distrag.arrays.core.schema import joined_schema
from distrag.store import limits, pages, versions
from distrag.store.codecs import Codecs, decoded_schema, stored_schema
from distrag.store.errors import (
    ConflictError,
    CorruptStoreError,
    ExpiredVersionError,
    NoVersionError,
)
from distrag.store.folders.base import Folder, random_id
from distrag.store.manifest import (
    APPEND,
    CREATE,
    EMPTY,
    REPLACE,
    Header,
    Manifest,
    Page,
    StoredColAttrs,
)
from distrag.store.part import Part, total_sizes
from distrag.store.partition import (
    Codes,
    joined_contents,
    with_col_attrs,
    write_col_attrs,
    write_part,
)
from distrag.store.stored_array import StoredArray
from distrag.store.writing import names
from distrag.store.writing.initialize import prepare_store
from distrag.store.writing.write_records import CAN_FOLLOW, Record, write_id_of

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Write:
    """A write in progress. It is sent to the workers, and readers see none of it until `commit`."""

    record: Record
    schema: Schema
    """The schema that the rows will have when they are read back."""
    codecs: Codecs = field(default_factory=dict)
    col_attrs: StoredColAttrs = field(default_factory=dict)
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
        codecs: Codecs | None = None,
        resume: bool | str = False,
        read_as_latest: int | None = None,
        seen: int = 0,
        is_single_writer: bool = False,
    ) -> Write:
        """Check that a write can succeed, and create its record (step 1).

        If the new rows come from this store, `read_as_latest` is the version that was read. The
        write then raises `ConflictError` if rows have been written since, as it would drop them.
        `seen` is a version that the store is known to have. `is_single_writer` permits a file
        system that is not safe for concurrent writers.
        """
        if mode not in (CREATE, REPLACE, APPEND):
            raise ValueError(
                f"Expected the mode 'w-' (create), 'w' (replace) or 'a' (append), got {mode!r}."
            )
        codecs = codecs or {}
        limits.check_schema(stored := stored_schema(codecs, schema))
        limits.check_partitions(partitions)
        prepare_store(folder, is_single_writer=is_single_writer)
        base = _checked_base_version(folder, mode, stored, codecs, seen)
        if read_as_latest is not None:
            _require_no_newer_rows(folder, read_as_latest, base)
        if isinstance(resume, str):
            names.complete(folder)
        record = Record(folder, token, mode, base, partitions, resume).save()
        return cls.from_record(record, schema, codecs, resume)

    @classmethod
    def from_record(
        cls, record: Record, schema: Schema, codecs: Codecs, resume: bool | str
    ) -> Write:
        """Return the write for a saved record, after storing any column attributes.

        The record may be that of an earlier attempt. Call `prepare_store` first.
        """
        small = schema.map_columns(lambda _, column: replace(column, col_attrs=NO_COL_ATTRS))
        write = cls(record, stored_schema(codecs, small), codecs, resume=resume)
        if record.mode == APPEND and record.base_version:
            return write
        attrs = write_col_attrs(record.folder, write._new_group(), schema)
        return replace(write, col_attrs=attrs)

    @property
    def folder(self) -> Folder:
        """The store's root."""
        return self.record.folder

    def add(self, index: int, rows: Chunk | Table) -> Part | None:
        """Encode and write all of partition `index`. See `add_columns`."""
        columns = columns_of(rows).items()
        encoded = {name: self.encoded(index, name, chunk) for name, chunk in columns}
        return self.add_columns(index, encoded, rows.row_attrs)

    def encoded(self, index: int, name: str, chunk: Chunk) -> Codes:
        """Check a column of partition `index` against the schema, and encode it."""
        codec, expected = self.codecs.get(name), self.schema.by_column[name].without_attrs()
        found = decoded_schema(codec, chunk.schema).without_attrs()
        expected.require(found, here="the collection", there=f"partition {index}")
        return Codes.of(chunk, codec)

    def add_columns(
        self,
        index: int,
        columns: Mapping[str, Codes | Part],
        attrs: Mapping[str, NDArray[Any] | StoredArray],
    ) -> Part | None:
        """Write partition `index`, as `write_part` does, and leave its receipt (step 2).

        Returns None if the partition is empty, or if the write has been published already. Raises
        `FileNotFoundError` if a vacuum has abandoned the write.
        """
        if self._is_published():
            return None  # Dask has run the task again after the commit
        new = [column.chunk for column in columns.values() if isinstance(column, Codes)]
        for chunk in new:
            limits.check_part(chunk.ragged_shape.sizes, chunk.schema)
        group = self._new_group()
        try:
            is_empty = len(new) == len(columns) and not any(map(len, new))
            part = None if is_empty else write_part(self.folder, group, columns, attrs)
        except OSError:
            self.folder.remove(group)  # in case the disk is full
            if self._is_published():  # so the error came from a vacuum deleting this unused part
                return None
            raise
        if part:
            self._require_attrs(index, part)
        try:
            self.record.leave_receipt(index, part)
        except FileNotFoundError:
            # The receipt is staged in the record's folder, which a vacuum or another attempt at
            # this write may have just removed. The commit finds out which of the two it was.
            if self.record.is_open:
                raise
        return part

    def owns(self, array: StoredArray) -> bool:
        """Tell whether this write made an array, and does not just share it."""
        return write_id_of(array.path) == self.record.id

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
                    added = self._with_own_copies(seen, added)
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

    def _require_attrs(self, index: int, part: Part) -> None:
        """Raise unless a part's attributes fit the schema, as a manifest with it would not open."""
        found = tuple(sorted((name, array.dtype) for name, array in part.row_attrs.items()))
        partition = replace(self.schema, row_attrs=found)
        self.schema.require(partition, here="the collection", there=f"partition {index}")

    def _with_own_copies(self, version: int, parts: tuple[Part, ...]) -> tuple[Part, ...]:
        """Copy the parts that share a file which `version` lacks, as after a compaction."""
        shared = [[a.path for a in part.arrays if not self.owns(a)] for part in parts]
        if self.record.mode != REPLACE or not any(shared):
            return parts
        available = array_paths(self.folder, versions.read_manifest(self.folder, version))

        def copied(part: Part) -> Part:
            try:
                with versions.reading_version(self.folder, self.record.base_version):
                    contents = joined_contents(self.folder, [part])
            except ExpiredVersionError:  # a vacuum has followed the compaction
                raise self._give_up(version) from None
            return write_part(self.folder, self._new_group(), *contents)

        return tuple(
            part if available.issuperset(paths) else copied(part)
            for part, paths in zip(parts, shared, strict=True)
        )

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
        # A write of another mode starts a new history, and may follow a damaged version.
        before: Header = Header(version, "", EMPTY, "", None)
        entries: tuple[Part | Page, ...] = added
        first_row = 0
        if record.mode not in (CREATE, REPLACE) and _has_manifest(self.folder, version):
            before = last = versions.read_manifest(self.folder, version)
            if record.mode == APPEND:
                schema, col_attrs = self._schema_after(last), last.col_attrs
                limits.check_partitions(last.totals.parts + len(added))
                first_row = last.totals.rows
                entries = pages.extended(self.folder, last, added, self._new_group())
        appended = (first_row, *total_sizes(added)) if record.mode == APPEND else ()
        facts = {"name": record.name, "appended": appended, "made_from": self.made_from}
        header = before.followed_by(record.id, record.mode, record.token, **facts)
        return header.with_contents(schema, entries, col_attrs)

    def _schema_after(self, last: Manifest) -> Schema:
        """Return the schema of a version's rows and this append's, or give up if they do not fit.

        They fitted when the append began, but another may since have extended the vocabulary.
        """
        try:
            if not self.record.base_version:  # The store had no column attributes to compare.
                joined_schema(
                    [with_col_attrs(self.folder, s.schema, s.col_attrs) for s in (last, self)]
                )
            return joined_schema([last.schema, self.schema])
        except ValueError:
            raise self._give_up(last.version) from None

    def _publish(self, manifest: Manifest) -> bool:
        """Create the manifest (step 3c). Return False if the commit must start again."""
        try:
            if manifest.name is not None:
                names.add(self.folder, manifest.name, manifest.version)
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


def array_paths(folder: Folder, manifest: Manifest) -> set[str]:
    """Return the paths of the arrays in a version's parts, which the next version may share."""
    return {array.path for part in pages.parts_of(folder, manifest) for array in part.arrays}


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


def _checked_base_version(
    folder: Folder, mode: str, schema: Schema, codecs: Codecs, seen: int
) -> int:
    """Return the latest version, or 0 for none. Raise if this mode and schema cannot follow it."""
    if not (latest := versions.latest_version(folder, seen)):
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
    for name, column in base.schema.by_column.items():
        if (
            isinstance(codecs.get(name), LossyCodec)
            and column.dtype != schema.by_column[name].dtype
        ):
            raise ValueError(
                f"Expected no lossy codec in an append to {folder}, which holds {column.dtype}, "
                f"since such codecs give {schema.by_column[name].dtype}."
            )
    stored = with_col_attrs(folder, base.schema, base.col_attrs, base.version)
    joined_schema([stored, schema], [f"the store {folder}", "the appended data"])
    return base.version
