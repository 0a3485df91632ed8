"""Distance profiles on the GPU. `cpu.py` has the same functions for the CPU."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.device import Array, Kernel, KernelTemplate, namespace, working_bytes
from distrag.kernels.dtw import tensor_cores
from distrag.kernels.dtw.cuda_walk import busy_warps
from distrag.kernels.dtw.sequences import METRICS, Sequences
from distrag.kernels.spans import WARP, launch_warps

_WARPED = KernelTemplate(Path(__file__).with_name("warped.cu"), "warped")
_STANDARDIZED = KernelTemplate(Path(__file__).with_name("standardized.cu"), "standardized")
_MINIMA = KernelTemplate(Path(__file__).with_name("minima.cu"), "minima")

_THREADS = 128
# The (K, R) of warped.cu. The key is the dtype's size, and whether there is just one channel.
_TILES = {(4, True): (16, 4), (8, True): (8, 2), (4, False): (4, 8), (8, False): (4, 4)}
_STRIP_FRAMES = 8  # the K of standardized.cu
_PIECES_PER_WARP = 4  # so that few warps idle while the last pieces finish
_MIN_PIECE_FRAMES = 512


def piece_count(x: Sequences, frames: int, run_up: int, is_warped: bool) -> int:
    """Return how many pieces each query needs to keep the whole GPU busy."""
    wanted = -(-_PIECES_PER_WARP * busy_warps() // len(x))
    wanted = tensor_cores.pieces_wanted(x) if is_warped and x.on_tensor_cores else wanted
    return max(min(wanted, frames // max(run_up, _MIN_PIECE_FRAMES)), 1)


def warped(
    x: Sequences, y: Sequences, pieces: NDArray[Any], limit_slope: bool, sums: Array, starts: Any
) -> None:
    """Write each piece's part of a profile to `sums`, and the matches' `starts` unless None."""
    if x.on_tensor_cores:
        tensor_cores.profiles(x, y, pieces, limit_slope, sums, starts)
        return
    kernel = _warped(sums.dtype, x.metric, x.channels == 1, limit_slope, starts is not None)
    warps, rows = _THREADS // WARP, int(x.lengths.max()) + 1
    edges = (warps, 2, rows, 4)
    blocks = _blocks(-(-len(pieces) // warps), int(np.prod(edges)) * sums.itemsize)
    # The longest go first, so that none is still running after all others are done.
    pieces = pieces[np.argsort(x.lengths[pieces["query"]] * (pieces["first"] - pieces["stop"]))]
    kernel.launch(
        blocks,
        _THREADS,
        **_shared_arguments(x, y, pieces),
        edges=namespace(sums).empty((blocks, *edges), sums.dtype),
        edge_rows=rows,
        sums=sums,
        starts=starts,
    )


def standardized(
    x: Sequences, y: Sequences, pieces: NDArray[Any], limits: NDArray[Any], sums: Array
) -> None:
    """Write each piece's part of a profile of z-normalised spans to `sums`."""
    xp, kernel = namespace(sums), _standardized(sums.dtype, x.metric, x.channels == 1)
    own = {
        "edges": (int(x.lengths.max()), sums.dtype),
        "moments": (3 * x.channels, np.dtype(np.float64)),
        "scores": (_STRIP_FRAMES * x.channels, sums.dtype),
    }
    block_bytes = _THREADS * sum(size * dtype.itemsize for size, dtype in own.values())
    blocks = _blocks(min(len(pieces), kernel.resident_blocks(_THREADS)), block_bytes)
    kernel.launch(
        blocks,
        _THREADS,
        **_shared_arguments(x, y, pieces),
        radii=xp.asarray(x.lengths if x.radii is None else x.radii, np.int64),
        limits=xp.asarray(limits),
        **{name: xp.empty(blocks * _THREADS * size, dtype) for name, (size, dtype) in own.items()},
        sums=sums,
    )


def minima(matrix: Array, cuts: NDArray[np.int64], starts: Any) -> tuple[Array, Array]:
    """Return the result of `least_in_parts`. The last of the `cuts` is the matrix's width."""
    xp, shape = namespace(matrix), (len(matrix), len(cuts) - 1)
    out, columns = xp.empty(shape, matrix.dtype), xp.empty(shape, np.int64)
    parts = {"height": shape[0], "cuts": xp.asarray(cuts), "parts": shape[1]}
    kernel = _MINIMA(T=matrix.dtype)
    launch_warps(kernel, out.size, matrix=matrix, starts=starts, **parts, out=out, columns=columns)
    return out, columns


def instances() -> Iterator[Kernel]:
    """Yield kernels that together cover every branch of the CUDA source, for compile checks."""
    metrics, flags = itertools.cycle(METRICS), list(itertools.product((True, False), repeat=2))
    for (itemsize, one_channel), (limit_slope, with_starts) in zip(_TILES, flags, strict=True):
        dtype = np.dtype(f"f{itemsize}")
        yield _warped(dtype, next(metrics), one_channel, limit_slope, not with_starts)
        yield _warped(dtype, next(metrics), one_channel, not limit_slope, with_starts)
        yield _MINIMA(T=dtype)
        yield _standardized(dtype, next(metrics), one_channel)


def _warped(
    dtype: np.dtype[Any], metric: str, one_channel: bool, limit_slope: bool, with_starts: bool
) -> Kernel:
    k, r = _TILES[dtype.itemsize, one_channel]
    flags = {"ONE_CHANNEL": one_channel, "LIMITED": limit_slope, "STARTS": with_starts}
    return _WARPED(T=dtype, Cost=metric.capitalize(), K=k, R=r, **flags)


def _standardized(dtype: np.dtype[Any], metric: str, one_channel: bool) -> Kernel:
    cost = metric.capitalize()
    return _STANDARDIZED(T=dtype, Cost=cost, K=_STRIP_FRAMES, ONE_CHANNEL=one_channel)


def _blocks(wanted: int, block_bytes: int) -> int:
    """Return how many blocks to launch, if each needs so much memory of its own."""
    return min(wanted, max(working_bytes("cuda") // block_bytes, 1))


def _shared_arguments(x: Sequences, y: Sequences, pieces: NDArray[Any]) -> dict[str, Any]:
    xp = namespace(x.frames)
    return {
        "x": x.frames,
        "x_splits": x.splits_on_device,
        "y": y.by_channel,
        "y_frames": len(y.frames),
        "channels": x.channels,
        "walls": y.walls_on_device,
        "wall_count": len(y.walls),
        "pieces": xp.asarray(pieces.view(np.int64)),
        "piece_count": len(pieces),
    }
