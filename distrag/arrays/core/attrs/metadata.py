"""`Metadata`: facts that hold for all rows of an array, such as a sample rate."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import numpy as np

from distrag.arrays.core.attrs.channel_names import CHANNEL_NAMES, require_same_channel_order
from distrag.arrays.core.attrs.vocabulary import VOCABULARY, has_marks, shared_marks

_MAX_BYTES = 1 << 20


class Metadata(str):
    """A JSON object, held as its text so that it is immutable, hashable and cheap to compare."""

    __slots__ = ()

    @classmethod
    def of(cls, entries: Mapping[str, Any]) -> Metadata:
        """Convert a user's values. Raise unless they are JSON values, or NumPy's forms of those."""
        try:
            text = json.dumps(_plain(entries), sort_keys=True, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise type(error)(
                "Expected metadata of finite numbers, strings, booleans, and lists and dicts of "
                f"those: {error}."
            ) from None
        if len(text) > _MAX_BYTES:
            raise ValueError(
                f"Expected at most {_MAX_BYTES:,} bytes of metadata, got {len(text):,}. Values for "
                "each row belong in row_attrs."
            )
        return cls(text)

    @property
    def entries(self) -> dict[str, Any]:
        """A fresh copy of the entries."""
        return _Entries(json.loads(self))

    def updated(self, changes: Mapping[str, Any]) -> Metadata:
        """Return a copy with entries added or replaced. None drops an entry, if it is there."""
        entries = {**self.entries, **changes}
        return Metadata.of({name: value for name, value in entries.items() if value is not None})

    def require(self, other: Metadata, *, here: str, there: str) -> None:
        """Raise a ValueError unless `other` has the same entries.

        The message calls the owner of this metadata `here`, and the owner of the other `there`.
        """
        if self != other:
            ours, theirs = self.entries, other.entries
            require_same_channel_order(ours, theirs)
            _require_equal(ours, theirs, sorted({*ours, *theirs}), here, there)


NO_METADATA = Metadata("{}")


def merged(sources: Iterable[Metadata]) -> Metadata:
    """Return the entries of all operands. Raise a ValueError if two of them differ in one."""
    distinct = [source for source in dict.fromkeys(sources) if source != NO_METADATA]
    if len(distinct) < 2:
        return distinct[0] if distinct else NO_METADATA
    ours: dict[str, Any] = {}
    for theirs in _reconciled(distinct):
        _require_equal(ours, theirs, sorted(ours.keys() & theirs), "one operand", "another")
        ours = {**theirs, **ours}
    return Metadata.of(ours)


def joined_metadata(sources: Mapping[str, Metadata]) -> Metadata:
    """Return the metadata of rows that follow one another, which must all have the same entries.

    The keys of `sources` name them in the ValueError that a difference raises.
    """
    owners: dict[Metadata, str] = {}
    for name, source in sources.items():
        owners.setdefault(source, name)
    if len(owners) == 1:
        return next(iter(owners))
    (ours, here), *others = zip(_reconciled(owners), owners.values(), strict=True)
    for theirs, there in others:
        _require_equal(ours, theirs, sorted({*ours, *theirs}), here, there)
        ours = {**theirs, **ours}
    return Metadata.of(ours)


def _reconciled(sources: Iterable[Metadata]) -> list[dict[str, Any]]:
    """Return the entries of each source. Tokens get the marks of the longest vocabulary.

    Channels and vocabularies are compared among all, since two may each fit a third, and yet clash.
    """
    sides = [source.entries for source in sources]
    require_same_channel_order(*sides)
    marks = shared_marks(*sides)
    return [{**side, VOCABULARY: marks} if has_marks(side) else side for side in sides]


def agreed(sources: Iterable[Metadata]) -> Metadata:
    """Return the entries that have one value in all the sources that have them."""
    every = [item for source in sources if source != NO_METADATA for item in source.entries.items()]
    if not every:
        return NO_METADATA
    first = dict(reversed(every))
    disputed = {name for name, value in every if value != first[name]}
    return Metadata.of({name: value for name, value in first.items() if name not in disputed})


class _Entries(dict[str, Any]):
    """A dict that refuses changes, since they would not reach the array that it describes."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def _refuse_change(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "metadata is read-only. with_metadata(name=value) returns a copy that has the entry, "
            "and name=None a copy without it."
        )

    __setitem__ = __delitem__ = __ior__ = _refuse_change
    clear = pop = popitem = setdefault = update = _refuse_change


def _plain(value: Any) -> Any:
    """Convert NumPy's values to Python's. Refuse a key that JSON would turn into a string."""
    if isinstance(value, Mapping):
        for name in value:
            if not isinstance(name, str):
                raise TypeError(f"the key {name!r} is not a string")
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biufU":
        return value.tolist()
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _require_equal(
    ours: Mapping[str, Any], theirs: Mapping[str, Any], names: list[str], here: str, there: str
) -> None:
    for name in names:
        # Channels of other names, or of none, may be combined.
        if ours.get(name) != theirs.get(name) and name != CHANNEL_NAMES:
            entry, found = _difference(ours, theirs, name)
            raise ValueError(
                f"Expected the same metadata{entry}, but {here} has {found[0]} and {there} has "
                f"{found[1]}. Convert the values of one side to fit the other, or, if they fit "
                "already, correct the entry with with_metadata."
            )


def _difference(
    ours: Mapping[str, Any], theirs: Mapping[str, Any], name: str
) -> tuple[str, list[str]]:
    """Return the subscripts of the innermost entry that differs, and its text on each side."""
    own, other = ours.get(name), theirs.get(name)
    if isinstance(own, dict) and isinstance(other, dict):
        for inner in sorted({*own, *other}):
            if own.get(inner) != other.get(inner):
                entry, found = _difference(own, other, inner)
                return f"[{name!r}]{entry}", found
    found = [f"{side[name]!r:.200}" if name in side else "none" for side in (ours, theirs)]
    return f"[{name!r}]", found
