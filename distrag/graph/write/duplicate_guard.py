"""Keep ``to_zarr(resume=True)`` from writing the same rows twice when its token has changed.

A resumed write is recognised by its *token*, a hash of its input, steps, partitioning, mode and
codec. The checks here cover the cases where a second run of one program gets another token.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from distrag.arrays import Chunk, Table
from distrag.graph.plans.base import Plan
from distrag.graph.plans.read_store import origins_in
from distrag.graph.runtime.tokens import token_of
from distrag.store import ConflictError, Folder, Part, Write, open_version, parts_of, resuming
from distrag.store.manifest import APPEND
from distrag.store.part import total_sizes
from distrag.store.partition import read_decoded
from distrag.store.versions import latest_version

NAME_IT = "name the write, as in resume='batch-17'"


def checked_resume(resume: bool | str, plan: Plan, folder: Folder) -> bool | str:
    """Return `resume` as a plain bool or str. Raise if a second run could not recognise the write.

    That is so for an unnamed write that reads its own store, since it changes its own input.
    """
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
    """Raise `ConflictError` if an append with ``resume=True`` looks like an earlier append.

    A program that is run again may get another token, because its workers partition the rows
    differently or its source has been compacted. Two appends look alike if they have the same sizes
    and the same first, middle and last row.
    """
    record, sizes = write.record, total_sizes(parts)
    if not (parts and record.mode == APPEND and record.resume and write.resume is True):
        return
    # Leave out a later version with this token. It is from a concurrent run of this same write, and
    # the commit will return it and publish nothing.
    suspects = [
        other
        for other in resuming.versions_in_effect(write.folder, latest_version(write.folder))
        if other.appended[1:] == sizes
        and (other.version <= record.base_version or not other.is_same_write(record.token, True))
    ]
    if not suspects:
        return
    latest = open_version(write.folder)
    stored, total = parts_of(write.folder, latest), latest.totals.rows
    samples = {row: _read_row(write, parts, row) for row in (0, sizes[0] // 2, sizes[0] - 1)}
    for other in suspects:
        # A rewrite, or a version that was damaged, may have dropped its rows.
        if (first := other.appended[0]) + sizes[0] > total:
            continue
        pairs = ((sample, _read_row(write, stored, first + row)) for row, sample in samples.items())
        if all(are_close(*pair, loosely=True) for pair in pairs):
            write.folder.remove(record.node)
            raise ConflictError(
                f"Version {other.version} of {write.folder} seems to have appended these rows "
                "already, from another source version, plan or partitioning. Nothing was "
                f"published. To append them anyway, {NAME_IT}."
            )


def _read_row(write: Write, parts: Sequence[Part], row: int) -> Any:
    for part in parts:
        if row < part.sizes[0]:
            break
        row -= part.sizes[0]
    return read_decoded(write.folder, part, write.schema, range(row, row + 1))


def are_close(a: Any, b: Any, *, loosely: bool = False, within: float = 0) -> bool:
    """Return whether rows on the host are equal up to rounding, which varies by device.

    The tolerance is a fraction of the largest finite magnitude in each channel of `a`, and that
    fraction is at least `within`. With `loosely`, it is a larger fraction of the largest in all
    channels, which covers another partitioning, or a 16-bit code that is rounded the other way.
    """
    if isinstance(a, Table):
        pairs = [
            (a._labels, b._labels),
            *((a._chunks[name], b._chunks[name]) for name in a.columns),
        ]
        return all(are_close(*pair, loosely=loosely, within=within) for pair in pairs)
    if _structure_token(a) != _structure_token(b):
        return False
    if a.dtype.kind not in "fc":
        return np.array_equal(a.values, b.values)
    axis, exponent = (None, 0.55) if loosely else (0, 0.7)
    scale = np.abs(a.values).max(axis=axis, initial=0, where=np.isfinite(a.values))
    tolerance = max(float(np.finfo(a.dtype).eps) ** exponent, within) * scale
    return np.allclose(a.values, b.values, 0, tolerance, equal_nan=True)


def _structure_token(chunk: Chunk) -> str:
    """Hash a chunk's shape, row splits, row attributes and any column indices: all but values."""
    # As lists, strings compare equal whatever the width of their dtype.
    attrs = {name: attr.tolist() for name, attr in sorted(chunk.row_attrs.items())}
    values, *indices = chunk._item_arrays
    return token_of(values.shape, chunk.ragged_shape.layers, repr(attrs), indices)
