"""The elastic measures, which align two sequences in time. Each is a `Rule` for the DTW kernels."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from distrag.arrays import Ragged
from distrag.arrays.core.validation import real_number
from distrag.kernels.dtw.sequences import METRICS, PLAIN, Rule
from distrag.metrics.inputs import as_rows, narrowed, refuse_sparse, refuse_tokens
from distrag.metrics.sequence_jobs import ByChannelJob, DivergenceJob, SequenceJob
from distrag.pairwise.arguments import require_flags
from distrag.pairwise.measure import Measure

_MAX_PARAMETER = 1e18  # No path's sum of such terms overflows float32.
_MIN_GAMMA = 1e-30  # Its inverse fits in float32.


@dataclass(frozen=True, eq=False)
class Elastic(Measure):
    """What the elastic measures share."""

    def _rows(self, x: Any, y: Any) -> tuple[Any, Any]:
        refuse_sparse(self, x, y)
        sides = as_rows(x, y)
        refuse_tokens(self, *sides)
        return narrowed(*sides)

    def _check(self, window: object, **parameters: Any) -> None:
        """Check the window and some numbers, and keep them in their plain forms."""
        for name, given in parameters.items():
            if not 0 <= real_number(given, name) <= _MAX_PARAMETER:
                raise ValueError(f"Expected {name} from 0 to {_MAX_PARAMETER:g}, got {given!r}.")
            object.__setattr__(self, name, float(given))
        object.__setattr__(self, "window", _checked_window(window))


@dataclass(frozen=True, eq=False)
class DTW(Elastic):
    """Dynamic time warping: the least sum of local costs along a warping path.

    Parameters
    ----------
    cost
        The local cost of two frames, which `distrag.dtw` calls `metric`.
    penalty
        Is added for each step off the diagonal, as in amerced DTW.
    window, root, normalize
        See `distrag.dtw`.
    """

    cost: str = "sqeuclidean"
    window: float | None = None
    penalty: float = 0.0
    _: KW_ONLY
    root: bool = False
    normalize: bool = False

    _name = "dtw"

    def __post_init__(self) -> None:
        if self.cost not in METRICS:
            raise ValueError(
                f"Expected a metric, or cost, among {', '.join(METRICS)}, got {self.cost!r}."
            )
        self._check(self.window, penalty=self.penalty)
        require_flags(root=self.root, normalize=self.normalize)

    def _job(self, x: Ragged, y: Ragged) -> SequenceJob:
        rule = Rule("Penalized", (self.penalty,)) if self.penalty else PLAIN
        return SequenceJob(x, y, self, self.cost, self.window, rule, self.root, self.normalize)


@dataclass(frozen=True, eq=False)
class SoftDTW(Elastic):
    """Soft-DTW under the squared Euclidean cost: a smooth minimum over all paths, often negative.

    Parameters
    ----------
    gamma
        The smoothing. 0 gives DTW.
    divergence
        Whether to subtract the mean of each sequence's value against itself, so that equal
        sequences are at 0.
    """

    gamma: float = 1.0
    divergence: bool = False
    _: KW_ONLY
    window: float | None = None

    _name = "soft-dtw"
    _may_be_negative = True

    def __post_init__(self) -> None:
        self._check(self.window, gamma=self.gamma)
        require_flags(divergence=self.divergence)
        if 0 < self.gamma < _MIN_GAMMA:
            raise ValueError(
                f"Expected a gamma of 0, or of {_MIN_GAMMA:g} or more, got {self.gamma}."
            )

    def _job(self, x: Ragged, y: Ragged) -> SequenceJob:
        rule = Rule("Soft", (self.gamma,)) if self.gamma else PLAIN
        job = DivergenceJob if self.divergence else SequenceJob
        return job(x, y, self, "sqeuclidean", self.window, rule)


@dataclass(frozen=True, eq=False)
class MSM(Elastic):
    """The move-split-merge distance. Each channel is aligned by itself, and the results are summed.

    Parameters
    ----------
    c
        The least cost of a split or a merge.
    """

    c: float = 1.0
    _: KW_ONLY
    window: float | None = None

    _name = "msm"

    def __post_init__(self) -> None:
        self._check(self.window, c=self.c)

    def _job(self, x: Ragged, y: Ragged) -> SequenceJob:
        rule = Rule("MoveSplitMerge", (self.c,), looks_back=True)
        return ByChannelJob(x, y, self, "cityblock", self.window, rule)


@dataclass(frozen=True, eq=False)
class TWE(Elastic):
    """The time warp edit distance, under the Euclidean distance of frames.

    Parameters
    ----------
    nu
        The stiffness: what it costs, for each frame of shift, to pair frames at different times.
    lam
        The penalty for deleting a frame.
    """

    nu: float = 0.001
    lam: float = 1.0
    _: KW_ONLY
    window: float | None = None

    _name = "twe"

    def __post_init__(self) -> None:
        self._check(self.window, nu=self.nu, lam=self.lam)

    def _job(self, x: Ragged, y: Ragged) -> SequenceJob:
        rule = Rule("TimeWarpEdit", (self.nu, self.lam), looks_back=True)
        job = SequenceJob(x, y, self, "euclidean", self.window, rule)
        # The kernels keep a frame's position as a float.
        job.require_rows_of_at_most(2 ** (np.finfo(job.dtype).nmant + 1), "Convert it to float64.")
        return job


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
