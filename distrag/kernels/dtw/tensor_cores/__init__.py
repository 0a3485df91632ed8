"""DTW on Hopper GPUs for wide frames, whose local costs come from tensor cores.

One kernel, tables.cu, serves every function, so a pair has the same value in all of them.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.device import Array, Kernel, KernelTemplate, multiprocessors, namespace, working_bytes
from distrag.kernels.dtw.cuda_walk import MOVES_TILE
from distrag.kernels.dtw.sequences import Sequences
from distrag.kernels.dtw.tensor_cores import rectangles
from distrag.kernels.dtw.tensor_cores.sides import SPLIT, Side

_TABLES = KernelTemplate(
    Path(__file__).with_name("tables.cu"), "tables", shared_bytes=220 << 10, for_hopper=True
)
_THREADS = 256
_RECTANGLES_PER_MULTIPROCESSOR = 4  # Strips then seldom wait for each other.


def all_pairs(x: Sequences, y: Sequences, out: Array) -> None:
    """Fill `out[i, j]` for every row i of `x` and j of `y`."""
    for panel in rectangles.of_all_pairs(x.row_splits, y.row_splits, x.channels, _wanted()):
        _launch("Values", x, y, panel, out=out, x_stride=len(y))


def row_pairs(x: Sequences, y: Sequences, out: Array, **table: Array) -> None:
    """Fill `out[i]` for row i of `x` and of `y`, and any `moves` and `offsets` as walk.cu does."""
    work = rectangles.of_row_pairs(x.row_splits, y.row_splits)
    if table:
        table["moves"].fill(0)
    _launch("Moves" if table else "Values", x, y, work, out=out, **table)


def profiles(
    x: Sequences, y: Sequences, pieces: NDArray[Any], limit_slope: bool, sums: Array, starts: Any
) -> None:
    """Write each piece's part of a profile to `sums`, and the matches' `starts` unless None."""
    work, offsets = rectangles.of_pieces(x.row_splits, pieces)
    goal = "LimitedProfiles" if limit_slope else "FreeProfiles"
    _launch(goal, x, y, work, offsets=namespace(sums).asarray(offsets), out=sums, starts=starts)


def pieces_wanted(x: Sequences) -> int:
    """Return how many pieces each query needs to keep the whole GPU busy."""
    return -(-_wanted() // rectangles.count_x_runs(x.row_splits))


def instances() -> Iterator[Kernel]:
    """Yield kernels that together cover every branch of the CUDA source, for compile checks."""
    yield from (SPLIT(SPLIT=True), SPLIT(SPLIT=False))
    yield _tables("sqeuclidean", True, "Values")
    yield _tables("euclidean", False, "Moves")
    yield _tables("cosine", False, "FreeProfiles")
    yield _tables("cosine", True, "LimitedProfiles")


def _wanted() -> int:
    return _RECTANGLES_PER_MULTIPROCESSOR * multiprocessors()


def _tables(metric: str, is_split: bool, goal: str) -> Kernel:
    (k, r), cost = MOVES_TILE, metric.capitalize()
    return _TABLES(Cost=cost, SPLIT=is_split, GOAL=f"Goal::{goal}", MOVES_K=k, MOVES_R=r)


def _launch(goal: str, x: Sequences, y: Sequences, work: NDArray[Any], **results: Any) -> None:
    """Compute some rectangles. `results` are the arguments that `Goal` in tables.cu names."""
    xp, is_split = namespace(x.frames), not (x.came_as_float16 and y.came_as_float16)
    kernel = _tables(x.metric, is_split, goal)
    for batch in rectangles.in_batches(work, working_bytes("cuda")):
        ordered, depth_splits, edges = rectangles.in_order(batch)
        strips = int(depth_splits[-1])
        kernel.launch(
            min(strips, kernel.resident_blocks(_THREADS)),
            _THREADS,
            x=Side.of(x, is_split=is_split, is_low_first=False),
            y=Side.of(y, is_split=is_split, is_low_first=is_split),
            has_window=x.radii is not None,
            rectangles=xp.asarray(ordered.view(np.int64)),
            depth_splits=xp.asarray(depth_splits),
            depths=len(depth_splits) - 1,
            next_item=xp.zeros(1, np.uint64),
            progress=xp.zeros(strips, np.int32),
            edges=xp.empty(edges * rectangles.EDGE_BYTES, np.uint8),
            **{"x_stride": 0, "offsets": None, "starts": None, "moves": None} | results,
        )
