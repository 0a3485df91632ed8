"""Row operations on the GPU."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from distrag.device import Array, Kernel, KernelTemplate, namespace
from distrag.kernels.segments import cuda_sort
from distrag.kernels.segments.cuda_sort import argsort, select, sort  # noqa: F401
from distrag.kernels.spans import WARP, WIDEST_LOAD, launch_warps

_SOURCE = Path(__file__).with_name("reduce.cu")
_REDUCE = KernelTemplate(_SOURCE, "reduce")
_SCAN = KernelTemplate(_SOURCE, "scan")
_STANDARDIZE = KernelTemplate(_SOURCE.with_name("standardize.cu"), "standardize")

_THREADS, _CHANNELS_IN_A_BLOCK = 256, 16  # standardize.cu has room for that many channels
_VALUES_IN_A_BLOCK = 2048, 1 << 16  # the least on average, and the most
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


def standardized(frames: Array, splits: Array, scale: bool) -> Array | None:
    """Standardize float32 rows that each keep a block busy, and yet fit in the cache."""
    xp, rows, (count, channels) = namespace(frames), len(splits) - 1, frames.shape
    if frames.dtype != np.float32 or not frames._c_contiguous or not frames.size:
        return None
    pack = 4 if channels % 4 == frames.data.ptr % WIDEST_LOAD == 0 else 1
    group = min(1 << (channels - 1).bit_length(), _CHANNELS_IN_A_BLOCK)
    least, longest = (values // group for values in _VALUES_IN_A_BLOCK)
    if not least * rows <= count <= longest * rows:
        return None
    out = xp.empty(frames.shape, np.float32)
    _STANDARDIZE(THREADS=_THREADS, N=pack).launch(
        rows * -(-channels // group),
        _THREADS,
        frames=frames,
        splits=xp.ascontiguousarray(splits),
        rows=rows,
        channels=channels,
        width=group // pack,
        longest=longest,
        scales=scale,
        out=out,
    )
    # Asked first, the GPU would sit idle while the host waits for the answer.
    return out if (splits[1:] - splits[:-1]).max() <= longest else None


def instances() -> Iterator[Kernel]:
    """Yield kernels that between them take every branch of the source."""
    yield from cuda_sort.instances()
    yield from (_STANDARDIZE(THREADS=_THREADS, N=pack) for pack in (1, 4))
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
