"""Find earlier attempts at a write, so that ``to_zarr(resume=...)`` does not repeat their work.

An attempt that did not finish has left a record under ``writes/``, and one that did has published a
version. Both hold the write's *token*, a hash of its input, steps, partitioning, mode and codec,
and its *name*, if the user passed a string as ``resume``.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Collection, Iterator

from distrag.store import names
from distrag.store.errors import ConflictError, CorruptStoreError
from distrag.store.folders.base import Folder
from distrag.store.manifest import CREATE, REPLACE, UNKNOWN, Header
from distrag.store.versions import is_store, latest_version, read_header
from distrag.store.write_records import Record, write_ids


def unfinished_writes(folder: Folder) -> Iterator[Record]:
    """Yield the records of the writes that can still be published. Damaged ones are skipped."""
    for write_id in write_ids(folder):
        with contextlib.suppress(CorruptStoreError):
            record = Record.read(folder, write_id)
            if record and record.may_be_published:
                yield record


def earlier_attempt(
    folder: Folder, token: str, resume: bool | str, seen: int
) -> tuple[Record | None, int]:
    """Look for an earlier attempt at a write. `seen` is a version that the store has, or 0.

    Returns ``(record, 0)`` for the unfinished attempt with the most finished partitions,
    ``(None, version)`` if the write has been published, and ``(None, 0)`` if there is neither.
    """
    if not is_store(folder):
        return None, 0
    # Records before versions: a running writer publishes and then removes its record, so the other
    # order could miss both.
    name = resume if isinstance(resume, str) else None
    records = [r for r in unfinished_writes(folder) if (r.token, r.name) == (token, name)]
    if version := published_version(folder, token, resume, seen):
        # Only an attempt that began later, and without `resume`, is a deliberate second write.
        records = [r for r in records if r.base_version >= version and not r.resume]
    if records:
        return max(records, key=lambda record: len(record.finished())), 0
    return None, version


def published_version(
    folder: Folder, token: str, resume: bool | str, seen: int, after: int = 0
) -> int:
    """Return the version that published a write, or 0 if the write still has to run.

    Only the `versions_in_effect` later than `after` count. If the store has since been rewritten
    from its own rows, the write's rows may have been filtered out, so this warns. If a later
    version was damaged, the rows may have been replaced, so this raises `ConflictError`.
    """
    damaged = rewritten = 0
    latest = latest_version(folder, seen)  # before the hints, each of which precedes its version
    hints = names.candidates(folder, resume) if isinstance(resume, str) else None
    for header in versions_in_effect(folder, latest, after, hints):
        if header.mode == UNKNOWN:
            damaged = header.version
        may_have_lost_name = header.mode == UNKNOWN and header.version in (hints or ())
        if header.is_same_write(token, resume) or may_have_lost_name:
            break
        if header.mode == REPLACE:
            rewritten = header.version
    else:
        return 0
    found = f"Version {header.version} of {folder} was this write"
    advice = "If the store lacks its rows, write them under a new name."
    if damaged:
        raise ConflictError(f"{found}, but version {damaged} was damaged. {advice}")
    if rewritten and resume is True and header.mode == REPLACE:
        return 0  # an unnamed write may not read its store, so repeating a replacement is harmless
    if rewritten:
        warnings.warn(
            f"{found}, which still counts as published after the rewrite in version {rewritten}. "
            f"{advice}",
            stacklevel=5,
        )
    return header.version


def versions_in_effect(
    folder: Folder, latest: int, after: int = 0, hints: Collection[int] | None = None
) -> Iterator[Header]:
    """Yield the latest version and all that its rows may derive from, newest first.

    A version of the mode ``"w"`` or ``"w-"`` derives from those in its `made_from`, and any other
    from the version before it. Versions up to number `after` are left out. If `hints` are given,
    the others within a run of appends are skipped.
    """
    wanted = {latest}
    while (version := max(wanted, default=0)) > after:
        wanted.remove(version)
        yield (header := read_header(folder, version))
        if header.mode in (CREATE, REPLACE):
            wanted.update(source for source in header.made_from if source < version)
        elif hints is None or header.run_after is None:
            wanted.add(version - 1)
        else:
            wanted.add(max([header.run_after, *(hint for hint in hints if hint < version)]))
