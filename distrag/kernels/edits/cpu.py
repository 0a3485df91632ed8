"""Levenshtein distances and error counts on the CPU."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic
from numpy.typing import NDArray

from distrag.device import core_count, on_all_cores
from distrag.kernels.edits import ERROR, STEP, Tokens
from distrag.kernels.host import read_only, row_shares, share_rows
from distrag.kernels.lanes import allocating_helper, helper

_Array = NDArray[Any]
_Side = tuple[_Array, _Array]  # values and splits

_WORDS, _SLOT_BITS = 4, 10
_CHUNK, _SLOTS = 64 * _WORDS, 1 << _SLOT_BITS
_JOBS_PER_CORE = 4
_ZERO, _ONE, _TOP, _ALL = map(np.uint64, (0, 1, 63, 2**64 - 1))
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def all_pairs(patterns: Tokens, texts: Tokens, out: _Array, strides: tuple[int, int]) -> None:
    """Write the distance of pattern i from text j to ``out[i * strides[0] + j * strides[1]]``."""
    jobs = 1 if (cores := core_count()) == 1 else cores * _JOBS_PER_CORE
    bands = row_shares(patterns.splits, len(texts.values), min(jobs, len(patterns)))
    runs = row_shares(texts.splits, len(patterns.values), -(-jobs // len(bands)))
    run = functools.partial(_all_pairs, _side(patterns), _side(texts), out, strides)
    on_all_cores(lambda job: run(*job), list(itertools.product(bands, runs)))


def row_pairs(x: Tokens, y: Tokens, out: _Array) -> None:
    """Fill `out[i]` for row i of `x` and of `y`."""
    share_rows(functools.partial(_row_pairs, _side(x), _side(y), out), x.splits + y.splits, 8)


def last_cells(reference: Tokens, hypothesis: Tokens, out: _Array) -> None:
    """Write the last cell of each pair's table that counts errors."""
    run = functools.partial(_last_cells, _side(reference), _side(hypothesis), out)
    share_rows(run, reference.splits + hypothesis.splits, 16)


def _side(rows: Tokens) -> _Side:
    return read_only(rows.values), read_only(rows.splits)


@numba.njit(nogil=True, cache=True)
def _all_pairs(
    patterns: _Side,
    texts: _Side,
    out: _Array,
    strides: tuple[int, int],
    band: tuple[int, int],
    run: tuple[int, int],
) -> None:
    (values, splits), own = patterns, texts[1][run[0] : run[1] + 1]
    table, distances = _empty_table(own[-1] - own[0]), np.empty(len(own) - 1)
    for i in range(*band):
        _compare(values[splits[i] : splits[i + 1]], texts[0], own, table, distances)
        for j in range(*run):
            out[i * strides[0] + j * strides[1]] = distances[j - run[0]]


@numba.njit(nogil=True, cache=True)
def _row_pairs(x: _Side, y: _Side, out: _Array, first: int, stop: int) -> None:
    table = _empty_table(y[1][stop] - y[1][first])
    for i in range(first, stop):
        _compare(x[0][x[1][i] : x[1][i + 1]], y[0], y[1][i : i + 2], table, out[i : i + 1])


@allocating_helper
def _empty_table(text_tokens: int) -> tuple[_Array, ...]:
    """Return each slot's token and its places, the slots in use, and the carries between chunks.

    A slot is free if it has no places. Then its token is that of no text.
    """
    tokens, places = np.zeros(_SLOTS, np.int64), np.zeros((_SLOTS, _WORDS + 1), np.uint64)
    return tokens, places, np.empty(_CHUNK, np.uintp), np.empty(text_tokens, np.uint8)


@helper
def _slot_of(token: int, tokens: _Array, places: _Array) -> Any:
    """Return the slot that has a token, or else a free one."""
    slot = np.uint64(token) * _GOLDEN_RATIO >> np.uint64(64 - _SLOT_BITS)
    while (tokens[slot] ^ token) & np.int64(places[slot, _WORDS]):
        slot = (slot + _ONE) & np.uint64(_SLOTS - 1)
    return slot


@numba.njit(nogil=True, cache=True, _nrt=False)
def _compare(pattern: _Array, texts: _Array, splits: _Array, table: Any, out: _Array) -> None:
    """Write the distance of one pattern from each of the texts between `splits`."""
    tokens, places, used, carries = table
    for row in range(len(out)):
        out[row] = splits[row + 1] - splits[row]
    for first in range(0, len(pattern), _CHUNK):
        size = min(len(pattern) - first, _CHUNK)
        for at, token in enumerate(pattern[first : first + size]):
            used[at] = slot = _slot_of(token, tokens, places)
            tokens[slot], places[slot, _WORDS] = token, _ALL
            places[slot, at // 64] |= _ONE << np.uint64(at % 64)
        ends = first > 0, first + size < len(pattern)
        for row in range(len(out)):
            text = texts[splits[row] : splits[row + 1]]
            out[row] += _rise(size, text, tokens, places, carries[splits[row] - splits[0] :], *ends)
        for slot in used[:size]:
            for word in range(_WORDS + 1):
                places[slot, word] = 0


@helper
def _rise(
    size: int,
    text: _Array,
    tokens: _Array,
    places: _Array,
    carries: _Array,
    reads_carry: bool,
    writes_carry: bool,
) -> Any:
    """Return by how much the table's last column rises over a chunk of `size` tokens."""
    word0 = word1 = word2 = word3 = _ALL, _ZERO
    for at in range(len(text)):
        slot, entering = _slot_of(text[at], tokens, places), carries[at] if reads_carry else _ONE
        word0, carry = _advance(word0, places[slot, 0], (entering & _ONE, entering >> _ONE))
        if size > 64:
            word1, carry = _advance(word1, places[slot, 1], carry)
        if size > 128:
            word2, carry = _advance(word2, places[slot, 2], carry)
        if size > 192:
            word3, carry = _advance(word3, places[slot, 3], carry)
        if writes_carry:
            carries[at] = carry[0] | carry[1] << _ONE
    total = 0
    for number, (rises, falls) in enumerate((word0, word1, word2, word3)):
        if size > 64 * number:
            unreal = np.uint64(max(64 * (number + 1) - size, 0))
            total += _count_ones(rises << unreal) - _count_ones(falls << unreal)
    return total


@helper
def _advance(word: Any, equal: Any, carry: Any) -> Any:
    """Move a word's vertical rises and falls on by one token of the text.

    `carry` is the horizontal gain and drop above the word. Returns the word, and those below it.
    """
    (rises, falls), equal = word, equal | carry[1]
    same = (((equal & rises) + rises) ^ rises) | equal | falls
    gains, drops = falls | ~(same | rises), same & rises
    shifted = gains << _ONE | carry[0]
    word = drops << _ONE | carry[1] | ~(same | shifted), shifted & same
    return word, (gains >> _TOP, drops >> _TOP)


@intrinsic
def _count_ones(_: Any, bits: Any) -> Any:
    return numba.int64(bits), lambda _, builder, __, arguments: builder.ctpop(*arguments)


@numba.njit(nogil=True, cache=True)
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
