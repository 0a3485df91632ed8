"""Compile CPU kernels with Numba, and keep them on disk.

Numba's own cache is not enough. It notices an edit only in the file that holds the kernel, and not
in the helpers that are inlined there. And processes that compile at once can mix up its index.
"""

from __future__ import annotations

import contextlib
import hashlib
import pickle
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import serialize
from numba.core.caching import FunctionCache

from distrag.device import compiling


def _digest_of_sources() -> bytes:
    """Hash all that a CPU kernel could be compiled from."""
    digest = hashlib.sha256(numba.__version__.encode())
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        if not path.name.startswith("cuda"):
            digest.update(path.read_bytes())
    return digest.digest()


_SOURCES = _digest_of_sources()


def kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator like ``numba.njit(**options)``, for a kernel that releases the GIL."""

    def decorate(function: Callable[..., Any]) -> Any:
        if numba.config.DISABLE_JIT:
            return function
        dispatcher = numba.njit(function, nogil=True, **options)
        dispatcher.compile = compiling()(dispatcher.compile)
        with contextlib.suppress(RuntimeError):  # There is no folder that can be written.
            dispatcher._cache = _Cache(function)
        return dispatcher

    return decorate


class _Cache(FunctionCache):  # type: ignore[misc]
    """A file for each signature, which starts with a hash of its content and of the sources."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        with contextlib.suppress(OSError):
            content = self._path(signature, context.codegen()).read_bytes()
            if content == _sealed(payload := content[len(_SOURCES) :]):
                return self._impl.rebuild(context, pickle.loads(payload))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        # A source that has changed meanwhile may have been imported in either form.
        if not self._impl.check_cachable(result) or _digest_of_sources() != _SOURCES:
            return
        path = self._path(signature, result.codegen)
        temporary = path.with_suffix(f".{uuid.uuid4().hex}")
        with contextlib.suppress(OSError):  # A full disk need not stop the job.
            try:
                self._impl.locator.ensure_cache_path()
                temporary.write_bytes(_sealed(serialize.dumps(self._impl.reduce(result))))
                temporary.replace(path)
            finally:
                temporary.unlink(missing_ok=True)

    def _path(self, signature: Any, codegen: Any) -> Path:
        key = hashlib.sha256(repr(self._index_key(signature, codegen)).encode()).hexdigest()
        return Path(self.cache_path, f"{self._impl.filename_base}.{key[:32]}.nbc")


def _sealed(payload: bytes) -> bytes:
    return hashlib.sha256(_SOURCES + payload).digest() + payload
