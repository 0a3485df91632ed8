"""Writing a plan to a store, from the start or from where an earlier process left off."""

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
from distrag.graph.plans.encode import keeps_codes, warn_of_clamping
from distrag.graph.plans.read_store import Stored, origins_in
from distrag.graph.plans.selection import AS_CODES, EVERYTHING
from distrag.graph.runtime import calls, config
from distrag.graph.runtime.calls import Call
from distrag.graph.runtime.tokens import token_of
from distrag.graph.write import duplicate_guard, resume_checks
from distrag.store import Codec, Folder, Part, Write, resuming
from distrag.store.codecs import stored_schema
from distrag.store.folders.base import random_id
from distrag.store.versions import latest_version, read_latest
from distrag.store.write_records import REPLACE, Record, drop_receipts


class WriteJob(NamedTuple):
    """The partitions that are still to be written, and what makes a plan of their results."""

    calls: list[Call]
    finish: Callable[..., Plan]

    @classmethod
    def start(
        cls, plan: Plan, folder: Folder, mode: str, codec: Codec, *, resume: bool | str
    ) -> WriteJob:
        """Begin a write, or take one up."""
        token = token_of(plan.provenance.signature, mode, repr(codec))
        resume = duplicate_guard.checked_resume(resume, plan, folder)
        seen = latest_version(folder) if resume else 0
        record, version = resuming.earlier_attempt(folder, token, resume) if resume else (None, 0)
        if version:
            store = read_latest(folder, version)
            is_named = isinstance(resume, str)  # and so lands once, whatever has changed
            if is_named or resume_checks.gives_version(plan, codec, folder, version, store):
                return cls([], functools.partial(Stored, folder, store))
        if record and (record.mode, record.partitions) != (mode, plan.npartitions):
            record = None  # it contradicts its own token, and taking it up could drop rows
        done = _finished_parts(plan, codec, record) if record else {}
        origins = origins_in(folder, plan) if mode == REPLACE else []
        is_single_writer = config.single_writer()
        if record and done is not None:
            write = Write.under(
                record, plan.schema, codec, resume, is_single_writer=is_single_writer
            )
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
            if resume and resuming.published_as(folder, token, resume, after=seen):
                folder.remove(write.record.node)  # a twin has published since the first look
                return cls.start(plan, folder, mode, codec, resume=resume)
        lost_updates.note_own_write(write.record.id)
        write = replace(write, made_from=tuple(sorted({origin.version for origin in origins})))
        missing = [index for index in range(plan.npartitions) if index not in done]
        return cls(_calls(plan, write, missing), functools.partial(_commit, write, done, missing))


def _finished_parts(plan: Plan, codec: Codec, record: Record) -> dict[int, Part | None] | None:
    """Return what an unfinished write has left, or None if the plan no longer gives that."""
    parts = record.receipts(stored_schema(codec, plan.schema).for_tasks)
    if resume_checks.gives_parts(plan, codec, record.folder, parts):
        return parts
    drop_receipts(record.folder, record.id)  # so that no later attempt takes it for the furthest
    return None


def _calls(plan: Plan, write: Write, indices: list[int]) -> list[Call]:
    """Return a call for each partition that writes it and returns its manifest entry."""
    add: Callable[..., Part | None] = write.add
    selection, wrap = (
        EVERYTHING,
        on_device if isinstance(write.codec, LossyCodec) else calls.identity,
    )
    if keeps_codes(plan, write.codec):
        add, selection, wrap = write.add_codes, AS_CODES, calls.identity
    attempt = random_id()  # Dask may still hold the failures of an earlier one
    return [
        Call(
            (f"{plan.name}-write", attempt, index),
            InPartition.of(plan, index, add),
            (index, wrap(plan.call(index, selection))),
        )
        for index in indices
    ]


def _commit(
    write: Write, done: Mapping[int, Part | None], indices: list[int], *written: Part | None
) -> Plan:
    by_index = {**done, **dict(zip(indices, written, strict=True))}
    parts = [by_index[index] for index in range(write.record.partitions)]
    duplicate_guard.refuse_likely_repeat(write, tuple(filter(None, parts)))
    # The warning comes first, so that nothing is published where it is made an error.
    warn_of_clamping(sum(part.clamped for part in parts if part), write.codec, write.folder)
    return Stored(write.folder, write.commit(parts))


def _warn_of_other_attempts(folder: Folder, mode: str) -> None:
    if any(record.mode == mode for record in resuming.unfinished(folder)):
        warnings.warn(
            f"{folder} has an unfinished write, but with another name, input, plan, partitioning, "
            "codec or result, so this one starts afresh.",
            stacklevel=4,
        )
