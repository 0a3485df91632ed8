"""Telling whether a write with `resume` has been published before."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from distrag.arrays import Chunk
from distrag.graph.plans.base import Plan
from distrag.graph.plans.read_store import Stored, origins_in
from distrag.graph.runtime.tokens import content_of, token_of
from distrag.store import ConflictError, Folder, Part, Write, open_version, resuming
from distrag.store.manifest import total_sizes
from distrag.store.write_records import APPEND

NAME_IT = "name the write, as in resume='batch-17'"


def checked_resume(resume: bool | str, plan: Plan, folder: Folder) -> bool | str:
    """Return the option, if a second run could know the write by it."""
    if not isinstance(resume, bool | np.bool_ | str) or resume == "":
        raise TypeError(f"Expected resume to be True, False or a name, got {resume!r}.")
    if isinstance(resume, str):
        return str(resume)
    if resume and origins_in(folder, plan):
        raise ValueError(
            f"These rows are made from {folder} itself, so a second run would have another input, "
            f"and would write again. To resume, {NAME_IT}."
        )
    return bool(resume)


def refuse_likely_repeat(write: Write, parts: tuple[Part, ...]) -> None:
    """Refuse an append that looks like an earlier one, although its token differs.

    A program that is run again may get another token: its workers may cut the rows differently, or
    its source may have been compacted.
    """
    record, sizes = write.record, total_sizes(parts)
    if not (parts and record.mode == APPEND and record.resume and write.resume is True):
        return
    published = resuming.in_effect(write.folder)
    # A later version with this token is a twin's, and the commit will return it.
    others = (
        other
        for other in published
        if other.version <= record.base_version or not other.settles(record.token, write.resume)
    )
    if not (suspects := [other for other in others if other.appended[1:] == sizes]):
        return
    latest = open_version(write.folder)
    stored, new = Stored(write.folder, latest), Stored(write.folder, replace(latest, parts=parts))
    samples = {row: new.read_row(row) for row in (0, sizes[0] // 2, sizes[0] - 1)}
    for other in suspects:
        # A rewrite, or a version that was damaged, may have dropped its rows.
        if (first := other.appended[0]) + sizes[0] > stored.divisions[-1]:
            continue
        if all(
            are_alike(own, stored.read_row(first + row), loosely=True)
            for row, own in samples.items()
        ):
            write.folder.remove(record.node)
            raise ConflictError(
                f"Version {other.version} of {write.folder} seems to have appended these rows "
                "already, from another source version, plan or partitioning. Nothing was "
                f"published. To append them all the same, {NAME_IT}."
            )


def are_alike(a: Chunk, b: Chunk, *, loosely: bool = False, within: float = 0) -> bool:
    """Compare rows on the host up to rounding, which may depend on the device.

    `loosely` also allows for other partitions, and for a 16-bit code that rounds the other way.
    `within` is a share of the largest value by which they may differ in any case.
    """
    if _outline(a) != _outline(b):
        return False
    if a.dtype.kind not in "fc":
        return np.array_equal(a.values, b.values)
    # Each channel has a scale of its own.
    scale = np.abs(a.values).max(
        axis=None if loosely else 0, initial=0, where=np.isfinite(a.values)
    )
    tolerance = max(float(np.finfo(a.dtype).eps) ** (0.55 if loosely else 0.7), within) * scale
    return np.allclose(a.values, b.values, 0, tolerance, equal_nan=True)


def _outline(chunk: Chunk) -> str:
    """Hash all but the values."""
    _, layers, attrs, *columns = content_of(chunk)
    attrs = {name: attrs[name].tolist() for name in sorted(attrs)}  # text of any width
    return token_of(chunk.values.shape, layers, repr(attrs), columns[:1])
