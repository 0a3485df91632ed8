"""Find and compare rows by key: the value of a row attribute, such as an utterance id."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.core.attrs import text
from distrag.arrays.core.attrs.col_attrs import ColAttrs
from distrag.arrays.core.attrs.conversion import as_attr, has_supported_type
from distrag.arrays.core.attrs.pandas_input import KEY_NAMES
from distrag.arrays.core.validation import first_true

_MAX_KEYS_SHOWN = 5


class KeyKindsError(TypeError):
    """Two sides' keys are of different kinds, such as numbers and text."""


class NoMatchError(KeyError):
    """None of one side's keys is on the other."""


@dataclass(frozen=True, eq=False, kw_only=True)
class KeyReport:
    """The differences between the keys of two sets of rows. Each field is a sorted array."""

    only_left: NDArray[Any]
    """The keys that the left side has and the right side lacks."""
    only_right: NDArray[Any]
    """The keys that the right side has and the left side lacks."""
    repeated_left: NDArray[Any]
    """The keys that occur more than once on the left side."""
    repeated_right: NDArray[Any]
    """The keys that occur more than once on the right side."""

    @classmethod
    def _of(cls, left: NDArray[Any], right: NDArray[Any]) -> KeyReport:
        """Compare two arrays of keys."""
        both = text.concatenate(comparable(left, right))
        distinct, codes = np.unique(both, return_inverse=True)
        on_left, on_right = (
            np.bincount(side, minlength=len(distinct)) for side in np.split(codes, [len(left)])
        )
        return cls(
            only_left=distinct[on_right == 0],
            only_right=distinct[on_left == 0],
            repeated_left=distinct[on_left > 1],
            repeated_right=distinct[on_right > 1],
        )

    @property
    def matches(self) -> bool:
        """Whether both sides have the same keys, each exactly once, in any order."""
        return not any(map(len, vars(self).values()))

    @property
    def _problems(self) -> KeyProblems:
        return KeyProblems.of({n.replace("_", " on the "): keys for n, keys in vars(self).items()})

    def __str__(self) -> str:
        return str(self._problems) or "all keys match"


@dataclass(frozen=True)
class KeyProblems:
    """For each problem, such as "missing": how often it occurs, and its lowest few keys.

    It is small however many keys there are, so each partition can report one.
    """

    found: Mapping[str, tuple[int, NDArray[Any]]]

    @classmethod
    def of(cls, problems: Mapping[str, NDArray[Any]]) -> KeyProblems:
        """Summarise the keys that have each problem."""
        return cls({name: (len(keys), _lowest(keys)) for name, keys in problems.items()})

    def merge(self, *others: KeyProblems) -> KeyProblems:
        """Add reports of the same problems among other keys."""
        merged = {}
        for name in self.found:
            counts, keys = zip(*(report.found[name] for report in (self, *others)), strict=True)
            merged[name] = sum(counts), _lowest(text.concatenate(keys))
        return KeyProblems(merged)

    def has(self, word: str) -> bool:
        """Tell whether any key has a problem with this word in its name."""
        return any(count and word in name for name, (count, _) in self.found.items())

    def __str__(self) -> str:
        """List the problems, as in "2 missing ('a', 'b'); 1 repeated ('c')"."""
        return "; ".join(
            f"{count:,} {name} ({_shown(keys)})"
            for name, (count, keys) in self.found.items()
            if count
        )


def require_same_keys(operands: Iterable[Any]) -> None:
    """Raise a ValueError if chunks that are paired row by row have different keys.

    Each attribute in `KEY_NAMES` is compared among the operands that have it. Operands that are not
    chunks are ignored.
    """
    attrs = [found for operand in operands if (found := getattr(operand, "_row_attrs", None))]
    if len(attrs) < 2:
        return
    for name in KEY_NAMES:
        first, *others = [each[name] for each in attrs if name in each] or [None]
        for keys in others:
            if keys is not first and (at := _first_difference(first, keys)) is not None:
                by = "" if name == "key" else f", by={name!r}"
                raise ValueError(
                    f"Expected operands with the same row_attrs[{name!r}] in the same order, but "
                    f"{first.item(at)!r} would be paired with {keys.item(at)!r}. Match them "
                    f"with dr.align(a, b{by}); or, to pair rows by position, drop one side's keys "
                    f"with with_row_attrs({name}=None)."
                )


def require_same_inner_keys(
    col_attrs: Mapping[str, NDArray[Any]], row_attrs: Mapping[str, NDArray[Any]]
) -> None:
    """Raise a ValueError if a product would pair columns with rows that have other keys."""
    for name, left, right in _mispaired(col_attrs, row_attrs):
        raise ValueError(
            f"Expected the left matrix's col_attrs[{name!r}] and the right one's "
            f"row_attrs[{name!r}] in the same order, but {left!r} would be paired with {right!r}. "
            f"Match them with b.select(a.col_attrs[{name!r}], by={name!r}); or, to pair them by "
            f"position, drop one side's keys with b.with_row_attrs({name}=None)."
        )


