"""Finding the rows of one array for those of another: by key, and by number."""

from __future__ import annotations

from typing import Any

import numpy as np

from distrag.arrays import CSR, Chunk, Dense, KeyReport
from distrag.arrays import join as join_chunks
from distrag.arrays.core.validation import checked_scalar, one_of
from distrag.arrays.methods import Backend
from distrag.arrays.methods.indexing import keys_of
from distrag.arrays.steps import Effect, indexing
from distrag.graph import Collection


def compare_keys(left: Any, right: Any, *, by: str = "key") -> KeyReport:
    """Report the values of an attribute that one side lacks, and those that a side repeats."""
    return KeyReport._of(keys_of(left, by), keys_of(right, by))


def align(left: Any, right: Any, *, by: str = "key", join: str = "exact") -> tuple[Any, Any]:
    """Return both sides with the same keys in the same rows, in the order of `left`.

    With ``join="inner"``, keys that one side lacks are dropped. Otherwise they raise a
    ``KeyError`` that reports them, as repeated keys always do. Only the attribute is read here.

    Examples
    --------
    >>> from distrag import Ragged
    >>> frames = Ragged.from_nested([[1], [2]], row_attrs={"key": ["a", "b"]})
    >>> labels = Ragged.from_nested([[20], [10]], row_attrs={"key": ["b", "a"]})
    >>> align(frames, labels)[1].tolist()
    [[10], [20]]
    """
    drops = one_of(("exact", "inner"), join, "join") == "inner"
    report = compare_keys(left, right, by=by)
    has_repeats = len(report.repeated_left) or len(report.repeated_right)
    if has_repeats or not (drops or report.matches):
        hint = "" if has_repeats else " Pass join='inner' to keep the keys that both have."
        raise KeyError(f"Expected each {by!r} once on each side, but: {report}.{hint}")
    keys = left.row_attrs[by]
    if len(report.only_left):
        is_common = ~np.isin(keys, report.only_left)
        left, keys = left[is_common], keys[is_common]
    return left, right.select(keys, by=by)


def take(source: Any, indices: Any, *, allow_fill: bool = False, fill_value: Any = 0) -> Any:
    """Replace each index by that row of `source`, which may be a plain array such as embeddings.

    Either may be lazy, but not both. Ragged or lazy indices give the result their own `row_attrs`.
    The options are those of `Ragged.take`.

    Examples
    --------
    >>> from distrag import Ragged
    >>> take([0.5, 1.5], Ragged.from_nested([[1, -1], [0]]), allow_fill=True).tolist()
    [[1.5, 0.0], [0.5]]
    """
    options = {"allow_fill": allow_fill, "fill_value": fill_value}
    if isinstance(source, Collection) or not isinstance(indices, Backend):
        if not isinstance(source, Backend):
            raise TypeError("Expected ragged or lazy indices into a plain array. Use its own take.")
        return source.take(indices, **options)  # type: ignore[attr-defined]
    schema = indices._schema
    if indices._is_sparse or isinstance(source, CSR):
        raise TypeError("Expected no sparse matrix beside ragged or lazy indices. Use m[rows].")
    if schema.dtype.kind not in "iu" or schema.dense_shape:
        raise TypeError(f"Expected integer indices with no dense axes, got {indices!r}.")
    table = source if isinstance(source, Chunk) else Dense(source)
    table = join_chunks([table.to("cpu")]) if indices._is_lazy else table  # a copy, as it is now
    options["fill_value"] = checked_scalar(fill_value, table.dtype, "fill_value")
    effect = Effect.ROWWISE if table.ragged_axes else Effect.VALUES
    return indices._apply(effect, indexing.look_up, (table,), **options)
