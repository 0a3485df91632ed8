"""Steps that find items with equal content. Here -0.0 equals 0.0, and NaN equals NaN."""

from __future__ import annotations

import hashlib
import itertools
import math
from dataclasses import replace

import numpy as np

from distrag.arrays.core.chunk import Chunk
from distrag.device import Array, namespace
from distrag.kernels import segments
from distrag.kernels.gather import Runs, lengths_to_splits, list_starts, splits_to_ids

IS_FIRST, INDEX, INVERSE, COUNT = range(4)
"""The channels of the result of `tally`."""


def tally(chunk: Chunk, *, axis: int) -> Chunk:
    """Replace each item on `axis` by four integers, from which ``unique`` takes its results.

    Items are compared with the others in their list, or on axis 0 with all rows. For the list ``[x,
    y, x]``:

        IS_FIRST  [1, 1, 0]   whether no earlier item equals this one
        INDEX     [0, 1, 2]   the item's position in its list
        INVERSE   [0, 1, 0]   the position of its content among the list's distinct items
        COUNT     [2, 1, 0]   for a first occurrence, how many items equal it
    """
    xp, layers = namespace(chunk.values), chunk.ragged_shape.layers
    words, items = _words(chunk).astype(np.uint64), chunk.ragged_shape.sizes[axis]
    # From the inside out, replace each inner list by the number of the first list that equals it.
    for splits in reversed(layers[axis + 1 :]):
        words = _first_equal(words, splits, xp.zeros(len(splits) - 1, np.int64))
        words = words.view(np.uint64)[:, None]
    siblings = layers[axis - 1] if axis else xp.asarray([0, items])
    numbers = xp.arange(items + 1)  # on the innermost axis, these are the splits: a word per item
    first = _first_equal(words, (*layers, numbers)[axis], splits_to_ids(siblings, items))
    numbers, starts = numbers[:-1], list_starts(siblings, items)
    ranks = lengths_to_splits(first == numbers)
    counts = xp.bincount(first, minlength=items) if items else numbers
    columns = [first == numbers, numbers - starts, ranks.take(first) - ranks.take(starts), counts]
    return chunk._like(xp.stack([c.astype(np.int64) for c in columns], axis=1), layers[:axis])


def digests(chunk: Chunk) -> Chunk:
    """Replace each row by the SHA-256 of its lengths and values, as four uint64 on the host.

    A lazy ``unique`` compares these digests, since the rows themselves may not fit on one worker.
    """
    host = chunk.to("cpu")
    hashes, bounds = [hashlib.sha256() for _ in range(len(host))], np.arange(len(host) + 1)
    for layer in (*host.ragged_shape.layers, None):
        content = _words(host) if layer is None else np.diff(layer)
        for digest, (start, stop) in zip(hashes, itertools.pairwise(bounds.tolist()), strict=True):
            digest.update(content[start:stop].tobytes())
        bounds = bounds if layer is None else layer[bounds]
    words = np.frombuffer(b"".join(digest.digest() for digest in hashes), np.uint64)
    return host._like(words.reshape(len(host), 4), [])


def _words(chunk: Chunk) -> Array:
    """Return the values as 2-D unsigned integers ("words") that are equal where the values are."""
    values = chunk.values.reshape(len(chunk.values), math.prod(chunk.values.shape[1:]))
    if values.dtype.kind == "c":
        values = namespace(values).concatenate([values.real, values.imag], axis=1)
    return segments.order_keys(values)


def _first_equal(words: Array, splits: Array, parents: Array) -> Array:
    """Return, for each list of words, the number of the first list with equal words and parent.

    Each list is compared in full with the first list that has its hash. Lists that turn out to
    differ go into another round, so a hash collision costs time but never gives a wrong result.
    """
    xp, width, lengths = namespace(words), words.shape[1], splits[1:] - splits[:-1]
    hashes = _hashes(words, splits) + _mixed(parents.view(np.uint64))
    first, pending = xp.empty(len(lengths), np.int64), xp.arange(len(lengths))
    while len(pending):
        _, index, inverse = xp.unique(hashes[pending], return_index=True, return_inverse=True)
        proposed = pending[index[inverse]]
        is_equal = (lengths[pending] == lengths[proposed]) & (parents[pending] == parents[proposed])
        needs_check = is_equal & (pending != proposed)
        runs = Runs.of(splits[pending], xp.where(needs_check, lengths[pending], 0))
        differs = runs.gather(words) != replace(runs, starts=splits[proposed]).gather(words)
        differs = differs.reshape(differs.size, 1)
        is_equal &= ~segments.extreme(differs, runs.splits * width, largest=True)[:, 0]
        first[pending] = proposed
        pending = pending[~is_equal]
    return first


def _hashes(words: Array, splits: Array) -> Array:
    """Return a 64-bit hash of each list of words, which depends on their order."""
    xp, flat, splits = namespace(words), words.ravel(), splits * words.shape[1]
    positions = xp.arange(1, len(flat) + 1) - list_starts(splits, len(flat))
    return segments.total(_mixed(flat ^ _mixed(positions.view(np.uint64)))[:, None], splits)[:, 0]


def _mixed(words: Array) -> Array:
    """Scramble the bits of each uint64, by xor-shifts and multiplications."""
    for _ in range(2):
        words = (words ^ (words >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return words ^ (words >> np.uint64(29))
