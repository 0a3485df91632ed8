"""CRC32C on the GPU."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from distrag.device import Array, Kernel, KernelTemplate, namespace, to_host

_THREADS = 256
_CRC32C = KernelTemplate(Path(__file__).with_name("crc32c.cu"), "crc32c")(THREADS=_THREADS)


def crc32c(rows: Array) -> Any:
    """Return the checksum of each row."""
    out = namespace(rows).empty(len(rows), np.uint32)
    _CRC32C.launch(len(rows), _THREADS, bytes=rows, rows=len(rows), size=rows.shape[1], out=out)
    return to_host(out)


def instances() -> Iterator[Kernel]:
    """Yield kernels that between them take every branch of the source."""
    yield _CRC32C
