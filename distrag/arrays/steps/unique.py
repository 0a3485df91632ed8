"""Finding items with equal content. Zeros of either sign are equal, and so are all NaN."""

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


def tally(chunk: Chunk, *, axis: int) -> Chunk:
    """Describe each item on `axis` among its siblings, in the four channels named above."""
    xp, layers = namespace(chunk.values), chunk.ragged_shape.layers
    words, items = _words(chunk).astype(np.uint64), chunk.ragged_shape.sizes[axis]
    # An inner list stands for its content by the number of the first that equals it.
    for splits in reversed(layers[axis + 1 :]):
        words = _first_equal(words, splits, xp.zeros(len(splits) - 1, np.int64))
        words = words.view(np.uint64)[:, None]
    siblings = layers[axis - 1] if axis else xp.asarray([0, items])
    own = xp.arange(items + 1)
    first = _first_equal(words, (*layers, own)[axis], splits_to_ids(siblings, items))
    own, starts = own[:-1], list_starts(siblings, items)
    ranks = lengths_to_splits(first == own)
    counts = xp.bincount(first, minlength=items) if items else own
    columns = [first == own, own - starts, ranks.take(first) - ranks.take(starts), counts]
    return chunk._like(xp.stack([c.astype(np.int64) for c in columns], axis=1), layers[:axis])


def digests(chunk: Chunk) -> Chunk:
    """Return each row's SHA-256, which stands for it where rows are too many to bring together."""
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
    values = chunk.values.reshape(len(chunk.values), math.prod(chunk.values.shape[1:]))
    if values.dtype.kind == "c":
        values = namespace(values).concatenate([values.real, values.imag], axis=1)
    return segments.order_keys(values)


def _first_equal(words: Array, splits: Array, parents: Array) -> Array:
    """Return, for each list of words, the first with the same words and parent.

    A hash only proposes a list. Those that turn out to differ from it go round again.
    """
    xp, width, lengths = namespace(words), words.shape[1], splits[1:] - splits[:-1]
    hashes = _hashes(words, splits) + _mixed(parents.view(np.uint64))
    first, pending = xp.empty(len(lengths), np.int64), xp.arange(len(lengths))
    while len(pending):
        _, index, inverse = xp.unique(hashes[pending], return_index=True, return_inverse=True)
        proposed = pending[index[inverse]]
        is_equal = (lengths[pending] == lengths[proposed]) & (parents[pending] == parents[proposed])
        mine = Runs.of(splits[pending], lengths[pending] * (is_equal & (pending != proposed)))
        differs = mine.gather(words) != replace(mine, starts=splits[proposed]).gather(words)
        differs = differs.reshape(differs.size, 1)
        is_equal &= ~segments.extreme(differs, mine.splits * width, largest=True)[:, 0]
        first[pending] = proposed
        pending = pending[~is_equal]
    return first


def _hashes(words: Array, splits: Array) -> Array:
    xp, flat, splits = namespace(words), words.ravel(), splits * words.shape[1]
    places = xp.arange(1, len(flat) + 1) - list_starts(splits, len(flat))
    return segments.total(_mixed(flat ^ _mixed(places.view(np.uint64)))[:, None], splits)[:, 0]


def _mixed(words: Array) -> Array:
    for _ in range(2):
        words = (words ^ (words >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return words ^ (words >> np.uint64(29))
