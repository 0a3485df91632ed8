"""Import optional dependencies."""

from __future__ import annotations

import importlib
from typing import Any

_EXTRAS = {"pyarrow": "arrow", "h5py": "anndata", "dask": "pandas", "soundfile": "audio"}


def required(module: str) -> Any:
    """Import and return an optional module. If it is missing, name the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        extra = _EXTRAS.get(package, package)
        raise ImportError(f"This needs {package}. Install distrag's extra {extra!r}.") from error
