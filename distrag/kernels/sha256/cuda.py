"""SHA-256 on the GPU."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from distrag.device import Array, Kernel, KernelTemplate, to_device, to_host
from distrag.kernels.sha256 import cpu

_THREADS = 128
_SHA256 = KernelTemplate(Path(__file__).with_name("sha256.cu"), "sha256")(THREADS=_THREADS)
# One thread hashes a list, far more slowly than a core would.
_MAX_LIST_BYTES = 1 << 23


def sha256(content: Array, splits: Array, out: Array) -> None:
    """Write the digest of each list of bytes to a row of `out`."""
    if int((splits[1:] - splits[:-1]).max()) > _MAX_LIST_BYTES:
        cpu.sha256(to_host(content), to_host(splits), digests := np.empty(out.shape, np.uint8))
        out[...] = to_device(digests, "cuda")
    else:
        blocks = -(-len(out) // _THREADS)
        _SHA256.launch(blocks, _THREADS, bytes=content, splits=splits, lists=len(out), out=out)


def instances() -> Iterator[Kernel]:
    """Yield kernels that between them take every branch of the source."""
    yield _SHA256
