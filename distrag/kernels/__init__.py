"""Plain arrays in, plain arrays out.

Each family is a folder whose modules ``cpu`` and ``cuda`` are twins: the same functions with the
same signatures. The family's ``__init__`` prepares the arguments and calls one of them.
"""

from __future__ import annotations

import functools
import importlib
from typing import Any

from distrag.device import Array, device_of, using_device_of

_import = functools.cache(importlib.import_module)


class twin_for:  # noqa: N801, as contextlib names its classes
    """Enter it to get the twin of `family` that takes `array`, on the array's device."""

    def __init__(self, array: Array, family: str) -> None:
        self._twin, self._device = _import(f"{family}.{device_of(array)}"), using_device_of(array)

    def __enter__(self) -> Any:
        self._device.__enter__()
        return self._twin

    def __exit__(self, *error: Any) -> None:
        self._device.__exit__(*error)
