"""The edit distance of rows of tokens, and its split into kinds of error."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, Schema
from distrag.arrays.core.attrs.vocabulary import shared_marks
from distrag.device import Array, Device, device_of, namespace, to_device
from distrag.kernels import edits
from distrag.kernels.edits import LONGEST_ROW, Tokens
from distrag.metrics.inputs import as_rows, misfit, refuse_sparse
from distrag.pairwise.job import Job, home_of
from distrag.pairwise.measure import Measure

_WEIGHT = 1 / 4


@dataclass(frozen=True, eq=False)
class Levenshtein(Measure):
    """The fewest insertions, deletions and substitutions that turn one row into the other.

    The rows are integers of any type, such as those of `distrag.tokenize`. Distances are float64.
    """

    _name = "levenshtein"

    def _rows(self, x: Any, y: Any) -> tuple[Any, Any]:
        refuse_sparse(self, x, y)
        sides = as_rows(x, y)
        for side in sides:
            has_no_type = isinstance(side, Chunk) and not len(side.values)  # as in [[], []]
            if side._schema.dense_shape not in ((), (1,)) or not (
                side.dtype.kind in "biu" or has_no_type
            ):
                raise misfit(self, side._schema)
        shared_marks(*(side.metadata for side in sides))  # It raises if their ids may differ.
        return sides

    def _job(self, x: Chunk, y: Chunk) -> TokenJob:
        return TokenJob(x, y, self)

    def _dtype(self, x: np.dtype[Any], y: np.dtype[Any]) -> np.dtype[Any]:
        return np.dtype(np.float64)  # which holds infinity, and keeps sums of distances exact

    def _weight(self, schema: Schema) -> float:
        return _WEIGHT


class TokenJob(Job[Tokens]):
    """Compares rows of tokens."""

    def __init__(self, x: Chunk, y: Chunk, measure: Measure, device: Device | None = None) -> None:
        super().__init__(x, y, measure, device)
        self.require_rows_of_at_most(LONGEST_ROW)
        dtypes = x.dtype, y.dtype
        self._lacks_common_type = np.uint64 in dtypes and any(t.kind == "i" for t in dtypes)

    def row_pairs(self, x: Tokens, y: Tokens) -> Array:
        edits.row_pairs(x, y, out := self.empty(len(x)))
        return out

    def all_pairs(self, x: Tokens, y: Tokens) -> Array:
        edits.all_pairs(x, y, out := self.empty(len(x), len(y)))
        return out

    def _prepare(self, side: Chunk, items: slice, splits: NDArray[np.int64]) -> Tokens:
        given = to_device(side.values[items], self.device).reshape(-1)
        values = namespace(given).ascontiguousarray(given.astype(np.int64, copy=False))
        if self._lacks_common_type:  # Negative and huge tokens match nothing on the other side.
            values = namespace(values).where(
                values < 0, -1 if given.dtype.kind == "u" else -2, values
            )
        return Tokens(values, splits)


def count_errors(reference: Chunk, hypothesis: Chunk) -> Chunk:
    """Return each pair's substitutions, deletions and insertions, as dense rows. It is a step."""
    home = home_of(reference, hypothesis)  # A step works where its operands are.
    job = TokenJob(reference, hypothesis, Levenshtein(), device_of(home))
    out = namespace(home).empty((len(reference), 3), np.int64)
    for rows in job.cut(job.x_splits + job.y_splits, len(out)):
        out[rows] = edits.error_counts(job.x_rows(rows), job.y_rows(rows))
    return reference._like(out, [])
