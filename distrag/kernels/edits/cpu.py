"""Levenshtein distances and error counts on the CPU.

For distances, each SIMD lane has one pattern of a *group*. The group shares a hash table, so one
look-up of a text's token serves all lanes.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distrag.device import core_count, on_all_cores
from distrag.kernels import jit
from distrag.kernels.edits import ERROR, STEP, Tokens
from distrag.kernels.host import read_only, row_shares, share_rows
from distrag.kernels.jit import helper
from distrag.kernels.lanes import LANES, converted, count_ones, load, splat, store

_Array = NDArray[Any]
_Side = tuple[_Array, _Array]  # values and splits

_WORDS, _SLOT_BITS = 4, 14
_CHUNK, _SLOTS = 64 * _WORDS, 1 << _SLOT_BITS
_JOBS_PER_CORE = 4
_ONE, _ALL = np.uint64(1), np.uint64(2**64 - 1)
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


class _Table(NamedTuple):
    """A chunk of a group. Its distinct tokens are numbered from 1, and 0 stands for any other."""

    numbers: _Array
    """For each slot."""
    tokens: _Array
    slots: _Array
    """For each number."""
    places: _Array
    """`_WORDS` vectors for each number, with a bit for each place at which its token occurs."""
    scratch: _Array
    """`_WORDS` vectors with the places that have any token, and one more for a result."""
    carries: _Array
    """For each token of the texts, the horizontal differences that pass from chunk to chunk."""

    @classmethod
    def empty(cls, patterns: Tokens, text_tokens: int) -> _Table:
        size = min(LANES * _CHUNK, len(patterns.values)) + 1
        has_carries = np.diff(patterns.splits).max() > _CHUNK
        return cls(
            np.zeros(_SLOTS, np.uint16),
            np.zeros(size, np.int64),
            np.zeros(size, np.uint16),
            np.zeros((size * _WORDS, LANES), np.uint64),
            np.zeros((_WORDS + 1, LANES), np.uint64),
            np.empty((text_tokens * has_carries, LANES), np.uint8),
        )


def all_pairs(patterns: Tokens, texts: Tokens, out: _Array, strides: tuple[int, int]) -> None:
    """Write the distance of pattern i from text j to ``out[i * strides[0] + j * strides[1]]``."""
    order, sides = np.argsort(-np.diff(patterns.splits)), (_side(patterns), _side(texts))
    groups = np.pad(order, (0, -len(order) % LANES), constant_values=-1).reshape(-1, LANES)
    jobs = 1 if (cores := core_count()) == 1 else cores * _JOBS_PER_CORE
    bands = min(jobs, len(groups))

    def run(job: tuple[int, tuple[int, int]]) -> None:
        band, (first, stop) = job
        table = _Table.empty(patterns, texts.splits[stop] - texts.splits[first])
        for group in groups[band::bands]:
            _compare(*sides, table, out, strides, group[group >= 0], first, stop)

    runs = row_shares(texts.splits, len(patterns.values) // LANES, -(-jobs // bands))
    on_all_cores(run, list(itertools.product(range(bands), runs)))


def row_pairs(x: Tokens, y: Tokens, out: _Array) -> None:
    """Fill `out[i]` for row i of `x` and of `y`."""
    longest, rows = np.diff(y.splits).max(), np.arange(len(x))

    def run(first: int, stop: int) -> None:
        _row_pairs(_side(x), _side(y), _Table.empty(x, longest), out, rows[first:stop])

    share_rows(run, x.splits + y.splits, 8)


def last_cells(reference: Tokens, hypothesis: Tokens, out: _Array) -> None:
    """Write the last cell of each pair's table that counts errors."""
    run = functools.partial(_last_cells, _side(reference), _side(hypothesis), out)
    share_rows(run, reference.splits + hypothesis.splits, 16)


def _side(rows: Tokens) -> _Side:
    return read_only(rows.values), read_only(rows.splits)


@jit.kernel(_nrt=False)
def _row_pairs(x: _Side, y: _Side, table: _Table, out: _Array, rows: _Array) -> None:
    for at, row in enumerate(rows):
        _compare(x, y, table, out, (np.int64(1), np.int64(0)), rows[at : at + 1], row, row + 1)


@jit.kernel(_nrt=False)
def _compare(
    patterns: _Side,
    texts: _Side,
    table: _Table,
    out: _Array,
    strides: tuple[int, int],
    group: _Array,
    first: int,
    stop: int,
) -> None:
    """Compare a group, longest pattern first, with the texts from `first` to `stop`."""
    values, splits = texts
    longest = patterns[1][group[0] + 1] - patterns[1][group[0]]
    for start in range(0, max(longest, 1), _CHUNK):
        count, size = _fill(table, patterns, group, start), min(longest - start, _CHUNK)
        for row in range(first, stop):
            text, carries = values[splits[row] : splits[row + 1]], splits[row] - splits[first]
            rise = _rise(table, size, text, carries, start > 0, start + size < longest)
            store(table.scratch, _WORDS, rise)
            for lane, pattern in enumerate(group):
                at = np.uintp(pattern * strides[0] + row * strides[1])
                out[at] = (out[at] if start else len(text)) + np.int64(table.scratch[_WORDS, lane])
        for number in range(1, count + 1):
            table.numbers[table.slots[number]] = 0


