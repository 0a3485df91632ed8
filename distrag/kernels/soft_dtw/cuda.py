"""Soft-DTW and its gradients on the GPU."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from distrag.device import Array, Kernel, KernelTemplate, working_bytes
from distrag.kernels.soft_dtw import Allocate, Problem
from distrag.kernels.spans import WARP

_LOCAL_COSTS, _GRADIENTS = (
    KernelTemplate(Path(__file__).with_name("tiles.cu"), name)
    for name in ("local_costs", "gradients")
)
_PASSES = KernelTemplate(Path(__file__).with_name("table.cu"), "passes")

_TILE, _THREADS, _SIDE = 64, 256, 16  # as in tiles.cu
_MAX_STRIP = 512  # as in table.cu
_MAX_SPAN_BYTES = 20  # a thread's channels of one frame, in the kernel for gradients


def values_and_gradients(
    x: Array,
    y: Array,
    lengths: Array | None,
    problem: Problem,
    results: tuple[Array, Array, Array],
    allocate: Allocate,
) -> None:
    """Fill the results, for as many pairs at a time as have tables that fit the working memory."""
    (pairs, x_frames, channels), y_frames, dtype = x.shape, y.shape[1], x.dtype
    table, has_gradients = problem.band * x_frames, bool(results[1].size or results[2].size)
    count = min(max(working_bytes("cuda") // (table * x.itemsize), 1), pairs)
    edges, extents, cells, lefts = _carved(
        allocate,
        (count * y_frames, np.dtype(np.float64)),
        (count * x_frames * 2, np.dtype(np.int32)),
        (count * table, dtype),
        (count * table * has_gradients, dtype),
    )
    tiles, width = [-(-frames // _TILE) for frames in (x_frames, y_frames)], _width(channels, dtype)
    met = min(-(-problem.band // _TILE) + 2, tiles[1])
    for first in range(0, pairs, count):
        own, size = slice(first, first + count), min(count, pairs - first)
        shape = {"x_frames": x_frames, "y_frames": y_frames, "pairs": size, "problem": problem}
        shape["lengths"] = None if lengths is None else lengths[own]
        frames = {"x": x[own], "y": y[own], "channels": channels, **shape}
        _LOCAL_COSTS(T=dtype).launch(
            size * tiles[0] * met, _THREADS // 2, **frames, y_tiles=met, costs=cells
        )
        _PASSES(T=dtype).launch(
            size,
            min(x_frames + -x_frames % WARP, _MAX_STRIP),
            **shape,
            cells=cells,
            lefts=lefts if has_gradients else None,
            edges=edges,
            extents=extents,
            values=results[0][own],
        )
        for of_y, out in zip((False, True), results[1:], strict=True):
            if out.size:
                _GRADIENTS(T=dtype, OF_Y=of_y, WIDTH=width).launch(
                    size * tiles[of_y] * -(-channels // width),
                    _THREADS,
                    **frames,
                    alignment=cells,
                    extents=extents,
                    out=out[own],
                )


def _carved(allocate: Allocate, *arrays: tuple[int, np.dtype[Any]]) -> Iterator[Array]:
    """Yield arrays of some sizes and types, from one allocation. Each keeps the next aligned."""
    memory, start = allocate(sum(size * dtype.itemsize for size, dtype in arrays)), 0
    for size, dtype in arrays:
        yield memory[start : (start := start + size * dtype.itemsize)].view(dtype)


def instances() -> Iterator[Kernel]:
    """Yield kernels that together cover every branch of the CUDA source, for compile checks."""
    for dtype, of_y in (np.dtype(np.float32), False), (np.dtype(np.float64), True):
        yield from (_LOCAL_COSTS(T=dtype), _PASSES(T=dtype))
        yield _GRADIENTS(T=dtype, OF_Y=of_y, WIDTH=_width(80, dtype))


def _width(channels: int, dtype: np.dtype[Any]) -> int:
    """Return the number of channels for each block, so that few of them are padding."""
    spans = -(-channels // _SIDE)
    slices = -(-spans // (_MAX_SPAN_BYTES // dtype.itemsize))
    return _SIDE * -(-spans // slices)
