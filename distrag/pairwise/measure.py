"""`Measure`, which is all that the engine knows of a distance."""

from __future__ import annotations

import abc
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from distrag.arrays import Schema

if TYPE_CHECKING:
    from distrag.pairwise.job import Job


@dataclass(frozen=True, eq=False)
class Measure(abc.ABC):
    """A way to compare two rows. Measures are immutable, and equal if their parameters are."""

    _name: ClassVar[str]
    """Its name in ``metric=``, and in the names of tasks."""
    _may_be_negative: ClassVar[bool] = False
    _neighbour_fields: ClassVar[tuple[str, ...]] = ("distances", "indices")
    """What its job finds out about a neighbour. All but the first are int64."""

    @abc.abstractmethod
    def _rows(self, x: Any, y: Any) -> tuple[Any, Any]:
        """Return a user's batches as chunks or collections. Raise if they cannot be compared."""

    @abc.abstractmethod
    def _job(self, x: Any, y: Any) -> Job[Any]:
        """Return the job that compares two chunks."""

    def _dtype(self, x: np.dtype[Any], y: np.dtype[Any]) -> np.dtype[Any]:
        """Return the dtype of the distances between batches of two dtypes."""
        return np.result_type(np.promote_types(x, np.float32), np.promote_types(y, np.float32))

    def _weight(self, schema: Schema) -> float:
        """Estimate the time for an item of x against an item of y, in one-channel DTW cells."""
        return math.prod(schema.dense_shape)

    def __eq__(self, other: object) -> bool:
        # Fields would not do: the windows 1 and 1.0 are equal numbers, and differ in meaning.
        return type(other) is type(self) and repr(other) == repr(self)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __sklearn_clone__(self) -> Self:
        return self
