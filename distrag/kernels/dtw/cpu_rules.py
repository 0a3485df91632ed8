"""The recurrences on the CPU, for one cell in each SIMD lane. rules.cuh is the same for the GPU.

A rule is a named tuple of its parameters. Numba compiles only the rule that a kernel is given.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from distrag.kernels.dtw.cpu_costs import add_term, adds_onto_path, finish_cost
from distrag.kernels.dtw.sequences import Sequences
from distrag.kernels.jit import helper
from distrag.kernels.lanes import least, load, multiply_add, splat
from distrag.kernels.lanes_math import exp, greater_of, lesser_of, log1p


def rule_of(batch: Sequences) -> Any:
    """Return a batch's rule as an instance of a class in this module."""
    return globals()[batch.rule.name](*batch.rule.parameters)


class Plain(NamedTuple):
    """DTW."""

    def cell(self, diagonal: Any, up: Any, left: Any, pair: Any) -> Any:
        """Return a cell from its predecessors. The functions below this class read `pair`."""
        return plus_cost(pair, least(least(diagonal, left), up))


class Penalized(NamedTuple):
    """DTW with a penalty for each step off the diagonal."""

    penalty: float

    def cell(self, diagonal: Any, up: Any, left: Any, pair: Any) -> Any:
        """See `Plain`."""
        return plus_cost(pair, least(diagonal, least(left, up) + splat(self.penalty, up)))


class Soft(NamedTuple):
    """Soft-DTW."""

    gamma: float

    def cell(self, diagonal: Any, up: Any, left: Any, pair: Any) -> Any:
        """See `Plain`."""
        nearer, farther = lesser_of(up, left), greater_of(up, left)
        lowest, other = lesser_of(nearer, diagonal), greater_of(nearer, diagonal)
        scale = splat(1 / self.gamma, up)
        weights = exp((lowest - other) * scale) + exp((lowest - farther) * scale)
        return plus_cost(pair, multiply_add(splat(-self.gamma, up), log1p(weights), lowest))


class MoveSplitMerge(NamedTuple):
    """MSM."""

    c: float

    def cell(self, diagonal: Any, up: Any, left: Any, pair: Any) -> Any:
        """See `Plain`."""
        x, y = frames_of(pair)
        down, across = up + _overshoot(x, y.value), left + _overshoot(y, x.value)
        return least(plus_cost(pair, diagonal), least(down, across) + splat(self.c, up))


@helper
def _overshoot(frame: Sample, other: Any) -> Any:
    """Return how far a frame's value lies outside the range from the value before it to `other`."""
    rise, zero = frame.value - frame.before, splat(0, other)
    clamped = greater_of(frame.value - other, lesser_of(rise, zero))
    return abs(lesser_of(clamped, greater_of(rise, zero)))


class TimeWarpEdit(NamedTuple):
    """TWE."""

    nu: float
    lam: float

    def cell(self, diagonal: Any, up: Any, left: Any, pair: Any) -> Any:
        """See `Plain`."""
        (x, y), deletion = frames_of(pair), splat(self.nu + self.lam, up)
        shifted = multiply_add(splat(2 * self.nu, up), abs(x.position - y.position), diagonal)
        matched = plus_cost(pair, plus_cost_before(pair, shifted))
        return least(least(matched, left + (y.change + deletion)), up + (x.change + deletion))


# A `pair` is a cell's two frames: the kernel's kind, their first channels, their local cost unless
# `adds_onto_path`, and where they are. That is `xs`, `ys`, a vector's number in each, and the
# number of channels.


class Sample(NamedTuple):
    """What a rule that looks back knows of a frame; see `Sequences.for_rule`."""

    value: Any
    before: Any
    change: Any
    position: Any


@helper
def plus_cost(pair: Any, path: Any) -> Any:
    """Return `path` plus the local cost of the two frames."""
    kind, x, y, cost, _ = pair
    return add_term(kind.metric, path, x, y) if adds_onto_path(kind) else path + cost


@helper
def plus_cost_before(pair: Any, path: Any) -> Any:
    """Return `path` plus the local cost of the frames before the two, if the rule looks back."""
    kind, (xs, ys, x, y, channels) = pair[0], pair[4]
    total = path if adds_onto_path(kind) else splat(0, path)
    for c in range(channels):
        a, b = load(xs, x + channels + c), load(ys, y + channels + c)
        total = add_term(kind.metric, total, a, b)
    return total if adds_onto_path(kind) else path + finish_cost(kind.metric, total)


@helper
def frames_of(pair: Any) -> tuple[Sample, Sample]:
    """Return the two frames, for a rule that looks back."""
    xs, ys, x, y, channels = pair[4]
    return _frame(xs, x, channels), _frame(ys, y, channels)


@helper
def _frame(vectors: Any, at: int, channels: int) -> Sample:
    change, position = load(vectors, at + 2 * channels), load(vectors, at + 2 * channels + 1)
    return Sample(load(vectors, at), load(vectors, at + channels), change, position)
