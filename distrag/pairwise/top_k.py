"""The k nearest rows in part of a corpus, the merging of such parts, and the final results."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from distrag.device import Array, namespace, to_device, using_device_of
from distrag.kernels.top_k import leave_out, left_out, smallest
from distrag.pairwise.arguments import Wanted
from distrag.pairwise.range_errors import refuse_overflow

_Matrix = TypeVar("_Matrix")


class KNNResult(NamedTuple, Generic[_Matrix]):
    """The results of `knn`: arrays or lazy collections of the shape (queries, k)."""

    distances: _Matrix
    indices: _Matrix


@dataclass(frozen=True)
class Neighbours:
    """Each query's nearest rows in a *stretch*: consecutive rows of a corpus, numbered from 0."""

    fields: tuple[Array, ...]
    """Matrices with a row for each query, in the order of a measure's `_neighbour_fields`."""
    corpus_rows: int
    """The length of the stretch."""
    ceiling: float = np.inf
    """A finite distance that is this large may have overflowed. That is an error only if it is
    still among the nearest after the last merge."""
    may_be_negative: bool = False

    @classmethod
    def among(cls, matrix: Array, k: int, skip: Array | None, may_be_negative: bool) -> Neighbours:
        """Keep the k least entries in each row of a (queries, corpus rows) matrix.

        Entries that `skip` marks are overwritten, and rank last.
        """
        if skip is not None:
            leave_out(matrix, skip)
        fields = smallest(matrix, k, may_be_negative=may_be_negative)
        return cls(fields, matrix.shape[1], may_be_negative=may_be_negative)

    @classmethod
    def merge(cls, k: int, *stretches: Neighbours) -> Neighbours:
        """Merge consecutive stretches into one. They are in order, so ties go to the lower row."""
        if len(stretches) == 1:
            return stretches[0]
        xp, offset, shifted = namespace(stretches[0].distances), 0, []
        for stretch in stretches:
            distances, indices, *spans = stretch.fields
            shifted.append((distances, indices + offset, *spans))
            offset += stretch.corpus_rows
        joined = [xp.concatenate(field, axis=1) for field in zip(*shifted, strict=True)]
        _, columns = smallest(joined[0], k, may_be_negative=stretches[0].may_be_negative)
        fields = tuple(xp.take_along_axis(field, columns, axis=1) for field in joined)
        ceiling = min(stretch.ceiling for stretch in stretches)
        return replace(stretches[0], fields=fields, corpus_rows=offset, ceiling=ceiling)

    @property
    def distances(self) -> Array:
        """The distances, in ascending order for each query."""
        return self.fields[0]

    def results(self, wanted: Wanted, first_query: int = 0) -> tuple[Array, ...]:
        """Return the fields as the user gets them. The stretch must be the whole corpus.

        `first_query` is the first query's row number, for `exclude_self`. Raises `ValueError` if a
        neighbour's distance has overflowed.
        """
        xp, fields = namespace(self.distances), self.fields
        with using_device_of(self.distances):
            if wanted.exclude_self:
                # Drop each query's own row, or the last candidate if that row is not among them.
                is_self = fields[1] == first_query + xp.arange(len(self.distances))[:, None]
                is_past_self = is_self.cumsum(axis=1)[:, :-1] > 0
                fields = tuple(xp.where(is_past_self, f[:, 1:], f[:, :-1]) for f in fields)
            distances, indices, *spans = fields
            refuse_overflow(distances, self.ceiling)
            if wanted.exclude_same is not None:
                is_left_out = left_out(xp.ascontiguousarray(distances))
                distances = xp.where(is_left_out, distances.dtype.type(np.inf), distances)
            # An index past the last row raises when it is used, while 0 or -1 would pick a row.
            return distances, xp.where(xp.isfinite(distances), indices, self.corpus_rows), *spans

    def to(self, device: str) -> Neighbours:
        """Return the same neighbours on `device`."""
        return replace(self, fields=tuple(to_device(field, device) for field in self.fields))

    def __sizeof__(self) -> int:
        return sum(int(field.nbytes) for field in self.fields)
