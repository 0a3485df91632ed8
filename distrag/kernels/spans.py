"""Launching the CUDA kernels in which each warp works on its own."""

from __future__ import annotations

from typing import Any

from distrag.device import Kernel

WARP = 32
WIDEST_LOAD = 16
WARPS_PER_BLOCK = 4

_ENOUGH_WARPS = 1 << 13  # about what the largest GPUs run at once


def launch_warps(kernel: Kernel, warps: int, /, **arguments: Any) -> None:
    """Launch a kernel with work for so many warps."""
    kernel.launch(-(-warps // WARPS_PER_BLOCK), WARP * WARPS_PER_BLOCK, **arguments)


def launch_in_spans(kernel: Kernel, units: int, most_steps: int, /, **arguments: Any) -> None:
    """Give each warp a ``span`` of the units: `most_steps` to a lane, or fewer in a small job."""
    span = WARP * min(max(units // (WARP * _ENOUGH_WARPS), 1), most_steps)
    launch_warps(kernel, -(-units // span), span=span, **arguments)
