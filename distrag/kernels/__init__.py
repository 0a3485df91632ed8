"""Plain arrays in, plain arrays out.

Each family is a folder whose modules ``cpu`` and ``cuda`` are twins: the same functions with the
same signatures. The family's ``__init__`` prepares the arguments and calls one of them.
"""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from distrag.device import Array, device_of, using_device_of


@contextlib.contextmanager
def twin_for(array: Array, family: str) -> Iterator[Any]:
    """Yield the twin of `family` that takes `array`, with the array's device made current."""
    with using_device_of(array):
        yield importlib.import_module(f"{family}.{device_of(array)}")
