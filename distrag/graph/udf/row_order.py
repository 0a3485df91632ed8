"""Detect a function that reorders rows, although ``same_rows=True`` promised that it does not.

Its result rows would get the attributes of other rows. A result need not show which row it came
from, so there are two tests: `reorders_samples` tries the function on made-up rows, and
`is_reordered` compares real results with their inputs. Each reports a reordering only if nothing
else could explain what it sees.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, Schema, assemble_as, assemble_table, columns_of
from distrag.arrays.core.attrs.pandas_input import KEY_NAMES
from distrag.arrays.core.attrs.text import is_text
from distrag.arrays.core.schema import named_dtype
from distrag.device import to_host, using_device_of
from distrag.graph.runtime.tokens import content_of, token_of
from distrag.kernels.gather import lengths_to_splits

_LENGTH = 16
# Fewer distinct labels or values could be a permutation of the input by chance.
MIN_DISTINCT_VALUES = 6
_TRIALS = 8


def sample_rows(schema: Schema, kinds: Sequence[int] = (1, 1)) -> Any:
    """Make up a row for each entry of `kinds`, which is 1 or 2.

    The two kinds of row differ in their length, their values and their attributes.
    """
    lengths = (_LENGTH + 4 * (np.array(kinds) - 1)).clip(max=schema.columns)
    attrs = {name: np.array(kinds).astype(named_dtype(dtype)) for name, dtype in schema.row_attrs}
    if schema.fields:
        return assemble_table(attrs, {name: sample_rows(s, kinds) for name, s in schema.fields})
    items = np.repeat(kinds, lengths) if schema.ragged_axes else np.array(kinds)
    inner_layers = [np.arange(len(items) + 1)] * (schema.ragged_axes - 1)
    layers = [lengths_to_splits(lengths), *inner_layers] if schema.ragged_axes else []
    values = np.multiply.outer(items, np.ones(schema.dense_shape, int))
    # A sparse chunk has a second array, of column indices.
    arrays = zip(
        [values, np.concatenate(list(map(np.arange, lengths)))], schema.item_dtypes, strict=False
    )
    return assemble_as(schema, [array.astype(dtype) for array, dtype in arrays], layers, attrs)


def reorders_samples(call: Callable[[Callable[[Schema], Chunk]], Chunk]) -> bool:
    """Give a function four rows, of which the second differs, and tell whether that row moves.

    ``call(make_rows)`` must run the function on the rows that ``make_rows(schema)`` returns. A sort
    in either direction moves the second row, and so does a reversal.
    """

    def result_rows(kinds: Sequence[int]) -> list[str]:
        result = call(lambda schema: sample_rows(schema, kinds)).to("cpu")._labelled({})
        return [token_of(content_of(result._rows(range(at, at + 1)))) for at in range(len(result))]

    def moves_it() -> bool:
        rows = result_rows((1, 2, 1, 1))
        if len(rows) != 4 or len(set(rows)) != 2 or rows.count(rows[1]) != 3:
            return False
        # If equal rows give unequal results, the function depends on a row's position instead.
        return result_rows((1, 1, 1, 1)) == [rows[1]] * 4

    try:
        # A function that draws at random may look like this once, but not every time.
        return all(moves_it() for _ in range(_TRIALS))
    except Exception:  # It need not work on made-up rows.
        return False


def is_reordered(rows: Chunk, result: Chunk) -> bool:
    """Tell whether a result has the rows' keys, lengths, labels or values, but in another order."""
    shared = {
        name: (rows.row_attrs[name], result.row_attrs[name])
        for name in rows.row_attrs
        if name in result.row_attrs
    }
    if keys := [shared[name] for name in KEY_NAMES if name in shared]:
        return _is_permuted(*keys[0])
    # Of tables, the first columns are compared, unless they are different columns.
    (name, rows), (new_name, result) = (
        next(iter(columns_of(side).items())) for side in (rows, result)
    )
    if name and new_name and name != new_name:
        return False
    if rows.ragged_axes and result.ragged_axes and _is_permuted(_lengths(rows), _lengths(result)):
        return True
    return any(
        _is_permuted(*pair, min_distinct=MIN_DISTINCT_VALUES) and not _is_relabelled(*pair)
        for pair in (*shared.values(), (first_values(rows), first_values(result)))
    )


def _lengths(chunk: Chunk) -> NDArray[np.int64]:
    return to_host(chunk.ragged_shape.lengths())


def first_values(chunk: Chunk) -> NDArray[Any]:
    """Return the first value of each row that is not empty."""
    if not chunk.values.size:
        return np.empty(0)
    with using_device_of(chunk.values):
        splits = chunk._value_splits()
        first_channel: Any = (slice(None), *[0] * (chunk.values.ndim - 1))
        return to_host(chunk.values[first_channel][splits[:-1][splits[:-1] < splits[1:]]])


def _is_permuted(before: NDArray[Any], after: NDArray[Any], *, min_distinct: int = 2) -> bool:
    is_comparable = before.dtype.kind == after.dtype.kind or (is_text(before) and is_text(after))
    if not is_comparable or np.array_equal(before, after):
        return False
    is_permutation = np.array_equal(np.sort(before), np.sort(after))
    return is_permutation and len(np.unique(before)) >= min_distinct


def _is_relabelled(before: NDArray[Any], after: NDArray[Any]) -> bool:
    """Tell whether `after` is `before` with its classes renamed, which is no reordering."""
    _, firsts, classes = np.unique(before, return_index=True, return_inverse=True)
    return len(firsts) < len(before) and np.array_equal(after, after[firsts][classes])
