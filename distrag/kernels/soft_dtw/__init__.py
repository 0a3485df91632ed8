"""Soft-DTW of padded pairs of sequences, with its gradients.

The forward pass keeps each cell's *weights*: the shares of its three predecessors in its soft
minimum. The backward pass hands the last cell's weight of 1 down by those shares, which gives the
*alignment*: the derivative of the value by each local cost. Weights come from differences between
predecessors, and cells are float64. Weights from a cell's own value, in float32, would be several
percent off at a small gamma.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.typing import NDArray

from distrag.device import Array, as_struct
from distrag.kernels import twin_for

Allocate = Callable[[int], Array]
"""Returns an array of so many bytes."""


class Problem(NamedTuple):
    """What all pairs share. A pair's window has the radius ``radius + ceil(fraction * longer)``."""

    gamma: float
    radius: int
    fraction: float
    band: int
    """An upper bound on the cells of one table row that are inside the window."""

    def as_struct(self) -> NDArray[Any]:
        """Return the bytes of the C++ struct."""
        return as_struct(*self)


def values_and_gradients(
    x: Array,
    y: Array,
    lengths: Array | None,
    problem: Problem,
    results: tuple[Array, Array, Array],
    allocate: Allocate,
) -> None:
    """Fill the `results`: each pair's value, and its gradients by `x` and by `y` unless empty.

    `x` and `y` are contiguous floats of the shape (pairs, frames, channels), and `lengths` is int64
    of the shape (pairs, 2), or None for no padding. Padding is never read, and its gradients are 0.
    A pair whose lengths are out of range has the value NaN. Nothing here waits for a GPU, and all
    its memory comes from `allocate`.
    """
    with twin_for(x, __name__) as twin:
        twin.values_and_gradients(x, y, lengths, problem, results, allocate)
