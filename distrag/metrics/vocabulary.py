"""Vocabularies, and the marks by which tokens from different ones are told apart.

`tokenize` only ever appends to a vocabulary. Two batches have the same ids if the vocabulary of one
is a prefix of the other's. Their metadata has a digest of the whole vocabulary, and one of each
prefix that it grew from, by size.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

METADATA_NAME, UNIT_NAME = "vocabulary", "token_unit"

_MAX_SIZES = 256  # The first half of those, and the latest half, are remembered.


class Vocabulary(list[str]):
    """A list of tokens that remembers the sizes that it had after earlier calls of `tokenize`."""

    earlier_sizes: tuple[int, ...] = ()

    @classmethod
    def grown_from(cls, base: object, base_size: int, tokens: Iterable[str]) -> Vocabulary:
        """Return the list of `tokens`, whose first `base_size` are those of `base`."""
        vocabulary, earlier = cls(tokens), getattr(base, "earlier_sizes", ())
        sizes = sorted({size for size in (*earlier, base_size) if size <= base_size})
        del sizes[_MAX_SIZES // 2 : -_MAX_SIZES // 2]
        vocabulary.earlier_sizes = tuple(sizes)
        return vocabulary

    def marks(self) -> dict[str, str]:
        """Return the digest of the tokens up to each earlier size, and of all."""
        digest, marks, start = hashlib.sha256(), {}, 0
        for size in sorted({*self.earlier_sizes, len(self)} - {0}):
            digest.update("".join(map(json.dumps, self[start:size])).encode())
            marks[str(size)], start = digest.hexdigest()[:16], size
        return marks


def require_one_vocabulary(*metadata: Mapping[str, Any]) -> None:
    """Raise `ValueError` unless two batches that `tokenize` made are known to share their ids."""
    if len(units := {str(entries[UNIT_NAME]) for entries in metadata if UNIT_NAME in entries}) > 1:
        raise ValueError(f"Expected tokens of one unit, got {' and '.join(sorted(units))}.")
    marks = [entries.get(METADATA_NAME) for entries in metadata]
    if not all(isinstance(side, dict) and side and all(map(str.isdecimal, side)) for side in marks):
        return
    size = str(min(max(map(int, side)) for side in marks))  # type: ignore[arg-type]
    if len({side.get(size) for side in marks}) > 1:  # type: ignore[union-attr]
        raise ValueError(
            "Expected tokens from one vocabulary, but these may have different ids for one word. "
            "Pass the vocabulary that tokenize last returned to its next call, as vocabulary=. If "
            "the ids do agree, drop the check with with_metadata(vocabulary=None)."
        )
