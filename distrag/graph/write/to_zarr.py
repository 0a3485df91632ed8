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

from distrag.arrays import LossyCodec
from distrag.graph.plans import lost_updates
from distrag.graph.plans.base import Plan
from distrag.graph.plans.blockwise import InPartition, on_device
from distrag.graph.plans.encode import codes_selection, warn_of_clamping
from distrag.graph.plans.read_store import Stored, origins_in
from distrag.graph.plans.selection import EVERYTHING
from distrag.graph.runtime import calls, config
from distrag.graph.runtime.calls import Call
from distrag.graph.runtime.tokens import token_of
from distrag.graph.write import duplicate_guard, resume_checks
from distrag.store import Codec, Folder, Part, Write, resuming
from distrag.store.codecs import stored_schema
from distrag.store.folders.base import random_id
from distrag.store.initialize import prepare_store
from distrag.store.versions import latest_version, read_latest
from distrag.store.write_records import REPLACE, Record, drop_receipts


class WriteJob(NamedTuple):
    """The work that remains of a write."""

    calls: list[Call]
    """One call for each partition that is not yet stored."""
    finish: Callable[..., Plan]
    """Takes the results of `calls`, publishes the version, and returns the plan that reads it."""

    @classmethod
    def start(
        cls, plan: Plan, folder: Folder, mode: str, codec: Codec, *, resume: bool | str
    ) -> WriteJob:
        """Begin a write or, with `resume`, continue an earlier attempt at the same write.

        This writes to the store, and with `resume` it may compute a few partitions to compare them
        with the stored ones.
        """
        token = token_of(plan.provenance.signature, mode, repr(codec))
        resume = duplicate_guard.checked_resume(resume, plan, folder)
        record, version, seen = None, 0, 0
        if resume:
            seen = latest_version(folder)
            record, version = resuming.earlier_attempt(folder, token, resume)
        if version:
            store = read_latest(folder, version)
            is_named = isinstance(resume, str)  # a named write is never repeated, even if changed
            if is_named or resume_checks.same_version(plan, codec, folder, version, store):
                return cls([], functools.partial(Stored, folder, store))
        if record and (record.mode, record.partitions) != (mode, plan.npartitions):
            record = None  # it contradicts its token, so taking it over could drop rows
        done = _finished_parts(plan, codec, record) if record else {}
        origins = origins_in(folder, plan) if mode == REPLACE else []
        is_single_writer = config.single_writer()
        if record and done is not None:
            prepare_store(folder, is_single_writer=is_single_writer)
            write = Write.from_record(record, plan.schema, codec, resume)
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
                codec=codec,
                resume=resume,
                read_as_latest=base,
                is_single_writer=is_single_writer,
            )
            if resume and resuming.published_version(folder, token, resume, after=seen):
                # Another process has published this same write since `seen` was read.
                folder.remove(write.record.node)
                return cls.start(plan, folder, mode, codec, resume=resume)
        lost_updates.note_own_write(write.record.id)
        write = replace(write, made_from=tuple(sorted({origin.version for origin in origins})))
        missing = [index for index in range(plan.npartitions) if index not in done]
        return cls(_calls(plan, write, missing), functools.partial(_commit, write, done, missing))


def _finished_parts(plan: Plan, codec: Codec, record: Record) -> dict[int, Part | None] | None:
    """Return an unfinished write's parts by index, or None if the plan now computes other rows."""
    parts = record.receipts(stored_schema(codec, plan.schema).for_tasks)
    if resume_checks.same_parts(plan, codec, record.folder, parts):
        return parts
    drop_receipts(record.folder, record.id)  # or later resumes would keep choosing this record
    return None


def _calls(plan: Plan, write: Write, indices: list[int]) -> list[Call]:
    """Return, for each of these partitions, a call that writes it and returns its `Part`."""
    add: Callable[..., Part | None] = write.add
    wrap = on_device if isinstance(write.codec, LossyCodec) else calls.identity
    if selection := codes_selection(plan, write.codec):
        add, wrap = write.add_codes, calls.identity
    attempt = random_id()  # new task keys, since Dask may still hold an earlier attempt's errors
    return [
        Call(
            (f"{plan.name}-write", attempt, index),
            InPartition.of(plan, index, add),
            (index, wrap(plan.call(index, selection or EVERYTHING))),
        )
        for index in indices
    ]


def _commit(
    write: Write, done: Mapping[int, Part | None], indices: list[int], *written: Part | None
) -> Plan:
    """Publish the parts `done` by an earlier attempt, and those just `written` for `indices`."""
    by_index = {**done, **dict(zip(indices, written, strict=True))}
    parts = [by_index[index] for index in range(write.record.partitions)]
    duplicate_guard.refuse_likely_repeat(write, tuple(filter(None, parts)))
    # Warn before the commit, so that nothing is published if the user turns warnings into errors.
    warn_of_clamping(sum(part.clamped for part in parts if part), write.codec, write.folder)
    return Stored(write.folder, write.commit(parts))


def _warn_of_other_attempts(folder: Folder, mode: str) -> None:
    if any(record.mode == mode for record in resuming.unfinished_writes(folder)):
        warnings.warn(
            f"{folder} has an unfinished write, but with another name, input, plan, partitioning, "
            "codec or result, so this one starts afresh.",
            stacklevel=4,
        )
