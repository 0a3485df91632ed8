"""Label the *phases* of a task, such as "read", for Dask's metrics and NVIDIA's profilers."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeAlias

Meter: TypeAlias = Callable[[str], contextlib.AbstractContextManager[object]]

_meter: ContextVar[Meter | None] = ContextVar("meter", default=None)


@contextlib.contextmanager
def metering(task: str, meter: Meter) -> Iterator[None]:
    """Time the block's phases with `meter`, a context manager that takes a label.

    Time outside any phase counts as "kernels". `task` names the block's NVTX range.
    """
    token = _meter.set(meter)
    try:
        with _nvtx_range(task), phase("kernels"):
            yield
    finally:
        _meter.reset(token)


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Attribute the block's time to the phase `name`, except that of the phases nested in it."""
    if (meter := _meter.get()) is None:
        yield
        return
    with meter(f"distrag-{name}"), _nvtx_range(name):
        yield


@contextlib.contextmanager
def _nvtx_range(name: str) -> Iterator[None]:
    """Mark the block for NVIDIA's profilers, if CuPy has been imported."""
    # Another thread may be halfway through importing CuPy.
    nvtx = getattr(getattr(sys.modules.get("cupy"), "cuda", None), "nvtx", None)
    if nvtx is None or not getattr(nvtx, "available", False):
        yield
        return
    nvtx.RangePush(name)
    try:
        yield
    finally:
        nvtx.RangePop()
