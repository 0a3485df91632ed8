"""The job behind ``to_zarr``: one task for each partition that is not yet stored, and a commit.

``store/write.py`` explains the write protocol. This module decides whether to begin a new write, to
take over an unfinished one, or to do nothing because the write has been published already.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from distrag.graph.plans import lost_updates
from distrag.graph.plans.base import Plan
from distrag.graph.plans.encode import warn_of_clamping
from distrag.graph.plans.read_store import origins_in
from distrag.graph.runtime import config
from distrag.graph.runtime.calls import Call, identity
from distrag.graph.runtime.tokens import token_of
from distrag.graph.write import duplicate_guard, resume_checks
from distrag.graph.write.tasks import write_calls
from distrag.store import Folder, Manifest, Part, Write, resuming
from distrag.store.codecs import Codecs, stored_schema
from distrag.store.initialize import prepare_store
from distrag.store.manifest import REPLACE
from distrag.store.versions import latest_version, read_latest
from distrag.store.write_records import Record, drop_receipts


class WriteJob(NamedTuple):
    """The work that remains of a write."""

    calls: list[Call]
    """One call for each partition that is not yet stored."""
    finish: Callable[..., Manifest]
    """Takes the results of `calls`, publishes the version, and returns its manifest."""

    @classmethod
    def start(
        cls, plan: Plan, folder: Folder, mode: str, codecs: Codecs, *, resume: bool | str
    ) -> WriteJob:
        """Begin a write or, with `resume`, continue an earlier attempt at the same write.

        This writes to the store, and with `resume` it may compute a few partitions to compare them
        with the stored ones.
        """
        token = token_of(plan.provenance.signature, mode, repr(sorted(codecs.items())))
        resume = duplicate_guard.checked_resume(resume, plan, folder)
        record, version, seen = None, 0, 0
        if resume:
            seen = latest_version(folder)
            record, version = resuming.earlier_attempt(folder, token, resume, seen)
        if version:
            store = read_latest(folder, version)
            is_named = isinstance(resume, str)  # a named write is never repeated, even if changed
            if is_named or resume_checks.same_version(plan, codecs, folder, version, store):
                return cls([], functools.partial(identity, store))
        if record and (record.mode, record.partitions) != (mode, plan.npartitions):
            record = None  # it contradicts its token, so taking it over could drop rows
        done = _finished_parts(plan, codecs, record) if record else {}
        origins = origins_in(folder, plan) if mode == REPLACE else []
        is_single_writer = config.single_writer()
        if record and done is not None:
            prepare_store(folder, is_single_writer=is_single_writer)
            write = Write.from_record(record, plan.schema, codecs, resume)
        else:
            if resume:
                _warn_of_other_attempts(folder, mode)
            done, base = {}, None
            if mode == REPLACE:
                base = lost_updates.version_to_replace(folder, origins)
            write = Write.begin(
                folder,
                mode,
                plan.schema,
                token=token,
                partitions=plan.npartitions,
                codecs=codecs,
                resume=resume,
                read_as_latest=base,
                seen=seen,
                is_single_writer=is_single_writer,
            )
            if resume and resuming.published_version(folder, token, resume, seen, after=seen):
                # Another process has published this same write since `seen` was read.
                folder.remove(write.record.node)
                return cls.start(plan, folder, mode, codecs, resume=resume)
        lost_updates.note_own_write(write.record.id)
        write = replace(write, made_from=tuple(sorted({origin.version for origin in origins})))
        missing = [index for index in range(plan.npartitions) if index not in done]
        return cls(
            write_calls(plan, write, missing), functools.partial(_commit, write, done, missing)
        )


def _finished_parts(plan: Plan, codecs: Codecs, record: Record) -> dict[int, Part | None] | None:
    """Return an unfinished write's parts by index, or None if the plan now computes other rows."""
    parts = record.receipts(stored_schema(codecs, plan.schema).for_tasks)
    if resume_checks.same_parts(plan, codecs, record.folder, parts):
        return parts
    drop_receipts(record.folder, record.id)  # or later resumes would keep choosing this record
    return None


def _commit(
    write: Write, done: Mapping[int, Part | None], indices: list[int], *written: Part | None
) -> Manifest:
    """Publish the parts `done` by an earlier attempt, and those just `written` for `indices`."""
    by_index = {**done, **dict(zip(indices, written, strict=True))}
    parts = [by_index[index] for index in range(write.record.partitions)]
    duplicate_guard.refuse_likely_repeat(write, tuple(filter(None, parts)))
    # Warn before the commit, so that nothing is published if the user turns warnings into errors.
    for name, codec in write.codecs.items():
        columns = (part.columns[name] for part in parts if part)
        clamped = sum(column.clamped for column in columns if write.owns(column.arrays[0]))
        warn_of_clamping(clamped, codec, f"{name!r} of {write.folder}" if name else write.folder)
    return write.commit(parts)


def _warn_of_other_attempts(folder: Folder, mode: str) -> None:
    if any(record.mode == mode for record in resuming.unfinished_writes(folder)):
        warnings.warn(
            f"{folder} has an unfinished write, but with another name, input, plan, partitioning, "
            "codec or result, so this one starts afresh.",
            stacklevel=4,
        )
