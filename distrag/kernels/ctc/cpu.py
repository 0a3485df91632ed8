"""CTC forced alignment on the CPU, with a SIMD lane for each pair.

A byte of moves has two bits for the pair's blank, and two for its token. A move is the number of
states by which the path has just advanced.
"""

from __future__ import annotations

import functools
from typing import Any

import numba
import numpy as np
from numba.extending import overload
from numpy.typing import NDArray

from distrag.kernels import jit
from distrag.kernels.ctc import Lattice
from distrag.kernels.gather import lengths_to_splits
from distrag.kernels.host import read_only, share_rows
from distrag.kernels.jit import helper
from distrag.kernels.lanes import LANES, load, splat, store, where
from distrag.kernels.lanes_math import greater_of

_Array = NDArray[Any]

MAX_PAIRS = 8192


def move_bytes(pairs: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the size of one frame's moves, in windows of so many pairs."""
    return pairs + -pairs % LANES


def advance(lattice: Lattice, windows: _Array, cells: _Array, moves: _Array | None) -> None:
    """Take each window through its frames, and write its `moves` unless that is None."""
    values, halves = read_only(lattice.log_probs), _float16_values()[:0]
    if values.itemsize == 2:  # Numba has no float16
        values, halves = values.view(np.uint16), _float16_values()
    given = values, halves, read_only(lattice.tokens), lattice.blank, cells
    moves = np.empty(0, np.uint8) if moves is None else moves
    work = lengths_to_splits(windows["frames"] * windows["pairs"] + 1)
    share_rows(lambda first, stop: _advance(*given, moves, windows[first:stop]), work, 1)


@functools.cache
def _float16_values() -> _Array:
    with np.errstate(invalid="ignore"):
        return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


@jit.kernel()
def _advance(
    log_probs: _Array,
    halves: _Array,
    tokens: _Array,
    blank: int,
    cells: _Array,
    moves: _Array,
    windows: _Array,
) -> None:
    for window in windows:
        pairs = window.pairs
        # The rows: the blanks, the tokens after a first of no path, a skip's cost, and emissions.
        state, labels = np.full((4, pairs + 2 * LANES), -np.inf), np.empty(window.tokens, np.uint32)
        for pair in range(pairs):
            state[0, pair], state[1, pair + 1] = cells[window.source + pair]
        for pair in range(window.tokens):
            labels[pair] = tokens[window.token + pair]
            state[2, pair] = 0 if pair and labels[pair] != labels[pair - 1] else -np.inf
        frames = log_probs[window.frame : window.frame + window.frames]
        _run(frames, halves, labels, blank, pairs, state, moves[window.moves :])
        for pair in range(window.halo, pairs):
            cells[window.target + pair] = state[0, pair], state[1, pair + 1]


@helper
def _run(
    frames: _Array,
    halves: _Array,
    labels: _Array,
    blank: int,
    pairs: int,
    state: _Array,
    moves: _Array,
) -> None:
    """Advance a window's cells through its frames."""
    blanks, befores, owns, skip_costs, emissions = (
        state[0],
        state[1],
        state[1, 1:],
        state[2],
        state[3],
    )
    vectors, reach = -(-pairs // LANES), 0
    for pair in range(pairs):
        reach = pair if max(blanks[pair], owns[pair]) > -np.inf else reach
    for t, frame in enumerate(frames):
        # Later pairs are not yet reached. If only a path's moves are wanted, earlier ones are too
        # far from the window's end.
        high = min((reach + t + 1) // LANES + 1, vectors)
        low = max(pairs - 2 - (len(frames) - t), 0) // LANES if len(moves) else 0
        for pair in range(np.uintp(low * LANES), np.uintp(min(high * LANES, len(labels)))):
            emissions[pair] = _widened(frame[labels[pair]], halves)
        blank_emission = splat(_widened(frame[blank], halves), blanks)
        for vector in range(high - 1, low - 1, -1):
            before, own, gap = load(befores, vector), load(owns, vector), load(blanks, vector)
            skipped, nearby = before + load(skip_costs, vector), greater_of(gap, own)
            store(blanks, vector, greater_of(before, gap) + blank_emission)
            store(owns, vector, greater_of(skipped, nearby) + load(emissions, vector))
            if len(moves):
                zero = splat(0, moves)
                code = where(
                    skipped > nearby, splat(8, moves), where(gap > own, splat(4, moves), zero)
                )
                store(
                    moves, t * vectors + vector, code + where(before > gap, splat(1, moves), zero)
                )
        for vector in range(high, vectors if len(moves) else 0):
            store(moves, t * vectors + vector, splat(0, moves))


def _widened(value: Any, halves: _Array) -> Any:
    """Return a float as it is, or the float16 that has the bits of a uint16."""


@overload(_widened, inline="always", strict=False)
def _widen(value: Any, halves: Any) -> Any:
    if isinstance(value, numba.types.Float):
        return lambda value, halves: value
    return lambda value, halves: halves[value]


@jit.kernel()
def trace_back(windows: _Array, moves: _Array, ends: _Array, states: _Array) -> None:
    """Write each window's `states`, back from its entry in `ends`, and leave the state before."""
    for number, window in enumerate(windows):
        state, pitch = ends[number] - 2 * window.pair, window.pairs + -window.pairs % LANES
        for t in range(window.frames - 1, -1, -1):
            states[window.frame + t] = 2 * window.pair + state
            state -= moves[window.moves + t * pitch + state // 2] >> 2 * (state % 2) & 3
        ends[number] = 2 * window.pair + state
