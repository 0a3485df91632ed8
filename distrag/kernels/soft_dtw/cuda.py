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
    lengths: Array,
    problem: Problem,
    results: tuple[Array, Array, Array],
    allocate: Allocate,
) -> None:
    """Fill the results, for as many pairs at a time as have tables that fit the working memory."""
    table, tables = problem.band * x.shape[1], 2 if results[1].size or results[2].size else 1
    count = min(max(working_bytes("cuda") // (table * x.itemsize), 1), len(x))
    cells, *lefts = (allocate(count * table * x.itemsize).view(x.dtype) for _ in range(tables))
    edges = allocate(count * y.shape[1] * 8).view(np.float64)
    for first in range(0, len(x), count):
        own = slice(first, first + count)
        values, *gradients = (result[own] for result in results)
        shape = {"x_frames": x.shape[1], "y_frames": y.shape[1], "lengths": lengths[own]}
        shape |= {"pairs": len(values), "problem": problem}
        frames = {"x": x[own], "y": y[own], "channels": x.shape[2], **shape}
        x_tiles, y_tiles = (-(-side.shape[1] // _TILE) for side in (x, y))
        _LOCAL_COSTS(T=x.dtype).launch(
            len(values) * x_tiles * y_tiles, _THREADS, **frames, costs=cells
        )
        _PASSES(T=x.dtype).launch(
            len(values),
            min(x.shape[1] + -x.shape[1] % WARP, _MAX_STRIP),
            **shape,
            cells=cells,
            lefts=lefts[0] if lefts else None,
            edges=edges,
            values=values,
        )
        for of_y, out, tiles in zip((False, True), gradients, (x_tiles, y_tiles), strict=True):
            if out.size:
                width = _width(x.shape[2], x.dtype)
                blocks = len(values) * tiles * -(-x.shape[2] // width)
                kernel = _GRADIENTS(T=x.dtype, OF_Y=of_y, WIDTH=width)
                kernel.launch(blocks, _THREADS, **frames, alignment=cells, out=out)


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
