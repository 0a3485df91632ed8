"""The nearest rows of one stretch of a corpus, and merging stretches by their offsets."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from distrag.device import Array, namespace, to_device, using_device_of
from distrag.dtw.arguments import Wanted
from distrag.dtw.precision import refuse_overflow
from distrag.kernels.dtw import leave_out, left_out, smallest

FIELDS = ("distances", "indices", "starts", "stops")


@dataclass(frozen=True)
class Neighbours:
    """Each query's nearest rows among `corpus_rows` consecutive ones, numbered from the first."""

    fields: tuple[Array, ...]
    """Matrices with a row for each query: the first two of `FIELDS`, or all."""
    corpus_rows: int
    ceiling: float = np.inf
    """A finite distance from here on may have overflowed. It is refused if it is still among the
    nearest after the last merge."""

    @classmethod
    def among(cls, matrix: Array, k: int, skip: Array | None) -> Neighbours:
        """Keep the k nearest of a (queries, corpus rows) matrix. What `skip` marks goes last."""
        if skip is not None:
            leave_out(matrix, skip)
        return cls(smallest(matrix, k), matrix.shape[1])

    @classmethod
    def merge(cls, k: int, *stretches: Neighbours) -> Neighbours:
        """Merge consecutive stretches. Being in order, they leave ties to the lower row."""
        if len(stretches) == 1:
            return stretches[0]
        xp, offset, shifted = namespace(stretches[0].distances), 0, []
        for stretch in stretches:
            distances, indices, *spans = stretch.fields
            shifted.append((distances, indices + offset, *spans))
            offset += stretch.corpus_rows
        joined = [xp.concatenate(field, axis=1) for field in zip(*shifted, strict=True)]
        _, columns = smallest(joined[0], k)
        fields = tuple(xp.take_along_axis(field, columns, axis=1) for field in joined)
        return cls(fields, offset, min(stretch.ceiling for stretch in stretches))

    @property
    def distances(self) -> Array:
        """The first field."""
        return self.fields[0]

    def results(self, wanted: Wanted, first_query: int = 0) -> tuple[Array, ...]:
        """Return the fields for the user, once the stretch is the whole corpus."""
        xp, fields = namespace(self.distances), self.fields
        with using_device_of(self.distances):
            if wanted.exclude_self:
                is_own = fields[1] == first_query + xp.arange(len(self.distances))[:, None]
                is_past_own = is_own.cumsum(axis=1)[:, :-1] > 0
                fields = tuple(xp.where(is_past_own, f[:, 1:], f[:, :-1]) for f in fields)
            distances, indices, *spans = fields
            refuse_overflow(distances, self.ceiling)
            if wanted.exclude_same is not None:
                is_left_out = left_out(xp.ascontiguousarray(distances))
                distances = xp.where(is_left_out, distances.dtype.type(np.inf), distances)
            # An index past the last row fails when it is used, where 0 or -1 would find a label.
            return distances, xp.where(xp.isfinite(distances), indices, self.corpus_rows), *spans

    def to(self, device: str) -> Neighbours:
        """Return the same neighbours on `device`."""
        return replace(self, fields=tuple(to_device(field, device) for field in self.fields))

    def __sizeof__(self) -> int:
        return sum(int(field.nbytes) for field in self.fields)
