"""Which neighbours are wanted, and the checks that run before any work is scheduled."""

from __future__ import annotations

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from distrag.arrays.core.schema import named_dtype
from distrag.arrays.core.validation import at_least, real_number


@dataclass(frozen=True)
class Wanted:
    """The options of `knn` and `search` that say which neighbours are wanted.

    The class's name and fields are hashed into a lazy result's signature, by which an interrupted
    write is resumed.
    """

    k: int
    exclude_self: bool = False
    exclude_same: str | None = None

    @property
    def candidates(self) -> int:
        """How many neighbours to keep: one extra with `exclude_self`, which is applied last."""
        return int(self.k) + 1 if self.exclude_self else int(self.k)

    def check(self, queries: Any, corpus: Any) -> None:
        """Raise if the options are invalid, or cannot be met with these batches."""
        at_least(1, self.k, "k")
        check_exclusions(queries, corpus, self.exclude_self, self.exclude_same)
        if self.candidates > len(corpus):
            less = ", less one" if self.exclude_self else ""
            raise ValueError(
                f"Expected k to be between 1 and the corpus's {len(corpus)} rows{less}, got "
                f"{self.k}. Ask for fewer neighbours, or pass a larger corpus."
            )


def require_equal_row_counts(x: Sized, y: Sized) -> None:
    """Raise `ValueError` unless the batches have equally many rows."""
    if len(x) != len(y):
        raise ValueError(
            f"Expected equally many rows on both sides, got {len(x)} and {len(y)}. "
            "For every row against every row, use cdist."
        )


def check_radius(radius: Any, name: str = "radius", *, may_be_negative: bool = False) -> float:
    """Return `radius` as a float. Raise unless it is a real number that a distance may have."""
    if not real_number(radius, name) >= (-np.inf if may_be_negative else 0):
        expected = "that is a number" if may_be_negative else "of 0 or more"
        raise ValueError(f"Expected a {name} {expected}, got {radius!r}.")
    return float(radius)


def check_exclusions(queries: Any, corpus: Any, exclude_self: Any, name: str | None) -> None:
    """Raise unless `exclude_self`, and ``exclude_same=name``, can be applied to the batches."""
    require_flags(exclude_self=exclude_self)
    if exclude_self and len(queries) != len(corpus):
        raise ValueError(
            f"Expected the queries to be the corpus's {len(corpus)} rows with exclude_self, "
            f"got {len(queries)}. To match rows by a key, use exclude_same."
        )
    if name is None:
        return
    sides = {"queries": queries, "corpus": corpus}
    for side, rows in sides.items():
        if name not in rows.row_attrs:
            raise KeyError(f"Expected {name!r} among the row_attrs of the {side}.")
    types = [dict(rows._schema.row_attrs)[name] for rows in sides.values()]
    if len({named_dtype(given).kind for given in types}) > 1:
        raise TypeError(
            f"Expected row_attrs[{name!r}] to be of one kind on both sides, got "
            f"{' and '.join(types)}."
        )


def require_flags(**flags: object) -> None:
    """Raise `TypeError` unless each option is True or False."""
    for name, flag in flags.items():
        if flag not in (True, False):
            raise TypeError(f"Expected {name} to be True or False, got {flag!r}.")