def require_same_column_keys(x: Mapping[str, NDArray[Any]], y: Mapping[str, NDArray[Any]]) -> None:
    """Raise a ValueError if distances would pair columns that have other keys."""
    for name, left, right in _mispaired(x, y):
        raise ValueError(
            f"Expected the same col_attrs[{name!r}] on both sides, but {left!r} would be paired "
            f"with {right!r}. Match them with y.select(x.col_attrs[{name!r}], by={name!r}, "
            f"axis=1); or, to pair them by position, use y.with_col_attrs({name}=None)."
        )


def _mispaired(
    left: Mapping[str, NDArray[Any]], right: Mapping[str, NDArray[Any]]
) -> Iterator[tuple[str, Any, Any]]:
    """Yield the name of each key of a matrix's axis that differs, with its first unequal values.

    If columns share none of `KEY_NAMES`, any text that they share counts, such as terms or genes.
    Numbers, such as a count for each column, may well differ, and so may any attribute of rows.
    """
    shared = [name for name in left if name in right]
    keys = [name for name in shared if name in KEY_NAMES]
    if not keys and isinstance(left, ColAttrs):
        keys = [name for name in shared if text.is_text(left[name]) or text.is_text(right[name])]
    for name in keys:
        if (at := _first_difference(left[name], right[name])) is not None:
            yield name, left[name].item(at), right[name].item(at)


def are_in_step(left: Any, right: Any, by: str) -> bool:
    """Tell whether two chunks have the same keys in the same order."""
    return np.array_equal(*comparable(left.row_attrs[by], right.row_attrs[by]))


def _first_difference(left: NDArray[Any], right: NDArray[Any]) -> int | None:
    """Return the first position where keys differ, or None. Text and numbers compare as text."""
    if len(left) != len(right):  # the operation itself reports this, more clearly
        return None
    if text.is_text(left) != text.is_text(right):
        left, right = text.to_text(left), text.to_text(right)
    return first_true(left != right)


def given_keys(given: Any) -> NDArray[Any]:
    """Convert a user's list, set or column of keys to an array."""
    keys = as_attr(list(given) if isinstance(given, Set | Iterator) else given, "the keys")
    if keys.ndim != 1 or not has_supported_type(keys):
        raise ValueError(f"Expected a list of keys, got {given!r:.200}.")
    return keys


def comparable(left: NDArray[Any], right: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return two arrays of keys in a type in which they compare exactly. See `common_type`."""
    if not len(left) or not len(right):
        dtype = left.dtype if len(left) else right.dtype
        return left.astype(dtype), right.astype(dtype)
    dtype = common_type(left.dtype, right.dtype)
    return as_type(left, dtype), as_type(right, dtype)


def common_type(left: np.dtype[Any], right: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type in which two kinds of key are compared.

    Raise a TypeError for keys of different kinds: NumPy would compare numbers with strings as text,
    and integers with floats after rounding.
    """
    kinds = {{"O": "U", "u": "i"}.get(dtype.kind, dtype.kind) for dtype in (left, right)}
    if len(kinds) > 1:
        raise KeyKindsError(f"Expected keys of one kind, got {_named(left)} and {_named(right)}.")
    common = np.dtype(str) if kinds == {"U"} else np.result_type(left, right)
    return np.dtype(np.int64) if kinds == {"i"} and common.kind == "f" else common


def as_type(keys: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Convert keys to their `common_type` with others. Raise a TypeError if one would change."""
    if text.is_text(keys) or keys.dtype == dtype:
        return keys
    converted = keys.astype(dtype)
    is_changed = converted < 0 if keys.dtype.kind == "u" else converted.astype(keys.dtype) != keys
    if (at := first_true(is_changed & (keys == keys))) is not None:
        raise TypeError(
            f"Expected keys of one kind, but {keys[at]} of the type {keys.dtype} does not fit in "
            f"{dtype}. Give the keys of both sides one type."
        )
    return converted


def first_keys(rows: Any, name: str) -> str:
    """Return a few of the keys of any rows for a message. Of a collection, only they are read."""
    some = rows[: _MAX_KEYS_SHOWN + 1] if getattr(rows, "_is_lazy", False) else rows
    return _shown(some.row_attrs[name]) or "no rows"


def _named(dtype: np.dtype[Any]) -> str:
    return "text" if dtype.kind in "UO" else str(dtype)


def _lowest(keys: NDArray[Any]) -> NDArray[Any]:
    """Return the keys that a message shows, and one more if there are more."""
    return np.unique(keys)[: _MAX_KEYS_SHOWN + 1].copy()


def _shown(keys: NDArray[Any]) -> str:
    items = keys[:_MAX_KEYS_SHOWN]
    items = items.astype(str) if items.dtype.kind in "Mm" else items
    shown = ", ".join(f"{item!r:.200}" for item in items.tolist())
    return f"{shown}, ..." if len(keys) > _MAX_KEYS_SHOWN else shown
