"""`tokenize`, which turns text into rows of ids."""

# A collection is also iterable, so its overload overlaps the other, and wins.
# mypy: disable-error-code="overload-overlap"

from __future__ import annotations

import array
import functools
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar, overload

import numpy as np

from distrag.arrays import Chunk, Ragged, Schema
from distrag.arrays.core.attrs.pandas_input import is_pandas
from distrag.arrays.core.attrs.vocabulary import TOKEN_UNIT, VOCABULARY, Vocabulary
from distrag.arrays.core.schema import TEXT
from distrag.arrays.core.validation import one_of
from distrag.arrays.methods.backend import RowBackend
from distrag.graph import RaggedCollection
from distrag.graph.collections.rows import LazyRows
from distrag.graph.plans.base import Plan
from distrag.graph.plans.selection import Selection
from distrag.graph.runtime import calls, lowering
from distrag.graph.runtime.calls import Call, Fusion
from distrag.graph.runtime.tokens import token_of
from distrag.kernels.gather import lengths_to_splits
from distrag.pairwise.tiles import RowResult
from distrag.store import Depth

_SPLITTERS: dict[str, Callable[[str], Sequence[str]]] = {"word": str.split, "char": str}

_Tokens = TypeVar("_Tokens")


class Tokenized(NamedTuple, Generic[_Tokens]):
    """The results of `tokenize`."""

    tokens: _Tokens
    """A row of int32 ids for each text."""
    vocabulary: list[str]
    """The tokens, each at the place that is its id."""


@overload
def tokenize(
    texts: LazyRows[Any],
    *,
    unit: str = ...,
    vocabulary: Iterable[str] | None = ...,
    attr: str = ...,
) -> Tokenized[RaggedCollection]: ...
@overload
def tokenize(
    texts: Iterable[str] | RowBackend,
    *,
    unit: str = ...,
    vocabulary: Iterable[str] | None = ...,
    attr: str = ...,
) -> Tokenized[Ragged]: ...
def tokenize(
    texts: Any, *, unit: str = "word", vocabulary: Iterable[str] | None = None, attr: str = "text"
) -> Tokenized[Any]:
    """Turn texts into rows of ids. Return the named tuple (tokens, vocabulary).

    Case and punctuation are kept. To compare two batches, pass the vocabulary from the first to the
    call for the second. `error_counts` and `metrics.Levenshtein` refuse them otherwise.

    Parameters
    ----------
    texts
        Strings; a dict or a pandas Series of them by key, which gives the attribute ``key``; or an
        array or a table, whose attributes the tokens keep. A collection gives lazy tokens, and this
        call reads its text once to find the vocabulary.
    unit
        ``"word"`` splits at white space. ``"char"`` takes every character, spaces too.
    vocabulary
        Tokens whose ids are fixed. The result is a copy, with new tokens added as they first occur.
    attr
        The row attribute that has the text of an array or a table.

    Examples
    --------
    >>> reference, words = tokenize(["the cat sat", "a cat"])
    >>> hypothesis, words = tokenize(["the bat sat", "cat"], vocabulary=words)
    >>> hypothesis.tolist(), words
    ([[0, 4, 2], [1]], ['the', 'cat', 'sat', 'a', 'bat'])
    """
    one_of(tuple(_SPLITTERS), unit, "unit")
    known = _checked_vocabulary(vocabulary)
    ids = defaultdict(itertools.count(len(known)).__next__, zip(known, itertools.count()))
    if isinstance(texts, RowBackend):
        kind = dict(texts._schema.row_attrs)[texts._require_attr(attr)]
        if kind != TEXT:
            raise TypeError(f"Expected text in row_attrs[{attr!r}], got {kind}.")
    tokens: Ragged | RaggedCollection
    if isinstance(texts, LazyRows):
        tokens = _planned(texts._plan, attr, unit, ids)
    else:
        tokens = _as_ids(*_texts_and_attrs(texts, attr), unit, ids)
    grown = Vocabulary.grown_from(vocabulary, len(known), ids)
    return Tokenized(tokens.with_metadata(**{VOCABULARY: grown.marks(), TOKEN_UNIT: unit}), grown)


