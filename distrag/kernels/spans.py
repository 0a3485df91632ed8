"""Launch helpers for CUDA kernels whose warps work independently of each other."""

from __future__ import annotations

from typing import Any

from distrag.device import Kernel

WARP = 32
WIDEST_LOAD = 16  # bytes
WARPS_PER_BLOCK = 4

_ENOUGH_WARPS = 1 << 13  # about what the largest GPUs run at once


def launch_warps(kernel: Kernel, warps: int, /, **arguments: Any) -> None:
    """Launch a kernel with enough blocks for `warps` warps."""
    kernel.launch(-(-warps // WARPS_PER_BLOCK), WARP * WARPS_PER_BLOCK, **arguments)


def launch_in_spans(kernel: Kernel, units: int, max_steps: int, /, **arguments: Any) -> None:
    """Launch a kernel in which each warp handles ``span`` consecutive units of work.

    ``span`` is passed to the kernel. Each lane of a warp gets up to `max_steps` units, and fewer if
    the job would otherwise have too few warps to fill the GPU.
    """
    span = WARP * min(max(units // (WARP * _ENOUGH_WARPS), 1), max_steps)
    launch_warps(kernel, -(-units // span), span=span, **arguments)
