"""Functions that match the rows of two arrays: by key (`align`), or by number (`take`)."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np

from distrag.arrays import CSR, Chunk, Dense, KeyReport
from distrag.arrays import join as join_chunks
from distrag.arrays.core.validation import checked_scalar, one_of
from distrag.arrays.methods import Backend
from distrag.arrays.methods.backend import lazier
from distrag.arrays.methods.indexing import Indexing
from distrag.arrays.methods.rows import RowMethods, require_keyed
from distrag.arrays.steps import Effect, Step, indexing
from distrag.arrays.steps.lookup import ROW, Pairing
from distrag.graph import Collection
from distrag.graph.collections.protocol import collection_of
from distrag.graph.collections.rows import LazyRows
from distrag.graph.shuffle.join import paired

_L = TypeVar("_L", bound=RowMethods)
_R = TypeVar("_R", bound=RowMethods)


def compare_keys(left: Any, right: Any, *, by: str = "key") -> KeyReport:
    """Compare ``row_attrs[by]`` of two arrays: report the keys that are missing or repeated."""
    require_keyed(left, by)
    require_keyed(right, by)
    return KeyReport._of(left.row_attrs[by], right.row_attrs[by])


def align(left: _L, right: _R, *, by: str = "key", join: str = "exact") -> tuple[_L, _R]:
    """Return both arrays with their rows paired by ``row_attrs[by]``, in the order of `left`.

    A key that only one side has raises `KeyError`, unless ``join="inner"``, which drops its row. A
    repeated key always raises `KeyError`. For a collection, this call reads only the attribute.

    Examples
    --------
    >>> from distrag import Ragged
    >>> frames = Ragged.from_nested([[1], [2]], row_attrs={"key": ["a", "b"]})
    >>> labels = Ragged.from_nested([[20], [10]], row_attrs={"key": ["b", "a"]})
    >>> align(frames, labels)[1].tolist()
    [[10], [20]]
    """
    is_inner = one_of(("exact", "inner"), join, "join") == "inner"
    require_keyed(left, by)
    require_keyed(right, by)
    problems = lazier(left, right)._compare_keys(left, right, by)
    if problems.has("repeated") or (problems.has("only") and not is_inner):
        hint = (
            ""
            if problems.has("repeated")
            else " Pass join='inner' to keep the keys that both have."
        )
        raise KeyError(f"Expected each {by!r} once on each side, but: {problems}.{hint}")
    if isinstance(left, LazyRows) and isinstance(right, LazyRows):
        pairing = Pairing(by, "inner", may_be_in_step=True)
        common, partners, _ = paired(left._plan, right._plan, pairing)
        return collection_of(common), collection_of(partners)
    if left._is_lazy:  # The right side is in memory, and so are all keys that matter.
        rows = left._look_up(right.row_attrs[by], by)[:, ROW]
        order = np.flatnonzero(rows >= 0)[np.argsort(rows[rows >= 0])]
        kept = left._take_positions(rows[order]) if problems.has("left") else left
        return kept, right._take_positions(order)
    rows = right._look_up(left.row_attrs[by], by)[:, ROW]
    kept = left._take_positions(np.flatnonzero(rows >= 0)) if problems.has("left") else left
    return kept, right._take_positions(rows[rows >= 0])


def take(source: Any, indices: Any, *, allow_fill: bool = False, fill_value: Any = 0) -> Any:
    """Replace each index by that row of `source`, which may be a plain array such as embeddings.

    Either argument may be lazy, but not both. If `indices` is ragged or lazy, the result has its
    `row_attrs`. The options are those of `Ragged.take`.

    Examples
    --------
    >>> from distrag import Ragged
    >>> take([0.5, 1.5], Ragged.from_nested([[1, -1], [0]]), allow_fill=True).tolist()
    [[1.5, 0.0], [0.5]]
    """
    options = {"allow_fill": allow_fill, "fill_value": fill_value}
    if isinstance(source, Collection) or not isinstance(indices, Backend):
        if not isinstance(source, Indexing):
            raise TypeError("Expected ragged or lazy indices into a plain array. Use numpy.take.")
        return source.take(indices, **options)
    schema = indices._schema
    if indices._is_sparse or isinstance(source, CSR):
        raise TypeError("Expected no sparse matrix beside ragged or lazy indices. Use m[rows].")
    if schema.dtype.kind not in "iu" or schema.dense_shape:
        raise TypeError(f"Expected integer indices with no dense axes, got {indices!r}.")
    table = source if isinstance(source, Chunk) else Dense(source)
    if indices._is_lazy:  # copy it, so that later changes to the source do not reach the graph
        table = join_chunks([table.to("cpu")])
    options["fill_value"] = checked_scalar(fill_value, table.dtype, "fill_value")
    effect = Effect.ROWWISE if table.ragged_axes else Effect.VALUES
    growth = len(table.values) / max(len(table), 1)
    # In a tuple, the table is passed whole, instead of being paired with the indices row by row.
    return indices._run(Step(effect, indexing.look_up, options, growth), indices, (table,))