def _checked_vocabulary(vocabulary: Any) -> list[str]:
    if isinstance(vocabulary, str | Mapping | set | frozenset):
        raise TypeError(
            "Expected the vocabulary as a list, in which a token's place is its id, got a "
            f"{type(vocabulary).__name__}."
        )
    tokens = [] if vocabulary is None else _strings(vocabulary, "token")
    if len(set(tokens)) < len(tokens):
        ((token, _),) = Counter(tokens).most_common(1)
        raise ValueError(f"Expected each token once in the vocabulary, but {token!r} is repeated.")
    return tokens


def _strings(given: Any, what: str) -> list[str]:
    as_list = getattr(given, "to_pylist", None) or getattr(given, "tolist", None)  # Arrow, NumPy
    strings: list[str] = as_list() if as_list else list(given)
    for number, string in enumerate(strings):
        if not isinstance(string, str):
            advice = " Join its words with spaces." if isinstance(string, list | tuple) else ""
            raise TypeError(f"Expected strings, but {what} {number} is {string!r:.200}.{advice}")
    return strings


def _texts_and_attrs(texts: Any, attr: str) -> tuple[list[str], Mapping[str, Any]]:
    """Return a user's texts in memory, and the attributes of their rows."""
    if isinstance(texts, RowBackend):
        return texts.row_attrs[attr].tolist(), texts.row_attrs
    if isinstance(texts, Mapping):
        return _strings(texts.values(), "text"), {"key": list(texts)}
    if isinstance(texts, str | bytes | os.PathLike) or getattr(texts, "ndim", 1) != 1:
        raise TypeError(
            f"Expected a list or one column of texts, got a {type(texts).__name__}. Put a single "
            "text in a list."
        )
    has_keys = is_pandas(texts) and (texts.index.dtype.kind not in "iu" or texts.index.name)
    return _strings(texts, "text"), {"key": texts.index.to_numpy()} if has_keys else {}


def _as_ids(
    texts: list[str], attrs: Mapping[str, Any], unit: str, ids: Mapping[str, int]
) -> Ragged:
    values, lengths = array.array("i"), []
    for tokens in map(_SPLITTERS[unit], texts):
        values.extend(map(ids.__getitem__, tokens))
        lengths.append(len(tokens))
    return Ragged(np.asarray(values, np.int32), lengths_to_splits(lengths), row_attrs=attrs)


def _planned(plan: Plan, attr: str, unit: str, ids: dict[str, int]) -> RaggedCollection:
    """Add a collection's tokens to `ids` now, and plan its rows of ids."""
    plan.provenance.require_repeatable()
    text_only = Selection(depth=Depth.ATTRS, row_attrs=(attr,))
    found = plan.each(f"{unit}s", functools.partial(_distinct, attr, unit), text_only)
    leaves = [call.as_task() for call in found]
    (distinct,) = lowering.run([calls.merge_tree(leaves, ("merge", found[0].key[1]), _merged)])
    for token in distinct:
        ids.setdefault(token, len(ids))
    identity = attr, unit, Vocabulary(ids).marks()
    # As a task, the vocabulary is in the graph once, and not once for each partition.
    table = Call(("vocabulary", token_of(identity)), dict, (dict(ids),), Fusion.NEVER)
    recipe = functools.partial(_recipe, plan, attr, unit, table)
    schema = Schema(np.dtype(np.int32), 1, (), plan.schema.row_attrs)
    return RaggedCollection(RowResult([plan], "tokenize", identity, schema, recipe))


def _distinct(attr: str, unit: str, rows: Chunk) -> list[str]:
    return _merged(*map(_SPLITTERS[unit], rows.row_attrs[attr].tolist()))


def _merged(*parts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(itertools.chain(*parts)))


def _recipe(plan: Plan, attr: str, unit: str, ids: Call, partition: int) -> tuple[Any, ...]:
    return _partition_as_ids, plan.call(partition, Selection(depth=Depth.ATTRS)), attr, unit, ids


def _partition_as_ids(rows: Chunk, attr: str, unit: str, ids: Mapping[str, int]) -> Ragged:
    return _as_ids(rows.row_attrs[attr].tolist(), rows.row_attrs, unit, ids)
