"""Find and compare rows by key: the value of a row attribute, such as an utterance id."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.core.attr_values import as_attr
from distrag.arrays.core.pandas_input import KEY_NAMES
from distrag.arrays.core.validation import first_true

_MAX_KEYS_SHOWN = 5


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
        left, right = _comparable(left, right)
        return cls(
            only_left=np.setdiff1d(left, right),
            only_right=np.setdiff1d(right, left),
            repeated_left=_repeated(left),
            repeated_right=_repeated(right),
        )

    @property
    def matches(self) -> bool:
        """Whether both sides have the same keys, each exactly once, in any order."""
        return not any(map(len, vars(self).values()))

    def __str__(self) -> str:
        problems = {name.replace("_", " on the "): keys for name, keys in vars(self).items()}
        return _describe(problems) or "all keys match"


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
                    f"{first[at].item()!r} would be paired with {keys[at].item()!r}. Match them "
                    f"with dr.align(a, b{by}); or, to pair rows by position, drop one side's keys "
                    f"with with_row_attrs({name}=None)."
                )


def _first_difference(left: NDArray[Any], right: NDArray[Any]) -> int | None:
    """Return the first position where keys differ, or None. Text and numbers compare as text."""
    if len(left) != len(right):  # the operation itself reports this, more clearly
        return None
    if (left.dtype.kind == "U") != (right.dtype.kind == "U"):
        left, right = left.astype(str), right.astype(str)
    return first_true(left != right)


def find_keys(keys: NDArray[Any], given: Any, name: str) -> NDArray[np.int64]:
    """Return the position in `keys` of each key in `given`.

    Raise a KeyError, which calls the attribute `name`, if a given key is missing from `keys` or
    occurs there more than once.
    """
    wanted = as_attr(list(given) if isinstance(given, Set | Iterator) else given, "the keys")
    if wanted.ndim != 1:
        raise ValueError(f"Expected a list of keys, got {given!r:.200}.")
    keys, wanted = _comparable(keys, wanted)
    missing, repeated = np.setdiff1d(wanted, keys), np.intersect1d(wanted, _repeated(keys))
    if description := _describe({"missing": missing, "repeated": repeated}):
        advice = " To pick all matches of a key, index with a mask." if len(repeated) else ""
        raise KeyError(f"Expected each key once in {name}, but: {description}.{advice}")
    order = np.argsort(keys, kind="stable")
    return order[np.searchsorted(keys, wanted, sorter=order)]


def _comparable(left: NDArray[Any], right: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return two arrays of keys in dtypes that NumPy compares exactly.

    Raise a TypeError for keys of different kinds: NumPy would compare numbers with strings as text,
    and integers with floats after rounding. Signed and unsigned integers pass if one type holds
    both.
    """
    if not len(left) or not len(right):
        dtype = left.dtype if len(left) else right.dtype
        return left.astype(dtype), right.astype(dtype)
    kinds = left.dtype.kind + right.dtype.kind
    if kinds in ("iu", "ui"):
        signed = left if kinds == "iu" else right
        common = np.int64 if signed.min() < 0 else np.uint64
        if max(int(left.max()), int(right.max())) <= np.iinfo(common).max:
            return left.astype(common), right.astype(common)
    if kinds[0] != kinds[1]:
        raise TypeError(f"Expected keys of one kind, got {left.dtype} and {right.dtype}.")
    return left, right


def _repeated(keys: NDArray[Any]) -> NDArray[Any]:
    distinct, counts = np.unique(keys, return_counts=True)
    return distinct[counts > 1]


def _describe(problems: dict[str, NDArray[Any]]) -> str:
    """List the first keys with each problem, as in "2 missing ('a', 'b'); 1 repeated ('c')"."""
    return "; ".join(f"{len(v)} {k} ({_first_keys(v)})" for k, v in problems.items() if len(v))


def _first_keys(keys: NDArray[Any]) -> str:
    shown = ", ".join(map(repr, keys[:_MAX_KEYS_SHOWN].tolist()))
    return f"{shown}, ..." if len(keys) > _MAX_KEYS_SHOWN else shown
