"""Speech features on the GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from distrag.device import Array, Kernel, KernelTemplate, empty, namespace, working_bytes
from distrag.kernels.features import LEAST_ENERGY, Filters, Framing, transform_size
from distrag.kernels.gather import splits_to_ids
from distrag.kernels.spans import WARP, launch_warps

_CUT_FRAMES, _APPLY_FILTERS = (
    KernelTemplate(Path(__file__).with_name("filterbank.cu"), name)
    for name in ("cut_frames", "apply_filters")
)
_CORRELATE = KernelTemplate(Path(__file__).with_name("correlate.cu"), "correlate")

_MAX_BLOCK_BYTES = 1 << 28
_FLOAT32, _INT32 = np.dtype(np.float32), np.dtype(np.int32)


def in_blocks(run: Callable[[int, int, Array], None], total: int, size: int) -> None:
    """Call ``run(first, stop, frames)`` for blocks of frames, with room for `size` values each."""
    count = max(min(working_bytes("cuda"), _MAX_BLOCK_BYTES) // (size * _FLOAT32.itemsize), 1)
    for first in range(0, total, count):
        stop = min(first + count, total)
        # cuFFT needs a plan for each number of frames, so those are rounded up to a few.
        run(first, stop, empty((transform_size(stop - first), size), _FLOAT32, "cuda"))


def cut_frames(
    samples: Array,
    splits: Array,
    frame_splits: Array,
    rows: Array,
    first: int,
    framing: Framing,
    window: Array,
    frames: Array,
    energies: Array,
) -> None:
    """Fill `frames` with the windowed frames from number `first` on, and note their energies."""
    frames[len(energies) :] = 0
    launch_warps(
        _CUT_FRAMES(DITHERS=bool(framing.dither)),
        len(energies),
        samples=samples,
        splits=splits,
        frame_splits=frame_splits,
        rows=rows,
        first=first,
        count=len(energies),
        framing=framing,
        window=window,
        size=len(window),
        padded_size=frames.shape[1],
        frames=frames,
        energies=energies,
    )


def transform(frames: Array) -> Array:
    """Return each frame's spectrum."""
    return namespace(frames).fft.rfft(frames)


def apply_filters(spectra: Array, filters: Filters, out: Array) -> None:
    """Fill `out` with the logarithm of each frame's power in each filter."""
    launch_warps(
        _APPLY_FILTERS(Index=_INT32),
        -(-out.size // WARP),
        spectra=spectra.view(np.float32),
        bins=spectra.shape[1],
        **filters._asdict(),
        filters=out.shape[1],
        values=out.size,
        least=LEAST_ENERGY,
        out=out,
    )


def correlate(frames: Array, splits: Array, taps: Array, out: Array) -> None:
    """Fill ``out[frame, i]`` with the sum of the frames around it, weighted by ``taps[i]``."""
    launch_warps(
        _CORRELATE(T=frames.dtype),
        -(-frames.size // WARP),
        frames=frames,
        count=len(frames),
        channels=frames.shape[1],
        splits=splits,
        rows=splits_to_ids(splits, len(frames)),
        taps=taps,
        orders=len(taps),
        width=taps.shape[1],
        out=out,
    )


def instances() -> Iterator[Kernel]:
    """Yield kernels that together cover every branch of the CUDA source, for compile checks."""
    yield from (_CUT_FRAMES(DITHERS=dithers) for dithers in (False, True))
    yield _APPLY_FILTERS(Index=_INT32)
    yield _CORRELATE(T=_FLOAT32)
