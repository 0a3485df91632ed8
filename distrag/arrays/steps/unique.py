"""Steps that find items with equal content. Here -0.0 equals 0.0, and NaN equals NaN."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.core.attrs.text import is_text
from distrag.arrays.core.chunk import Chunk
from distrag.device import Array, Device, namespace, to_device, to_host, using_device_of
from distrag.kernels import segments
from distrag.kernels.gather import Runs, lengths_to_splits, list_starts, splits_to_ids
from distrag.kernels.sha256 import sha256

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


def digests(chunk: Chunk) -> NDArray[np.void]:
    """Return a key of 32 bytes for each row, on the host, from the SHA-256 of its lists.

    A lazy ``unique`` compares these keys, since the rows themselves may not fit on one worker.
    """
    with using_device_of(chunk.values):
        xp, words = namespace(chunk.values), _words(chunk)
        if not words.shape[1]:  # frames without channels must still count towards a length
            words = xp.zeros((len(words), 1), np.uint8)
        # From the inside out, each list is replaced by its digest.
        for splits in reversed(chunk.ragged_shape.layers or [xp.arange(len(words) + 1)]):
            words = sha256(words, splits)
    return to_host(words).view("V32").reshape(len(chunk))


def first_equal(keys: NDArray[Any], device: Device = "cpu") -> NDArray[np.int64]:
    """Return the position of the first key that equals each. ``[a, b, a]`` gives ``[0, 1, 0]``.

    `keys` are an attribute, or `digests`. Unless they are text, they are compared on `device`.
    """
    if is_text(keys) or not len(keys):
        firsts = map(dict[str, int]().setdefault, keys.tolist(), itertools.count())
        return np.fromiter(firsts, np.int64, len(keys))
    if keys.dtype.kind == "V":
        words = to_device(np.ascontiguousarray(keys).view(np.uint64).reshape(len(keys), -1), device)
        rows = namespace(words).arange(len(keys) + 1)
        return to_host(_first_equal(words, rows, rows[1:] * 0))
    words = key_words(keys, device)
    xp = namespace(words)
    order = xp.argsort(words)  # On a CPU, a stable sort would take several times as long.
    ordered, is_start = words[order], xp.ones(len(words) + 1, bool)
    is_start[1:-1] = ordered[1:] != ordered[:-1]
    splits, first = xp.flatnonzero(is_start), xp.empty_like(order)
    firsts = segments.extreme(order[:, None], splits, largest=False)[:, 0]
    first[order] = firsts.take(splits_to_ids(splits, len(words)))
    return to_host(first)


def key_words(keys: Array, device: Device, *, descending: bool = False) -> Array:
    """Return unsigned integers on `device` that order as numbers or times do, NaN and NaT last."""
    if keys.dtype.kind not in "Mm":
        return segments.order_keys(to_device(keys, device), descending=descending)
    words = segments.order_keys(to_device(keys.view(np.int64), device), descending=descending)
    # NaT is the least int64. Subtracting one wraps it around, from first to last.
    return words if descending else words - np.uint64(1)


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
    hashes = _hashes(words, splits) + mixed(parents.view(np.uint64))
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
    return segments.total(mixed(flat ^ mixed(positions.view(np.uint64)))[:, None], splits)[:, 0]


def mixed(words: Array) -> Array:
    """Scramble the bits of each uint64, by xor-shifts and multiplications."""
    for _ in range(2):
        words = (words ^ (words >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return words ^ (words >> np.uint64(29))
