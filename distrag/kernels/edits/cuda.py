"""Levenshtein distances and error counts on the GPU."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from distrag.device import Array, Kernel, KernelTemplate, namespace, working_bytes
from distrag.kernels.edits import ERROR, Tokens
from distrag.kernels.gather import lengths_to_splits
from distrag.kernels.spans import launch_warps

_CHUNK = 256
_ALL_PAIRS = KernelTemplate(Path(__file__).with_name("bit_vectors.cu"), "all_pairs")(
    WORDS=_CHUNK // 32
)
_LAST_CELLS = KernelTemplate(Path(__file__).with_name("counts.cu"), "last_cells")(K=8)


def all_pairs(patterns: Tokens, texts: Tokens, out: Array, strides: tuple[int, int]) -> None:
    """Write the distance of pattern i from text j to ``out[i * strides[0] + j * strides[1]]``."""
    xp, lengths = namespace(out), np.diff(texts.splits)
    order = np.argsort(-lengths)  # A warp's texts then end together.
    offsets = lengths_to_splits(lengths[order])
    has_carries = np.diff(patterns.splits).max() > _CHUNK
    carry_size = int(offsets[min(_CHUNK, len(texts))]) if has_carries else 0
    blocks = min(
        len(patterns) * -(-len(texts) // _CHUNK),
        _ALL_PAIRS.resident_blocks(_CHUNK),
        working_bytes("cuda") // max(carry_size, 1) + 1,
    )
    _ALL_PAIRS.launch(
        blocks,
        _CHUNK,
        patterns=patterns.values,
        pattern_splits=xp.asarray(patterns.splits),
        pattern_count=len(patterns),
        texts=texts.values,
        text_splits=xp.asarray(texts.splits),
        order=xp.asarray(order),
        offsets=xp.asarray(offsets),
        text_count=len(texts),
        carries=xp.empty(blocks * carry_size, np.uint8),
        carry_size=carry_size,
        out=out,
        pattern_stride=strides[0],
        text_stride=strides[1],
    )


def row_pairs(x: Tokens, y: Tokens, out: Array) -> None:
    """Fill `out[i]` for row i of `x` and of `y`. A hash table for one text would not pay."""
    last_cells(x, y, cells := namespace(out).empty(len(x), np.int64))
    out[:] = cells // ERROR


def last_cells(reference: Tokens, hypothesis: Tokens, out: Array) -> None:
    """Write the last cell of each pair's table that counts errors."""
    xp = namespace(out)
    launch_warps(
        _LAST_CELLS,
        len(out),
        references=reference.values,
        reference_splits=xp.asarray(reference.splits),
        hypotheses=hypothesis.values,
        hypothesis_splits=xp.asarray(hypothesis.splits),
        pairs=len(out),
        edges=xp.empty_like(hypothesis.values),
        out=out,
    )


def instances() -> Iterator[Kernel]:
    """Yield every kernel, for compile checks."""
    yield from (_ALL_PAIRS, _LAST_CELLS)
