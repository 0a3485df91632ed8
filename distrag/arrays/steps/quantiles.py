"""Exact quantiles: within rows by sorting, and over all rows by a radix selection."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.core.chunk import Chunk
from distrag.arrays.steps import State
from distrag.arrays.steps.missing import between
from distrag.arrays.steps.segment_view import SegmentView
from distrag.arrays.steps.statistics import counts_of
from distrag.device import Array, namespace, to_host
from distrag.kernels import segments

_MAX_LARGE_HISTOGRAMS = 256


@dataclass(frozen=True)
class Quantiles:
    """Some quantiles over some axes. If those leave out axis 0, call it as a step's function."""

    levels: tuple[float, ...]
    axes: tuple[int, ...]
    shape: tuple[int, ...]
    """The sizes of the dense axes of the result."""
    dtype: np.dtype[Any]
    skipna: bool

    __name__ = "quantile"

    def __call__(self, chunk: Chunk) -> Chunk:
        """Return the quantiles within each row."""
        view, xp = SegmentView(chunk, self.axes), namespace(chunk.values)
        frames, splits, channels = view.frames, view.splits, view.frames.shape[1]
        counts = segments.total(frames == frames, splits)[:, None]
        lows, highs, fractions = self.ranks(counts)
        ends = xp.zeros((2, *lows.shape))
        if frames.size:
            order, columns = segments.argsort(frames, splits, descending=False), xp.arange(channels)
            places = xp.minimum(splits[:-1, None, None] + xp.stack([lows, highs]), len(frames) - 1)
            ends = frames[order[places, columns], columns]
        results = self.blend(ends[0], ends[1], fractions, counts, counts_of(splits)[:, None])
        return chunk._like(results.reshape(len(results), *self.shape), view.layers_above)

    def ranks(self, counts: Array) -> tuple[Array, Array, Array]:
        """Return the ranks on both sides of each quantile, and how far it lies between them.

        `counts` ends in the axes (1, channels), and the results in (levels, channels).
        """
        xp = namespace(counts)
        exact = xp.asarray(self.levels)[:, None] * xp.maximum(counts - 1, 0)
        lows = xp.floor(exact)
        return lows.astype(np.int64), xp.ceil(exact).astype(np.int64), exact - lows

    def blend(
        self, low: Array, high: Array, fractions: Array, counts: Array, sizes: Array
    ) -> Array:
        """Interpolate. `counts` of the `sizes` values are not NaN."""
        is_known = (counts > 0) & ((counts == sizes) | self.skipna)
        return (
            namespace(low).where(is_known, between(low, high, fractions), np.nan).astype(self.dtype)
        )


@dataclass(frozen=True)
class RadixPass:
    """The `Fold` for one pass of a radix selection, which finds one digit of each wanted value.

    Values are compared by their `order_keys`. A pass counts the next digit of the keys that begin
    with the digits found so far. Its state is (histograms, sizes, prefixes, ranks, counts). The
    histograms and the sizes are sums over the chunks, and the rest comes from the pass before.
    """

    quantiles: Quantiles
    dtype: np.dtype[Any]
    """The float type in which values are compared."""
    known_bits: int = 0

    __name__ = "quantile"

    @property
    def following(self) -> RadixPass | None:
        """The next pass, if this is not the last."""
        known = self.known_bits + self._digit_bits
        return replace(self, known_bits=known) if known < 8 * self.dtype.itemsize else None

    def start(self, chunk: Chunk, before: State | None) -> State:
        """Count the digits in one chunk, given the merged state of the pass before."""
        frames = SegmentView(chunk, self.quantiles.axes).frames.astype(self.dtype, copy=False)
        xp, channels, bins = namespace(frames), frames.shape[1], 1 << self._digit_bits
        found = (np.zeros((1, channels), np.uint64), *np.zeros((2, 0), np.int64))
        found = found if before is None else self._narrowed(before)
        keys = segments.order_keys(frames) >> (self._unknown_bits - self._digit_bits)
        ordered, own = xp.asarray(np.sort(found[0], axis=0), keys.dtype), keys >> self._digit_bits
        columns, places = xp.arange(channels), _places(ordered, own)
        cells = (places * channels + columns) * bins + (keys % bins).astype(np.int64)
        histograms = xp.zeros((len(ordered), channels, bins), np.int64)
        if len(chosen := cells[(ordered[places, columns] == own) & (frames == frames)]):
            histograms = xp.bincount(chosen, minlength=histograms.size).reshape(histograms.shape)
        wanted = _places(ordered, xp.asarray(found[0], keys.dtype))
        return histograms[wanted, columns], np.array(len(frames)), *found

    def merge(self, *states: State) -> State:
        """Add the histograms and the sizes."""
        histograms, sizes, *_ = zip(*states, strict=True)
        return sum(histograms), sum(sizes), *states[0][2:]

    def finish(self, state: State) -> Array:
        """Return the quantiles, after the last pass."""
        keys, _, counts = self._narrowed(state)
        keys = keys.astype(f"u{self.dtype.itemsize}")
        sign = keys.dtype.type(1 << 8 * keys.itemsize - 1)
        values = np.where(keys >= sign, keys - sign, (sign - keys) | sign).view(self.dtype)
        fractions, quantiles = self.quantiles.ranks(counts)[2], self.quantiles
        lows, highs = np.split(values, 2)
        results = quantiles.blend(lows, highs, fractions, counts, state[1])
        return namespace(state[0]).asarray(results).reshape(quantiles.shape)[()]

    @property
    def _unknown_bits(self) -> int:
        return 8 * self.dtype.itemsize - self.known_bits

    @property
    def _digit_bits(self) -> int:
        is_small = math.prod(self.quantiles.shape) <= _MAX_LARGE_HISTOGRAMS
        return min(self._unknown_bits, 11 if is_small else 8)

    def _narrowed(self, state: State) -> tuple[NDArray[Any], ...]:
        """Return the prefixes after a pass, the wanted ranks among their keys, and the counts."""
        histograms, _, prefixes, ranks, counts = map(to_host, state)
        if not ranks.size:  # The first pass has counted the values.
            counts = histograms.sum(axis=-1)
            ranks = np.concatenate(self.quantiles.ranks(counts)[:2])
        is_below = histograms.cumsum(axis=-1) <= ranks[..., None]
        digits = is_below.sum(axis=-1).astype(np.uint64) % histograms.shape[-1]
        ranks = ranks - (histograms * is_below).sum(axis=-1)
        return prefixes * np.uint64(histograms.shape[-1]) + digits, ranks, counts


def _places(ordered: Array, keys: Array) -> Array:
    """Find by bisection the last row of `ordered` that is at most each key, in the key's column."""
    xp, last = namespace(keys), len(ordered) - 1
    places, columns = xp.zeros(keys.shape, np.int64), xp.arange(keys.shape[1])
    for bit in reversed(range(last.bit_length())):
        further = xp.minimum(places + (1 << bit), last)
        places = xp.where(ordered[further, columns] <= keys, further, places)
    return places