@helper
def _slot_of(table: _Table, token: int) -> Any:
    """Return the slot that has a token, or else a free one."""
    slot = np.uint64(token) * _GOLDEN_RATIO >> np.uint64(64 - _SLOT_BITS)
    while table.numbers[slot] and table.tokens[table.numbers[slot]] != token:
        slot = (slot + _ONE) & np.uint64(_SLOTS - 1)
    return slot


@helper
def _fill(table: _Table, patterns: _Side, group: _Array, start: int) -> int:
    """Enter the chunk from `start` on of each pattern. Return the number of distinct tokens."""
    (values, splits), count, zero = patterns, 0, splat(0, table.places)
    for word in range(_WORDS):
        store(table.scratch, word, zero)
    for lane, pattern in enumerate(group):
        for at, token in enumerate(values[splits[pattern] : splits[pattern + 1]][start:][:_CHUNK]):
            slot, bit = _slot_of(table, token), _ONE << np.uint64(at % 64)
            if not table.numbers[slot]:
                count += 1
                table.numbers[slot], table.tokens[count], table.slots[count] = count, token, slot
                for word in range(_WORDS):
                    store(table.places, count * _WORDS + word, zero)
            table.places[table.numbers[slot] * _WORDS + at // 64, lane] |= bit
            table.scratch[at // 64, lane] |= bit
    return count


@helper
def _rise(
    table: _Table, size: int, text: _Array, carries: int, reads_carry: bool, writes_carry: bool
) -> Any:
    """Return by how much the last column rises over a chunk, of at most `size` tokens.

    The text's entries in ``table.carries`` start at `carries`.
    """
    places, zero, one = table.places, splat(0, table.places), splat(1, table.places)
    word0 = word1 = word2 = word3 = splat(_ALL, places), zero
    for at, token in enumerate(text):
        own, carry = table.numbers[_slot_of(table, token)] * _WORDS, (one, zero)
        if reads_carry:
            entering = converted(load(table.carries, carries + at), places)
            carry = entering & one, entering >> one
        word0, carry = _advance(word0, load(places, own), carry)
        if size > 64:
            word1, carry = _advance(word1, load(places, own + 1), carry)
        if size > 128:
            word2, carry = _advance(word2, load(places, own + 2), carry)
        if size > 192:
            word3, carry = _advance(word3, load(places, own + 3), carry)
        if writes_carry:
            store(table.carries, carries + at, converted(carry[0] | carry[1] << one, table.carries))
    low = _net(word0, load(table.scratch, 0)) + _net(word1, load(table.scratch, 1))
    if size <= 128:
        return low
    return low + _net(word2, load(table.scratch, 2)) + _net(word3, load(table.scratch, 3))


@helper
def _advance(word: Any, equal: Any, carry: Any) -> Any:
    """Move a word's vertical rises and falls on by one token of the text.

    `carry` is the horizontal gain and drop above the word. Returns the word, and those below it.
    """
    (rises, falls), equal = word, equal | carry[1]
    one, top, every = splat(1, equal), splat(63, equal), splat(_ALL, equal)
    same = (((equal & rises) + rises) ^ rises) | equal | falls
    gains, drops = falls | (same | rises) ^ every, same & rises
    shifted = gains << one | carry[0]
    word = drops << one | carry[1] | (same | shifted) ^ every, shifted & same
    return word, (gains >> top, drops >> top)


@helper
def _net(word: Any, real: Any) -> Any:
    return count_ones(word[0] & real) - count_ones(word[1] & real)


@jit.kernel()
def _last_cells(reference: _Side, hypothesis: _Side, out: _Array, first: int, stop: int) -> None:
    cells = np.empty(reference[1][stop] - reference[1][first], np.int64)
    for pair in range(first, stop):
        x = reference[0][reference[1][pair] : reference[1][pair + 1]]
        y = hypothesis[0][hypothesis[1][pair] : hypothesis[1][pair + 1]]
        for i in range(len(x)):
            cells[i] = (i + 1) * ERROR
        up = len(x) * ERROR
        for j in range(len(y)):
            diagonal, up = j * ERROR, (j + 1) * ERROR
            for i in range(len(x)):
                paired = diagonal + 2 * STEP + (x[i] != y[j]) * (ERROR + 1)
                diagonal = cells[i]
                cells[i] = up = min(cells[i] + ERROR, paired, up + ERROR + STEP) & ~(3 * STEP)
        out[pair] = up
