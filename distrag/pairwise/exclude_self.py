"""Check that the queries are the corpus, as ``exclude_self`` requires."""

from __future__ import annotations

import numpy as np

from distrag.arrays import Chunk, Ragged

# Rows that were computed twice, in other partitions or on another device, may differ by this many
# rounding errors.
_ROUNDINGS = 64


def require_same_rows(
    queries: Chunk, corpus: Chunk, first_query: int = 0, first_row: int = 0
) -> None:
    """Raise `ValueError` unless query i equals corpus row i, up to rounding.

    `queries` and `corpus` may be parts of larger batches, which start at the rows `first_query` and
    `first_row`. Only row numbers that are in both parts are compared.
    """
    start = max(first_query, first_row)
    stop = min(first_query + len(queries), first_row + len(corpus))
    if (queries is corpus and first_query == first_row) or start >= stop:
        return
    x = queries._rows(range(start - first_query, stop - first_query))
    y = corpus._rows(range(start - first_row, stop - first_row))
    for own, other in zip(_as_sequences(x), _as_sequences(y), strict=True):
        if not own.equals(other) and (rows := _rows_that_differ(own.to("cpu"), other.to("cpu"))):
            raise ValueError(
                f"Expected the queries to be the corpus with exclude_self, but query "
                f"{start + rows[0]} differs from row {start + rows[0]}. To match rows by a key, "
                "use exclude_same."
            )


def _as_sequences(rows: Chunk) -> list[Ragged]:
    """Return the values of any kind of rows as ragged ones, and so too any column indices."""
    if rows.ragged_axes:
        return [Ragged(items, rows.ragged_shape) for items in rows._item_arrays]
    return [Ragged(rows.values.ravel(), np.arange(len(rows) + 1) * rows.values.shape[1])]


def _rows_that_differ(x: Ragged, y: Ragged) -> list[int]:
    """Return the rows whose lengths differ, or else the first whose values differ, if any."""
    rows = np.flatnonzero(x.lengths() != y.lengths())
    if len(rows) or not len(x.values):
        return list(rows)
    floats = [side.dtype for side in (x, y) if side.dtype.kind == "f"]
    dtype = min(floats, key=lambda dtype: dtype.itemsize, default=np.dtype(np.float64))
    lengths, firsts = x.lengths()[x.lengths() > 0], x.row_splits()[:-1][x.lengths() > 0]
    with np.errstate(all="ignore"):
        a, b = (side.values.astype(dtype).reshape(len(x.values), -1) for side in (x, y))
        # The tolerance follows each channel's range within the row. One relative to the values
        # would accept different rows that share a large offset.
        ranges = (np.fmax.reduceat(a, firsts) - np.fmin.reduceat(a, firsts)).repeat(lengths, axis=0)
        slack = np.finfo(dtype).eps * (_ROUNDINGS * ranges + abs(a))
        is_alike = (a == b) | (abs(a - b) <= np.where(np.isfinite(slack), slack, 0))
    is_alike |= np.isnan(a) & np.isnan(b)
    return list(x.row_ids()[~is_alike.all(axis=1)][:1])
