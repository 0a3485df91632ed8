"""Kaldi's compression on the GPU."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distrag.device import Array, Kernel, KernelTemplate
from distrag.kernels.kaldi.layout import Layout
from distrag.kernels.spans import WARP, WARPS_PER_BLOCK, launch_warps

_FRAMES_PER_TILE = 128
_COLUMNS_PER_BLOCK = 8

_HERE = Path(__file__).parent
_READ_HEADERS = KernelTemplate(_HERE / "headers.cu", "read_headers")(THREADS=WARP)
_FIND_ANCHORS = KernelTemplate(_HERE / "anchors.cu", "find_anchors")(COLUMNS=_COLUMNS_PER_BLOCK)
_DECODE, _ENCODE = (
    KernelTemplate(_HERE / "convert.cu", "convert")(
        ENCODE=is_encoding, FRAMES=_FRAMES_PER_TILE, WARPS=WARPS_PER_BLOCK
    )
    for is_encoding in (False, True)
)


def encode(frames: Array, layout: Layout, codes: Array) -> None:
    """Write the bytes of every matrix."""
    blocks = len(layout.forms) * -(-frames.shape[1] // _COLUMNS_PER_BLOCK)
    _FIND_ANCHORS.launch(blocks, _COLUMNS_PER_BLOCK * WARP, **_arguments(frames, layout, codes))
    _convert(_ENCODE, frames, layout, codes)


def read_headers(codes: Array, code_splits: Array, forms: Array, headers: Array) -> None:
    """Write the form and the header of every matrix."""
    inputs = {"codes": codes, "code_splits": code_splits, "matrices": len(forms)}
    _READ_HEADERS.launch(-(-len(forms) // WARP), WARP, **inputs, forms=forms, headers=headers)


def decode(codes: Array, layout: Layout, frames: Array) -> None:
    """Write the values of every matrix."""
    _convert(_DECODE, frames, layout, codes)


def instances() -> Iterator[Kernel]:
    """Yield kernels that between them take every branch of the source."""
    yield from (_FIND_ANCHORS, _ENCODE, _READ_HEADERS, _DECODE)


def _convert(kernel: Kernel, frames: Array, layout: Layout, codes: Array) -> None:
    jobs = (len(frames) // _FRAMES_PER_TILE + len(layout.forms)) * -(-frames.shape[1] // WARP)
    launch_warps(kernel, jobs, **_arguments(frames, layout, codes), jobs=jobs)


def _arguments(frames: Array, layout: Layout, codes: Array) -> dict[str, Any]:
    return {
        "frames": frames,
        "splits": layout.splits,
        "matrices": len(layout.forms),
        "columns": frames.shape[1],
        "forms": layout.forms,
        "headers": layout.headers,
        "code_splits": layout.code_splits,
        "codes": codes,
    }
