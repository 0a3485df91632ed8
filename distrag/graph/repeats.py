"""Telling whether a write with `resume` has been published before."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from distrag.arrays import Chunk
from distrag.graph.plan import Plan
from distrag.graph.stored import Stored, reads_from
from distrag.graph.tokens import token_of
from distrag.store import ConflictError, Folder, Part, Write, open_version, resuming
from distrag.store.manifest import total_sizes
from distrag.store.records import APPEND

_ROUNDING = 1e-4
_NAME_IT = "name the write, as in resume='batch-17'"


def identity_of(plan: Plan, folder: Folder, token: str, resume: bool | str) -> str | None:
    """Return what a version must carry to count as this write, or None if none does."""
    if not isinstance(resume, bool | np.bool_ | str) or resume == "":
        raise TypeError(f"Expected resume to be True, False or a name, got {resume!r}.")
    if isinstance(resume, str):
        return token_of("named", resume)
    if resume and reads_from(folder, list(map(plan.call, range(plan.npartitions)))):
        raise ValueError(
            f"These rows are made from {folder} itself, so a second run would have another input, "
            f"and would write again. To resume, {_NAME_IT}."
        )
    return token if resume else None


def refuse_likely_repeat(write: Write, parts: tuple[Part, ...]) -> None:
    """Refuse an append that looks like an earlier one, although its token differs.

    A program that is run again may get another token: its workers may cut the rows differently, or
    its source may have been compacted.
    """
    record, sizes = write.record, total_sizes(parts)
    if not (parts and record.mode == APPEND and record.is_once and write.identity == record.token):
        return
    others = (other for other in resuming.in_effect(write.folder) if other.token != record.token)
    if not (suspects := [other for other in others if other.appended[1:] == sizes]):
        return
    latest = open_version(write.folder)
    stored, new = Stored(write.folder, latest), Stored(write.folder, replace(latest, parts=parts))
    samples = {row: new.read_row(row) for row in (0, sizes[0] // 2, sizes[0] - 1)}
    for other in suspects:
        first = other.appended[0]
        if all(_are_alike(own, stored.read_row(first + row)) for row, own in samples.items()):
            raise ConflictError(
                f"Version {other.version} of {write.folder} seems to have appended these rows "
                "already, from another source version, plan or partitioning. Nothing was "
                f"published. To append them all the same, {_NAME_IT}."
            )


def _are_alike(a: Chunk, b: Chunk) -> bool:
    """Compare rows up to rounding, which may depend on the partitions and on the device."""
    outlines = [
        repr((row.ragged_shape.sizes, {name: v.tolist() for name, v in row.row_attrs.items()}))
        for row in (a, b)
    ]
    if outlines[0] != outlines[1] or a.dtype.kind not in "fc":
        return outlines[0] == outlines[1] and np.array_equal(a.values, b.values)
    scale = abs(a.values[np.isfinite(a.values)]).max(initial=0)
    return np.allclose(a.values, b.values, 0, _ROUNDING * scale, equal_nan=True)
