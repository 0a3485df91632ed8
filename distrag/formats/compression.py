"""Files that are compressed as a whole, which their names tell: ``.gz``, ``.bz2`` and ``.xz``."""

from __future__ import annotations

import contextlib
import gzip
import io
import lzma
import os
import zlib
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from fsspec.compression import compr
from fsspec.utils import infer_compression

ENDINGS = ".gz", ".bz2", ".xz"
# What the decompressors raise for damaged bytes.
DAMAGE_ERRORS = EOFError, OSError, lzma.LZMAError, zlib.error

_OTHER_ENDINGS = ".7z", ".br", ".lz4", ".lzma", ".tar", ".tgz", ".zip", ".zst"
_GZIP_LEVEL = 6  # that of the gzip program. Python's default is several times slower


def is_compressed(name: str | os.PathLike[str]) -> bool:
    """Tell whether a name has one of the `ENDINGS`."""
    return Path(name).suffix.lower() in ENDINGS


def format_ending(name: str | os.PathLike[str]) -> str:
    """Return a name's ending before any compression's: ``.csv`` for ``A.CSV.gz``."""
    path = Path(name)
    return Path(path.stem if is_compressed(path) else path).suffix.lower()


def decompressing(file: Any, name: str | os.PathLike[str]) -> AbstractContextManager[Any]:
    """Wrap an open binary file so that it gives the bytes that were compressed, if any were."""
    if not is_compressed(name):
        return contextlib.nullcontext(file)
    return io.BufferedReader(compr[infer_compression(os.fspath(name))](file, mode="rb"))


def compressing(file: Any, name: str | os.PathLike[str]) -> AbstractContextManager[Any]:
    """Wrap an open binary file so that what is written is compressed as the name says."""
    if Path(name).suffix.lower() in _OTHER_ENDINGS:
        raise ValueError(
            f"Expected a plain file, or one that ends in {', '.join(ENDINGS)}, got {name}. Other "
            "compressions and archives are not written."
        )
    if not is_compressed(name):
        return contextlib.nullcontext(file)
    if (method := infer_compression(os.fspath(name))) == "gzip":
        return gzip.GzipFile(Path(name).name, "wb", _GZIP_LEVEL, file)
    return io.BufferedWriter(compr[method](file, mode="wb"))
