"""Row operations on the GPU."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from distrag.device import Array, Kernel, KernelTemplate, namespace
from distrag.kernels.gather import splits_to_ids
from distrag.kernels.spans import WARP, launch_warps

_SOURCE = Path(__file__).with_name("reduce.cu")
_REDUCE = KernelTemplate(_SOURCE, "reduce")
_SCAN = KernelTemplate(_SOURCE, "scan")

_MIN_VALUES_PER_TILE = 2048
_MIN_FRAMES_PER_TILE = 256
_MAX_WARPS = 1 << 15  # a single warp merges the partial results of a row that spans them all
_LARGEST_STATE_BYTES = 16


def reduce(
    operation: str,
    frames: Array,
    splits: Array,
    worst: Any,
    origins: Array | None,
    accumulator: np.dtype[Any],
    out: Array,
    extra: Array | None,
) -> None:
    """Run one of the operations in reduce.cu on each row and channel."""
    tiles = Tiles(splits, *frames.shape)
    arguments = {"frames": frames, "worst": worst, "origins": origins, **tiles.scratch()}
    for is_second in (False, True)[: tiles.count]:  # a single tile needs no second launch
        kernel = _reducer(operation, frames.dtype, accumulator, out.dtype, tiles.width, is_second)
        tiles.launch(kernel, **arguments, out=out, extra=extra)


def cumsum(frames: Array, splits: Array, accumulator: np.dtype[Any], out: Array) -> None:
    """Write the running sum of each row and channel."""
    tiles = Tiles(splits, *frames.shape)
    arguments = {"frames": frames, **tiles.scratch()}
    tiles.launch(
        _reducer("Sum", frames.dtype, accumulator, out.dtype, tiles.width, is_second=False),
        **arguments,
        worst=0,
        origins=None,
        out=namespace(out).empty((len(splits) - 1, frames.shape[1]), out.dtype),
        extra=None,
    )
    kernel = _SCAN(T=frames.dtype, Acc=accumulator, Out=out.dtype, WIDTH=tiles.width)
    tiles.launch(kernel, **arguments, out=out)


def argsort(keys: Array, splits: Array) -> Array:
    """Return the positions in `keys` that sort each row, stably. One radix sort does all rows."""
    xp, rows = namespace(keys), splits_to_ids(splits, len(keys)).view(np.uint64)
    if keys.itemsize <= 4 and len(splits) <= 2**32:
        return xp.argsort(rows << np.uint64(32) | keys, kind="stable")
    order = xp.argsort(keys, kind="stable")
    return order[xp.argsort(rows[order], kind="stable")]


def instances() -> Iterator[Kernel]:
    """Yield kernels that between them take every branch of the source."""
    for operation, width, *names in [
        ("Sum", 1, "f4", "f8", "f4"),
        ("Sum", 4, "u1", "i8", "i8"),
        ("Squares", 1, "f4", "f8", "f8"),
        ("Max", 1, "i2", "i8", "i2"),
        ("Min", 32, "f8", "i8", "f8"),
        ("ArgMax", 1, "f4", "i8", "f4"),
        ("ArgMin", 2, "u8", "i8", "u8"),
        ("Moments", 32, "i4", "f8", "f8"),
        ("LogSumExp", 16, "f4", "f8", "f8"),
    ]:
        dtype, accumulator, out = map(np.dtype, names)
        for is_second in (False, True):
            yield _reducer(operation, dtype, accumulator, out, width, is_second)
        if operation == "Sum":
            yield _SCAN(T=dtype, Acc=accumulator, Out=out, WIDTH=width)


def _reducer(
    operation: str,
    dtype: np.dtype[Any],
    accumulator: np.dtype[Any],
    out: np.dtype[Any],
    width: int,
    is_second: bool,
) -> Kernel:
    return _REDUCE(
        Operation=operation, T=dtype, Acc=accumulator, Out=out, WIDTH=width, SECOND=is_second
    )


class Tiles:
    """The division of frames and row ends into equal tiles of work, as tiles.cuh describes."""

    def __init__(self, splits: Array, frames: int, channels: int) -> None:
        self.width = width = min(1 << (channels - 1).bit_length(), WARP)
        self._groups, positions = -(-channels // width), frames + len(splits) - 1
        size = max(
            _MIN_VALUES_PER_TILE // width,
            _MIN_FRAMES_PER_TILE,
            min(positions * self._groups // _MAX_WARPS, 1 << 24),
        )
        self.count = -(-positions // size)
        self._arguments = {
            "splits": splits,
            "rows": len(splits) - 1,
            "channels": channels,
            "tile_size": size,
            "tiles": self.count,
        }

    def scratch(self) -> dict[str, Array]:
        """Return the arguments that carry a reduction from its first launch to its second."""
        xp, channels = namespace(self._arguments["splits"]), self._arguments["channels"]
        return {
            "partials": xp.empty((2, self.count, channels, _LARGEST_STATE_BYTES), np.uint8),
            "first_rows": xp.empty(self.count, np.int64),
        }

    def launch(self, kernel: Kernel, **arguments: Any) -> None:
        """Launch a warp for each tile and group of channels."""
        launch_warps(kernel, self.count * self._groups, **self._arguments, **arguments)
