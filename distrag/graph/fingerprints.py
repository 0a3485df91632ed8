"""Hashes of users' functions and objects, which are equal across processes.

Dask's own tokens are not, for a script's classes, for sets, or once a function has moved in its
file. They also miss an edit to a function that can be imported by name.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import hashlib
import io
import os
import site
import sys
import sysconfig
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from distrag.graph.tokens import token_of
from distrag.store.folder import random_id

_LIBRARIES = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    "<frozen",
    f"{Path(__file__).parents[1]}{os.sep}",
)
_BOOKKEEPING = {
    *("__dict__", "__weakref__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl"),
    *("__dataclass_fields__", "__dataclass_params__"),
}
_SAMPLED_ELEMENTS = 1 << 16


def fingerprint(value: Any) -> str:
    """Hash a value with the code that it would run. One that cannot be hashed counts as new."""
    description = describe(value)
    return random_id() if description is None else hashlib.sha256(description).hexdigest()


def describe(value: Any, *, sample_arrays: bool = False) -> bytes | None:
    """Return bytes that change when the value does, or None if it cannot be described."""
    try:
        _Describer(file := io.BytesIO(), sample_arrays).dump(value)
    except Exception:  # pickling runs the objects' own code
        return None
    return file.getvalue()


def is_users_code(value: FunctionType | type | ModuleType) -> bool:
    """Tell a user's function, class or module from one of Python, of a library or of distrag."""
    if isinstance(value, FunctionType):
        return not value.__code__.co_filename.startswith(_LIBRARIES)
    module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
    if module is None or module.__name__ == "__main__":
        return True
    file = getattr(module, "__file__", None) or ""
    return file.endswith(".py") and not file.startswith(_LIBRARIES)


def unwrapped(value: Any) -> Any:
    """Return the function inside Numba's ``njit`` or `functools.cache`, or else the value."""
    is_wrapper = type(value).__name__ in ("CPUDispatcher", "_lru_cache_wrapper")
    return value.__wrapped__ if is_wrapper else value


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the globals that code reads, and all names in it, with those of inner functions."""
    loads = (step for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    global_names, all_names = [step.argval for step in loads], list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_globals, inner_names = names_in(constant)
            global_names += inner_globals
            all_names += inner_names
    return tuple(dict.fromkeys(global_names)), tuple(dict.fromkeys(all_names))


class _Describer(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a description in the place of whatever differs by process. It is never loaded."""

    def __init__(self, file: io.BytesIO, sample_arrays: bool) -> None:
        super().__init__(file)
        self._sample_arrays = sample_arrays
        self._seen: dict[int, tuple[int, Any]] = {}

    def persistent_id(self, value: Any) -> Any:
        if type(value) is str:  # a copy, since a pickle tells equal strings from identical ones
            return value.encode(errors="surrogatepass")
        if isinstance(value, bytes | int | float | None):
            return None
        if isinstance(value, FunctionType | type | set | frozenset):
            if id(value) in self._seen:  # these can lead back to themselves
                return "again", self._seen[id(value)][0]
            self._seen[id(value)] = len(self._seen), value
            return _parts_of(value)
        if isinstance(value, CodeType):
            counts = value.co_argcount, value.co_kwonlyargcount, value.co_flags
            text = value.co_code, value.co_exceptiontable, value.co_consts
            return *counts, *text, value.co_names, value.co_varnames
        if isinstance(value, ModuleType):
            return value.__name__
        # Dask's token joins an array's strings with hyphens, and has only the bytes of a memmap.
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            step = value.size // _SAMPLED_ELEMENTS + 1 if self._sample_arrays else 1
            return (
                value.shape,
                repr(value.dtype),
                token_of(value.flat[::step] if step > 1 else value),
            )
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):  # whose pickle holds an address
            flat = value.detach().cpu().contiguous().reshape(-1)
            return str(value.dtype), tuple(value.shape), flat.view(torch.uint8).numpy()
        if hasattr(type(value), "__dask_tokenize__"):
            return token_of(value)
        if isinstance(value, functools.cached_property):  # which holds a lock
            return value.func
        if unwrapped(value) is not value:
            return unwrapped(value), getattr(value, "targetoptions", None)
        return None

    def reducer_override(self, value: Any) -> Any:
        reduce = self.dispatch_table.get(type(value))
        try:
            return reduce(value) if reduce else value.__reduce_ex__(self.proto)
        except Exception:  # a lock or an open file, which is known by its type alone
            return str, (type(value).__name__,)


def _parts_of(value: FunctionType | type | set[Any] | frozenset[Any]) -> Any:
    if isinstance(value, set | frozenset):
        return type(value), sorted(value, key=repr)
    name = value.__module__, value.__qualname__
    if isinstance(value, type):
        if not is_users_code(value):
            return name
        members = {name: own for name, own in vars(value).items() if name not in _BOOKKEEPING}
        return name, value.__bases__, members
    cells = []
    for cell in value.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable has no value yet
            cells.append(cell.cell_contents)
    defaults = value.__defaults__, value.__kwdefaults__
    return name, value.__code__, cells, defaults, _globals_of(value) if is_users_code(value) else {}


def _globals_of(function: FunctionType) -> dict[str, Any]:
    """Return the globals that a function reads, and what it names in the user's other modules."""
    global_names, all_names = names_in(function.__code__)
    used = {
        name: function.__globals__[name] for name in global_names if name in function.__globals__
    }
    for name, module in list(used.items()):
        if isinstance(module, ModuleType) and is_users_code(module):
            used |= {f"{name}.{own}": vars(module)[own] for own in all_names if own in vars(module)}
    return used
