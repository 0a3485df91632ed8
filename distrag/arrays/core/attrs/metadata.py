"""`Metadata`: facts that hold for all rows of an array, such as a sample rate."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import numpy as np

from distrag.arrays.core.attrs.channel_names import CHANNEL_NAMES, require_same_channel_order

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
    """Return the entries of all. Raise a ValueError if one that two of them have differs."""
    distinct = [source for source in dict.fromkeys(sources) if source != NO_METADATA]
    if len(distinct) < 2:
        return distinct[0] if distinct else NO_METADATA
    require_channels_alike(distinct)
    ours: dict[str, Any] = {}
    for theirs in (source.entries for source in distinct):
        _require_equal(ours, theirs, sorted(ours.keys() & theirs), "one operand", "another")
        ours = {**theirs, **ours}
    return Metadata.of(ours)


def require_channels_alike(sources: Iterable[Metadata]) -> None:
    """Compare the names of channels among all sources. Two may each fit a third, and yet clash."""
    if len(distinct := dict.fromkeys(sources)) > 1:
        require_same_channel_order(*(source.entries for source in distinct))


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
            found = [f"{side[name]!r:.200}" if name in side else "none" for side in (ours, theirs)]
            raise ValueError(
                f"Expected the same metadata[{name!r}], but {here} has {found[0]} and {there} has "
                f"{found[1]}. If the rows do belong together, make it agree with with_metadata."
            )
