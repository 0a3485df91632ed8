"""Levenshtein distances of rows of tokens, and their split into kinds of error.

Distances use Myers's bit vectors, in Hyyrö's form. One row of a pair is the *pattern*, the other
the *text*. A column of the table is held as the signs of its vertical differences, a bit for each
token of the pattern. The pattern is taken in *chunks* of 256 tokens. A small hash table gives the
places in a chunk at which a token occurs, so the size of the alphabet does not matter.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from distrag.device import Array, namespace
from distrag.kernels import twin_for

# A cell of the table that counts errors has the distance in its upper half, and the substitutions
# in its lower. Between them is room for the kind of step, which breaks ties as Kaldi does.
ERROR, STEP = 1 << 32, 1 << 30
LONGEST_ROW = STEP - 1


@dataclass(frozen=True, eq=False)
class Tokens:
    """Rows of tokens: contiguous int64 `values` on either device, and `splits` on the host."""

    values: Array
    splits: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.splits) - 1


def all_pairs(x: Tokens, y: Tokens, out: Array) -> None:
    """Write the distance of every row of `x` from every row of `y` to a float64 matrix."""
    with twin_for(out, __name__) as twin:
        if len(x) <= len(y):  # A pattern's hash table pays over many texts.
            twin.all_pairs(x, y, out.reshape(-1), (len(y), 1))
        else:
            twin.all_pairs(y, x, out.reshape(-1), (1, len(y)))


def row_pairs(x: Tokens, y: Tokens, out: Array) -> None:
    """Write the distance of row i of `x` from row i of `y` to `out[i]`, which is float64."""
    with twin_for(out, __name__) as twin:
        twin.row_pairs(x, y, out)


def error_counts(reference: Tokens, hypothesis: Tokens) -> Array:
    """Return the substitutions, deletions and insertions of each pair, in the shape (rows, 3)."""
    xp = namespace(reference.values)
    with twin_for(reference.values, __name__) as twin:
        twin.last_cells(reference, hypothesis, cells := xp.empty(len(reference), np.int64))
        substitutions, surplus = cells % STEP, np.diff(hypothesis.splits - reference.splits)
        deletions = (cells // ERROR - substitutions - xp.asarray(surplus)) // 2
        return xp.stack([substitutions, deletions, deletions + xp.asarray(surplus)], axis=1)
