"""Tell a first column that numbers the rows, as pandas and R write one, from a column of labels."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from distrag.formats.ucr.fields import are_numbers, is_number, numbers
from distrag.formats.ucr.headers import Row

# By the first number, how many classes may have one series each: the digits, or the 18 of the
# archive's Fungi_TRAIN.
_MAX_CLASSES = {"0": 10, "1": 20}
HEAD = max(_MAX_CLASSES.values()) + 1
_MAX_EXAMINED = 1000


def may_be_row_numbers(rows: Iterable[Row], is_index: bool = False, by_count: bool = True) -> bool:
    """Return whether the first fields may number the rows. If `HEAD` rows give False, so do all.

    `is_index` says that the heading is an index's, and `by_count` that counting up is proof enough.
    """
    head = list(itertools.islice(rows := iter(rows), HEAD))

    def holds(examined: Iterable[Row]) -> bool:
        firsts = [row[0] for row in itertools.islice(examined, _MAX_EXAMINED)]
        if not all(map(str.isdecimal, firsts)) or (len(firsts) < 3 and not is_index):
            return False
        # An index stays distinct in a filter or a shuffle, and restarts where frames are joined.
        start, distinct = firsts[0], len(set(firsts))
        steps = (b in (start, str(int(a) + 1)) for a, b in itertools.pairwise(firsts))
        counts = start in _MAX_CLASSES and all(steps)
        is_distinct, is_long = distinct == len(firsts), counts and distinct > _MAX_CLASSES[start]
        if by_count and counts and is_distinct and (is_long or _labels_follow(head)):
            return True
        # Any two of these are evidence enough.
        signs = is_index, is_distinct or is_long, _labels_follow(head) and has_fractions(head)
        return sum(signs) >= 2

    return holds(head) and holds(itertools.chain(head, rows))


def has_fractions(rows: Sequence[Row]) -> bool:
    """Return whether any number after the second column is not whole."""
    values = (numbers(row[2:]) for row in rows if are_numbers(row[2:]))
    return any((row.clip(-1e9, 1e9) % 1 > 0).any() for row in values)


def _labels_follow(rows: Sequence[Row]) -> bool:
    """Return whether the second column holds words, or whole numbers that repeat as classes do."""
    seconds = [row[1] for row in rows if len(row) > 1]
    if not are_numbers(seconds):
        return not any(map(is_number, seconds))
    classes = set(numbers(seconds).tolist())
    if classes <= {0} or not all(map(float.is_integer, classes)):  # Many series start at 0.
        return False
    return len(classes) < len(rows) if has_fractions(rows) else 1 < len(classes) <= len(rows) / 2
