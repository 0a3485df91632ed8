"""Distances between dense vectors on the GPU."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from distrag.device import Array, Kernel, KernelTemplate, multiprocessors
from distrag.kernels.dtw.sequences import Sequences
from distrag.kernels.spans import WARP, launch_warps
from distrag.kernels.top_k import Lists
from distrag.kernels.vectors import panels_of

_COMPARE, _ROW_PAIRS = (
    KernelTemplate(Path(__file__).with_name("distances.cu"), name)
    for name in ("compare", "row_pairs")
)

_TILE = 256  # as in distances.cu
_QUERY_BYTES = 32  # A warp's queries have this many in each channel, so its sums take 64 registers.
_WARPS = 8
_ITEMS_PER_MULTIPROCESSOR = 8


def piece_count(x: Sequences, y: Sequences) -> int:
    """Return the number of pieces of `y` that keeps the whole GPU busy."""
    wanted = _ITEMS_PER_MULTIPROCESSOR * multiprocessors()
    groups = -(-len(x) * x.frames.itemsize // (_QUERY_BYTES * _WARPS))
    return int(min(-(-wanted // groups), -(-len(y) // _TILE)))


def compare(x: Sequences, y: Sequences, out: Array, lists: Lists, root: bool) -> None:
    """Write all costs to `out` or, if that is empty, offer them or their roots to `lists`."""
    panels = panels_of(x.frames, _QUERY_BYTES // out.itemsize)
    warps = min(len(panels), _WARPS)
    _compare(out.dtype, x.metric, is_nearest=not out.size).launch(
        -(-len(panels) // warps) * lists.pieces,
        WARP * warps,
        x=panels,
        queries=len(x),
        y=panels_of(y.frames, _TILE),
        rows=len(y),
        channels=x.channels,
        out=out,
        lists=lists,
        root=root,
    )


def row_pairs(x: Sequences, y: Sequences, out: Array) -> None:
    """Fill `out[i]` for row i of `x` and of `y`."""
    kernel, warps = _ROW_PAIRS(T=out.dtype, Cost=x.metric.capitalize()), -(-len(x) // WARP)
    launch_warps(kernel, warps, x=x.frames, y=y.frames, rows=len(x), channels=x.channels, out=out)


def instances() -> Iterator[Kernel]:
    """Yield kernels that together cover every branch of the CUDA source, for compile checks."""
    for dtype, metric in (np.dtype(np.float32), "sqeuclidean"), (np.dtype(np.float64), "cosine"):
        yield from (_compare(dtype, metric, is_nearest) for is_nearest in (False, True))
        yield _ROW_PAIRS(T=dtype, Cost=metric.capitalize())


def _compare(dtype: np.dtype[Any], metric: str, is_nearest: bool) -> Kernel:
    queries = _QUERY_BYTES // dtype.itemsize
    return _COMPARE(T=dtype, Cost=metric.capitalize(), Q=queries, NEAREST=is_nearest)
