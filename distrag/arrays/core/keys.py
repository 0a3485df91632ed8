"""Matching rows by the values of an attribute."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.core.attr_values import as_attr
from distrag.arrays.core.pandas_input import KEY_NAMES
from distrag.arrays.core.validation import first_true

_MOST_KEYS_SHOWN = 5


@dataclass(frozen=True, eq=False, kw_only=True)
class KeyReport:
    """How two sets of keys differ. Each field is a sorted array."""

    only_left: NDArray[Any]
    only_right: NDArray[Any]
    repeated_left: NDArray[Any]
    repeated_right: NDArray[Any]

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
        """Whether each key occurs once on each side."""
        return not any(len(getattr(self, field.name)) for field in fields(self))

    def __str__(self) -> str:
        what = (
            "only on the left",
            "only on the right",
            "repeated on the left",
            "repeated on the right",
        )
        found = zip(what, (getattr(self, field.name) for field in fields(self)), strict=True)
        return "; ".join(_listed(keys, how) for how, keys in found if len(keys)) or "all keys match"


def require_same_keys(operands: Iterable[Any]) -> None:
    """Refuse to pair the rows of chunks by position if their keys say that they are other rows."""
    attrs = [own for operand in operands if (own := getattr(operand, "_row_attrs", None))]
    if len(attrs) < 2:
        return
    for name in KEY_NAMES:
        first, *others = [own[name] for own in attrs if name in own] or [None]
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
    if len(left) != len(right):  # which has an error of its own
        return None
    if (left.dtype.kind == "U") != (right.dtype.kind == "U"):
        left, right = left.astype(str), right.astype(str)
    return first_true(left != right)


def find_keys(keys: NDArray[Any], given: Any, name: str) -> NDArray[np.int64]:
    """Return the position of each given key, which must occur exactly once."""
    wanted = as_attr(list(given) if isinstance(given, Set | Iterator) else given, "the keys")
    if wanted.ndim != 1:
        raise ValueError(f"Expected a list of keys, got {given!r:.200}.")
    keys, wanted = _comparable(keys, wanted)
    problems = {
        "missing": np.setdiff1d(wanted, keys),
        "repeated": np.intersect1d(wanted, _repeated(keys)),
    }
    if listed := [_listed(found, how) for how, found in problems.items() if len(found)]:
        raise KeyError(f"Expected each key once in {name}, but: {'; '.join(listed)}.")
    order = np.argsort(keys, kind="stable")
    return order[np.searchsorted(keys, wanted, sorter=order)]


def _comparable(left: NDArray[Any], right: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Refuse keys that NumPy would compare as text, or with rounding."""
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


def _listed(keys: NDArray[Any], how: str) -> str:
    shown = ", ".join(map(repr, keys[:_MOST_KEYS_SHOWN].tolist()))
    return f"{len(keys)} {how} ({shown}{', ...' * (len(keys) > _MOST_KEYS_SHOWN)})"
