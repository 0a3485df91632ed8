"""Vocabularies, and the marks by which tokens from different ones are told apart.

`tokenize` only ever appends to a vocabulary. Two batches have the same ids if the vocabulary of one
is a prefix of the other's. Their metadata has a digest of the whole vocabulary, and one of each
prefix that it grew from, by size.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

VOCABULARY, TOKEN_UNIT = "vocabulary", "token_unit"

_MARK = re.compile(r"[1-9][0-9]* [0-9a-f]{16}")  # a size and its digest
_MAX_SIZES = 256  # The first half of those, and the latest half, are remembered.


class Vocabulary(list[str]):
    """A list of tokens that remembers the sizes that it had after earlier calls of `tokenize`."""

    earlier_sizes: tuple[int, ...] = ()

    @classmethod
    def grown_from(cls, base: object, base_size: int, tokens: Iterable[str]) -> Vocabulary:
        """Return the list of `tokens`, whose first `base_size` are those of `base`."""
        vocabulary, earlier = cls(tokens), getattr(base, "earlier_sizes", ())
        sizes = (size for size in (*earlier, base_size) if size <= base_size)
        vocabulary.earlier_sizes = _remembered(sizes)
        return vocabulary

    def marks(self) -> dict[str, str]:
        """Return the digest of the tokens up to each earlier size, and of all."""
        digest, marks, start = hashlib.sha256(), {}, 0
        for size in sorted({*self.earlier_sizes, len(self)} - {0}):
            digest.update("".join(map(json.dumps, self[start:size])).encode())
            marks[str(size)], start = digest.hexdigest()[:16], size
        return marks


def shared_marks(*sides: Mapping[str, Any]) -> dict[str, str] | None:
    """Return the marks of the vocabulary that holds the tokens of all batches, by their metadata.

    Return None if no batch has marks. Raise `ValueError` unless they are known to share their ids.
    """
    if len(units := {str(side[TOKEN_UNIT]) for side in sides if TOKEN_UNIT in side}) > 1:
        raise ValueError(f"Expected tokens of one unit, got {' and '.join(sorted(units))}.")
    if not (every := [side[VOCABULARY] for side in sides if has_marks(side)]):
        return None
    known: dict[str, str] = {}
    for marks in sorted(every, key=_size, reverse=True):
        size = str(_size(marks))
        if known and marks and known.get(size) != marks[size]:
            raise ValueError(
                "Expected tokens from one vocabulary, but these may have different ids for one "
                "word. Pass the vocabulary that tokenize last returned to its next call, as "
                "vocabulary=. If the ids do agree, give one side the other's entry, with "
                "with_metadata(vocabulary=other.metadata['vocabulary'])."
            )
        known |= marks
    return {str(size): known[str(size)] for size in _remembered(map(int, known))}


def has_marks(metadata: Mapping[str, Any]) -> bool:
    """Tell the marks of `tokenize` from a user's entry of that name, such as words by their ids."""
    marks = metadata.get(VOCABULARY)
    return isinstance(marks, dict) and all(
        _MARK.fullmatch(f"{size} {digest}") for size, digest in marks.items()
    )


def _size(marks: Mapping[str, str]) -> int:
    return max(map(int, marks), default=0)


def _remembered(sizes: Iterable[int]) -> tuple[int, ...]:
    kept = sorted(set(sizes))
    del kept[_MAX_SIZES // 2 : -_MAX_SIZES // 2]
    return tuple(kept)
