"""The options of the DTW functions, and their checks, which run before any work is scheduled."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from distrag.arrays import Ragged
from distrag.arrays.core.schema import named_dtype
from distrag.arrays.core.validation import is_integer, real_number
from distrag.graph import RaggedCollection
from distrag.kernels.dtw.sequences import METRICS
from distrag.kernels.profiles import Warping

_MAX_K = 1 << 40  # A larger k changes nothing, and could overflow.


@dataclass
class Options:
    """The options that decide a pair's value, checked on creation. `distrag.dtw` explains them."""

    metric: str = "sqeuclidean"
    window: float | None = None
    root: bool = False
    normalize: bool = False
    limit_slope: bool = False
    standardize: bool = False

    def __post_init__(self) -> None:
        if self.metric not in METRICS:
            raise ValueError(f"Expected a metric among {', '.join(METRICS)}, got {self.metric!r}.")
        self.window = _checked_window(self.window)
        _require_flags(root=self.root, normalize=self.normalize)
        _require_flags(limit_slope=self.limit_slope, standardize=self.standardize)
        if self.standardize and self.metric == "cosine":
            raise ValueError(
                "Expected a metric other than 'cosine' with standardize=True. For frames whose "
                "scale should not count, 'cosine' needs no standardising."
            )

    @property
    def warping(self) -> Warping:
        """How a subsequence search lays a query over a span."""
        if self.standardize:
            return Warping.STANDARDIZED
        return Warping.LIMITED if self.limit_slope else Warping.FREE


@dataclass(frozen=True)
class Wanted:
    """The options of `knn` and `search` that say which neighbours are wanted.

    The class's name and fields are hashed into a lazy result's signature, by which an interrupted
    write is resumed.
    """

    k: int
    exclude_self: bool = False
    exclude_same: str | None = None
    spans: bool = False
    """Whether a query is matched with any span of a row, as in `search`, or with the whole row."""

    @property
    def candidates(self) -> int:
        """How many neighbours to keep: one extra with `exclude_self`, which is applied last."""
        return int(self.k) + 1 if self.exclude_self else int(self.k)

    def check(self, queries: Any, corpus: Any) -> None:
        """Raise if the options are invalid, or cannot be met with these batches."""
        _require_count(self.k)
        _check_exclusions(queries, corpus, self.exclude_self, self.exclude_same)
        if self.candidates > len(corpus):
            less = ", less one" if self.exclude_self else ""
            raise ValueError(
                f"Expected k to be between 1 and the corpus's {len(corpus)} rows{less}, got "
                f"{self.k}. Ask for fewer neighbours, or pass a larger corpus."
            )


@dataclass(frozen=True)
class WantedSpans:
    """The options of `matches` that say which matches are wanted."""

    k: int | None
    max_distance: float
    exclude_self: bool
    exclude_same: str | None
    corpus_frames: int | None
    """The number of frames in the whole corpus, if it is known in advance."""

    @classmethod
    def checked(
        cls,
        queries: Any,
        corpus: Any,
        *,
        k: int | None,
        max_distance: float | None,
        exclude_self: bool,
        exclude_same: str | None,
    ) -> WantedSpans:
        """Check the user's options against the batches."""
        if k is None and max_distance is None:
            raise TypeError("Expected k, max_distance or both, to say which matches are wanted.")
        if k is not None:
            _require_count(k)
            k = min(int(k), _MAX_K)
        limit = np.inf if max_distance is None else check_radius(max_distance, "max_distance")
        _check_exclusions(queries, corpus, exclude_self, exclude_same)
        if isinstance(corpus, Ragged):
            return cls(k, limit, exclude_self, exclude_same, len(corpus.values))
        sizes = corpus._plan.sizes
        frames = int(sizes.items.sum()) if sizes.total_is_exact else None
        return cls(k, limit, exclude_self, exclude_same, frames)


def work_dtype(x: np.dtype[Any], y: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype in which batches of two dtypes are compared: float32 or wider."""
    return np.result_type(np.promote_types(x, np.float32), np.promote_types(y, np.float32))


def require_equal_row_counts(x: Ragged | RaggedCollection, y: Ragged | RaggedCollection) -> None:
    """Raise `ValueError` unless the batches have equally many rows."""
    if len(x) != len(y):
        raise ValueError(
            f"Expected equally many rows on both sides, got {len(x)} and {len(y)}. "
            "For every row against every row, use cdist."
        )


def check_radius(radius: Any, name: str = "radius") -> float:
    """Return `radius` as a float. Raise unless it is a real number of 0 or more."""
    if not real_number(radius, name) >= 0:
        raise ValueError(f"Expected a {name} of 0 or more, got {radius!r}.")
    return float(radius)


def _require_count(k: Any) -> None:
    if not is_integer(k):
        raise TypeError(f"Expected k to be an integer, got {k!r}.")
    if k < 1:
        raise ValueError(f"Expected k to be at least 1, got {k}.")


def _check_exclusions(queries: Any, corpus: Any, exclude_self: Any, name: str | None) -> None:
    """Raise unless `exclude_self`, and ``exclude_same=name``, can be applied to the batches."""
    _require_flags(exclude_self=exclude_self)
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


def _require_flags(**flags: object) -> None:
    for name, flag in flags.items():
        if flag not in (True, False):
            raise TypeError(f"Expected {name} to be True or False, got {flag!r}.")


def _checked_window(window: object) -> float | None:
    """Return `window` as None, an int or a float. Raise `ValueError` if it is out of range."""
    if window is None:
        return None
    if isinstance(window, int | np.integer) and not isinstance(window, bool):
        if window >= 0:
            return int(window)
    elif isinstance(window, float | np.floating) and 0 <= window <= 1:
        return float(str(window))  # the decimal as written, since float32(0.1) exceeds 0.1
    raise ValueError(
        "Expected window to be None, an int of 0 or more (frames) or a float from 0 to 1 (a "
        f"fraction of the longer length), got {window!r}."
    )
