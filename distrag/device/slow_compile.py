"""Say why a call is slow, once in a process, if compiling takes long."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
import threading
from collections.abc import Iterator

_LONG_SECONDS = 2.0


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Mark a block that compiles a kernel, or loads one from disk."""
    timer = threading.Timer(_LONG_SECONDS, _say_so)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@functools.cache
def _say_so() -> None:
    # With nobody watching, a job's output should not depend on the state of a cache.
    is_watched = "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())
    logging.getLogger("distrag").log(
        logging.WARNING if is_watched else logging.INFO,
        "distrag: compiling kernels, which are then kept on disk. `distrag warmup` does it ahead.",
    )
