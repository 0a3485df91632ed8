"""Read and validate distrag's settings, which live under ``distrag`` in Dask's configuration."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from contextvars import ContextVar

import dask.config
from dask.utils import parse_bytes

from distrag.graph.runtime import workers

dask.config.update_defaults(
    {
        "distrag": {
            "device": "auto",
            "partition-size": "auto",
            "scratch": None,
            "single-writer": False,
        }
    }
)

_device_of_task: ContextVar[str | None] = ContextVar("device_of_task", default=None)


def device() -> str:
    """Return ``distrag.device``; inside a task, the value that the client had at submission."""
    setting = _device_of_task.get() or dask.config.get("distrag.device")
    if setting not in ("auto", "cuda", "cpu"):
        raise ValueError(f"Expected distrag.device to be 'auto', 'cuda' or 'cpu', got {setting!r}.")
    return str(setting)


@contextlib.contextmanager
def task_device(setting: str) -> Iterator[None]:
    """Override ``distrag.device`` for this thread alone."""
    token = _device_of_task.set(setting)
    try:
        yield
    finally:
        _device_of_task.reset(token)


def scratch() -> str:
    """Return ``distrag.scratch``; by default, Dask's temporary folder, or the system's."""
    given = dask.config.get("distrag.scratch") or dask.config.get("temporary-directory", None)
    return str(os.fspath(given or tempfile.gettempdir()))


def single_writer() -> bool:
    """Return ``distrag.single-writer``, the user's promise that writes to a store never overlap."""
    setting = dask.config.get("distrag.single-writer")
    if setting not in (True, False):
        raise ValueError(f"Expected distrag.single-writer to be True or False, got {setting!r}.")
    return bool(setting)


def partition_bytes(partition_size: int | str | None = None) -> int:
    """Convert a size such as ``"64 MB"`` to bytes. The default is ``distrag.partition-size``."""
    given = dask.config.get("distrag.partition-size") if partition_size is None else partition_size
    size = workers.partition_bytes(device()) if given == "auto" else int(parse_bytes(given))
    if size < 1:
        raise ValueError(f"Expected a partition size of at least 1 byte, got {given!r}.")
    return size
